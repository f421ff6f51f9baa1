"""The plan: an immutable tree of nodes, each of which describes one operator."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.block.spec import Spec
from infeed.plan.stream import Stream

if TYPE_CHECKING:
    from infeed.plan.context import Context

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

SpecOf = Callable[["Node"], Spec]
Fetch = Callable[[Indices], Block]


class SpecUnknown(Exception):
    """Only running the node shows what its elements are."""


class File(NamedTuple):
    """A path or URL, and its size in bytes when the plan was built."""

    path: str
    size: int


class AutoSeed:
    """The seed of an unseeded operator. Loading a state, or agreeing with other workers, replaces it."""

    __slots__ = ("_seed",)

    def __init__(self) -> None:
        self._seed: int | None = None

    @property
    def seed(self) -> int:
        if self._seed is None:
            self._seed = secrets.randbits(48)
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    def __repr__(self) -> str:
        return "None"


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """Rewrite rules read the properties below, never a node's type."""

    kind: ClassVar[str]
    # It only picks, repeats or reorders the rows of its one input and never looks at their values, so a
    # pure one-to-one stage may run after it instead of before.
    ignores_values: ClassVar[bool] = False
    # It changes no row and keeps no state, so a state does not depend on its presence.
    is_passthrough: ClassVar[bool] = False
    # Its elements are those of its inputs, side by side or one after another.
    combines: ClassVar[bool] = False
    # It resumes a Python iterator, which may be tied to the thread that began it.
    thread_bound: ClassVar[bool] = False
    # It advances an object of the user's, so running it a second time may give other rows.
    has_outside_state: ClassVar[bool] = False

    inputs: tuple["Node", ...] = ()
    name: str | None = None

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    @property
    def label(self) -> str:
        """The stage, as errors and statistics name it."""
        return self.kind if self.name is None else f"{self.kind} {self.name!r}"

    def stream(self, context: "Context", state: State) -> Stream:
        """The rows after `state`."""
        raise NotImplementedError

    def arguments(self) -> dict[str, Any]:
        """Whatever decides the rows. Its `repr` goes into saved states, so it must never change."""
        return {}

    def hints(self) -> dict[str, Any]:
        """Settings that `explain` shows and that do not decide the rows."""
        return {}

    def cardinality(self) -> int:
        return self.input.cardinality() if self.is_passthrough else UNKNOWN_CARDINALITY

    def spec(self, of: SpecOf) -> Spec:
        """The element spec, given a way to get the inputs'. May raise `SpecUnknown`."""
        return of(self.input)

    @property
    def indexable(self) -> bool:
        """Whether the length is known and `index` works."""
        return self.is_passthrough and self.input.indexable

    def index(self, context: "Context") -> Fetch:
        """A function that gives the rows at distinct indices, without positions."""
        return self.input.index(context)

    def state_at(self, row: int) -> State:
        """The state that `row` follows, if the plan alone tells it; None otherwise."""
        return self.input.state_at(row) if self.is_passthrough else None

    @property
    def is_shardable(self) -> bool:
        """Whether running it on the parts of its input gives, in all, the rows that the whole gives."""
        return self.is_passthrough

    @property
    def is_pure_map(self) -> bool:
        """Whether it gives one row for each row, whichever rows it gets, so that it may run later."""
        return self.is_passthrough

    @property
    def batch_size(self) -> int | None:
        """The size of a full batch, if the elements are batches and it is known."""
        if not (self.ignores_values or self.is_passthrough or self.combines):
            return None
        sizes = {each.batch_size for each in self.inputs}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def makes_empty_batches(self) -> bool:
        return False

    @property
    def auto_seed(self) -> AutoSeed | None:
        """Its seed, if it is random and the user gave none."""
        seed = getattr(self, "seed", None)
        return seed if isinstance(seed, AutoSeed) else None

    @property
    def files(self) -> tuple[File, ...]:
        """The files that this node itself reads or lists."""
        return ()

    def over(self, *inputs: "Node") -> Self:
        """The same operator on other inputs."""
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def walk(self) -> Iterator["Node"]:
        """Every node of the plan, inputs first."""
        for each in self.inputs:
            yield from each.walk()
        yield self


@dataclass(frozen=True, eq=False, kw_only=True)
class RowForRow(Node):
    """Its row i depends on row i of its one input alone."""

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_shardable(self) -> bool:
        return True

    @property
    def batch_size(self) -> int | None:
        return self.input.batch_size

    @property
    def indexable(self) -> bool:
        return self.input.indexable


def static_spec(node: Node) -> Spec | None:
    """The element spec, if it is known without running anything."""

    def of(each: Node) -> Spec:
        return each.spec(of)

    try:
        return of(node)
    except SpecUnknown:
        return None


def function_name(function: object) -> str:
    while hasattr(function, "func"):  # functools.partial
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
