"""Keeping filler rows out of Keras's steps. Sample weights would not do, since most metrics ignore them."""

import functools
from collections import namedtuple
from typing import Any, NamedTuple

import keras
import numpy as np

from infeed import Step
from infeed.integrations.epochs import Epochs


class _Share(NamedTuple):
    """What a DDP rank's gradient is multiplied by, and whether any rank may have only filler rows."""

    weight: float
    is_short: bool


@functools.lru_cache(1024)
def _noted_type(parts: int, is_bare: bool, note: Any) -> Any:
    """A batch's note is on its type, which Keras's conversions keep and `jax.jit` takes to be static."""
    base: Any = namedtuple("base", ("x", "y", "sample_weight")[:parts])  # type: ignore[misc]
    return type("Batch", (base,), {"infeed_note": note, "is_bare": is_bare})


def _noted(batch: Any, note: Any) -> Any:
    is_bare = not isinstance(batch, tuple | list)
    parts = (batch,) if is_bare else batch
    return _noted_type(len(parts), is_bare, note)(*parts)


def _split(data: Any) -> tuple[Any, Any]:
    """The batch as the dataset gave it, and its note if it has one."""
    if not hasattr(data, "infeed_note"):
        return data, None
    return data[0] if data.is_bare else tuple(data), data.infeed_note


def for_ddp(step: Step, epochs: Epochs, batch_size: int | None) -> Any:
    """A batch that has either real rows or filler rows."""
    is_short = step.count != batch_size or step.count < epochs.workers
    return _noted(step.batch, _Share(float(epochs.weight(step)), is_short))


def for_mesh(step: Step, epochs: Epochs, worker: int, devices: int) -> Any:
    """A worker's part of a global array, padded for its devices. The note says which rows of that are real."""
    rows, batch = len(step.mask), step.batch
    size = rows + -rows % devices
    if size > rows:
        batch = keras.tree.map_structure(
            lambda leaf: np.take(leaf, range(size), 0, mode="clip"), batch, none_is_leaf=False
        )
    places = np.arange(epochs.workers * size).reshape(-1, size)[:, :rows]
    real = places.ravel() if places.size == step.count else epochs.loader.gather(places[worker], step)
    return _noted(batch, tuple(real.tolist()))


def _real_rows(batch: Any, rows: tuple[int, ...], place: Any = lambda leaf: leaf) -> Any:
    def select(leaf: Any) -> Any:
        return leaf if leaf.shape[0] == len(rows) else place(leaf[np.array(rows)])

    return keras.tree.map_structure(select, batch, none_is_leaf=False)


def follow_notes(model: Any) -> None:
    """Make the model's steps act on the notes. Other batches go through them as before."""
    if keras.backend.backend() == "torch":
        if model.train_function and getattr(model.train_function, "func", None) is not _train_on_torch:
            model.train_function = functools.partial(_train_on_torch, model, model.train_function)
    elif "_make_function" not in vars(model):
        make = model._make_function
        model._make_function = lambda step, **named: make(functools.partial(_step_on_jax, step), **named)
        for kind in "train", "test", "predict":
            if getattr(model, f"{kind}_function"):
                getattr(model, f"make_{kind}_function")(force=True)


def _step_on_jax(step: Any, state: Any, data: Any) -> Any:
    """Only within `jit` may the devices have unequal numbers of rows."""
    import jax

    batch, rows = _split(data)
    if rows is None:
        return step(state, batch)
    distribution = keras.distribution.distribution()
    constrain: Any = jax.lax.with_sharding_constraint

    def spread(leaf: Any) -> Any:
        layout = distribution.get_data_layout(leaf.shape).backend_layout
        return constrain(leaf, layout) if isinstance(leaf, jax.core.Tracer) else leaf

    outputs, state = step(state, _real_rows(batch, rows, spread))
    # `predict` needs every row in every process.
    everywhere = keras.distribution.TensorLayout((), distribution.device_mesh).backend_layout
    return constrain(outputs, everywhere), state


def _train_on_torch(model: Any, train: Any, batches: Any) -> Any:
    logs = {}
    for batch, note in map(_split, batches):
        if isinstance(note, _Share):
            logs = _train_on_share(model, train, batch, note)
        else:
            logs = train([batch if note is None else _real_rows(batch, note)])
    return logs


def _train_on_share(model: Any, train: Any, batch: Any, share: _Share) -> Any:
    weights = [each.value for each in model.trainable_weights] if share.weight != 1 else []
    hooks = [each.register_hook(lambda grad: grad * share.weight) for each in weights if each.requires_grad]
    before = [] if share.weight else [(each, each.value.clone()) for each in model.metrics_variables]
    try:
        logs = train([batch])
    finally:
        for hook in hooks:
            hook.remove()
    for variable, value in before:
        variable.assign(value)
    return model._get_metrics_result_or_logs(logs) if share.is_short else logs
