"""Readers, writers and appenders in separate processes, killed at random.

ARRAYSTORE_STRESS_SECONDS sets how long each layout runs. Pass `-s` to see the counts.
"""

import mmap
import os
import random
import signal
import time
import traceback

import numpy as np
import pytest

import arraystore as ars

SECONDS = float(os.environ.get("ARRAYSTORE_STRESS_SECONDS", "2"))
ROWS, WIDTH, WRITERS, BATCH = 96, 24, 2, 3
ROLES = ("write", "write", "append", "append", "read", "read")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def shared(count):
    return np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)


class Run:
    """What the processes share. Each number has one writer, who sets it after the call returns."""

    def __init__(self, path, layout):
        self.path, self.layout = path, layout
        self.begun, self.acknowledged = shared(ROWS), shared(ROWS)  # each row's version
        self.calls = shared(len(ROLES))
        self.batches = shared(len(ROLES))  # each appender's last serial number

    def write(self, store, me, rng):
        """Writers own alternate rows, so they meet in every chunk."""
        rows = rng.sample(range(me, ROWS, WRITERS), 3)
        self.begun[rows] += 1
        store["table"][rows] = self.begun[rows][:, None]
        self.acknowledged[rows] = self.begun[rows]

    def append(self, store, me, rng):
        serial = self.batches[me] + 1
        store["log"].append([[me, serial, place] for place in range(BATCH)])
        self.batches[me] = serial

    def read(self, store, me, rng):
        least, appended = self.acknowledged.copy(), self.batches.sum()
        table = store["table"][rng.choice([slice(None), np.arange(ROWS)])]
        assert (table >= least[:, None]).all(), "an acknowledged write is not seen"
        assert (table <= self.begun[:, None]).all(), "a value was never written"
        if self.layout == "zarr":
            assert (table == table[:, :1]).all(), "a chunk is part old and part new"
        length = len(store["log"])
        assert length >= BATCH * appended, "an acknowledged append is not seen"
        whole_batches(store["log"][max(0, length - 20 * BATCH) : length])

    def start(self, me, seed):
        if pid := os.fork():
            return pid
        try:
            parent, rng = os.getppid(), random.Random(seed)
            store = dict(ars.open(self.path, "r" if ROLES[me] == "read" else "r+"))
            while os.getppid() == parent:
                getattr(self, ROLES[me])(store, me, rng)
                self.calls[me] += 1
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)


def whole_batches(rows):
    batches = rows.reshape(-1, BATCH, 3)
    assert (batches[:, :, 2] == np.arange(BATCH)).all(), "a batch is incomplete"
    assert (batches[:, :, :2] == batches[:, :1, :2]).all(), "two batches are mixed"
    return batches[:, 0, :2]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.timeout(SECONDS + 200)
def test_random_kills_lose_no_acknowledged_write_and_stop_no_reader(tmp_path, layout):
    run, rng = Run(tmp_path / "s.zarr", layout), random.Random(0)
    store = ars.open(run.path, "a")
    for name, shape, height in (("table", (ROWS, WIDTH), 4), ("log", (0, 3), 8)):
        chunks = (height, shape[1]) if layout == "zarr" else None
        store.create_array(name, shape, "i8", format=layout, chunks=chunks)
    run.read(store, 0, rng)
    pids, kills = [run.start(me, me) for me in range(len(ROLES))], 0
    try:
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            time.sleep(rng.uniform(0, 0.1))
            me, kills = rng.randrange(len(ROLES)), kills + 1
            status, pids[me] = kill(pids[me]), run.start(me, rng.random())
            assert status == -signal.SIGKILL, f"a process that was to {ROLES[me]} failed"
        before, end = run.calls.copy(), time.monotonic() + 90
        while (run.calls == before).any():
            assert time.monotonic() < end, f"a process hangs or has failed: {run.calls - before}"
            time.sleep(0.02)
    finally:
        statuses = [kill(pid) for pid in pids]
    assert set(statuses) == {-signal.SIGKILL}

    run.read(store, 0, rng)
    log = whole_batches(store["log"][...])
    for me, role in enumerate(ROLES):
        if role == "append":  # a batch that was killed before it was acknowledged is sent again
            serials = log[log[:, 0] == me, 1]
            assert (np.diff(serials) >= 0).all()
            assert set(range(1, run.batches[me] + 1)) <= set(serials.tolist())
    counts = {role: int(run.calls[np.array(ROLES) == role].sum()) for role in ROLES}
    print(f"\n{layout}: {SECONDS:g} s, {kills} kills, acknowledged calls {counts}")
