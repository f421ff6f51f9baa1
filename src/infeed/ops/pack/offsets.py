"""From the segment ids of packed rows to the arguments of variable-length attention."""

import sys
from typing import Any

import numpy as np


def cu_seqlens(segment_ids: Any, *, padding: bool = True) -> tuple[Any, int]:
    """Return the int32 offsets of the sequences in a packed row or batch, and the length of the longest.

    The offsets index `tokens.reshape(-1)`, in which each run of padding counts as a sequence. With
    `padding=False`, they index `tokens[segment_ids != 0]`. A torch tensor gives a tensor on its device, and
    any other array gives a NumPy array.

    >>> offsets, longest = cu_seqlens([[1, 1, 2, 0], [1, 1, 1, 1]])
    >>> offsets.tolist(), longest
    ([0, 2, 3, 4, 8], 4)
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(segment_ids, torch.Tensor):
        found, longest = cu_seqlens(segment_ids.numpy(force=True), padding=padding)
        return torch.from_numpy(found).to(segment_ids.device), longest
    ids = np.asarray(segment_ids)
    if ids.ndim == 0 or ids.dtype.kind not in "biu":
        raise ValueError(f"segment_ids must be an array of integers, not {ids.dtype} of shape {ids.shape}")
    if ids.size >= 2**31:
        raise ValueError(f"int32 offsets cannot index {ids.size} tokens")
    begins = np.ones(ids.shape, bool)
    begins[..., 1:] = ids[..., 1:] != ids[..., :-1]
    kept = begins if padding else begins[ids != 0]
    offsets = np.append(np.flatnonzero(kept), kept.size).astype(np.int32)
    return offsets, int(np.diff(offsets).max(initial=0))
