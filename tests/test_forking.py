"""A fork neither deadlocks on our locks nor leaves its child with one that is held."""

import subprocess
import sys

SCRIPT = """
import os, threading, time
import h5py, arraystore as ars

with h5py.File("in.h5", "w") as file:
    file["x"] = [1]
array = ars.open("store", "a").create_array("x", 4, "i4", format="zarr")
inside = threading.Event()

def write_within_an_h5py_loop():
    with h5py.File("in.h5") as file:
        for _ in file.items():
            inside.set()
            time.sleep(0.2)  # By now the fork is waiting for h5py's lock.
            array[0] = 1

thread = threading.Thread(target=write_within_an_h5py_loop)
thread.start()
inside.wait()
if not (child := os.fork()):
    array[1] = 2
    os._exit(0)
os.waitpid(child, 0)
thread.join()
print(array[...].tolist())
"""


def test_fork_while_another_thread_writes_a_store_inside_an_h5py_loop(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "[1, 2, 0, 0]\n", done.stderr
