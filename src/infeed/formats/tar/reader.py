"""WebDataset archives. The state is the next sample's number, and the offset after the last one's members."""

import io
import re
from collections.abc import Iterator
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices, object_array
from infeed.block.block import Block
from infeed.block.columns import Objects, Ragged
from infeed.block.memory import HOST
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec
from infeed.block.structure import dict_of
from infeed.errors import DataLossError, never_skipped
from infeed.formats.common.buffering import ReadBuffer
from infeed.formats.common.offset_access import Decode, OffsetFile, Records
from infeed.io.opening import compression_of, fill, open_file
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

LARGEST_SAMPLE = 1 << 32
_FIRST_READ = 1 << 16
_BLOCK = 512
_MOST_KEYS_KEPT = 1 << 16
_GZIP = b"\x1f\x8b"
_DEREFERENCE = "`tar --dereference --hard-dereference`"
_KEY = "__key__"
# One match for each zero-ended name: its key and extension, or None if it is part of no sample.
_NAME = re.compile(
    r"""(?:
        (?! __[^/\0]*__[/\0] )                             # WebDataset's metadata
        (?! [^\0]*/\.(?:_[^/\0]*|DS_Store)\0 )             # what macOS adds to a folder
        ( (?:[^\0]*/)? [^.\0]+ ) \. ( [^/\0]* )
        | [^\0]*
    )\0""",
    re.VERBOSE,
)


class _Members(NamedTuple):
    """The files that belong to samples. Offsets are into the buffer that they were found in."""

    keys: Array
    extensions: Array
    first_headers: Indices
    starts: Indices
    sizes: Indices

    def bounds(self) -> Indices:
        """The first member of each sample, and then the number of members."""
        changes = np.ones(len(self.keys) + 1, bool)
        changes[1:-1] = self.keys[1:] != self.keys[:-1]
        return np.flatnonzero(changes)


def _members(found: Indices, names: Array) -> _Members:
    # Unlike `findall`, this makes no tuples, which would set off the garbage collector.
    parts = _NAME.split(str(names.data, "utf-8", "surrogateescape"))
    keys, extensions = parts[1::3], parts[2::3]
    if not all(keys):
        found, extensions = found[list(map(bool, keys))], list(compress(extensions, keys))
        keys = list(filter(None, keys))
    return _Members(object_array(keys), object_array(list(map(str.lower, extensions))), *found.T.copy())


def _scanned(data: Array) -> tuple[_Members, int, int, int]:
    """Return the members in these bytes, and the last three results of `kernels.scan`."""
    from infeed.formats.tar import kernels

    found, names = np.empty((len(data) // _BLOCK, 3), np.int64), np.empty(len(data), np.uint8)
    count, used, reason, unfinished, reach = kernels.scan(data, found, names)
    return _members(found[:count], names[:used]), reason, unfinished, reach


class _EarlierKeys:
    """The fields of an archive's first samples, which show when a key's members lie apart."""

    def __init__(self) -> None:
        self._fields: dict[str, list[str]] = {}
        # The fields that all the samples so far have had, or none once they differ.
        self._usual: list[str] | None = None
        self._usual_keys: list[str] = []

    def first_split(self, members: _Members, bounds: Indices) -> int | None:
        """The first sample whose key came before, with none of its fields. A repeated sample is no fault."""
        keys, extensions = members.keys[bounds[:-1]].tolist(), members.extensions[: bounds[-1]].tolist()
        first = extensions[: bounds[1]]
        if self._usual in (None, first) and extensions == first * len(keys) and not np.diff(bounds, 2).any():
            self._usual = first
            self._usual_keys += keys if len(self._usual_keys) < _MOST_KEYS_KEPT else ()
            return None
        if self._usual:
            self._fields = dict.fromkeys(self._usual_keys, self._usual)
        self._usual = []
        for sample, (key, (start, stop)) in enumerate(zip(keys, pairwise(bounds.tolist()), strict=True)):
            if key in self._fields and set(self._fields[key]).isdisjoint(extensions[start:stop]):
                return sample
            if len(self._fields) < _MOST_KEYS_KEPT:
                self._fields[key] = extensions[start:stop]
        return None


class TarFile(OffsetFile):
    """The samples of one WebDataset archive."""

    kind = "TarDataset"

    compression: str | None = None

    def spec(self, of: SpecOf) -> Spec:
        raise SpecUnknown

    def scan(self) -> Iterator[Indices]:
        yield np.zeros(1, np.int64)
        for block in self.scanned_blocks():
            yield np.array([block.positions.after(row)[1] for row in range(len(block))])

    def decoder(self, context: Context) -> Decode:
        return self._decoded

    def _decoded(self, records: Records) -> Block | None:
        members, _, unfinished, _ = _scanned(records.data)
        # Neighbours here may have one key, so the records' edges tell the samples apart.
        bounds = members.first_headers.searchsorted(records.edges)
        is_whole = unfinished == len(records.data) and np.diff(bounds).all()
        return self._samples(records.data, members, bounds, records.origins) if is_whole else None

    def records(self, context: Context, state: State) -> Stream:
        from infeed.formats.tar import kernels

        record, offset = state or (0, 0)
        compression = compression_of(self.file.path, self.compression)
        # Samples are mostly large, and the last of each read is copied to the next.
        largest_read, needed, earlier = 4 * sizing.READ_BYTES, 0, _EarlierKeys()
        with open_file(self.file, compression, offset, self.stop) as source:
            reader = ReadBuffer(source, offset, _FIRST_READ, largest_read)
            while True:
                length = len(reader.left) + max(reader.read_size, len(reader.left))
                length = max(length, reader.believed(needed, None if compression else self.file.size))
                length = min(length, LARGEST_SAMPLE + 2 * kernels.LARGEST_EXTENDED_HEADER)
                data, error = reader.read_into(HOST.empty(length))
                members, reason, unfinished, reach = _scanned(data)
                bounds, finished = members.bounds(), reason == kernels.END or offset + unfinished == self.stop
                if finished:
                    finished, error = _only_zeros(data[unfinished:], source, error)
                # A sample is known to be whole once another key, or the archive's end, has followed it.
                whole = bounds if finished else bounds[:-1]
                split = earlier.first_split(members, whole) if len(whole) > 1 else None
                whole = whole if split is None else whole[: split + 1]
                if len(whole) > 1:
                    yield self._block(context, data, members, whole, record, offset)
                    record += len(whole) - 1
                if split is not None:
                    raise self.refusal(
                        f"the members of sample {members.keys[whole[-1]]!r} are not adjacent: "
                        "make the archive in sorted order, as `tar --sort=name` does"
                    )
                kept = unfinished if finished or len(bounds) == 1 else int(members.first_headers[bounds[-2]])
                reader.consume(kept)
                needed, offset = reach - kept, reader.offset
                if error and (finished or reason == kernels.MORE):
                    raise self.located(error, record, offset)
                if finished:
                    return
                if reason != kernels.MORE or len(data) < length or needed > LARGEST_SAMPLE:
                    magic = data[:2].tobytes() if reach == _BLOCK and not offset else None
                    held = f"; sample {members.keys[-1]!r} may lack members" if len(bounds) > 1 else ""
                    problem = _problem(reason, needed, magic) + held
                    damage = self.damage(problem, record, offset + unfinished - kept)
                    raise never_skipped(damage) if magic == _GZIP else damage

    def _block(
        self, context: Context, data: Array, members: _Members, bounds: Indices, record: int, offset: int
    ) -> Block:
        ends = (members.starts + members.sizes)[bounds[1:] - 1]
        block = self._samples(data, members, bounds, self.origins(context, record, len(ends)))
        for index, row_error in block.error_map().items():
            row_error.locate(block.origins[index], context.run.labels)
        return block.at(_positions(ends + -ends % _BLOCK, record, offset))

    def _samples(self, data: Array, members: _Members, bounds: Indices, origins: Indices) -> Block:
        count, width, stop = len(bounds) - 1, int(bounds[1]), int(bounds[-1])
        links, sizes = np.flatnonzero(members.sizes[:stop] < 0), np.maximum(members.sizes[:stop, None], 0)
        contents = Ragged.within(data, members.starts[:stop], sizes, is_bytes=True)
        keys, extensions = members.keys[bounds[:-1]], members.extensions[:stop].tolist()
        fields = [_KEY, *extensions[:width]]
        are_alike = (np.diff(bounds) == width).all() and extensions == fields[1:] * count
        if are_alike and len(set(fields)) > width and not len(links):
            columns = [contents.take(bounds[:-1] + index) for index in range(width)]
            return Block(dict_of(fields), [Objects(keys, text=True), *columns], origins)
        values = list(contents.rows())
        for link in links:
            values[link] = None
        spans = zip(keys, pairwise(bounds.tolist()), strict=True)
        samples = [self._sample(key, extensions[a:b], values[a:b]) for key, (a, b) in spans]
        return Block.of_rows(samples, origins)

    def _sample(self, key: str, extensions: list[str], values: Any) -> dict[str, Any] | RowError:
        sample = {_KEY: key}
        for extension, value in zip(extensions, values, strict=True):
            if extension in sample or value is None:
                fault = "twice" if extension in sample else f"as a link: make the archive with {_DEREFERENCE}"
                error = DataLossError(f"sample {key!r} has the field {extension!r} {fault}")
                return RowError(error, self.label, internal=True)
            sample[extension] = value
        return sample


def _positions(ends: Indices, record: int, offset: int) -> Positions:
    return Positions.of(lambda row: [record + row + 1, offset + int(ends[row])], len(ends))


def _only_zeros(rest: Array, source: io.RawIOBase, error: Exception | None) -> tuple[bool, Exception | None]:
    """Read to the file's end, which also checks a compressed stream. Returns the error that came after."""
    while len(rest) and not rest.any() and not error:
        rest = np.empty(_FIRST_READ, np.uint8)
        read, error = fill(source, rest.data)
        rest = rest[:read]
    return not rest.any(), error


def _problem(reason: int, needed: int, magic: bytes | None) -> str:
    """Why reading stopped. `magic` is the file's beginning, if not even its first header was good."""
    from infeed.formats.tar import kernels

    if magic == _GZIP:
        return "the file looks compressed: pass compression_type='GZIP'"
    if magic and reason == kernels.BAD_HEADER:
        return "the first header is wrong: is this a tar archive, plain or gzip?"
    if reason == kernels.MORE and needed > LARGEST_SAMPLE:
        return f"a member or a sample takes {needed} bytes, above the limit of 4 GiB"
    return {
        kernels.MORE: "the archive is cut short",
        kernels.END: "data follows the end-of-archive mark: a header is blank, or archives were joined by cat",
        kernels.BAD_HEADER: "a member's header is damaged",
        kernels.BAD_EXTENDED_HEADER: "an extended header is damaged, or above the limit of 16 MiB",
        kernels.LONG_NAME: f"a member's name is above the limit of {kernels.LONGEST_NAME} bytes",
        kernels.SPARSE: "a member is stored as a sparse file: make the archive without `--sparse`",
    }[reason]
