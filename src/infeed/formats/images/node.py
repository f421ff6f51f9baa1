"""Decoding or transforming some fields of each row, each into one buffer for the block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Objects, Ragged, is_large
from infeed.block.origins import KEY
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF, MIXED, Structure, flatten
from infeed.errors import DataLossError
from infeed.formats.images.batches import BatchMemory
from infeed.formats.images.nvjpeg import deferred
from infeed.formats.images.opening import has_channels_first, open_picture, open_pixels
from infeed.formats.images.options import ImageOptions
from infeed.formats.images.pictures import Picture
from infeed.ops.map.chain import TASK, BlockFunction
from infeed.ops.map.node import MapNode
from infeed.ops.map.random_map import row_stream_key
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.retained import AutoSeed

if TYPE_CHECKING:
    from infeed.formats.images.rendering import Renderer

# The keys that lead from an element to a leaf.
Path = tuple[Any, ...]
# A task gives up its other rows after this many times the time that a block should take.
_PATIENCE = 20
# Only where they differ from these do arguments go into a state, since the first release had none of them.
_LATER_DEFAULTS = {"short_side": None, "augment": (), "normalize": None, "dtype": None, "channels_first": False}


def _child(structure: Structure, key: Any) -> int:
    names = getattr(structure.kind, "_fields", ())
    keys = names if key in names else structure.keys if structure.kind else ()
    if key not in keys:
        raise ValueError(f"there is no image at key {key!r}: the element has {structure}")
    return keys.index(key)


def _leaf(structure: Structure, path: Path) -> tuple[int, Structure]:
    """Return the number of the leaf at `path`, and the structure in which that leaf is an array."""
    if not path:
        if structure.kind is not None:
            raise ValueError(f"key must lead to the image, but it leads to {structure}")
        return 0, LEAF
    place, children = _child(structure, path[0]), list(structure.children)
    number, children[place] = _leaf(children[place], path[1:])
    number += sum(len(child.paths()) for child in children[:place])
    return number, structure._replace(children=tuple(children))


def _images(
    structure: Structure, key: Path, options: ImageOptions
) -> tuple[dict[int, ImageOptions], Structure]:
    """Return the options for each leaf that `key` names, and the structure of the result.

    Keys form a path if the first leads to a container. Otherwise each is a field, or a tuple that is a path.
    """
    is_path = len(key) < 2 or (
        not any(isinstance(each, tuple) for each in key) and structure.children[_child(structure, key[0])].kind
    )
    names = [key[0] if len(key) == 1 else key] if is_path else key
    options.check_fields(names)
    images = {}
    for name in names:
        is_one_key = not isinstance(name, tuple) or (structure.kind is dict and name in structure.keys)
        number, structure = _leaf(structure, (name,) if is_one_key else name)
        images[number] = options.of_field(name)
    if len(images) < len(names):
        raise ValueError(f"key names one field twice: {key!r}")
    return images, structure


class _ImageNode(MapNode):
    """Works on the images at `path` in each row. `seed` is None if the options are not random."""

    releases_gil = True
    task_factor = 3
    depth = 4
    default_mode: ClassVar[str | None]

    path: Path
    options: ImageOptions
    decoder: str = "cpu"
    seed: int | AutoSeed | None

    def arguments(self) -> dict[str, Any]:
        given = {each.name: getattr(self.options, each.name) for each in fields(self.options)}
        later = {**_LATER_DEFAULTS, "mode": self.default_mode}
        return {
            "key": self.path,
            **{name: given[name] for name in ("size", "crop", "flip", "interpolation")},
            **{name: given[name] for name, default in later.items() if repr(given[name]) != repr(default)},
            "dtype": None if self.options.dtype is None else self.options.dtype.name,
            "seed": self.seed,
        }

    def hints(self) -> dict[str, Any]:
        # A state holds on either decoder: the rows, crops and flips are the same.
        return {**super().hints(), "decoder": None if self.decoder == "cpu" else self.decoder}

    def spec(self, of: SpecOf) -> Spec:
        structure, leaves = flatten(of(self.input))
        for leaf, options in _images(structure, self.path, self.options)[0].items():
            dtype, channels = self._pixels(leaves[leaf], options.mode)
            if None not in channels:
                options.check_pixels(dtype, channels[0] if channels else 1)
            shape = options.shape(options.size or (None, None), channels)
            pixels = TensorSpec(shape, dtype if options.dtype is None else options.dtype)
            leaves[leaf] = pixels if self.decoder == "cpu" else TensorSpec((), object)
        return structure.build(leaves)

    def _pixels(self, given: TensorSpec, mode: str | None) -> tuple[np.dtype[Any], tuple[Any, ...]]:
        """Return the dtype of the opened pixels, and their shape after the height and width."""
        if mode == "unchanged":
            raise SpecUnknown
        return np.dtype(np.uint8), (1 if mode == "L" else 3,)

    def step(self, context: Context) -> BlockFunction:
        key = None if self.seed is None else row_stream_key(context, self.seed, self.kind)
        batches = BatchMemory(context.group_rows if self.options.size else 0, context.run.ram_budget // 4)
        return _EachImage(
            self.path, self.options, isinstance(self, DecodeImage), self.decoder, key, self.label, batches
        )


class DecodeImage(_ImageNode):
    kind = "decode_image"
    default_mode = "RGB"


class TransformImage(_ImageNode):
    kind = "transform_image"
    default_mode = None

    def _pixels(self, given: TensorSpec, mode: str | None) -> tuple[np.dtype[Any], tuple[Any, ...]]:
        shape: Any = given.shape
        if given.dtype is bytes:
            raise TypeError("transform_image takes decoded pixels, not bytes: use decode_image")
        if mode == "L" and len(shape) == 2:
            return np.dtype(np.uint8), ()
        if mode in ("RGB", "L"):
            return super()._pixels(given, mode)
        if not isinstance(given.dtype, np.dtype) or len(shape) not in (2, 3):
            raise SpecUnknown
        # An unknown size may be small or large.
        sizes = [[size or guess for size in shape] for guess in (1, 1 << 30)]
        layouts = {has_channels_first((first[0], 0, last[-1])) for first in sizes for last in sizes}
        if len(shape) == 3 and True in layouts:
            return given.dtype, (shape[0] if len(layouts) == 1 else None,)
        return given.dtype, shape[2:]


def _files(column: Column) -> Ragged | None:
    """The rows by address, if all are `bytes`."""
    if isinstance(column, Objects):
        rows = column.rows()
        return Ragged.of_bytes(rows) if set(map(type, rows)) == {bytes} else None
    return column if isinstance(column, Ragged) and column.is_bytes else None


def _values(column: Column) -> Sequence[Any]:
    """The rows. Large files stay where they lie, in arrays that keep the column alive."""
    return (
        column.views() if isinstance(column, Ragged) and column.is_bytes and is_large(column) else column.rows()
    )


def _call_each(function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]], stage: str) -> list[Any]:
    """A result or a `RowError` for as many rows as time allows, and at least one.

    Unlike `call_each`, it leaves tasks to be sized by CPU time. On a busy host they would otherwise shrink, and
    so hold the GIL more.
    """
    results, deadline = [], perf_counter() + _PATIENCE * sizing.BLOCK_SECONDS
    for each in arguments:
        try:
            results.append(function(*each))
        except Exception as error:
            results.append(
                RowError(error, stage, internal=type(error) in (DataLossError, ValueError, TypeError))
            )
        if perf_counter() > deadline:
            break
    return results


@dataclass(frozen=True)
class _EachImage:
    path: Path
    options: ImageOptions
    decodes: bool
    decoder: str
    random_key: int | None
    stage: str
    batches: BatchMemory
    # The last structure seen, and what `_images` made of it.
    _last: list[Any] = field(default_factory=lambda: [(None,)])

    def __call__(self, block: Block) -> Block:
        from infeed.formats.images.rendering import Renderer, draws_of

        if block.structure == MIXED:
            rows = enumerate(block.rows())
            return Block.join([self(Block.of_rows([row], block.origins[i : i + 1])) for i, row in rows])
        try:
            if (last := self._last[0])[0] != block.structure:
                self._last[0] = last = block.structure, *_images(block.structure, self.path, self.options)
            _, images, structure = last
            if self.decoder != "cpu" and len(images) > 1:
                raise ValueError(f"decoder={self.decoder!r} takes only one field")
        except ValueError as error:
            if (with_dicts := block.with_dicts()) is not block:
                return self(with_dicts)
            errors = [RowError(ValueError(*error.args), self.stage, internal=True) for _ in range(len(block))]
            return Block.of_rows(errors, block.origins)
        start, size = TASK.start, self.batches.rows or 1
        # Whole batches, or a part of one. The other rows get a task of their own.
        block = block.slice(
            0, size - start % size if start % size or len(block) < size else len(block) // size * size
        )
        draws = draws_of(self.random_key, block.origins[:, KEY], self.options.draws)

        def renderers() -> dict[int, Renderer]:
            return {
                leaf: Renderer(
                    options, draws, partial(self.batches.claim, leaf, start, len(block)), start % size
                )
                for leaf, options in images.items()
            }

        if not self.decodes and (columns := self._at_once(block, renderers())):
            return Block(structure, columns, block.origins)
        return self._by_row(block, structure, renderers())

    @staticmethod
    def _at_once(block: Block, renderers: dict[int, "Renderer"]) -> list[Column] | None:
        """The new columns, if every image is in a numeric column and is fine as it is."""
        columns, sizes = list(block.columns), set()
        for leaf, renderer in renderers.items():
            column = columns[leaf]
            if isinstance(column, Objects) or (isinstance(column, Dense) and column.array.dtype.hasobject):
                return None
            arrays = column.ragged() if isinstance(column, Dense) else column
            sizes.add(arrays.shapes[:, :2].tobytes())
            if len(sizes) > 1 or (result := renderer.of_arrays(arrays)) is None:
                return None
            columns[leaf] = result
        return columns

    def _by_row(self, block: Block, structure: Structure, renderers: dict[int, "Renderer"]) -> Block:
        """As many rows as there was time for."""
        opener: Callable[[Any], Picture] = open_picture if self.decodes else open_pixels
        first, *others = renderers.values()

        def one(row: int, value: Any) -> Any:
            if self.decoder == "cpu":
                return first.add(opener(value), row)
            return deferred(first, opener(value), row)

        def several(row: int, *values: Any) -> None:
            pictures = list(map(opener, values))
            if len(set(sizes := [picture.turn.of_size(picture.size) for picture in pictures])) > 1:
                raise ValueError(f"the images at {self.path} get one crop, so they need one size, not {sizes}")
            for renderer, picture in zip(renderers.values(), pictures, strict=True):
                renderer.add(picture, row)

        def mostly_jpegs(row: int) -> None:
            if not add_jpeg(row):
                one(row, *_values(given[0].slice(row, row + 1)))

        given, options = [block.columns[leaf] for leaf in renderers], first.options
        is_usual = self.decodes and self.decoder == "cpu" and options.mode in ("RGB", "L")
        function: Callable[..., Any] = several if others else one
        if is_usual and not others and (files := _files(given[0])):
            add_jpeg, function, values = first.adder(files), mostly_jpegs, []
        else:
            values = list(map(_values, given))
        results = _call_each(function, zip(range(len(block)), *values, strict=True), self.stage)
        failed = {row: result for row, result in enumerate(results) if isinstance(result, RowError)}
        done = block.slice(0, len(results))
        if len(failed) == len(results):
            return Block.of_rows(results, done.origins)
        good = np.array([row for row in range(len(results)) if row not in failed])
        columns = list((done.take(good) if failed else done).columns)
        for leaf, renderer in renderers.items():
            columns[leaf] = (
                renderer.column(good) if self.decoder == "cpu" else Objects([results[row] for row in good])
            )
        if failed:
            return Block.around_errors((structure, columns), failed, done.origins)
        return Block(structure, columns, done.origins)
