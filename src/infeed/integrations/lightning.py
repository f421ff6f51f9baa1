"""A Lightning data module for infeed datasets."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from infeed import Dataset
from infeed.integrations.epochs import Epochs, Item, start_of

Datasets = Dataset | list[Dataset] | dict[str, Dataset]


class DataModule(pl.LightningDataModule):
    """Gives Lightning batched datasets, which have the global batch size. A subclass may set them in `setup`.

    Lightning's checkpoints hold the position in `train`. The others may each be a list or a dict of datasets.
    """

    def __init__(
        self,
        train: Dataset | None = None,
        val: Datasets | None = None,
        test: Datasets | None = None,
        predict: Datasets | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._position, self._is_loaded = start_of(0), False

    def train_dataloader(self) -> Any:
        batches = _Training(self._dataset("train"), trainer := self.trainer, training=True)
        if trainer:
            batches.load_state_dict(self._position if self._is_loaded else start_of(trainer.current_epoch))
            # First, so that the position has moved before a checkpoint callback saves it.
            others = [each for each in trainer.callbacks if not isinstance(each, _Follower)]
            trainer.callbacks = [_Follower(), *others]
        return batches

    def val_dataloader(self) -> Any:
        is_optional = self.val is None and self.trainer and self.trainer.state.fn == "fit"
        return [] if is_optional else self._evaluation(self._dataset("val"))

    def test_dataloader(self) -> Any:
        return self._evaluation(self._dataset("test"))

    def predict_dataloader(self) -> Any:
        return self._evaluation(self._dataset("predict"))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._position)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn != "fit":
            return
        self._position, self._is_loaded = dict(state_dict), True
        if self.trainer:
            # Some strategies restore late, when Lightning has already read a batch. This makes it start anew.
            self.trainer.fit_loop._combined_loader = None

    def _dataset(self, stage: str) -> Any:
        if (dataset := getattr(self, stage)) is None:
            raise ValueError(f"the DataModule was given no {stage} dataset")
        return dataset

    def _evaluation(self, datasets: Any) -> Any:
        if isinstance(datasets, Mapping):
            return {name: self._evaluation(each) for name, each in datasets.items()}
        if isinstance(datasets, list | tuple):
            return [self._evaluation(each) for each in datasets]
        return _Evaluation(datasets, self.trainer, training=False)


def _reduce(reduce: Any, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
    """`self.log` divides by the ranks' mean number of rows, which Lightning would round down."""
    if reduce_op == "mean" and isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
        tensor = tensor.float()
    return reduce(tensor, group=group, reduce_op=reduce_op)


class _Batches(Epochs):
    """This rank's share, on its device. Ranks that share a model are one worker."""

    def __init__(self, dataset: Dataset, trainer: Any, training: bool) -> None:
        self._strategy = strategy = trainer and trainer.strategy
        share = (trainer and trainer.distributed_sampler_kwargs) or {"num_replicas": 1, "rank": 0}
        device = strategy.root_device if strategy else "cpu"
        super().__init__(dataset, device, share["num_replicas"], share["rank"], training)
        if self.workers > 1 and "reduce" not in vars(strategy):
            strategy.reduce = partial(_reduce, strategy.reduce)

    def items(self) -> Iterator[Item]:
        dist = torch.distributed
        if not self._strategy and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("every rank would get every row: give the Trainer the DataModule, not its loaders")
        return super().items()


class _Training(_Batches):
    """`waiting` holds the items that Lightning has read and not yet trained on."""

    def __iter__(self) -> Iterator[Any]:
        self.waiting: deque[Item] = deque()
        return map(self._read, self.items())

    def _read(self, item: Item) -> Any:
        self.waiting.append(item)
        return item.step.batch


class _Evaluation(_Batches):
    """A rank skips a step in which it has no rows, since Lightning would count a filler row."""

    def __iter__(self) -> Iterator[Any]:
        is_sharded = isinstance(self._strategy, (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy))
        for number, item in enumerate(self.items()):
            # DDP's ranks exchange buffers in their first step, and a sharded model's in every step.
            if item.step.count < self.workers and (number == 0 or is_sharded):
                raise ValueError(
                    f"batch {number} has {item.step.count} rows, but each of the {self.workers} ranks needs "
                    "one: choose another batch size, or fewer ranks"
                )
            if item.step.mask.any():
                yield item.step.batch


class _Follower(pl.Callback):
    """Follows the training loop: weights each rank's loss by its real rows, and moves the position."""

    _item: Item | None = None

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        loop = trainer.fit_loop.epoch_loop
        # After a checkpoint at an epoch's last step, Lightning begins the next epoch. But it does not count
        # that epoch as started, which misleads a later resume, and without a length it ends it at once.
        if loop.restarted_on_train_batch_end and trainer.is_last_batch:
            loop.batch_progress.increment_completed()
            loop.batch_progress.reset_on_run()
            loop.reset_restart_stage()
            trainer.fit_loop.reset_restart_stage()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        batches = trainer.train_dataloader
        self._item = batches.waiting.popleft() if isinstance(batches, _Training) else None

    def on_before_backward(self, trainer: Any, _module: Any, loss: Any) -> None:
        if self._item and trainer.train_dataloader.workers > 1:
            weight = trainer.train_dataloader.weight(self._item.step)
            loss.register_hook(lambda gradient: gradient * weight.to(gradient.dtype))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._item:
            # `limit_train_batches` may end the epoch before the data does.
            batches, module = trainer.train_dataloader, trainer.datamodule
            batches.trained_on(self._item._replace(is_last=self._item.is_last or trainer.is_last_batch))
            module._position, module._is_loaded, self._item = batches.state_dict(), False, None
