"""The operator that decodes images."""

from typing import TYPE_CHECKING, Any

from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.errors import import_extra
from infeed.formats.images.geometry import Crop, Size
from infeed.formats.images.node import DecodeImage
from infeed.formats.images.nvjpeg import TORCH_MODES
from infeed.formats.images.options import INTERPOLATIONS, DecodeOptions
from infeed.formats.images.pictures import checked_size
from infeed.options import AUTOTUNE
from infeed.plan.node import static_spec

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


def checked_options(size: Any, crop: Any, flip: Any, interpolation: Any) -> DecodeOptions:
    if size is not None:
        sides = size if isinstance(size, tuple | list) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be one integer or (height, width), not {size!r}")
        size = checked_size(*(checks.integer("size", side, 1) for side in sides))
    if not isinstance(crop, Crop | None):
        raise TypeError(f"crop must be a CenterCrop, a RandomResizedCrop or None, not {crop!r}")
    if flip not in (True, False):
        raise TypeError(f"flip must be True or False, not {flip!r}")
    if interpolation not in INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {INTERPOLATIONS}, not {interpolation!r}")
    return DecodeOptions(size, crop, bool(flip), interpolation)


class ImageOperators(DatasetBase):
    def decode_image(
        self,
        key: Any = None,
        *,
        size: int | Size | None = None,
        crop: Crop | None = None,
        flip: bool = False,
        interpolation: str = "bilinear",
        seed: int | None = None,
        decoder: str = "cpu",
        num_parallel_calls: int | None = AUTOTUNE,
        executor: str | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """Decode JPEG, PNG or WebP bytes to upright RGB `uint8` (height, width, 3), on a thread for each core.

        `key` names the field: a dict's key, a tuple's index, or a tuple of them for a nested field. None means
        the element itself. The `crop` is resized to `size`, which is one side or (height, width), and `flip`
        mirrors half of the images. `interpolation` is "nearest", "bilinear", "bicubic" or "lanczos".
        With `decoder="nvjpeg"`, images stay encoded until `infeed.image.on_device` gets their batch.

        >>> import io, PIL.Image
        >>> PIL.Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), "PNG")
        >>> rows = Dataset.from_tensors({"image": file.getvalue(), "label": 3})
        >>> [row["image"].shape for row in rows.decode_image("image", size=32, crop=RandomResizedCrop())]
        [(32, 32, 3)]
        """
        options, checked_seed = checked_options(size, crop, flip, interpolation), checks.seed(seed)
        if decoder not in ("cpu", "nvjpeg"):
            raise ValueError(f"decoder must be 'cpu' or 'nvjpeg', not {decoder!r}")
        if decoder == "nvjpeg" and (size is None or interpolation not in TORCH_MODES):
            raise ValueError(f"decoder='nvjpeg' needs a size, and an interpolation in {tuple(TORCH_MODES)}")
        # Later, a missing library would be a fault of each row, which `ignore_errors` would skip.
        for module in ("simplejpeg", "PIL"):
            import_extra(module, "images")
        decoded = self._then(
            DecodeImage,
            path=() if key is None else tuple(key) if isinstance(key, tuple | list) else (key,),
            options=options,
            decoder=decoder,
            seed=checked_seed if options.is_random else None,
            **checks.execution(num_parallel_calls, True, executor),
            name=name,
            random=options.is_random,
        )
        # Where the fields are known, this refuses a wrong key.
        static_spec(decoded.plan)
        return decoded
