"""Many images into one buffer. Runs of JPEGs that share their tables take one call, without the GIL."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.formats.images.geometry import Box, Turn
from infeed.formats.images.jpeg import Jpeg
from infeed.formats.images.recipe import INTERPOLATIONS, Recipe, open_picture
from infeed.formats.images.tables import Tables

# A run is rendered once it has this many pixels, stored and wanted, so that a task's time limit holds.
_RUN_PIXELS = 1 << 20


class Renderer:
    """`targets` is complete after `finish`, and a call of `retry` for each row that it names."""

    def __init__(self, recipe: Recipe, targets: Array) -> None:
        self._recipe, self._targets = recipe, targets
        self._tables: Tables | None = None
        self._run: list[tuple[int, Jpeg, Box, Turn]] = []
        self._failed: dict[int, tuple[Jpeg, Box, Turn]] = {}
        self._pixels = 0

    def add(self, data: Any, rng: Any, row: int) -> None:
        picture = open_picture(data)
        box, turn = self._recipe.choose(picture, rng)
        if not (isinstance(picture, Jpeg) and (tables := picture.header.tables())):
            self._recipe.render(picture, box, turn, self._targets[row])
            return
        if tables is not self._tables or self._pixels >= _RUN_PIXELS:
            self._render()
        self._tables = tables
        self._run.append((row, picture, box, turn))
        self._pixels += picture.size[0] * picture.size[1] + self._targets.strides[0] // 3

    def _render(self) -> None:
        if not self._run:
            return
        from infeed.formats.images import jpeg_kernels

        run, self._run, self._pixels, recipe = self._run, [], 0, self._recipe
        jobs = [
            (*picture.numbers(box, recipe.reduction(box, turn)), *turn, row, len(picture.scan))
            for row, picture, box, turn in run
        ]
        scans = b"".join([picture.scan for _, picture, _, _ in run]) if run[1:] else run[0][1].scan
        radius = INTERPOLATIONS.index(recipe.interpolation)
        failed = jpeg_kernels.render(
            np.frombuffer(scans, np.uint8), self._tables, np.array(jobs, np.int64), radius, self._targets
        )
        self._failed |= {run[index][0]: run[index][1:] for index in failed.nonzero()[0]}

    def finish(self) -> list[int]:
        """The rows whose data was not as expected."""
        self._render()
        return list(self._failed)

    def retry(self, row: int) -> None:
        """libjpeg decodes the row, or says what is wrong with it."""
        self._recipe.render(*self._failed[row], self._targets[row])
