"""Subtract each frame's median in a pool of processes, and keep the result in the same file.

python examples/h5py_pool.py RUN.h5

This is an ordinary h5py script but for its import. With `import h5py` it stops at `pool.starmap`,
with "TypeError: h5py objects cannot be pickled".
"""

import sys
from multiprocessing import Pool

import numpy as np

import arraystore.h5py as h5py


def subtract_median(frames, out, i):
    frame = frames[i]
    out[i] = frame - np.median(frame)


if __name__ == "__main__":
    with h5py.File(sys.argv[1], "r+") as f, Pool() as pool:
        frames = f["frames"]
        out = f.require_dataset("corrected", frames.shape, "f4", compression="gzip")
        out.attrs["method"] = "median"
        pool.starmap(subtract_median, [(frames, out, i) for i in range(len(frames))])
