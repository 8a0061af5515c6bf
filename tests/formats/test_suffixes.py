"""Every call reads a name's suffix alike."""

import h5py
import numpy as np
import pytest

import arraystore as ars
from arraystore.formats.suffixes import named_kind


def test_only_text_is_known_under_a_compressed_name():
    names = ["a.CSV.gz", "a.tsv", "a.parquet.gz", "a.h5.gz", "a.H5", "a.npy/b", "a.gz"]
    assert list(map(named_kind, names)) == ["csv", "tsv", None, None, "hdf5", None, None]


@pytest.mark.parametrize("suffix", ["h5ad", "nc", "NWB"])
def test_a_store_named_like_hdf5_is_made_with_a_warning(suffix, tmp_path):
    store, empty, file = (tmp_path / f"{name}.{suffix}" for name in "abc")
    with pytest.warns(UserWarning, match="Zarr directory.*export"):
        ars.convert(np.arange(3), store)
    with pytest.warns(UserWarning, match="Zarr directory.*export"):
        ars.open(empty, "a")
    assert ars.transform(np.negative, store, store, overwrite=True)[:].tolist() == [0, -1, -2]
    ars.transform(np.negative, store, file)
    assert store.is_dir() and empty.is_dir() and h5py.is_hdf5(file)


@pytest.mark.parametrize("name", ["a.jsonl", "a.png", "a"])
def test_a_file_of_an_unknown_kind_is_not_called_damaged(name, tmp_path):
    (tmp_path / name).write_text('{"x": 1}\n')
    for call in (ars.open, lambda path: ars.convert(path, tmp_path / "out")):
        with pytest.raises(ars.ArrayStoreError, match="not a supported format") as caught:
            call(tmp_path / name)
        assert isinstance(caught.value, OSError) and isinstance(caught.value, ValueError)
        assert "Damaged" not in type(caught.value).__name__
