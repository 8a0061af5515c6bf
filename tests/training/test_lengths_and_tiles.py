"""What samplers ask of arrays: the lengths of ragged rows, and chunks that suit patches."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arraystore as ars


def test_lengths_are_those_of_the_rows_in_every_kind_of_array(layout, tmp_path):
    expected = np.arange(700) * 7 % 23
    rows = [np.arange(length, dtype="u2") for length in expected]
    stored = ars.convert({"ids": rows}, tmp_path / "s", format=layout)["ids"]
    exported = ars.export({"ids": stored}, tmp_path / "a.h5")["ids"]
    for array in (stored, exported):
        assert_array_equal(array.lengths, expected, strict=True)
        assert_array_equal(array.lazy[::-3].lengths, expected[::-3])
        assert array.lazy[:0].lengths.shape == (0,)
    assert_array_equal(ars.concat([stored, exported]).lengths, np.tile(expected, 2))


def test_strings_count_their_bytes_and_other_types_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = np.array([["", "é"], ["abc", "d"]], h5py.string_dtype())
        file["one"], file["numbers"] = "ab", [1, 2]
    for store in (ars.open(tmp_path / "a.h5"), ars.convert(tmp_path / "a.h5", tmp_path / "s")):
        assert store["text"].lengths.tolist() == [[0, 2], [3, 1]]
        assert store["one"].lengths == 2
        with pytest.raises(TypeError, match="only ragged"):
            _ = store["numbers"].lengths


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((2, 40, 70, 50), (1, 32, 32, 32)),
        ((2, 3, 100, 130), (1, 3, 64, 64)),
        ((2, 9000), (1, 4096)),
        ((5000,), (4096,)),
    ],
)
def test_tiles_cut_the_long_axes_of_each_row(shape, chunks, tmp_path):
    values = np.random.default_rng(0).integers(0, 9, shape, "u1")
    stored = ars.convert(values, tmp_path / "s", chunks="tiles")
    assert stored.chunks == chunks
    assert_array_equal(stored[...], values)
