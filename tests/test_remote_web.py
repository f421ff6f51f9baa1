"""What web servers and proxies may do: packed objects, busy answers, and index pages that fail."""

import gzip
import lzma
import time
import zlib
from email.utils import formatdate

import fsspec
import pytest
from faulty_server import Cut, Server
from fsspec.implementations.memory import MemoryFileSystem
from helpers import plain, restored
from test_remote import LINES, TEXT, server, short_pauses, small_ranges  # noqa: F401
from test_storage_options import DATA, READERS

import infeed
from infeed.io.opening import has_ranges
from infeed.io.paths import find_files
from infeed.io.remote import failures

# ruff: noqa: F811


@pytest.mark.parametrize("extension", READERS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_content_encoding_is_unpacked_once_whatever_the_name(server, extension, suffix):
    server.headers = {"Content-Encoding": "gzip"}
    local, reader = DATA / f"0.{extension}", READERS[extension]
    url = server.put(local.name + suffix, gzip.compress(local.read_bytes()))
    assert plain(list(reader(url))) == plain(list(reader(local)))
    assert not has_ranges(find_files(url)[0])


@pytest.mark.parametrize(("ranges", "lengths"), [(True, True), (False, True), (False, False)])
def test_a_packed_object_resumes_and_outlives_dropped_connections(server, small_ranges, ranges, lengths):
    server.headers, server.ranges, server.lengths = {"Content-Encoding": "gzip"}, ranges, lengths
    dataset = infeed.TextLineDataset(server.put("a.txt", gzip.compress(TEXT)))
    server.faults.extend([Cut(100), None, 503, Cut(300)])
    with iter(dataset) as iterator:
        assert [next(iterator) for _ in range(2900)] == LINES[:2900]
        assert list(restored(dataset, iterator.state_dict())) == LINES[2900:]


def test_other_encodings(server):
    for header, name, data in [
        ("deflate", "a.txt", zlib.compress(TEXT)),
        ("GZIP, aws-chunked", "b.txt.xz", gzip.compress(lzma.compress(TEXT))),
        ("utf-8", "c.txt", TEXT),
    ]:
        server.headers = {"Content-Encoding": header}
        assert list(infeed.TextLineDataset(server.put(name, data))) == LINES
    server.headers = {"Content-Encoding": "br"}
    with pytest.raises(ValueError, match="Content-Encoding that cannot be read"):
        list(infeed.TextLineDataset(server.put("d.txt", b"packed")).ignore_errors())


def test_a_record_that_is_larger_than_its_packed_object(server, tmp_path):
    with infeed.TFRecordWriter(tmp_path / "a.gz") as writer:
        for record in (records := [b"a" * (20 << 20), b"b"]):
            writer.write(record)
    server.headers = {"Content-Encoding": "gzip"}
    assert list(infeed.TFRecordDataset(server.put("a", (tmp_path / "a.gz").read_bytes()))) == records


@pytest.mark.parametrize(
    ("header", "least", "most"), [("2", 2, 3), ("date", 50, 61), ("86400", 120, 121), ("soon", 0, 1)]
)
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server, monkeypatch, header, least, most):
    async def sleep(seconds):
        pauses.append(seconds)

    pauses, now = [], time.time()
    monkeypatch.setattr(failures, "sleep", sleep)
    monkeypatch.setattr(failures, "time", type("Stopped", (), {"time": lambda: now}))
    server.error_headers = {"Retry-After": formatdate(now + 60, usegmt=True) if header == "date" else header}
    server.faults.extend([429, None, 503])
    assert list(infeed.TextLineDataset(server.put("a.txt", b"a"))) == ["a"]
    assert len(pauses) == 2
    assert all(least <= pause < most for pause in pauses)


def test_proxy_variables_are_honoured(server, monkeypatch, tmp_path):
    url = server.put("a.txt", b"direct")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    with Server() as proxy:
        proxy.put("a.txt", b"through the proxy")
        monkeypatch.setenv("http_proxy", proxy.url(""))
        assert list(infeed.TextLineDataset(url)) == ["through the proxy"]
        assert {request.target for request in proxy.requests} == {url}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert list(infeed.TextLineDataset(url)) == ["direct"]


def test_a_glob_loses_no_folder_to_a_failed_index_page(server):
    server.put("", b'<a href="a/">a</a> <a href="b/">b</a> <a href="gone/">c</a>')
    for folder in "ab":
        server.put(f"{folder}/", b'<a href="1.txt">1</a>')
        server.put(f"{folder}/1.txt", folder.encode())
        server.redirects[f"/{folder}"] = f"/{folder}/"
    server.faults.extend(["reset", 503, None, "reset", "reset", "reset", None, "reset", "reset"])
    assert list(infeed.TextLineDataset(server.url("*/*.txt"))) == ["a", "b"]
    server.faults.extend([None, *["reset"] * 50])
    with pytest.raises(ConnectionError, match=r"gave up after 5 attempts\)$"):
        find_files(server.url("*/*.txt"))
    assert len(server.faults) >= 40


class Flaky(MemoryFileSystem):
    """It lists by walking, as SFTP does, and takes each range for the whole object."""

    protocol, failures = "flaky", 0
    find = fsspec.AbstractFileSystem.find

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, **options):
        if path.endswith("/b") and Flaky.failures:
            Flaky.failures -= 1
            raise ConnectionResetError
        return super().ls(path, **options)

    def cat_file(self, path, **_):
        return super().cat_file(path)


def test_another_file_system_loses_no_folder_and_repeats_no_bytes(tmp_path, small_ranges):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    root = f"flaky://{tmp_path.name}"
    Flaky().pipe({f"{root}/a/1.txt": TEXT, f"{root}/b/1.txt": TEXT})
    Flaky.failures = 2
    assert len(find_files(f"{root}/*/*.txt")) == 2
    Flaky.failures = 50
    with pytest.raises(ConnectionError, match="gave up"):
        find_files(f"{root}/*/*.txt")
    with pytest.raises(OSError, match="more bytes than were asked for"):
        list(infeed.TextLineDataset(f"{root}/a/1.txt"))
