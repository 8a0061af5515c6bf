"""`File` reads an HDF5 file or a store at a URL as it reads a local one."""

import multiprocessing
import operator
import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from test_same_as_h5py import assert_alike, change, fill, observe

import arraystore as ars
import arraystore.h5py as ours


@pytest.fixture
def source(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        fill(h5py, f)
        change(h5py, f)
    return tmp_path / "a.h5"


@pytest.mark.parametrize("name", ["a.h5", "a.zarr"])
def test_a_script_sees_at_a_url_what_h5py_sees_in_the_file(name, source, website, tmp_path):
    ars.convert(source, tmp_path / "a.zarr")
    with h5py.File(source) as theirs, ours.File(website.url(name)) as f:
        assert_alike(observe(ours, f), observe(h5py, theirs))
        assert ars.convert(f["raw"], tmp_path / "raw")["time"][3] == 3
        with ours.File(tmp_path / "copy.h5", "w") as copy:
            f.copy("raw/time", copy)
            assert_array_equal(copy["time"], theirs["raw/time"])
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.starmap(operator.getitem, [(f["raw/time"], 4)]) == [4]
        with pytest.raises(OSError):
            f["raw/time"][0] = 1
    assert ours.is_hdf5(website.url(name)) and not ours.is_hdf5(website.url("absent"))


def test_storage_options_reach_the_bucket_and_go_along_in_a_pickle(source, bucket):
    pickled = pickle.dumps(ours.File(bucket.put(source), storage_options=bucket.options)["alias"])
    assert_array_equal(pickle.loads(pickled)[1], h5py.File(source)["alias"][1])
    with pytest.raises(FileNotFoundError):
        ours.File(bucket.url("absent.h5"), storage_options=bucket.options)
    with pytest.raises(ars.ArrayStoreError, match="rdcc_nbytes"):
        ours.File(bucket.url("a.h5"), rdcc_nbytes=1024, storage_options=bucket.options)


def test_other_files_are_followed_only_within_the_directory_of_the_url(source, website, tmp_path):
    (tmp_path / "in").mkdir()
    with h5py.File(tmp_path / "in/part.h5", "w") as f:
        f["x"] = [1, 2, 3]
    with h5py.File(tmp_path / "in/main.h5", "w") as f:
        f["near"] = h5py.ExternalLink("part.h5", "/x")
        f["local"] = h5py.ExternalLink(str(source), "/scalar")
        with f.build_virtual_dataset("virtual", (3,), "i8") as layout:
            layout[:] = h5py.VirtualSource("part.h5", "x", (3,))
    with ours.File(website.url("in/main.h5")) as f:
        assert f["near"][:].tolist() == f["virtual"][:].tolist() == [1, 2, 3]
        with pytest.raises(ars.ArrayStoreError, match="outside"):
            f["local"]


def test_a_failed_request_is_not_taken_for_a_missing_member(website, tmp_path):
    with h5py.File(tmp_path / "large.h5", "w") as f:
        f["first"] = np.zeros(300_000)
        f.create_group("group")["late"] = 1
    with ours.File(website.url("large.h5")) as f:
        website.fault = lambda request: 403
        with pytest.raises(PermissionError):
            f.get("group/late")
