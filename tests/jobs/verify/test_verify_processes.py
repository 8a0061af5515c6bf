"""A long comparison is shared with other processes, wherever that can neither fail nor hang."""

import multiprocessing
import subprocess
import sys

import h5py
import numpy as np
import pytest

import arraystore as ars
from arraystore.jobs.runtime.budget import Budget
from arraystore.jobs.verify import processes, values

VALUES = np.arange(3 * 2**20, dtype="f8").reshape(-1, 2**15)
# Processes start at once, and the caller waits for them, so they are sure to get tasks.
EAGER = """
from arraystore.jobs.verify import processes
has_room = processes._Processes.has_room
patch = {"SECONDS_ALONE": 0, "SECONDS_WORTH_SHARING": 0}
def patient(self, left):
    self._started.result()
    return has_room(self, left)
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(1, 2**15), compression="lzf")
    changed = VALUES.copy()
    changed[-1, 5] = -1
    ars.convert({"x": changed}, folder / "out", format="zarr")
    return folder / "in.h5", folder / "out"


@pytest.fixture
def shared(monkeypatch):
    """A list that gets each task that is given to another process."""
    names, given, submit = {}, [], processes._Processes.submit
    exec(EAGER, names)
    for name, value in names["patch"].items():
        monkeypatch.setattr(processes, name, value)
    monkeypatch.setattr(processes._Processes, "has_room", names["patient"])
    monkeypatch.setattr(
        processes._Processes, "submit", lambda self, task: (given.append(task), submit(self, task))
    )
    return given


OPTIONS = {"workers": 2, "memory": "1GiB"}
FOUND = "values differ, first at [95, 5]"


def test_processes_find_the_difference_and_end_with_the_call(pair, shared):
    before = set(multiprocessing.active_children())
    source, store = (ars.open(path)["x"] for path in pair)
    both = {
        "files": source,
        "memory": VALUES,
        "join": ars.concat([source.lazy[:9], source.lazy[9:]]),
    }
    report = ars.verify(both, {name: store.lazy[: len(both[name])] for name in both}, **OPTIONS)
    assert [line.split(":")[0] for line in report.problems if FOUND in line] == [
        f"/{name}" for name in sorted(both)
    ]
    assert shared and all(task.function is values._compare_elsewhere for task in shared)
    assert set(multiprocessing.active_children()) <= before


def test_small_comparison_starts_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_Processes", None)
    assert ars.verify(VALUES[:2], ars.convert(VALUES[:2], tmp_path / "out"), **OPTIONS).ok


def test_comparison_does_not_wait_while_the_caller_holds_the_lock_of_h5py(pair, shared):
    with h5py.File(pair[0]) as file:
        for name, dataset in file.items():
            assert FOUND in str(ars.verify(dataset, pair[1] / name, **OPTIONS))
            assert ars.verify(dataset, **OPTIONS).ok
    assert not shared


def test_comparison_works_in_a_daemonic_worker(pair, shared, monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert FOUND in str(ars.verify(*pair, **OPTIONS)) and not shared


def test_processes_count_against_the_memory_budget():
    for memory, workers in (("64MiB", 1), ("400MiB", 3), ("8GiB", 8)):
        assert processes.affordable(Budget.of("threads", 8, memory)).workers == workers


def test_script_needs_no_main_guard(pair, tmp_path):
    (tmp_path / "script.py").write_text(
        f"{EAGER}\nvars(processes).update(patch); processes._Processes.has_room = patient\n"
        f"import sys, arraystore\nprint(arraystore.verify(*sys.argv[1:], **{OPTIONS}))"
    )
    command = [sys.executable, tmp_path / "script.py", *pair]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count(FOUND) == 1 and not done.stderr
