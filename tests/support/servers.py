"""Servers on loopback: moto as S3, and a web server that can be told to fail."""

import datetime
import email.utils
import functools
import gc
import hashlib
import http.server
import ipaddress
import logging
import os
import re
import socket
import ssl
import struct
import tempfile
import threading
import urllib.parse
from pathlib import Path

KEY, SECRET = "dummy-key-id", "dummy-secret-key"


def _pause_collector():
    """Stop the garbage collector until the test ends, when conftest.py starts it again.

    These servers are threads of this process. If the collector freed an h5py object on the one that
    accepts connections, it would wait for h5py's lock, which a client of that server may hold.
    """
    gc.disable()


@functools.cache
def moto():
    """The endpoint of an S3 server, which runs until this process ends."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return "http://{}:{}".format(*server.get_host_and_port())


@functools.cache
def _shared_website():
    root = tempfile.TemporaryDirectory()
    return Website(root.name), root


def served(path):
    """A URL for a local file or tree, on a web server that runs until this process ends."""
    website, _ = _shared_website()
    _pause_collector()
    (link := website.root / os.urandom(6).hex()).symlink_to(path)
    website.requests.clear()
    return website.put(link)


def s3_options(endpoint):
    client = {"region_name": "us-east-1"}
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": client}


def self_signed(path):
    """Write a certificate for 127.0.0.1, and return a server's context that uses it."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        made.add_extension(hosts, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class Bucket:
    """A new bucket, with an s3fs of its own as the oracle."""

    def __init__(self, endpoint):
        import s3fs

        _pause_collector()
        self.name, self.options = f"test-{os.urandom(6).hex()}", s3_options(endpoint)
        self.fs = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        self.fs.call_s3("create_bucket", Bucket=self.name)

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, path, key=None):
        """Upload a file or a tree, and return its URL."""
        path, key = Path(path), key or Path(path).name
        files = [p for p in path.rglob("*") if p.is_file()] if path.is_dir() else [path]
        names = [f"{self.name}/{key}{str(p).removeprefix(str(path))}" for p in files]
        self.fs.pipe({name: p.read_bytes() for name, p in zip(names, files, strict=True)})
        return self.url(key)


class Website(http.server.ThreadingHTTPServer):
    """Serves a directory with ranges and ETags. It also passes for a bucket that denies listing.

    `fault(request)` may return a status to answer with, or "reset", "short", "shifted", "capped",
    "whole" (ignore the range), "strict" (refuse one that runs past the end) or "page" (a login
    page), or a status and headers, and perhaps a body.
    """

    request_queue_size = 256

    def __init__(self, root, tls=None):
        super().__init__(("127.0.0.1", 0), _Request)
        _pause_collector()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root = Path(root)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.fault, self.requests, self.extra_headers = lambda request: None, [], {}
        self.etag, self.heeds_conditions, self.index_pages = '"{}"', True, True
        self.options, self.contents = {}, _contents
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on replies that they refuse."""

    def url(self, name):
        return f"{self.endpoint}/{urllib.parse.quote(name)}"

    def put(self, path):
        return self.url(str(Path(path).relative_to(self.root)))

    def freeze(self):
        """Read each file only once from now on, which makes large ones quick to serve."""
        self.contents = functools.cache(_contents)

    def fail(self, *faults, when=""):
        """Meet the next requests whose path has `when` in it with these faults, one each."""
        waiting = iter(faults)
        self.fault = lambda request: (
            next(waiting, None) if not when or when in request.path else None
        )


def _contents(path):
    data = memoryview(path.read_bytes())
    return data, hashlib.md5(data).hexdigest()


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *details):
        pass

    def answer(self, status, body=b"", headers=(), cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection |= cut

    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        fault, name = self.server.fault(self), urllib.parse.urlsplit(self.path).path
        path = self.server.root / urllib.parse.unquote(name).lstrip("/")
        page = {"Content-Type": "text/html"}
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault == "page":
            self.answer(200, b"<!DOCTYPE html><p>Please log in", page)
        elif isinstance(fault, int | tuple):
            status, headers, *body = fault if isinstance(fault, tuple) else (fault, {})
            text = body[0] if body else f"<Error><Query>{self.path}</Query></Error>"
            self.answer(status, text.encode(), headers)
        elif "list-type=" in self.path:
            self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        elif "X-Amz-" in self.path and not path.is_file():
            self.answer(403)
        elif path.is_file():
            self.send_file(path, fault)
        elif not path.is_dir() or not self.server.index_pages:
            self.answer(404)
        elif name.endswith("/"):
            names = [urllib.parse.quote(p.name) + "/" * p.is_dir() for p in path.iterdir()]
            links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", *names])
            self.answer(200, f"<html>{links}".encode(), page)
        else:
            self.answer(301, headers={"Location": f"{name}/"})

    def send_file(self, path, fault):
        server = self.server
        data, digest = server.contents(path)
        tag = server.etag and server.etag.format(digest)
        date = email.utils.formatdate(path.stat().st_mtime, usegmt=True)
        headers = {"ETag": tag} if tag else {"Last-Modified": date}
        headers |= server.extra_headers
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        condition = self.headers.get("If-Match") if server.heeds_conditions else None
        if condition and (condition != tag or tag.startswith("W/")):
            return self.answer(412)
        if fault == "whole" or not wanted:
            return self.answer(200, data, headers)
        start, stop = int(wanted[1]) + (fault == "shifted"), min(int(wanted[2]) + 1, len(data))
        if start >= len(data) or (fault == "strict" and int(wanted[2]) >= len(data)):
            return self.answer(416, headers={"Content-Range": f"bytes */{len(data)}"})
        stop = min(stop, start + 10_000) if fault == "capped" else stop
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.answer(206, data[start:stop], headers, cut=fault == "short")
