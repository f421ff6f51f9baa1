"""Hand-encoded protocol buffers, and the `protobuf` package's reading of them."""

import struct

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

KINDS = ("bytes", "float32", "int64")


def varint(value):
    value %= 2**64
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def field(number, *payloads):
    payload = b"".join(payloads)
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def feature(kind, values, packed=True):
    if kind == "bytes":
        return field(1, *[field(1, value) for value in values])
    items = [varint(value) if kind == "int64" else struct.pack("<f", value) for value in values]
    tag = b"\x08" if kind == "int64" else b"\x0d"
    return field(KINDS.index(kind) + 1, *([field(1, *items)] if packed else [tag + item for item in items]))


def entry(key, *values):
    return field(1, field(1, key.encode()), *[field(2, value) for value in values])


def steps(*features):
    return b"".join(field(1, each) for each in features)


def _classes():
    """A map is its list of entries on the wire. A "Shallow" message leaves its parts as bytes."""
    layouts = {
        "BytesList": ["*bytes"],
        "FloatList": ["*float"],
        "Int64List": ["*int64"],
        "Feature": ["|BytesList", "|FloatList", "|Int64List"],
        "bytesFeature": ["|BytesList", "|bytes", "|bytes"],
        "float32Feature": ["|bytes", "|FloatList", "|bytes"],
        "int64Feature": ["|bytes", "|bytes", "|Int64List"],
        "Entry": ["bytes", "Feature"],
        "Features": ["*Entry"],
        "Example": ["Features"],
        "FeatureList": ["*Feature"],
        "ListEntry": ["bytes", "FeatureList"],
        "FeatureLists": ["*ListEntry"],
        "SequenceExample": ["Features", "FeatureLists"],
        "ShallowList": ["*bytes"],
        "ShallowEntry": ["bytes", "*bytes"],
        "ShallowMap": ["*ShallowEntry"],
        "ShallowExample": ["ShallowMap"],
        "ShallowSequenceExample": ["ShallowMap", "ShallowMap"],
    }
    file, kinds = descriptor_pb2.FileDescriptorProto(name="example.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in layouts.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields, 1):
            label = kinds.LABEL_REPEATED if text[0] == "*" else kinds.LABEL_OPTIONAL
            added, kind = message.field.add(name=f"f{number}", number=number, label=label), text.lstrip("*|")
            added.type = kinds.TYPE_MESSAGE if kind in layouts else getattr(kinds, f"TYPE_{kind.upper()}")
            if kind in layouts:
                added.type_name = kind
            if text[0] == "|":
                added.oneof_index = 0
        if fields[0][0] == "|":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in layouts}


MESSAGES = _classes()


def values_in(parts, kind):
    """The values of the Feature that these parts merge into: None if it has no kind, ValueError if another."""
    message = MESSAGES[f"{kind}Feature"]()
    for part in parts:
        message.MergeFromString(part)
    if (found := message.WhichOneof("kind")) is None:
        return None
    if found != f"f{KINDS.index(kind) + 1}":
        raise ValueError("another kind")
    return np.array(list(getattr(message, found).f1), object if kind == "bytes" else kind)
