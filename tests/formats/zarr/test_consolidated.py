"""Readers that trust consolidated metadata see our changes, whatever happens on the way."""

import itertools
import json
import shutil
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr

import arraystore as ars
from fault_injection import KILLED, fault_at, finish, in_child, start, watching
from sharing import contents

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
DATA = np.arange(12, dtype="i4").reshape(4, 3)


def described(path, consolidated):
    group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about what a killed writer left behind
        members = dict(group.members(max_depth=None))
    return {
        name: (getattr(node, "shape", None), {k: v for k, v in node.attrs.items() if k[0] != "_"})
        for name, node in members.items()
        if ".arraystore-" not in name
    }


@pytest.fixture
def store(tmp_path, layout):
    """Consolidated at two levels."""
    ars.convert({"g/h/x": DATA, "g/y": DATA, "z": DATA}, tmp_path / "s", format=layout)
    zarr.consolidate_metadata(tmp_path / "s" / "g")
    zarr.consolidate_metadata(tmp_path / "s")
    return tmp_path / "s"


CHANGES = {
    "append": lambda s: ars.open(s / "g/h/x", "r+").append(DATA),
    "resize": lambda s: ars.open(s, "r+")["g/y"].resize(2),
    "array attribute": lambda s: ars.open(s / "g/y", "r+").attrs.update(unit="m"),
    "group attribute": lambda s: ars.open(s / "g", "r+").attrs.update(unit="m"),
    "new array": lambda s: ars.open(s, "r+")["g"].create_array("new", (2,), "f4"),
    "new group": lambda s: ars.open(s, "r+").create_group("g/h/new"),
    "conversion": lambda s: ars.convert({"v": DATA}, s / "g/new"),
    "replacement": lambda s: ars.convert(DATA[:1], s / "g/y", overwrite=True),
    "delete": lambda s: ars.open(s, "r+")["g"].__delitem__("h"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_copy_shows_the_change(store, change):
    before = described(store, True)
    CHANGES[change](store)
    assert described(store, True) == described(store, False) != before
    assert described(store / "g", True) == described(store / "g", False)


def test_xarray_sees_our_rows_and_appends_after_them(tmp_path):
    path, dataset = tmp_path / "s", xr.Dataset({"v": (("t", "x"), DATA)}, attrs={"title": "a"})
    dataset.to_zarr(path, zarr_format=3, consolidated=True)
    ars.open(path / "v", "r+").append(-DATA)
    assert json.loads((path / "zarr.json").read_text())["attributes"] == {"title": "a"}
    dataset.to_zarr(path, append_dim="t")
    found = xr.open_zarr(path, consolidated=True, chunks=None)["v"]
    np.testing.assert_array_equal(found, np.r_[DATA, -DATA, DATA])


def test_changes_that_would_outdate_zarr_v2s_copy_are_refused(tmp_path):
    xr.Dataset({"v": (("t", "x"), DATA)}).to_zarr(tmp_path / "s", zarr_format=2, consolidated=True)
    group, before = ars.open(tmp_path / "s", "r+"), contents(tmp_path)
    changes = [lambda: group["v"].append(DATA), lambda: group["v"].attrs.update(n=1)]
    for change in [*changes, lambda: group.create_group("g"), lambda: group.__delitem__("v")]:
        with pytest.raises(ars.ArrayStoreError, match="convert it"):
            change()
    assert contents(tmp_path) == before


def test_replaced_member_of_a_zarr_v2_group_does_not_read_as_fill(tmp_path):
    dataset = xr.Dataset(dict.fromkeys(("v", "vv"), (("t", "x"), DATA)))
    dataset.to_zarr(tmp_path / "s", zarr_format=2, consolidated=True)
    ars.convert(-DATA, tmp_path / "s/v", overwrite=True)
    assert list(xr.open_zarr(tmp_path / "s", consolidated=True, chunks=None)) == ["vv"]


@pytest.mark.parametrize("change", ["append", "new array", "delete"])
@pytest.mark.parametrize("layout", ["zarr"])
def test_killed_writer_leaves_no_stale_copy_and_the_next_one_restores_it(store, change):
    work, calls = store.with_name("work"), []

    def run(before):
        with watching(work, lambda call: call.name in ("rename", "rename_new") and before(call)):
            CHANGES[change](work)

    for number in itertools.count():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(store, work)
        if in_child(lambda: run(fault_at(number, "kill"))) != KILLED:  # noqa: B023
            break
        calls.append(number)
        truth = described(work, False)
        assert described(work, None) == truth
        ars.open(work / "g/y", "r+").resize(1)
        assert described(work, True) == truth | {"g/y": ((1, 3), {})}
    assert len(calls) >= 5


def test_concurrent_writers_all_end_up_in_the_copy(store):
    def write(name):
        root = ars.open(store, "r+")
        for number in range(4):
            root[name].append(DATA)
            root["g"].attrs[f"{name}{number}"] = number
            root.create_group(f"{name[-1]}{number}")

    for child in [start(lambda name=name: write(name)) for name in ("g/h/x", "g/y", "z")]:
        finish(child)
    found = described(store, True)
    assert found == described(store, False)
    assert [found[name][0] for name in ("g/h/x", "g/y", "z")] == [(20, 3)] * 3
    assert len(found["g"][1]) == 12 and len(found) == 5 + 12
