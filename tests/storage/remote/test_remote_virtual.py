"""On a server we size virtual datasets ourselves. libhdf5, on the local files, says what is right."""

import h5py
import numpy as np
import pytest

import arraystore as ars

ROWS = np.arange(1, 31, dtype="i4").reshape(10, 3)


@pytest.mark.parametrize("how", ["numbered", "interleaved", "shifted", "empty"])
def test_unlimited_virtual_datasets_read_as_in_h5py(how, website, tmp_path):
    endless = h5py.h5s.UNLIMITED

    def space(shape, *slab):
        found = h5py.h5s.create_simple(shape, (endless, 3))
        found.select_hyperslab(*slab) if slab else None
        return found

    for number, length in enumerate([2, 2, 2] if how == "numbered" else [4, 2]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("y", data=ROWS[number : number + length], maxshape=(None, 3))
    rest, creation = ((endless, 1), (1, 1), (1, 3)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    mappings = {
        "numbered": [("%b", ((1, 0), (endless, 1), (3, 1), (2, 3)), ())],
        "interleaved": [
            (n, ((n, 0), (endless, 1), (2, 1), (1, 3)), ((0, 0), *rest)) for n in (0, 1)
        ],
        "shifted": [(0, ((5, 0), (1, 1), (1, 1), (endless, 3)), ((1, 0), *rest))],
        "empty": [(1, ((5, 0), *rest), ((2, 0), *rest))],
    }
    for name, filled, taken in mappings[how]:
        creation.set_virtual(
            space((9, 3), *filled), f"{name}.h5".encode(), b"y", space((2, 3), *taken)
        )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT32, space((9, 3)), creation)
    with h5py.File(tmp_path / "a.h5") as file:
        array = ars.open(website.url("a.h5"))["x"]
        np.testing.assert_array_equal(array[...], file["x"][...], strict=True)
    assert ars.verify(ars.convert(website.url("a.h5"), tmp_path / "a.zarr"), tmp_path / "a.h5")
