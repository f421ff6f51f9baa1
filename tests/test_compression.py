import bz2
import gzip
import lzma
import random
import sys
import zlib
from contextlib import suppress
from importlib import import_module

import pytest

import infeed
from infeed.io.opening import WINDOW_BITS, compression_of, fill, open_file
from infeed.plan.node import File

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
PACKERS = {
    "gz": gzip.compress,
    "zlib": zlib.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
}


def text(lines):
    rng = random.Random(0)
    return b"".join(b"line %d\n" % rng.randrange(10**6) for _ in range(lines))


def contents(path, data, offset=0):
    path.write_bytes(data)
    buffer = bytearray(1 << 23 if len(data) > 2000 else 1 << 17)
    with open_file(File(str(path), len(data)), compression_of(path.name), offset) as source:
        count, error = fill(source, memoryview(buffer))
    return bytes(buffer[:count]), error


def salvaged(data, extension):
    """What zlib itself gives before it fails, and whether the stream was whole."""
    stream, pieces = zlib.decompressobj(WINDOW_BITS[compression_of(f"a.{extension}")]), []
    with suppress(zlib.error):
        for index in range(len(data)):
            pieces.append(stream.decompress(data[index : index + 1]))
    return b"".join(pieces), stream.eof


@pytest.mark.parametrize("extension", PACKERS)
def test_the_extension_implies_the_compression(tmp_path, extension):
    path = tmp_path / f"a.txt.{extension.upper()}"
    path.write_bytes(PACKERS[extension](b"a\nb\n"))
    assert list(infeed.TextLineDataset(path)) == ["a", "b"]
    renamed = path.rename(tmp_path / "plain")
    assert list(infeed.TextLineDataset(renamed, compression_type=compression_of(path.name).lower())) == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("extension", PACKERS)
def test_joined_streams_large_pieces_and_offsets(tmp_path, extension):
    parts = [b"a" * (2 << 20), b"", text(1000), b"b" * (1 << 20) + b"c"]
    data = bytes(4).join(map(PACKERS[extension], parts))
    for offset in (0, (2 << 20) + 5):
        assert contents(tmp_path / f"a.{extension}", data, offset) == (b"".join(parts)[offset:], None)


@pytest.mark.parametrize("extension", PACKERS)
def test_a_cut_anywhere_is_an_error_after_the_bytes_before_it(tmp_path, extension):
    original = text(60)
    data = PACKERS[extension](original)
    for size in range(1, len(data)):
        found, error = contents(tmp_path / f"a.{extension}", data[:size])
        assert isinstance(error, infeed.DataLossError), size
        assert original.startswith(found)
        if extension in ("gz", "zlib"):
            assert found == salvaged(data[:size], extension)[0], size
    assert contents(tmp_path / f"a.{extension}", b"") == (b"", None)


@pytest.mark.parametrize("extension", ["gz", "zlib"])
def test_damage_anywhere_is_an_error_after_all_that_zlib_can_give(tmp_path, extension):
    original = text(60)
    data = PACKERS[extension](original)
    for place in range(len(data)):
        for bit in (place % 8, (place + 3) % 8):
            damaged = data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]
            found, error = contents(tmp_path / f"a.{extension}", damaged)
            if error is None:
                assert found == original, (place, bit)
                continue
            assert isinstance(error, infeed.DataLossError)
            good = salvaged(damaged, extension)[0]
            right = next(
                (n for n, pair in enumerate(zip(good, original, strict=False)) if len(set(pair)) > 1), None
            )
            assert found.startswith(good[:right][: len(original)]), (place, bit)


@pytest.mark.parametrize("extension", PACKERS)
def test_garbage_after_a_long_stream_loses_nothing(tmp_path, extension):
    original = random.Random(0).randbytes(140_000)
    found, error = contents(tmp_path / f"a.{extension}", PACKERS[extension](original) + b"not a stream at all")
    assert found == original
    assert isinstance(error, infeed.DataLossError)
