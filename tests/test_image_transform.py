"""The crops, augmentations and layouts of `transform_image` and `decode_image`, against torchvision's."""

import itertools
from collections import Counter, OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_resumes_everywhere, block_sizes, outcomes, plain
from pictures import encoded, gap, import_torchvision, photo, random_box, upright
from PIL import Image

from infeed import CenterCrop, Dataset, RandomCrop, RandomResizedCrop, TensorSpec
from infeed.block.block import Block
from infeed.block.origins import KEY, new_origins
from infeed.extend.testing import LENGTH, Case, Contract
from infeed.formats.images import scan
from infeed.formats.images.rendering import draws_of
from infeed.image import ColorJitter, RandAugment, RandomErasing, TrivialAugmentWide, decode
from infeed.ops.map.random_map import row_generators

torchvision = import_torchvision()
T, F = torchvision.transforms.v2, torchvision.transforms.v2.functional
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Short of the full range, so that stretching the contrast changes it.
PHOTO = photo(41, 50).point(lambda value: 20 + value * 3 // 4)
PIXELS = np.asarray(PHOTO)
LABELS = {"interpolation": {"mask": "nearest"}}


def copies(image, count=1, seed=0, **options):
    """What becomes of `count` copies of an image."""
    rows = Dataset.from_tensors(np.asarray(image)).repeat(count).transform_image(seed=seed, **options)
    return next(iter(rows.batch(count)))


def one(image, **options):
    return next(iter(Dataset.from_sequence([image]).transform_image(**options)))


def coordinates(height, width):
    """An image whose pixels say where they are, counted from 1."""
    return np.moveaxis(np.indices((height, width), np.int16) + 1, 0, 2).copy()


def nearest(found, candidates):
    """For each image, the number of the closest candidate, and the differences from it."""
    differences = np.abs(found[:, None].astype(np.int16) - np.array(candidates))
    closest = differences.reshape(len(found), len(candidates), -1).sum(axis=2).argmin(axis=1)
    return closest, differences[np.arange(len(found)), closest]


def assert_even(values, count):
    """There are `count` values, each within five standard deviations of its share."""
    counts, expected = Counter(values), len(values) / count
    assert len(counts) == count and all(abs(each - expected) < 5 * expected**0.5 for each in counts.values())


class TestContract(Contract):
    @pytest.fixture(params=[{"short_side": 5}, {"size": 4, "dtype": "float32"}], ids=["ragged", "dense"])
    def case(self, request):
        images = [photo(9 + i, 20 - i, i) for i in range(LENGTH)]
        arrays, expected = map(np.asarray, images), [decode(encoded(i, "PNG"), **request.param) for i in images]
        arrays = list(arrays)
        return Case(
            lambda numbers: numbers.map(lambda i: (i, arrays[i])).transform_image(1, **request.param),
            lambda numbers: [(i, expected[i]) for i in numbers],
        )


@pytest.mark.parametrize("shape", [(61, 90), (90, 61), (33, 33), (20, 23), (200, 47)])
@pytest.mark.parametrize(
    ("options", "transforms"),
    [
        ({"short_side": 32}, [T.Resize(32)]),
        ({"size": 28, "crop": CenterCrop()}, [T.Resize(32), T.CenterCrop(28)]),
        ({"size": 37, "crop": CenterCrop(0.95)}, [T.Resize(39), T.CenterCrop(37)]),
        ({"size": (9, 20), "short_side": 29, "crop": CenterCrop()}, [T.Resize(29), T.CenterCrop((9, 20))]),
        ({"size": (32, 27), "short_side": 24, "crop": CenterCrop()}, [T.Resize(24), T.CenterCrop((32, 27))]),
    ],
    ids=range(5),
)
def test_resizing_and_centre_crops_take_torchvisions_pixels(shape, options, transforms, monkeypatch):
    monkeypatch.setattr(scan, "FEW_PIXELS", 0)
    assert gap(one(np.asarray(photo(*shape)), **options), T.Compose(transforms)(photo(*shape))).max() <= 1
    for orientation in range(1, 9):
        data = encoded(photo(*shape), orientation=orientation)
        assert gap(decode(data, **options), T.Compose(transforms)(upright(data))).max() <= 1


@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos"])
def test_a_window_is_that_part_of_the_resized_picture(interpolation):
    data, options = encoded(photo(200, 600)), {"short_side": 90, "interpolation": interpolation}
    expected = decode(data, **options)[35:55, 125:145]
    assert gap(decode(data, size=20, crop=CenterCrop(), **options), expected).max() <= 1


def test_a_centre_crop_that_is_not_square_stretches_nothing():
    found = one(coordinates(100, 100), size=(10, 20), crop=CenterCrop(1), interpolation="nearest")
    assert (found[0, 0].tolist(), found[-1, -1].tolist()) == ([28, 3], [73, 98])


def test_rows_draw_what_their_generators_would():
    origins = new_origins(0, range(5), -(2**62))
    expected = [rng.random(44) for rng in row_generators(-7, Block.of_rows([0] * 5, origins))]
    assert np.array_equal(draws_of(-7, origins[:, KEY], 41), expected)


@pytest.mark.parametrize("shape", [(30, 40), (3, 200)])
def test_decode_uses_only_the_draws_that_it_needs(shape):
    own, other, crop = np.random.default_rng(0), np.random.default_rng(0), RandomResizedCrop((0.7, 1))
    for _ in range(20):
        top, left, bottom, right = random_box(crop, shape, other)
        expected = np.asarray(photo(*shape))[top:bottom, left:right][:, :: -1 if other.random() < 0.5 else 1]
        assert np.array_equal(decode(encoded(photo(*shape), "PNG"), crop=crop, flip=True, rng=own), expected)


def test_random_boxes_are_spread_as_torchvisions():
    scale, ratio, image = (0.1, 0.9), (0.5, 2), coordinates(60, 80)
    rows = (
        Dataset.from_tensors(image).repeat(3000).transform_image(crop=RandomResizedCrop(scale, ratio), seed=0)
    )
    found = np.array([(*row[0, 0] - 1, *row.shape[:2]) for row in rows])
    torch.manual_seed(0)
    theirs = T.RandomResizedCrop(1, scale, ratio)
    expected = np.array([list(theirs.make_params([photo(60, 80)]).values()) for _ in range(3000)])
    shares = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert np.abs(np.quantile(found, shares, axis=0) - np.quantile(expected, shares, axis=0)).max() <= 2
    assert (*found[:, :2].min(axis=0), *(found[:, :2] + found[:, 2:]).max(axis=0)) == (0, 0, 60, 80)


@pytest.mark.parametrize("short_side", [None, 6])
@pytest.mark.parametrize(
    ("size", "arguments", "padding"),
    [
        ((5, 6), {}, 0),
        ((6, 8), {"padding": 2, "fill": (9, 8, 7)}, 2),
        ((6, 8), {"padding": (1, 2), "padding_mode": "edge"}, [1, 2]),
        ((6, 8), {"padding": (3, 0, 1, 2), "padding_mode": "reflect"}, [3, 0, 1, 2]),
        ((3, 8), {"padding": 2, "padding_mode": "symmetric"}, 2),
        ((11, 7), {"padding": 1, "pad_if_needed": True, "fill": 5}, None),
    ],
    ids=range(6),
)
def test_random_crops_are_all_the_windows_of_torchvisions_padding(size, arguments, padding, short_side):
    image = photo(7, 10)
    resized = Image.fromarray(one(image, short_side=short_side))
    padding = [1, 10 - resized.height] if padding is None else padding
    padded = F.pad(resized, padding, arguments.get("fill", 0), arguments.get("padding_mode", "constant"))
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(padded), (*size, 3)).reshape(-1, *size, 3)
    expected = Counter(each.tobytes() for each in [*windows, *windows[:, :, ::-1]])
    options = {"size": size, "short_side": short_side, "crop": RandomCrop(**arguments), "flip": True}
    found = Counter(each.tobytes() for each in copies(image, 100 * len(windows), **options))
    assert found.keys() == expected.keys()
    assert all(abs(found[key] / count - 50) < 5 * 50**0.5 for key, count in expected.items())
    # A file gives such windows too, however it is stored.
    stored = encoded(image.transpose(Image.TRANSVERSE), "PNG", orientation=7)
    turned = np.array([decode(stored, **options, rng=np.random.default_rng(seed)) for seed in range(20)])
    assert nearest(turned, [*windows, *windows[:, :, ::-1]])[1].max() <= (1 if short_side else 0)


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0], PIXELS.astype(np.float32)], ids=range(3))
@pytest.mark.parametrize("width", [7, 8, 13, 50])
def test_wide_windows_are_padded_and_flipped(pixels, width):
    options = {"size": (3, width), "crop": RandomCrop(6, fill=9), "flip": True}
    padded = np.pad(pixels, [(6, 6), (6, 6), (0, 0)][: pixels.ndim], constant_values=9)
    places = copies(coordinates(41, 50), 200, **options | {"crop": RandomCrop(6, fill=-5)}) + 5
    assert np.array_equal(copies(pixels, 200, **options), padded[places[..., 0], places[..., 1]])


def _operations(policy, image, level):
    """torchvision's result for each operation and sign."""
    for name, (magnitudes, is_signed) in policy._AUGMENTATION_SPACE.items():
        values = magnitudes(policy.num_magnitude_bins, image.height, image.width)
        for sign in (1, -1 if is_signed else 1):
            magnitude = 0.0 if values is None else sign * float(values[level])
            result = policy._apply_image_or_video_transform(
                image, name, magnitude, policy.interpolation, policy._fill
            )
            yield np.asarray(result)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("magnitude", "options"), [(9, {}), (30, {"fill": 128}), (17, {"interpolation": "bilinear", "fill": 3})]
)
def test_randaugment_gives_each_of_torchvisions_operations_as_often(mode, magnitude, options):
    image = PHOTO.convert(mode)
    expected = list(_operations(T.RandAugment(**options), image, magnitude))
    closest, differences = nearest(copies(image, 600, augment=[RandAugment(1, magnitude, **options)]), expected)
    # Where a shear puts a pixel's centre on an edge, rounding decides.
    assert (differences > ("interpolation" in options)).reshape(600, -1).mean(axis=1).max() < 0.005
    assert not differences[closest >= 12].any()
    shares = Counter(nearest(np.array(expected), expected)[0])
    assert all(
        abs((closest == key).sum() - 600 * n / 28) < 4 * (600 * n / 28) ** 0.5 for key, n in shares.items()
    )


def test_randaugment_changes_colours_as_torchvision_does_at_every_magnitude():
    image = Image.fromarray(np.arange(768).astype(np.uint8).reshape(16, 16, 3))
    for magnitude in range(31):
        expected = {each.tobytes() for each in list(_operations(T.RandAugment(), image, magnitude))[12:]}
        assert expected <= {each.tobytes() for each in copies(image, 300, augment=[RandAugment(1, magnitude)])}


def test_randaugment_applies_its_operations_in_turn():
    image, policy = PHOTO.resize((13, 11)), T.RandAugment(fill=(1, 2, 3))
    expected = {
        second.tobytes()
        for first in _operations(policy, image, 9)
        for second in _operations(policy, Image.fromarray(first), 9)
    }
    found = {each.tobytes() for each in copies(image, 20_000, augment=[RandAugment(fill=(1, 2, 3))])}
    assert found == expected
    assert np.array_equal(one(image, augment=[RandAugment(0)]), image)


def test_trivial_augment_gives_torchvisions_operations():
    image, policy = PHOTO.resize((40, 19)), T.TrivialAugmentWide(4)
    expected = {each.tobytes() for level in range(4) for each in _operations(policy, image, level)}
    assert {each.tobytes() for each in copies(image, 3000, augment=[TrivialAugmentWide(4)])} == expected


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (2, 2), (30, 30)])
def test_flat_and_tiny_images_are_augmented_as_by_torchvision(shape):
    image = Image.new("RGB", shape[::-1], (255, 90, 0))
    expected = {each.tobytes() for each in _operations(T.RandAugment(), image, 9)}
    assert {each.tobytes() for each in copies(image, 500, augment=[RandAugment(1)])} == expected


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("factor", [0, 0.37, 1.6])
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_colour_factors_give_torchvisions_pixels(name, factor, mode):
    image = PHOTO.convert(mode)
    found = copies(image, augment=[ColorJitter(**{name: (factor, factor)})])[0]
    assert gap(found, getattr(F, f"adjust_{name}")(image, factor)).max() == 0


@pytest.mark.parametrize("shift", [-0.5, -0.13, 0.02, 0.4])
def test_hue_gives_the_pixels_that_torchvision_gives_for_tensors(shift):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    pixels[0], pixels[1, :, 1] = pixels[0, :, :1], pixels[1, :, 0]
    expected = F.adjust_hue(torch.from_numpy(pixels).permute(2, 0, 1), shift).permute(1, 2, 0)
    assert gap(one(pixels, augment=[ColorJitter(hue=(shift, shift))]), expected).max() <= 1


def test_colour_jitter_draws_its_order_and_its_factors_evenly():
    factors, image = {"brightness": 1.7, "contrast": 0.6, "saturation": 1.9}, PHOTO.resize((9, 8))
    expected = []
    for order in itertools.permutations(factors):
        result = image
        for name in order:
            result = getattr(F, f"adjust_{name}")(result, factors[name])
        expected.append(np.asarray(result))
    jitter = ColorJitter(**{name: (factor, factor) for name, factor in factors.items()})
    closest, differences = nearest(copies(image, 1200, augment=[jitter]), expected)
    assert not differences.any()
    assert_even(closest.tolist(), 6)
    grey = copies(np.full((1, 1), 100, np.uint8), 4000, augment=[ColorJitter((0.795, 1.195))])
    assert_even(grey.ravel().tolist(), 40)
    assert (grey.min(), grey.max()) == (80, 119)
    assert ColorJitter(1.5, 0, hue=0.1) == ColorJitter((0, 2.5), None, (1, 1), (-0.1, 0.1))


@pytest.mark.parametrize("channels_first", [False, True])
def test_erased_boxes_are_spread_as_torchvisions(channels_first):
    erasing = RandomErasing(0.7, value=(1, 2, 3))
    found = copies(PIXELS, 3000, augment=[erasing], normalize=(0, 9), channels_first=channels_first)
    found = np.moveaxis(found, 1, 3) if channels_first else found
    erased = (found == [1, 2, 3]).all(axis=3)
    assert np.allclose(np.where(erased[..., None], PIXELS / 255 / 9, found)[:99], PIXELS / 255 / 9)
    erased = erased[erased.any(axis=(1, 2))]
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    boxes = np.stack([rows.argmax(axis=1), columns.argmax(axis=1), rows.sum(axis=1), columns.sum(axis=1)], 1)
    assert 2000 < len(boxes) < 2200 and np.array_equal(erased.sum(axis=(1, 2)), boxes[:, 2] * boxes[:, 3])
    torch.manual_seed(0)
    theirs, image = T.RandomErasing(), torch.zeros(3, 41, 50)
    expected = [
        [params[key] for key in "ijhw"] for params in (theirs.make_params([image]) for _ in range(2000))
    ]
    shares = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert np.abs(np.quantile(boxes, shares, axis=0) - np.quantile(expected, shares, axis=0)).max() <= 2


def test_erasing_with_noise():
    black, erasing = np.zeros((40, 40, 3), np.uint8), RandomErasing(1, value="random")
    found = copies(black, 100, augment=[erasing], dtype="float16")
    noise = found[found != 0].astype(float)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.02)
    assert np.quantile(noise, [0.025, 0.975]) == pytest.approx([-1.96, 1.96], abs=0.05)
    assert abs(np.corrcoef(noise[:-1], noise[1:])[0, 1]) < 0.02


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "kind", "error"),
    [(None, np.float32, 1e-6), (np.float16, np.float16, 1e-3), (torch.bfloat16, ml_dtypes.bfloat16, 8e-3)],
)
def test_normalising_gives_torchvisions_values(dtype, kind, error, channels_first):
    for image, mean, std in [(PHOTO, MEAN, STD), (PHOTO.convert("L"), [0.1], [0.3])]:
        expected = F.normalize(F.to_dtype(F.to_image(image), scale=True), mean, std).numpy()
        options = {
            "normalize": (mean, std),
            "dtype": dtype,
            "channels_first": channels_first,
            "mode": image.mode,
        }
        rows = Dataset.from_tensors(encoded(image, "PNG")).decode_image(**options)
        (found,) = rows
        assert found.dtype == rows.element_spec.dtype == kind
        found = found if channels_first else np.moveaxis(found, 2, 0)
        assert np.abs(found.astype(float) - expected).max() < error


def test_a_dtype_alone_scales_to_one_and_channels_first_alone_only_moves():
    assert np.allclose(one(PIXELS, dtype="float32"), PIXELS / 255)
    assert np.allclose(one(np.array([[0, 65535]], np.uint16), dtype="float32"), [[0, 1]])
    assert np.array_equal(one(PIXELS, channels_first=True), np.moveaxis(PIXELS, 2, 0))
    assert np.array_equal(one(PIXELS[..., 0], channels_first=True), PIXELS[None, ..., 0])


EVERYTHING = {
    "size": (12, 9),
    "crop": RandomResizedCrop(),
    "flip": True,
    "augment": [RandAugment(), ColorJitter(0.4, 0.4, 0.4, 0.1), RandomErasing(value="random")],
    "normalize": (MEAN, STD),
    "channels_first": True,
}


@pytest.mark.parametrize(
    "form",
    [
        Image.fromarray,
        torch.from_numpy,
        lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
        lambda pixels: F.to_image(pixels),
        np.asfortranarray,
    ],
    ids=["pil", "tensor", "channels first", "torchvision", "fortran"],
)
def test_every_form_of_an_image_gives_the_same_rows(form):
    def rows(images):
        labelled = [{"image": image, "name": "a"} for image in images]
        return plain(list(Dataset.from_sequence(labelled).transform_image("image", seed=3, **EVERYTHING)))

    arrays = [np.array(photo(20 + i, 30, i)) for i in range(6)]
    assert rows(map(form, arrays)) == rows(arrays)


@pytest.mark.parametrize("mapping", [dict, OrderedDict])
def test_other_fields_keep_their_types(mapping):
    rows = [mapping(image=F.to_image(PHOTO), ids=[1, 2], label=torch.tensor(3), count=4) for _ in range(3)]
    rows[1]["more"] = "text"
    found = Dataset.from_sequence(rows).transform_image("image", size=4)
    kinds = found.map(
        lambda row: " ".join(type(row[key]).__name__ for key in ("image", "ids", "label", "count"))
    )
    assert list(kinds) == ["ndarray list Tensor int"] * 3


def test_rows_depend_only_on_the_seed_the_epoch_and_the_row():
    def images(epoch=0, then=lambda rows: rows, **options):
        rows = Dataset.from_tensor_slices((np.arange(12), np.array([PIXELS] * 12)))
        rows = then(rows.transform_image(1, **{"seed": 0, **EVERYTHING, **options}))
        return {int(number): image.tobytes() for number, image in rows.iterator(epoch)}

    first = images()
    assert len({*first.values(), *images(seed=1).values(), *images(epoch=1).values()}) == 36
    assert images(num_parallel_calls=None) == images(executor="processes", num_parallel_calls=1) == first
    assert images(then=lambda rows: rows.shuffle(seed=3).shard(3, 1)).items() <= first.items()
    with block_sizes(1):
        assert images() == first


def test_an_unseeded_transform_resumes():
    images = np.array([PIXELS] * 7)
    assert_resumes_everywhere(lambda: Dataset.from_tensor_slices(images).transform_image(**EVERYTHING).batch(3))


def test_cached_images_are_cropped_anew_in_each_epoch_and_never_changed():
    files = [encoded(photo(120 + i, 190 - i, i)) for i in range(5)]
    cached = Dataset.from_tensor_slices(files).decode_image(short_side=110).cache()
    crops = cached.transform_image(size=8, crop=RandomCrop(), seed=0)
    assert plain(list(crops)) != plain(list(crops))
    for row in [*cached, *cached.transform_image()]:
        row[:] = 0
    assert plain(list(cached)) == plain([decode(file, short_side=110) for file in files])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_other_channels_and_types_are_resized_as_pillow_resizes_floats(dtype, channels):
    pixels = np.random.default_rng(0).integers(0, 60_000, (20, 31, channels)).astype(dtype)
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0)]
    expected = np.stack([plane.resize((40, 9), Image.BICUBIC) for plane in planes], axis=2)
    expected = expected if dtype == np.float32 else expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    found = one(pixels, size=(9, 40), interpolation="bicubic")
    assert found.dtype == dtype and np.abs(found - expected).max() < 0.55


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("given", ["L", "LA", "RGB", "RGBA"])
def test_a_mode_converts_arrays_as_pillow_does(given, mode):
    image = PHOTO.convert(given)
    rows = Dataset.from_tensors(np.asarray(image)).transform_image(size=(41, 50), mode=mode)
    (found,) = rows
    assert gap(found.squeeze(), image.convert(mode)).max() == 0
    assert rows.element_spec == TensorSpec(found.shape, "uint8")


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("crop", [RandomResizedCrop(), RandomCrop(9, fill={"mask": 1}), CenterCrop()], ids=type)
def test_an_image_and_its_mask_get_one_crop_and_flip(crop, dtype):
    mask = (PIXELS[..., 0] // (128 if dtype is bool else 16)).astype(dtype)
    rows = Dataset.from_tensors({"image": PIXELS, "mask": mask}).repeat(20)
    shared = {"size": 24, "crop": crop, "flip": True, "seed": 0, "channels_first": True}
    colours = {"normalize": (MEAN, STD), "augment": [ColorJitter(0.5), RandomErasing()]}
    both = rows.transform_image(("image", "mask"), **shared, **colours, **LABELS)
    assert both.element_spec == {"image": TensorSpec((3, 24, 24)), "mask": TensorSpec((24, 24), dtype)}
    masks = rows.transform_image("mask", **shared, **LABELS)
    shared["crop"] = RandomCrop(9) if isinstance(crop, RandomCrop) else crop
    images = rows.transform_image("image", **shared, **colours)
    for row, image, labels in zip(both, images, masks, strict=True):
        assert plain(row) == plain({"image": image["image"], "mask": labels["mask"]})
        assert set(np.unique(row["mask"])) <= {1, *np.unique(mask)}


@pytest.mark.parametrize(
    ("build", "key", "options"),
    [
        (lambda image, mask: {"image": image, "mask": mask}, ("image", "mask"), LABELS),
        (
            lambda image, mask: {"image": image, "mask": mask},
            ["image", "mask"],
            {"mode": {"mask": "unchanged"}},
        ),
        (lambda image, mask: (image, mask), (0, 1), {"interpolation": {0: "bilinear", 1: "nearest"}}),
        (lambda image, mask: (image, {"png": mask}), (0, (1, "png")), {"mode": {(1, "png"): "unchanged"}}),
    ],
    ids=range(4),
)
def test_a_decoded_palette_mask_stays_on_its_image(build, key, options):
    indices = np.random.default_rng(0).integers(4, size=(4, 5), dtype=np.uint8).repeat(30, 0).repeat(30, 1)
    (mask := Image.fromarray(indices)).putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200, 0, 0, 0])
    files = encoded(mask.convert("RGB").rotate(90, expand=True), orientation=6), encoded(mask, "PNG")
    rows = Dataset.from_tensors(build(*files)).repeat(9)
    rows = rows.decode_image(key, size=40, crop=RandomResizedCrop(), flip=True, dtype="float32", **options)
    for row in rows:
        image, labels = row.values() if isinstance(row, dict) else row
        labels = labels["png"] if isinstance(labels, dict) else labels
        assert (labels.dtype, labels.shape) == (np.uint8, (40, 40, 1))
        assert (np.where(image.max(axis=2) < 0.3, 3, image.argmax(axis=2)) == labels[..., 0]).mean() > 0.95


@pytest.mark.parametrize("rows", [1, 100])
def test_a_bad_image_fails_at_its_row_and_takes_no_other(rows):
    images = [PIXELS, PIXELS[:3], PIXELS, PIXELS[:0], PIXELS, b"bytes", PIXELS[None], PIXELS / 255, PIXELS]
    options = {"size": (41, 50), "crop": RandomCrop(), "dtype": "float32"}
    good = plain(one(PIXELS, **options))
    expected = [good, ValueError, good, ValueError, good, TypeError, ValueError, ValueError, good]
    with block_sizes(rows):
        for count in (5, len(images)):
            found = outcomes(iter(Dataset.from_sequence(images[:count]).transform_image(**options)))
            assert found == expected[:count]


@pytest.mark.parametrize(
    ("row", "key", "options", "error", "text"),
    [
        (PIXELS, None, {"size": 45, "crop": RandomCrop()}, ValueError, r"size \(41, 50\), which is too small"),
        (PIXELS[None], None, {}, ValueError, "transform before you batch"),
        (b"file", None, {}, TypeError, "use decode_image"),
        (PIXELS.astype(int), None, {"size": 4}, ValueError, "only with interpolation 'nearest'"),
        (PIXELS / 255, None, {"normalize": (0, 1)}, ValueError, "uint8 or uint16"),
        (PIXELS / 255, None, {"mode": "L"}, ValueError, "cannot be converted"),
        (PIXELS[..., :2], None, {"augment": [RandAugment()]}, ValueError, "1 or 3 channels"),
        (PIXELS[..., 0], None, {"normalize": (MEAN, STD)}, ValueError, "3 values, but the image has 1"),
        (PIXELS, None, {"size": 4, "crop": RandomCrop(fill=-1)}, ValueError, "uint8 values cannot hold"),
        (PIXELS[:1].repeat(99, axis=1), None, {"short_side": 9999}, ValueError, "above the limit"),
        ((PIXELS, PIXELS[1:]), (0, 1), {}, ValueError, "need one size"),
        ((PIXELS, PIXELS), (0, 0), {}, ValueError, "twice"),
        ({"image": PIXELS}, "image", LABELS, ValueError, "'mask', which is not in key"),
        ({"mask": PIXELS}, "mask", {**LABELS, "augment": [RandAugment()]}, ValueError, "moves pixels"),
        (PIXELS, None, {"crop": RandomCrop()}, ValueError, "needs a size"),
        (PIXELS, None, {"size": 4, "short_side": 5}, ValueError, "go together only"),
        (PIXELS, None, {"size": 4, "short_side": 5, "crop": CenterCrop(1)}, ValueError, "only one of them"),
        (PIXELS, None, {"augment": [T.RandAugment()]}, TypeError, "not torchvision's RandAugment"),
        (PIXELS, None, {"augment": [RandomErasing(), ColorJitter()]}, ValueError, "must come last"),
        (PIXELS, None, {"augment": [RandomErasing(value="random")]}, ValueError, "needs normalize"),
        (PIXELS, None, {"normalize": MEAN}, TypeError, r"\(mean, std\)"),
        (PIXELS, None, {"normalize": (1, 0)}, ValueError, "above 0"),
        (PIXELS, None, {"normalize": (0, 1), "dtype": "uint8"}, ValueError, "without normalize"),
        (PIXELS, None, {"mode": "CMYK"}, ValueError, "unchanged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_and_arguments(row, key, options, error, text):
    with pytest.raises(error, match=text):
        list(Dataset.from_tensors(row).transform_image(key, **options))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: RandomCrop(-1), "padding"),
        (lambda: RandomCrop((1, 2, 3)), "padding"),
        (lambda: RandomCrop(padding_mode="wrap"), "padding_mode"),
        (lambda: RandAugment(2, 31), "magnitude must be an integer from 0 to 30"),
        (lambda: RandAugment(-1), "num_ops"),
        (lambda: RandAugment(interpolation="bicubic"), "'nearest' or 'bilinear'"),
        (lambda: RandAugment(fill=300), "from 0 to 255"),
        (lambda: ColorJitter(-0.1), "brightness"),
        (lambda: ColorJitter(hue=0.6), "hue"),
        (lambda: ColorJitter(contrast=(2, 1)), "contrast"),
        (lambda: RandomErasing(2), "p must"),
        (lambda: RandomErasing(value="noise"), "value"),
    ],
)
def test_bad_crops_and_augmentations(make, text):
    with pytest.raises(ValueError, match=text):
        make()
