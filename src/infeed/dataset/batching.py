"""The operators that make, cut and undo batches."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from infeed.block.spec import Spec
from infeed.dataset import checks
from infeed.dataset.base import DatasetBase, validated
from infeed.ops.batch.batch import Batch, PaddedBatch
from infeed.ops.batch.collate import ByFunction, Pad, Stack
from infeed.ops.batch.rebatch import Rebatch, SplitBatches
from infeed.ops.batch.unbatch import Unbatch
from infeed.plan.node import static_spec

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


class BatchingOperators(DatasetBase):
    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """Stack `batch_size` rows, field by field. Text and objects become object arrays.

        `collate_fn` gets a list of rows instead; when distributed, one replica's rows. Large batches are
        copied on several threads and in order, whatever `num_parallel_calls` and `deterministic` say.

        >>> [batch.tolist() for batch in Dataset.range(3).batch(2)]
        [[0, 1], [2]]
        """
        checks.execution(num_parallel_calls, deterministic, None)
        if collate_fn is None and output_signature is not None:
            raise ValueError("output_signature describes the result of collate_fn, and there is none")
        collate = Stack()
        if collate_fn is not None:
            collate = ByFunction(checks.function("collate_fn", collate_fn), checks.signature(output_signature))
        size = checks.integer("batch_size", batch_size, 1)
        return self._then(Batch, size=size, drop_remainder=bool(drop_remainder), collate=collate, name=name)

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
    ) -> "Dataset":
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

    def unbatch(self, name: str | None = None) -> "Dataset":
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
    ) -> "Dataset":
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
