"""Servers on loopback that answer as Google Cloud Storage, Azure and the Hugging Face Hub are documented to."""

import gzip
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Blob(NamedTuple):
    data: bytes
    encoding: str = ""

    @property
    def tag(self):
        return hashlib.sha1(self.data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(path := unquote(url.path))
        refusal = self.server.refusal
        status, headers, body = refusal or self.server.answer(path, dict(parse_qsl(url.query)), self.headers)
        if not isinstance(body, bytes):
            headers, body = {"Content-Type": "application/json", **headers}, json.dumps(body).encode()
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


class _Store(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.blobs, self.requests, self.refusal, self.sent = {}, [], None, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up when they are closed."""

    def content(self, blob, span, headers):
        headers = headers | ({"Content-Encoding": blob.encoding} if blob.encoding else {})
        first, last = map(int, re.findall(r"\d+", span)) if span else (0, len(blob.data))
        self.sent += len(body := blob.data[first : last + 1])
        if span:
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(blob.data)}"
        return 206 if span else 200, headers, body


class Gcs(_Store):
    """The bucket "data". A packed object is unpacked, and its range ignored, unless the client accepts gzip."""

    def _resource(self, name):
        blob = self.blobs[name]
        resource = {
            "name": name,
            "bucket": "data",
            "size": str(len(blob.data)),
            "generation": int(blob.tag[:8], 16),
        }
        return resource | ({"contentEncoding": blob.encoding} if blob.encoding else {})

    def answer(self, path, query, headers):
        name = path.partition("/b/data/o")[2][1:]
        if not name:
            names = [each for each in sorted(self.blobs) if each.startswith(query.get("prefix", ""))]
            return 200, {}, {"kind": "storage#objects", "items": list(map(self._resource, names))}
        if name not in self.blobs:
            return 404, {}, {}
        if query.get("alt") != "media":
            return 200, {}, self._resource(name)
        if (blob := self.blobs[name]).encoding and "gzip" not in headers.get("Accept-Encoding", ""):
            return 200, {}, gzip.decompress(blob.data)
        return self.content(blob, headers.get("Range"), {})


class Azure(_Store):
    """The container "data" of the account "me"."""

    def answer(self, path, query, headers):
        if query.get("comp") == "list":
            items = "".join(
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
                f"<Etag>{blob.tag}</Etag><Content-Length>{len(blob.data)}</Content-Length>"
                f"<Content-Encoding>{blob.encoding}</Content-Encoding><BlobType>BlockBlob</BlobType>"
                "</Properties></Blob>"
                for name, blob in sorted(self.blobs.items())
                if name.startswith(query.get("prefix", ""))
            )
            page = f'<EnumerationResults ContainerName="data"><Blobs>{items}</Blobs></EnumerationResults>'
            return 200, {"Content-Type": "application/xml"}, page.encode()
        if not (blob := self.blobs.get(path.removeprefix("/me/data/"))):
            return 404, {"x-ms-error-code": "BlobNotFound"}, b""
        about = {"ETag": f'"{blob.tag}"', "Last-Modified": _DATE, "x-ms-blob-type": "BlockBlob"}
        return self.content(blob, headers.get("x-ms-range") or headers.get("Range"), about)


class Hub(_Store):
    """The dataset "me/data", which needs the token "hf_hush". Its files lie in the folder "train"."""

    def __init__(self):
        super().__init__()
        self.commits = {}

    def commit(self):
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = dict(self.blobs)

    def answer(self, path, query, headers):
        found = re.fullmatch(r"(?:/api)?/datasets/me/data(?:/(\w+)/(\w+)/?(.*))?", path)
        if not found or headers.get("Authorization") != "Bearer hf_hush":
            return 404, {"X-Error-Code": "RepoNotFound"}, {}
        verb, revision, name = found.groups()
        blobs = self.commits[sha := revision if revision in self.commits else self.head]
        if verb == "resolve":
            return self.content(blobs[name], headers.get("Range"), {})
        if verb != "tree":
            return 200, {}, {"id": "me/data", "sha": sha}
        files = [{"type": "file", "path": key, "size": len(b.data), "oid": b.tag} for key, b in blobs.items()]
        folder = [{"type": "directory", "path": "train", "oid": "0"}] * (not name)
        return 200, {}, folder + files * (name == "train" or query.get("recursive", "").lower() == "true")
