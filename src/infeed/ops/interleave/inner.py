"""The stream of one inner dataset, here or on an executor.

Its state is the inner dataset's state, a number of rows to pass over after that, and a digest of the files
that it reads.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.hashing import hash_ints
from infeed.block.origins import KEY, SUB
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.structure import LEAF
from infeed.errors import never_skipped
from infeed.io.paths import shown
from infeed.ops.map.calling import call_each
from infeed.ops.map.draws import Draws, Seeded
from infeed.ops.map.node import MapNode
from infeed.options import Options
from infeed.plan.context import Context
from infeed.plan.metrics import Metrics, working
from infeed.plan.node import Node
from infeed.plan.provenance import Provenance
from infeed.plan.retained import AutoSeed
from infeed.plan.storage import Inherited, inheriting
from infeed.plan.stream import Stream
from infeed.runtime.resources import IteratorResources

_FAILED = "failed"
# A look at the global generators costs as much as a small dataset, so single calls get one only at first.
_WATCHED_CALLS = 256


class Outer(NamedTuple):
    """What the planner of an inner dataset needs to know of its interleave."""

    draw_number: int
    # The kinds and seeds of the random maps in the plans around it.
    seeds: frozenset[Any]

    @property
    def first_draw_number(self) -> int:
        """That of the first function in each inner dataset."""
        return (self.draw_number << 24) + 1


class Input(NamedTuple):
    """An outer row: its function's arguments, or its error."""

    number: int
    arguments: tuple[Any, ...] | RowError
    origin: Indices
    # Its dataset's plan, if the function has been called already.
    plan: Node | RowError | None = None

    @staticmethod
    def of(number: int, value: Any, origin: Indices) -> "Input":
        return Input(number, value if type(value) in (tuple, RowError) else (value,), origin)


OpenInner = Callable[[Input, State], Stream]


@dataclass(frozen=True)
class Inner:
    """Calls the user's function for an outer row, and streams the dataset that it returns."""

    function: Callable[..., Any]
    other_arguments: tuple[Any, ...]
    seed: AutoSeed
    fused: tuple[MapNode, ...]
    stage: str
    storage: Inherited
    outer: Outer
    cut: Callable[[Node, int], Node] | None = None

    @property
    def _is_reader(self) -> bool:
        """Whether the function is one of infeed's own classes, such as `TFRecordDataset`. None draws."""
        return isinstance(self.function, type) and self.function.__module__.startswith("infeed.")

    @property
    def only_slices(self) -> bool:
        """Whether the function is `Dataset.from_tensor_slices`, which never writes to its row."""
        name = getattr(self.function, "__name__", None)
        return name == "from_tensor_slices" and self.function.__module__.startswith("infeed.")

    def opener(self, context: Context) -> OpenInner:
        return partial(self.stream, context)

    def plan(self, row: Input) -> Node | RowError:
        """Call the function on a row, and return the plan of its dataset or the fault."""
        if isinstance(row.arguments, RowError):
            row.arguments.marks_lost_rows = True
            return row.arguments
        try:
            with inheriting(self.storage):
                dataset = self.function(*row.arguments, *self.other_arguments)
        except Exception as error:
            return RowError(error, self.stage, marks_lost_rows=True)
        plan = getattr(dataset, "plan", None)
        if isinstance(plan, Node):
            return plan
        wrong = TypeError(f"the function must return a Dataset, not a {type(dataset).__name__}")
        return RowError(never_skipped(wrong), self.stage, marks_lost_rows=True, internal=True)

    def plans(self, context: Context, rows: Sequence[Input]) -> list[Node | RowError]:
        """Call the function on the first of these rows, and on as many more as there is time for."""
        draws = Draws.of(context, self.outer.draw_number)
        if len(rows) == 1 and (self._is_reader or (draws.rows > _WATCHED_CALLS and not draws.used)):
            return [self.plan(rows[0])]

        def step(block: Block) -> Block:
            plans = call_each(self.plan, zip(rows[: len(block)]), lambda plan: plan, self.stage)
            return Block(LEAF, [Objects(plans)], block.origins[: len(plans)])

        origins = np.array([row.origin for row in rows])
        seeded = Seeded(step, draws, not context.nested)
        return seeded(Block(LEAF, [], origins).slice(0, len(rows) if draws.rows else 1)).rows()

    def stream(self, context: Context, row: Input, state: State) -> Stream:
        if state == _FAILED:
            return
        with working(context.metrics):
            (plan,) = self.plans(context, [row]) if row.plan is None else [row.plan]
        if isinstance(plan, RowError):
            if state:
                raise plan.release()
            plan.locate(row.origin, context.run.labels)
            yield Block.of_rows([plan], row.origin[None], Positions.of(lambda _: _FAILED, 1))
            return
        nodes = plan.walk()
        files = [file for node in nodes for file in node.files]
        if context.provenance:
            context.provenance.opened(file.path for file in files)
        digest = (
            zlib.crc32(repr([(shown(file.path).rpartition("/")[2], file.size) for file in files]).encode())
            if files
            else 0
        )
        inner_state, passed, saved_digest = state or (None, 0, digest)
        if digest != saved_digest:
            paths = ", ".join(shown(file.path) for file in files[:3])
            raise ValueError(
                f"the state does not fit the data: the name or size of a file has changed ({paths})"
            )
        context = context._replace(pass_key=hash_ints(int(row.origin[KEY])))
        if unseeded := [node.auto_seed for node in nodes if node.auto_seed]:
            root = 0 if context.unshared_seeds else context.seed(self.seed)
            own = {auto_seed: hash_ints(root, place) for place, auto_seed in enumerate(unseeded)}
            context = context._replace(seeds={**own, **context.seeds})
        if self.cut:
            plan = self.cut(plan, int(row.origin[SUB]))
        for stage in self.fused:
            plan = stage.over(plan)
        with context.open(context.planner(plan, self.outer), inner_state, "inner") as reader:
            while passed:
                passed -= len(reader.replay(passed))
            for block in reader:
                yield block.at(_exact_positions(block.positions, digest, len(block)))


def _exact_positions(inner: Positions, digest: int, count: int) -> Positions:
    return Positions.of(lambda row: [inner.after(row), 0, digest], count)


class RemoteInner:
    """Streams inner datasets from workers. Each call carries its state, so any worker can answer it."""

    def __init__(self, inner: Inner, context: Context, kind: str, workers: int, tuned: bool) -> None:
        self._context = context
        local: dict[str, Any] = dict.fromkeys(("run", "metrics", "scope", "passes"))
        local["provenance"] = context.provenance and Provenance()
        portable = context._replace(**local, requires_determinism=True, nested=True)
        self._executor = context.run.executor(kind, _Server(inner, portable), inner.stage)
        context.metrics.processes = self._workers = min(workers, self._executor.cores) if tuned else workers
        self.threads = self._workers * self._executor.depth

    def __enter__(self) -> Self:
        self._executor.resize(self._workers)
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.close()

    def stream(self, row: Input, state: State) -> Stream:
        labels = self._context.run.labels
        source = {label: labels[label] for label in row.origin[:1].tolist() if label in labels}
        while True:
            reply, provenance = self._executor.call((row, state, source), affinity=row.number)
            if self._context.provenance:
                self._context.provenance.update(provenance)
            if reply is None:
                return
            block, after, new_labels, metrics = reply
            labels.update(new_labels)
            self._context.metrics.absorb(metrics)
            yield block.at(_counted_positions(state, after, len(block)))
            state = after


def _counted_positions(before: State, after: State, count: int) -> Positions:
    if after == _FAILED:
        return Positions.of(lambda _: after, 1)
    inner_state, passed, _ = before or (None, 0, 0)
    return Positions.of(lambda n: after if n == count else [inner_state, passed + n, after[2]], count, 1)


class _Server:
    """Runs in a worker. It keeps streams open between calls, which only saves opening them again."""

    def __init__(self, inner: Inner, context: Context) -> None:
        self._inner, self._context = inner, context
        self._run: IteratorResources | None = None
        self._open: dict[int, tuple[Stream, State, Context]] = {}

    def __call__(self, request: tuple[Input, State, dict[int, str]]) -> Any:
        row, state, labels = request
        self._run = run = self._run or IteratorResources(Options(cpu_budget=1))
        run.labels.update(labels)
        stream, position, context = self._open.pop(row.number, (None, None, self._context))
        if stream is None or position != state:
            provenance = context.provenance and Provenance()
            context = context._replace(run=run, metrics=Metrics(self._inner.stage), provenance=provenance)
            stream = self._inner.stream(context, row, state)
        block = next(stream, None)
        if block is None:
            return None, context.provenance
        after = block.positions.after(len(block) - 1)
        self._open[row.number] = stream, after, context
        used = {label: run.labels[label] for label in set(block.origins[:, 0].tolist()) if label in run.labels}
        return (block, after, used, context.metrics.drained()), context.provenance

    def close(self) -> None:
        if self._run:
            self._run.close(self._open.clear)
