import gzip
import io
import json
import random
import threading
import traceback
import zipfile

import fsspec
import pytest
from faulty_server import Cut, Server
from helpers import EVENT_SECONDS, eventually, restored, run_script

import infeed
from infeed.block.row_errors import RowError
from infeed.extend.testing import Case, Contract
from infeed.io import read_ahead
from infeed.io.opening import compression_of, open_raw
from infeed.io.paths import find_files, shown, size_of
from infeed.io.remote import failures, listing, web
from infeed.plan.node import File

DATA = random.Random(0).randbytes(100_000)
LINES = [f"line {number}" for number in range(3000)]
TEXT = "\n".join(LINES).encode()
SIGNATURE = "X-Credential=AKIAHUSH%2F2030&X-Signature=hush%2Bhush%7E%3D*"


@pytest.fixture
def server():
    # An earlier server may have had the same port.
    listing._REMEMBERED.clear()
    with Server() as running:
        yield running


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0.001,) * 4)


@pytest.fixture
def small_ranges(monkeypatch):
    sizes = {"SMALLEST_RANGE": 100, "FIRST_RANGE": 1000, "LARGEST_RANGE": 4000, "FIRST_WINDOW": 8000}
    for name, size in {**sizes, "LARGEST_WINDOW": 20_000}.items():
        monkeypatch.setattr(read_ahead, name, size)


def opened(server, data=DATA):
    (file,) = find_files(server.put("data", data))
    server.requests.clear()
    return open_raw(file)


def told(error):
    """All that a traceback would show, and the exceptions that it would suppress."""
    chain = [repr(each) for each in (error, error.__cause__, error.__context__)]
    return "".join([*traceback.format_exception_only(error), *chain]).lower()


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("infeed")}


class TestRemoteText(Contract):
    @pytest.fixture(params=["ranges", "gzip without ranges"])
    def case(self, request, server):
        server.ranges = request.param == "ranges"
        name, pack = ("txt", bytes) if server.ranges else ("txt.gz", gzip.compress)
        urls = [server.put(f"{part}.{name}", pack(f"{part}1\n{part}2\n".encode())) for part in "ab"]
        return Case(
            lambda _: infeed.TextLineDataset(urls),
            lambda _: ["a1", "a2", "b1", "b2"],
            is_source=True,
            has_length=False,
        )


@pytest.mark.parametrize("ranges", [True, False])
def test_seeks_and_reads_agree_with_a_file_whatever_fails(server, small_ranges, ranges, monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0.001,) * 50)
    server.ranges, rng, reference = ranges, random.Random(1), io.BytesIO(DATA)
    with opened(server) as file:
        server.faults.extend([None, None, 503, None, Cut(700), None, "hang up", None, None, 429] * 8)
        for _ in range(60):
            if rng.random() < 0.4:
                jump = rng.choice(
                    [(rng.randrange(110_000), 0), (-rng.randrange(9000), 2), (rng.randrange(5000), 1)]
                )
                assert file.seek(*jump) == reference.seek(*jump)
            size = rng.choice([0, 1, 500, 30_000, -1])
            assert file.read(size) == reference.read(size)
            assert file.tell() == reference.tell()


def test_a_dropped_connection_continues_from_its_offset(server):
    with opened(server) as file:
        server.faults.extend([Cut(1000), 500, 502, 503, Cut(2000), 504, 504, 504])
        assert file.read() == DATA
    assert [request.start for request in server.requests] == [0, *[1000] * 4, *[3000] * 4]


def test_a_silent_server_is_asked_again(server, monkeypatch):
    with opened(server) as file:
        monkeypatch.setattr(web, "SILENT_SECONDS", 0.3)
        # On a slow machine, other answers may be late too.
        monkeypatch.setattr(failures, "PAUSES", (0.001,) * 400)
        server.faults.append("stall")
        assert file.read() == DATA


@pytest.mark.parametrize("fault", [503, "hang up", Cut(0)])
def test_back_off_runs_out_with_a_passing_error(server, fault):
    with opened(server) as file:
        server.faults.extend([fault] * 20)
        with pytest.raises(ConnectionError, match="gave up after 5 attempts") as caught:
            file.read()
        assert RowError(caught.value).transient
        server.faults.clear()
        assert file.read() == DATA


def test_listing_is_tried_again_and_an_outage_is_no_missing_file(server):
    url = server.put("data", DATA)
    server.faults.extend([503] * 5)
    with pytest.raises(ConnectionError):
        size_of(url)
    server.faults.extend([503, "hang up"])
    assert find_files(url) == [File(url, len(DATA))]
    assert size_of(server.url("absent")) is None


@pytest.mark.parametrize(
    ("status", "kind"),
    [(404, FileNotFoundError), (403, PermissionError), (401, PermissionError), (400, OSError)],
)
def test_a_refusal_fails_at_once(server, status, kind):
    with opened(server) as file:
        for attempt in (file.read, lambda: find_files(server.url("data"))):
            server.requests.clear()
            server.faults.append(status)
            with pytest.raises(kind, match=f"/data: the server answered {status}") as caught:
                attempt()
            assert len(server.requests) == 1
            assert not RowError(caught.value).transient


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("replacement", [DATA[::-1], DATA + b"more", b""], ids=["same size", "longer", "empty"])
def test_an_object_that_changes_under_a_read_fails_at_once(server, ranges, replacement):
    server.ranges, server.tags = ranges, len(replacement) == len(DATA)
    with opened(server) as file:
        server.faults.extend([Cut(1000), lambda: server.put("data", replacement)])
        with pytest.raises(OSError, match="has changed since it was listed"):
            file.read()
    assert len(server.requests) == 2


def test_a_dataset_built_after_a_change_reads_the_new_object(server):
    url = server.put("a.txt", b"old")
    dataset = infeed.Dataset.list_files(url).flat_map(infeed.TextLineDataset)
    assert list(dataset) == ["old"]
    server.put("a.txt", b"new")
    with pytest.raises(OSError, match="has changed"):
        list(dataset)
    assert list(infeed.TextLineDataset(url)) == ["new"]


def test_a_file_from_another_process_is_checked_by_its_size(server):
    url = server.put("data", DATA)
    with open_raw(File(url, len(DATA))) as file:
        assert file.read() == DATA
    with pytest.raises(OSError, match="had 5 bytes, and now has 100000"):
        open_raw(File(url, 5))


def test_listed_names_cost_no_further_request(server):
    urls = [server.put(f"{number}.txt", b"x" * number) for number in range(1, 6)]
    dataset = infeed.Dataset.list_files(urls).interleave(infeed.TextLineDataset, num_parallel_calls=4)
    server.requests.clear()
    assert [size_of(url) for url in urls] == [1, 2, 3, 4, 5]
    assert sorted(map(len, dataset)) == [1, 2, 3, 4, 5]
    assert len(server.requests) == 5


def test_files_and_ranges_are_requested_side_by_side(server, small_ranges):
    together = threading.Barrier(3, timeout=EVENT_SECONDS)
    server.faults.extend([together.wait] * 6)
    files = find_files([server.put(name, DATA) for name in "abc"])
    with open_raw(files[0]) as file:
        assert file.read(10) == DATA[:10]
    assert not together.broken


@pytest.mark.parametrize(("allowance", "bound"), [(1 << 30, 20_000), (10_000, 10_000), (0, 4000)])
def test_reading_ahead_is_bounded(server, small_ranges, monkeypatch, allowance, bound):
    monkeypatch.setattr(read_ahead, "allowance", lambda: allowance)
    with opened(server) as file:
        while file.read(3000):
            assert max(request.stop for request in server.requests) <= file.tell() + bound
    assert sum(request.stop - request.start for request in server.requests) == len(DATA)


def test_a_reader_that_jumps_fetches_what_it_asks_for(server, small_ranges):
    with opened(server) as file:
        for start, size in [(99_500, 500), (10_000, 3000), (50_000, 2000)]:
            file.seek(start)
            assert file.read(size) == DATA[start : start + size]
    spans = [(request.start, request.stop) for request in server.requests]
    assert spans == [(99_500, 100_000), (10_000, 13_000), (50_000, 52_000)]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_reader_that_takes_turns_between_places_is_served_ahead_at_each(server, small_ranges, ranges):
    server.ranges = ranges
    with opened(server) as file:
        for start in [
            99_500,
            *[column + row for row in range(0, 20_000, 500) for column in (0, 30_000, 60_000)],
        ]:
            file.seek(start)
            assert file.read(500) == DATA[start : start + 500]
        assert len(server.requests) <= (40 if ranges else 2)


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_without_ranges_is_read_in_one_request(server, small_ranges, lengths):
    server.ranges, server.lengths = False, lengths
    with opened(server) as file:
        assert b"".join(iter(lambda: file.read(777), b"")) == DATA
    assert len(server.requests) == 1


@pytest.mark.parametrize("ranges", [True, False])
def test_an_empty_object(server, ranges):
    server.ranges = ranges
    assert list(infeed.TextLineDataset(server.put("empty.txt", b""))) == []


def test_close_ends_the_wait_for_a_stalled_server(server):
    before = own_threads()
    with Server() as stalled:
        dataset = infeed.TextLineDataset([server.put("a", TEXT), stalled.put("b", TEXT)])
        stalled.faults.append("stall")
        with iter(dataset) as iterator:
            assert next(iterator) == LINES[0]
            assert eventually(lambda: not stalled.faults)
        assert eventually(lambda: own_threads() <= before)


@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_url_is_sent_as_it_is(server, redirected):
    server.signature = SIGNATURE
    url = f"{server.put('é [1].txt.gz', gzip.compress(TEXT))}?{SIGNATURE}"
    server.redirects["/moved.gz"] = f"/%C3%A9%20%5B1%5D.txt.gz?{SIGNATURE}"
    assert list(infeed.TextLineDataset(server.url("moved.gz") if redirected else url)) == LINES


def secret(url):
    return f"{url.replace('://', '://hushname:hushword@')}?{SIGNATURE}"


@pytest.mark.parametrize("fault", [403, 404, 503, "hang up", Cut(0), "loop", "damage"])
def test_no_error_shows_a_secret(server, fault):
    url = secret(server.put("a.tfrecord", TEXT))
    dataset = infeed.Dataset.list_files(url).interleave(infeed.TFRecordDataset)
    assert server.requests[0].authorization == "Basic aHVzaG5hbWU6aHVzaHdvcmQ="
    if fault == "loop":
        server.redirects["/a.tfrecord"] = "/a.tfrecord?token=hushhush"
    server.faults.extend([fault] * 50)
    for attempt in [lambda: list(dataset), lambda: find_files(url)][: 1 if fault == "damage" else 2]:
        with pytest.raises((OSError, infeed.DataLossError)) as caught:
            attempt()
        assert server.url("a.tfrecord") in told(caught.value)
        assert "hush" not in told(caught.value)


def test_a_state_holds_no_secret_and_outlives_a_signature(server):
    urls = [server.put(name, TEXT) for name in "ab"]
    dataset = infeed.TextLineDataset([secret(url) for url in urls]).map(lambda line: line + 1)
    with iter(dataset) as iterator:
        with pytest.raises(TypeError) as caught:
            next(iterator)
        state = iterator.state_dict()
        assert f"record 0 of {urls[0].lower()}" in told(caught.value)
        assert (
            "hush"
            not in f"{told(caught.value)}{json.dumps(state)}{dataset.explain()}{iterator.stats()}".lower()
        )
    with iter(infeed.TextLineDataset([secret(url) for url in urls])) as iterator:
        next(iterator)
        state = iterator.state_dict()
    with restored(infeed.TextLineDataset([f"{url}?signed=a/new" for url in urls]), state) as iterator:
        assert next(iterator) == LINES[1]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("https://u:p@host:80/a@b.gz?sig=1/2#x", "https://host:80/a@b.gz"),
        ("https://host:80/a@b.gz?token", "https://host:80/a@b.gz"),
        ("https://token@host/a.gz?x=a b", "https://host/a.gz"),
        ("s3://KEY:se/cr+et@bucket/a.gz", "s3://bucket/a.gz"),
        ("ftp://me@work:p@ss@host/a.gz", "ftp://host/a.gz"),
        ("az://box/a.gz?sv=1&sig=2", "az://box/a.gz"),
        ("s3://bucket/day=1/a-??.gz", "s3://bucket/day=1/a-??.gz"),
        ("zip://a.gz::https://u:p@host/b.zip?sig=1", "zip://a.gz::https://host/b.zip"),
        ("simplecache::gs://bucket/a.gz", "simplecache::gs://bucket/a.gz"),
        ("me@home/what?x=1.gz", "me@home/what?x=1.gz"),
    ],
)
def test_shown(path, expected):
    assert shown(path) == expected
    assert compression_of(path) == "GZIP"


def test_a_glob_follows_the_index_page(server):
    for name in ("b.txt", "a.txt", "c.csv"):
        server.put(f"d/{name}", name.encode())
    server.put("d/", b'<a href="a.txt">a</a> <a href="b.txt">b</a> <a href="c.csv">c</a>')
    assert list(infeed.TextLineDataset(server.url("d/*.txt"))) == ["a.txt", "b.txt"]


def test_other_file_systems(tmp_path, small_ranges):
    before = own_threads()
    memory, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{folder}/a [1].txt": TEXT, f"{folder}/b.txt": b"b"})
    assert list(infeed.TextLineDataset(f"{folder}/*.txt")) == [*LINES, "b"]
    assert list(infeed.TextLineDataset(f"{folder}/?.txt")) == ["b"]
    assert len(find_files([f"{folder}/a [1].txt", f"{folder}/a [1]*"])) == 2
    assert list(infeed.TextLineDataset(folder)) == [*LINES, "b"]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        find_files(f"{folder}/*.csv")
    with pytest.raises(ValueError, match="Protocol not known"):
        find_files("nonsense://a")
    dataset = infeed.TextLineDataset(f"{folder}/b.txt")
    memory.pipe(f"{folder}/b.txt", b"longer")
    with pytest.raises(OSError, match="has changed"):
        list(dataset)
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", TEXT)
    assert list(infeed.TextLineDataset(f"zip://*.txt::file://{tmp_path}/all.zip")) == LINES
    assert eventually(lambda: own_threads() <= before)


def test_local_files_need_no_fsspec_and_an_open_url_does_not_hold_up_the_exit(server, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT)
    script = """
        import sys, infeed
        print(next(iter(infeed.TextLineDataset(sys.argv[1]))), "fsspec" in sys.modules)
        iterator = iter(infeed.TextLineDataset(sys.argv[2]))
        print(next(iterator))
    """
    server.ranges = False
    output = run_script(script, tmp_path / "a.txt", server.put("a.txt", TEXT * 500))
    assert output == "line 0 False\nline 0\n"
