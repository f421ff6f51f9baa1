"""Finding the other ranks, and the key-value store of the framework that joins them."""

import os
import sys
from typing import Any, NamedTuple, Protocol


class Store(Protocol):
    """No call blocks on a missing key: a framework's client serves one call at a time, the framework's too."""

    def set(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> str | None: ...

    def delete(self, key: str) -> None: ...


class TorchStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        # `get` would block if the key went away after a `check`. This reads without ever writing.
        value: str = self._store.compare_set(key, "absent", "absent").decode()
        return None if value == "absent" else value

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxStore:
    def __init__(self, client: Any) -> None:
        self._client = client

    def set(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        try:
            return str(self._client.key_value_try_get(key))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)


class Cluster(NamedTuple):
    size: int = 1
    rank: int = 0
    store: Store | None = None
    # The machine that hosts the store, if the framework tells it.
    host: str | None = None
    # How often torchrun has restarted this node's ranks, if the store outlives a restart.
    restarts: int | None = None


def discover() -> Cluster:
    """Imports no framework: one that has a process group has been imported already."""
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        inner = store = torch.distributed_c10d._get_default_store()
        while hasattr(inner, "underlying_store"):
            inner = inner.underlying_store
        lasting = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) if lasting else None
        return Cluster(
            torch.get_world_size(), torch.get_rank(), TorchStore(store), getattr(inner, "host", None), restarts
        )
    jax = sys.modules.get("jax._src.distributed")
    if jax and jax.global_state.client:
        state = jax.global_state
        host = state.coordinator_address.rpartition(":")[0].strip("[]")
        return Cluster(state.num_processes, state.process_id, JaxStore(state.client), host)
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        return Cluster(int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    return Cluster()
