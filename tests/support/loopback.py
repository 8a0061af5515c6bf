"""Keep the tests on this machine: refuse to look up or connect to anything but loopback."""

import ipaddress
import os
import sys

refused = []  # A library may swallow the refusal, so each test checks this list too.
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
        refused.append(host)
        raise PermissionError(f"a test may reach only loopback, and not {host}")


def install():
    """The variables reach child processes too, and hide any real credentials and proxies."""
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
