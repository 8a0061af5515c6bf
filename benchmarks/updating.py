"""Results that go back into HDF5 (S7). Every side ends with a sync."""

import subprocess

import deflate
import h5py
import numpy as np

import arraystore as ars
from arraystore.bench.timing import race
from benchmarks.harness import OURS, Row, data_for, disk_size, remove, sync
from benchmarks.jobs import writing
from benchmarks.reads import on_all_cores


def exports_and_updates(folder):
    data, source, out = data_for("150 KB"), folder / "run.h5", folder / "out.h5"
    ars.export({"images": data}, source, chunks="rows", compression="gzip")
    with h5py.File(source, "r+") as file:
        file["scores"] = np.zeros(len(data))
        stored = [file["images"].id.read_direct_chunk((n, 0, 0, 0))[1] for n in range(len(data))]
    # An export inflates each chunk to find damage, which h5py's copy would pass on.
    check = on_all_cores(lambda chunk: len(deflate.zlib_decompress(chunk, data[0].nbytes)), stored)

    def h5py_copy():
        with h5py.File(source) as old, h5py.File(out, "w") as new:
            for name in old:
                old.copy(name, new)
        sync(out)

    def cp():
        subprocess.run(["cp", source, out], check=True)
        sync(out)

    contestants = {
        OURS: writing(out, lambda: ars.export(source, out)),
        "h5py's copy": writing(out, h5py_copy),
        "cp and a sync": writing(out, cp),
        "libdeflate alone": lambda _: check,
    }
    size, timings = disk_size(source), race(contestants, 7, 8)
    yield Row(
        "S7 export unchanged gzip HDF5", size, timings, {"h5py's copy": 0.8}, "libdeflate alone"
    )

    scores = np.random.default_rng(0).random

    def update(how):
        return writing(out, lambda: ars.export({"scores": scores(len(data))}, source, update=how))

    def h5py_write():
        with h5py.File(source, "r+") as file:
            file["scores"][...] = scores(len(data))
        sync(source)

    timings = race({OURS: update(True), "cp and a sync": writing(out, cp)}, 7, 6)
    direct = race({OURS: update("in-place"), "h5py": writing(out, h5py_write)}, 5)
    note = "in place {:.0f} ms, and through h5py {:.0f} ms".format(
        *(timing.median * 1000 for timing in direct.values())
    )
    yield Row("S7 update one small dataset", size, timings, {"cp and a sync": 0.5}, note=note)
    remove(out), remove(source)


CASES = {"S7": exports_and_updates}
