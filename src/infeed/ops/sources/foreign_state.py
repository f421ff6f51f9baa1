"""Another object's `state_dict` as JSON data, and back, without pickle."""

import base64
import sys
from typing import Any

import numpy as np

from infeed.block.capturing import as_array, as_tensor
from infeed.block.copying import is_tensor
from infeed.ops.encoding import Unstorable, decode_value, encode_value

_PLAIN: tuple[Any, ...] = list, dict, tuple, set, bytes


def snapshot(stateful: Any) -> Any:
    """Return the object's state, or the reason why it cannot be saved, which matters only to one who saves."""
    try:
        return {"value": encode_value(stateful.state_dict(), _encode_other)}
    except Unstorable as what:
        return TypeError(f"the iterable's state_dict holds {what}, which is not plain data")
    except TypeError as error:
        return TypeError(str(error))


def checked(saved: Any) -> Any:
    """Return what `snapshot` returned, or raise it if it is an error."""
    if isinstance(saved, Exception):
        raise TypeError(str(saved))
    return saved


def _encode_other(value: Any) -> Any:
    """Encode a subclass of a plain type as that type, and a tensor or any other array by its values."""
    if isinstance(value, str | int | float):
        return value
    for kind in _PLAIN:
        if isinstance(value, kind):
            return encode_value(kind(value), _encode_other)
    if (array := as_array(value)) is None:
        raise Unstorable(f"a {type(value).__name__}")
    return encode_value(as_tensor(array) if is_tensor(value) else array)


def decode(data: Any) -> Any:
    """Return the state that `snapshot` saved. Format 1 has a dict that names the type for what JSON lacks."""
    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "value":
        return decode_value(content)
    if kind == "bytes":
        return base64.b64decode(content)
    items = decode(content)
    if kind in ("array", "tensor"):
        array = np.frombuffer(items[2], items[0]).reshape(items[1]).copy()
        return array if kind == "array" else sys.modules["torch"].from_numpy(array)
    return {"dict": dict, "tuple": tuple, "set": set}[kind](items)
