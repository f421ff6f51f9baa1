"""Many images into one buffer. Small ones are resized together, in one call without the GIL."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.formats.images.options import INTERPOLATIONS, DecodeOptions, open_picture

# A run is resized once it has this many bytes, decoded and wanted, while they are still in the CPU's cache.
_RUN_BYTES = 1 << 18


class Renderer:
    """Decodes images into the rows of `targets`, which is complete after `flush`."""

    def __init__(self, options: DecodeOptions, targets: Array) -> None:
        self._options, self._targets = options, targets
        self._pixels: list[memoryview] = []
        self._jobs: list[int] = []
        self._nbytes = 0

    def add(self, data: Any, rng: Any, row: int) -> None:
        picture, options = open_picture(data), self._options
        box, turn = options.choose(picture, rng)
        pixels, box, reduction = picture.pixels(box, options.reduction(box, turn))
        self._pixels.append(pixels.data)
        self._jobs += (*pixels.shape[:2], *box, reduction, *turn, row)
        self._nbytes += pixels.nbytes + self._targets.strides[0]
        if self._nbytes >= _RUN_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._pixels:
            return
        from infeed.formats.images import kernels

        run, jobs = self._pixels, np.array(self._jobs, np.int64).reshape(len(self._pixels), -1)
        self._pixels, self._jobs, self._nbytes = [], [], 0
        sources = np.frombuffer(b"".join(run) if run[1:] else run[0].toreadonly(), np.uint8)
        kernels.resize_each(sources, jobs, INTERPOLATIONS.index(self._options.interpolation), self._targets)
