"""The columns of a table of Parquet files, whose schemas may differ and whose folders may hold values."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from infeed.io.urls import links, shown

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Digits that an int64 gives back as they are, unlike those of "007".
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _partition(path: str) -> dict[str, str | None]:
    """The values of the `key=value` folders that lie directly above a file, as Hive writes them."""
    values: dict[str, str | None] = {}
    for folder in reversed(links(shown(path))[0].replace(os.sep, "/").split("/")[:-1]):
        key, is_pair, value = folder.partition("=")
        if not (key and is_pair):
            break
        values = {unquote(key): None if value == _NULL_PARTITION else unquote(value)} | values
    return values


def partition_types(paths: Iterable[str]) -> dict[str, Any]:
    """int64 for a key whose values are all integers, and else text."""
    kinds: dict[str, Any] = {}
    for path in paths:
        for key, value in _partition(path).items() if "=" in path else ():
            is_text = value is not None and not _INTEGER.fullmatch(value)
            kinds[key] = pa.string() if is_text else kinds.get(key, pa.int64())
    return kinds


def unified(kinds: Mapping[str, Any], schemas: Iterable[Any]) -> dict[str, Any]:
    """`kinds` with the schemas' columns added. Where two types have no common one, the earlier stays."""
    found = dict(kinds)
    for schema in schemas:
        for name, kind in zip(schema.names, schema.types, strict=True):
            if found.setdefault(name, kind) != kind:
                found[name] = _common(found[name], kind, otherwise=found[name])
    return found


def _common(*kinds: Any, otherwise: Any) -> Any:
    with contextlib.suppress(pa.ArrowException):
        schemas = [pa.schema({"": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return otherwise


class TableTypes(NamedTuple):
    """The types of the columns that the sampled files store, and of those in the names of folders."""

    stored: Mapping[str, Any]
    partitions: Mapping[str, Any]

    def of_file(self, schema: Any, path: str) -> tuple[dict[str, Any], dict[str, str | None]]:
        """The types of a file's columns and the table's, and the values that its folders give."""
        kinds = dict(self.stored)
        for name, kind in zip(schema.names, schema.types, strict=True):
            kinds[name] = kind if kinds.get(name, kind) == kind else _common(kinds[name], kind, otherwise=kind)
        return kinds | {key: kind for key, kind in self.partitions.items() if key not in kinds}, _partition(
            path
        )


class Columns:
    """Makes the wanted columns, which have these `kinds`, from the batches of a file with this schema."""

    def __init__(self, kinds: Mapping[str, Any], constants: Mapping[str, str | None], schema: Any) -> None:
        self.names, self._kinds, self._constants = list(kinds), kinds, constants
        self._stored = dict(zip(schema.names, schema.types, strict=True))
        self._are_as_stored = kinds.items() <= self._stored.items()
        self._are_all = self.names == schema.names

    def arrays(self, batch: Any) -> Sequence[Any]:
        if self._are_as_stored:
            return list((batch if self._are_all else batch.select(self.names)).columns)
        return [self._array(batch, name, kind) for name, kind in self._kinds.items()]

    def _array(self, batch: Any, name: str, kind: Any) -> Any:
        if name in self._stored:
            array = batch.column(name)
        elif (value := self._constants.get(name)) is not None:
            array = pa.repeat(value, len(batch))
        else:
            return pa.nulls(len(batch), kind)
        try:
            return array.cast(kind)
        except pa.ArrowException:
            # No value is changed to fit, such as a large integer among floats.
            return array
