"""A relay on loopback in front of an S3 server, which lets a test watch requests and fail them."""

import contextlib
import http.client
import http.server
import threading
import urllib.parse


class Relay(http.server.ThreadingHTTPServer):
    """`fault(request)` may return a status to answer with, "reset", or "lost" to drop the reply.

    It may also return the text of a reply, which is sent with the status 200.
    `after(request)` is called once the server has carried a request out, before the reply is sent.
    """

    request_queue_size = 256

    def __init__(self, bucket):
        super().__init__(("127.0.0.1", 0), _Request)
        self.server_behind = urllib.parse.urlsplit(bucket.options["endpoint_url"]).netloc
        self.options = bucket.options | {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.fault = self.after = lambda request: None
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed while they wait."""


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *details):
        pass

    @property
    def key(self):
        return urllib.parse.unquote(self.path.partition("?")[0]).lstrip("/").partition("/")[2]

    @property
    def changes(self):
        return self.command in ("PUT", "POST", "DELETE")

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.key, self.path.partition("?")[2]))
        fault = self.server.fault(self)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            data = f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()
            return self.answer(fault, {"Content-Length": len(data)}, data)
        if fault and fault.startswith("<"):
            return self.answer(200, {"Content-Length": len(fault)}, fault.encode())
        if fault != "reset":
            del self.headers["Expect"]
            with contextlib.closing(http.client.HTTPConnection(self.server.server_behind)) as link:
                link.request(self.command, self.path, body or None, dict(self.headers))
                reply = link.getresponse()
                data = reply.read()
            self.server.after(self)
        if fault:
            self.close_connection = True
            return None
        dropped = ("transfer-encoding", "connection", "content-length")
        headers = {k: v for k, v in reply.getheaders() if k.lower() not in dropped}
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
        return self.answer(reply.status, headers | {"Content-Length": length}, data)

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
