"""16 TFRecord files behind an HTTP server that adds 50 ms to each request.

The peer makes one request at a time, for a whole file, which is the fewest that it can, and only splits the
records. Run as a module, this file is the server.
"""

import re
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.workload import Workload

FILES = 16
LATENCY_SECONDS = 0.05
BATCH = 256
_SERVERS = []


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(LATENCY_SECONDS)
        path = Path(self.server.folder, Path(self.path).name)
        size, asked = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, *_):
        pass


def _serve(folder):
    """Until the parent, which holds the other end of standard input, is gone."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.folder = folder
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()


def _urls(folder):
    command = [sys.executable, "-m", __name__, str(folder)]
    _SERVERS.append(server := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    port = int(server.stdout.readline())
    return [f"http://127.0.0.1:{port}/{path.name}" for path in sorted(folder.glob("*.tfrecord"))]


def _maker(records, record_bytes):
    def make(folder, rng):
        import infeed

        for file in range(FILES):
            with infeed.TFRecordWriter(folder / f"part-{file:02}.tfrecord") as writer:
                for size in rng.integers(1, 2 * record_bytes, int(records * rng.uniform(0.5, 1.5))):
                    writer.write(rng.bytes(size))

    return make


def _infeed(folder):
    import infeed

    files = infeed.Dataset.list_files(_urls(folder))
    dataset = files.interleave(infeed.TFRecordDataset, num_parallel_calls=infeed.AUTOTUNE).batch(BATCH)
    return dataset.__iter__


def _one_at_a_time(folder):
    import fsspec

    system, urls = fsspec.filesystem("http"), _urls(folder)

    def epoch():
        for url in urls:
            data, offset, records = system.cat_file(url), 0, []
            while offset < len(data):
                (length,) = struct.unpack_from("<Q", data, offset)
                records.append(data[offset + 12 : offset + 12 + length])
                offset += length + 16
            yield records

    return epoch


def _workload(name, records, record_bytes, required):
    return Workload(
        name=name,
        data=name,
        make=_maker(records, record_bytes),
        sides={"infeed": _infeed, "fsspec: one request at a time": _one_at_a_time},
        rows=len,
        checksum=lambda batch: sum(len(record) + record[0] for record in batch),
        against=("fsspec",),
        required=required,
        suite="formats",
    )


# Files of 300 kB measure how well latency is hidden. With 8 MB, copying over loopback takes most of the time.
WORKLOADS = [_workload("remote", 1000, 300, required=10), _workload("remote-large", 400, 20_000, required=None)]

if __name__ == "__main__":
    _serve(sys.argv[1])
