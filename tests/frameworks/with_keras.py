import os
import shutil
import sys
import traceback

import keras
import numpy as np
import pytest

from frameworks import data
from frameworks.data import BATCH, KINDS, NUMBERS, rank, ranks, rows
from infeed import Dataset
from infeed.integrations.keras import BackupAndRestore, adapt


def make_model(weight=0.0, accumulate=None, **options):
    """Each row's loss is the weight times the row, and the target 0 is ignored."""
    start = keras.initializers.Constant(weight)
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer=start)]
    )
    optimizer = keras.optimizers.SGD(1.0, gradient_accumulation_steps=accumulate)
    model.compile(optimizer, lambda _, found: found[:, 0], **options)
    return model


def pairs(dataset, size=BATCH):
    return dataset.map(lambda x: (np.float32([x]), np.float32([0]))).batch(size)


class Watcher(keras.callbacks.Callback):
    """Notes the weight after each step, which tells the batch, and keeps a copy of each backup."""

    def __init__(self, backup):
        self.backup, self.weights, self.copies = backup, [], {}

    def keep(self, place):
        copy = self.backup.with_name(f"{self.backup.name}-{place}-{len(self.weights)}")
        self.copies[shutil.copytree(self.backup, copy)] = len(self.weights)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.weights.append((self.epoch, self.model.get_weights()[0].item()))
        if self.backup.exists():
            self.keep("batch")

    def on_epoch_end(self, epoch, logs=None):
        self.keep("epoch")


def fit(dataset, backup, save_freq=1, model=None, **options):
    batches, watcher = adapt(pairs(dataset), training=True if ranks() > 1 else None), Watcher(backup)
    callbacks = [BackupAndRestore(batches, backup, save_freq), watcher]
    (model or make_model()).fit(batches, epochs=3, callbacks=callbacks, verbose=0, **options)
    return watcher


def check_resumes(dataset, backup, places, model=make_model, save_freq=1, **options):
    whole = fit(dataset(), backup, save_freq, model(), **options)
    for place in places:
        copy = backup.with_name(f"{backup.name}-{place}")
        data.PARSED.clear()
        resumed = fit(dataset(), copy, save_freq, model(), **options)
        assert resumed.weights == whole.weights[whole.copies[copy] :], (copy.name, resumed.weights)
    return whole


def built_model():
    """Keras would build it from the first batch, and that would look like a replay."""
    model = make_model(accumulate=2)
    model.test_on_batch(np.zeros((4, 1)), np.zeros((4, 1)))
    return model


def training(folder):
    for kind in KINDS:
        epochs, backup = data.expected_epochs(kind, folder), folder / f"{kind}-{rank()}"

        def dataset(kind=kind):
            return rows(kind, folder, True)

        whole = check_resumes(dataset, backup, ["batch-4", "batch-10"], built_model)
        data.assert_sought(kind, epochs, 2)
        assert whole.weights[-1] == (2, pytest.approx(data.descent(epochs, 2)))
        assert whole.params["steps"] == (4 if kind == "sized" else None)
        whole = check_resumes(dataset, folder / f"epochs-{kind}-{rank()}", ["epoch-4"], save_freq="epoch")
        means = [real.mean() for epoch in epochs for _, real in epoch]
        assert [weight for _, weight in whole.weights] == pytest.approx(-np.cumsum(means))


def measured(**options):
    """A model that gives back its input and learns nothing. One metric counts the rows."""
    model, count = make_model(1.0), keras.metrics.FalsePositives(0.0, name="rows")
    metrics = {"metrics": ["mae", count], "weighted_metrics": ["mse"]}
    model.compile(keras.optimizers.SGD(0.0), model.loss, **metrics, **options)
    return model


METRICS = pytest.approx({"loss": 7, "mae": 7, "mse": 63, "rows": 13})


def check_metrics(dataset, model):
    """Each of the 13 rows counts once, also in what the last training step logs."""
    logged = []
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: logged.append(logs))
    batches = adapt(dataset, training=False)
    found = model.fit(adapt(dataset, training=True), validation_data=batches, callbacks=[watcher], verbose=0)
    found = {name: values[0] for name, values in found.history.items()}
    assert {name: found[name] for name in METRICS.expected} == METRICS
    assert {name: found[f"val_{name}"] for name in METRICS.expected} == METRICS
    assert {name: float(value) for name, value in logged[-1].items()} == METRICS
    assert model.evaluate(batches, verbose=0, return_dict=True) == METRICS
    assert model.predict(batches, verbose=0)[:, 0].tolist() == NUMBERS


def evaluation(folder):
    model = measured()
    for kind, size in ("sized", BATCH), ("stream", BATCH), ("sized", 1), ("stream", 5), ("sized", 16):
        check_metrics(pairs(rows(kind, folder), size), model)
    if ranks() > 1:
        with pytest.raises(ValueError, match="training=True"):
            adapt(pairs(rows("sized", folder)))
    if ranks() > 1 and keras.backend.backend() == "torch":
        with pytest.raises(ValueError, match="predict would see only this rank's rows"):
            model.predict(adapt(pairs(rows("sized", folder)), training=True))


def other_settings(folder):
    def endless():
        return rows("stream", folder, True).repeat()

    assert (
        len(check_resumes(endless, folder / "endless", ["batch-3", "batch-4"], steps_per_epoch=3).weights) == 9
    )
    check_resumes(
        lambda: rows("stream", folder, True),
        folder / "several",
        ["batch-3"],
        lambda: make_model(steps_per_execution=2),
    )
    with pytest.raises(ValueError, match="must be endless"):
        fit(rows("sized", folder), folder / "finite", steps_per_epoch=2)
    with pytest.raises(ValueError, match="class_weight"):
        make_model().fit(adapt(pairs(rows("sized", folder))), class_weight={0: 2.0})

    # The second epoch of this stream is far longer than the first.
    lengths, model = [4], make_model()
    growing = adapt(pairs(Dataset.from_generator(lambda: [1.0] * lengths[-1])))
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: lengths.append(20))
    history = model.fit(
        growing, epochs=2, callbacks=[grow], validation_data=adapt(pairs(rows("stream", folder)))
    )
    assert history.history["val_loss"] == pytest.approx([-7, -42])


def sequence_targets():
    """Each row has three targets, and the second rank's last row is a filler."""
    inputs = np.arange(1, 10, dtype="float32").reshape(3, 3, 1)
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((3, 1)), dense])
    model.compile(keras.optimizers.SGD(1.0), lambda _, found: found)
    dataset = Dataset.from_tensor_slices((inputs, np.zeros((3, 3), "float32"))).batch(4)
    model.fit(adapt(dataset, training=True), verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(-inputs.mean())


def structures(folder):
    """Named inputs, two outputs and sample weights count each row once, and the model still saves."""
    x, given = np.float32(NUMBERS)[:, None], keras.Input((1,), name="x")
    layers = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name=name) for name in "ab"]
    model = keras.Model({"x": given}, {layer.name: layer(given) for layer in layers})
    found = model.predict(adapt(Dataset.from_tensor_slices({"x": x}).batch(6), training=False), verbose=0)
    assert found["a"].tolist() == found["b"].tolist() == x.tolist()
    model.compile(keras.optimizers.SGD(0.0), {"a": "mae", "b": "mse"})
    dataset = Dataset.from_tensor_slices(({"x": x}, {"a": x * 0, "b": x * 0}, x[:, 0] % 2)).batch(6)
    found = model.fit(adapt(dataset, training=True), verbose=0).history
    expected = {"a_loss": 49 / 13, "b_loss": 455 / 13, "loss": 504 / 13}
    assert {name: values[0] for name, values in found.items()} == pytest.approx(expected)
    model.save(folder / f"{rank()}.keras")


def everything(folder):
    structures(folder)
    sequence_targets()
    training(folder)
    evaluation(folder)


def on_a_torch_mesh(folder):
    mesh = keras.distribution.DeviceMesh((2, 1), ["batch", "model"], keras.distribution.list_devices())
    layouts = keras.distribution.LayoutMap(mesh)
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    model = make_model()
    model.fit(adapt(pairs(rows("sized", folder)), training=True), verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(-(2.5 + 6.5 + 10.5 + 13))


def on_jax_ranks(folder):
    """For `ranks.launch`. Each process has two devices."""
    os.environ.update(RANK=str(sys.modules["jax"].process_index()), LOCAL_WORLD_SIZE="2")
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    try:
        everything(folder)
        check_metrics(pairs(rows("sized", folder), 3), measured(steps_per_execution=2))
        check_metrics(pairs(rows("sized", folder), 7), measured(run_eagerly=True))
    except Exception:
        return traceback.format_exc()
    return "passed"
