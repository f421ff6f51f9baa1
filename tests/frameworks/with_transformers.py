import json

import pytest
import torch
from transformers import PrinterCallback, TrainingArguments

from frameworks import data
from frameworks.data import BATCH, KINDS, NUMBERS, ranks, rows
from infeed.integrations.transformers import Trainer


class Model(torch.nn.Module):
    """Its loss is the mean over a batch."""

    def __init__(self):
        super().__init__()
        self.weight, self.trained = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, x, labels):
        self.trained += [x.tolist()] * self.training
        return {"loss": (self.weight * x).mean(), "logits": x}


class PerLabel(Model):
    """Its loss is divided by the number of labels in the whole update, as a language model's is."""

    def forward(self, x, labels, **arguments):
        outputs = super().forward(x, labels)
        return outputs | {"loss": outputs["loss"] * len(x) / arguments["num_items_in_batch"]}


def examples(dataset):
    return dataset.map(lambda x: {"x": float(x), "labels": int(x), "unused": "text"})


def make_trainer(model, folder, dataset=None, compute_metrics=None, **options):
    sizes = {"per_device_train_batch_size": BATCH // ranks(), "per_device_eval_batch_size": BATCH // ranks()}
    plain_descent = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to="none", disable_tqdm=True, **sizes, **plain_descent, **options
    )
    trainer = Trainer(model, arguments, train_dataset=dataset, compute_metrics=compute_metrics)
    trainer.remove_callback(PrinterCallback)
    return trainer


def train(kind, folder, checkpoint=None, model=Model, **options):
    length = {"num_train_epochs": 3} if kind == "sized" else {"max_steps": 6}
    options = {"gradient_accumulation_steps": 2, "save_strategy": "no", **length, **options}
    trainer = make_trainer(model(), folder / kind, examples(rows(kind, folder, True)), **options)
    trainer.train(checkpoint and str(folder / kind / f"checkpoint-{checkpoint}"))
    trainer.accelerator.wait_for_everyone()
    assert trainer.state.global_step == trainer.state.max_steps == 6
    return trainer.model.trained, trainer.model.weight.item()


def training(folder):
    for kind in KINDS:
        epochs = data.expected_epochs(kind, folder)
        whole, weight = train(kind, folder, save_strategy="steps", save_steps=1)
        assert whole == data.own_batches(epochs)
        assert weight == pytest.approx(data.descent(epochs, 2))
        for update in 2, 5:
            data.PARSED.clear()
            assert train(kind, folder, update) == (whole[2 * update :], weight), (kind, update)
        data.assert_sought(kind, epochs, 2)

        _, weight = train(kind, folder, model=PerLabel, save_strategy="epoch")
        updates = [[*epoch[at][1], *epoch[at + 1][1]] for epoch in epochs for at in (0, 2)]
        assert weight == pytest.approx(-sum(sum(real) / len(real) for real in updates))
        assert train(kind, folder, 4, PerLabel, restore_callback_states_from_checkpoint=True) == (
            whole[8:],
            weight,
        )


def other_settings(folder):
    whole, _ = train("sized", folder, save_strategy="steps", save_steps=3)
    assert train("sized", folder, 3, ignore_data_skip=True)[0][:4] == whole[4:8]
    path = folder / "sized" / "checkpoint-3" / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["infeed"]
    path.write_text(json.dumps(state))
    with pytest.raises(ValueError, match="no infeed position"):
        train("sized", folder, 3)
    assert {len(batch) for batch in train("sized", folder, dataloader_drop_last=True)[0]} == {BATCH}
    listed = make_trainer(Model(), folder, list(examples(rows("sized", folder))), num_train_epochs=1)
    listed.train()
    assert sorted(row for batch in listed.model.trained for row in batch) == NUMBERS


def evaluation(folder):
    for kind, model in zip(KINDS * 2, [Model, PerLabel, PerLabel, Model], strict=True):
        trainer = make_trainer(model(), folder, compute_metrics=lambda found: {"rows": len(found.label_ids)})
        torch.nn.init.ones_(trainer.model.weight)
        metrics = trainer.evaluate(examples(rows(kind, folder)))
        assert (metrics["eval_rows"], metrics["eval_loss"]) == (13, pytest.approx(7)), (kind, model, metrics)
        found = trainer.predict(examples(rows(kind, folder)))
        assert found.predictions.tolist() == found.label_ids.tolist() == NUMBERS


def everything(folder):
    training(folder)
    evaluation(folder)
