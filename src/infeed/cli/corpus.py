"""Token shards of real text that every machine has: the sources of Python's own library."""

import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path

import numpy as np

import infeed
from infeed.block.arrays import Indices

SHARDS = 16
_LONGEST_ROW = 256
_TOKEN = re.compile(rb"\w+|\S")
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test"}


def _paragraphs() -> Iterator[list[bytes]]:
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = sorted(set(children) - _NOT_THE_LIBRARY)
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            if path.is_file():
                yield from filter(None, map(_TOKEN.findall, path.read_bytes().split(b"\n\n")))


def token_digests(tokens: Indices) -> Indices:
    """Return a number for each row that changes with its tokens and their order, but not with padding."""
    return tokens @ np.arange(1, tokens.shape[-1] + 1)


def write_shards(folder: Path, most_rows: int) -> Indices:
    """Write a row for each paragraph, with its "id" and its "tokens" from 1 up. Returns the rows' digests."""
    vocabulary: dict[bytes, int] = defaultdict(count(1).__next__)
    digests = []
    with ExitStack() as stack:
        paths = [folder / f"tokens-{shard:02}.tfrecord" for shard in range(SHARDS)]
        writers = [stack.enter_context(infeed.TFRecordWriter(path)) for path in paths]
        for row, words in enumerate(islice(_paragraphs(), most_rows)):
            tokens = np.array([vocabulary[word] for word in words[:_LONGEST_ROW]], np.int64)
            # The square root makes the shards uneven, as real ones are.
            writers[int((row % SHARDS**2) ** 0.5)].write(infeed.encode_example({"id": row, "tokens": tokens}))
            digests.append(token_digests(tokens))
    return np.array(digests, np.int64)
