"""Pickling between a trainer and its own workers. Nothing read from a data file or a state comes here."""

import functools
import io
import os
import pickle
import random
import secrets
import sys
import traceback
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from infeed.block.arrays import address_of
from infeed.block.capturing import as_array
from infeed.block.copying import is_tensor
from infeed.block.row_errors import RowError
from infeed.runtime.executors.handles import OneAtATime
from infeed.runtime.executors.module_state import reached_globals, restore_globals

_SMALLEST_OUT_OF_BAND = 1 << 14
# A class from a script or a notebook goes to the workers by value. It comes back by number, since
# unpickling it by value would overwrite the trainer's class with a copy.
_SENT_CLASSES: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_RECEIVED_CLASSES: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()


class RemoteTraceback(Exception):
    """The cause of an exception from a worker: its traceback there, as text."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[memoryview], function: bool, reply: bool) -> None:
        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            small = buffer.raw().nbytes < _SMALLEST_OUT_OF_BAND
            if not small:
                buffers.append(buffer.raw())
            return small

        super().__init__(file, protocol=5, buffer_callback=keep_in_band)
        self.local_classes: dict[int, type] = {}
        self.code: list[Any] = []
        self.same_host, self._stand_ins = False, dict[int, Any]()
        self._function, self._reply = function, reply

    def reducer_override(self, value: Any) -> Any:
        if self._function and isinstance(value, type | FunctionType):
            self.code.append(value)
        if isinstance(value, type):
            if self._reply and value in _RECEIVED_CLASSES:
                return _sent_class, (_RECEIVED_CLASSES[value],)
            importable = getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
            if not importable or value.__module__ == "__main__":
                self.local_classes[id(value)] = _SENT_CLASSES[id(value)] = value
        elif type(value) is RowError:
            flags = value.marks_lost_rows, value.internal, value.located
            return _row_error, (portable(value.error), value.stage, *flags)
        elif type(value) is OneAtATime:
            self._stand_ins |= value.stand_ins(_is_picklable)
            return _itself, (value.step,)
        elif id(value) in self._stand_ins:
            return _itself, (self._stand_ins[id(value)],)
        elif self._function and (reduced := _reduce_captured(value, self.same_host)):
            return reduced
        return super().reducer_override(value)


def dumps(value: Any, *, reply: bool = False) -> tuple[bytes, list[memoryview]]:
    """Return the pickle, and the large buffers that stay outside it."""
    return _dumps(value, False, reply)[:2]


def dumps_function(function: Any, same_host: bool) -> tuple[bytes, list[memoryview], list[str]]:
    """As `dumps`, for code with its captures. Also return the globals that it reads and that cannot be sent."""
    return _dumps(function, True, False, same_host)


def _dumps(
    value: Any, function: bool, reply: bool, same_host: bool = False
) -> tuple[bytes, list[memoryview], list[str]]:
    file, buffers = io.BytesIO(), list[memoryview]()
    pickler = _Pickler(file, buffers, function, reply)
    pickler.same_host = same_host
    pickler.dump(value)
    sent, left = [], []
    for module, name, found in reached_globals(pickler.code):
        if _is_picklable(found):
            sent.append((module, name, found))
        elif type(found).__module__ not in ("_thread", "threading"):
            left.append(f"{module}.{name}")
    pickler.dump(sent)
    pickler.dump(dict(pickler.local_classes))
    return file.getvalue(), buffers, left


def _itself(value: Any) -> Any:
    return value


def dumps_result(value: Any) -> tuple[bytes, list[memoryview]]:
    """A worker's reply that says it has succeeded."""
    try:
        return dumps((True, value), reply=True)
    except Exception as error:
        raise TypeError(f"a function's result cannot be pickled ({error}): use executor='threads'") from error


def dumps_failure(error: BaseException) -> tuple[bytes, list[memoryview]]:
    """A worker's reply that carries its error."""
    return dumps((False, portable(error)), reply=True)


def loads(data: bytes, buffers: Sequence[Any]) -> Any:
    """Unpickle a request in a worker, and restore the globals and classes that came with it."""
    unpickler = pickle.Unpickler(io.BytesIO(data), buffers=buffers)
    value = unpickler.load()
    restore_globals(unpickler.load())
    _RECEIVED_CLASSES.update({kind: number for number, kind in unpickler.load().items()})
    return value


def loads_reply(data: bytes, buffers: Sequence[Any]) -> Any:
    """Return the result in a worker's reply, or raise its error."""
    succeeded, value = pickle.loads(data, buffers=buffers)
    if not succeeded:
        raise value
    return value


def _sent_class(number: int) -> type:
    return _SENT_CLASSES[number]


def _row_error(error: Exception, stage: str, marks_lost_rows: bool, internal: bool, located: bool) -> RowError:
    row_error = RowError(error, stage, marks_lost_rows=marks_lost_rows, internal=internal)
    row_error.located = located
    return row_error


def _is_picklable(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda _: False)
    except Exception:
        return False
    return True


class _Portable:
    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return _exception, self._reduced


def portable(error: BaseException) -> Any:
    """Something that unpickles as `error`, whatever its constructor takes, with its traceback as the cause."""
    # The built-in base knows the fields that are not in `args`, such as an OSError's file name.
    base: Any = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    text = "".join(traceback.format_exception(error)) if error.__traceback__ or error.__cause__ else ""
    arguments = tuple(each if _is_picklable(each) else repr(each) for each in base.__reduce__(error)[1])
    fields = {name: value for name, value in vars(error).items() if _is_picklable(value)}
    return _Portable(type(error), base, arguments, fields, text)


def _exception(kind: Any, base: Any, arguments: tuple[Any, ...], fields: dict[str, Any], text: str) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    vars(error).update(fields)
    error.__cause__ = RemoteTraceback(f"in a worker:\n{text}") if text else None
    return error


def _reduce_captured(value: Any, same_host: bool) -> tuple[Any, ...] | None:
    """Memory maps are mapped again, tensors share their memory, and generators get a stream of their own."""
    if isinstance(value, np.memmap) and value.filename and value.mode != "c" and os.path.exists(value.filename):
        whole = value
        while isinstance(whole.base, np.memmap):
            whole = whole.base
        offset = whole.offset + address_of(value) - address_of(whole)
        return _mapped, (os.fspath(value.filename), value.dtype, value.shape, offset, value.strides)
    if hasattr(type(value), "cache_info") and value.__module__ == "__main__":
        return _memoised, (value.__wrapped__, value.cache_parameters())
    torch = sys.modules.get("torch")
    if same_host and is_tensor(value) and value.device.type == "cpu" and value.is_shared():
        # torch shares memory through a descriptor on Linux. Elsewhere this raises, and the function stays here.
        path = f"/proc/{os.getpid()}/fd/{value.untyped_storage()._get_shared_fd()}"
        return _shared_tensor, (path, value.dtype, value.storage_offset(), value.shape, value.stride())
    if torch and type(value) is getattr(torch, "Tensor", None) and not value.requires_grad:
        array = None if value.dtype == torch.bfloat16 else as_array(value)
        return None if array is None else (_tensor, (array,))
    if _is_generator(value) and not isinstance(value, random.SystemRandom):
        return _reseeded_copy, (cloudpickle.dumps(value),)
    return None


def _mapped(path: str, dtype: Any, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="c"), offset, strides)


def _memoised(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def _shared_tensor(path: str, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    storage = _tensor(np.memmap(path, mode="r+")).untyped_storage()
    return sys.modules["torch"].empty(0, dtype=dtype).set_(storage, offset, shape, strides)


def _is_generator(value: Any) -> bool:
    torch_generator = getattr(sys.modules.get("torch"), "Generator", random.Random)
    return isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch_generator)


def _reseeded_copy(data: bytes) -> Any:
    return _reseed(pickle.loads(data))


def _reseed(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)().state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(secrets.randbits(63))
    else:
        generator.seed()
    return generator


def reseed_global_generators() -> None:
    """Give fresh streams to the global generators, and to those that modules keep at their top level."""
    _reseed(random)
    _reseed(np.random)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in sys.stdlib_module_names:
            for value in list(getattr(module, "__dict__", {}).values()):
                # By name first, since `isinstance` would wake every lazy proxy.
                if type(value).__name__ in {"Random", "Generator", "RandomState"} and _is_generator(value):
                    _reseed(value)
