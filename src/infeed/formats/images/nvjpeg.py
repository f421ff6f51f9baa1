"""Decoding on a GPU, through TorchCodec's binding of nvJPEG.

The pipeline reads each header, draws the crop and the flip, and passes the image on still encoded. So rows,
randomness, states and most errors are those of the CPU decoder. What nvJPEG does not take is decoded there.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from infeed.block.arrays import Array
from infeed.errors import import_extra
from infeed.formats.images import jobs as j
from infeed.formats.images.geometry import Turn
from infeed.formats.images.options import ImageOptions
from infeed.formats.images.pictures import Picture

if TYPE_CHECKING:
    from infeed.formats.images.rendering import Renderer

TORCH_MODES = {"nearest": "nearest-exact", "bilinear": "bilinear", "bicubic": "bicubic"}
# CUDA's antialiased resize keeps its weights in 48 KiB of shared memory, and refuses to shrink much further.
_MOST_REDUCTION = {"nearest": math.inf, "bilinear": 90, "bicubic": 45}
# Whole pictures lie in the GPU's memory until they are resized: about this many pixels at a time.
GROUP_PIXELS = 1 << 27


@dataclass(frozen=True, repr=False)
class DeferredImage:
    """A row of `decode_image(decoder="nvjpeg")`. `content` is a JPEG file, or else the finished pixels."""

    content: bytes | Array
    job: list[int]
    options: ImageOptions

    def __repr__(self) -> str:
        return f"<image of size {self.options.size} for infeed.image.on_device>"

    def __sizeof__(self) -> int:
        return memoryview(self.content).nbytes  # type: ignore[arg-type]


def _is_ordinary(data: bytes) -> bool:
    """Whether it has a usual layout. For any other, nvJPEG may fail the whole batch."""
    try:
        *_, colours, subsampling = import_extra("simplejpeg", "images").decode_jpeg_header(data)
    except (KeyError, ValueError):
        return False
    return colours in ("YCbCr", "Gray") and subsampling in ("444", "422", "420", "440", "Gray")


def deferred(renderer: "Renderer", picture: Picture, row: int) -> DeferredImage:
    """Draw an image's crop and flip, and leave it encoded if the GPU can decode and resize it."""
    from infeed.formats.images.jpeg import Jpeg

    job, options = renderer.place(picture, row), renderer.options
    reduction = max(job[j.BOX_SIZE + axis] / job[j.RESIZED + axis] for axis in range(2))
    # Stripped of its EXIF data, it is not turned by the decoder as well.
    if (
        reduction <= _MOST_REDUCTION[options.interpolation]
        and isinstance(picture, Jpeg)
        and picture.is_single_scan
        and _is_ordinary(file := picture.stripped())
    ):
        return DeferredImage(file, job, options)
    renderer.add(picture, row)
    return DeferredImage(renderer.result(row).copy(), job, options)


def _groups(images: Sequence[DeferredImage]) -> Iterator[dict[int, DeferredImage]]:
    """The images that are still encoded, by row."""
    group, pixels = {}, 0
    for row, image in enumerate(images):
        if isinstance(image.content, bytes):
            group[row] = image
            pixels += image.job[j.PICTURE_ROWS] * image.job[j.PICTURE_COLUMNS]
        if group and (pixels >= GROUP_PIXELS or row == len(images) - 1):
            yield group
            group, pixels = {}, 0


def _resized(torch: Any, pixels: Any, image: DeferredImage) -> Any:
    """From a decoded picture with its channels first, to the result's unrounded values."""
    top, left, rows, columns, *resized, down, across, height, width = image.job[j.BOX_START : j.SOURCE]
    turn = Turn(*map(bool, image.job[j.TRANSPOSED : j.HEIGHT]))
    mode = TORCH_MODES[image.options.interpolation]
    kept = pixels[None, :, top : top + rows, left : left + columns].float()
    antialias = mode != "nearest-exact"
    values = torch.nn.functional.interpolate(kept, resized, mode=mode, antialias=antialias)
    values = values[0, :, down : down + height, across : across + width]
    values = values.permute((2, 1, 0) if turn.transposed else (1, 2, 0))
    axes = [axis for axis, flipped in enumerate(turn[1:]) if flipped]
    return values.flip(axes) if axes else values


@functools.cache
def _side_stream(torch: Any, device: Any) -> Any:
    return torch.cuda.Stream(device)


def finished(images: Sequence[DeferredImage], device: Any) -> Any:
    """One uint8 tensor of the images, safe to use on the caller's stream.

    The work runs on a stream of its own, so that it need not wait for the training step that is queued.
    """
    torch, decoders = import_extra("torch", "nvjpeg"), import_extra("torchcodec.decoders", "nvjpeg")
    sizes = {image.options.size or (0, 0) for image in images} or {(0, 0)}
    if len(sizes) > 1:
        raise ValueError(f"the images of a batch must have one size, not {sorted(sizes)}")
    size, device = sizes.pop(), torch.empty(0, device=device).device
    stream = _side_stream(torch, device) if device.type == "cuda" else None
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        batch = torch.empty((len(images), *size, 3), dtype=torch.uint8, device=device)
        for group in _groups(images):
            if stream:
                # nvJPEG writes on yet another stream, to memory that the last group's resizing may still read.
                stream.synchronize()
            files = [image.content for image in group.values()]
            decoded = zip(decoders.decode_jpeg(files, mode="RGB", device=device), group.values(), strict=True)
            values = torch.stack([_resized(torch, pixels, image) for pixels, image in decoded])
            batch[list(group)] = values.round_().clamp_(0, 255).to(torch.uint8)
        for row, image in enumerate(images):
            if not isinstance(image.content, bytes):
                batch[row] = torch.from_numpy(image.content).to(device)
    if stream:
        torch.cuda.current_stream(device).wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream(device))
    return batch
