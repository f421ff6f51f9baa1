"""JPEGs in TFRecord shards: random resized crop to 224, flip, batch. DataLoader reads them as files."""

import importlib.util
import io
import math
import os
import random
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads.arrays import DEVICE, no_gpu, until_on_gpu
from benchmarks.workloads.tokens import infeed_records, tf_records, uneven_counts

SIDE, SHUFFLE, FILES = 224, 256, 8
CORES = len(os.sched_getaffinity(0))
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def scenery(rng, side, softness, grain):
    """Like a photo: detail at every scale, mostly in brightness, with sharp edges and some sensor noise."""
    frequencies = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 4 / side

    def clouds(decay):
        plane = np.fft.irfft2(np.exp(2j * np.pi * rng.random(frequencies.shape)) / frequencies**decay)
        return (plane / plane.std()).astype(np.float32)[..., None]

    light = 28 * clouds(softness) + 22 * np.round(clouds(1.7))
    colour = np.concatenate([14 * clouds(1.3) for _ in range(3)], axis=2)
    return (
        (120 + light + colour + grain * rng.standard_normal(light.shape, np.float32))
        .clip(0, 255)
        .astype(np.uint8)
    )


def small_photos(rng):
    """As in ImageNet: about 500 x 375 and 100 KB, a third of them with full colour resolution."""
    scene = scenery(rng, 1536, softness=1.2, grain=2)
    while True:
        height, width = (np.array([375, 500]) * rng.uniform(0.75, 1.25, 2)).astype(int)
        top, left = rng.integers(len(scene) - width - height, size=2)
        pixels = scene[top : top + height, left : left + width]
        options = {"quality": int(rng.integers(88, 96)), "subsampling": int(rng.choice([0, 2, 2]))}
        yield pixels.swapaxes(0, 1) if rng.random() < 0.25 else pixels, options


def large_photos(rng):
    """As from a phone: 4000 x 3000 and about 3 MB."""
    scene = np.pad(scenery(rng, 2048, softness=1.45, grain=1), ((0, 3000), (0, 4000), (0, 0)), "wrap")
    while True:
        top, left = rng.integers(2048, size=2)
        yield scene[top : top + 3000, left : left + 4000], {"quality": int(rng.integers(84, 92))}


def make(folder, rng, photos=small_photos, rows=1024):
    from PIL import Image

    import infeed

    pictures = enumerate(photos(rng))
    for index, count in enumerate(uneven_counts(rng, rows, FILES)):
        with infeed.TFRecordWriter(folder / f"train-{index}.tfrecord") as writer:
            for _, (label, (pixels, options)) in zip(range(count), pictures, strict=False):
                Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options)
                (folder / f"{label}.jpg").write_bytes(file.getvalue())
                writer.write(infeed.encode_example({"image": file.getvalue(), "label": label}))


def infeed_rows(folder):
    import infeed

    features = {"image": infeed.FixedLenFeature((), "bytes"), "label": infeed.FixedLenFeature((), "int64")}
    return infeed_records(folder, block=1).parse_example(features)


def infeed_dataset(folder, batch, **options):
    import infeed

    rows, crop = infeed_rows(folder).shuffle(SHUFFLE, seed=0), infeed.RandomResizedCrop(SCALE, RATIO)
    return rows.decode_image("image", size=SIDE, crop=crop, flip=True, seed=0, **options).batch(batch)


def infeed_side(folder, batch):
    return infeed_dataset(folder, batch).__iter__


def tf_parsed(record):
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature((), tf.string), "label": tf.io.FixedLenFeature((), tf.int64)}
    return tf.io.parse_single_example(record, features)


def tf_box(shape):
    """The start and the size of a random box."""
    import tensorflow as tf

    return tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=RATIO,
        area_range=SCALE,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )[:2]


def tf_side(folder, batch, parallel, ratio=1, calls=None, finish=None):
    """Resizing is not antialiased, which is TensorFlow's default, and faster."""
    import tensorflow as tf

    def decoded(record):
        row = tf_parsed(record)
        start, size = tf_box(tf.io.extract_jpeg_shape(row["image"]) // [ratio, ratio, 1])
        window = tf.concat([start[:2], size[:2]], 0)
        pixels = tf.io.decode_and_crop_jpeg(row["image"], window, channels=3, ratio=ratio)
        # Flipping bytes is quicker than flipping floats.
        pixels = tf.image.random_flip_left_right(tf.cast(tf.image.resize(pixels, (SIDE, SIDE)), tf.uint8))
        return row | {"image": finish(pixels) if finish else pixels}

    rows = (
        tf_records(folder, parallel, block=1).shuffle(SHUFFLE, seed=0).map(decoded, calls or tf.data.AUTOTUNE)
    )
    return rows.batch(batch).prefetch(tf.data.AUTOTUNE).__iter__


def random_box(height, width):
    """The top, left, height and width of a random resized crop."""
    for _ in range(10):
        area, ratio = height * width * random.uniform(*SCALE), math.exp(random.uniform(*map(math.log, RATIO)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            break
    rows, columns = min(rows, height), min(columns, width)
    return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns


class PillowFiles:
    """With `draft`, libjpeg decodes at the smallest scale that leaves the crop its 224 pixels."""

    def __init__(self, folder, draft):
        self.paths, self.draft = sorted(folder.glob("*.jpg")), draft

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(self.paths[index])
        width, (top, left, rows, columns) = image.width, random_box(image.height, image.width)
        if self.draft:
            image.draft("RGB", [math.ceil(side * SIDE / min(rows, columns)) for side in image.size])
        edges = np.array([left, top, left + columns, top + rows]) * image.width // width
        image = image.crop(edges.tolist()).resize((SIDE, SIDE), Image.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.FLIP_LEFT_RIGHT)
        return {"image": np.array(image), "label": int(self.paths[index].stem)}


def dataloader(folder, batch, draft=False, **options):
    from torch.utils.data import DataLoader

    return DataLoader(
        PillowFiles(folder, draft), batch, True, num_workers=CORES, persistent_workers=True, **options
    )


def dataloader_side(folder, batch, draft=False):
    return dataloader(folder, batch, draft).__iter__


def infeed_cuda_side(folder, decoder):
    import infeed

    loader = infeed.distribute(infeed_dataset(folder, 256, decoder=decoder), DEVICE, tail="ragged").batches()
    if decoder == "cpu":
        return lambda: until_on_gpu(loader)
    return lambda: until_on_gpu(
        each | {"image": infeed.image.on_device(each["image"], DEVICE)} for each in loader
    )


def dataloader_cuda_side(folder):
    loader = dataloader(folder, 256, pin_memory=True)
    return lambda: until_on_gpu(
        {key: each[key].to(DEVICE, non_blocking=True) for key in each} for each in loader
    )


def checksum(batch):
    """The crops are random, so only the labels and the shapes can agree."""
    return sum(map(int, batch["label"])) + math.prod(batch["image"].shape)


def _sides(batch):
    return {
        "infeed": partial(infeed_side, batch=batch),
        "tf.data: sequential interleave": partial(tf_side, batch=batch, parallel=False),
        "tf.data: parallel interleave": partial(tf_side, batch=batch, parallel=True),
        # AUTOTUNE can settle on too few threads in epochs this short.
        "tf.data: fixed parallelism": partial(tf_side, batch=batch, parallel=False, calls=2 * CORES),
    }


IMAGES = Workload(
    name="images",
    data="images",
    make=make,
    sides=_sides(64) | {"DataLoader: Pillow": partial(dataloader_side, batch=64)},
    rows=lambda batch: batch["label"].shape[0],
    checksum=checksum,
    against=("tf.data", "DataLoader"),
    required=1.1,
)
_NVJPEG_SIDE = {"infeed: nvjpeg": partial(infeed_cuda_side, decoder="nvjpeg")}

WORKLOADS = [
    IMAGES,
    replace(
        IMAGES,
        name="images-12mp",
        data="images-12mp",
        make=partial(make, photos=large_photos, rows=64),
        sides=_sides(8)
        | {
            # The largest fixed ratio that leaves the smallest crop 224 pixels. It suits one photo size only.
            "tf.data: ratio=4": partial(tf_side, batch=8, parallel=False, ratio=4, calls=2 * CORES),
            "DataLoader: Pillow, draft": partial(dataloader_side, batch=8, draft=True),
        },
        required=2,
    ),
    replace(
        IMAGES,
        name="images-gpu",
        data="images-gpu",
        make=partial(make, rows=16_384),
        sides={
            "infeed": partial(infeed_cuda_side, decoder="cpu"),
            "DataLoader: Pillow": dataloader_cuda_side,
        }
        | (_NVJPEG_SIDE if importlib.util.find_spec("torchcodec") else {}),
        against=("DataLoader",),
        required=2,
        unavailable=no_gpu,
    ),
]
