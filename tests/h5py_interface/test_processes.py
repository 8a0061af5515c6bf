"""Objects of `arraystore.h5py` in other processes and threads."""

import gc
import multiprocessing
import operator
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arraystore as ars
import arraystore.h5py as ours
from fault_injection import finish, in_child, start

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROOT = Path(__file__).parents[2]
VALUES = np.arange(24 * 50, dtype="f4").reshape(24, 50)


@pytest.fixture(params=["a.h5", "a.zarr"])
def path(request, tmp_path):
    with ours.File(tmp_path / request.param, "w") as f:
        f["plain"] = VALUES
        f.create_dataset("packed", data=VALUES, chunks=(10, 20), compression="gzip")
    return tmp_path / request.param


def double_row(f, i):
    for name in ("plain", "packed"):
        f[name][i] = 2 * f[name][i]
    if i % 8 == 0:
        f.create_dataset(f"made/{i}", data=[i]).attrs["row"] = i


def test_workers_change_rows_of_shared_chunks_and_add_members(path):
    want = np.where(np.arange(24)[:, None] % 2, VALUES, 2 * VALUES)
    with ours.File(path, "r+") as f, multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(double_row, [(f, i) for i in range(0, 24, 2)], chunksize=1)
        assert_array_equal(f["packed"], want)
    result = ars.open(path)
    assert_array_equal(result["plain"], want)
    assert_array_equal(result["packed"], want)
    assert {name: a.attrs["row"] for name, a in result["made"].items()} == {
        "0": 0,
        "8": 8,
        "16": 16,
    }


def test_a_spawned_worker_reads_and_writes_and_follows_each_flush(tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for name in ("a.h5", "a.zarr"):
            with ours.File(tmp_path / name, "w") as f:
                x = f.create_dataset("x", data=VALUES, compression="gzip")
                for i in range(3):
                    x[i] = -i
                    assert pool.apply(operator.getitem, (x, (i, 0))) == -i
                    pool.apply(operator.setitem, (x, (i, 1), 7))
                    f.flush()
            with ours.File(tmp_path / name) as f:
                rows = pool.apply(operator.getitem, (f["x"], np.s_[:4, :2]))
            assert rows.tolist() == [[0, 7], [-1, 7], [-2, 7], [150, 151]]


def first_column(opener, path):
    with opener(path) as f:
        return f["x"][:, 0].tolist()


@pytest.mark.parametrize("opener", [ours.File, h5py.File, ars.open])
@pytest.mark.parametrize("last_read", ["x", "virtual"])
def test_a_worker_that_helped_to_write_a_new_file_can_then_open_it(tmp_path, opener, last_read):
    layout = ours.VirtualLayout((3, 2), "f4")
    layout[:] = ours.VirtualSource(".", "x", (3, 2))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with ours.File(path := tmp_path / "a.h5", "w") as f:
            x = f.create_dataset("x", (3, 2), "f4", compression="gzip")
            f.create_virtual_dataset("virtual", layout)
            pool.starmap(operator.setitem, [(x, i, i + 1) for i in range(2)])
            assert pool.apply(operator.getitem, (f[last_read], (1, 0))) == 2
            x[2] = 3
        assert pool.apply(first_column, (opener, path)) == [1, 2, 3]


def test_forked_children_write_through_inherited_objects(path):
    with ours.File(path, "r+") as f:
        packed = f["packed"]
        packed[0] = -1
        children = [start(lambda i=i: packed.__setitem__(i, packed[0] - i)) for i in (1, 2)]
        packed[3] = -4
        list(map(finish, children))
    assert ars.open(path)["packed"][:5, 0].tolist() == [-1, -2, -3, -4, 200]


def test_an_object_that_comes_back_from_a_worker_closes_with_its_file(path):
    with ours.File(path, "r+") as f, multiprocessing.get_context("fork").Pool(1) as pool:
        returned = pool.apply(operator.getitem, (f, "plain"))
        returned[0] = -1
    assert not returned and ars.open(path)["plain"][0, 0] == -1
    assert list(path.parent.iterdir()) == [path]


def test_a_pickle_still_reads_and_writes_once_its_file_is_closed(path):
    with ours.File(path, "r+") as f:
        pickled = pickle.dumps(f["packed"])
    late = pickle.loads(pickled)
    late[1] = late[0]
    assert_array_equal(ars.open(path)["packed"][1], VALUES[0])


def test_threads_write_at_once(path):
    with ours.File(path, "r+") as f, ThreadPoolExecutor(3) as pool:
        list(pool.map(double_row, [f] * 24, range(24)))
    assert_array_equal(ars.open(path)["packed"], 2 * VALUES)


def test_closing_does_not_hang_when_a_helper_thread_collects_garbage(tmp_path):
    def close_with_garbage():
        f, garbage = ours.File(tmp_path / "a.h5", "w"), []
        gc.set_threshold(1)
        # Every collection then frees an object of h5py's, which takes h5py's lock.
        gc.callbacks.append(lambda *_: garbage and garbage.pop())
        garbage += [h5py.h5s.create(h5py.h5s.SCALAR) for _ in range(20_000)]
        f.close()

    in_child(close_with_garbage)


def test_other_writers_are_refused_while_a_file_is_open_and_readers_see_the_last_flush(tmp_path):
    with ours.File(path := tmp_path / "a.h5", "w") as f:
        f["x"] = [1]
        f.flush()
        f["x"][0] = 2
        with pytest.raises(BlockingIOError):
            h5py.File(path, "r+")
        for how in ("update", "overwrite"):
            with pytest.raises(ars.ArrayStoreError, match="pending changes would be lost"):
                ars.export({"x": [3]}, path, **{how: True})
        code = "import arraystore.h5py as h5py; print(h5py.File('a.h5')['x'][0]); h5py.File('a.h5', 'a')"
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
        )
        assert (
            done.stdout == "1\n" and "another process has the file open for writing" in done.stderr
        )
    assert ars.open(path)["x"][0] == 2


def test_the_example_fails_with_h5py_and_fills_the_file_with_the_import_changed(tmp_path):
    frames = np.random.default_rng(0).integers(0, 99, (12, 8, 8), "u2")
    with h5py.File(tmp_path / "run.h5", "w") as f:
        f["frames"] = frames
    script = (ROOT / "examples/h5py_pool.py").read_text()

    def run(text):
        (tmp_path / "script.py").write_text(text)
        command = [sys.executable, "script.py", "run.h5"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    failed = run(script.replace("\nimport arraystore.h5py as h5py\n", "\nimport h5py\n"))
    assert "h5py objects cannot be pickled" in failed.stderr
    assert (done := run(script)).returncode == 0, done.stderr
    with h5py.File(tmp_path / "run.h5") as f:
        assert_allclose(f["corrected"], frames - np.median(frames, (1, 2), keepdims=True))
        assert_array_equal(f["frames"], frames)
