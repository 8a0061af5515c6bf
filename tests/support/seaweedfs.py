"""Run a command beside SeaweedFS, an S3 server that is quick and honours conditional requests.

    micromamba create -y -p /tmp/seaweedfs -c conda-forge seaweedfs
    PATH=/tmp/seaweedfs/bin:$PATH python tests/support/seaweedfs.py make test

The command finds the server in ARRAYSTORE_S3_ENDPOINT, where the tests look before they start moto.
The server listens on loopback, takes the tests' dummy keys and sends no telemetry. It is stopped,
and its data removed, when the command ends.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import KEY, SECRET

_PORTS = [f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
_SECONDS_TO_START = 90


def _free_ports():
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        return {name: each.getsockname()[1] for name, each in zip(_PORTS, held, strict=True)}


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running():
    """The endpoint of a new server."""
    if not shutil.which("weed"):
        raise SystemExit(f"SeaweedFS's program, weed, is not on the PATH.\n\n{__doc__}")
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as directory:
        ports, log = _free_ports(), Path(directory, "log")
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        Path(directory, "identities.json").write_text(json.dumps({"identities": [user]}))
        flags = {
            **ports,
            "dir": directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 10_000,  # Every bucket takes several volumes of its own.
            "filer.localSocket": f"{directory}/filer.sock",
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": f"{directory}/identities.json",
            "s3.localSocket": f"{directory}/s3.sock",
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with log.open("wb") as output:
            server = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not _is_listening(ports["s3.port"]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()
            server.wait()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped
    with running() as endpoint:
        variables = {"ARRAYSTORE_S3_ENDPOINT": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
