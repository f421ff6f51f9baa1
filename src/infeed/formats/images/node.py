"""Decoding one field of each row, into one buffer for the block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Ragged, is_large
from infeed.block.memory import HOST
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import MIXED, Structure, flatten
from infeed.block.values import column_of
from infeed.errors import DataLossError
from infeed.formats.images.nvjpeg import deferred
from infeed.formats.images.options import DecodeOptions
from infeed.formats.images.rendering import Renderer
from infeed.ops.map.calling import call_each
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.ops.map.random_map import row_generators, row_stream_key
from infeed.plan.context import Context
from infeed.plan.node import SpecOf
from infeed.plan.retained import AutoSeed

# The keys that lead from an element to a leaf.
Path = tuple[Any, ...]


def leaf_number(structure: Structure, path: Path) -> int:
    """Which of the leaves lies at `path`."""
    number, inner = 0, structure
    for key in path:
        names = getattr(inner.kind, "_fields", ())
        keys = names if key in names else inner.keys
        if key not in keys:
            raise ValueError(f"there is no image at key {key!r}: the element has {structure}")
        place = keys.index(key)
        number += sum(len(child.paths()) for child in inner.children[:place])
        inner = inner.children[place]
    if inner.kind is not None:
        raise ValueError(f"key must lead to the encoded image, but the element has {structure}")
    return number


def _encoded(column: Column) -> Sequence[Any]:
    """The rows. Large ones stay where they lie, in arrays that keep the column alive."""
    if not (isinstance(column, Ragged) and column.is_bytes and is_large(column)):
        return column.rows()
    spans = zip(column.addresses.tolist(), column.items.tolist(), strict=True)
    layouts = [{"data": (address, True), "shape": (size,), "typestr": "|u1"} for address, size in spans]
    return [np.asarray(SimpleNamespace(__array_interface__=each, column=column)) for each in layouts]


class DecodeImage(MapNode):
    """Decodes the image at `path` in each row. `seed` is None if the options are not random."""

    kind = "decode_image"
    releases_gil = True
    task_factor = 3
    depth = 4

    path: Path
    options: DecodeOptions
    decoder: str
    seed: int | AutoSeed | None

    def arguments(self) -> dict[str, Any]:
        options = self.options
        return {
            "key": self.path,
            "size": options.size,
            "crop": options.crop,
            "flip": options.flip,
            "interpolation": options.interpolation,
            "seed": self.seed,
        }

    def hints(self) -> dict[str, Any]:
        # A state holds on either decoder: the rows, crops and flips are the same.
        return {**super().hints(), "decoder": None if self.decoder == "cpu" else self.decoder}

    def spec(self, of: SpecOf) -> Spec:
        structure, leaves = flatten(of(self.input))
        pixels = TensorSpec((*(self.options.size or (None, None)), 3), np.uint8)
        leaves[leaf_number(structure, self.path)] = pixels if self.decoder == "cpu" else TensorSpec((), object)
        return structure.build(leaves)

    def step(self, context: Context) -> BlockFunction:
        key = None if self.seed is None else row_stream_key(context, self.seed, self.kind)
        return _EachImage(self.path, self.options, self.decoder, key, self.label)


@dataclass(frozen=True)
class _EachImage:
    path: Path
    options: DecodeOptions
    decoder: str
    random_key: int | None
    stage: str

    def __call__(self, block: Block) -> Block:
        if block.structure == MIXED:
            return Block.join([self(block.slice(row, row + 1).uniform()) for row in range(len(block))])
        try:
            leaf = leaf_number(block.structure, self.path)
        except ValueError as error:
            errors = [RowError(ValueError(*error.args), self.stage, internal=True) for _ in range(len(block))]
            return Block.of_rows(errors, block.origins)
        results, whole = self._decoded(block, leaf)
        failed = {row: result for row, result in enumerate(results) if isinstance(result, RowError)}
        for row_error in failed.values():
            row_error.internal = type(row_error.error) in (DataLossError, ValueError, TypeError)
        done = block.slice(0, len(results))
        if len(failed) == len(results):
            return Block.of_rows(results, done.origins)
        good = np.array([row for row in range(len(results)) if row not in failed])
        columns = list((done.take(good) if failed else done).columns)
        columns[leaf] = self._column([results[row] for row in good], good, whole)
        if failed:
            return Block.around_errors((block.structure, columns), failed, done.origins)
        return Block(block.structure, columns, done.origins)

    def _decoded(self, block: Block, leaf: int) -> tuple[list[Any], Dense | None]:
        """A result or an error for as many rows as there was time for, and the buffer, if they share one."""
        count, size, rows = len(block), self.options.size, _encoded(block.columns[leaf])
        generators = repeat(None) if self.random_key is None else row_generators(self.random_key, block)
        if not size or self.decoder != "cpu":
            function: Any = DecodeOptions.decode if self.decoder == "cpu" else deferred
            return self._each(function, repeat(self.options), rows, generators), None
        whole = Dense(HOST.empty(count * size[0] * size[1] * 3).reshape(count, *size, 3))
        renderer = Renderer(self.options, whole.array)
        results = self._each(renderer.add, rows, generators, range(count))
        renderer.flush()
        return results, whole

    def _each(self, function: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        return call_each(function, zip(*arguments, strict=False), lambda result: result, self.stage)

    @staticmethod
    def _column(images: list[Any], rows: Indices, whole: Dense | None) -> Column:
        if whole is None:
            return column_of(images)
        return whole.slice(0, len(rows)) if rows[-1] < len(rows) else whole.take(rows)
