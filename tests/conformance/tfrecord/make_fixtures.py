"""Write TFRecord fixtures with real TensorFlow, and expected.json as it reads them.

    python make_fixtures.py [output_directory]

It needs TensorFlow, and is not part of the test run.
"""

import json
import math
import os
import struct
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
KINDS = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}


def ints(*values):
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def floats(*values):
    return tf.train.Feature(float_list=tf.train.FloatList(value=values))


def blobs(*values):
    return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))


def example(features):
    message = tf.train.Example(features=tf.train.Features(feature=features))
    return message.SerializeToString(deterministic=True)


def sequence(context, lists):
    lists = {k: tf.train.FeatureList(feature=v) for k, v in lists.items()}
    return tf.train.SequenceExample(
        context=tf.train.Features(feature=context),
        feature_lists=tf.train.FeatureLists(feature_list=lists),
    ).SerializeToString(deterministic=True)


def examples():
    yield example({"id": ints(0), "tokens": ints(1, 2, 3), "score": floats(0.5), "name": blobs(b"first")})
    yield example(
        {
            "id": ints(1),
            "tokens": ints(-1, 127, 128, 2**31, 2**63 - 1, -(2**63)),
            "score": floats(0.1),
            "name": blobs("caf\u00e9".encode()),
        }
    )
    yield example({"id": ints(2)})
    yield example({"id": ints(3), "tokens": ints(), "weights": floats(), "tags": blobs()})
    yield example({"id": ints(4), "tokens": tf.train.Feature(), "score": tf.train.Feature()})
    yield example(
        {
            "id": ints(5),
            "tags": blobs(b"", b"\x00", b"a\x00\x00", bytes(range(256))),
            "weights": floats(-0.0, math.inf, -math.inf, math.nan, 1e-45, 3.4e38),
        }
    )
    yield example({"id": ints(6), "tokens": ints(*range(300)), "": ints(9), "\u540d/x": floats(1)})
    yield example({})
    yield b""


def sequences():
    yield sequence(
        {"id": ints(0), "name": blobs(b"clip")},
        {
            "tokens": [ints(1, 2), ints(), ints(-3)],
            "xy": [floats(0, 1), floats(2, 3.5)],
            "words": [blobs(b"a"), blobs(b"", b"bc")],
        },
    )
    yield sequence({"id": ints(1)}, {"tokens": [], "xy": [floats(4, 5)]})
    yield sequence({}, {"tokens": [ints(7)]})
    yield sequence({"id": ints(3)}, {})


def wire_variants():
    """Hand-encoded Examples with one feature "a", in forms a writer rarely picks."""

    def varint(n):
        n %= 2**64
        return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n >> 7)

    def field(number, *parts):
        body = b"".join(parts)
        return varint(number * 8 + 2) + varint(len(body)) + body

    def packed(*values):
        return field(1, *map(varint, values))

    def loose(*values):
        return b"".join(b"\x08" + varint(v) for v in values)

    def entry(*feature):
        return field(1, field(1, b"a"), field(2, *feature))

    def single(*feature):
        return field(1, entry(*feature))

    one, two, unknown = field(3, packed(1)), field(3, packed(2)), b"\x78\x05"
    f1, f2 = struct.pack("<f", 1.0), struct.pack("<f", 2.0)
    return {
        "int64_packed": single(field(3, packed(1, -2))),
        "int64_unpacked": single(field(3, loose(1, -2))),
        "int64_two_packed_runs": single(field(3, packed(1), packed(2))),
        "int64_packed_then_unpacked": single(field(3, packed(1), loose(2))),
        "int64_unpacked_then_packed": single(field(3, loose(1), packed(2))),
        "int64_empty_packed_run": single(field(3, packed())),
        "float32_packed": single(field(2, field(1, f1, f2))),
        "float32_unpacked": single(field(2, b"\x0d", f1, b"\x0d", f2)),
        "float32_two_packed_runs": single(field(2, field(1, f1), field(1, f2))),
        "duplicate_key": field(1, entry(one), entry(two)),
        "two_examples_joined": single(one) + single(two),
        "value_before_key": field(1, field(1, field(2, one), field(1, b"a"))),
        "entry_without_value": field(1, field(1, field(1, b"a"))),
        "no_kind": single(),
        "same_kind_twice": single(one, two),
        "two_kinds": single(one, field(2, field(1, f2))),
        "unknown_in_example": unknown + single(one) + unknown,
        "unknown_in_features": field(1, unknown, entry(one)),
        "unknown_before_kind": single(unknown, one),
        "unknown_after_kind": single(one, unknown),
        "unknown_in_list": single(field(3, packed(1), unknown)),
        "cut_short": single(field(3, packed(1, 2)))[:-1],
    }


def plain(data):
    if isinstance(data, list):
        return [plain(d) for d in data]
    if isinstance(data, bytes):
        return data.decode("latin-1")
    return repr(data) if isinstance(data, float) and not math.isfinite(data) else data


def feature_json(feature):
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = plain(list(getattr(feature, kind).value))
    return {"dtype": KINDS[kind], "shape": [len(values)], "data": values}


def features_json(features):
    return {k: feature_json(f) for k, f in sorted(features.feature.items())}


def tensor_json(tensor):
    if isinstance(tensor, tf.SparseTensor):
        tensor = tensor.values
    is_bytes = tensor.dtype == tf.string
    data = np.array(tensor.numpy(), dtype=object if is_bytes else None).tolist()
    return {
        "dtype": "bytes" if is_bytes else tensor.dtype.name,
        "shape": list(tensor.shape),
        "data": plain(data),
    }


def parse(record, spec):
    """One feature through tf.io.parse_single_example. No shape means variable length."""
    dtype = DTYPES[spec["dtype"]]
    if spec["shape"] is None:
        feature = tf.io.VarLenFeature(dtype)
    else:
        feature = tf.io.FixedLenFeature(spec["shape"], dtype, spec["default"])
    try:
        return tensor_json(tf.io.parse_single_example(record, {spec["key"]: feature})[spec["key"]])
    except tf.errors.InvalidArgumentError:
        return "error"


def spec(key, dtype, shape=None, default=None):
    return {"key": key, "dtype": dtype, "shape": shape, "default": default}


SPECS = [
    spec("id", "int64", []),
    spec("id", "int64", [], -1),
    spec("id", "float32"),
    spec("tokens", "int64"),
    spec("tokens", "int64", [3], [7, 7, 7]),
    spec("tokens", "int64", [2, 3]),
    spec("score", "float32", [], 9.5),
    spec("weights", "float32"),
    spec("name", "bytes", [], "none"),
    spec("tags", "bytes"),
]


def describe_sequence(record):
    message = tf.train.SequenceExample.FromString(record)
    _, parsed = tf.io.parse_single_sequence_example(
        record, sequence_features={"xy": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True)}
    )
    return {
        "context": features_json(message.context),
        "feature_lists": {
            k: [feature_json(f) for f in steps.feature]
            for k, steps in sorted(message.feature_lists.feature_list.items())
        },
        "xy_dense": tensor_json(parsed["xy"]),
    }


def describe_variant(name, record):
    try:
        decoded = features_json(tf.train.Example.FromString(record).features)
    except DecodeError:
        decoded = "error"
    dtype = "float32" if name.startswith("float32") else "int64"
    return {"name": name, "protobuf": decoded, "tf_io": parse(record, spec("a", dtype))}


def main():
    out = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    files = {}

    def read(name, compression=""):
        records, error = [], None
        try:
            for record in tf.data.TFRecordDataset(str(out / name), compression):
                records.append(record.numpy())
        except tf.errors.DataLossError:
            error = "data_loss"
        files[name] = {"compression": compression, "records_hex": [r.hex() for r in records], "error": error}
        return records

    def write(name, records, compression=""):
        with tf.io.TFRecordWriter(str(out / name), compression) as writer:
            for record in records:
                writer.write(record)
        return read(name, compression)

    for suffix, compression in (("", ""), (".gz", "GZIP"), (".zlib", "ZLIB")):
        stored = write("examples.tfrecord" + suffix, examples(), compression)
        write("empty.tfrecord" + suffix, [], compression)
    write("empty_record.tfrecord", [b""])
    write("raw.tfrecord", [b"abc", b"", b"defgh"])
    variants = wire_variants()
    odd = write("wire_variants.tfrecord", variants.values())
    clips = write("sequence.tfrecord", sequences())

    # Files derived from TensorFlow's own output by cutting, flipping or joining.
    raw = (out / "raw.tfrecord").read_bytes()
    third = 16 + 3 + 16

    def flip(position):
        return raw[:position] + bytes([raw[position] ^ 1]) + raw[position + 1 :]

    for name, data in {
        "cut_in_header": raw[: third + 8],
        "cut_in_data": raw[: third + 14],
        "bad_length_crc": flip(third + 9),
        "bad_data_crc": flip(third + 13),
    }.items():
        (out / f"{name}.tfrecord").write_bytes(data)
        read(f"{name}.tfrecord")
    joined = "two_members.tfrecord.gz"
    write(joined, [b"abc", b"", b"defgh"], "GZIP")
    (out / joined).write_bytes((out / joined).read_bytes() * 2)
    read(joined, "GZIP")

    expected = {
        "tensorflow": tf.__version__,
        "files": files,
        "examples": [features_json(tf.train.Example.FromString(r).features) for r in stored],
        "parsed": [{**s, "results": [parse(r, s) for r in stored]} for s in SPECS],
        "sequences": [describe_sequence(r) for r in clips],
        "wire_variants": [describe_variant(n, r) for n, r in zip(variants, odd, strict=True)],
    }
    text = json.dumps(expected, separators=(",", ":"), allow_nan=False)
    (out / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
