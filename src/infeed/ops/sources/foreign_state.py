"""Another object's `state_dict` as JSON data, and back, without pickle."""

import base64
import sys
from typing import Any

import numpy as np

from infeed.block.values import as_array


def snapshot(stateful: Any) -> Any:
    """The object's state, or the reason why it cannot be saved, which matters only to someone who saves."""
    try:
        return encode(stateful.state_dict())
    except TypeError as error:
        return TypeError(str(error))


def checked(saved: Any) -> Any:
    if isinstance(saved, Exception):
        raise TypeError(str(saved))
    return saved


def encode(value: Any) -> Any:
    """A snapshot. Whatever JSON lacks becomes a one-entry dict that names its type."""
    if isinstance(value, np.generic):
        return encode(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for kind in (tuple, set):
        if isinstance(value, kind):
            return {kind.__name__: [encode(item) for item in value]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    array = as_array(value)
    if array is None or array.dtype.hasobject:
        raise TypeError(f"the iterable's state_dict holds a {type(value).__name__}, which is not plain data")
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    return {"tensor" if is_tensor else "array": [array.dtype.str, list(array.shape), encode(array.tobytes())]}


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "bytes":
        return base64.b64decode(content)
    items = decode(content)
    if kind in ("array", "tensor"):
        array = np.frombuffer(items[2], items[0]).reshape(items[1]).copy()
        return array if kind == "array" else sys.modules["torch"].from_numpy(array)
    return {"dict": dict, "tuple": tuple, "set": set}[kind](items)
