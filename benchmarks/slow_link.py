"""A relay on loopback that puts a local server at a distance, and counts what passes.

A reply begins `LATENCY` after its request, and each connection brings at most `RATE` bytes a second.
Requests are not slowed, and connecting is free, which favours whoever opens many connections. The
relay runs in a process of its own, but it shares the cores with the server and the client.
"""

import contextlib
import multiprocessing
import socket
import threading
import time
from urllib.parse import urlsplit

LATENCY, RATE = 0.03, 80e6
_PORTION = 1 << 19
_METHODS = b"GET ", b"HEAD ", b"POST ", b"PUT ", b"DELETE "


class _Connection:
    def __init__(self, client, port, totals):
        self.client, self.totals = client, totals
        self.server = socket.create_connection(("127.0.0.1", port))
        self.due = 0.0  # when all that has been relayed so far is meant to have arrived
        for end in (self.client, self.server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _count(self, which, amount):
        with self.totals.get_lock():
            self.totals[which] += amount

    def _requests(self):
        with contextlib.suppress(OSError):
            while data := self.client.recv(1 << 16):
                # A client waits for each reply, so a request always begins what is received.
                self._count(0, data.startswith(_METHODS))
                self.due = time.monotonic() + LATENCY
                self.server.sendall(data)
        with contextlib.suppress(OSError):
            self.server.shutdown(socket.SHUT_RDWR)

    def run(self):
        threading.Thread(target=self._requests, daemon=True).start()
        portion = memoryview(bytearray(_PORTION))
        with self.client, self.server, contextlib.suppress(OSError):
            while size := self.server.recv_into(portion):
                self._count(1, size)
                self.due += size / RATE
                if (early := self.due - time.monotonic()) > 0:
                    time.sleep(early)
                self.client.sendall(portion[:size])
            self.client.shutdown(socket.SHUT_RDWR)


def _serve(listener, port, totals):
    while True:
        connection = _Connection(listener.accept()[0], port, totals)
        threading.Thread(target=connection.run, daemon=True).start()


class SlowLink:
    """Within a `with`, `endpoint` leads to the server by the slow way."""

    def __init__(self, server):
        context = multiprocessing.get_context("spawn")
        self._totals = context.Array("q", 2)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            arguments = listener, urlsplit(server).port, self._totals
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._process.kill()
        self._process.join()

    def traffic(self, work):
        """Call `work`, and return how many requests it sent and how many bytes it received."""
        before = self._totals[:]
        work()
        return tuple(now - then for now, then in zip(self._totals[:], before, strict=True))
