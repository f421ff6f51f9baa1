"""Finding the members of a tar archive: the ustar, GNU and PAX headers."""

from typing import Any

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel

BLOCK = 512
LONGEST_NAME = 4096
LARGEST_EXTENDED_HEADER = 1 << 24
MORE, END, BAD_HEADER, BAD_EXTENDED_HEADER, LONG_NAME, SPARSE = range(6)
# The columns of a member. FIRST_HEADER counts the extended headers before its own.
FIRST_HEADER, START, SIZE = range(3)

_NAME_BYTES, _SIZE, _CHECKSUM, _TYPE, _MAGIC, _PREFIX, _PREFIX_BYTES = 100, 124, 148, 156, 257, 345, 155
_SPACE, _SLASH, _ZERO, _NEWLINE = b" /0\n"
_FILES = tuple(b"\x0007")
_LINKS = tuple(b"12")
# Stands for the size of a hard or symbolic link.
LINK = -1
# Links, devices and folders: no data follows, whatever their size says.
_WITHOUT_DATA = tuple(b"123456")
_EXTENDED = tuple(b"xXLKg")
_PAX, _SOLARIS_PAX, _GLOBAL, _GNU_NAME, _GNU_SPARSE = b"xXgLS"
_USTAR, _PAX_PATH, _PAX_SIZE, _PAX_SPARSE = b"ustar\0", b"path=", b"size=", b"GNU.sparse."
# Larger numbers are all too large, and stay clear of overflow.
_HUGE = 1 << 54


@kernel
def _digits(data: Array, at: int, end: int, base: int) -> tuple[Any, int]:
    value = 0
    while at < end and _ZERO <= data[at] < _ZERO + base:
        value = min(value * base + data[at] - _ZERO, _HUGE)
        at += 1
    return value, at


@kernel
def _number(data: Array, at: int, end: int) -> Any:
    """A header's octal or base-256 field; -1 if it is neither."""
    value = 0
    if data[at] == 0x80:
        for index in range(at + 1, end):
            value = min(value * 256 + data[index], _HUGE)
        return value
    while at < end and data[at] == _SPACE:
        at += 1
    value, at = _digits(data, at, end, 8)
    return value if at == end or data[at] == 0 or data[at] == _SPACE else -1


@kernel
def _begins(data: Array, at: int, end: int, text: bytes) -> bool:
    matched = 0
    while matched < len(text) and at + matched < end and data[at + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@kernel
def _append(names: Array, used: int, data: Array, at: int, end: int) -> int:
    """Copy the text that ends at a zero byte or at `end`."""
    while at < end and data[at]:
        names[used] = data[at]
        used, at = used + 1, at + 1
    return used


@kernel
def _check_header(header: Array) -> int:
    total = high = 0
    for index in range(BLOCK):
        total += header[index]
        high += header[index] >> 7
    if total == 0:
        return END
    for index in range(_CHECKSUM, _TYPE):
        total += _SPACE - header[index]
    # Some old writers summed signed bytes.
    stated = _number(header, _CHECKSUM, _TYPE)
    return MORE if stated >= 0 and stated in (total, total - 256 * high) else BAD_HEADER


@kernel
def _pax(data: Array, at: int, end: int, name: int, name_end: int, size: int) -> tuple[int, int, int, int]:
    """Apply records of the form "length key=value\\n". Returns a reason, the name's span and the size."""
    while at < end and data[at]:
        length, key = _digits(data, at, end, 10)
        at += length
        if not key + 1 < at <= end or data[key] != _SPACE or data[at - 1] != _NEWLINE:
            return BAD_EXTENDED_HEADER, name, name_end, size
        key += 1
        if _begins(data, key, at, _PAX_PATH):
            name, name_end = key + len(_PAX_PATH), at - 1
        elif _begins(data, key, at, _PAX_SIZE):
            size, stop = _digits(data, key + len(_PAX_SIZE), at, 10)
            if stop != at - 1:
                return BAD_EXTENDED_HEADER, name, name_end, size
        elif _begins(data, key, at, _PAX_SPARSE):
            return SPARSE, name, name_end, size
    return MORE, name, name_end, size


@kernel
def scan(data: Array, members: Indices, names: Array) -> tuple[int, int, int, int, int]:
    """List the files and links, with their names in `names`, each ended by a zero. The last may be incomplete.

    Returns their number, the bytes in `names`, the reason for stopping, where the first unfinished entry
    begins, and how far `data` would have to reach to go on.
    """
    count = used = first = at = name = name_end = 0
    reason, stated_size = MORE, -1
    while at + BLOCK <= len(data):
        reason = _check_header(data[at : at + BLOCK])
        kind, start = data[at + _TYPE], at + BLOCK
        size = _number(data, at + _SIZE, at + _SIZE + 12)
        if reason == END and at != first:
            reason = BAD_EXTENDED_HEADER
        elif reason == MORE and (size < 0 or kind == _GNU_SPARSE):
            reason = BAD_HEADER if size < 0 else SPARSE
        if reason != MORE:
            break
        if kind in _EXTENDED:
            if size > LARGEST_EXTENDED_HEADER:
                reason = BAD_EXTENDED_HEADER
            elif start + size <= len(data) and kind == _GNU_NAME:
                name, name_end = start, start + size
            elif start + size <= len(data) and kind in (_PAX, _SOLARIS_PAX):
                reason, name, name_end, stated_size = _pax(
                    data, start, start + size, name, name_end, stated_size
                )
            if name_end - name > LONGEST_NAME:
                reason = LONG_NAME
            if reason != MORE:
                break
        elif kind in _WITHOUT_DATA:
            size = 0
        elif stated_size >= 0:
            size = stated_size
        if kind in _FILES or kind in _LINKS:
            if name == name_end:
                name, name_end = at, at + _NAME_BYTES
                if data[at + _PREFIX] and _begins(data, at + _MAGIC, start, _USTAR):
                    used = _append(names, used, data, at + _PREFIX, at + _PREFIX + _PREFIX_BYTES)
                    names[used] = _SLASH
                    used += 1
            used = _append(names, used, data, name, name_end) + 1
            names[used - 1] = 0
            members[count, FIRST_HEADER], members[count, START], members[count, SIZE] = first, start, size
            if kind in _LINKS:
                members[count, SIZE] = LINK
            count += 1
        at = start + (size + BLOCK - 1) // BLOCK * BLOCK
        # An extended header belongs to the entry after it, unless it is the whole archive's.
        if at <= len(data) and (kind not in _EXTENDED or (kind == _GLOBAL and first == start - BLOCK)):
            first, name, name_end, stated_size = at, 0, 0, -1
    return count, used, reason, first, at + BLOCK
