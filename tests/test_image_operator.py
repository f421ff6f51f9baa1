import sys
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
from helpers import assert_resumes_everywhere, block_sizes, message, outcomes, plain
from pictures import encoded, gap, photo, upright

import infeed
from infeed import CenterCrop, DataLossError, Dataset, RandomResizedCrop, TensorSpec
from infeed.block import kernels
from infeed.extend.testing import LENGTH, Case, Contract
from infeed.formats.images import node, nvjpeg
from infeed.image import decode, on_device

FILES = [encoded(photo(20 + i, 30 - i, i), ("JPEG", "JPEG", "PNG")[i % 3], i % 9) for i in range(LENGTH)]
RANDOM = {"size": (6, 5), "crop": RandomResizedCrop(), "flip": True}
Pair = namedtuple("Pair", "label image")


def labelled(files=FILES):
    return Dataset.from_tensor_slices({"label": np.arange(len(files)), "image": files})


def _case(**options):
    return Case(
        lambda numbers: numbers.map(lambda i: (i, FILES[i])).decode_image(1, **options),
        lambda numbers: [(i, decode(FILES[i], **options)) for i in numbers],
    )


class TestContract(Contract):
    @pytest.fixture(params=[{}, {"size": (4, 3), "crop": CenterCrop()}], ids=["whole", "resized"])
    def case(self, request):
        return _case(**request.param)


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda image: image, None),
        (lambda image: (np.int64(1), image), 1),
        (lambda image: Pair(np.int64(1), image), "image"),
        (lambda image: {"a": (b"x", b"y"), "image": {"path": "p", "bytes": image}}, ("image", "bytes")),
    ],
)
def test_only_the_named_field_changes(build, key):
    (row,) = Dataset.from_tensors(build(FILES[0])).decode_image(key)
    assert plain(row) == plain(build(decode(FILES[0])))


def test_spec():
    assert labelled().decode_image("image").element_spec["image"] == TensorSpec((None, None, 3), "uint8")
    batches = labelled().decode_image("image", size=(4, 5)).batch(2, drop_remainder=True)
    assert batches.element_spec["image"] == TensorSpec((2, 4, 5, 3), "uint8")


@pytest.mark.parametrize(
    ("key", "options", "text"),
    [
        ("jpg", {}, r"no image at key 'jpg'.*\['image'\]"),
        (None, {}, "key must lead to the image"),
        ("image", {"decoder": "cuda"}, "'cpu' or 'nvjpeg'"),
        ("image", {"decoder": "nvjpeg"}, "needs a size"),
        ("image", {"decoder": "nvjpeg", "size": 4, "channels_first": True}, "takes only size"),
        ("image", {"mode": "L", "normalize": ([0, 0, 0], 1)}, "3 values, but the image has 1"),
    ],
)
def test_bad_arguments_are_refused_when_the_pipeline_is_built(key, options, text):
    with pytest.raises(ValueError, match=text):
        labelled().decode_image(key, **options)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ModuleNotFoundError, match=r"infeed\[images\]"):
        labelled().decode_image("image")


def test_decoding_after_a_batch_is_explained():
    with pytest.raises(TypeError, match="decode before you batch"):
        list(labelled().batch(2).decode_image("image"))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("rows", [1, 3, 100])
def test_a_bad_image_fails_at_its_row_and_takes_no_other(size, rows):
    files = [*FILES, FILES[0][:-30], FILES[1], b"text", b"", FILES[2], FILES[2][:99]]
    good = {
        i: plain({"label": np.int64(i), "image": decode(files[i], size=size)}) for i in [*range(11), 12, 15]
    }
    errors = {11: DataLossError, 13: ValueError, 14: ValueError, 16: DataLossError}
    dataset = labelled(files).decode_image("image", size=size, name="photos")
    with block_sizes(rows):
        assert outcomes(iter(dataset)) == [(good | errors)[i] for i in range(len(files))]
        assert outcomes(iter(dataset.ignore_errors(False))) == list(good.values())
    with pytest.raises(DataLossError) as caught:
        list(dataset)
    assert "decode_image 'photos'" in message(caught.value) and "11" in message(caught.value)


@pytest.mark.parametrize("shape", [(24, 40), (300, 400)], ids=["small", "large"])
def test_jpegs_with_one_header_give_what_each_gives_alone(shape):
    files = [encoded(photo(*shape, seed), quality=98) for seed in range(12)]
    # libjpeg reads the first, and refuses the second.
    files[3], files[7] = files[3][:-2] + b"spare bytes!\xff\xd9", files[7][:900] + b"\xff\xd9"
    expected = [DataLossError if i == 7 else decode(files[i], size=9) for i in range(len(files))]
    records = Dataset.from_tensor_slices([infeed.encode_example({"jpg": file}) for file in files])
    rows = records.parse_example({"jpg": infeed.FixedLenFeature((), "bytes")}).decode_image("jpg", size=9)
    assert outcomes(iter(rows)) == plain(
        [each if each is DataLossError else {"jpg": each} for each in expected]
    )


def test_unchanged_images_of_several_kinds_share_a_block():
    files = [encoded(photo().convert(mode), "PNG") for mode in ("RGB", "L", "I;16", "RGB", "RGBA", "RGB")] * 3
    rows = Dataset.from_tensor_slices(files).decode_image(size=5, mode="unchanged")
    assert plain(list(rows)) == plain([decode(file, size=5, mode="unchanged") for file in files])


@pytest.mark.parametrize("rows", [3, 5, 100])
def test_images_are_written_straight_into_their_batches(rows, monkeypatch):
    files = [encoded(photo(seed=i), ("JPEG", "JPEG", "PNG")[i % 3], i % 4) for i in range(19)]
    expected = np.array([decode(file, size=120) for file in files])
    decoded = Dataset.from_tensor_slices(files).decode_image(size=120)
    transformed = Dataset.from_tensor_slices(expected).transform_image(size=120)
    monkeypatch.setattr(kernels, "pad", None)
    monkeypatch.setattr(node, "_PATIENCE", 1e9)
    with block_sizes(rows):
        for dataset in (decoded, transformed):
            batches = list(dataset.batch(8))
            assert plain(batches) == plain([expected[:8], expected[8:16], expected[16:]])


def test_batches_stay_right_around_bad_images_and_when_read_by_index():
    files = [b"bad" if i % 5 == 2 else encoded(photo(seed=i)) for i in range(20)]
    good = np.array([decode(file, size=120) for file in files if file != b"bad"])
    rows = Dataset.from_tensor_slices(files).decode_image(size=120)
    with block_sizes(3):
        found = [each for each in outcomes(iter(rows.batch(8))) if each is not ValueError]
        assert found == plain([good[:8], good[8:]])
        pairs = Dataset.zip(Dataset.range(16), Dataset.from_tensor_slices(good).transform_image(size=120))
        for numbers, images in list(pairs.shuffle(seed=0).batch(8)):
            assert np.array_equal(images, good[numbers])


def test_a_lack_of_memory_never_gives_an_unfinished_image(monkeypatch):
    def render(*arguments):
        monkeypatch.undo()
        raise MemoryError

    rows = Dataset.from_tensor_slices([encoded(photo(150, 150))] * 4).decode_image(size=4)
    monkeypatch.setattr(node.DecodeImage, "first_task_rows", lambda *_: 4)
    monkeypatch.setattr("infeed.formats.images.kernels.render", render)
    with pytest.raises(MemoryError):
        next(iter(rows))


@pytest.mark.parametrize(
    "options", [{}, {"short_side": 9}, {"crop": CenterCrop(0.5)}, {"mode": "L", "size": 9}]
)
def test_plain_and_unusual_files_share_a_block(options):
    files = [
        *FILES,
        encoded(photo(200, 150)),
        encoded(photo().convert("CMYK")),
        encoded(photo().convert("L")),
    ] * 3
    rows = Dataset.from_tensor_slices(files).decode_image(**options)
    assert plain(list(rows)) == plain([decode(file, **options) for file in files])


def test_rows_with_different_fields():
    rows = [{"jpg": FILES[0]}, {"png": FILES[2]}, {"jpg": FILES[1], "txt": b"a"}, {"jpg": None}] * 4
    expected = [
        {"jpg": decode(FILES[0], size=3)},
        ValueError,
        {"jpg": decode(FILES[1], size=3), "txt": b"a"},
        TypeError,
    ]
    assert outcomes(iter(Dataset.from_sequence(rows).decode_image("jpg", size=3))) == plain(expected * 4)


def test_randomness_belongs_to_the_seed_the_epoch_and_the_row():
    def images(seed=0, epoch=0, then=lambda rows: rows, **options):
        rows = then(labelled([encoded(photo())] * 12).decode_image("image", seed=seed, **RANDOM, **options))
        return {int(row["label"]): row["image"].tobytes() for row in rows.iterator(epoch)}

    first = images()
    assert len({*first.values(), *images(seed=1).values(), *images(epoch=1).values()}) == 36
    assert images(num_parallel_calls=None) == images(executor="processes", num_parallel_calls=1) == first
    assert images(then=lambda rows: rows.shuffle(5, seed=3).shard(3, 1)).items() <= first.items()
    with block_sizes(1):
        assert images() == first


def test_each_epoch_flips_about_half():
    dataset, pixels = (
        Dataset.from_tensors(FILES[0]).repeat(200).decode_image(flip=True, seed=0),
        decode(FILES[0]),
    )
    epochs = [[np.array_equal(row, pixels[:, ::-1]) for row in dataset] for _ in range(2)]
    assert epochs[0] != epochs[1] and all(70 < sum(flips) < 130 for flips in epochs)


def test_an_unseeded_decode_resumes():
    assert_resumes_everywhere(lambda: labelled().decode_image("image", **RANDOM).batch(3))


def test_a_fixed_decode_is_not_unseeded():
    dataset = labelled().decode_image("image", size=4, crop=CenterCrop())
    assert dataset.plan.auto_seed is None
    assert labelled().decode_image("image", flip=True).plan.auto_seed is not None
    loaders = [infeed.distribute(dataset.batch(4), num_workers=2, worker_index=index) for index in range(2)]
    labels = [step.batch["label"][step.mask] for steps in zip(*loaders, strict=True) for step in steps]
    assert np.concatenate(labels).tolist() == list(range(LENGTH))


def _check_against_the_cpu_decoder(device, interpolation, mean):
    files = [encoded(photo(seed=i), orientation=i, subsampling=0) for i in range(1, 9)]
    files += [encoded(photo().convert(mode)) for mode in ("L", "CMYK")]
    files += [encoded(photo(), "PNG", 6), encoded(photo(), progressive=True), files[0][:-99]]
    options = RANDOM | {"size": (41, 37), "interpolation": interpolation, "seed": 0}
    loaders = [
        infeed.distribute(
            labelled(files).decode_image("image", decoder=decoder, **options).ignore_errors(False).batch(7),
            device,
        )
        for decoder in ("cpu", "nvjpeg")
    ]
    for expected, step in zip(*loaders, strict=True):
        images = on_device(step.batch["image"], step.mask.device)
        assert images.device == step.mask.device and images.is_contiguous()
        assert torch.equal(step.batch["label"], expected.batch["label"])
        assert gap(images.cpu().numpy(), expected.batch["image"].cpu()).mean(axis=(1, 2, 3)).max() < mean


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_nvjpeg_rows_match_the_cpu_decoders_with_a_stand_in_for_the_gpu(interpolation, monkeypatch):
    calls = []

    def decode_jpeg(sources, *, mode, device):
        calls.append(len(sources))
        # As TorchCodec does, it obeys the EXIF orientation and puts the channels first.
        return [torch.from_numpy(np.array(upright(each))).permute(2, 0, 1) for each in sources]

    monkeypatch.setitem(sys.modules, "torchcodec.decoders", types.SimpleNamespace(decode_jpeg=decode_jpeg))
    monkeypatch.setattr(nvjpeg, "GROUP_PIXELS", 4 * 60 * 84)
    _check_against_the_cpu_decoder("cpu", interpolation, mean=0.5)
    assert calls[:2] == [4, 3] and len(calls) == 3
    assert len(on_device([], "cpu")) == 0
    with pytest.raises(TypeError, match="decoder='nvjpeg'"):
        on_device(FILES, "cpu")


@pytest.mark.parametrize(("interpolation", "most"), [("bilinear", 94), ("bicubic", 47)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_an_image_that_cuda_could_not_shrink_enough_is_decoded_on_the_cpu(interpolation, most, orientation):
    """torch's kernel takes 65 floats of 48 KiB for each tap of the filter, which allows for `most`."""
    sides = [2 * most + 2, 3 * most // 2]
    files = [
        encoded(photo().resize((20, side) if orientation == 1 else (side, 20)), orientation=orientation)
        for side in sides
    ]
    options = {"size": (2, 10), "interpolation": interpolation}
    tall, ordinary = Dataset.from_tensor_slices(files).decode_image(decoder="nvjpeg", **options)
    assert np.array_equal(tall.content, next(iter(Dataset.from_tensors(files[0]).decode_image(**options))))
    assert isinstance(ordinary.content, bytes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="nvJPEG needs a CUDA device")
def test_nvjpeg_on_a_gpu():
    pytest.importorskip("torchcodec", reason="nvJPEG needs the nvjpeg extra")
    _check_against_the_cpu_decoder("cuda", "bilinear", mean=2)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (lambda: {"size": 32, "crop": infeed.RandomCrop(32)}, "first argument is the padding"),
        (lambda: {"size": 32, "crop": infeed.RandomResizedCrop}, r"write RandomResizedCrop\(\)"),
        (lambda: {"augment": [infeed.image.RandAugment]}, r"write RandAugment\(\)"),
        (lambda: {"crop": infeed.CenterCrop(224)}, "goes in size="),
        (lambda: {"crop": infeed.RandomResizedCrop(224)}, "goes in size="),
        (lambda: {"normalize": ((123, 116, 103), (58, 57, 57))}, "by 255"),
        (lambda: {"normalize": ((0.5,) * 3, (0.2,) * 3)}, "if it is a mask"),
    ],
)
def test_habits_from_torchvision_get_advice(arguments, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        Dataset.from_tensor_slices(np.zeros((8, 32, 32), np.uint8)).transform_image(**arguments())


def test_a_batch_of_grey_images_is_not_taken_for_one_image():
    with pytest.raises(ValueError, match="transform before you batch"):
        Dataset.from_tensor_slices(np.zeros((8, 32, 32), np.uint8)).batch(8).prefetch().transform_image(size=28)
