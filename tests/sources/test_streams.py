from itertools import pairwise

import numpy as np
import pytest

import arraystore as ars
from arraystore.sources.streams import Stream


@pytest.fixture(params=["memmap", "zarr", "hdf5"])
def write(request, tmp_path):
    def write(batches, **options):
        if request.param == "hdf5":
            return ars.export(batches, tmp_path / "out", **options)
        return ars.convert(batches, tmp_path / "out", format=request.param, **options)

    return write


def uneven(*rows):
    return np.fromiter(rows, object, len(rows))


def test_paired_arrays_stay_in_step_across_uneven_batches_and_blocks(write):
    x, y = np.arange(3000 * 200, dtype="f4").reshape(3000, 200), np.arange(3000)
    cuts = [0, 0, 1, 700, 700, 2999, 3000]
    batches = ({"x": x[a:b], "of/y": y[a:b]} for a, b in pairwise(cuts))
    out = write(batches, memory="4MiB", workers=1)
    np.testing.assert_array_equal(out["x"][:], x, strict=True)
    np.testing.assert_array_equal(out["of/y"][:], y, strict=True)


def test_a_source_may_reuse_its_buffers(write):
    def batches():
        buffer, words = np.zeros((2, 3), int), np.array(["", ""], object)
        for n in range(4):
            buffer[:], words[:] = n, str(n)
            yield {
                "x": buffer,
                "ragged": uneven(buffer[0], buffer[1, :1]),
                "words": uneven(words, words[:1]),
            }

    out = write(batches())
    assert out["x"][:, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert [row.tolist() for row in out["ragged"][::2]] == [[n] * 3 for n in range(4)]
    assert [int(row[0]) for row in out["words"][::2]] == [0, 1, 2, 3]


def test_later_batches_of_another_type_are_taken_if_no_value_changes(write):
    out = write(iter([{"x": np.array([1], "i2")}, {"x": [2.0]}, {"x": np.array([3], ">u8")}]))
    np.testing.assert_array_equal(out["x"][:], np.array([1, 2, 3], "i2"), strict=True)


def test_ragged_fields_take_batches_whose_rows_happen_to_be_even_or_empty(write):
    batches = [[[1], [2, 3]], [[4, 5], [6, 7]], [[], []], [[], [8]]]
    out = write({"t": rows} for rows in batches)
    assert [row.tolist() for row in out["t"][:]] == [row for rows in batches for row in rows]


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"x": [1]}, {"x": [1.5]}, "'x' in batch 1 has type float64"),
        ({"x": np.zeros(1, "u1")}, {"x": np.array([-1], "i1")}, "uint8 cannot hold"),
        ({"x": [0.5]}, {"x": [2**53 + 1]}, "float64 cannot hold"),
        ({"x": np.array([b"ab"])}, {"x": np.array([b"abc"])}, "cannot hold"),
        ({"x": [1]}, {"x": ["1"]}, "'x' in batch 1 has type object"),
        ({"x": ["a"]}, {"x": [1]}, "'x' in batch 1 has elements of type int"),
        ({"x": ["a"]}, {"x": [b"\xff"]}, "elements of type bytes"),
        ({"x": [[1, 2]]}, {"x": [[1, 2, 3]]}, r"rows of shape \(3,\), not \(2,\)"),
        ({"x": [[1], [2, 3]]}, {"x": [[0.5], [2, 3]]}, "int64 cannot hold"),
        ({"x": [[1], [2, 3]]}, {"x": [1, 2]}, r"a row of shape \(\)"),
        ({"x": [1], "y": [1]}, {"x": [1]}, "batch 1 has 'x', but the first has 'x', 'y'"),
        ({"x": [1], "y": [1]}, {"x": [1], "y": [1, 2]}, "equally long"),
        ({"x": [1]}, {"x": [1], "/x": [2]}, "distinct names"),
        ({"x": [1]}, {}, "distinct names"),
    ],
)
def test_a_batch_unlike_the_first_is_refused_and_nothing_is_left(tmp_path, first, later, message):
    with pytest.raises(ars.ArrayStoreError, match=message):
        ars.convert(iter([first, later]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_error_in_the_source_reaches_the_caller_and_keeps_the_old_version(write, tmp_path):
    def failing():
        yield {"x": np.zeros((3000, 200))}
        raise ZeroDivisionError

    write(iter([{"x": [1, 2]}]))
    with pytest.raises(ZeroDivisionError):
        write(failing(), overwrite=True, memory="4MiB", workers=1)
    assert ars.open(tmp_path / "out")["x"][:].tolist() == [1, 2]


def test_batches_without_rows_give_an_empty_array_of_their_type(write):
    out = write(iter([{"x": np.zeros((0, 3), "f4")}]))
    assert (out["x"].shape, out["x"].dtype) == ((0, 3), "f4")


def test_a_source_without_batches_is_refused(write):
    with pytest.raises(ars.ArrayStoreError, match="no batch"):
        write(iter([]))


def test_single_rows_are_gathered_into_whole_blocks():
    stream = Stream(np.array([n]) for n in range(250))
    blocks = [(start, values.tolist()) for _, start, values in stream.blocks({"/": 100})]
    assert blocks == [(n, list(range(n, min(n + 100, 250)))) for n in (0, 100, 200)]


@pytest.mark.parametrize("spelled", [str, lambda path: path])
def test_an_iterator_of_paths_is_not_taken_for_batches(tmp_path, spelled):
    ars.export(np.arange(3), tmp_path / "a.h5")
    with pytest.raises(TypeError, match="to join files, pass their pattern"):
        ars.convert(map(spelled, tmp_path.glob("*.h5")), tmp_path / "all.zarr")
