"""Worker processes for transforms that hold the GIL.

A batch comes back through a memory file that has no name, so the kernel frees it when the last
process holding it dies, however that happens. A worker exits when its socket closes.

loky cannot do this. It pickles every result through one pipe that a single thread reads, and its
queues use named semaphores, which need a tracker process that outlives the pass.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from arraystore.engines import threads
from arraystore.errors import UsageError, WorkerLostError, portable
from arraystore.storage import system

_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"


def _send(connection: Connection, memory: int, value: object) -> None:
    """Put a value's arrays in the memory file, and the rest on the socket."""
    buffers: list[pickle.PickleBuffer] = []
    body = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    with open(memory, "r+b", closefd=False) as file:
        file.seek(0)
        sizes = [file.write(buffer.raw()) for buffer in buffers]
    connection.send((body, sizes))


def _receive(connection: Connection, memory: int) -> Any:
    body, sizes = connection.recv()
    buffers = [np.empty(size, np.uint8) for size in sizes]
    os.lseek(memory, 0, os.SEEK_SET)
    with open(memory, "rb", closefd=False) as file:
        for buffer in buffers:
            file.readinto(buffer.data)
    return pickle.loads(body, buffers=buffers)


def serve() -> None:
    """The worker's side: take a function, then answer calls of it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection, memory = Connection(int(sys.argv[1])), int(sys.argv[2])
    try:
        pickled, function = connection.recv_bytes(), None
        while True:
            arguments = _receive(connection, memory)
            try:
                function = function or pickle.loads(pickled)
                with threads.helped_by(None):
                    _send(connection, memory, (function(*arguments), None))
            except Exception as error:
                sent = portable(error)
                sent.add_note(f"In a loader's worker process:\n{traceback.format_exc()}")
                _send(connection, memory, (None, sent))
    except (EOFError, ConnectionError):
        pass


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.memory, self.connection = system.anonymous_file(), Connection(ours.detach())
        self.ready = self.busy = False
        self._close_memory = weakref.finalize(self, os.close, self.memory)
        with theirs:
            shared = theirs.fileno(), self.memory
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, shared), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ},
            )

    def close(self) -> None:
        self.connection.close()
        self._close_memory()


class WorkerProcesses:
    """Calls one function in whichever worker is free. Each calling thread waits for its answer."""

    def __init__(self, function: Callable[..., object], count: int) -> None:
        try:
            self._pickled = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"cannot send the dataset and transforms to processes: {error}"
            ) from error
        self._workers = [_Worker() for _ in range(count)]
        self._free: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._free.put(worker)

    def __call__(self, *arguments: object) -> Any:
        worker = self._free.get()
        try:
            worker.busy = True
            if worker.process.returncode is not None:  # its files may be closed already
                raise EOFError
            if not worker.ready:
                worker.connection.send_bytes(self._pickled)
                worker.ready = True
            _send(worker.connection, worker.memory, arguments)
            result, error = _receive(worker.connection, worker.memory)
        except (EOFError, ConnectionError):
            raise WorkerLostError(
                f"a loader's worker process died with exit status {worker.process.wait()}, perhaps "
                "for lack of memory"
            ) from None
        finally:
            worker.busy = False
            self._free.put(worker)
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Stop the workers, which also releases the threads that wait for them."""
        for worker in self._workers:
            worker.process.kill()
            worker.process.wait()

    def close(self) -> None:
        """Close the files of idle workers. Those of one that a thread still uses go with it."""
        for worker in self._workers:
            if not worker.busy:
                worker.close()
