"""Image decoding outside a pipeline: `Dataset.decode_image` as a plain function, and its last step on a GPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.dataset.image_checks import checked_options
from infeed.formats.images import nvjpeg
from infeed.formats.images.geometry import CenterCrop, RandomResizedCrop
from infeed.formats.images.pictures import MAX_PIXELS

__all__ = ["MAX_PIXELS", "CenterCrop", "RandomResizedCrop", "decode", "on_device"]


def decode(
    data: bytes,
    *,
    size: int | tuple[int, int] | None = None,
    crop: CenterCrop | RandomResizedCrop | None = None,
    flip: bool = False,
    interpolation: str = "bilinear",
    rng: np.random.Generator | None = None,
) -> Array:
    """One image, as `Dataset.decode_image` gives it. Without `rng`, a random crop or flip is unseeded.

    >>> import io, PIL.Image
    >>> PIL.Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), "PNG")
    >>> decode(file.getvalue(), size=(1, 2)).tolist()
    [[[255, 0, 0], [255, 0, 0]]]
    """
    options = checked_options(size, crop, flip, interpolation)
    return options.decode(data, np.random.default_rng(rng) if options.is_random else None)


def on_device(images: Iterable[Any], device: Any) -> Any:
    """Finish a batch of `decode_image(decoder="nvjpeg")`: a torch `uint8` tensor (batch, height, width, 3).

    Call it in the training loop, as `on_device(step.batch["image"], step.mask.device)`. The crops and flips
    are the CPU decoder's, but the pixels differ slightly.
    """
    rows = list(images)
    if not all(isinstance(row, nvjpeg.DeferredImage) for row in rows):
        raise TypeError("on_device takes the batched field that decode_image(decoder='nvjpeg') made")
    return nvjpeg.finished(rows, device)
