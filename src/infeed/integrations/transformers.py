"""A Transformers `Trainer` for infeed datasets."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers

from infeed import Dataset, Step
from infeed.integrations.accelerate import Batches, share_of
from infeed.integrations.epochs import in_order, start_of

# Where the position is kept in a checkpoint's trainer_state.json, among the callbacks' states.
_KEY = "infeed"
_LABELS, _IGNORED = ("labels", "shift_labels"), -100


class _Batches(Batches):
    """`waiting` holds the steps of one update, which the Trainer reads before it runs any of them."""

    def __init__(self, trainer: Any, dataset: Dataset, batched: Dataset, training: bool) -> None:
        tail = "drop" if trainer.args.dataloader_drop_last else "short"
        super().__init__(trainer.accelerator, batched, training, tail)
        self.dataset = dataset
        self.waiting: deque[Step] = deque(maxlen=None if training else 1)

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            self.waiting.append(self.item.step)
            self.trained_on(self.item)
            yield batch


class Trainer(transformers.Trainer):
    """Takes unbatched infeed datasets wherever `transformers.Trainer` takes a dataset.

    It batches them by the `TrainingArguments` and the `data_collator`, but does not shuffle them.
    """

    _position: dict[str, Any] | None = None
    # Whether the loss at hand is divided by the number of labels on all ranks, and so needs no other weight.
    _is_per_label = False

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if not isinstance(dataset, Dataset):
            others = sampler_fn, is_training, dataloader_key
            return super()._get_dataloader(dataset, description, batch_size, *others)
        collator = self._get_collator_with_removed_columns(self.data_collator, description)
        workers, _ = share_of(self.accelerator)
        batched = dataset.batch(batch_size * workers, collate_fn=collator)
        # Without `max_steps`, the Trainer needs the number of steps in an epoch.
        batched = in_order(batched) if self.args.max_steps < 0 else batched
        batches = _Batches(self, dataset, batched, is_training)
        gather = self.accelerator.gather_for_metrics
        self.gather_function = partial(gather, use_gather_object=self.args.eval_use_gather_object)
        return batches

    def _load_callback_state(self) -> None:
        """Runs when training resumes, once `self.state` is the checkpoint's."""
        self._position = self.state.stateful_callbacks.pop(_KEY, None)
        if self.args.ignore_data_skip:
            self._position = start_of(int(self.state.epoch or 0))
        elif self._position is None and isinstance(self.train_dataset, Dataset):
            raise ValueError("the checkpoint holds no infeed position: set ignore_data_skip to go on")
        super()._load_callback_state()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches = self.callback_handler.train_dataloader
        if not isinstance(batches, _Batches):
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._position and self.state.global_step:
            batches.load_state_dict(self._position)
        self._position = None
        batches.waiting.clear()
        samples = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.state.stateful_callbacks[_KEY] = batches.state_dict()
        return samples

    def _shared_batches(self) -> _Batches | None:
        """The loader of the batch at hand, if that is infeed's and is shared with other workers."""
        batches = self.accelerator.gradient_state.active_dataloader
        if batches is None and self.is_in_train:
            batches = self.callback_handler.train_dataloader
        return batches if isinstance(batches, _Batches) and batches.workers > 1 else None

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        batches = self._shared_batches()
        over_all_ranks = batches and self.args.average_tokens_across_devices
        if batches and over_all_ranks:
            batch_samples = list(map(_without_filler, batch_samples, batches.waiting))
        count = super()._get_num_items_in_batch(batch_samples, device)
        self._is_per_label = bool(over_all_ranks and count is not None)
        return count

    def _weight(self, batches: _Batches) -> Any:
        step = batches.waiting.popleft()
        return step.mask.any() if self._is_per_label else batches.weight(step)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not (batches := self._shared_batches()):
            return super().training_step(model, inputs, num_items_in_batch)
        batches.scale = self._weight(batches)
        with batches.active():
            return super().training_step(model, inputs, num_items_in_batch) * batches.scale

    def prediction_step(self, *arguments: Any, **named: Any) -> Any:
        self._is_per_label = False
        loss, *others = super().prediction_step(*arguments, **named)
        if loss is not None and (batches := self._shared_batches()):
            # The loss of the whole batch, which the Trainer then counts once for each real row.
            loss = self.accelerator.reduce(loss * self._weight(batches), "mean")
        return loss, *others


def _without_filler(batch: Any, step: Step) -> dict[str, Any]:
    """The batch's labels, all ignored if it only holds filler rows."""
    labels = {name: batch[name] for name in _LABELS if hasattr(batch.get(name), "masked_fill")}
    return {name: each.masked_fill(~step.mask.any(), _IGNORED) for name, each in labels.items()}
