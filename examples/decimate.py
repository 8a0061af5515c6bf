"""Decimate every channel of a (time, channels) recording 400-fold, whatever its size.

python examples/decimate.py RECORDING.h5 DATASET OUT.h5
"""

import sys

import scipy.signal

import arraystore as ars


def decimate(block):
    for factor in (10, 10, 4):
        block = scipy.signal.decimate(block, factor, axis=0)
    return block


def by_channel(recording, dest, **options):
    """Each call gets whole channels, so the result is exact. Every chunk is decoded just once."""
    return ars.transform(decimate, recording, dest, split_axis=1, **options)


def by_time(recording, dest, **options):
    """For channels too long for memory. The overlap lets the filters' transients die away."""
    return ars.transform(decimate, recording, dest, ratio=1 / 400, overlap=40_000, **options)


if __name__ == "__main__":
    source, name, dest = sys.argv[1:]
    print(by_channel(ars.open(source)[name], dest, progress=True)[name.rpartition("/")[2]])
