import gzip
import io
import tarfile

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, outcomes

import infeed
from infeed import DataLossError, TarDataset
from infeed.extend.testing import Case, Contract


def archive(members, layout=tarfile.PAX_FORMAT, mtime=0, **options):
    """A member is a name and its bytes, or a name and a type."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=layout, **options) as tar:
        for name, data, *kind in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime, info.type = len(data), mtime, kind[0] if kind else tarfile.REGTYPE
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def members_of(samples):
    return [(f"{s['__key__']}.{field}", s[field]) for s in samples for field in s if field != "__key__"]


def saved(folder, data, name="a.tar"):
    (folder / name).write_bytes(gzip.compress(data) if name.lower().endswith("gz") else data)
    return folder / name


def with_header_field(data, at, value):
    """The archive with a field of its first header changed, and the checksum made right."""
    header = bytearray(data[:512])
    header[at : at + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[512:]


SAMPLES = [{"__key__": f"s/{i}", "txt": b"x" * (i * 170), "cls": b"%d" % i} for i in range(7)]


class TestContract(Contract):
    @pytest.fixture(params=[["a.tar"], ["a.TGZ", "b.tar"]], ids=["one", "several"])
    def case(self, request, tmp_path):
        paths = [saved(tmp_path, archive(members_of(SAMPLES[:4]), mtime=0.5), name) for name in request.param]
        return Case(
            lambda _: TarDataset(paths), lambda _: SAMPLES[:4] * len(paths), is_source=True, has_length=False
        )


def test_keys_and_extensions(tmp_path):
    members = [
        ("v1.0/a.Seg.PNG", b"1"),
        ("README", b"no extension"),
        ("v1.0/._a.txt", b"macOS"),
        ("v1.0/latest", b"", tarfile.SYMTYPE),
        ("v1.0/a.d", b"", tarfile.DIRTYPE),
        ("v1.0/a.txt", b""),
        ("__meta__/b.txt", b"metadata"),
        (".hidden.txt", b"no key"),
        ("d/.DS_Store", b"macOS"),
        ("./é b.", b"2"),
        ("d/.rc", b"3"),
        ("v1.0/a.txt", b"4"),
        ("\udcff.txt", b"5"),
    ]
    expected = [
        {"__key__": "v1.0/a", "seg.png": b"1", "txt": b""},
        {"__key__": "./é b", "": b"2"},
        {"__key__": "d/", "rc": b"3"},
        {"__key__": "v1.0/a", "txt": b"4"},
        {"__key__": "\udcff", "txt": b"5"},
    ]
    path = saved(tmp_path, archive(members))
    for size in (1, 700, 1 << 20):
        with block_sizes(100, read_bytes=size):
            assert list(TarDataset(path)) == expected
            assert_resumes_everywhere(lambda: TarDataset(path))


@pytest.mark.parametrize(
    ("layout", "key"),
    [
        (tarfile.USTAR_FORMAT, "d" * 155 + "/" + "n" * 95),
        (tarfile.GNU_FORMAT, "é" * 700),
        (tarfile.PAX_FORMAT, "é" * 700),
    ],
    ids=["ustar", "gnu", "pax"],
)
def test_long_names(tmp_path, layout, key):
    samples = [{"__key__": key + "1", "txt": b"a", "cls": b"b"}, {"__key__": "short", "txt": b"c"}]
    data = archive(members_of(samples), layout, pax_headers={"comment": "for the whole archive"})
    assert list(TarDataset(saved(tmp_path, data))) == samples


def test_sizes_in_base_256_and_in_pax_headers(tmp_path):
    data = archive([("a.txt", b"abc")])
    binary = with_header_field(data, 124, b"\x80" + (3).to_bytes(11))
    extended = archive([("x", b"10 size=3\n", tarfile.XHDTYPE)])[:1024] + with_header_field(
        data, 124, b"0" * 11
    )
    for each in (binary, extended):
        assert list(TarDataset(saved(tmp_path, each))) == [{"__key__": "a", "txt": b"abc"}]


def test_fields_in_any_order_batch_together(tmp_path):
    path = saved(tmp_path, archive([("a.x", b"1"), ("a.y", b"2"), ("b.y", b"3"), ("b.x", b"4")]))
    (batch,) = TarDataset(path).batch(2)
    assert {key: list(value) for key, value in batch.items()} == {
        "__key__": ["a", "b"],
        "x": [b"1", b"4"],
        "y": [b"2", b"3"],
    }


def test_a_repeated_field_fails_only_its_sample(tmp_path):
    path = saved(tmp_path, archive([("a.x", b"1"), ("a.X", b"2"), ("b.__key__", b""), ("c.x", b"3")]))
    assert outcomes(iter(TarDataset(path))) == [DataLossError, DataLossError, {"__key__": "c", "x": b"3"}]
    with pytest.raises(DataLossError, match=r"'a' has the field 'x' twice.*record 0 of .*a\.tar"):
        list(TarDataset(path))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_members_larger_than_a_read(tmp_path, name):
    samples = [{"__key__": str(i), "bin": np.random.default_rng(i).bytes(700_001 * i)} for i in (3, 0, 1)]
    assert list(TarDataset(saved(tmp_path, archive(members_of(samples)), name))) == samples


def test_ranges_of_paths_and_empty_archives(tmp_path):
    for number, samples in [(8, SAMPLES[:2]), (9, []), (10, SAMPLES[2:])]:
        saved(tmp_path, archive(members_of(samples)), f"p-{number:03}.tar")
    assert list(TarDataset(tmp_path / "p-{008..010}.tar")) == SAMPLES
    with pytest.raises(FileNotFoundError, match="p-011"):
        TarDataset(tmp_path / "p-{008..011}.tar")
    with pytest.raises(ValueError, match="at most 1000000 paths"):
        TarDataset(tmp_path / "p-{008..999999999}.tar")


def test_a_cut_gives_the_samples_known_to_be_whole(tmp_path):
    data = archive(members_of(SAMPLES[:5]), mtime=0.5)
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        infos = tar.getmembers()
    proofs = [info.offset_data for info in infos[2::2]] + [infos[-1].offset_data + 1024]
    for cut in sorted({*range(0, proofs[-1], 256), *proofs[:-1], *[at - 1 for at in proofs]}):
        whole = sum(at <= cut for at in proofs)
        assert outcomes(iter(TarDataset(saved(tmp_path, data[:cut])))) == [*SAMPLES[:whole], DataLossError]


def test_a_cut_gzip_stream_is_an_error_even_after_the_last_sample(tmp_path):
    data, path = gzip.compress(archive(members_of(SAMPLES))), tmp_path / "a.tgz"
    for cut in range(0, len(data), 9):
        path.write_bytes(data[:cut])
        *rows, last = outcomes(iter(TarDataset(path)))
        assert (rows, last) == (SAMPLES[: len(rows)], DataLossError)
    path.write_bytes(data[:-1])
    assert outcomes(iter(TarDataset(path))) == [*SAMPLES, DataLossError]


def test_ignore_errors_goes_on_with_the_next_archive(tmp_path):
    data = archive(members_of(SAMPLES))
    paths = [saved(tmp_path, data[:2100]), saved(tmp_path, data, "b.tar")]
    assert list(TarDataset(paths).ignore_errors(log_warning=False)) == SAMPLES[:1] + SAMPLES


GOOD = archive([("a.x", b"1"), ("b.x", b"2"), ("b.y", b"")])


@pytest.mark.parametrize(
    ("data", "good", "problem"),
    [
        (GOOD[:2050] + b"?" + GOOD[2051:], 1, "header is damaged; sample 'b' may lack.*offset 2048"),
        (GOOD[:1024] + bytes(512) + GOOD[1536:], 0, "data follows the end"),
        (GOOD + bytes(100_000) + GOOD, 1, "data follows the end"),
        (gzip.compress(GOOD), 0, "compression_type='GZIP'"),
        (b"text " * 200, 0, "is this a tar archive"),
        (with_header_field(GOOD, 124, b"\x80" + b"\xff" * 11), 0, "above the limit of 4 GiB"),
        (with_header_field(GOOD, 124, b"%011o" % 2**31), 0, "cut short"),
        (with_header_field(GOOD, 156, b"S"), 0, "sparse"),
        (archive([("n" * 5000 + ".x", b"")]), 0, "limit of 4096 bytes"),
        (archive([("x", b"99 path=a\n", tarfile.XHDTYPE), ("a.x", b"")]), 0, "extended header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, data, good, problem):
    iterator = iter(TarDataset(saved(tmp_path, data)))
    assert [next(iterator)["__key__"] for _ in range(good)] == ["a", "b"][:good]
    with pytest.raises(DataLossError, match=problem):
        next(iterator)
    assert list(iterator) == []


def test_a_restore_does_not_read_what_came_before(tmp_path):
    data = archive(members_of(SAMPLES))
    iterator = iter(TarDataset(saved(tmp_path, data)))
    outcomes(iterator, 3)
    again = iter(infeed.TarDataset(saved(tmp_path, b"?" * 4096 + data[4096:])))
    again.load_state_dict(iterator.state_dict())
    assert list(again) == SAMPLES[3:]
