"""Argument checks of the image operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.dataset import checks
from infeed.errors import import_extra
from infeed.formats.images.augment import Augmentation, RandomErasing
from infeed.formats.images.geometry import CenterCrop, Crop, RandomCrop, checked_colour
from infeed.formats.images.node import Path
from infeed.formats.images.nvjpeg import TORCH_MODES
from infeed.formats.images.options import INTERPOLATIONS, MODES, ImageOptions
from infeed.formats.images.pictures import checked_size

_DTYPES = ("float32", "float16", "bfloat16")


def _instead(given: Any) -> str:
    """The end of a message about a wrong crop or augmentation."""
    name = (given if isinstance(given, type) else type(given)).__name__
    if getattr(given, "__module__", "").startswith("torchvision"):
        return f"not torchvision's {name}"
    return f"not the class itself: write {name}()" if isinstance(given, type) else f"not {given!r}"


def _geometry(size: Any, short_side: Any, crop: Any) -> dict[str, Any]:
    if size is not None:
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be one integer or (height, width), not {size!r}")
        size = checked_size(*(checks.integer("size", side, 1) for side in sides))
    if short_side is not None:
        short_side = checked_size(*[checks.integer("short_side", short_side, 1)] * 2)[0]
    if not isinstance(crop, Crop | None):
        raise TypeError(f"crop must be infeed's CenterCrop, RandomCrop or RandomResizedCrop, {_instead(crop)}")
    if isinstance(crop, RandomCrop) and not size:
        raise ValueError("RandomCrop needs a size")
    if isinstance(crop, RandomCrop) and crop.padding_mode == "constant" and np.min(crop.padding) >= max(size):
        raise ValueError(
            f"with a padding of {np.min(crop.padding)}, a crop of {size} may miss the image. RandomCrop's "
            "first argument is the padding: torchvision's RandomCrop(32, 4) is size=32, crop=RandomCrop(4)"
        )
    if size and short_side and not isinstance(crop, CenterCrop | RandomCrop):
        raise ValueError("size and short_side go together only with a CenterCrop or a RandomCrop")
    if size and short_side and isinstance(crop, CenterCrop) and crop != CenterCrop():
        raise ValueError("short_side takes the place of CenterCrop's fraction: give only one of them")
    if size and isinstance(crop, CenterCrop):
        checked_size(round(size[0] / crop.fraction), round(size[1] / crop.fraction))
    return {"size": size, "short_side": short_side, "crop": crop}


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> Any:
    """One of the choices, or a dict of them by field."""
    for each in value.values() if isinstance(value, Mapping) else [value]:
        if each not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {each!r}")
    return dict(value) if isinstance(value, Mapping) else value


def _values(normalize: Any, dtype: Any) -> dict[str, Any]:
    # The names of torch's and JAX's dtypes are NumPy's too.
    name = None if dtype is None else str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if normalize is None and name in (None, "uint8"):
        return {}
    if name not in (None, *_DTYPES):
        raise ValueError(f"dtype must be one of {_DTYPES}, or 'uint8' without normalize, not {dtype!r}")
    if normalize is not None and not (isinstance(normalize, tuple | list) and len(normalize) == 2):
        raise TypeError(f"normalize must be (mean, std), not {normalize!r}")
    mean, std = map(checked_colour, ("normalize's mean", "normalize's std"), normalize or (0, 1))
    if min(std) <= 0:
        raise ValueError(f"normalize's std must be above 0, not {std}")
    if max(mean) > 1:
        raise ValueError(
            f"normalize's mean and std are on the scale from 0 to 1: divide {mean} and {std} by 255"
        )
    kind = import_extra("ml_dtypes", "torch").bfloat16 if name == "bfloat16" else name or "float32"
    return {"normalize": (mean, std), "dtype": np.dtype(kind)}


def _augment(augment: Any, has_floats: bool) -> tuple[Augmentation, ...]:
    given = tuple(augment) if isinstance(augment, tuple | list) else () if augment is None else (augment,)
    for place, each in enumerate(given, 1):
        if not isinstance(each, Augmentation):
            raise TypeError(
                f"augment takes objects from infeed.image, {_instead(each)}. Other code goes in a map"
            )
        if isinstance(each, RandomErasing) and place < len(given):
            raise ValueError("RandomErasing works on the normalised image, so it must come last in augment")
        if isinstance(each, RandomErasing) and each.value == "random" and not has_floats:
            raise ValueError(
                "RandomErasing(value='random') draws normal noise, which needs normalize or a dtype"
            )
    return given


def checked_options(
    size: Any,
    short_side: Any,
    crop: Any,
    flip: Any,
    interpolation: Any,
    mode: Any,
    augment: Any,
    normalize: Any,
    dtype: Any,
    channels_first: Any,
) -> ImageOptions:
    """Return the options that `decode_image`, `transform_image` and `image.decode` share."""
    values = _values(normalize, dtype)
    return ImageOptions(
        **_geometry(size, short_side, crop),
        flip=_flag("flip", flip),
        interpolation=_choice("interpolation", interpolation, INTERPOLATIONS),
        mode=None if mode is None else _choice("mode", mode, MODES),
        augment=_augment(augment, bool(values)),
        **values,
        channels_first=_flag("channels_first", channels_first),
    )


def checked_key(key: Any, options: ImageOptions) -> Path:
    """Return the key as a tuple, which is a path or several fields. Only the rows show which."""
    keys = () if key is None else tuple(key) if isinstance(key, tuple | list) else (key,)
    keys = tuple([tuple(each) if isinstance(each, list) else each for each in keys])
    options.check_fields([keys, *keys])
    for each in keys:
        options.of_field(each)
    return keys


def check_decoder(decoder: Any, options: ImageOptions) -> None:
    """Refuse what the decoder cannot do."""
    if decoder not in ("cpu", "nvjpeg"):
        raise ValueError(f"decoder must be 'cpu' or 'nvjpeg', not {decoder!r}")
    if decoder == "nvjpeg":
        if options.size is None or options.interpolation not in tuple(TORCH_MODES):
            raise ValueError(f"decoder='nvjpeg' needs a size, and an interpolation in {tuple(TORCH_MODES)}")
        plain = ImageOptions(options.size, None, options.crop, options.flip, options.interpolation, "RGB")
        if options != plain or isinstance(options.crop, RandomCrop):
            raise ValueError("decoder='nvjpeg' takes only size, flip, interpolation and a crop that resizes")
    # Later, a missing library would be a fault of each row, which `ignore_errors` would skip.
    for module in ("simplejpeg", "PIL"):
        import_extra(module, "images")
