"""What the adapters share: a loader's epochs, with a position that stays behind whatever reads ahead."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from infeed import AutoShardPolicy, Dataset, Options, Step, distribute


class Item(NamedTuple):
    """A step, with the loader's state after it."""

    step: Step
    epoch: int
    is_last: bool
    state: Mapping[str, str]


def start_of(epoch: int, state: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The position before an epoch's first step. The state, from any epoch, gives the seeds."""
    return {"epoch": epoch, "at_start": True, "loader": state}


def in_order(dataset: Dataset) -> Dataset:
    """The dataset with the order and the length that it has in one process, unless the user chose a policy."""
    if dataset.options().distribute.auto_shard_policy is not AutoShardPolicy.AUTO:
        return dataset
    options = Options()
    options.distribute.auto_shard_policy = AutoShardPolicy.DATA
    return dataset.with_options(options)


class Epochs:
    """Runs a loader's epochs for a framework, which reads ahead, peeks, and leaves epochs before their end.

    Without `training`, every pass is the first epoch, in order, and there is no position to save.
    """

    def __init__(
        self, dataset: Dataset, device: Any, workers: int, worker: int, training: bool, tail: str = "short"
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"expected an infeed Dataset, not a {type(dataset).__name__}")
        self.workers, self.training = workers, training
        dataset = dataset if training else in_order(dataset)
        self.loader = distribute(dataset, device, num_workers=workers, worker_index=worker, tail=tail)
        # Where the next pass begins, and what a checkpoint gets.
        self._start = self._position = start_of(0)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """The epoch that the next pass runs, or goes on with, counted from 0."""
        return int(self._start["epoch"])

    def items(self) -> Iterator[Item]:
        """One pass. Reading only its first item does not change where the next pass begins."""
        start = self._start
        if start["loader"]:
            self.loader.load_state_dict(start["loader"])
        self.loader.set_epoch(start["epoch"], 0 if start["at_start"] else None)
        steps = iter(self.loader)
        step = next(steps, None)
        while step is not None:
            state = steps.state_dict() if self.training else {}
            following = next(steps, None)
            yield Item(step, start["epoch"], following is None, state)
            if self.training and self._start is start:
                self._start = start_of(start["epoch"] + 1)
            step = following

    def move_past(self, item: Item) -> None:
        """Make a checkpoint resume after this item."""
        self._position = {"epoch": item.epoch + item.is_last, "at_start": item.is_last, "loader": item.state}

    def trained_on(self, item: Item) -> None:
        """As `move_past`, for an item that was no peek: the next pass is the next epoch."""
        self.move_past(item)
        if self.training:
            self._start = start_of(item.epoch + 1)

    def weight(self, step: Step) -> Any:
        """The factor that makes the mean of the workers' mean losses the mean over the step's real rows."""
        return step.mask.sum() * self.workers / step.count

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain values. Any one rank's resumes them all."""
        return dict(self._position)

    def load_state_dict(self, position: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        self._start = self._position = dict(position)
