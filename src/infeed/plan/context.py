"""What a stream gets from its surroundings."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

from infeed.block.block import Block
from infeed.block.hashing import hash_ints, hash_text, signed
from infeed.block.memory import Memory
from infeed.block.positions import Positions, State
from infeed.block.results import BatchCapacity
from infeed.plan import sizing
from infeed.plan.gate import Gate
from infeed.plan.metrics import Metrics
from infeed.plan.order_log import OrderLog
from infeed.plan.provenance import Provenance
from infeed.plan.retained import AutoSeed
from infeed.plan.starvation import unless_starved
from infeed.plan.stream import Reader, Stream
from infeed.plan.watermark import remaining_rows, watermark_of


class Executor(Protocol):
    """Runs one function somewhere else. The caller's threads provide the concurrency and keep the order."""

    # How many calls to keep in flight for each worker.
    depth: int
    # How many cores its workers may count on.
    cores: int

    def worker_bytes(self) -> int:
        """Return about how much of this host's memory one worker takes."""

    def resize(self, workers: int) -> None: ...

    def ready(self) -> bool:
        """Return whether a call would start at once, rather than wait for a worker to come up."""

    def call(self, argument: Any, affinity: int | None = None) -> Any:
        """Block until `function(argument)` returns. Calls with one affinity prefer one worker."""

    def close(self) -> None: ...


class Runtime(Protocol):
    """The resources of one iterator. `infeed.runtime.resources.IteratorResources` provides them."""

    cpu_budget: int
    ram_budget: int
    memory: Memory
    # For the batches that go straight to the device: pinned if that is a GPU.
    delivery_memory: Memory
    labels: dict[int, str]
    closed: bool
    gate: Gate
    # What is known of each stage's use of the global random generators.
    draws: dict[Any, Any]
    # Whether the iteration ran to its end, so that another epoch is likely.
    finished: bool

    def executor(self, kind: str, function: Callable[[Any], Any], stage: str) -> Executor:
        """Return a pool that runs `function`: of "ray" actors, or of "processes", or "automatic" ones."""

    def spawn(self, name: str, target: Callable[[], None]) -> None:
        """Start a thread that ends with the iterator."""

    def on_close(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` when the iterator closes, and return a function that cancels this."""

    def wait(self, condition: threading.Condition, timeout: float | None = None) -> None: ...


class Scope(ExitStack):
    """Holds context managers open, one for each key, until it is closed itself."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[object, Any] = {}

    def hold(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._held:
            self._held[key] = self.enter_context(make())
        return self._held[key]


class Stage(Protocol):
    """What a context needs of a plan node in order to open it."""

    id: ClassVar[int | None]
    endless: ClassVar[bool]
    forwards_blocks: ClassVar[bool]

    @property
    def label(self) -> str: ...

    def stream(self, context: "Context", state: State) -> Stream: ...


class Context(NamedTuple):
    """Gives a stream its resources, its seeds, and what the stages that read it require of it.

    It is immutable: a node hands its inputs a changed copy with `_replace`.
    """

    run: Runtime
    # Plans a dataset that a user's function returned.
    planner: Callable[..., Stage]
    metrics: Metrics
    epoch: int
    seeds: Mapping[AutoSeed, int]
    # The seeds behind users' draws from the global generators of `random`, NumPy and torch.
    root_seeds: tuple[int, ...] = (0, 0, 0)
    # `Options.deterministic`, for the stages that have no argument of their own.
    deterministic: bool = True
    # Tells apart the passes of the enclosing repeats and the outer rows of the enclosing interleaves.
    pass_key: int = 0
    # Gives each logical shard draws of its own. It is 0 in the stages that all the shards must run alike.
    shard_key: int = 0
    # Another worker, or another reading, must see the same rows in the same order.
    requires_determinism: bool = False
    # Those workers have agreed on no seeds.
    unshared_seeds: bool = False
    # A restore reads rows of this stream again, and must meet them in the same order.
    replayed: bool = False
    # This is an inner dataset of a parallel interleave, which has its own threads.
    nested: bool = False
    # Successive blocks of this stream may be asked for by different threads.
    changes_thread: bool = False
    # Only the first row is wanted, for `element_spec`, and nothing may be used up or stored.
    probing: bool = False
    # The paths that the enclosing interleave lists. Tables among them share their columns' types.
    listed: Sequence[str] = ()
    # The reader of this very stream stacks this many rows at a time; 0 if it does not.
    group_rows: int = 0
    # This stream's blocks reach the consumer as they are, and so do those of the streams that it opens.
    is_delivered: bool = False
    inputs_are_delivered: bool = True
    # That reader is a built-in operator, which takes the values in NumPy's form.
    numpy: bool = False
    # How many streams like this one share the memory budget.
    siblings: int = 1
    # A later stage holds a block of each of many streams, so rows that cost nothing come this many at a time.
    most_rows: int | None = None
    # Without it, as in an interleave's inner datasets, a stream that may be read again keeps its order.
    order_log: OrderLog | None = None
    # How many passes each endless repeat has begun, if a later stage needs to know.
    passes: dict[object, int] | None = None
    # What the stages under a read by index keep open from one fetch to the next.
    scope: Scope | None = None
    # Where to note what the rows depend on, while a later stage fills a cache.
    provenance: Provenance | None = None
    # Gets the id and the first row of each source that iterates a user's object, for ranks to compare.
    on_first_row: Callable[[int | None, Block], None] | None = None

    @property
    def block_bytes(self) -> int:
        share = self.run.ram_budget // (sizing.BLOCKS_IN_BUDGET * self.siblings)
        return min(sizing.BLOCK_BYTES, max(share, sizing.LEAST_BLOCK_BYTES))

    @property
    def block_rows(self) -> int:
        return min(self.most_rows or sizing.BLOCK_ROWS, sizing.BLOCK_ROWS)

    @property
    def batch_memory(self) -> Memory:
        """Where this stream makes batches. torch never frees pinned memory, so only the last stage gets it."""
        return self.run.delivery_memory if self.is_delivered else self.run.memory

    @property
    def room(self) -> BatchCapacity:
        return BatchCapacity(
            sizing.BATCHES_IN_BUFFER * self.group_rows, sizing.STRETCH * self.block_bytes, self.numpy
        )

    def sizer(self) -> sizing.Sizer:
        return sizing.Sizer(self.block_bytes)

    def open(
        self,
        node: Stage,
        state: State = None,
        slot: int | str = "",
        group_rows: int = 0,
        drops: bool = False,
        numpy: bool = False,
    ) -> Reader:
        """Start reading an input from `state`.

        `slot` tells apart a stage's inputs. `drops` says that the stage may make nothing of any number of rows.
        """
        label, order_log, passes = node.label, self.order_log, self.passes
        metrics, watched = self.metrics.input((slot, label), label), drops and node.endless
        if order_log:
            order_log = OrderLog(order_log, slot) if isinstance(slot, int) else order_log
            state = order_log.load(state)
        passes = {} if watched and passes is None else passes
        delivered = self.inputs_are_delivered
        context = self._replace(
            metrics=metrics,
            group_rows=group_rows,
            order_log=order_log,
            passes=passes,
            is_delivered=delivered,
            inputs_are_delivered=delivered and node.forwards_blocks,
            numpy=numpy,
        )
        if node.id is not None and watermark_of(state) == node.id:
            stream = remaining_rows(
                partial(context._replace(replayed=True, inputs_are_delivered=delivered).open, node), state
            )
        else:
            stream = node.stream(context, state)
        if watched:
            stream = unless_starved(stream, self.metrics, {} if passes is None else passes)
        return Reader(stream, partial(context.attach_order_log(), state), metrics, self.run)

    def attach_order_log(self) -> Callable[[State], State]:
        """Return a function that adds later interleaves' read order to an earlier state."""
        return self.order_log.attach_order_log() if self.order_log and self.replayed else lambda state: state

    def in_turn(self, number: int, block: Block) -> Block:
        """Put `number` into a block's states: it says which of several successive streams the block is from."""
        inner, completed = block.positions, self.attach_order_log()
        return block.at(Positions.of(lambda row: [number, completed(inner.after(row))], len(block)))

    def with_pass_key(self, pass_key: int) -> "Context":
        """Return the context for one pass of a repeat, whose draws differ from the other passes'."""
        return self._replace(pass_key=signed(self.pass_key + pass_key))

    def label(self, source: str) -> int:
        """Return the number that stands for a source's name in origins."""
        number = hash_text(source)
        self.run.labels[number] = source
        return number

    def seed(self, seed: int | AutoSeed) -> int:
        return self.seeds[seed] if isinstance(seed, AutoSeed) else seed

    def random_key(self, seed: int | AutoSeed, kind: str, varies: bool = True) -> int:
        """Return the key of an operator's draws. If it `varies`, each epoch, pass and outer row has its own."""
        key = hash_ints(self.seed(seed), hash_text(kind), *((self.epoch, self.pass_key) if varies else ()))
        return hash_ints(key, self.shard_key) if self.shard_key else key

    def may_reorder(self, deterministic: bool | None) -> bool:
        """Return whether a parallel stage with this argument may deliver rows as they are ready."""
        return not self.requires_determinism and not (
            self.deterministic if deterministic is None else deterministic
        )
