"""What the tests run in other processes. Kept apart, so that a spawned worker imports little."""

import numpy as np


def rows_are_their_index(array, seed):
    rows = np.random.default_rng(seed).integers(0, len(array), 200)
    singles = np.stack([array[row] for row in rows[:10]])
    return bool((array[rows] == rows[:, None]).all() and (singles == rows[:10, None]).all())


def run_epoch(loader, arrays):
    assert all(rows_are_their_index(array, 1) for array in arrays)
    assert sum(len(batch[0]) for batch in loader) == len(arrays[0])


def write_slices(array, worker, workers):
    for start in range(7 * worker, len(array), 7 * workers):
        array[start : start + 7] = np.arange(start, start + 7)[:, None] + 1


def count_up(array, times):
    for _ in range(times):
        with array.locked(), array.locked():
            array[0, 0] = array[0, 0] + 1


def append_rows(array, first, count):
    for value in range(first, first + count):
        array.append(np.full((1, array.shape[1]), value))


def private_memory():
    """The bytes that this process does not share with others or with files."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024


def growth_over_two_epochs(dataset, results):
    rng, sizes = np.random.default_rng(0), []
    for _ in range(2):
        for _ in range(20):
            dataset.__getitems__(rng.integers(0, len(dataset), 5000).tolist())
        sizes.append(private_memory())
    results.put(sizes[1] - sizes[0])
