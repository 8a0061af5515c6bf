"""Files that another program is writing, or that change behind what was cached of them."""

import os
import pickle
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest

import arraystore as ars
from arraystore.formats.detect import refuse_if_open_for_writing
from arraystore.storage.backends import locate

SERVER = """
import sys, h5py, numpy as np
path = sys.argv[1]
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
START_SWMR = (
    "f = h5py.File(path, 'w', libver='latest'); "
    "x = f.create_dataset('x', data=np.arange(5), maxshape=(None,), chunks=(4,), compression=1); "
    "f.swmr_mode = True"
)
APPEND = "n = len(x); x.resize((n + 5,)); x[n:] = np.arange(n, n + 5); x.flush()"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("x", data=np.arange(8), chunks=(4,), compression="gzip")
        file["plain"], file["text"] = np.arange(8), ["a", "b"]
    return tmp_path / "run.h5"


@pytest.fixture
def other(path):
    """Runs a line of Python in another process, and waits for it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, path], **pipes) as process:

        def run(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        yield run


def test_file_that_another_process_writes_is_refused_until_it_is_closed(path, other, monkeypatch):
    earlier, store = ars.open(path), path.with_suffix(".zarr")
    other("f = h5py.File(path, 'r+'); x = f['x']; x[4:] = 9")
    for attempt in (
        lambda: ars.open(path),
        lambda: ars.convert(path, store),
        lambda: refuse_if_open_for_writing(locate(path)),
    ):
        with pytest.raises(ars.ArrayStoreError, match=r"run\.h5 is open for writing in another"):
            attempt()
    with pytest.raises(ars.ArrayStoreError, match=r"run\.h5 (was changed|is open for writing)"):
        ars.convert(earlier, store)
    assert not store.exists()
    with monkeypatch.context() as changed:
        changed.setenv("HDF5_USE_FILE_LOCKING", "FALSE")
        assert ars.open(path)["x"][1] == 1
    other("f.close()")
    assert ars.convert(path, store)["x"][:].tolist() == [0, 1, 2, 3, 9, 9, 9, 9]


def test_writer_that_arrives_during_a_job_stops_it(path, other):
    def arrive(block):
        other("import fcntl; f = open(path); fcntl.flock(f, fcntl.LOCK_EX)")  # the lock alone
        return block

    with pytest.raises(ars.ArrayStoreError, match="open for writing"):
        ars.transform(arrive, ars.open(path)["x"], path.with_suffix(".zarr"), workers=1)
    assert not path.with_suffix(".zarr").exists()


def test_reader_in_another_process_is_no_obstacle_and_we_are_none_to_a_writer(path, other):
    other("f = h5py.File(path)")
    array = ars.open(path)["x"]
    other("f.close(); h5py.File(path, 'r+').close()")
    assert len(array) == 8


def test_workers_read_a_file_that_their_parent_has_open_for_writing(path):
    with h5py.File(path, "r+"):
        store = ars.convert(path, path.with_suffix(".zarr"), executor="processes", workers=2)
    assert store["text"][:].tolist() == [b"a", b"b"]


def test_path_gives_what_our_own_h5py_has_not_flushed(path):
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        dataset[4:] = 9
        assert ars.convert(path, path.with_suffix(".zarr"))["x"][3:5].tolist() == [3, 9]
        dataset[4:] = 7
        assert ars.open(path)["x"][4] == 7


def test_reopening_works_after_it_was_refused_once(path, other):
    other("f = h5py.File(path, 'w', libver='latest'); f['text'] = ['old']; f.close()")
    first = ars.open(path)["text"]
    assert first[0] == b"old"
    other("f = h5py.File(path, 'r+', locking=False); f['text'][0] = 'new'; f.flush()")
    with pytest.raises(ars.ArrayStoreError, match="open for writing"):
        ars.open(path)
    other("f.close()")
    assert ars.open(path)["text"][0] == b"new"


def test_swmr_file_gives_the_rows_flushed_so_far(path, other, layout):
    other(START_SWMR)
    first = ars.open(path)["x"]
    sent = pickle.dumps(first)
    other(APPEND)
    second = ars.open(path)["x"]
    other(APPEND)
    assert first[:].tolist() == pickle.loads(sent)[:].tolist() == list(range(5))
    assert second[:].tolist() == list(range(10))
    with h5py.File(path, swmr=True) as file:
        for number, source in enumerate((path, file)):
            store = ars.convert(source, path.with_name(f"{number}.zarr"), format=layout)
            assert store["x"][:].tolist() == list(range(15))
    assert ars.verify(path, store).problems == []
    with pytest.raises(ars.ArrayStoreError, match="open for writing"):
        refuse_if_open_for_writing(locate(path))
    other(APPEND + "; f.close()")
    assert second[:].tolist() == list(range(10))
    assert ars.open(path)["x"][:].tolist() == list(range(20))


def test_swmr_writer_may_append_during_a_job(path, other):
    def append(block):
        other(APPEND)
        return block

    other(START_SWMR)
    result = ars.transform(append, ars.open(path)["x"], path.with_suffix(".zarr"), workers=1)
    assert result[:].tolist() == list(range(5))


def test_swmr_file_is_converted_while_its_writer_appends_without_pause(path, other):
    other(START_SWMR + "; import threading; stop = threading.Event()")
    loop = f"while not stop.wait(0.002): {APPEND}"
    other(f"t = threading.Thread(target=exec, args=({loop!r}, globals()), daemon=True); t.start()")
    for number in range(4):
        rows = ars.convert(path, path.with_name(f"{number}.zarr"))["x"][:]
        assert len(rows) >= 5 and rows.tolist() == list(range(len(rows)))
    other("stop.set(); t.join()")


def test_virtual_dataset_reads_a_source_that_is_in_swmr_mode(path, other):
    other(START_SWMR)
    with h5py.File(path.with_name("view.h5"), "w") as file:
        mapping = h5py.VirtualLayout((4,), "i8")
        mapping[:] = h5py.VirtualSource("run.h5", "x", (5,))[1:]
        file.create_virtual_dataset("x", mapping)
    assert ars.open(path.with_name("view.h5"))["x"][:].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(("name", "value"), [("x", 9), ("plain", 9), ("text", "new")])
def test_unflushed_write_through_a_borrowed_file_is_noticed(path, name, value):
    with h5py.File(path, "r+") as file:
        dataset = file[name]
        joined, before = ars.concat([dataset, dataset]), dataset[0]
        assert joined[0] == before
        dataset[0] = value
        with pytest.raises(ars.ArrayStoreError, match="changed"):
            joined[0]


def test_nothing_cached_outlives_a_change_that_puts_the_file_time_back(path):
    with h5py.File(path, "r+") as file:
        file.attrs["n"] = 1
    status, root = path.stat(), ars.open(path)
    assert root.attrs["n"] == 1
    with h5py.File(path, "r+") as file:
        file.attrs.modify("n", 2)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size and ars.open(path).attrs["n"] == 2


def test_child_forked_while_another_thread_reads_can_read(path):
    script = """
    import os, signal, sys, threading, arraystore as ars

    def read():
        root = ars.open(sys.argv[1])
        return root["x"][5] == 5 and root["plain"][3] == 3 and root["text"][1] == b"b"

    def keep_reading():
        while not stop.is_set():
            read()

    stop, _ = threading.Event(), read()
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=keep_reading)).start()
    statuses = set()
    for _ in range(25):
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(0 if read() else 1)
        statuses.add(os.waitpid(child, 0)[1])
    stop.set()
    thread.join()
    assert statuses == {0}, statuses
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script), path], check=True, timeout=120)
