"""The image recipes that people train with, against tf.data, DALI and torchvision."""

import copyreg
import itertools
import math
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads import arrays, images
from benchmarks.workloads.images import CORES, RATIO, SCALE, SIDE

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AS_FLOATS = {"normalize": (MEAN, STD), "channels_first": True}
BATCH, CIFAR_BATCH, CIFAR_PADDING = 64, 128, 4
# An epoch of cached images passes over them this often, so that it lasts long enough to time.
PASSES, SHORT_SIDE = 8, 256


def torchvision():
    """Its native operators do not load beside every build of torch, and its transforms need none."""
    with mock.patch("torch.library.register_fake", lambda *_, **__: lambda function: function):
        import torchvision.transforms.v2
    return torchvision


def _photos(folder):
    paths = sorted(folder.glob("*.jpg"))
    return paths, [int(path.stem) for path in paths]


def infeed_recipe(folder, augments):
    import infeed

    augment = [infeed.image.RandAugment(2, 9)] * augments
    return images.infeed_dataset(folder, BATCH, augment=augment, **AS_FLOATS).__iter__


def infeed_cifar(folder):
    import infeed

    rows = infeed.Dataset.from_tensor_slices(_cifar(folder)).shuffle(seed=0)
    rows = rows.transform_image("image", size=32, crop=infeed.RandomCrop(CIFAR_PADDING), flip=True, **AS_FLOATS)
    return rows.batch(CIFAR_BATCH).__iter__


def infeed_cached(folder):
    import infeed

    rows = images.infeed_rows(folder).decode_image("image", short_side=SHORT_SIDE).cache().shuffle(seed=0)
    rows = rows.transform_image("image", size=SIDE, crop=infeed.RandomResizedCrop(SCALE, RATIO), flip=True)
    return rows.repeat(PASSES).batch(BATCH).__iter__


def _cifar(folder):
    return dict(zip(("image", "label"), arrays.load(folder), strict=True))


def _tf_floats(pixels):
    """For one image or a batch."""
    import tensorflow as tf

    factor, term = 1 / (255 * np.float32(STD)), -np.float32(MEAN) / np.float32(STD)
    # Broadcasting over planes is much faster than over a last axis of three.
    planes = tf.experimental.numpy.moveaxis(pixels, -1, -3)
    return tf.cast(planes, tf.float32) * factor[:, None, None] + term[:, None, None]


def tf_cifar(folder, batches_first, calls=None):
    import tensorflow as tf

    margins, places = [[CIFAR_PADDING] * 2] * 2 + [[0, 0]], 2 * CIFAR_PADDING + 1

    def each_image(row):
        pixels = tf.image.random_crop(tf.pad(row["image"], margins), (32, 32, 3))
        return row | {"image": tf.image.random_flip_left_right(pixels)}

    def each_batch(rows):
        count = CIFAR_BATCH
        down, across = (tf.random.uniform((count, 1), 0, places, tf.int32) + tf.range(32) for _ in range(2))
        across = tf.where(tf.random.uniform((count, 1)) < 0.5, across[:, ::-1], across)
        planes = tf.gather(tf.pad(rows["image"], [[0, 0], *margins]), down, axis=1, batch_dims=1)
        return rows | {"image": _tf_floats(tf.gather(planes, across, axis=2, batch_dims=1))}

    data, calls = _cifar(folder), calls or tf.data.AUTOTUNE
    rows = tf.data.Dataset.from_tensor_slices(data).shuffle(len(data["label"]), seed=0)
    if batches_first:
        return (
            rows.batch(CIFAR_BATCH, drop_remainder=True)
            .map(each_batch, calls)
            .prefetch(tf.data.AUTOTUNE)
            .__iter__
        )
    batches = rows.map(each_image, calls).batch(CIFAR_BATCH)
    return (
        batches.map(lambda b: b | {"image": _tf_floats(b["image"])}, calls).prefetch(tf.data.AUTOTUNE).__iter__
    )


def tf_cached(folder, calls=None):
    import tensorflow as tf

    def shrunk(row):
        pixels = tf.io.decode_jpeg(row["image"], channels=3)
        size = tf.shape(pixels)[:2]
        pixels = tf.image.resize(pixels, size * SHORT_SIDE // tf.reduce_min(size), antialias=True)
        return row | {"image": tf.saturate_cast(pixels, tf.uint8)}

    def cropped(row):
        pixels = tf.slice(row["image"], *images.tf_box(tf.shape(row["image"])))
        pixels = tf.cast(tf.image.resize(tf.ensure_shape(pixels, (None, None, 3)), (SIDE, SIDE)), tf.uint8)
        return row | {"image": tf.image.random_flip_left_right(pixels)}

    rows = images.tf_records(folder, False, block=1).map(images.tf_parsed).map(shrunk, CORES).cache()
    rows = rows.shuffle(len(_photos(folder)[0]), seed=0).repeat(PASSES).map(cropped, calls or tf.data.AUTOTUNE)
    return rows.batch(BATCH).prefetch(tf.data.AUTOTUNE).__iter__


class Transformed:
    """A torch dataset of `transform(item)` and a label."""

    def __init__(self, items, labels, transform):
        self.items, self.labels, self.transform = items, labels, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return {"image": self.transform(self.items[index]), "label": self.labels[index]}


def _loader(items, labels, steps, batch):
    dataset = Transformed(items, labels, torchvision().transforms.Compose(steps))
    return arrays.data_loader(dataset, True, batch_size=batch, shuffle=True).__iter__


def _torch_floats(T):
    import torch

    return [T.ToDtype(torch.float32, scale=True), T.Normalize(MEAN, STD, inplace=True)]


def loader_recipe(folder, augments, on_tensors):
    """torchvision advises `uint8` tensors, but some of its operations are faster on PIL images."""
    T = torchvision().transforms.v2
    steps = [
        T.RandomResizedCrop(SIDE, SCALE, RATIO),
        T.RandomHorizontalFlip(),
        *[T.RandAugment(2, 9)] * augments,
    ]
    steps = [T.PILToTensor(), *steps] if on_tensors else [*steps, T.PILToTensor()]
    return _loader(
        *_photos(folder), [torchvision().datasets.folder.pil_loader, *steps, *_torch_floats(T)], BATCH
    )


def loader_cifar(folder):
    import torch

    T, (pixels, labels) = torchvision().transforms.v2, arrays.load(folder)
    steps = [T.RandomCrop(32, CIFAR_PADDING), T.RandomHorizontalFlip(), *_torch_floats(T)]
    return _loader(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), labels, steps, CIFAR_BATCH)


def loader_cached(folder):
    """The tensors keep their channels last in memory, which torch resizes fastest."""
    vision, (paths, labels) = torchvision(), _photos(folder)
    T = vision.transforms.v2
    cache = [T.PILToTensor()(T.Resize(SHORT_SIDE)(vision.datasets.folder.pil_loader(path))) for path in paths]
    steps = [T.RandomResizedCrop(SIDE, SCALE, RATIO), T.RandomHorizontalFlip()]
    return _loader(cache * PASSES, labels * PASSES, steps, BATCH)


def _dali(graph, batch, rows):
    from nvidia.dali import pipeline_def

    pipeline = pipeline_def(
        graph, enable_conditionals=True, batch_size=batch, num_threads=CORES, device_id=None
    )()
    pipeline.build()

    def epoch():
        for _ in range(rows // batch):
            pixels, labels = pipeline.run()
            yield {"image": pixels.as_tensor(), "label": labels.as_array().ravel()}

    return epoch


def _dali_floats(pixels):
    from nvidia.dali import fn

    mean, std = ([255 * each for each in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(pixels, mean=mean, std=std, mirror=fn.random.coin_flip())


def dali_recipe(folder, augments):
    from nvidia.dali import fn
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    paths, labels = _photos(folder)

    def graph():
        files, label = fn.readers.file(files=list(map(str, paths)), labels=labels, shuffle_after_epoch=True)
        pixels = fn.decoders.image_random_crop(files, random_area=SCALE, random_aspect_ratio=RATIO)
        pixels = fn.resize(pixels, size=(SIDE, SIDE))
        return _dali_floats(rand_augment(pixels, 2, 9, shape=(SIDE, SIDE)) if augments else pixels), label

    return _dali(graph, BATCH, len(paths))


def dali_cifar(folder):
    from nvidia.dali import fn, types

    (pixels, labels), rng = arrays.load(folder), np.random.default_rng(0)

    def batches():
        while True:
            yield from (
                (pixels[rows], labels[rows]) for rows in rng.permutation(len(labels)).reshape(-1, CIFAR_BATCH)
            )

    def graph():
        image, label = fn.external_source(batches, num_outputs=2, layout=["HWC", ""])
        corner = fn.random.uniform(values=list(range(-CIFAR_PADDING, CIFAR_PADDING + 1)), shape=2)
        corner = fn.cast(corner, dtype=types.INT32)
        image = fn.slice(image, start=corner, shape=(32, 32), axes=(0, 1), out_of_bounds_policy="pad")
        return _dali_floats(image), label

    return _dali(graph, CIFAR_BATCH, len(labels))


def make_classes(folder, rng, rows=1024, classes=10):
    from PIL import Image

    for number, (pixels, options) in enumerate(itertools.islice(images.small_photos(rng), rows)):
        (own := folder / f"class-{rng.integers(classes)}").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(own / f"{number}.jpg", **options)


def _image_folder(folder):
    """As in torch's ImageNet example."""
    T = torchvision().transforms
    steps = [T.RandomResizedCrop(SIDE), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    return torchvision().datasets.ImageFolder(folder, T.Compose(steps))


def _blank_image_folder():
    return object.__new__(torchvision().datasets.ImageFolder)


def infeed_port(folder):
    import infeed

    # DataLoader forks, but infeed's workers start afresh, and must import torchvision in the same way.
    copyreg.pickle(torchvision().datasets.ImageFolder, lambda dataset: (_blank_image_folder, (), vars(dataset)))
    return infeed.Dataset.from_sequence(_image_folder(folder), infeed.AUTOTUNE).shuffle().batch(BATCH).__iter__


def infeed_folder(folder):
    import infeed

    rows = infeed.ImageFolderDataset(folder).shuffle()
    rows = rows.decode_image("image", size=SIDE, crop=infeed.RandomResizedCrop(), flip=True, **AS_FLOATS)
    return lambda: ((batch["image"], batch["label"]) for batch in rows.batch(BATCH))


def loader_port(folder, workers):
    return arrays.data_loader(_image_folder(folder), workers, batch_size=BATCH, shuffle=True).__iter__


def checksum(batch):
    """The crops are random, so only the labels and the sizes can agree. DALI's `shape` is a method."""
    pixels, labels = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch
    return int(np.sum(np.asarray(labels))) + math.prod(
        pixels.shape() if callable(pixels.shape) else pixels.shape
    )


def _recipe_sides(augments):
    return {
        "infeed": partial(infeed_recipe, augments=augments),
        "DataLoader: PIL images": partial(loader_recipe, augments=augments, on_tensors=False),
        "DataLoader: tensors": partial(loader_recipe, augments=augments, on_tensors=True),
        "DALI": partial(dali_recipe, augments=augments),
    }


_TF_RECIPE = partial(images.tf_side, batch=BATCH, parallel=False, finish=_tf_floats)
RECIPE = replace(
    images.IMAGES,
    name="recipe",
    sides=_recipe_sides(False)
    | {"tf.data: AUTOTUNE": _TF_RECIPE, "tf.data: fixed parallelism": partial(_TF_RECIPE, calls=2 * CORES)},
    checksum=checksum,
    against=("tf.data", "DataLoader", "DALI"),
    required=1.6,
)
WORKLOADS: list[Workload] = [
    RECIPE,
    # tf.data has no RandAugment.
    replace(RECIPE, name="randaugment", sides=_recipe_sides(True), required=2.2),
    replace(
        RECIPE,
        name="cifar",
        data="cifar",
        make=partial(arrays.make, rows=400 * CIFAR_BATCH, shape=(32, 32, 3)),
        sides={
            "infeed": infeed_cifar,
            "tf.data: each image": partial(tf_cifar, batches_first=False),
            "tf.data: each batch": partial(tf_cifar, batches_first=True, calls=2 * CORES),
            "DataLoader": loader_cifar,
            "DALI": dali_cifar,
        },
        required=10,
    ),
    replace(
        RECIPE,
        name="cached",
        sides={
            "infeed": infeed_cached,
            "tf.data: AUTOTUNE": tf_cached,
            "tf.data: fixed parallelism": partial(tf_cached, calls=2 * CORES),
            "DataLoader": loader_cached,
        },
        required=2,
    ),
    replace(
        RECIPE,
        name="port",
        data="image-classes",
        make=make_classes,
        sides={
            "infeed": infeed_port,
            "infeed: ImageFolderDataset": infeed_folder,
            "DataLoader: no workers": partial(loader_port, workers=False),
            "DataLoader: workers": partial(loader_port, workers=True),
        },
        rows=lambda batch: batch[1].shape[0],
        required=1.1,
    ),
]
