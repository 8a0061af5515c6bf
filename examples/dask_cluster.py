"""Read gzip HDF5 on a Dask cluster, change it and its shape, and write HDF5.

python examples/dask_cluster.py IMAGES.h5 DATASET OUT.h5 [SCHEDULER_ADDRESS]
"""

import sys

from distributed import Client

import arraystore as ars


def halve(images):
    """Average each square of four pixels."""
    count, height, width = images.shape[:3]
    even = images[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(count, height // 2, 2, width // 2, 2, *images.shape[3:]).mean((2, 4), "f4")


def shrink(images, dest, client, func=halve, **options):
    return ars.transform(func, images, dest, executor=client, compression="gzip", **options)


if __name__ == "__main__":
    source, name, dest, *address = sys.argv[1:]
    with Client(*address) if address else Client(dashboard_address=None) as client:
        print(shrink(ars.open(source)[name], dest, client, progress=True).values())
