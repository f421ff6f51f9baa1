"""The plan: an immutable tree of nodes, each of which describes one operator.

A node works out its properties once, when it is made, from those of its inputs. So no question about a plan
needs recursion, and a choice that affects the rows is made on the plan as the user wrote it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.capturing import capture
from infeed.block.origins import new_origins
from infeed.block.positions import Positions, State, StateAfter
from infeed.block.spec import Spec
from infeed.plan.context import Context
from infeed.plan.retained import AutoSeed
from infeed.plan.sizing import Sizer
from infeed.plan.storage import StorageOptions
from infeed.plan.stream import Stream

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2
# The format of saved states, and with it the planner's rules for the order of rows and for random draws.
STATE_VERSION = 2
# Each operator in a row takes some of Python's stack while it runs.
MAX_DEPTH = 128
MAX_NODES = 1 << 22

SpecOf = Callable[["Node"], Spec]
Fetch = Callable[[Indices], Block]


class SpecUnknown(Exception):
    """Only running the node shows what its elements are."""


class File(NamedTuple):
    """A path or URL, and its size in bytes when the plan was built."""

    path: str
    size: int
    storage: StorageOptions | None = None


class Properties(NamedTuple):
    """What is known of a node's rows without running it. The defaults are always safe."""

    cardinality: int = UNKNOWN_CARDINALITY
    # The size of a full batch, if the elements are batches.
    batch_size: int | None = None
    # Running it on the parts of its input gives, in all, the rows that the whole gives.
    is_shardable: bool = False
    # `index` works.
    indexable: bool = False
    # `state_at` works.
    seekable: bool = False


@dataclass_transform(kw_only_default=True, frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)


class Node(_Frozen):
    """A source or an operator. A subclass is a frozen dataclass, whose fields are its arguments."""

    kind: ClassVar[str]
    # It only picks, repeats or reorders the rows of its one input, so a pure map may run after it instead.
    ignores_values: ClassVar[bool] = False
    # It gives one row for each row, whichever rows it gets, and its state is its input's.
    is_pure_map: ClassVar[bool] = False
    # It changes no row either.
    is_passthrough: ClassVar[bool] = False
    # It hands on its inputs' arrays, or parts of them, and keeps none.
    forwards_blocks: ClassVar[bool] = False
    # It resumes a Python iterator, which may be tied to the thread that began it.
    thread_bound: ClassVar[bool] = False
    # It advances an object of the user's, so running it a second time may give other rows.
    has_outside_state: ClassVar[bool] = False
    # The planner can merge a long run of these, so they do not count towards `MAX_DEPTH` until it has tried.
    is_mergeable: ClassVar[bool] = False
    depth_weight: ClassVar[int] = 1

    inputs: tuple["Node", ...] = ()
    name: str | None = None

    # These are set for each node: the fields of `Properties`, and some that follow from the inputs alone.
    cardinality: ClassVar[int]
    batch_size: ClassVar[int | None]
    is_shardable: ClassVar[bool]
    indexable: ClassVar[bool]
    seekable: ClassVar[bool]
    # It reads an endless input to the end, whether or not its own rows are known to be endless.
    endless: ClassVar[bool]
    # The analysis numbers the nodes that are not pure maps.
    id: ClassVar[int | None] = None
    # It also numbers those that call users' code, which keys that code's draws from the global generators.
    draw_number: ClassVar[int] = 0
    _depth: ClassVar[int] = 0
    _size: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.inputs:
            depth = max([each._depth for each in self.inputs]) + self.depth_weight * (not self.is_mergeable)
            vars(self).update(_depth=checked_depth(depth), _size=1 + sum([each._size for each in self.inputs]))
            if self._size > MAX_NODES:
                raise ValueError(f"the pipeline has more than {MAX_NODES} stages, counting each use of one")
        vars(self).update(self.choices())
        self._infer()

    def _infer(self) -> None:
        known = self.properties()
        endless = known.cardinality == INFINITE_CARDINALITY or (
            known.cardinality < 0 and known.is_shardable and any(each.endless for each in self.inputs)
        )
        vars(self).update(zip(Properties._fields, known, strict=True), endless=endless)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other fields. It keeps this node's choices."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        node._infer()
        return node

    def over(self, *inputs: "Node") -> Self:
        """Return the same operator on other inputs."""
        return self if inputs == self.inputs else self.replace(inputs=inputs)

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    @property
    def label(self) -> str:
        """The stage, as errors and statistics name it."""
        return self.kind if self.name is None else f"{self.kind} {self.name!r}"

    def arguments(self) -> dict[str, Any]:
        """Return whatever decides the rows. Its `repr` goes into saved states, so it must never change."""
        return {}

    def hints(self) -> dict[str, Any]:
        """Return the settings that `explain` shows and that do not decide the rows."""
        return {}

    def choices(self) -> dict[str, Any]:
        """Return values for the fields that follow from the whole input as written. No rewrite changes them."""
        return {}

    def properties(self) -> Properties:
        """Return what is known of the rows. Each field then becomes an attribute of the node."""
        return Properties()

    def spec(self, of: SpecOf) -> Spec:
        """Return the element spec, given a way to get the inputs'. Without one, a row is read to learn it."""
        raise SpecUnknown

    def lower(self) -> "Node":
        """Return the node that runs, with the choices that only affect speed. The rules have been applied."""
        return self

    def stream(self, context: Context, state: State) -> Stream:
        """Yield the blocks that follow `state`, each with the state after each of its rows."""
        raise NotImplementedError

    def index(self, context: Context) -> Fetch:
        """Return a function that gives the rows at distinct indices, without positions."""
        return self.input.index(context)

    def state_at(self, row: int) -> State:
        """Return the state that comes just before `row`."""
        return self.input.state_at(row)

    @property
    def auto_seed(self) -> AutoSeed | None:
        """Its seed, if it is random and the user gave none."""
        seed = getattr(self, "seed", None)
        return seed if isinstance(seed, AutoSeed) else None

    @property
    def user_function(self) -> Any:
        """The user's function that it calls, if any."""
        return getattr(self, "function", None)

    @property
    def files(self) -> tuple[File, ...]:
        """The files that this node itself reads or lists."""
        return ()

    def walk(self) -> list["Node"]:
        """Return every node of the plan, inputs first. A node that is used twice comes twice."""
        nodes, stack = [], [self]
        while stack:
            nodes.append(node := stack.pop())
            stack += node.inputs
        return nodes[::-1]


class Source(Node):
    """A node without inputs. It provides `stream`, or else `index` and a known cardinality."""

    def block(self, context: Context, rows: Sequence[Any], records: Indices | range) -> Block:
        """Return a block of Python values or `RowError`s. The state after a row is its record number plus 1."""
        if len(rows) != len(records):
            raise ValueError(
                f"{self.label} made a block of {len(rows)} rows with {len(records)} record numbers"
            )
        origins = new_origins(context.label(self.label), records, context.pass_key)
        positions = Positions.of(lambda row: int(records[row]) + 1, len(rows))
        block = Block.of_rows([capture(row) for row in rows], origins, positions)
        for index, row_error in block.error_map().items():
            row_error.locate(origins[index], context.run.labels)
        return block

    def state_at(self, row: int) -> State:
        return row

    def stream(self, context: Context, state: State) -> Stream:
        if self.cardinality < 0:
            raise TypeError(f"{self.label} needs `stream`, or else `index` and a cardinality in `properties()`")
        return by_index(self.index(context), state or 0, self.cardinality, int, context.sizer())


class Operator(Node):
    """A node that reads inputs. Unless it says otherwise, its elements have its first input's spec."""

    def spec(self, of: SpecOf) -> Spec:
        return of(self.input)

    def like_input(self, **changes: Any) -> Properties:
        """Return the properties of a node whose row i is made from row i of its input, with some changes."""
        source = self.input
        known = Properties(source.cardinality, source.batch_size, True, source.indexable, source.seekable)
        return known._replace(**changes) if changes else known


def by_index(fetch: Fetch, start: int, end: int, state_before: StateAfter, size: Sizer | int) -> Stream:
    """Yield the rows `start:end`. Rows that cost nothing need no `Sizer`, only the number in a block."""
    while start < end:
        began = perf_counter()
        block = fetch(np.arange(start, min(start + (size if isinstance(size, int) else size.rows), end)))
        if isinstance(size, Sizer):
            size.update(len(block), block.nbytes, (perf_counter() - began) / 4)
        yield block.at(Positions.of(state_before, len(block), start + 1))
        start += len(block)


def counted(block: Block, start: int) -> Block:
    """Return the block, with the number of rows so far as the state."""
    return block.at(Positions.of(int, len(block), start + 1))


def checked_depth(depth: int) -> int:
    """Return `depth`, or raise a ValueError if a plan may not be that deep."""
    if depth > MAX_DEPTH:
        raise ValueError(
            f"the pipeline is more than {MAX_DEPTH} stages deep. Only a run of sequential maps and filters, of "
            "maps and skips, or of concatenates may be longer: join stages, or use one flat_map"
        )
    return depth


def zero_or_endless(cardinality: int) -> int:
    """Return the cardinality of an operator that regroups its rows in a way that only running it shows."""
    return cardinality if cardinality in (0, INFINITE_CARDINALITY) else UNKNOWN_CARDINALITY


def function_name(function: object) -> str:
    """Return the name under which a user's function appears in plans and states."""
    while hasattr(function, "func"):  # functools.partial
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
