"""Train a small network to tell shapes apart, from JPEGs in TFRecord files that this script writes.

Run it with `python examples/image_classification.py`. It needs the `images` and `torch` extras.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import infeed

SHAPES = ("disc", "square", "triangle")
FEATURES = {"image": infeed.FixedLenFeature((), "bytes"), "label": infeed.FixedLenFeature((), "int64")}


def write_pictures(path, count, rng):
    with infeed.TFRecordWriter(path) as writer:
        for label in rng.integers(len(SHAPES), size=count):
            width, height = rng.integers(56, 80, 2).tolist()
            picture = Image.fromarray(rng.integers(0, 90, (height, width, 3), np.uint8))
            circle = (width / 2 + rng.uniform(-5, 5), height / 2 + rng.uniform(-5, 5), rng.uniform(15, 22))
            colour = tuple(rng.integers(130, 256, 3).tolist())
            ImageDraw.Draw(picture).regular_polygon(circle, (48, 4, 3)[label], rng.uniform(-10, 10), colour)
            picture.save(file := io.BytesIO(), "JPEG")
            writer.write(infeed.encode_example({"image": file.getvalue(), "label": label}))


def read(pattern):
    return infeed.TFRecordDataset(str(pattern)).parse_example(FEATURES)


def make_model():
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, len(SHAPES)))


def predict(model, step):
    return model(step.batch["image"].permute(0, 3, 1, 2) / 255)


def main(folder):
    rng, device = np.random.default_rng(0), "cuda" if torch.cuda.is_available() else "cpu"
    for name in ("train-0", "train-1", "train-2", "test"):
        write_pictures(folder / f"{name}.tfrecord", 300, rng)

    train = (
        read(folder / "train-*.tfrecord")
        .shuffle(1000, seed=0)
        .decode_image("image", size=32, crop=infeed.RandomResizedCrop(scale=(0.6, 1)), flip=True, seed=0)
        .batch(32)
    )
    test = read(folder / "test.tfrecord").decode_image("image", size=32, crop=infeed.CenterCrop()).batch(64)
    train_loader, test_loader = infeed.distribute(train, device), infeed.distribute(test, device)

    torch.manual_seed(0)
    # The model is too small to share out, and the other cores are decoding.
    torch.set_num_threads(1)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(5):
        for step in train_loader:
            losses = nn.functional.cross_entropy(predict(model, step), step.batch["label"], reduction="none")
            # An epoch's last batch is padded, and the mask leaves the padding out.
            loss = (losses * step.mask).sum() / step.count
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            right = [(predict(model, step).argmax(1) == step.batch["label"])[step.mask] for step in test_loader]
        print(f"epoch {epoch}: test accuracy {torch.cat(right).float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
