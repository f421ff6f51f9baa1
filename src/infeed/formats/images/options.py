"""What is done to each image, and what comes of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infeed.formats.images.augment import Augmentation
from infeed.formats.images.geometry import Crop, RandomCrop, Size

# In the order of the kernels' filter numbers.
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos")
MODES = ("RGB", "L", "unchanged")


@dataclass(frozen=True)
class ImageOptions:
    """The checked arguments of `decode_image` or `transform_image`.

    `interpolation`, `mode` and a crop's `fill` may be dicts by field, until `of_field` has chosen from them.
    """

    size: Size | None = None
    short_side: int | None = None
    crop: Crop | None = None
    flip: bool = False
    interpolation: Any = "bilinear"
    mode: Any = None
    augment: tuple[Augmentation, ...] = ()
    # The means and the standard deviations. They are given whenever `dtype` is.
    normalize: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    dtype: np.dtype[Any] | None = None
    channels_first: bool = False
    is_label: bool = False

    @property
    def geometry_draws(self) -> int:
        """The most random numbers that one image's crop and flip need. Its augmentations' follow them."""
        return (self.crop.draws if self.crop else 0) + self.flip

    @property
    def draws(self) -> int:
        return self.geometry_draws + sum(each.draws for each in self.augment)

    @property
    def resizes(self) -> bool:
        return bool(self.short_side or (self.size and not isinstance(self.crop, RandomCrop)))

    def check_fields(self, fields: Collection[Any]) -> None:
        """Refuse a dict that names another field than these."""
        given = {"interpolation": self.interpolation, "mode": self.mode, "fill": getattr(self.crop, "fill", 0)}
        for name, value in given.items():
            if isinstance(value, Mapping) and (unknown := [key for key in value if key not in fields]):
                raise ValueError(f"{name} names the field {unknown[0]!r}, which is not in key")

    def of_field(self, field: Any) -> "ImageOptions":
        """Return a field's options. It holds labels if a dict gives it "nearest", or else "unchanged"."""
        interpolation, mode = (_own(each, field) for each in (self.interpolation, self.mode))
        crop = self.crop
        if isinstance(crop, RandomCrop) and isinstance(crop.fill, Mapping):
            crop = replace(crop, fill=crop.fill.get(field, 0))
        if interpolation == "nearest" or (interpolation is None and mode == "unchanged"):
            if moving := [type(each).__name__ for each in self.augment if each.moves_pixels]:
                raise ValueError(f"{moving[0]} moves pixels, so they would not match the labels in {field!r}")
            plain = replace(self, augment=(), normalize=None, dtype=None, is_label=True)
            return replace(plain, crop=crop, interpolation="nearest", mode=mode or "unchanged")
        interpolation = interpolation or _shared(self.interpolation) or "bilinear"
        return replace(self, crop=crop, interpolation=interpolation, mode=mode or _shared(self.mode))

    def shape(self, size: Any, channels: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the shape of a result. `channels` is the source's shape after its height and width."""
        if not self.channels_first:
            return *size, *channels
        return *(channels if channels or self.is_label else (1,)), *size

    def check_pixels(self, dtype: np.dtype[Any], channels: int) -> None:
        """Refuse pixels that these options cannot work on."""
        if self.normalize and dtype not in (np.uint8, np.uint16):
            raise ValueError(f"normalize and dtype need uint8 or uint16 pixels, not {dtype}")
        for each in self.augment:
            if each.needs_colours and (dtype != np.uint8 or channels not in (1, 3)):
                found = f"{channels} channels of {dtype}"
                raise ValueError(f"{type(each).__name__} needs 1 or 3 channels of uint8, not {found}")
        colours = [*zip(("normalize's mean", "normalize's std"), self.normalize or (), strict=False)]
        for part in (self.crop, *self.augment):
            colours += [
                (f"{type(part).__name__}'s {name}", getattr(part, name, ())) for name in ("fill", "value")
            ]
        for name, values in colours:
            if isinstance(values, tuple) and len(values) not in (0, 1, channels):
                hint = ": if it is a mask, give its field 'nearest' in a dict for interpolation" * (
                    channels == 1
                )
                raise ValueError(
                    f"{name} has {len(values)} values, but the image has {channels} channels{hint}"
                )


def _own(value: Any, field: Any) -> Any:
    return value.get(field) if isinstance(value, Mapping) else None


def _shared(value: Any) -> Any:
    return None if isinstance(value, Mapping) else value
