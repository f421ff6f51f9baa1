import itertools
import logging

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

import infeed
from frameworks import data
from frameworks.data import BATCH, KINDS, NUMBERS, ranks, rows
from infeed.integrations.lightning import DataModule

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        # DDP sends buffers in a forward pass, which every rank must then take part in.
        self.register_buffer("buffer", torch.zeros(1))
        self.trained, self.checked = [], []

    def training_step(self, batch, index):
        self.trained.append((self.global_step, index, batch.tolist()))
        return (self.weight * batch).mean()

    def validation_step(self, batch):
        self.checked.append(self.trainer.sanity_checking)
        self.log("mean", batch.mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch.tolist()

    def configure_optimizers(self):
        self.total = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1)


class Saver(pl.Callback):
    """Saves at each kind of place, and notes how many batches came before."""

    def __init__(self, folder):
        self.folder, self.saved = folder, {}

    def save(self, trainer, model, place):
        path = self.folder / f"{place}-{len(model.trained)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved[path] = len(model.trained)

    def on_train_batch_end(self, trainer, model, *_):
        if len(model.trained) in (4, 10):
            self.save(trainer, model, "batch")

    def on_validation_end(self, trainer, model):
        if trainer.current_epoch == 0 and not trainer.sanity_checking:
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        if trainer.current_epoch == 0:
            self.save(trainer, model, "epoch")


def make_trainer(**options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    defaults = {"strategy": "ddp" if ranks() > 1 else "auto", "max_epochs": 3}
    return pl.Trainer(accelerator="cpu", devices=ranks(), **quiet | defaults | options)


def fit(kind, folder, checkpoint=None, validate=True, **options):
    model = Model()
    val = rows("stream", folder).batch(BATCH) if validate else None
    module = DataModule(rows(kind, folder, True).batch(BATCH), val)
    make_trainer(**options).fit(model, module, ckpt_path=checkpoint)
    return model


def check_resumes(kind, folder, **options):
    whole = fit(kind, folder, callbacks=[saver := Saver(folder)], **options)
    assert len(saver.saved) >= 3
    for path, done in saver.saved.items():
        resumed = fit(kind, folder, path, **options)
        assert resumed.trained == whole.trained[done:], (kind, path.name, options, resumed.trained)
        assert resumed.weight == whole.weight
    return whole


def training(folder):
    for kind in KINDS:
        epochs = data.expected_epochs(kind, folder)
        whole = check_resumes(kind, folder, accumulate_grad_batches=2)
        assert [batch for *_, batch in whole.trained] == data.own_batches(epochs)
        assert whole.weight.item() == pytest.approx(data.descent(epochs, 2))
        assert whole.checked[:3] == [True, True, False]
        assert whole.total == (6 if kind == "sized" else -1)
        data.PARSED.clear()
        fit(kind, folder, folder / "batch-10.ckpt", validate=False, accumulate_grad_batches=2)
        data.assert_sought(kind, epochs, 2)


def other_settings(folder):
    class RestoresLate(SingleDeviceStrategy):
        restore_checkpoint_after_setup = True

    for kind in KINDS:
        epochs = data.expected_epochs(kind, folder)
        whole = check_resumes(kind, folder, max_epochs=None, max_steps=11)
        assert [batch for *_, batch in whole.trained] == data.own_batches(epochs)[:11]
        late = fit(kind, folder, folder / "batch-10.ckpt", max_steps=11, strategy=RestoresLate())
        assert late.trained == whole.trained[10:]
        whole = check_resumes(kind, folder, limit_train_batches=2, reload_dataloaders_every_n_epochs=1)
        assert [batch for *_, batch in whole.trained] == data.own_batches(epoch[:2] for epoch in epochs)
        saver = pl.callbacks.ModelCheckpoint(folder / kind, every_n_train_steps=1, save_top_k=-1)
        bar = pl.callbacks.TQDMProgressBar()
        whole = fit(kind, folder, callbacks=[saver, bar], enable_checkpointing=True, enable_progress_bar=True)
        assert bar.train_progress_bar.total == (4 if kind == "sized" else None)
        # Resumed twice, first from an epoch's last step.
        saver = pl.callbacks.ModelCheckpoint(folder / f"{kind}-again", every_n_train_steps=1, save_top_k=-1)
        fit(kind, folder, folder / kind / "epoch=0-step=4.ckpt", callbacks=[saver], enable_checkpointing=True)
        for name, done in ("epoch=1-step=6", 6), ("epoch=1-step=8", 8):
            again = fit(kind, folder, folder / f"{kind}-again" / f"{name}.ckpt")
            assert again.trained == whole.trained[done:], (kind, name, again.trained)
    step = next(iter(infeed.distribute(rows("sized", folder).batch(BATCH), "cpu")))
    assert pl.utilities.move_data_to_device(step, torch.device("meta")).batch.is_meta
    with pytest.raises(ValueError, match="no test dataset"):
        make_trainer().test(Model(), DataModule())


def evaluation(folder):
    for kind in KINDS:
        module = DataModule(test=rows(kind, folder).batch(BATCH), predict=rows(kind, folder).batch(BATCH))
        assert make_trainer().test(Model(), module, verbose=False) == [{"mean": pytest.approx(7)}]
        by_rank = data.from_all_ranks(make_trainer().predict(Model(), module))
        steps = itertools.zip_longest(*by_rank, fillvalue=[])
        assert [row for step in steps for batch in step for row in batch] == NUMBERS
    if ranks() > 1:
        with pytest.raises(ValueError, match="not its loaders"):
            make_trainer().test(Model(), DataModule(test=rows("sized", folder).batch(BATCH)).test_dataloader())
        with pytest.raises(ValueError, match="each of the 2 ranks needs one"):
            make_trainer().test(Model(), DataModule(test=rows("sized", folder).take(1).batch(BATCH)))


def everything(folder):
    training(folder)
    evaluation(folder)
