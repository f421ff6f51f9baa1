"""Small files of every format, sound and odd, with the dataset that reads each."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import infeed


def tfrecord(path, records):
    with infeed.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)
    return path


def tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def array_record(path, records, options=""):
    module = pytest.importorskip("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def written(path, data):
    path.write_bytes(data)
    return path


def altered(path, change):
    return written(path, change(path.read_bytes()))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def parquet(path, values, group_rows):
    pq.write_table(pa.table({"x": values}), path, row_group_size=group_rows)
    return path


RECORDS = [b"r" * (number * 7 % 23) for number in range(20)]
MEMBERS = [(f"{n}.{field}", b"m" * (n * 211)) for n in range(8) for field in ("cls", "txt")]
ODD_MEMBERS = [
    ("README", b"no sample"),
    ("a.txt", b"1"),
    ("long" * 40 + ".txt", b"2"),
    ("__meta__/b.txt", b""),
    ("a.txt", b"3"),
    ("a.cls", b""),
    ("twice.txt", b"4"),
    ("twice.txt", b"5"),
    ("z.TXT", b"6"),
    ("LICENSE", b"no sample"),
]
OBJECTS = [json.dumps({"id": n, "text": "é" * (n % 5), "ids": list(range(n % 3))}).encode() for n in range(20)]
TEXTS = {
    "text": b"".join(b"line %d\n" % (n**3) for n in range(20)),
    "odd text": b"\xef\xbb\xbfa\n\n\r\nb\rc\n\xef\xbb\xbfd\n\xff\n\xc3\xa9\r\r\n\x0b\xe2\x80\xa8\n"
    + b"long" * 700
    + b"\nend",
    "text with CRs": b"a\rb\r\rc\r",
    "text that ends with a CR": b"a\nb\nc\r",
    "empty text": b"",
    "text of one mark": b"\xef\xbb\xbf",
}
JSON_LINES = {
    "JSON Lines": b"\n".join(OBJECTS) + b"\n",
    "odd JSON Lines": b"\xef\xbb\xbf\n \n"
    + b"\r\n\t\r\n".join([*OBJECTS[:4], b"{bad", b"[1]", b'{"id": 1.5,\r"new": 2}', b"\xff", *OBJECTS[4:9]]),
    "JSON Lines with CRs": b"\r".join(OBJECTS[:5]),
}
INDEXABLE = {
    **{
        name: lambda path, data=data: infeed.TextLineDataset(written(path, data))
        for name, data in TEXTS.items()
    },
    **{
        name: lambda path, data=data: infeed.JsonlDataset(written(path, data))
        for name, data in JSON_LINES.items()
    },
    "TFRecord": lambda path: infeed.TFRecordDataset(tfrecord(path, RECORDS)),
    "cut TFRecord": lambda path: infeed.TFRecordDataset(
        altered(tfrecord(path, RECORDS), lambda data: data[:-9])
    ),
    "damaged TFRecord": lambda path: infeed.TFRecordDataset(
        altered(tfrecord(path, RECORDS), lambda data: flipped(data, 250))
    ),
    "tar": lambda path: infeed.TarDataset(tar(path, MEMBERS)),
    "odd tar": lambda path: infeed.TarDataset(tar(path, ODD_MEMBERS)),
    "cut tar": lambda path: infeed.TarDataset(altered(tar(path, MEMBERS), lambda data: data[:9000])),
}
CSV = b"id,text\n" + b"".join(b'%d,"two\n%d,lines"\n\n' % (n, n) for n in range(9)) + b'1,2,3\n4,"open\n5,x'
TABLES = {
    "CSV": lambda path: infeed.CsvDataset(written(path, CSV)),
    "Parquet": lambda path: infeed.ParquetDataset(parquet(path, list(range(20)), 3)),
}
