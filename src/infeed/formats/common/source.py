"""The plan node that every file format builds on."""

from contextlib import closing
from typing import ClassVar

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.origins import RECORD, new_origins
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.errors import DataLossError, never_skipped
from infeed.io.paths import shown
from infeed.plan.context import Context
from infeed.plan.node import File, Source
from infeed.plan.stream import Stream

_FAILED = "failed"


class FileSource(Source):
    """The rows of one file. A subclass provides `records` and `spec`.

    What `records` raises becomes an error row that ends the file, so the rows before it arrive, and
    `ignore_errors` goes on with the next file.
    """

    file: File

    # Set by `bounded`: a piece's first record, its offset, and the offset after the last. None is the end.
    first_record: ClassVar[int] = 0
    start: ClassVar[int] = 0
    stop: ClassVar[int | None] = None

    @property
    def files(self) -> tuple[File, ...]:
        return (self.file,)

    def records(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    def why_no_index(self) -> str | None:
        """Say why its rows cannot be read by number, in words that follow its name; or None if they can."""
        return f"has no index, since {self.kind} gives its rows only in order"

    def pieces(self, count: int) -> list["FileSource"]:
        """Cut the file into at most `count` nodes of about equal size, which together give its rows in order.

        Only the file decides the cuts. A piece may be empty, and no two of the file's rows share a KEY.
        """
        return [self]

    def bounded(self) -> "FileSource":
        """Return the node that reads. A piece looks up where its records begin and end."""
        return self

    def state_from(self, record: int, offset: int) -> State:
        """Return the state before the record that has this number and begins at this offset."""
        return [record, offset]

    @property
    def nbytes(self) -> int:
        """An estimate of the work of reading it."""
        return self.file.size

    def origins(self, context: Context, first: int, count: int) -> Indices:
        return new_origins(context.label(shown(self.file.path)), range(first, first + count), context.pass_key)

    def damage(self, problem: object, record: int, offset: int | None = None) -> DataLossError:
        place = f"record {record}" + ("" if offset is None else f", byte offset {offset}")
        return DataLossError(f"{shown(self.file.path)}: {problem} (at {place})")

    def refusal(self, problem: str) -> ValueError:
        """An error that only another argument or another file can put right, so `ignore_errors` raises it."""
        return never_skipped(ValueError(f"{shown(self.file.path)}: {problem}"))

    def located(self, error: Exception, record: int, offset: int | None = None) -> Exception:
        """An error from reading, with the file and the place added if it reports damage."""
        return self.damage(error, record, offset) if isinstance(error, DataLossError) else error

    def stream(self, context: Context, state: State) -> Stream:
        if state == _FAILED:
            return
        source, following = self, 0
        try:
            source = self.bounded()
            if source.start == source.stop:
                return
            if state is None and source.start:
                state = source.state_from(source.first_record, source.start)
            following = source.first_record
            with closing(source.records(context, state)) as records:
                for block in filter(None, records):
                    following = int(block.origins[-1, RECORD]) + 1
                    yield block
        except Exception as error:
            row_error = RowError(error, f"{self.label} of {shown(self.file.path)}", marks_lost_rows=True)
            origins, positions = source.origins(context, following, 1), Positions.of(lambda _: _FAILED, 1)
            yield Block.of_rows([row_error.locate(None, {})], origins, positions)
