"""Requests that are sent together."""

import gc

from h5py._objects import phil

from arraystore.storage.remote import waves


def test_no_thread_of_a_wave_collects_garbage_while_the_caller_holds_h5pys_lock():
    assert waves.each(lambda _: gc.isenabled(), range(8)) == [True] * 8
    with phil:
        assert waves.each(lambda _: gc.isenabled(), range(8)) == [False] * 8
    assert gc.isenabled()
