"""A loader over a server gives the batches that it would from a disk, with many requests in flight."""

import pickle
import threading
import tracemalloc
import warnings

import h5py
import numpy as np
import pytest

import arraystore as ars

MIB = 2**20
RNG = np.random.default_rng(0)
FIELDS = {
    "x": RNG.integers(0, 256, (300, 20, 50), "u1"),
    "y": np.arange(300),
    "ids": [RNG.integers(0, 9, n) for n in RNG.integers(1, 30, 300)],
}


def same(found, expected):
    assert len(found) == len(expected) > 0
    np.testing.assert_equal(found, expected)


def both(website, data, name="a.zarr", **options):
    local = ars.convert(data, website.root / name, **options)
    return ars.open(website.put(website.root / name)), local


def epoch(dataset, size=16, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a global shuffle")
        return list(ars.Loader(dataset, size, **options))


def fields(store, *names):
    return ars.Dataset({name: store[name] for name in names})


CASES = {
    "in order": lambda s: epoch(fields(s, "x", "y", "ids"), buffer="200KB"),
    "held": lambda s: epoch(fields(s, "x", "y"), shuffle=True),
    "dense": lambda s: epoch(fields(s, "x", "ids"), shuffle=True, buffer="300KB", workers=0),
    "scattered": lambda s: epoch(fields(s, "x", "y"), shuffle=True, buffer="40KB"),
    "blocks": lambda s: epoch(fields(s, "x", "y"), shuffle="blocks", buffer="200KB"),
    "a rank": lambda s: epoch(fields(s, "x"), shuffle=True, buffer="1MB", rank=1, world_size=3),
    "weights": lambda s: epoch(fields(s, "x"), shuffle=True, buffer="1MB", weights=FIELDS["y"]),
    "buckets": lambda s: epoch(fields(s, "ids", "y"), shuffle=True, bucket="ids"),
    "windows": lambda s: epoch(fields(s, "x").windows(3, pad=0), shuffle=True, buffer="1MB"),
    "packed": lambda s: epoch(ars.Dataset(s["ids"]).packed(32), 4, shuffle=True),
    "patches": lambda s: epoch(fields(s, "x").subset(range(40)).patches((4, 4)), 4, shuffle=True),
    "joined": lambda s: epoch(ars.concat([fields(s, "y"), fields(s, "y")]), shuffle=True),
}


@pytest.mark.parametrize("format", ["memmap", "zarr"])
def test_batches_are_those_of_the_same_store_on_disk(format, website):
    remote, local = both(website, FIELDS, format=format)
    for case in CASES.values():
        same(case(remote), case(local))


def test_other_fields_come_with_the_pools_of_large_chunks(website):
    with h5py.File(website.root / "a.h5", "w") as file:
        file.create_dataset("chunked", data=FIELDS["x"], chunks=(20, 20, 50), compression=1)
        file["plain"], file["y"] = FIELDS["x"], FIELDS["y"]
    batches = epoch(ars.open(website.put(website.root / "a.h5")), shuffle=True, buffer="400KB")
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(300))
    for batch in batches:
        same([batch["chunked"], batch["plain"]], [FIELDS["x"][batch["y"]]] * 2)


@pytest.mark.parametrize("kind", ["in order", "blocks", "global", "transform", "patches"])
def test_many_requests_are_in_flight_at_once(kind, website):
    """The server holds each request after the first few until eight have come."""
    np.save(website.root / "a.npy", np.zeros((24, 1024, 1024), "u1"))
    website.freeze()
    dataset = ars.Dataset(ars.open(website.put(website.root / "a.npy")))
    options = {
        "blocks": {"shuffle": "blocks", "buffer": "128MiB"},
        "global": {"shuffle": True, "buffer": "128MiB"},
        "transform": {"transform": np.negative, "workers": 1},
    }
    waiting, enough = [], threading.Event()

    def hold(request):
        waiting.append(request)
        if len(waiting) >= 8:
            enough.set()
        enough.wait(0.01 if len(website.requests) <= 7 else 10)
        waiting.remove(request)

    website.requests.clear()
    website.fault = hold
    dataset = dataset.patches((2, 1024)) if kind == "patches" else dataset
    assert len(epoch(dataset, 1, **options.get(kind, {}))) == 24
    assert enough.is_set()


def test_small_rows_share_requests_or_the_loader_says_how_they_could(website):
    remote, _ = both(website, np.zeros((4000, 1000), "u1"))
    website.requests.clear()
    assert len(list(ars.Loader(remote, 100, shuffle=True, buffer="4MB"))) == 40
    assert len(website.requests) < 50
    with pytest.warns(UserWarning, match="shuffle='blocks'"):
        ars.Loader(remote, 100, shuffle=True, buffer="500KB")


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_fetching_ahead_stays_within_the_buffer(shuffle, website):
    np.save(website.root / "a.npy", np.zeros((640, 100_000), "u1"))
    website.freeze()  # What the server allocates in this process would count too.
    remote = ars.open(website.put(website.root / "a.npy"))
    tracemalloc.start()
    try:
        loader = ars.Loader(remote, 4, shuffle=shuffle, buffer="16MiB", workers=0)
        assert sum(map(len, loader)) == 640
        assert tracemalloc.get_traced_memory()[1] < 1.25 * 16 * MIB + 2 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", ["memmap", "zarr"])
def test_a_dataset_keeps_its_handle_s_options_and_cache(format, website, tmp_path):
    matrix = pytest.importorskip("scipy.sparse").csr_array(FIELDS["x"][:, 0] // 200)
    ars.convert(FIELDS | {"cells": matrix}, website.root / "a.zarr", format=format)
    url = website.put(website.root / "a.zarr")
    assert len(ars.Dataset(url)) == len(ars.SparseArray(f"{url}/cells")) == 300

    website.fault = lambda request: None if "Pass" in request.headers else 403
    store = ars.open(url, storage_options={"headers": {"Pass": "1"}}, cache=tmp_path / "cache")
    dataset = ars.Dataset({**store, "cells": ars.SparseArray(store["cells"], dense=True)})
    dataset = pickle.loads(pickle.dumps(dataset))
    for shuffle in (False, True, "blocks"):
        website.requests.clear()
        for batch in epoch(dataset, shuffle=shuffle, buffer="200KB"):
            same(
                [batch["x"], batch["cells"]],
                [FIELDS["x"][batch["y"]], matrix[batch["y"]].toarray()],
            )
        assert bool(website.requests) == (shuffle is False)


def test_a_failure_reaches_the_loop(website):
    remote, _ = both(website, FIELDS)
    loader = ars.Loader(fields(remote, "x", "y"), 16)
    website.fault = lambda request: 403
    with pytest.raises(PermissionError):
        list(loader)
