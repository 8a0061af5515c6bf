"""Splits, orders and saved states that must mean the same in every release.

`tests/training/orders_0_1.json` was printed by running this module on release 0.1.0. Never make it
again from later code: a user's split and checkpoint depend on it.
"""

import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import arraystore as ars

STEPS = 3


def digest(values):
    flat = np.concatenate([np.arange(0), *(np.ravel(v) for v in values)]).astype("<i8")
    return f"{len(flat)} {flat[:4].tolist()} {hashlib.sha256(flat.tobytes()).hexdigest()[:12]}"


def datasets(folder):
    """Each has the field "row", which holds the number of its row."""
    with h5py.File(Path(folder) / "chunked.h5", "w") as file:
        rows = np.arange(6000)
        file.create_dataset("row", data=rows, chunks=(700,), compression="gzip")
        file.create_dataset("x", data=np.zeros((6000, 64), "i4"), chunks=(100, 64))
    edges = itertools.pairwise(np.cumsum([0, 40, 3, 0, 25, 61, 17, 90, 8]))
    episodes = ars.Dataset(ars.concat([{"row": np.arange(*edge)} for edge in edges]))
    small, large = (ars.Dataset({"row": np.arange(n)}) for n in (103, 70_001))
    chunked = ars.Dataset(ars.open(Path(folder) / "chunked.h5"))
    found = {"small": small, "large": large, "episodes": episodes, "chunked": chunked}
    for name, data in list(found.items()):
        first, _, last = data.split(0.7, 0.2, 0.1, seed=3)
        found[f"{name}, first split"], found[f"{name}, last split"] = first, last
        found[f"{name}, split twice"] = first.split(0.5, 0.5, seed=1)[1]
        found[f"{name}, windows"] = data.windows(3, 2)
        found[f"{name}, split windows"] = data.windows(3, 2).split(0.6, 0.4)[0]
    for number, part in enumerate(episodes.split(0.6, 0.4, seed=2, by="part")):
        found[f"episodes, parts {number}"] = part
        found[f"episodes, windows of parts {number}"] = part.windows(2)
    found["episodes, parts of windows"] = episodes.windows(5).split(0.5, 0.5, by="part")[0]
    return found


LOADERS = {
    "in order": {},
    "shuffled": {"shuffle": True, "seed": 5},
    "rank 1 of 3": {"shuffle": True, "rank": 1, "world_size": 3},
    "rank 0 of 2, in order": {"rank": 0, "world_size": 2},
    "rank 2 of 4, whole batches": {"shuffle": True, "rank": 2, "world_size": 4, "drop_last": True},
}


def loader(data, options):
    return ars.Loader(data, len(data) // 23 + 1, buffer="256KiB", workers=0, **options)


def rows_of(batches):
    return digest(batch["row"] for batch in batches)


def observed(data, options):
    """Two epochs, then a state from a few steps into the third and what follows it."""
    running = loader(data, options)
    epochs = [rows_of(running), rows_of(running)]
    batches = iter(running)
    list(itertools.islice(batches, STEPS))
    state, resumed = running.state_dict(), loader(data, options)
    resumed.load_state_dict(state)
    return {"epochs": epochs, "state": state, "rest": rows_of(resumed)}


def noise():
    batches = ars.Loader(np.arange(9), 2, seed=4, transform=lambda _, rng: rng, shuffle=True)
    return [[int(n) for n in rng.bit_generator.seed_seq.entropy] for rng in batches]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = {"noise": noise()}
        for name, data in datasets(folder).items():
            lines[name] = digest([data.rows()])
            for label, options in LOADERS.items():
                lines[f"{name}: {label}"] = observed(data, options)
    shown = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in lines.items())
    sys.stdout.write(f"{{\n{shown}\n}}\n")
