import pytest
import torch
from accelerate import Accelerator

import infeed
from frameworks import data
from frameworks.data import BATCH, KINDS, NUMBERS, rows


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (self.weight * batch).mean()


def train(kind, folder, checkpoint=None):
    """Saves after batches 4 and 11, and after the first epoch. An epoch's last update has one batch."""
    accelerator, plain, trained = Accelerator(cpu=True, gradient_accumulation_steps=3), Model(), []
    loader = infeed.integrations.accelerate.prepare(accelerator, rows(kind, folder, True).batch(BATCH))
    model, optimizer, loader = accelerator.prepare(plain, torch.optim.SGD(plain.parameters(), 1), loader)
    if checkpoint:
        accelerator.load_state(folder / checkpoint)
    assert kind == "stream" or len(loader) == 4
    epochs = range(loader.epoch, 3)
    position, peeked = loader.state_dict(), next(iter(loader))
    assert loader.state_dict() == position
    for epoch in epochs:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
            trained.append((epoch, accelerator.sync_gradients, batch.tolist()))
            if not checkpoint and len(trained) in (4, 11):
                accelerator.save_state(folder / f"batch-{len(trained)}")
        if not checkpoint and epoch == 0:
            accelerator.save_state(folder / "epoch-4")
    accelerator.wait_for_everyone()
    assert peeked.tolist() == trained[0][2]
    return trained, plain.weight.item()


def training(folder):
    for kind in KINDS:
        epochs, (whole, weight) = data.expected_epochs(kind, folder), train(kind, folder)
        assert [batch for *_, batch in whole] == data.own_batches(epochs)
        assert [synced for _, synced, _ in whole] == [False, False, True, True] * 3
        assert weight == pytest.approx(data.descent(epochs, 3))
        for name, done in ("batch-4", 4), ("epoch-4", 4), ("batch-11", 11):
            data.PARSED.clear()
            assert train(kind, folder, name) == (whole[done:], weight), (kind, name)
        data.assert_sought(kind, epochs, 3)


def evaluation(folder):
    accelerator = Accelerator(cpu=True)
    for kind, size in ("sized", BATCH), ("stream", BATCH), ("stream", 5):
        loader = infeed.integrations.accelerate.prepare(
            accelerator, rows(kind, folder).batch(size), training=False
        )
        numbers, texts, losses = [], [], []
        for batch in loader:
            gathered = accelerator.gather_for_metrics({"both": (batch, batch)})["both"][1]
            numbers += gathered.tolist()
            texts += accelerator.gather_for_metrics([str(int(number)) for number in batch])
            assert len(accelerator.gather_for_metrics(torch.zeros(len(batch) * 8))) % 8 == 0
            losses += accelerator.gather_for_metrics(batch.mean().repeat(size)).tolist()
            own_size = -(-size // data.ranks())
            if size % data.ranks() == 0:
                assert len(accelerator.gather_for_metrics(batch.mean().repeat(own_size))) == len(gathered)
            # Any other length is a value for the step, which comes whole from each rank that has rows.
            with_rows = len(accelerator.gather_for_metrics(torch.tensor(1)))
            for length in set(range(1, 8)) - {size, own_size}:
                assert len(accelerator.gather_for_metrics(torch.ones(length))) == length * with_rows
        assert numbers == NUMBERS and texts == list(map(str, NUMBERS))
        assert len(losses) == 13 and sum(losses) == pytest.approx(sum(NUMBERS))
    assert len(accelerator.gather_for_metrics(torch.zeros(2))) == 2 * data.ranks()


def everything(folder):
    training(folder)
    evaluation(folder)
