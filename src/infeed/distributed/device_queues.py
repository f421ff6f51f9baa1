"""Dealing a dataset's elements to devices in turn, whoever asks first.

Each device has a queue. Reading ahead is bounded, but a request always reads on as far as it must, so the
queue of a neglected device grows, on the host, instead of blocking the others.
"""

import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infeed.block.positions import LazyState, State, fixed
from infeed.block.row_errors import RowError
from infeed.devices.base import Device, arrived
from infeed.execution.execution import Cursor
from infeed.execution.pipeline import Pipeline
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.planner.physical import physical
from infeed.runtime.threads.task_queue import ahead

# Takes the place of an element whose error has been raised, so that its round stays together.
_RAISED = object()
MISSING = object()


@dataclass(slots=True)
class _QueuedElement:
    number: int
    element: Any
    before: LazyState
    after: LazyState
    sent: bool = False


def _send(turn: _QueuedElement, device: Device) -> None:
    if not turn.sent and type(turn.element) is not RowError and turn.element is not _RAISED:
        try:
            turn.element = device.send(turn.element)
        except Exception as error:
            turn.element = RowError(error)
    turn.sent = True


@dataclass(frozen=True)
class _Producer:
    plan: Node
    state: State
    first: int
    devices: Sequence[Device]
    queues: Sequence[deque[_QueuedElement]]
    on_device: int

    def __call__(self, context: Context) -> Generator[list[_QueuedElement], None, None]:
        turns = self._turns(context)
        if not self.on_device:
            return turns
        return ahead(
            context._replace(metrics=context.metrics.input("devices", "to devices")), turns, self.on_device
        )

    def _turns(self, context: Context) -> Generator[list[_QueuedElement], None, None]:
        number, count = self.first, len(self.devices)
        try:
            with context._replace(replayed=True).open(self.plan, self.state) as reader:
                before = reader.mark
                while block := reader.read(count if self.on_device else None):
                    turns = []
                    for index, element in enumerate(block.uniform().rows()):
                        turns.append(
                            turn := _QueuedElement(number, element, before, block.positions.mark(index))
                        )
                        if self.on_device and len(self.queues[number % count]) <= self.on_device:
                            _send(turn, self.devices[number % count])
                        number, before = number + 1, turn.after
                    yield turns
        finally:
            for device in self.devices:
                device.settle()


class DeviceQueues:
    """The position that the iterators with one `shared_name` share. Callers hold `lock`."""

    def __init__(self, pipeline: Pipeline, devices: Sequence[Device], on_host: int, on_device: int) -> None:
        self.devices, self.lock = devices, threading.RLock()
        allocate = next((device.allocate for device in devices if device.allocate), None)
        self.cursor = Cursor[list[_QueuedElement]](pipeline, "MultiDeviceIterator", allocate)
        self._ahead = max(on_host, on_device) * len(devices)
        self._on_device = 0 if all(device.is_host for device in devices) else on_device
        self.restart()

    def _start(self, state: State, first: int, taken: list[int], raised: list[int]) -> None:
        self._mark, self._next, self._taken, self._raised = fixed(state), first, taken, set(raised)
        self._queues: list[deque[_QueuedElement]] = [deque() for _ in self.devices]
        self._open()

    def _open(self, again: bool = False) -> None:
        plan = physical(self.cursor.analysis, self._ahead)
        producer = _Producer(plan, self._mark(), self._next, self.devices, self._queues, self._on_device)
        self.cursor.open(producer, bool(self._next or any(self._taken) or self._raised), again)

    def restart(self) -> None:
        self.cursor.begin_epoch()
        self._start(None, 0, [0] * len(self.devices), [])

    def close(self) -> None:
        self.cursor.close()
        self._mark, self._next = self._earliest()
        for queue in self._queues:
            queue.clear()

    def _head(self, device: int) -> _QueuedElement | None:
        queue, count = self._queues[device], len(self.devices)
        while not queue:
            try:
                turns = self.cursor.execution.next()
            except BaseException:
                # Asking again must go on from here, not look like the end.
                self._open(again=True)
                raise
            if turns is None:
                return None
            for turn in turns:
                if turn.number in self._raised:
                    turn.element = _RAISED
                # After a restore, devices that were ahead have had some of these.
                if turn.number // count >= self._taken[turn.number % count]:
                    self._queues[turn.number % count].append(turn)
            self._mark, self._next = turns[-1].after, turns[-1].number + 1
        _send(queue[0], self.devices[device])
        return queue[0]

    def _raise_error(self, turn: _QueuedElement | None) -> None:
        if turn and type(row_error := turn.element) is RowError:
            turn.element = _RAISED
            self._raised.add(turn.number)
            raise row_error.release()

    def _pop(self, device: int) -> Any:
        turn = self._queues[device].popleft()
        self._taken[device] += 1
        self._raised.discard(turn.number)
        return arrived(turn.element)

    def take_one(self, device: int) -> Any:
        """The device's next element, or MISSING."""
        while turn := self._head(device):
            self._raise_error(turn)
            if (element := self._pop(device)) is not _RAISED:
                return element
        return MISSING

    def take_round(self, whole: bool) -> list[Any] | None:
        """The next element of each device, with None for one that has none. With `whole`, a last partial
        round is left where it is. An error is raised before anything of its round is taken."""
        while True:
            heads = [self._head(device) for device in range(len(self.devices))]
            for turn in heads:
                self._raise_error(turn)
            if not (all(heads) if whole else any(heads)):
                return None
            elements = [self._pop(device) if turn else _RAISED for device, turn in enumerate(heads)]
            if any(element is not _RAISED for element in elements):
                return [None if element is _RAISED else element for element in elements]

    def _earliest(self) -> tuple[LazyState, int]:
        """The position and the number of the first element that has not been taken."""
        turn = min((queue[0] for queue in self._queues if queue), key=lambda turn: turn.number, default=None)
        return (turn.before, turn.number) if turn else (self._mark, self._next)

    def state_dict(self) -> dict[str, str]:
        mark, first = self._earliest()
        return self.cursor.save(position=mark(), first=first, taken=self._taken, raised=sorted(self._raised))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def check(saved: dict[str, Any]) -> None:
            if (count := len(saved["taken"])) != len(self.devices):
                raise ValueError(f"the state is for {count} devices, and this iterator has {len(self.devices)}")

        content = self.cursor.load(state, check)
        self._start(content["position"], content["first"], content["taken"], content["raised"])
