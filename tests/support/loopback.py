"""Keep the tests on this machine: refuse to look up or connect to anything but loopback."""

import atexit
import ipaddress
import os
import sys

# A library or a child process may swallow a refusal, so each is also noted in the file named here.
_RECORD = "ARRAYSTORE_REFUSED_HOSTS"
_HOST_IN = {
    "socket.connect": lambda _, address: address[0] if isinstance(address, tuple) else None,
    "socket.sendto": lambda _, address: address[0] if isinstance(address, tuple) else None,
    "socket.getaddrinfo": lambda host, *_: host,
    "socket.gethostbyname": lambda host: host,
}


def is_loopback(host):
    host = os.fsdecode(host or "localhost")
    try:
        return ipaddress.ip_address(host).is_loopback or ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"


def audit(event, arguments):
    if event in _HOST_IN and not is_loopback(host := _HOST_IN[event](*arguments)):
        with open(os.environ.get(_RECORD, os.devnull), "a") as record:
            print(host, file=record)
        raise PermissionError(f"a test may reach only loopback, and not {host}")


def take_refused():
    """The hosts that this process or its children were refused since the last call."""
    with open(os.environ[_RECORD], "r+") as record:
        hosts = record.read().split()
        record.truncate(0)
    return hosts


def install():
    """Guard this process and the Pythons that it starts, and hide real credentials and proxies."""
    import tempfile  # not at the top, since every child imports this module as it starts

    fd, record = tempfile.mkstemp(prefix="refused-")
    os.close(fd)
    atexit.register(lambda pid: pid == os.getpid() and os.remove(record), os.getpid())
    startup = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    os.environ[_RECORD] = record
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_ENDPOINT_URL="http://127.0.0.1:0",  # for a test that forgets to name its server
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )
    sys.addaudithook(audit)
