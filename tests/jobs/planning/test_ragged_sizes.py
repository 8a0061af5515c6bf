"""The memory budget holds however long elements are spread through a ragged array."""

import tracemalloc

import h5py
import numpy as np
import pytest

import arraystore as ars
from arraystore.jobs.planning import ragged
from arraystore.model.elements import objects
from arraystore.model.sizes import OBJECT_OVERHEAD
from arraystore.virtual.memory import MemoryArray

MIB = 1 << 20


@pytest.mark.parametrize("seed", range(4))
def test_no_run_takes_more_than_was_measured_or_far_less(seed):
    random = np.random.default_rng(seed)
    lengths = (random.pareto(1, 20_000) * 5).clip(0, 10**5).astype(int)
    start = random.integers(19_000)
    lengths[start : start + 300] = 3000
    runs = ragged.measure(MemoryArray([bytes(n) for n in lengths]))
    ends = np.cumsum([0, *(lengths + 4 + OBJECT_OVERHEAD)])
    assert runs.mean == pytest.approx(lengths.mean() + 4)
    for count in (1, 2, 50, 300, 9000, 20_000):
        most = (ends[count:] - ends[:-count]).max()
        assert most <= runs.memory(count) <= 3 * most
        assert runs.longest_within(runs.memory(count)) >= count
    assert runs.memory(runs.longest_within(MIB)) <= MIB


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("where", [slice(301, 461), slice(13, 1613, 10)], ids=["together", "apart"])
@pytest.mark.parametrize("name", ["out", "out.h5"])
def test_long_rows_among_empty_ones_stay_within_the_budget(where, name, tmp_path):
    rows = [np.zeros(0, "u1")] * 2000
    rows[where] = [np.random.default_rng(0).integers(0, 256, MIB // 4, "u1")] * 160
    source, job = {"x": objects(rows, (2000,))}, ars.convert if name == "out" else ars.export
    job({"x": source["x"][:2]}, tmp_path / f"imports-{name}")
    assert peak_of(lambda: job(source, tmp_path / name, memory="24MiB", workers=1)) < 24 * MIB
    made = ars.open(tmp_path / name)["x"]
    assert peak_of(lambda: made[0]) < 2 * MIB
    assert [row.tobytes() for row in made[...]] == [row.tobytes() for row in rows]


@pytest.mark.parametrize("format", ["memmap", "zarr"])
def test_many_short_strings_fit_a_small_budget(format, tmp_path):
    words = [str(n) for n in range(200_000)]
    made = ars.convert({"x": words}, tmp_path / "out", memory="64MiB", workers=2, format=format)
    assert made["x"][...].tolist() == words


def test_what_was_never_written_is_not_measured(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.create_dataset("x", (10**9,), h5py.string_dtype(), chunks=(100,))[12345] = "word"
    made = ars.convert(tmp_path / "in.h5", tmp_path / "out")["x"]
    assert made[12344:12346].tolist() == [b"", b"word"]


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}, {"libver": "latest"}])
def test_lengths_from_an_hdf5_file_are_those_of_the_elements_h5py_reads(options, tmp_path):
    with h5py.File(tmp_path / "in.h5", "w", **options) as file:
        words = [["", "\N{SNOWMAN}" * (n % 7)] for n in range(5000)]
        file.create_dataset("words", data=words, dtype=h5py.string_dtype())
        file.create_dataset("rows", (9,), h5py.vlen_dtype("f8"))[4] = np.ones(70_000)
        file.create_dataset("chunked", data=["a"], dtype=h5py.string_dtype(), chunks=(1,))
        file.create_dataset("unwritten", (3,), h5py.string_dtype())
        wanted = {n: [memoryview(x).nbytes for x in file[n][...].flat] for n in ("words", "rows")}
    opened = ars.open(tmp_path / "in.h5")
    for name, sizes in wanted.items():
        assert np.concatenate(list(opened[name]._node.element_sizes())).tolist() == sizes
    assert all(opened[name]._node.element_sizes() is None for name in ("chunked", "unwritten"))


def test_long_rows_of_an_hdf5_file_stay_within_the_budget(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        rows = file.create_dataset("x", (1000,), h5py.vlen_dtype("u1"))
        for number in range(300, 460):
            rows[number] = np.full(MIB // 4, number % 256, "u1")
    options = {"memory": "24MiB", "workers": 1}
    assert peak_of(lambda: ars.convert(tmp_path / "in.h5", tmp_path / "out", **options)) < 24 * MIB
    assert ars.verify(tmp_path / "in.h5", tmp_path / "out").ok
