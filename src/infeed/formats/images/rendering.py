"""Many images into one buffer. Small ones are rendered together, in one call without the GIL."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, address_of, starts_of
from infeed.block.columns import Column, Dense, Ragged
from infeed.block.memory import HOST
from infeed.block.values import column_of
from infeed.formats.images import jobs as j
from infeed.formats.images import kernels, placing
from infeed.formats.images.geometry import Box, settings_of
from infeed.formats.images.jpeg import PlainJpegs
from infeed.formats.images.opening import has_channels_first, is_in_mode
from infeed.formats.images.options import INTERPOLATIONS, ImageOptions
from infeed.formats.images.pictures import MAX_PIXELS, Picture, checked_size
from infeed.formats.images.program import Program, program_of

# Gets the items in a row and their dtype.
Claim = Callable[[int, np.dtype[Any]], Array | None]
# A run is rendered once it has this many decoded bytes, while they are still in the CPU's cache.
_RUN_BYTES = 1 << 17


def draws_of(key: int | None, row_keys: Indices, count: int) -> Array:
    """Return at least `count` random numbers for each row."""
    draws = np.empty((len(row_keys), count + -count % 4))
    if key is not None:
        placing.draw(key, np.ascontiguousarray(row_keys), draws)
    return draws


class Renderer:
    """Renders one field of some rows, each of which has a row of `draws`.

    `claim` may give memory in a batch for the results, which then begin at row `first` of it.
    """

    def __init__(self, options: ImageOptions, draws: Array, claim: Claim | None = None, first: int = 0) -> None:
        self._claim, self._first = claim, first
        self.options, self.jobs = options, np.zeros((len(draws), j.COLUMNS), np.int64)
        self._draws, self._filter = draws, INTERPOLATIONS.index(options.interpolation)
        settings = *(options.size or (0, 0)), options.short_side or 0, options.flip, self._filter
        self._settings = np.array([*settings, *settings_of(options.crop), *[0] * 5], float)
        steps, used = [np.empty((len(draws), 0, j.STEP_COLUMNS))], options.geometry_draws
        for each in options.augment:
            steps.append(each.steps(draws[:, used : used + each.draws]))
            used += each.draws
        self._steps = np.concatenate(steps, axis=1) if options.augment else steps[0]
        self._only_moves = not (options.augment or options.normalize or options.channels_first)
        # The results: with a size, one array for the rows that are like the first; and one for each other.
        self._whole: Array | None = None
        self._batch: Array | None = None
        self._apart: dict[int, Array] = {}
        # The run: its dtype and channels, its program, its rows, and the pixels that they read.
        self._kind: Any = None
        self._program: Program
        self._start = self._stop = self._nbytes = self._target = self._row_bytes = 0
        self._sources: list[Array] = []

    def place(self, picture: Picture, row: int) -> list[int]:
        """Draw a picture's crop and flip, and return its job."""
        job = self.jobs[row]
        job[: j.HEIGHT] = *picture.size, *picture.turn
        placing.place(self.jobs, row, row + 1, self._draws, self._settings)
        values: list[int] = job.tolist()
        if not 0 < values[j.HEIGHT] * values[j.WIDTH] <= MAX_PIXELS:
            checked_size(values[j.HEIGHT], values[j.WIDTH])
            raise ValueError(
                f"the image has size {picture.turn.of_size(picture.size)}, which is too small for a crop of "
                f"{self.options.size}: pass short_side, or RandomCrop(pad_if_needed=True)"
            )
        return values

    def _fitting(self) -> Array:
        """Mark the placed jobs that `place` would not refuse."""
        areas = self.jobs[:, j.HEIGHT] * self.jobs[:, j.WIDTH].astype(float)
        return np.asarray((areas > 0) & (areas <= MAX_PIXELS))

    def add(self, picture: Picture, row: int) -> None:
        """Decode a picture. Rows must ascend, and a result is complete only after `flush`."""
        job, options = self.place(picture, row), self.options
        needed = Box(*job[j.NEEDED_TOP : j.MOST_REDUCTION])
        pixels, top, left, reduction = picture.pixels(needed, job[j.MOST_REDUCTION], options.mode)
        shape = pixels.shape
        if self._kind != (kind := (pixels.dtype, shape[2:])):
            self._begin(kind)
        if not (
            target := self._target + row * self._row_bytes if self._target else self._own_target(pixels, row)
        ):
            return
        is_indexed = picture.has_palette and options.mode == "unchanged"
        radius = j.NEAREST if is_indexed else self._filter
        source = pixels.ctypes.data, shape[0], shape[1], top, left, reduction
        self.jobs[row, j.SOURCE : j.CHANNELS] = *source, radius, target
        self._queue(pixels, row)

    def adder(self, files: Ragged) -> Callable[[int], bool]:
        """Return a quick `add` for the files that are plain JPEGs. For any other, or a faulty one, it is False.

        It needs a mode of "RGB" or "L".
        """
        jpegs, jobs, channels = PlainJpegs(files), self.jobs, len(self.options.mode)
        self._begin((np.dtype(np.uint8), (channels,)))
        jobs[:, : j.TRANSPOSED], jobs[:, j.FILTER] = jpegs.sizes, self._filter
        placing.place(jobs, 0, len(jobs), self._draws, self._settings)
        jobs[:, j.TARGET] = self._target + self._row_bytes * np.arange(len(jobs))
        is_plain, decode = (jpegs.is_plain & self._fitting()).tolist(), jpegs.decoder(jobs, channels)

        def add(row: int) -> bool:
            if not is_plain[row] or (pixels := decode(row)) is None:
                jobs[row, j.SOURCE] = 0
                return False
            if not self._target:
                jobs[row, j.TARGET] = self._own_target(pixels, row)
            self._queue(pixels, row)
            return True

        return add

    def _own_target(self, pixels: Array, row: int) -> int:
        """Give a row an array of its own, and return its address, or 0 if the pixels are the result."""
        job = self.jobs[row].tolist()
        if self._only_moves and pixels.flags.writeable and _is_whole(job):
            self._apart[row], self.jobs[row, j.SOURCE] = pixels, 0
            return 0
        shape = self.options.shape((job[j.HEIGHT], job[j.WIDTH]), pixels.shape[2:])
        self._apart[row] = np.empty(shape, self._program.dtype)
        return address_of(self._apart[row])

    def _queue(self, pixels: Array, row: int) -> None:
        self._sources.append(pixels)
        self._stop, self._nbytes = row + 1, self._nbytes + pixels.nbytes
        if self._nbytes >= _RUN_BYTES:
            self.flush()

    def _begin(self, kind: tuple[np.dtype[Any], tuple[int, ...]]) -> None:
        """Start a run of another kind of pixels."""
        self.flush()
        program, size = program_of(self.options, kind[0], math.prod(kind[1])), self.options.size
        self._kind, self._program, self._target = kind, program, 0
        if size:
            shape = len(self.jobs), *self.options.shape(size, kind[1])
            if self._whole is None:
                self._whole = self._memory(math.prod(shape[1:]), program.dtype).reshape(shape)
            if (self._whole.shape, self._whole.dtype) == (shape, program.dtype):
                self._target, self._row_bytes = address_of(self._whole), self._whole[0].nbytes

    def _memory(self, row_items: int, dtype: np.dtype[Any]) -> Array:
        count = len(self.jobs)
        self._batch = self._claim(row_items, dtype) if self._claim else None
        if self._batch is None:
            return HOST.empty(count * row_items, dtype)
        return self._batch[self._first * row_items : (self._first + count) * row_items]

    def flush(self) -> None:
        if self._start < 0:
            raise MemoryError("there was not enough memory to resize or augment an image")
        if self._start < self._stop:
            # If this fails, a whole run is unfinished, and not only the row that ended it.
            start, self._start, program = self._start, -1, self._program
            kernels.render(self.jobs, start, self._stop, self._steps, program.shared, program.code)
            self._start, self._sources, self._nbytes = self._stop, [], 0

    def result(self, row: int) -> Array:
        """Return the image of a row that was added."""
        self.flush()
        return self._apart[row] if self._whole is None or row in self._apart else self._whole[row]

    def column(self, rows: Indices) -> Column:
        """Return the images of some rows that were added."""
        self.flush()
        if self._whole is not None and not self._apart:
            whole: Column = Dense(self._whole)
            if self._batch is not None:
                # Columns that lie in one array are joined and batched without a copy.
                whole = Ragged.borrowing(self._whole, np.arange(len(self._whole)))
                whole.flat = self._batch
            return whole.slice(0, len(rows)) if rows[-1] < len(rows) else whole.take(rows)
        images = [self.result(row) for row in rows.tolist()]
        # Such images go into a cache, which can then lend them without a copy.
        if self.options.short_side and len({(image.dtype, image.ndim) for image in images}) == 1:
            return Ragged.of_arrays(images)
        return column_of(images)

    def of_arrays(self, column: Ragged) -> Column | None:
        """Render all rows, with no Python for each. None if some row needs `add`, to convert or refuse it."""
        shapes, jobs, options = column.shapes, self.jobs, self.options
        if shapes.shape[1] not in (2, 3) or column.dtype.kind not in "biuf" or not column.dtype.isnative:
            return None
        channels = tuple(shapes[0, 2:].tolist())
        if not (
            shapes.all()
            and (shapes[:, 2:] == channels).all()
            and is_in_mode(options.mode, column.dtype, channels)
        ):
            return None
        if np.any(has_channels_first(shapes.T)):
            return None
        jobs[:, : j.TRANSPOSED] = jobs[:, j.SOURCE_SIZE : j.SOURCE_START] = shapes[:, :2]
        placing.place(jobs, 0, len(jobs), self._draws, self._settings)
        if not self._fitting().all():
            return None
        try:
            self._begin((column.dtype, channels))
        except ValueError:
            return None
        items, program = jobs[:, j.HEIGHT] * jobs[:, j.WIDTH] * math.prod(channels), self._program
        flat, starts = (
            HOST.empty(int(items.sum()), program.dtype) if self._whole is None else self._whole,
            starts_of(items),
        )
        jobs[:, j.SOURCE], jobs[:, j.TARGET] = column.addresses, address_of(flat) + starts * flat.itemsize
        jobs[:, j.REDUCTION : j.TARGET] = 1, self._filter
        kernels.render(jobs, 0, len(jobs), self._steps, program.shared, program.code)
        if options.size:
            return self.column(np.arange(len(jobs)))
        sizes = np.broadcast_arrays(*options.shape((jobs[:, j.HEIGHT], jobs[:, j.WIDTH]), channels))
        return Ragged.within(flat, starts, np.stack(sizes, axis=1))


def _is_whole(job: list[int]) -> bool:
    """Whether a job only copies its picture."""
    size = job[: j.TRANSPOSED]
    is_turned = any(job[j.TRANSPOSED : j.HEIGHT])
    return not is_turned and job[j.BOX_START : j.SOURCE] == [0, 0, *size, *size, 0, 0, *size]
