"""The crops and augmentations of `Dataset.decode_image`, that method as a plain function, and its GPU step."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.dataset.image_checks import checked_options
from infeed.formats.images import nvjpeg
from infeed.formats.images.augment import (
    Augmentation,
    ColorJitter,
    RandAugment,
    RandomErasing,
    TrivialAugmentWide,
)
from infeed.formats.images.geometry import CenterCrop, Crop, RandomCrop, RandomResizedCrop
from infeed.formats.images.jobs import DRAWS_USED
from infeed.formats.images.opening import open_picture
from infeed.formats.images.pictures import MAX_PIXELS

__all__ = [
    "MAX_PIXELS",
    "CenterCrop",
    "ColorJitter",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomResizedCrop",
    "TrivialAugmentWide",
    "decode",
    "on_device",
]


def decode(
    data: bytes,
    *,
    size: int | tuple[int, int] | None = None,
    short_side: int | None = None,
    crop: Crop | None = None,
    flip: bool = False,
    augment: Sequence[Augmentation] = (),
    normalize: tuple[Any, Any] | None = None,
    dtype: Any = None,
    channels_first: bool = False,
    interpolation: str = "bilinear",
    mode: str = "RGB",
    rng: np.random.Generator | None = None,
) -> Array:
    """One image, as `Dataset.decode_image` gives it. Without `rng`, what is random is unseeded.

    >>> import io, PIL.Image
    >>> PIL.Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), "PNG")
    >>> decode(file.getvalue(), size=(1, 2)).tolist()
    [[[255, 0, 0], [255, 0, 0]]]
    """
    from infeed.formats.images.rendering import Renderer

    options = checked_options(
        size, short_side, crop, flip, interpolation, mode, augment, normalize, dtype, channels_first
    )
    options.check_fields(())
    picture, generator = open_picture(data), np.random.default_rng(rng) if options.draws else None
    state: Any = generator and generator.bit_generator.state
    renderer = Renderer(
        options.of_field(None), generator.random((1, options.draws)) if generator else np.empty((1, 0))
    )
    renderer.add(picture, 0)
    if generator and not options.augment:
        # The caller's next draws follow the last one that the crop and the flip used.
        generator.bit_generator.state = state
        generator.random(renderer.jobs[0, DRAWS_USED])
    return renderer.result(0)


def on_device(images: Iterable[Any], device: Any) -> Any:
    """Finish a batch of `decode_image(decoder="nvjpeg")`: a torch `uint8` tensor (batch, height, width, 3).

    Call it in the training loop, as `on_device(step.batch["image"], step.mask.device)`. The crops and flips
    are the CPU decoder's, but the pixels differ slightly.
    """
    rows = list(images)
    if not all(isinstance(row, nvjpeg.DeferredImage) for row in rows):
        raise TypeError("on_device takes the batched field that decode_image(decoder='nvjpeg') made")
    return nvjpeg.finished(rows, device)
