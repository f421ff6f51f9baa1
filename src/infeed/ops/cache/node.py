"""The plan node of `cache`.

The input is always read as in the first pass of epoch 0, and in order. So the rows are the same whether they
come from the cache or not, and a state fits both. It has the number of rows that have gone, a state of the
input, and how many of those rows came after that state. The number is None once a row has failed, because
such a pass does not line up with a complete cache.
"""

from contextlib import ExitStack, closing
from dataclasses import field
from functools import cache
from typing import Any, ClassVar

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.origins import KEY
from infeed.block.positions import Positions, State
from infeed.ops.cache.store import Contents, Filling, Fingerprints, MemoryStore, Store, Variant
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, Operator, Properties
from infeed.plan.provenance import Provenance
from infeed.plan.retained import AutoSeed, Key, retained
from infeed.plan.stream import Reader, Stream


class Cache(Operator):
    """Keeps its input's rows, in memory or in a file, and gives them again in later passes."""

    kind = "cache"
    depth_weight = 2

    filename: str | None = None
    # The file's name up to its digest, and the digests of the plan, its functions and its data.
    location: tuple[str, Fingerprints] | None = None
    # Set by the analysis: the input follows the rules of state format 1, whose rows must be kept apart.
    in_format_1: ClassVar[bool] = False
    key: Key = field(default_factory=Key)
    # The seeds of the input's unseeded operators, and their values when a cache on disk was made.
    seeds: tuple[AutoSeed, ...] = ()
    first_seeds: tuple[int, ...] | None = None
    # Set by `lower`: this worker's share of each list of files, and the seeds that are in a file's name.
    shares: tuple[tuple[int, ...], ...] = ()
    named_seeds: tuple[AutoSeed, ...] = ()
    # The number of rows, where a complete cache has told it and the input cannot be read by index.
    length: ClassVar[int | None] = None

    def hints(self) -> dict[str, Any]:
        return {"filename": self.filename}

    def choices(self) -> dict[str, Any]:
        seeds = _auto_seeds(self.input)
        return {"seeds": seeds, "first_seeds": self.location and tuple(each.seed for each in seeds)}

    def properties(self) -> Properties:
        if self.length is not None:
            return Properties(self.length, self.input.batch_size, indexable=True)
        return self.like_input(seekable=False)

    def lower(self) -> Node:
        shares = [share for node in self.input.walk() if (share := getattr(node, "share", None))]
        return self.replace(shares=tuple(shares), named_seeds=_auto_seeds(self.input))

    @property
    def store(self) -> Store:
        stores: dict[bool, Store] = retained(self.key, dict)
        if self.location is None:
            return stores.setdefault(self.in_format_1, MemoryStore())
        from infeed.ops.cache.disk import DiskStore

        prefix, (today, format_1) = self.location
        return stores.setdefault(self.in_format_1, DiskStore(prefix, format_1 if self.in_format_1 else today))

    def _variant(self, context: Context) -> Variant:
        seeds = tuple(map(context.seed, self.seeds))
        # Cache format 1 leaves the seeds of fused stages out of a file's name, while they are the usual ones.
        usual = seeds == self.first_seeds
        return Variant(self.shares, tuple(map(context.seed, self.named_seeds)) if usual else seeds)

    def _found(self, context: Context) -> Contents | None:
        contents = self.store.find(self._variant(context))
        if contents is not None:
            context.run.labels.update(contents.labels)
            if context.provenance:
                context.provenance.update(contents.provenance)
        return contents

    def completed(self, context: Context) -> Contents:
        """Return the complete cache, which is filled first if need be. A row's error is raised."""
        if (contents := self._found(context)) is None:
            with closing(self._from_input(context._replace(probing=False), None)) as blocks:
                for block in blocks:
                    for row_error in block.error_map().values():
                        raise row_error.release()
            contents = self._found(context)
        if contents is None or self.length not in (None, contents.edges[-1]):
            raise ValueError(f"{self.label} has lost its file, or its input now gives another number of rows")
        return contents

    def index(self, context: Context) -> Fetch:
        @cache
        def source() -> Fetch:
            if self.length is not None:
                return self.completed(context).fetch
            contents = self._found(context)
            if contents is None and not context.probing:
                # In order, the input runs in parallel. A failed row means that there will be no cache.
                with closing(self._from_input(context, None)) as blocks:
                    for block in blocks:
                        if block.row_errors is not None:
                            break
                contents = self._found(context)
            return self.input.index(_frozen(context)) if contents is None else contents.fetch

        def fetch(indices: Indices) -> Block:
            return _with_pass_key(source()(indices), context.pass_key)

        return fetch

    def stream(self, context: Context, state: State) -> Stream:
        done = state[0] if state else 0
        contents = None if done is None else self._found(context)
        with closing(_from_cache(contents, done) if contents else self._from_input(context, state)) as blocks:
            for block in blocks:
                yield _with_pass_key(block, context.pass_key)

    def _from_input(self, context: Context, state: State) -> Stream:
        """The input's rows. Read from the start, to the end and without an error, they become the cache."""
        done, input_state, passed = state or (0, None, 0)
        length = self.input.cardinality
        with ExitStack() as stack:
            filling = None
            if done == passed and not context.probing:
                filling = stack.enter_context(closing(Filling(self.store.writer(self._variant(context)))))
            # A later cache is being filled by the same pass, and depends on all that this one does.
            provenance = context.provenance or Provenance()
            reader = stack.enter_context(
                _frozen(context._replace(provenance=provenance)).open(self.input, input_state)
            )
            for block in _replayed(reader, passed):
                # A file cannot keep a mapping's class, and the first pass must give what later ones will.
                block = block.with_dicts() if self.location else block
                if filling and block.row_errors is None:
                    filling.add(block)
                elif filling:
                    filling.close()
                    filling = None
                if passed:
                    passed -= len(block)
                    continue
                positions = _input_positions(block, done)
                done = None if done is None or block.row_errors is not None else done + len(block)
                # A consumer that knows the length does not ask for more.
                if filling and done == length:
                    filling.commit(context.run.labels, provenance)
                    filling = None
                yield block.at(positions)
            if filling:
                filling.commit(context.run.labels, provenance)


def _auto_seeds(plan: Node) -> tuple[AutoSeed, ...]:
    return tuple(seed for node in plan.walk() if isinstance(seed := node.arguments().get("seed"), AutoSeed))


def _frozen(context: Context) -> Context:
    return context._replace(
        epoch=0, pass_key=0, root_seeds=(0, 0, 0), requires_determinism=True, unshared_seeds=True, replayed=True
    )


def _with_pass_key(block: Block, pass_key: int) -> Block:
    """The block with the keys of this pass and outer row, so that later random stages differ between them."""
    origins = block.origins.copy()
    origins[:, KEY] += pass_key
    return block.with_origins(origins)


def _replayed(reader: Reader, passed: int) -> Stream:
    """All the reader's blocks, cut after the `passed` rows that a complete cache has given already."""
    while passed:
        block = reader.replay(passed)
        for row_error in block.error_map().values():
            if row_error.marks_lost_rows:
                raise row_error.release()
        passed -= len(block)
        yield block
    yield from reader


def _input_positions(block: Block, done: int | None) -> Positions:
    inner, good = block.positions, int(block.error_rows().min(initial=len(block)))
    return Positions.of(
        lambda row: [None if done is None or row >= good else done + row + 1, inner.after(row), 0], len(block)
    )


def _from_cache(contents: Contents, done: int) -> Stream:
    if done > contents.edges[-1]:
        raise ValueError("the state does not fit the data: the cache ends earlier than its input did")
    first = int(contents.edges.searchsorted(done, "right")) - 1
    start = int(contents.edges[first])
    for block, before in contents.chunks(first):
        yield block.at(_cached_positions(start, before, len(block))).slice(max(done - start, 0), len(block))
        start += len(block)


def _cached_positions(start: int, before: State, count: int) -> Positions:
    return Positions.of(lambda passed: [start + passed, before, passed], count, 1)
