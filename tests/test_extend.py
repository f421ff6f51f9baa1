"""Sources and operators that use only public names keep the same contract as the built-in ones."""

import json

import numpy as np
import pytest

import infeed
from infeed import Dataset, TensorSpec, extend
from infeed.extend.testing import Case, Contract, outcomes


class Numbers(extend.Source):
    """Reads in order, three words at a time."""

    kind = "numbers"

    text: str

    def arguments(self):
        return {"text": self.text}

    def parsed(self, word):
        try:
            return int(word)
        except ValueError as error:
            return extend.RowError(error, self.label)

    def stream(self, context, state):
        words = self.text.split()
        for start in range(state or 0, len(words), 3):
            rows = [self.parsed(word) for word in words[start : start + 3]]
            yield self.block(context, rows, range(start, start + len(rows)))


class Squares(extend.Source):
    kind = "squares"

    count: int

    def arguments(self):
        return {"count": self.count}

    def properties(self):
        return extend.Properties(cardinality=self.count, indexable=True, seekable=True)

    def index(self, context):
        return lambda indices: self.block(context, [{"square": n * n} for n in indices.tolist()], indices)


class Thin(extend.Operator):
    kind = "thin"

    stride: int

    def arguments(self):
        return {"stride": self.stride}

    def stream(self, context, state):
        with context.open(self.input, state, drops=True) as reader:
            for block in reader:
                yield block.select(block.origins[:, extend.RECORD] % self.stride == 0)


class RunningSum(extend.Operator):
    """Has a state of its own: its input's, and the sum so far."""

    kind = "running_sum"

    def properties(self):
        return extend.Properties(cardinality=self.input.cardinality)

    def stream(self, context, state):
        input_state, total = state or (None, 0)
        with context.open(self.input, input_state) as reader:
            for block in reader:
                rows, totals = [], []
                for row in block.rows():
                    failed = isinstance(row, extend.RowError)
                    total += 0 if failed else int(row)
                    rows.append(row if failed else total)
                    totals.append(total)
                yield extend.with_rows(block, rows).at(self.positions(block.positions, totals))

    def positions(self, inner, totals):
        return extend.Positions.of(lambda row: [inner.after(row), totals[row]], len(totals))


class Scale(extend.MapNode):
    kind = "scale"

    factor: float

    def arguments(self):
        return {"factor": self.factor}

    def spec(self, of):
        return TensorSpec((), "float64")

    def step(self, context):
        factor = self.factor
        return lambda block: extend.with_rows(block, np.array(block.rows()) * factor)


class Offset(extend.Operator):
    """Adds one random number to all the rows of an epoch."""

    kind = "offset"

    seed: int

    def arguments(self):
        return {"seed": self.seed}

    def spec(self, of):
        raise extend.SpecUnknown

    def stream(self, context, state):
        offset = context.random_key(self.seed, self.kind) % 2**40
        with context.open(self.input, state) as reader:
            for block in reader:
                yield extend.with_rows(block, [float(row + offset) for row in block.rows()])


def squares(count):
    return [{"square": n * n} for n in np.arange(count)]


CASES = {
    "a source that streams": Case(
        lambda _: extend.dataset(Numbers, text="3 1 4 1 5 9 2"),
        lambda _: np.array([3, 1, 4, 1, 5, 9, 2]),
        is_source=True,
        has_length=False,
    ),
    "a source with an index": Case(
        lambda _: extend.dataset(Squares, count=7), lambda _: squares(7), is_source=True
    ),
    "a source with an index, shuffled": Case(
        lambda _: extend.dataset(Squares, count=7).skip(1).shuffle(seed=0),
        lambda _: squares(7)[1:],
        is_source=True,
        any_order=True,
    ),
    "an operator": Case(
        lambda numbers: extend.dataset(Thin, numbers, stride=3),
        lambda numbers: numbers[::3],
        has_length=False,
        may_hide_errors=True,
    ),
    "an operator with a state": Case(lambda numbers: extend.dataset(RunningSum, numbers), np.cumsum),
    "a map": Case(lambda numbers: extend.dataset(Scale, numbers, factor=0.5), lambda rows: np.array(rows) / 2),
    "a parallel map": Case(
        lambda numbers: extend.dataset(Scale, numbers, factor=0.5, parallelism=2),
        lambda rows: np.array(rows) / 2,
    ),
}


class TestContract(Contract):
    @pytest.fixture(params=CASES)
    def case(self, request):
        return CASES[request.param]


def test_the_contract_catches_an_operator_that_forgets_its_state():
    class Forgetful(RunningSum):
        def positions(self, inner, totals):
            return super().positions(inner, [0] * len(totals))

    with pytest.raises(AssertionError, match="after"):
        Contract().test_resumes_at_every_position(Case(lambda rows: extend.dataset(Forgetful, rows), np.cumsum))


def test_a_sources_failed_row_names_its_record():
    numbers = extend.dataset(Numbers, text="1 ? 3", name="mine")
    with pytest.raises(ValueError, match="raised in numbers 'mine', at record 1"):
        list(numbers)
    assert list(numbers.ignore_errors(log_warning=False)) == [1, 3]


def test_an_unseeded_operator_draws_a_seed_that_states_save():
    def build():
        return extend.dataset(Offset, Dataset.range(4), seed=None)

    dataset = build()
    assert dataset.element_spec == TensorSpec((), "float64")
    assert list(dataset) != list(dataset)
    running, resumed = iter(dataset), iter(build())
    next(running)
    resumed.load_state_dict(json.loads(json.dumps(running.state_dict())))
    assert outcomes(resumed) == outcomes(running) != []


def test_they_are_sharded():
    dataset = extend.dataset(Scale, extend.dataset(Numbers, text="1 2 3 4"), factor=2.0).batch(2)
    loaders = [infeed.distribute(dataset, num_workers=2, worker_index=index) for index in range(2)]
    assert [[step.batch.tolist() for step in loader] for loader in loaders] == [[[2], [6]], [[4], [8]]]


def test_a_map_must_give_a_row_for_each_row():
    class Short(extend.MapNode):
        kind = "short"

        def step(self, context):
            return lambda block: extend.with_rows(block, [])

    with pytest.raises(ValueError, match="cannot be replaced by 0"):
        list(extend.dataset(Short, Dataset.range(3)))


def test_mistakes_in_a_node_are_named():
    class Nameless(extend.Source):
        kind = "nameless"

        text: str

    class Uncounted(extend.Source):
        kind = "uncounted"

        def index(self, context):
            return lambda indices: self.block(context, indices.tolist(), indices)

    class Miscounted(extend.Source):
        kind = "miscounted"

        def stream(self, context, state):
            yield self.block(context, [1, 2, 3], [0])

    with pytest.raises(TypeError, match="arguments"):
        extend.dataset(Nameless, text="a")
    with pytest.raises(TypeError, match="needs a dataset"):
        extend.dataset(extend.Operator)
    with pytest.raises(TypeError, match="cardinality"):
        list(extend.dataset(Uncounted).take(2))
    with pytest.raises(ValueError, match="3 rows with 1 record"):
        list(extend.dataset(Miscounted))
