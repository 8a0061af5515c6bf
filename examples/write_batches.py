"""Write batches of features with their labels, without knowing how many there will be.

python examples/write_batches.py OUT.zarr BATCHES      (750 batches make 74 GB)
"""

import sys

import numpy as np

import arraystore as ars


def batches(count, shape=(120, 10, 10, 2048)):
    """Stands in for a model's outputs."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        features = np.maximum(rng.random(shape, "f4") - 0.5, 0)
        yield {"features": features, "labels": rng.integers(0, 1000, shape[0])}


def all_at_once(source, dest, format="memmap"):
    """The store appears when the last batch is in, with its arrays in step."""
    return ars.convert(source, dest, format=format, progress=True)


def as_they_come(source, dest, format="memmap"):
    """Each batch is on the disk, and can be read, as soon as `append` returns."""
    store = ars.open(dest, "a")
    for batch in source:
        for name, rows in batch.items():
            if name not in store:
                store.create_array(name, (0, *rows.shape[1:]), rows.dtype, format=format)
            store[name].append(rows)
    return store


if __name__ == "__main__":
    print(all_at_once(batches(int(sys.argv[2])), sys.argv[1]).values())
