"""An HTTP server on loopback that misbehaves on request."""

import contextlib
import re
import socket
import struct
import threading
import zlib
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    target: str
    start: int | None
    stop: int | None
    authorization: str | None


class Server(ThreadingHTTPServer):
    """Serves `files`. Each request first takes the next of `faults`.

    A fault is None, a status, "hang up", "reset", "stall", a `Cut`, or a function to call before answering.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.redirects, self.faults, self.requests = {}, {}, deque(), []
        self.ranges = self.lengths = self.tags = True
        self.signature = self.authorization = None
        # Further headers of each answer with a body, and of each error.
        self.headers, self.error_headers = {}, {}
        self.released = threading.Event()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True)
        self._thread.start()

    def put(self, name, data):
        self.files[f"/{name}"] = data
        return self.url(name)

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, *_):
        """Clients hang up when they are closed."""

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class Cut(NamedTuple):
    """Drop the connection after this many bytes of the body."""

    after: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _answer(self, status, headers=(), body=b"", fault=None):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.send_header(*(("Content-Length", len(body)) if self.server.lengths else ("Connection", "close")))
        self.end_headers()
        self.wfile.write(body[: fault.after] if isinstance(fault, Cut) else body)
        self.close_connection |= isinstance(fault, Cut)

    def do_GET(self):
        server, fault = self.server, None
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), int(asked[2]) + 1) if asked else (None, None)
        server.requests.append(Request(self.path, start, stop, self.headers.get("Authorization")))
        with contextlib.suppress(IndexError):
            fault = server.faults.popleft()
        if callable(fault):
            fault()
        if fault == "stall":
            server.released.wait()
        if fault == "reset":
            self.close_connection = True
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return self.connection.close()
        if fault in ("hang up", "stall"):
            self.close_connection = True
            return self.connection.shutdown(socket.SHUT_RDWR)
        path, _, query = re.sub("^http://[^/]*", "", self.path).partition("?")  # It is a proxy too.
        data = server.files.get(unquote(path))
        if path in server.redirects:
            return self._answer(302, [("Location", server.redirects[path])])
        if server.authorization not in (None, self.headers.get("Authorization")):
            return self._answer(401)
        if isinstance(fault, int) or server.signature not in (None, query) or data is None:
            return self._answer(
                fault if isinstance(fault, int) else 404 if data is None else 403, server.error_headers.items()
            )
        headers = [("ETag", f'"{zlib.crc32(data[:4096])}"')] * server.tags
        headers += [("Content-Type", "text/html")] * path.endswith("/")
        headers += server.headers.items()
        if not (asked and server.ranges):
            return self._answer(200, headers, memoryview(data), fault)
        if start >= len(data):
            return self._answer(416, [("Content-Range", f"bytes */{len(data)}")])
        headers.append(("Content-Range", f"bytes {start}-{min(stop, len(data)) - 1}/{len(data)}"))
        return self._answer(206, headers, memoryview(data)[start:stop], fault)
