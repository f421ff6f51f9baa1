"""The methods of `Dataset` that make batches and packed rows, or cut them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.block.spec import Spec
from infeed.dataset import checks
from infeed.dataset.base import D, DatasetBase, validated
from infeed.ops.batch.batch import Batch, PaddedBatch
from infeed.ops.batch.collate import ByFunction, Pad, Stack
from infeed.ops.batch.ragged import KeepRagged, RaggedBatch
from infeed.ops.batch.rebatch import Rebatch, SplitBatches
from infeed.ops.batch.unbatch import Unbatch
from infeed.ops.bucket.by_size import BatchBySize
from infeed.ops.bucket.node import Bucket
from infeed.ops.pack.best_fit import BestFitPack
from infeed.ops.pack.inputs import PackInputs
from infeed.ops.pack.node import Pack
from infeed.ops.window.sliding import SlidingBatch
from infeed.plan.specs import static_spec


class Batching(DatasetBase[D]):
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        shift: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        output_signature: Spec | None = None,
    ) -> D:
        """Stack `batch_size` rows by field. Numbers and tensors become arrays, and text object arrays.

        A list of numbers is one field, and a list of tensors has a field for each. `collate_fn` gets a list of
        the rows as they were made instead; when distributed, one replica's rows. Its result is not converted.
        Large batches are copied on several threads and in order, whatever `num_parallel_calls` and
        `deterministic` say.

        With `shift`, a batch begins every `shift` rows, so that the batches are sliding windows.

        >>> [batch.tolist() for batch in Dataset.range(3).batch(2)]
        [[0, 1], [2]]
        >>> [batch.tolist() for batch in Dataset.range(4).batch(3, drop_remainder=True, shift=1)]
        [[0, 1, 2], [1, 2, 3]]
        """
        checks.execution(num_parallel_calls, deterministic, None)
        if collate_fn is None and output_signature is not None:
            raise ValueError("output_signature describes the result of collate_fn, and there is none")
        collate = Stack()
        if collate_fn is not None:
            collate = ByFunction(checks.function("collate_fn", collate_fn), checks.signature(output_signature))
        size = checks.integer("batch_size", batch_size, 1)
        step = size if shift is None else checks.integer("shift", shift, 1)
        node = Batch if step == size else partial(SlidingBatch, shift=step)
        return self._then(node, size=size, drop_remainder=bool(drop_remainder), collate=collate, name=name)

    def ragged_batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        row_splits_dtype: Any = np.int64,
        name: str | None = None,
    ) -> D:
        """As `batch`, but a field whose `element_spec` has an unknown size becomes an object array of its rows.

        There are no row splits, so `row_splits_dtype` has no effect.

        >>> rows = Dataset.from_tensor_slices([[1], [2, 3]])
        >>> [[row.tolist() for row in batch] for batch in rows.ragged_batch(2)]
        [[[1], [2, 3]]]
        """
        size, keep = checks.integer("batch_size", batch_size, 1), KeepRagged(static_spec(self.plan))
        return self._then(RaggedBatch, size=size, drop_remainder=bool(drop_remainder), collate=keep, name=name)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        parallel_copy: bool | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str = "right",
    ) -> D:
        """Pad each field's rows to one shape, and stack them.

        In `padded_shapes`, None or -1 is the largest size in the batch, rounded up to `pad_to_multiple_of`.
        A dict may name only some fields. A padding value is any scalar that its field holds exactly; the
        default is zero or empty text. Nothing is truncated: a row that is too long is an error.
        `parallel_copy` says whether to copy on several threads; None decides by size.

        >>> [batch.tolist() for batch in Dataset.from_tensor_slices([[1], [2, 3]]).padded_batch(2)]
        [[[1, 0], [2, 3]]]
        """
        size = checks.integer("batch_size", batch_size, 1)
        pad = self._padding(padded_shapes, padding_values, pad_to_multiple_of, padding_side, parallel_copy)
        return self._then(PaddedBatch, size=size, drop_remainder=bool(drop_remainder), collate=pad, name=name)

    def _padding(
        self, shapes: Any, values: Any, multiple: int | None, side: str, parallel: bool | None = None
    ) -> Pad:
        if side not in ("left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {side!r}")
        multiple = 1 if multiple is None else checks.integer("pad_to_multiple_of", multiple, 1)
        return Pad(shapes, values, multiple, side == "left", static_spec(self.plan), parallel=parallel)

    def unbatch(self, name: str | None = None) -> D:
        """The rows of each batch, one by one.

        >>> [int(x) for x in Dataset.range(3).batch(2).unbatch()]
        [0, 1, 2]
        """
        return validated(self._then(Unbatch, name=name))

    def rebatch(
        self,
        batch_size: int | Iterable[int] | None = None,
        drop_remainder: bool = False,
        name: str | None = None,
        *,
        num_replicas: int | None = None,
        use_fallback: bool = True,
    ) -> D:
        """Cut the rows of the batches anew, by a size or a cycle of sizes. The pieces are views where possible.

        With `num_replicas` instead, each batch becomes that many pieces of ceil(rows / num_replicas) rows,
        the last ones short or empty. `use_fallback=False` then refuses a dataset with no known batch size.

        >>> [batch.tolist() for batch in Dataset.range(6).batch(4).rebatch([1, 2])]
        [[0], [1, 2], [3], [4, 5]]
        """
        if (batch_size is None) == (num_replicas is None):
            raise TypeError("rebatch needs either batch_size or num_replicas")
        if batch_size is None:
            replicas = checks.integer("num_replicas", num_replicas, 1, checks.MOST_PARTS)
            if drop_remainder:
                raise ValueError("drop_remainder goes with batch_size, not with num_replicas")
            if not use_fallback and self.plan.batch_size is None:
                raise ValueError(f"{self.plan.label} has no known batch size, and use_fallback is False")
            return validated(self._then(SplitBatches, replicas=replicas, name=name))
        given = batch_size if isinstance(batch_size, Iterable) else [batch_size]
        sizes = tuple(checks.integer("batch_size", size, 0) for size in given)
        if not any(sizes):
            raise ValueError(f"batch_size needs a size above 0, but it is {batch_size!r}")
        return validated(self._then(Rebatch, sizes=sizes, drop_remainder=bool(drop_remainder), name=name))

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
    ) -> D:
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

    def batch_by_size(
        self,
        max_size: int,
        length_fn: Callable[..., Any],
        *,
        buffer_size: int | None = None,
        seed: int | None = None,
        batch_size_multiple: int = 1,
        padding_values: Any = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str = "right",
        name: str | None = None,
    ) -> D:
        """Make padded batches in which the number of rows times the longest length is at most `max_size`.

        Each `buffer_size` rows are sorted by `length_fn` and cut into batches, which come in a random order.
        By default a buffer holds about 64 batches, and batches are split if they still need 6% of padding.
        A batch's number of rows is rounded down to `batch_size_multiple`, unless it has fewer. Padding is as in
        `padded_batch`. A row that is longer than `max_size` is an error.

        >>> rows = Dataset.from_tensor_slices([[1], [2, 3, 4], [5, 6], [7]])
        >>> sorted(batch.tolist() for batch in rows.batch_by_size(6, len))
        [[[1], [7]], [[2, 3, 4], [5, 6, 0]]]
        """
        return self._then(
            BatchBySize,
            function=checks.function("length_fn", length_fn),
            max_size=checks.integer("max_size", max_size, 1, 2**63 - 1),
            buffer_size=None if buffer_size is None else checks.integer("buffer_size", buffer_size, 1),
            size_multiple=checks.integer("batch_size_multiple", batch_size_multiple, 1),
            seed=checks.seed(seed),
            collate=self._padding(None, padding_values, pad_to_multiple_of, padding_side),
            name=name,
            random=True,
        )

    def pack(
        self,
        length: int | Mapping[Any, int],
        *,
        bins: int = 1,
        padding_values: Any = 0,
        truncate: bool = False,
        eos: Any = None,
        split: bool = False,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> D:
        """Join dicts of 1-D arrays into rows of `length`, which may be a dict by field.

        Each input goes into the fullest of `bins` open rows that has room; one bin keeps the inputs' order.
        Each field gains `<field>_segment_ids` (from 1; 0 is padding) and `<field>_positions` (from 0 in each
        segment). `padding_values` may be a dict that names some fields. `eos` is appended to each input; with
        several fields, it is a dict that has a value, or None, for each.

        An input above `length` is an error, unless `truncate` shortens it or `split` cuts it into pieces. With
        one bin, `split` also cuts whichever input does not fit, so that rows are full. `drop_remainder` drops
        the rows that are still open at the end.

        >>> rows = Dataset.from_tensor_slices({"x": [[5, 6], [7], [8, 9]]}).pack(4)
        >>> [(row["x"].tolist(), row["x_segment_ids"].tolist()) for row in rows]
        [([5, 6, 7, 0], [1, 1, 2, 0]), ([8, 9, 0, 0], [1, 1, 0, 0])]
        """
        lengths = (
            {key: checks.pack_length(each) for key, each in length.items()}
            if isinstance(length, Mapping)
            else checks.pack_length(length)
        )
        bins, eos = checks.integer("bins", bins, 1, checks.MOST_PARTS), checks.numbers_by_field("eos", eos)
        if truncate and split:
            raise ValueError("pass truncate=True or split=True, not both")
        inputs: DatasetBase[D] = self
        early = bool(split) and bins > 1
        if bins > 1 or truncate or eos is not None:
            inputs = self._then(PackInputs, length=lengths, eos=eos, truncate=bool(truncate), split=early)
        packed = inputs._then(
            Pack if bins == 1 else partial(BestFitPack, bins=bins),
            length=lengths,
            split=bool(split) and not early,
            drop_remainder=bool(drop_remainder),
            padding=checks.numbers_by_field("padding_values", padding_values) or None,
            name=name,
        )
        return validated(packed)
