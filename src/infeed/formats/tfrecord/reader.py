"""TFRecord files. The state is the next record's number and its offset in the decompressed bytes."""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, Self

import numpy as np

from infeed.block.arrays import Array, Indices, address_of
from infeed.block.block import Block
from infeed.block.columns import Ragged
from infeed.block.memory import HOST
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.errors import never_skipped
from infeed.formats.common.buffering import ReadBuffer
from infeed.formats.common.offset_access import Decode, OffsetFile, Records
from infeed.io.opening import WINDOW_BITS, compression_of, open_file
from infeed.io.paths import PathLike, is_url
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecOf
from infeed.plan.stream import Stream

# Protocol buffers have the same limit.
LARGEST_RECORD = 2**31 - 1
_FIRST_READ, _FEW_FILES = 1 << 18, 32
_HEADER, _FOOTER, _FRAME = 12, 4, 16


class TFRecordFile(OffsetFile):
    """The records of one TFRecord file, as bytes, with their checksums verified."""

    kind = "TFRecordDataset"

    compression: str | None = None
    buffer_size: int | None = None

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), bytes)

    def scan(self) -> Iterator[Indices]:
        yield (ends := np.zeros(1, np.int64))
        for block in self.scanned_blocks():
            (column,) = block.columns
            assert isinstance(column, Ragged)
            yield (ends := ends[-1] + (column.items + _FRAME).cumsum())

    def decoder(self, context: Context) -> Decode:
        return _decoded

    def records(self, context: Context, state: State) -> Stream:
        from infeed.formats.tfrecord import kernels

        record, offset = state or (0, 0)
        compression = compression_of(self.file.path, self.compression)
        largest_read = max(sizing.READ_BYTES, self.buffer_size or 0)
        # Little is read at first of one file among many, unless one read takes it all or its bytes come anyway.
        rest = (self.stop or self.file.size) - offset
        first_read = sizing.READ_BYTES if context.siblings <= _FEW_FILES else _FIRST_READ
        first_read = rest + 1 if 0 < rest < largest_read and not compression else first_read
        first_read = largest_read if is_url(self.file.path) else first_read
        found, needed = np.empty((2, 0), np.int64), 0
        with open_file(self.file, compression, offset, self.stop) as source:
            reader = ReadBuffer(source, offset, first_read, largest_read)
            while True:
                # After a large record comes just the next header, so that little is carried over.
                least = len(reader.left) + (_HEADER if needed > largest_read // 2 else reader.read_size)
                stated = reader.believed(needed + _HEADER, None if compression else self.file.size)
                filled, error = reader.read_into(data := HOST.empty(max(least, stated)))
                size = len(filled)
                if len(found[0]) <= size // _FRAME:
                    found = np.empty((2, size // _FRAME + 1), np.int64)
                count, reason, length = kernels.scan(base := address_of(data), size, found[0], found[1])
                used = int(found[0, count - 1] + found[1, count - 1]) + _FOOTER - base if count else 0
                if count:
                    addresses, lengths = spans = found[:, :count].copy()
                    column = Ragged(data.dtype, addresses, lengths[:, None], data, flat=data, is_bytes=True)
                    origins = self.origins(context, record, count)
                    positions = _positions(spans, record, offset - base)
                    yield Block(LEAF, [column], origins, positions, nbytes=used - count * _FRAME)
                reader.consume(used)
                record, offset, left, needed = record + count, reader.offset, reader.left, length + _FRAME
                is_bad = reason == kernels.BAD_LENGTH or (size < min(len(data), _HEADER) and not error)
                if is_bad and not offset and (hint := _compression_hint(left)):
                    raise never_skipped(self.damage(hint, record, offset))
                if reason == kernels.BAD_LENGTH:
                    raise self.damage(_bad_header(first=offset == 0), record, offset)
                if reason == kernels.BAD_DATA:
                    raise self.damage("the record's checksum is wrong", record, offset)
                if not 0 <= length <= LARGEST_RECORD:
                    problem = f"the record claims {length % 2**64} bytes, above the limit of 2 GiB"
                    raise self.damage(problem, record, offset)
                if error:
                    raise self.located(error, record, offset)
                if size < len(data):
                    if len(left):
                        raise self.damage("the file ends inside a record", record, offset)
                    return


def _decoded(records: Records) -> Block | None:
    from infeed.formats.tfrecord import kernels

    data, count = records.data, len(records.origins)
    found = np.empty((2, len(data) // _FRAME + 1), np.int64)
    if kernels.scan(address_of(data), len(data), found[0], found[1])[0] != count:
        return None
    addresses, lengths = found[:, :count].copy()
    column = Ragged(data.dtype, addresses, lengths[:, None], data, flat=data, is_bytes=True)
    return Block(LEAF, [column], records.origins, nbytes=len(data) - count * _FRAME)


def _positions(spans: Indices, record: int, shift: int) -> Positions:
    """`shift` turns an address into an offset in the file."""
    count = spans.shape[1]
    return Positions.of(lambda row: [record + row + 1, shift + int(spans[:, row].sum()) + _FOOTER], count)


def _compression_hint(start: Array) -> str | None:
    magic = start[:2].tobytes()
    is_zlib = len(magic) == 2 and magic[0] == 0x78 and int.from_bytes(magic) % 31 == 0
    kind = "GZIP" if magic == b"\x1f\x8b" else "ZLIB" if is_zlib else None
    return kind and f"the file looks compressed: pass compression_type={kind!r}"


def _bad_header(first: bool) -> str:
    if first:
        return "the first length's checksum is wrong: is this a TFRecord file?"
    return "the checksum of the record's length is wrong"


class TFRecordWriter:
    """Writes records as TensorFlow reads them. The extension implies the compression, unless one is given.

    >>> with TFRecordWriter("digits.tfrecord.gz") as writer:
    ...     writer.write(b"a record")
    """

    def __init__(
        self,
        path: PathLike,
        compression_type: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        from infeed.formats.tfrecord.kernels import masked_crc

        name = os.fsdecode(path)
        compression = compression_of(name, compression_type)
        if compression and compression not in WINDOW_BITS:
            raise ValueError(f"TFRecord files are written plain, as GZIP or as ZLIB, not as {compression}")
        self._masked_crc = masked_crc
        self._deflater = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        self._file: IO[bytes] | None = None
        if is_url(name):
            import fsspec

            self._file = fsspec.open(name, "wb", expand=False, **storage_options or {}).open()
        else:
            self._file = open(name, "wb")  # noqa: SIM115

    def _checksum(self, data: bytes) -> bytes:
        address = address_of(np.frombuffer(data, np.uint8))
        return struct.pack("<I", self._masked_crc(address, address + len(data)))

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            raise ValueError("the writer is closed")
        return self._file

    def write(self, record: bytes) -> None:
        """Append one record."""
        file, data = self._open_file(), record if type(record) is bytes else memoryview(record).tobytes()
        if len(data) > LARGEST_RECORD:
            raise ValueError(f"the record has {len(data)} bytes, above the limit of 2 GiB")
        length = struct.pack("<Q", len(data))
        framed = b"".join((length, self._checksum(length), data, self._checksum(data)))
        file.write(self._deflater.compress(framed) if self._deflater else framed)

    def flush(self) -> None:
        """Hand what has been written to the operating system."""
        file = self._open_file()
        file.write(self._deflater.flush(zlib.Z_SYNC_FLUSH) if self._deflater else b"")
        file.flush()

    def close(self) -> None:
        """Finish the file."""
        file, self._file = getattr(self, "_file", None), None
        if file:
            with file:
                file.write(self._deflater.flush() if self._deflater else b"")

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
