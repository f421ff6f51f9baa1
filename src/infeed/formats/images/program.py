"""The compiled steps and the constants that render one kind of pixels with some options."""

import functools
from statistics import NormalDist
from typing import Any

import numpy as np

from infeed.block.arrays import Array, address_of
from infeed.block.spec import cast_exactly
from infeed.formats.images import augment_kernels, kernels, resizing
from infeed.formats.images import jobs as j
from infeed.formats.images.augment import NOISE_LEVELS, RandomErasing
from infeed.formats.images.geometry import PADDING_MODES
from infeed.formats.images.options import ImageOptions
from infeed.formats.images.steps import address_of_step

_FILTERED = tuple(map(np.dtype, (np.uint8, np.uint16, np.int16, np.float32, np.float64)))
_AUGMENTING = {
    j.WARP: augment_kernels.warp,
    j.SHARPEN: augment_kernels.sharpen,
    j.SATURATE: augment_kernels.saturate,
    j.SHIFT_HUE: augment_kernels.shift_hue,
    **dict.fromkeys(j.TONES, augment_kernels.tone),
}


def _bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Steps that only move values take them as integers, so that all types of one size share their code."""
    return np.dtype(f"u{dtype.itemsize}")


def _colour(name: str, values: tuple[float, ...], dtype: np.dtype[Any], channels: int) -> Array:
    colour = cast_exactly(np.array(values), dtype, round_floats=True)
    if colour is None:
        raise ValueError(f"{name} is {values}, which the image's {dtype} values cannot hold")
    return np.resize(colour, channels)


class Program:
    """`shared` and `code` are arguments of `kernels.render`, and `dtype` is that of the results."""

    def __init__(self, options: ImageOptions, dtype: np.dtype[Any], channels: int) -> None:
        options.check_pixels(dtype, channels)
        self.dtype = dtype if options.dtype is None else options.dtype
        padding_mode = PADDING_MODES.index(getattr(options.crop, "padding_mode", "constant"))
        pixel_bytes = channels * dtype.itemsize, channels * self.dtype.itemsize
        self.shared = np.array([channels, *pixel_bytes, options.channels_first, padding_mode])
        self.code = np.zeros((j.KINDS, 2), np.int64)
        self._constants: list[Array] = []
        fill = _colour("fill", getattr(options.crop, "fill", (0,)), dtype, channels)
        self._add(j.PICK, address_of_step(kernels.pick, numbers=np.uint8), fill)
        if options.resizes and options.interpolation != "nearest":
            self._add_resizing(dtype)
        if options.normalize:
            self._add_normalizing(options.normalize, dtype, channels)
        elif options.channels_first and channels > 1:
            self._add(j.CONVERT, address_of_step(kernels.to_planes, _bits(dtype), _bits(dtype)))
        for each in options.augment:
            if isinstance(each, RandomErasing):
                self._add_erasing(each.value, channels)
            for kind in _AUGMENTING.keys() & each.kinds:
                # A grey image has no colours to change, and a step without code is left out.
                if channels == 3 or kind not in (j.SATURATE, j.SHIFT_HUE):
                    self._add(kind, address_of_step(_AUGMENTING[kind]))

    def _add(self, kind: int, function: int, constants: Array | None = None) -> None:
        self.code[kind, 0] = function
        if constants is not None:
            self._constants.append(constants)
            self.code[kind, 1] = address_of(constants)

    def _add_resizing(self, dtype: np.dtype[Any]) -> None:
        if dtype not in _FILTERED:
            raise ValueError(f"{dtype} pixels are resized only with interpolation 'nearest', as labels are")
        limits = (0, 0, 0) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max, 0.5)
        function = address_of_step(resizing.resize, dtype, dtype, np.float32)
        self._add(j.RESIZE, function, np.array(limits, np.float32))

    def _add_normalizing(self, normalize: Any, dtype: np.dtype[Any], channels: int) -> None:
        (mean, std), most = (np.resize(each, channels) for each in normalize), np.iinfo(dtype).max
        numbers = np.array([1 / (most * std), -mean / std], np.float32)
        if self.dtype == np.float32 and channels == 3:
            self._add(j.CONVERT, address_of_step(kernels.scale, dtype, np.float32, np.float32), numbers)
            return
        table = np.arange(most + 1, dtype=np.float32) * numbers[0, :, None] + numbers[1, :, None]
        function = address_of_step(kernels.look_up, dtype, _bits(self.dtype), _bits(self.dtype))
        self._add(j.CONVERT, function, table.astype(self.dtype))

    def _add_erasing(self, value: Any, channels: int) -> None:
        if value != "random":
            values = _colour("RandomErasing's value", value, self.dtype, channels)
        else:
            shares = (np.arange(NOISE_LEVELS) + 0.5) / NOISE_LEVELS
            values = np.array(list(map(NormalDist().inv_cdf, shares.tolist()))).astype(self.dtype)
        self._add(j.ERASE, address_of_step(kernels.erase, _bits(self.dtype), _bits(self.dtype)), values)


program_of = functools.lru_cache(64)(Program)
