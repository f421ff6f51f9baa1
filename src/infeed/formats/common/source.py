"""The plan node that every file format builds on."""

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.origins import RECORD, new_origins
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.errors import DataLossError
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

    @property
    def files(self) -> tuple[File, ...]:
        return (self.file,)

    def records(self, context: Context, state: State) -> Stream:
        raise NotImplementedError

    def origins(self, context: Context, first: int, count: int) -> Indices:
        return new_origins(context.label(shown(self.file.path)), range(first, first + count), context.pass_key)

    def damage(self, problem: object, record: int, offset: int | None = None) -> DataLossError:
        place = f"record {record}" + ("" if offset is None else f", byte offset {offset}")
        return DataLossError(f"{shown(self.file.path)}: {problem} (at {place})")

    def located(self, error: Exception, record: int, offset: int | None = None) -> Exception:
        """An error from reading, with the file and the place added if it reports damage."""
        return self.damage(error, record, offset) if isinstance(error, DataLossError) else error

    def stream(self, context: Context, state: State) -> Stream:
        if state == _FAILED:
            return
        following = 0
        records = self.records(context, state)
        try:
            for block in filter(None, records):
                following = int(block.origins[-1, RECORD]) + 1
                yield block
        except Exception as error:
            row_error = RowError(error, f"{self.label} of {shown(self.file.path)}", marks_lost_rows=True)
            origins, positions = self.origins(context, following, 1), Positions.of(lambda _: _FAILED, 1)
            yield Block.of_rows([row_error.locate(None, {})], origins, positions)
        finally:
            records.close()
