"""infeed datasets for Keras 3's `fit`, `evaluate` and `predict`."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.utils import file_utils

from infeed import INFINITE_CARDINALITY, Dataset, Step
from infeed.integrations.epochs import Epochs, Item, start_of

_KEY = "infeed"


def adapt(dataset: Dataset, *, training: bool | None = None) -> "Batches":
    """What Keras takes as `x` or `validation_data`, from batches of `x`, `(x, y)` or `(x, y, sample_weight)`.

    On several ranks, `training` must say what it is for. If true, the ranks share each batch, and sample
    weights mask its filler rows. If false, every rank gets every row, since Keras's metrics cannot be masked.
    """
    workers, worker = _share()
    if training is None and workers > 1:
        raise ValueError("on several ranks, pass training=True for fit, or training=False for anything else")
    is_shared = training and (workers > 1 or keras.distribution.distribution() is not None)
    share = (workers, worker) if is_shared else (1, 0)
    epochs = Epochs(dataset, "numpy", *share, training is not False, "pad" if is_shared else "short")
    return Batches(epochs, bool(is_shared), dataset.cardinality() == INFINITE_CARDINALITY)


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

    def __init__(self, epochs: Epochs, is_padded: bool, is_endless: bool) -> None:
        self.epochs, self._is_padded, self._is_endless = epochs, is_padded, is_endless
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
            yield self._weighted(item.step) if self._is_padded else item.step.batch

    def _weighted(self, step: Step) -> Any:
        x, y, given = keras.utils.unpack_x_y_sample_weight(step.batch)
        weights = (step.mask * len(step.mask) * self.epochs.workers / step.count).astype("float32")

        def along(axes: int) -> Any:
            return weights.reshape(-1, *[1] * (axes - 1))

        if given is not None:
            return x, y, keras.tree.map_structure(lambda each: np.asarray(each) * along(each.ndim), given)
        # A loss has as many axes as its target, or one fewer. Keras drops the weights' last axis if it must.
        return x, y, weights if y is None else keras.tree.map_structure(lambda each: along(each.ndim), y)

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
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_name not in ("evaluate", "predict", "fit"):
            frame = frame.f_back
        if frame and frame.f_code.co_name == "evaluate":
            frame.f_locals["self"].reset_metrics()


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
