"""What a pipeline gives, as JSON data that is the same for TensorFlow's values and for infeed's."""

import numpy as np


def plain(value):
    """An array is its dtype, shape and items. Datasets and ragged batches are lists of their rows."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, bytes | str):
        return value.decode() if isinstance(value, bytes) else value
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, tuple | list) or hasattr(value, "element_spec") or hasattr(value, "row_splits"):
        return [plain(item) for item in value]
    array = np.asarray(value, object if getattr(value.dtype, "name", "") == "string" else None)
    if array.dtype == object:
        return plain(array.tolist())
    return f"{array.dtype}{list(array.shape)} {' '.join(map(str, array.ravel().tolist()))}"


def outcome(build, errors):
    """Return the rows, followed by "error" if one of `errors` ended them, and the length if it is known."""
    rows, length = [], None
    try:
        dataset = build()
        length = int(dataset.cardinality()) if hasattr(dataset, "cardinality") else None
        rows.extend(map(plain, dataset))
    except errors:
        rows.append("error")
    return {"rows": rows, "length": None if length is None or length < 0 else length}
