"""Pipelines that get `tf.data` or `infeed` as `data`, and the arguments that are drawn for them."""

import gzip
from pathlib import Path

import numpy as np


def slices(data, values):
    return data.Dataset.from_tensor_slices(np.array(values, np.int64))


def rows(data, n, nesting):
    numbers = np.arange(n)
    pairs = np.stack([numbers, -numbers], axis=1).astype(np.float32)
    nested = {"leaf": numbers, "tuple": (numbers, pairs), "dict": {"a": numbers, "b": (pairs, numbers * 2)}}
    return data.Dataset.from_tensor_slices(nested[nesting])


def window(data, n, nesting, arguments):
    return rows(data, n, nesting).window(*arguments)


def window_flat_map(data, n, arguments, inner, size, drop):
    zipped = data.Dataset.zip
    functions = {
        "batch each": lambda x, y: zipped((x.batch(size, drop), y.batch(size, drop))),
        "batch both": lambda x, y: zipped({"y": y, "x": x}).batch(size, drop),
        "batch one": lambda x, y: y.batch(size, drop),
        "rows": lambda x, y: x,
        "skip": lambda x, y: zipped((x.skip(1), y)).batch(size, drop),
        "length": lambda x, y: x.batch(x.cardinality()),
    }
    return rows(data, n, "tuple").window(*arguments).flat_map(functions[inner])


def sliding_batch(data, n, size, shift, drop):
    if data.__name__ == "infeed":
        return data.Dataset.range(n).batch(size, drop, shift=shift)
    return data.Dataset.range(n).window(size, shift, 1, drop).flat_map(lambda each: each.batch(size))


def scan(data, values, start):
    def step(state, x):
        return {"sum": state["sum"] + x, "last": x}, (state["sum"], x - state["last"])

    return slices(data, values).scan({"sum": np.int64(start), "last": np.int64(0)}, step)


def reduce(data, values, start):
    initial = np.int64(start), np.int64(0)
    return [slices(data, values).reduce(initial, lambda state, x: (state[0] * 2 - x, state[1] + 1))]


def group_by_window(data, values, keys, size, by_key, batch, drop):
    def reduced(key, each):
        if batch is None:
            return each.map(lambda x: (key, x))
        return each.batch(batch, drop)

    sizes = {"window_size_func": lambda key: key * key + size} if by_key else {"window_size": size}
    return slices(data, values).group_by_window(lambda x: x % keys - 1, reduced, **sizes)


def choose_from_datasets(data, lengths, choices, stop):
    inputs = [data.Dataset.range(100 * index, 100 * index + length) for index, length in enumerate(lengths)]
    return data.Dataset.choose_from_datasets(inputs, slices(data, choices), stop)


def counter(data, start, step, dtype):
    return data.Dataset.counter(start, step, np.dtype(dtype).type).take(4)


def unique(data, values, text):
    if text:
        return data.Dataset.from_tensor_slices(
            np.array([b"x" * abs(each) for each in [0, *values]], object)
        ).unique()
    return slices(data, values).unique()


def get_single_element(data, n, size):
    return [data.Dataset.range(n).batch(size).get_single_element()]


def assert_cardinality(data, n, expected):
    return data.Dataset.range(n).filter(lambda x: x >= 0).apply(data.experimental.assert_cardinality(expected))


def ragged_batch(data, lengths, size, drop):
    def generate():
        yield from ((length, np.arange(length), np.full(2, length)) for length in lengths)

    made = data.Dataset.from_generator(generate, (np.int32, np.int64, np.float32), ([], [None], [2]))
    return made.ragged_batch(size, drop)


def from_generator(data, n, shapes):
    def generate(count, width):
        yield from ({"x": [index] * width, "y": index % 2} for index in range(count))

    shapes = shapes and {"x": shapes[0], "y": shapes[1]}
    return data.Dataset.from_generator(generate, {"x": np.float32, "y": np.uint8}, shapes, (n, 2))


def at(data, n, steps):
    dataset = rows(data, n, "tuple")
    for name, *arguments in steps:
        if name == "map":
            dataset = dataset.map(lambda x, y: (x * 2, y))
        elif name == "concatenate":
            dataset = dataset.concatenate(dataset.take(2))
        elif name == "zip":
            dataset = data.Dataset.zip(dataset, dataset.skip(1)).map(lambda a, b: (a[0] + b[0], b[1]))
        elif name == "enumerate":
            dataset = dataset.enumerate().map(lambda i, row: (row[0] + i, row[1]))
        else:
            dataset = getattr(dataset, name)(*arguments)
    try:
        return [data.experimental.at(dataset, index) for index in range(len(dataset))]
    except Exception:
        if data.__name__ == "infeed":
            raise
        # TensorFlow refuses some pipelines that its documentation lists, such as those with `enumerate`.
        return list(dataset)


def fixed_length_records(data, size, record, header, footer, compressed):
    content = bytes(range(65, 65 + size))
    Path("records").write_bytes(gzip.compress(content) if compressed else content)
    return data.FixedLengthRecordDataset(["records"] * 2, record, header, footer, None, "GZIP" * compressed)


def drawn(rng):
    """Yield a pipeline's name and its arguments, a few times for each pipeline."""

    def values(low=-5, high=9):
        return [rng.randrange(low, high) for _ in range(rng.randrange(14))]

    def flag():
        return rng.random() < 0.5

    def windowing():
        return [rng.randint(1, 4), rng.choice([None, 1, 1, 2, 3, 6]), rng.choice([1, 1, 2, 3]), flag()]

    def step():
        count = rng.randint(1, 3)
        sized = [["take", 3 * count], ["skip", count], ["repeat", count], ["shard", count, count - 1]]
        return rng.choice(
            [*sized, ["map"], ["concatenate"], ["zip"], ["enumerate"], ["prefetch", 1], ["cache"]]
        )

    pick, inners = rng.choice, ["batch each", "batch both", "batch one", "rows", "skip", "length"]
    for _ in range(40):
        yield "window", [rng.randrange(10), pick(["leaf", "tuple", "dict"]), windowing()]
        yield "window_flat_map", [rng.randrange(10), windowing(), pick(inners), rng.randint(1, 5), flag()]
        yield "sliding_batch", [rng.randrange(10), rng.randint(1, 4), rng.randint(1, 5), flag()]
        yield (
            "group_by_window",
            [values(), rng.randint(1, 4), rng.randint(1, 3), flag(), pick([None, 2, 3, 9]), flag()],
        )
        lengths = [rng.randrange(6) for _ in range(rng.randint(1, 3))]
        yield "choose_from_datasets", [lengths, values(0, len(lengths) + (rng.random() < 0.2)), flag()]
        batch = [["batch", rng.randint(1, 4), flag()], ["skip", 1]][: rng.randrange(3)]
        yield "at", [rng.randint(3, 8), [step(), step(), *batch]]
    for _ in range(12):
        yield "scan", [values(), rng.randrange(5)]
        yield "reduce", [values(), rng.randrange(5)]
        yield "counter", [rng.randint(-9, 9), rng.randint(-3, 3), pick(["int32", "int64", "float32"])]
        yield "unique", [values(), flag()]
        yield "get_single_element", [rng.randrange(4), rng.randint(1, 3)]
        yield "assert_cardinality", [rng.randrange(3), rng.randint(-1, 2)]
        yield "ragged_batch", [values(0, 4), rng.randint(1, 4), flag()]
        yield "from_generator", [rng.randrange(4), pick([None, [[2], []], [[None], None], [[3], []]])]
        record, header, footer = rng.randint(1, 4), rng.randrange(3), rng.randrange(3)
        yield (
            "fixed_length_records",
            [header + rng.randrange(5) * record + footer, record, header, footer, flag()],
        )
