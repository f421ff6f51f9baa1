"""The plan of a full shuffle of files that have no index: shuffled pieces, read together, and then a buffer.

Every size comes from the files, since it decides the order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from infeed.block.columns import Objects
from infeed.block.positions import State
from infeed.block.spec import Spec
from infeed.block.structure import flatten
from infeed.dataset.file_parts import Part, ignores_order
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.pieces import LineFile
from infeed.formats.common.source import FileSource
from infeed.io.paths import is_url
from infeed.ops.shuffle.mixing import GROUPS, MixPieces, OpenPiece, PieceName
from infeed.ops.shuffle.node import Shuffle
from infeed.ops.sources.tensor_slices import file_list
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import File, Node, Operator, SpecUnknown
from infeed.plan.specs import static_spec
from infeed.plan.stream import Stream
from infeed.planner.traversal import run_of, stacked

PIECES, SMALLEST_PIECE = 8 * GROUPS, 1 << 20
BUFFER_BYTES, MOST_BUFFER_ROWS = 1 << 27, 1 << 16
_SAMPLED_FILES, _SAMPLED_ROWS = 3, 16
# Reading a URL is mostly waiting.
_URL_THREADS = 16


def _files(plan: Node) -> list[File]:
    return [file for node in plan.walk() for file in node.files]


class _WithKey(Operator):
    """Reads its input with the `pass_key` that it had before the plan was taken apart."""

    kind = "file"

    pass_key: int

    def stream(self, context: Context, state: State) -> Stream:
        with context._replace(pass_key=self.pass_key).open(self.input, state) as reader:
            yield from reader


def _pieces(part: Part, piece_bytes: int, keeps_keys: bool) -> list[tuple[Node, int]]:
    """Return a part's pieces, each with its size."""
    source, run = run_of(part.plan, ignores_order)
    # A piece of lines cannot know its rows' numbers, and so their keys.
    if isinstance(source, FileSource) and not (keeps_keys and isinstance(source, LineFile)):
        pieces = [
            (stacked(each, run), each.nbytes) for each in source.pieces(source.nbytes // piece_bytes or 1)
        ]
    else:
        pieces = [(part.plan, sum(file.size for file in _files(part.plan)))]
    return [
        (_WithKey(inputs=(plan,), pass_key=part.key) if keeps_keys else plan, size) for plan, size in pieces
    ]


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


def mixed(parts: Sequence[Part], shuffle: Callable[..., Shuffle], pipeline: Pipeline, keeps_keys: bool) -> Node:
    """Return the rows of all the parts, mixed. `shuffle` makes a node from its inputs and size.

    With `keeps_keys`, each row has the key of a first pass over the parts, which is what `Split` needs.
    """
    plans = [part.plan for part in parts]
    files = [file for plan in plans for file in _files(plan)]
    piece_bytes = max(sum(file.size for file in files) // PIECES, SMALLEST_PIECE)
    pieces = [piece for part in parts for piece in _pieces(part, piece_bytes, keeps_keys)]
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
