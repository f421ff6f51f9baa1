"""What the readers of tables share: their common arguments, and types that hold for a whole list of files."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any
from weakref import WeakKeyDictionary

from infeed.block.row_errors import RowError
from infeed.errors import DataLossError
from infeed.formats.common.source import FileSource
from infeed.io.paths import find_files
from infeed.plan.context import Context
from infeed.plan.retained import Key, retained

# Types are inferred from the rows before the first of these limits. Changing one can change users' values.
SAMPLE_ROWS = 10_000
SAMPLE_BYTES = 1 << 23
SAMPLE_FILES = 256
_PIECE_ARGUMENTS = ("bytes", "row_groups")
_MOST_NAMES_SHOWN = 30


class Table(Key):
    """The files that are read as one. Their types are retained once they have been inferred."""

    def __init__(self, paths: Sequence[str] = ()) -> None:
        self.paths, self.members = paths, frozenset(paths)


# For each running iterator, the tables of the files that its interleaves open one at a time.
_LISTED: WeakKeyDictionary[Any, dict[tuple[int, str], Table]] = WeakKeyDictionary()
# Files that are opened together sample their table once. A table itself must pickle, and survive a fork.
_LOCKS: WeakKeyDictionary[Any, WeakKeyDictionary[Table, threading.Lock]] = WeakKeyDictionary()


class TableFile(FileSource):
    """One file of a table, whose rows are dicts of the wanted `columns`."""

    columns: tuple[str, ...] | None = None
    fills: Mapping[str, Any] = field(default_factory=dict)
    table: Table = field(default_factory=Table)

    def arguments(self) -> dict[str, Any]:
        own = {"columns": self.columns and list(self.columns), "fill_nulls": dict(self.fills) or None}
        return {**own, **super().arguments()}

    def require(self, argument: str, wanted: Iterable[str], names: Sequence[str], hint: str = "") -> None:
        known = set(names)
        for name in wanted:
            if name not in known:
                found = ", ".join(repr(each[:80]) for each in names[:_MOST_NAMES_SHOWN]) or "none"
                more = ", ..." * (len(names) > _MOST_NAMES_SHOWN)
                problem = f"{argument} names {name!r}, but the columns are {found}{more}{hint}"
                raise self.refusal(problem)

    def types(self, context: Context | None = None) -> Any:
        table = self._table(context)
        locks = _LOCKS.setdefault(context.run, WeakKeyDictionary()) if context else WeakKeyDictionary()
        with locks.setdefault(table, threading.Lock()):
            return retained(table, lambda: self.table_types(table.paths or [self.file.path]))

    def table_types(self, paths: Sequence[str]) -> Any:
        """Work out what holds for all these files. `types` does so once for each table."""
        raise NotImplementedError

    def _table(self, context: Context | None) -> Table:
        listed = getattr(context, "listed", ())
        if context and len(self.table.paths) <= 1 < len(listed):
            tables = _LISTED.setdefault(context.run, {})
            # The pieces of a file are of its table too.
            shared = {name: value for name, value in self.arguments().items() if name not in _PIECE_ARGUMENTS}
            key = id(listed), repr((self.kind, getattr(self, "compression", None), shared))
            table = tables.get(key) or tables.setdefault(key, Table(listed))
            if self.file.path in table.members:
                return table
        return self.table if self.file.path in self.table.members else Table()


class UntypedFile(TableFile):
    """A format that states no types. They come from the first rows of the table, whichever files hold them."""

    encoding: str = "utf-8"
    compression: str | None = None

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "encoding": None if self.encoding == "utf-8" else self.encoding}

    def samples(self) -> Iterator[tuple[Any, Sequence[int]]]:
        """The file's rows in pieces that can be sliced, each with the size of its rows."""
        raise NotImplementedError

    def infer(self, pieces: Sequence[Any]) -> Any:
        raise NotImplementedError

    def table_types(self, paths: Sequence[str]) -> Any:
        return self.infer(list(self.sample(paths)))

    def samples_of(self, paths: Sequence[str]) -> Iterator[tuple[Any, Sequence[int]]]:
        """What `samples` gives, for one file after another."""
        for path in paths:
            try:
                yield from (
                    self
                    if path == self.file.path
                    else self.replace(file=find_files(path, self.file.storage)[0])
                ).samples()
            except (DataLossError, OSError, ValueError) as error:
                # A file's own errors are reported when its turn comes.
                if RowError(error).transient:
                    raise

    def sample(self, paths: Sequence[str]) -> Iterator[Any]:
        rows = nbytes = 0
        for piece, sizes in self.samples_of(paths[:SAMPLE_FILES]):
            for count, size in enumerate(sizes, 1):
                rows, nbytes = rows + 1, nbytes + size
                if rows >= SAMPLE_ROWS or nbytes >= SAMPLE_BYTES:
                    yield piece[:count]
                    return
            yield piece
