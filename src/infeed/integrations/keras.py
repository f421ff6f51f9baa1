"""infeed datasets for Keras 3's `fit`, `evaluate` and `predict`."""

import json
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.utils import file_utils

from infeed import INFINITE_CARDINALITY, Dataset, Step
from infeed.integrations.epochs import Epochs, Item, start_of
from infeed.integrations.keras_steps import follow_notes, for_ddp, for_mesh

_KEY = "infeed"


def adapt(dataset: Dataset, *, training: bool | None = None) -> "Batches":
    """What Keras takes as `x` or `validation_data`, from batches of `x`, `(x, y)` or `(x, y, sample_weight)`.

    On several ranks, `training` must say whether it is for `fit`. Each row counts once in the loss and in the
    metrics, and `predict` gives every rank all the rows, in order.
    """
    workers, worker = _share()
    if training is None and workers > 1:
        raise ValueError("on several ranks, pass training=True for fit, or training=False for anything else")
    distribution, is_jax = keras.distribution.distribution(), keras.backend.backend() == "jax"
    prepare: Callable[[Step], Any] | None = None
    if distribution and (is_jax or (training and isinstance(distribution, keras.distribution.ModelParallel))):
        epochs = Epochs(dataset, "numpy", workers, worker, training is not False, "pad")
        devices = distribution.num_model_replicas // workers
        prepare = partial(for_mesh, epochs=epochs, worker=worker, devices=devices)
    elif training and workers > 1:
        epochs = Epochs(dataset, "numpy", workers, worker, True)
        prepare = partial(for_ddp, epochs=epochs, batch_size=dataset.plan.batch_size)
    else:
        # Keras does not gather the torch ranks' predictions, so each gets every row.
        epochs = Epochs(dataset, "numpy", 1, 0, training is not False)
    return Batches(epochs, prepare, dataset.cardinality() == INFINITE_CARDINALITY)


def _caller() -> tuple[str, Any]:
    """Which of `fit`, `evaluate` and `predict` is running, and the model that it belongs to."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("fit", "evaluate", "predict"):
            return frame.f_code.co_name, frame.f_locals.get("self")
    return "", None


def _share() -> tuple[int, int]:
    """The number of workers, and this one."""
    if distribution := keras.distribution.distribution():
        return distribution.num_data_shards, distribution.data_shard_id
    torch = sys.modules.get("torch.distributed")
    if keras.backend.backend() == "torch" and torch and torch.is_available() and torch.is_initialized():
        return torch.get_world_size(), torch.get_rank()
    return 1, 0


class Batches(GeneratorDataAdapter):
    """A Keras data adapter. Keras tells those nothing about `fit`'s arguments, so this looks at its caller."""

    def __init__(self, epochs: Epochs, prepare: Callable[[Step], Any] | None, is_endless: bool) -> None:
        self.epochs, self._prepare, self._is_endless = epochs, prepare, is_endless
        # For `BackupAndRestore`: the items read and not yet trained on, and a resumed epoch's earlier steps.
        self.waiting: deque[Item] = deque(maxlen=0)
        self.steps_before = 0
        self.steps_per_epoch: int | None = None

    def generator(self) -> Iterator[Any]:
        self.waiting.clear()
        for item in self.epochs.items():
            self.waiting.append(item)
            if item.is_last and self.waiting.maxlen == 0:
                self.epochs.trained_on(item)
            yield self._prepare(item.step) if self._prepare else item.step.batch

    @property
    def num_batches(self) -> int | None:
        arguments = sys._getframe(1).f_locals
        if arguments.get("class_weight") is not None:
            raise ValueError("Keras would ignore class_weight: map the dataset to (x, y, sample_weight)")
        if "steps_per_epoch" in arguments:
            self.steps_per_epoch = arguments["steps_per_epoch"]
        try:
            return len(self.epochs)
        except TypeError:
            return None

    def on_epoch_begin(self) -> None:
        loop = sys._getframe(1).f_locals["self"]
        if self._prepare:
            name, model = _caller()
            if name != "fit" and keras.backend.backend() == "torch":
                raise ValueError(f"{name} would see only this rank's rows: pass training=False to adapt")
            follow_notes(model)
            if keras.backend.backend() == "torch":
                from keras.src.backend.torch.trainer import _distribute_data

                # For `ModelParallel`, Keras would take every batch to have the type of the first.
                loop._get_distributed_iterator = lambda _: map(_distribute_data, self.generator())
        # Keras would cut every epoch of a stream to the length of the first.
        loop._num_batches = self.num_batches
        if self.steps_per_epoch and self.waiting.maxlen is None:
            if not self._is_endless:
                raise ValueError("to resume with steps_per_epoch, the dataset must be endless: add repeat()")
            loop.steps_per_epoch = self.steps_per_epoch - self.steps_before

    def on_epoch_end(self) -> None:
        """Keras adds up the torch ranks' metrics. Each has seen every row, so only the first keeps its own."""
        if self.epochs.training or keras.backend.backend() != "torch" or not _share()[1]:
            return
        name, model = _caller()
        if name == "evaluate":
            model.reset_metrics()


class BackupAndRestore(keras.callbacks.BackupAndRestore):
    """Keras's callback, which also saves the position in `data`, the result of `adapt` that `fit` is given."""

    def __init__(self, data: Batches, backup_dir: str, *arguments: Any, **named: Any) -> None:
        super().__init__(backup_dir, *arguments, **named)
        self._data, self._epoch, self._steps = data, 0, 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._data.waiting, self._data.steps_before = deque(), 0
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._current_epoch = self._epoch = epoch
        self._steps = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        data = self._data
        # `steps_per_execution` runs several steps at once, and fewer at an epoch's end.
        while self._steps <= batch and data.waiting:
            data.epochs.trained_on(item := data.waiting.popleft())
            self._steps += 1
            if item.is_last or data.steps_before + self._steps == data.steps_per_epoch:
                self._current_epoch = self._epoch + 1
        super().on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._data.steps_before = 0
        super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._data.waiting = deque(maxlen=0)
        super().on_train_end(logs)

    def _metadata(self) -> Any:
        with file_utils.File(self._training_metadata_path, "r") as file:
            return json.load(file)

    def _save_model(self) -> None:
        super()._save_model()
        steps = self._data.steps_before + self._steps if self._current_epoch == self._epoch else 0
        metadata = self._metadata() | {_KEY: [self._data.epochs.state_dict(), steps]}
        with file_utils.File(self._training_metadata_path, "w") as file:
            json.dump(metadata, file)

    def _load_model(self) -> None:
        super()._load_model()
        if file_utils.exists(self._training_metadata_path):
            metadata = self._metadata()
            position, self._data.steps_before = metadata.get(_KEY, [start_of(metadata["epoch"]), 0])
            self._data.epochs.load_state_dict(position)
