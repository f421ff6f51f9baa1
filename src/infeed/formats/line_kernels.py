"""Passes over a chunk's lines. The long loops read shifted views and have no branch, so they vectorise."""

from typing import Any

from infeed.block.jit import kernel

LF, CR, _OPEN, _CLOSE = b"\n\r{}"


@kernel
def count_lines(data: Any) -> int:
    """The number of LFs, CRLFs and CRs."""
    count = 0
    first, second = data[:-1], data[1:]
    for index in range(len(second)):
        count += (first[index] == LF) | ((first[index] == CR) & (second[index] != LF))
    return count + (1 if len(data) and (data[-1] == LF or data[-1] == CR) else 0)


@kernel
def after_last_line(data: Any) -> int:
    end = len(data)
    while end and data[end - 1] != LF and data[end - 1] != CR:
        end -= 1
    return end


@kernel
def count_objects(data: Any) -> int:
    """The number of lines that are not empty, if each lies between braces; else 0."""
    count, odd = 0, False
    first, second = data[:-1], data[1:]
    for index in range(len(second)):
        a, b = first[index], second[index]
        after, before = (a == LF) | (a == CR), (b == LF) | (b == CR)
        count += after & (b == _OPEN)
        odd |= (after & ~before & (b != _OPEN)) | (before & ~after & (a != _CLOSE))
    odd |= data[0] != _OPEN and data[0] != LF and data[0] != CR
    odd |= data[-1] != _CLOSE and data[-1] != LF and data[-1] != CR
    return 0 if odd else count + (1 if data[0] == _OPEN else 0)
