"""The operators that group sequences by their lengths."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from infeed.dataset import checks
from infeed.dataset.base import validated
from infeed.dataset.batching import BatchingOperators
from infeed.ops.batch.collate import Stack
from infeed.ops.bucket.node import Bucket
from infeed.ops.pack.node import Pack

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset

# Positions are int32.
_LONGEST_PACK = 2**31 - 1


class GroupingOperators(BatchingOperators):
    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Iterable[int],
        bucket_batch_sizes: Iterable[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        pad_to_multiple_of: int | None = None,
        padding_side: str = "right",
    ) -> "Dataset":
        """Make padded batches of rows that are about equally long.

        Bucket i takes the lengths from `bucket_boundaries[i - 1]` up to, but not including,
        `bucket_boundaries[i]`, and gives a batch whenever it has `bucket_batch_sizes[i]` rows. At the end,
        the buckets give what is left, in order. Padding is as in `padded_batch`. `pad_to_bucket_boundary`
        pads every unknown size to the bucket's boundary less one; a row beyond the last boundary is then
        an error. `no_padding` stacks the rows as `batch` does.

        >>> rows = Dataset.from_tensor_slices([[1], [2, 3, 4], [5, 6], [7, 8, 9]])
        >>> [batch.tolist() for batch in rows.bucket_by_sequence_length(len, [3], [2, 2])]
        [[[1, 0], [5, 6]], [[2, 3, 4], [7, 8, 9]]]
        """
        least = 1 if pad_to_bucket_boundary else None
        boundaries = tuple(checks.integer("a bucket boundary", each, least) for each in bucket_boundaries)
        sizes = tuple(checks.integer("a bucket's batch size", each, 1) for each in bucket_batch_sizes)
        if len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"{len(boundaries)} bucket_boundaries need {len(boundaries) + 1} bucket_batch_sizes, "
                f"not {len(sizes)}"
            )
        if any(low > high for low, high in pairwise(boundaries)):
            raise ValueError(f"bucket_boundaries must ascend, but they are {list(boundaries)}")
        to_boundary = bool(pad_to_bucket_boundary and not no_padding)
        if to_boundary and not boundaries:
            raise ValueError("pad_to_bucket_boundary needs at least one boundary")
        collate = Stack()
        if not no_padding:
            collate = self._padding(padded_shapes, padding_values, pad_to_multiple_of, padding_side)
        return self._then(
            Bucket,
            function=checks.function("element_length_func", element_length_func),
            boundaries=boundaries,
            sizes=sizes,
            collate=collate,
            to_boundary=to_boundary,
            drop_remainder=bool(drop_remainder),
            name=name,
        )

    def pack(
        self,
        length: int | Mapping[Any, int],
        *,
        split: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> "Dataset":
        """Join dicts of 1-D arrays, in order, into rows of `length`, which may be a dict by field.

        A row ends when the next input does not fit, and is padded with zeros. With `split`, that input is
        cut to fill the row; without, an input above `length` is an error. Each field gains
        `<field>_segment_ids` (from 1; 0 is padding) and `<field>_positions` (from 0 in each segment).
        `drop_remainder` drops the last row unless it is full.

        >>> rows = Dataset.from_tensor_slices({"x": [[5, 6], [7], [8, 9]]}).pack(4)
        >>> [(row["x"].tolist(), row["x_segment_ids"].tolist()) for row in rows]
        [([5, 6, 7, 0], [1, 1, 2, 0]), ([8, 9, 0, 0], [1, 1, 0, 0])]
        """
        lengths = (
            {key: _length(each) for key, each in length.items()}
            if isinstance(length, Mapping)
            else _length(length)
        )
        return validated(
            self._then(Pack, length=lengths, split=bool(split), drop_remainder=bool(drop_remainder), name=name)
        )


def _length(value: Any) -> int:
    return checks.integer("length", value, 1, _LONGEST_PACK)
