"""The main job: convert HDF5, change it from four processes, and export it again.

python examples/quickstart.py [FILE.h5]
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import arraystore as ars


def make_sample(path):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        images = rng.normal(128, 8, (4000, 32, 32, 3)).astype("u1")
        file.create_dataset("images", data=images, compression="gzip").attrs["units"] = "counts"
        file["labels"] = rng.integers(0, 10, 4000)


def arrays_in(group, path="", seen=()):
    for name, member in group.items():
        if isinstance(member, ars.Array):
            yield f"{path}/{name}", member
        elif isinstance(member, ars.Group) and member not in (*seen, group):
            yield from arrays_in(member, f"{path}/{name}", (*seen, group))


def reverse(array, start, stop):
    """Runs in a worker. The array came as a few hundred bytes, and no lock is needed."""
    array[start:stop] = array[start:stop][::-1]


def main(source, folder):
    began = time.perf_counter()
    store = ars.convert(source, folder / "data.zarr", progress=True)
    print(f"converted {source} in {time.perf_counter() - began:.2f} s")
    print("the store is the same as the file:", ars.verify(source, store).ok)

    writable = dict(arrays_in(ars.open(folder / "data.zarr", "r+")))
    usable = [name for name, array in writable.items() if array.ndim and array.size]
    if not usable:
        sys.exit("the file has no array with rows to change")
    name = max(usable, key=lambda name: writable[name].nbytes)
    array = writable[name]
    rows = max(1, min(len(array), 64 * 2**20 * len(array) // array.nbytes))
    edges = [rows * n // 13 for n in (0, 3, 7, 8, 13)]
    ranges = list(itertools.pairwise(edges))
    expected = array[np.concatenate([np.arange(start, stop)[::-1] for start, stop in ranges])]
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.starmap(reverse, [(array, start, stop) for start, stop in ranges])
    print(f"four processes reversed the rows {ranges} of {name} {array.shape}")

    exported = ars.export(store, folder / "out.h5", progress=True)
    report = ars.verify(expected, exported[name].lazy[:rows])
    wrong = [problem for problem in report.problems if "attribute" not in problem]
    print("the exported file has their changes:", not wrong)
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="arraystore-demo-") as scratch:
        if len(sys.argv) < 2:
            make_sample(Path(scratch, "sample.h5"))
        try:
            main(sys.argv[1] if len(sys.argv) > 1 else Path(scratch, "sample.h5"), Path(scratch))
        except ars.ArrayStoreError as error:
            sys.exit(f"error: {error}")
