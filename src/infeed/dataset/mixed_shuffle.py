"""The plan of a full shuffle of files that have no index: shuffled pieces, read together, and then a buffer.

Every size comes from the files, since it decides the order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from infeed.block.columns import Objects
from infeed.block.spec import Spec
from infeed.block.structure import flatten
from infeed.dataset.file_parts import ignores_order
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.source import FileSource
from infeed.io.paths import is_url
from infeed.ops.shuffle.mixing import GROUPS, MixPieces, OpenPiece, PieceName
from infeed.ops.shuffle.node import Shuffle
from infeed.ops.sources.tensor_slices import file_list
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import File, Node, SpecUnknown
from infeed.plan.specs import static_spec
from infeed.planner.traversal import run_of, stacked

PIECES, SMALLEST_PIECE = 8 * GROUPS, 1 << 20
BUFFER_BYTES, MOST_BUFFER_ROWS = 1 << 27, 1 << 16
_SAMPLED_FILES, _SAMPLED_ROWS = 3, 16
# Reading a URL is mostly waiting.
_URL_THREADS = 16


def _files(plan: Node) -> list[File]:
    return [file for node in plan.walk() for file in node.files]


def _pieces(plan: Node, piece_bytes: int) -> list[tuple[Node, int]]:
    """Return a plan's pieces, each with its size."""
    source, run = run_of(plan, ignores_order)
    if not isinstance(source, FileSource):
        return [(plan, sum(file.size for file in _files(plan)))]
    return [(stacked(piece, run), piece.nbytes) for piece in source.pieces(source.nbytes // piece_bytes or 1)]


def _row_bytes(plan: Node, context: Context) -> int:
    """Return the mean size of a plan's first rows."""
    rows: list[Any] = []
    with context.open(context.planner(plan)) as reader:
        left = _SAMPLED_ROWS
        while left and (block := reader.read(left)):
            for row_error in block.error_map().values():
                if row_error.transient:
                    raise row_error.release()
            rows, left = rows + block.without_errors().rows(), left - len(block)
    leaves = [leaf for row in rows for leaf in flatten(row)[1]]
    sizes = [len(leaf) if isinstance(leaf, str | bytes) else Objects([leaf]).nbytes for leaf in leaves]
    return sum(sizes) // max(len(rows), 1)


def _buffer_rows(plans: Sequence[Node], pipeline: Pipeline) -> int:
    largest = 0
    for number in {(len(plans) - 1) * step // (_SAMPLED_FILES - 1) for step in range(_SAMPLED_FILES)}:
        sampled = pipeline._replace(plan=plans[number])
        largest = max(largest, evaluate(sampled, partial(_row_bytes, sampled.plan), sampled.fixed_seeds()))
    return min(max(BUFFER_BYTES >> largest.bit_length(), 1), MOST_BUFFER_ROWS)


def mixed(plans: Sequence[Node], shuffle: Callable[..., Shuffle], pipeline: Pipeline) -> Node:
    """Return the rows of all the plans, mixed. `shuffle` makes a node from its inputs and size."""
    files = [file for plan in plans for file in _files(plan)]
    piece_bytes = max(sum(file.size for file in files) // PIECES, SMALLEST_PIECE)
    pieces = [piece for plan in plans for piece in _pieces(plan, piece_bytes)]
    firsts = [next(iter(_files(piece)), File("", 0)) for piece, _ in pieces]
    names = [PieceName(number, firsts[number].path, nbytes) for number, (_, nbytes) in enumerate(pieces)]
    listed = file_list(firsts).replace(columns=[Objects(names)], listed=tuple(files))
    order = shuffle(inputs=(listed,), buffer_size=None, name=None)
    rows = MixPieces(
        inputs=(order,),
        function=OpenPiece([piece for piece, _ in pieces]),
        parallelism=AUTOTUNE,
        least_ahead=_URL_THREADS if any(is_url(file.path) for file in files) else 0,
        inner_spec=partial(_spec, plans[0]),
        order_seed=order.seed,
        reshuffle=order.reshuffle,
        name=run_of(plans[0], lambda node: bool(node.inputs))[0].name,
    )
    return shuffle(inputs=(rows,), buffer_size=_buffer_rows(plans, pipeline))


def _spec(plan: Node) -> Spec:
    if (spec := static_spec(plan)) is None:
        raise SpecUnknown
    return spec
