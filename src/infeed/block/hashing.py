"""Counter-based randomness. Saved states depend on these values, so they never change."""

import functools
import hashlib

import numpy as np

from infeed.block.arrays import Array, Indices

_MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_GOLDEN, _ROUNDS = np.uint64(GOLDEN), [(np.uint64(30), np.uint64(MIX_1)), (np.uint64(27), np.uint64(MIX_2))]


def signed(value: int) -> int:
    """Wrap to int64."""
    return ((value + 2**63) & _MASK) - 2**63


def hash_ints(*values: int) -> int:
    """Hash integers together into an int64, with SplitMix64's finaliser."""
    x = 0
    for value in values:
        x = ((x ^ value) + GOLDEN) & _MASK
        x = ((x ^ (x >> 30)) * MIX_1) & _MASK
        x = ((x ^ (x >> 27)) * MIX_2) & _MASK
        x ^= x >> 31
    return signed(x)


@functools.lru_cache(256)
def hash_text(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def hash_counters(key: int, counters: Indices) -> Indices:
    """One well-mixed int64 for each counter: element `counter` of the SplitMix64 stream `key`."""
    x = counters.astype(np.uint64)
    x *= _GOLDEN
    x += np.uint64(key & _MASK)
    return _mixed(x)


def hash_each(values: Indices) -> Indices:
    """Return `hash_ints(value)` for each value."""
    return _mixed(values.astype(np.uint64) + _GOLDEN)


def _mixed(x: Array) -> Indices:
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> np.uint64(31)
    return x.view(np.int64)
