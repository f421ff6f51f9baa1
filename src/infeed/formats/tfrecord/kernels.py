"""CRC-32C, and the framing of TFRecord files."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array, Indices
from infeed.block.jit import cpu_has, inline, kernel, native
from infeed.formats.common.wire import call_function, load_8, load_32, load_64

HEADER, FOOTER = 12, 4
NEEDS_MORE, BAD_LENGTH, BAD_DATA = range(3)


def _tables() -> Array:
    """Table k has the CRC of each byte followed by k zeros."""
    tables = np.empty((8, 256), np.int64)
    crc = np.arange(256)
    for table in tables:
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
        table[:] = crc
    return tables


_TABLES = _tables()


def _instruction(context: Any) -> tuple[str, int] | None:
    """The CPU's CRC-32C instruction for 8 bytes and the width of its state."""
    triple = context.codegen().magic_tuple()[0]
    if triple.startswith("x86_64") and cpu_has(context, "sse4.2"):
        return "llvm.x86.sse42.crc32.64.64", 64
    if triple.startswith(("aarch64", "arm64")) and (cpu_has(context, "crc") or "apple" in triple):
        return "llvm.aarch64.crc32cx", 32
    return None


@native
def _has_instruction(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, _instruction(context) is not None)

    return types.boolean(), build


@native
def _crc_instruction(_: Any, crc: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        found = _instruction(context)
        if found is None:
            return arguments[0]
        state, wide = ir.IntType(found[1]), ir.IntType(64)
        crc = call_function(builder, found[0], state, builder.trunc(arguments[0], state), arguments[1])
        return builder.zext(crc, wide)

    return types.int64(types.int64, types.int64), build


@inline
def _crc_word(crc: int, word: int) -> Any:
    if _has_instruction():
        return _crc_instruction(crc, word)
    word ^= crc
    crc = 0
    for byte in range(8):
        crc ^= _TABLES[7 - byte, (word >> (8 * byte)) & 255]
    return crc


@kernel
def masked_crc(start: int, stop: int) -> Any:
    """The checksum of the bytes between two addresses, as TFRecord files store it."""
    crc = 0xFFFFFFFF
    while start + 8 <= stop:
        crc = _crc_word(crc, load_64(start, stop))
        start += 8
    for address in range(start, stop):
        crc = (crc >> 8) ^ _TABLES[0, (crc ^ load_8(address, stop)) & 255]
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


@kernel
def scan(base: int, size: int, addresses: Indices, lengths: Indices) -> tuple[int, int, int]:
    """Verify whole records, and note the address and the length of each payload.

    Returns their number, why it stopped, and the length that the next header states, or 0.
    """
    at, end, count = base, base + size, 0
    while end - at >= HEADER:
        if masked_crc(at, at + 8) != load_32(at + 8, end):
            return count, BAD_LENGTH, 0
        length = load_64(at, end)
        if length < 0 or length > end - at - HEADER - FOOTER:
            return count, NEEDS_MORE, length
        at += HEADER + length
        if masked_crc(at - length, at) != load_32(at, end):
            return count, BAD_DATA, length
        addresses[count], lengths[count] = at - length, length
        at += FOOTER
        count += 1
    return count, NEEDS_MORE, 0
