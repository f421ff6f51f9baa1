"""The global random generators of `random`, NumPy and torch: reading, setting and seeding their states."""

import ctypes
import os
import pickle
import random
import secrets
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.random

from infeed.block.capturing import as_tensor
from infeed.block.hashing import hash_ints
from infeed.plan.retained import AutoSeed, Key, retained

NAMES = ("random", "numpy", "torch")
States = dict[str, Any]
# torch's own seed is 64 random bits, so one below this came from `manual_seed`.
_LARGEST_MANUAL_SEED = 1 << 48
# NumPy's struct holds 624 words and a position. With any other layout, no kept state would ever match.
_MT19937_BYTES = 4 * 625
_LAST_NUMPY_STATE: dict[bytes, bytes] = {}


class _Loan(NamedTuple):
    """The thread that has borrowed the generators, and their states and torch's seed before it did."""

    thread: int
    states: States
    torch_seed: int | None


class _Loans:
    """The trainer's states, by borrower and oldest first, while the generators hold others."""

    def __init__(self) -> None:
        self.lock, self.saved = threading.RLock(), dict[object, _Loan]()


_LOANS = _Loans()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_LOANS).update(vars(_Loans())))


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _torch_seed() -> int | None:
    return torch.initial_seed() if (torch := _torch()) else None


def _numpy_state() -> bytes:
    """`get_state` takes 40 µs, so its answer is kept for as long as the generator's memory stays the same."""
    bits = cast(Any, np.random).get_bit_generator()
    memory = (
        ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if type(bits) is np.random.MT19937 else b""
    )
    if (found := _LAST_NUMPY_STATE.get(memory)) is None:
        found = pickle.dumps(state := np.random.get_state(legacy=False), 5)
        _LAST_NUMPY_STATE.clear()
        # A spare normal number lies elsewhere, and can be used up without a change to this memory.
        if memory and not state["has_gauss"]:
            inner = state["state"]
            _LAST_NUMPY_STATE[inner["key"].tobytes() + np.intc(inner["pos"]).tobytes()] = found
    return found


def states() -> States:
    """Return the state of each generator whose library is loaded, in a form that compares with `==`."""
    found: States = {"random": random.getstate(), "numpy": _numpy_state()}
    if torch := _torch():
        found["torch"] = torch.get_state().numpy().tobytes()
    return found


def trainer_states() -> States:
    """As `states`, but never those of a thread that has borrowed the generators."""
    with _LOANS.lock:
        oldest = next(iter(_LOANS.saved.values()), None)
        return oldest.states if oldest else states()


@contextmanager
def borrowed() -> Iterator[States]:
    """Give the generators' states, and put them back at the end."""
    with _LOANS.lock:
        saved = states()
        _LOANS.saved[key := object()] = _Loan(threading.get_ident(), saved, _torch_seed())
    try:
        yield saved
    finally:
        with _LOANS.lock:
            _LOANS.saved.pop(key, None)
            restore(saved)


def moved(before: States, after: States) -> set[str]:
    """Return the names of the generators that have moved, or been loaded, in between."""
    return {name for name, state in after.items() if state != before.get(name)}


def restore(saved: States) -> None:
    random.setstate(saved["random"])
    np.random.set_state(pickle.loads(saved["numpy"]))
    if "torch" in saved:
        _torch().set_state(as_tensor(np.frombuffer(bytearray(saved["torch"]), np.uint8)))


def seeder(name: str) -> Callable[[int], Any]:
    """Return what seeds a generator with an int64. It does nothing if the library is not loaded."""
    if name == "numpy":
        return lambda seed: np.random.seed([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF])
    if name == "torch" and (torch := _torch()):
        return cast(Callable[[int], Any], torch.manual_seed)
    return random.seed if name == "random" else int


class RootSeed(AutoSeed):
    """The seed behind the draws that users' code makes from one global generator.

    Unless a state or another rank has set it, it follows `torch.manual_seed`, or else the generator's own
    state when it is first needed.
    """

    def __init__(self, name: str) -> None:
        self._name, self._first = name, Key()

    @property
    def seed(self) -> int:
        if self.is_set:
            return super().seed
        with _LOANS.lock:
            # Another thread may have seeded the generators for one of its rows.
            loans = list(_LOANS.saved.values())
            is_lent = bool(loans) and all(loan.thread != threading.get_ident() for loan in loans)
            seed = loans[0].torch_seed if is_lent else _torch_seed()
            if seed is not None and seed < _LARGEST_MANUAL_SEED:
                return hash_ints(seed, NAMES.index(self._name)) % 2**48
            return retained(self._first, lambda: self._from_states(trainer_states() if is_lent else states()))

    def _from_states(self, found: States) -> int:
        state = found.get(self._name)
        return secrets.randbits(48) if state is None else zlib.crc32(pickle.dumps(state, 5))
