"""A loader for Accelerate's training loops."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.state import GradientState
from accelerate.utils import recursively_apply, send_to_device

from infeed import Dataset, Step
from infeed.integrations.epochs import Epochs, Item


def prepare(accelerator: Any, dataset: Dataset, *, training: bool = True) -> "Batches":
    """A loader of this rank's share of a batched dataset, which has the global batch size.

    `accelerator.save_state` saves its position. With `training=False` it has none, and every pass gives the
    rows in the same order as one process would. While it is being read, `accelerator.backward` weights the
    loss by this rank's real rows, and `accelerator.gather_for_metrics` gives each row once.
    """
    batches = Batches(accelerator, dataset, training)
    if training:
        accelerator.register_for_checkpointing(batches)
    return batches


def share_of(accelerator: Any) -> tuple[int, int]:
    """The number of workers, and this one. Ranks that share a model are one worker."""
    config = accelerator.parallelism_config
    together = config.non_data_parallel_size if config else 1
    return accelerator.num_processes // together, accelerator.process_index // together


class Batches(Epochs):
    """Yields bare batches on the accelerator's device. `item` is the latest, and `scale` its loss's weight."""

    # Accelerate reads these of the loader that is being iterated.
    end_of_dataloader, remainder = False, -1

    def __init__(self, accelerator: Any, dataset: Dataset, training: bool, tail: str = "short") -> None:
        super().__init__(dataset, accelerator.device, *share_of(accelerator), training, tail)
        self._device, size = accelerator.device, dataset.plan.batch_size
        # The batch size, as a program may count it: for all ranks, or for one.
        self._batch_sizes = (size, -(-size // self.workers)) if size else ()
        self.item: Item
        self.scale: Any = 1
        self.has_trained = False
        # Accelerate has no hook for either, and takes every rank's batch to be full.
        if "backward" not in vars(accelerator):
            accelerator.backward = partial(_backward, accelerator.backward)
            accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator.gather_for_metrics)

    def __iter__(self) -> Iterator[Any]:
        start, before, self.has_trained = self._start, self._position, False
        with self.active():
            for item in self.items():
                self.move_past(item)
                self.item, self.end_of_dataloader = item, item.is_last
                self.scale = self.weight(item.step) if self.workers > 1 else 1
                try:
                    yield send_to_device(item.step.batch, self._device)
                except GeneratorExit:
                    # A checkpoint after a peek must not skip the first batch.
                    if self._start is start and not self.has_trained:
                        self._position = before
                    raise

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within this, Accelerate takes the batch at hand to be this loader's."""
        state = GradientState()
        if is_new := self not in state.dataloader_references:
            state._add_dataloader(self)
        try:
            yield
        finally:
            if is_new:
                state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """A tensor's or a list's items from the ranks that have real rows."""
        step = self.item.step
        rows = int(step.mask.sum())
        if isinstance(values, torch.Tensor):
            values = values if values.ndim else values[None]
            # `loss.repeat(batch_size)` stands for each row's loss. Accelerate, too, cuts it to the real rows.
            may_be_loss = values.ndim == 1 and len(values) in self._batch_sizes
            if may_be_loss and values.is_floating_point() and len(values.nan_to_num().unique()) == 1:
                values = values[:rows]
        return self.loader.gather(values, Step(None, np.full(len(values), rows > 0), step.count))


def _backward(backward: Any, loss: Any, **arguments: Any) -> None:
    batches = GradientState().active_dataloader
    if isinstance(batches, Batches):
        loss, batches.has_trained = loss * batches.scale, True
    backward(loss, **arguments)


def _gather_for_metrics(gather_for_metrics: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    batches = GradientState().active_dataloader
    if not isinstance(batches, Batches):
        return gather_for_metrics(input_data, use_gather_object)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    # An empty list is taken for a list of objects, since the other ranks' may be.
    if use_gather_object or (isinstance(input_data, list) and not input_data):
        return batches.gather(list(input_data))
    return recursively_apply(batches.gather, input_data)
