"""Feeds the parsers cut and altered bytes. `test_altered_bytes.py` runs it with bounds checking on."""

import math
import random
import struct
import tarfile
from collections import Counter

import numba
import numpy as np
from google.protobuf.message import DecodeError
from helpers import block_sizes, outcomes, plain
from test_tar import archive, members_of
from wire_format import KINDS, MESSAGES, entry, feature, field, steps, values_in, varint

import infeed
from infeed import DataLossError, Dataset, FixedLenFeature, VarLenFeature
from infeed.block.arrays import object_array
from infeed.formats.common import wire

FEATURES = {
    **{f"any {kind}": VarLenFeature(kind) for kind in KINDS},
    **{f"two {kind}": FixedLenFeature((2,), kind, b"d" if kind == "bytes" else 7) for kind in KINDS},
    "": FixedLenFeature((), "int64", -1),
}
FIXED = {key: each for key, each in FEATURES.items() if isinstance(each, FixedLenFeature)}
UNKNOWN_FIELDS = [
    b"\x20\x81\x01",
    b"\x29" + bytes(8),
    b"\x35" + bytes(4),
    field(300, b"?"),
    b"\x3b\x08\x01\x3c",
]


def kind_of(wanted):
    return "bytes" if wanted.dtype is bytes else wanted.dtype.name


def unknown(rng):
    return rng.choice(UNKNOWN_FIELDS) if rng.random() < 0.1 else b""


def random_feature(rng, wanted):
    kind = kind_of(wanted) if rng.random() < 0.99 else rng.choice(KINDS)
    count = math.prod(wanted.shape) if isinstance(wanted, FixedLenFeature) else rng.choice([0, 1, 3, 20, 90])
    draw = {
        "bytes": lambda: rng.randbytes(rng.choice([0, 0, 2])),
        "float32": rng.random,
        "int64": lambda: rng.getrandbits(rng.choice([1, 7, 14, 56, 64])) if count % 3 else 1,
    }[kind]
    values = feature(kind, [draw() for _ in range(count)], packed=rng.random() < 0.8)
    return unknown(rng) + values * rng.choices([0, 1, 2], [3, 96, 1])[0] + unknown(rng)


def random_map(rng, lists):
    entries = []
    for key in rng.choices([*FEATURES, "unread"], k=rng.randrange(4)):
        wanted = FEATURES.get(key, VarLenFeature("int64"))
        if lists:
            values = [
                steps(*[random_feature(rng, wanted) for _ in range(n)]) for n in rng.choices(range(3), k=2)
            ]
        else:
            values = [random_feature(rng, wanted)]
        entries += [entry(key, *values), unknown(rng)]
    return b"".join(entries)


def altered(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        byte = data[at] if at < len(data) else 0
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + rng.randrange(1, 4)]
            case 2:
                data[at:at] = rng.choice([varint(-1), varint(2**31), b"\x80" * 11, rng.randbytes(2)])
            case 3:
                data[at : at + 1] = [byte ^ 1 << rng.randrange(8)]
            case _:
                data[at : at + 1] = [rng.choice([0, 1, 8, 10, 18, 26, 127, 128, 255, (byte + 1) % 256])]
    return bytes(data)


def shaped(values, wanted):
    if isinstance(wanted, VarLenFeature):
        return np.empty(0, object if wanted.dtype is bytes else wanted.dtype) if values is None else values
    return (wanted.default_value if values is None else values.reshape(wanted.shape))[()]


def expected_list(parts, wanted):
    found = [step for part in parts for step in MESSAGES["ShallowList"].FromString(part).f1]
    rows = [shaped(values_in([step], kind_of(wanted)), wanted) for step in found]
    if isinstance(wanted, VarLenFeature):
        return object_array(rows)
    return np.array(rows, wanted.default_value.dtype).reshape(len(rows), *wanted.shape)


def expected(record, features, message):
    """What protobuf reads of the wanted features, or ValueError."""
    try:
        parsed = MESSAGES[f"Shallow{message}"].FromString(record)
        entries = {each.f1: each.f2 for each in parsed.f1.f1}
        context = {
            key: shaped(values_in(entries.get(key.encode(), ()), kind_of(wanted)), wanted)
            for key, wanted in features.items()
        }
        if message == "Example":
            return plain(context)
        entries = {each.f1: each.f2 for each in parsed.f2.f1}
        return plain((context, {k: expected_list(entries.get(k.encode(), ()), f) for k, f in features.items()}))
    except (DecodeError, ValueError):
        return ValueError


def is_well_formed(record, message):
    try:
        MESSAGES[message].FromString(record)
    except DecodeError:
        return False
    return True


def check_messages(rng, message, features, count):
    """A malformed record may be read only if the damage lies in values that nobody asked for."""
    numbers = [1, 1] if message == "Example" else [1, 2, 2]
    records = [
        altered(rng, b"".join(unknown(rng) + field(n, random_map(rng, lists=n == 2)) for n in numbers))
        for _ in range(count)
    ]
    source = Dataset.from_tensor_slices(records)
    parsed = (
        source.parse_example(features)
        if message == "Example"
        else source.parse_sequence_example(features, features)
    )
    tally = Counter()
    for record, found in zip(records, outcomes(iter(parsed)), strict=True):
        if found is not ValueError or is_well_formed(record, message):
            assert found == expected(record, features, message), record.hex()
        tally[found is ValueError] += 1
    assert min(tally[True], tally[False]) > count / 10, tally


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ 0x82F63B78 * (value & 1)
    return value


CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def checksum(data):
    value = 0xFFFFFFFF
    for byte in data:
        value = CRC_TABLE[(value ^ byte) & 255] ^ value >> 8
    value ^= 0xFFFFFFFF
    return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32)


def framed(record, length=None):
    header = struct.pack("<Q", len(record) if length is None else length)
    return header + checksum(header) + record + checksum(record)


def expected_records(data):
    records = []
    while data:
        record = data[12 : 12 + int.from_bytes(data[:8], "little")]
        if not data.startswith(framed(record)):
            return [*records, DataLossError]
        records.append(record)
        data = data[len(record) + 16 :]
    return records


def check_tfrecords(rng, path, count):
    for _ in range(count):
        # A wrong length with a right checksum gets past the first check.
        lengths = rng.choices([None, 1, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1], [100, 1, 1, 1, 1, 1], k=4)
        data = altered(rng, b"".join(framed(rng.randbytes(rng.choice([0, 5, 8, 61, 900])), n) for n in lengths))
        path.write_bytes(data)
        with block_sizes(100, read_bytes=rng.choice([1, 50, 4096])):
            assert outcomes(iter(infeed.TFRecordDataset(path))) == expected_records(data), data.hex()


def check_archives(rng, path, count):
    """Members and extended headers have no checksum, so only the outcomes' types are certain."""
    samples = [{"__key__": "k" * size, "a": b"1", "b": b""} for size in (1, 120, 2)]
    layouts = [archive(members_of(samples), layout, 0.5) for layout in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)]
    for _ in range(count):
        data = rng.choice(layouts)
        at = 512 * rng.randrange(len(data.rstrip(b"\0")) // 512)
        part = altered(rng, data[at : at + 30]).ljust(30, b"\0")[:30]
        path.write_bytes(data[:at] + part + data[at + 30 :])
        with block_sizes(100, read_bytes=rng.choice([128, 4096])):
            found = outcomes(iter(infeed.TarDataset(path)))
        assert all(row is DataLossError or isinstance(row, dict) for row in found), found


def main(folder, seed, count):
    try:
        numba.njit(lambda: wire.check(2, 1))()
    except IndexError:
        rng = random.Random(seed)
    else:
        raise AssertionError("bounds checking is off")
    check_tfrecords(rng, folder / "a.tfrecord", count // 5)
    check_archives(rng, folder / "a.tar", count // 10)
    check_messages(rng, "Example", FEATURES, count)
    check_messages(rng, "Example", FIXED, count // 2)
    check_messages(rng, "SequenceExample", FEATURES, count)
