"""Any sequence of changes leaves an array equal to a NumPy model, for every reader."""

import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import arraystore as ars
from arraystore.errors import StaleError
from arraystore.storage import system
from sharing import contents, move_into_cache, not_shared, share, umask

LENGTHS = st.integers(0, 9) | st.sampled_from([64, 130, 200])  # some cross into a new shard
HANDLES = st.integers(0, 1)


class Machine(RuleBasedStateMachine):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.root, self.counter = layout, Path(tempfile.mkdtemp()), 0
        self.path = self.root / "s" / "x"

    def teardown(self):
        shutil.rmtree(self.root)

    def fresh(self, shape):
        """Values that have not been used before."""
        self.counter += 1000
        return (self.counter + np.arange(np.prod(shape, dtype=int))).reshape(shape).astype("i4")

    @initialize(
        length=LENGTHS,
        rest=st.sampled_from([(), (3,), (2, 3)]),
        fill=st.sampled_from([0, -7]),
        height=st.integers(1, 4),
        compression=st.sampled_from(["zstd", "gzip", "blosc", "none"]),
    )
    def create(self, length, rest, fill, height, compression):
        self.options = {"format": self.layout}
        if self.layout == "zarr":
            self.options |= {"chunks": (height, *[2] * len(rest)), "compression": compression}
        self.model, self.fill = np.full((length, *rest), fill, "i4"), fill
        store = ars.open(self.path.parent, "a")
        store.create_array("x", self.model.shape, "i4", fill_value=fill, **self.options)
        self.handles = [store["x"], ars.open(self.path, "r+", mmap=False)]
        self.attrs, self.members, self.consolidated = {}, {"x"}, False
        share(self.path.parent)

    @rule(handle=HANDLES, data=st.data())
    def write(self, handle, data):
        key = data.draw(basic_indices(self.model.shape))
        self.handles[handle][key] = self.model[key] = self.fresh(self.model[key].shape)

    @precondition(lambda self: len(self.model))
    @rule(handle=HANDLES, data=st.data())
    def write_rows(self, handle, data):
        rows = data.draw(st.lists(st.integers(0, len(self.model) - 1), min_size=1, unique=True))
        self.handles[handle][rows] = self.model[rows] = self.fresh(self.model[rows].shape)

    @rule(handle=HANDLES, count=LENGTHS)
    def append(self, handle, count):
        self.handles[handle].append(rows := self.fresh((count, *self.model.shape[1:])))
        self.model = np.concatenate([self.model, rows])

    @rule(handle=HANDLES, length=LENGTHS)
    def resize(self, handle, length):
        self.handles[handle].resize(length)
        added = np.full((length, *self.model.shape[1:]), self.fill, "i4")
        self.model = np.concatenate([self.model, added])[:length]

    @rule(handle=HANDLES, mmap=st.booleans())
    def reopen(self, handle, mmap):
        self.handles[handle] = ars.open(self.path, "r+", mmap=mmap)

    @rule(handle=HANDLES)
    def pickle(self, handle):
        self.handles[handle] = pickle.loads(pickle.dumps(self.handles[handle]))

    @rule(length=LENGTHS)
    def replace(self, length):
        self.model, self.fill = self.fresh((length, *self.model.shape[1:])), 0
        ars.convert(self.model, self.path, overwrite=True, **self.options)
        for handle in self.handles:
            with pytest.raises(StaleError):
                handle[...]
        self.handles, self.attrs = [ars.open(self.path, "r+") for _ in self.handles], {}
        share(self.path.parent)

    @rule(handle=HANDLES, name=st.sampled_from("ab"), value=st.integers(0, 9))
    def set_attribute(self, handle, name, value):
        self.handles[handle].attrs[name] = self.attrs[name] = value

    @rule(name=st.sampled_from("yz"))
    def add_or_delete_member(self, name):
        store = ars.open(self.path.parent, "r+")
        if name in self.members:
            del store[name]
        else:
            store.create_array(name, (2,), "i4", format=self.layout)
        self.members ^= {name}

    @rule(mask=st.sampled_from([0o000, 0o022, 0o077]))
    def change_umask(self, mask):
        os.umask(mask)

    @rule()
    def consolidate(self):
        zarr.consolidate_metadata(self.path.parent)
        self.consolidated = True
        share(self.path.parent)

    @rule(handle=HANDLES)
    def restore_backup(self, handle):
        """An open handle keeps to the store that it was opened on, or fails."""
        store, backup = self.path.parent, self.root / "backup"
        shutil.copytree(store, backup)
        self.handles[handle][...] = later = self.fresh(self.model.shape)
        store.rename(self.root / f"aside{self.counter}")
        backup.rename(store)
        for stale in self.handles:
            with suppress(StaleError):
                assert any(np.array_equal(stale[...], version) for version in (later, self.model))
        self.handles = [ars.open(self.path, "r+") for _ in self.handles]
        share(store)

    @rule()
    def check_out_as_links(self):
        """A copy whose files are links into a cache reads the same, and cannot change the cache."""
        linked, cache = self.root / "linked", self.root / "cache"
        before = move_into_cache(shutil.copytree(self.path.parent, linked), cache)
        array = ars.open(linked, "r+", follow_external=True)["x"]
        np.testing.assert_array_equal(array[...], self.model, strict=True)
        with pytest.raises(PermissionError):
            array.resize(len(self.model) + 1)
        with suppress(PermissionError):
            array[...] = -1
        assert contents(cache) == before
        shutil.rmtree(linked)
        shutil.rmtree(cache)

    @invariant()
    def the_group_can_still_write_everything(self):
        assert not_shared(self.path.parent) == {}

    @precondition(lambda self: self.consolidated)
    @invariant()
    def consolidated_metadata_is_true(self):
        group = zarr.open_group(self.path.parent, mode="r", use_consolidated=True)
        assert set(group) == self.members
        assert (group["x"].shape, dict(group["x"].attrs)) == (self.model.shape, self.attrs)

    @invariant()
    def every_reader_agrees(self):
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(self.path)}}
        found = [handle[...] for handle in self.handles]
        found.append(tensorstore.open(spec).result().read().result())
        if self.layout == "memmap":
            found.append(np.load(self.path / ".".join(["c", *"0" * self.model.ndim])))
        for values in found:
            np.testing.assert_array_equal(values, self.model, strict=True)

    @rule()
    def zarr_python_agrees(self):
        np.testing.assert_array_equal(zarr.open_array(self.path)[...], self.model, strict=True)


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
def test_array_equals_its_model_after_any_changes(layout, monkeypatch):
    monkeypatch.setattr(system, "sync", lambda fd, directory=False: None)
    brief = settings(max_examples=settings().max_examples // 2, stateful_step_count=20)
    with umask(0o077):
        run_state_machine_as_test(lambda: Machine(layout), settings=brief)
