"""What the cells of a CSV column mean.

Arrow converts a column whose cells are all plain. Where it refuses, `converted` does, and the two agree.
"""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from infeed.block.columns import Column, Objects
from infeed.block.values import column_of
from infeed.formats.common.arrow_columns import column_of_array, filled, mask, numpy_dtype
from infeed.formats.common.chunks import Ambiguity
from infeed.formats.jsonl.values import integer_type

# In a column that is not text.
NULLS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N")
_BOOLEANS = ("true", "false", "True", "False", "TRUE", "FALSE")
# A column is of numbers, or of booleans, if this share of its sampled cells is. The others are bad rows.
_MOST = 0.95
_INTEGER = r"[-+]?[0-9]+"
_NUMBER = r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(?i:nan|inf|infinity))"
_BOOLEAN = "(?i:true|false)"
# Digits that a number would not give back: postcodes, telephone numbers, fingerprints.
_CODE = r"0[0-9][0-9.]*|\+[0-9]{7,}|[0-9]{41,}"
_GROUPS = "[0-9]{1,3}(%s[0-9]{3})+"
_MINUS = "\u2212"
_SPACES = "[ \xa0\u202f]"
# A number as a spreadsheet or another locale shows it.
_FORMATTED = (
    rf"[-+{_MINUS}(]?([0-9]+([.,][0-9]+)?|{_GROUPS % ','}(\.[0-9]+)?|{_GROUPS % '[.]'},[0-9]+"
    rf"|{_GROUPS % _SPACES}([.,][0-9]+)?)[-)]?|#(DIV/0|NUM|REF|VALUE|NULL)!|#NAME\?"
)
_ANY_NUMBER = re.compile(rf"[-+]?[0-9.]*[0-9][eE][-+]?[0-9]+|[-+]?\.[0-9]+|{_FORMATTED}")


class Kind(NamedTuple):
    """A column's Arrow type, and whether the user gave it."""

    type: Any
    declared: bool = False

    @property
    def parsed_as(self) -> Any:
        return pa.float64() if types.is_floating(self.type) else self.type


class Notation(NamedTuple):
    """How a file writes numbers."""

    decimal: str = "."
    thousands: str | None = None
    # Whether the user gave a mark.
    declared: bool = False

    def plain(self, cells: Any) -> Any:
        """Text cells without spaces around them, and numbers in this notation as Python would write them."""
        cells = pc.utf8_trim_whitespace(cells)
        if self.thousands:
            mark = _SPACES if self.thousands.isspace() else f"[{self.thousands}]"
            grouped = _matches(cells, rf"[-+]?{_GROUPS % mark}([{self.decimal}][0-9]+)?")
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, mark, ""), cells)
        if self.decimal == ",":
            for old, new in (",\0", ".,", "\0."):
                cells = pc.replace_substring(cells, old, new)
        return cells


def is_number(cell: str) -> bool:
    """Whether a person would call it one."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def as_text(cells: Any) -> Any:
    """Bytes as text, with a null for each cell that is not UTF-8."""
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        texts = [(cell.decode(errors="ignore"), cell) for cell in cells.to_pylist()]
        return pa.array([text if text.encode() == cell else None for text, cell in texts], pa.string())


def _is_null(cells: Any) -> Any:
    return pc.is_in(cells, pa.array(NULLS))


def _present(cells: Any) -> Any:
    return cells.filter(pc.invert(_is_null(cells))).drop_null()


def inferred(cells: Any) -> Any:
    """The type of a column, from plain cells."""
    cells = _present(cells)
    if not len(cells) or pc.any(_matches(cells, _CODE)).as_py():
        return pa.string()
    numbers = cells.filter(_matches(cells, _NUMBER))
    if len(numbers) < _MOST * len(cells):
        if _matches(cells, _BOOLEAN).true_count >= _MOST * len(cells):
            return pa.bool_()
        if _matches(cells, f"{_NUMBER}|{_FORMATTED}").false_count:
            return pa.string()
    if not len(numbers) or _matches(numbers, _INTEGER).false_count:
        return pa.float64()
    extremes = numbers.filter(_matches(numbers, "-.*|.{19,41}")).to_pylist()
    large = [int(cell) for cell in extremes if len(cell) < 99]
    return integer_type(min(large, default=0), max(large, default=0))


def doubt(cells: Any, name: str) -> str | None:
    """A warning for a column that was taken for text, though most of its plain cells are not."""
    cells = _present(cells)
    for pattern, what, dtype in (_NUMBER, "numbers", "float"), (_BOOLEAN, "booleans", "bool"):
        others = cells.filter(pc.invert(_matches(cells, pattern)))
        if 0 < 2 * len(others) < len(cells):
            return (
                f"column {name!r} is read as text, since only {len(cells) - len(others)} of its {len(cells)} "
                f"sampled cells are {what} ({others[0].as_py()[:60]!r} is not): pass dtypes={{{name!r}: str}} "
                f"if it is text, or dtypes={{{name!r}: {dtype}}} to make the others bad rows"
            )
    return None


def conversion(notation: Notation) -> dict[str, Any]:
    """Options under which Arrow's reader agrees with `converted` on each cell that it takes.

    The caller rules out the two exceptions: integers that begin with a zero, and those too large for a float.
    """
    return {
        "null_values": NULLS,
        "true_values": _BOOLEANS[::2],
        "false_values": _BOOLEANS[1::2],
        "check_utf8": False,
        "decimal_point": notation.decimal,
    }


def may_be_rounded(array: Any, kind: Kind) -> bool:
    """Whether Arrow may have rounded a large integer in a column of inferred floats."""
    if kind.declared or not types.is_floating(kind.type):
        return False
    values = array.to_numpy(zero_copy_only=False)
    return bool(np.fmax.reduce(values, initial=0) >= 2**53 or np.fmin.reduce(values, initial=0) <= -(2**53))


def finished(array: Any, kind: Kind, name: str, fills: Mapping[str, Any]) -> Column:
    """A column from an array that Arrow has parsed."""
    return column_of_array(filled(array if array.type == kind.type else array.cast(kind.type), name, fills))


def converted(
    cells: Any, kind: Kind, notation: Notation, name: str, fills: Mapping[str, Any]
) -> tuple[Column, dict[int, str | None]]:
    """A column from cells as bytes, and what is wrong with each bad cell: None if it is the encoding."""
    if kind.type == pa.binary():
        return column_of_array(cells), {}
    texts = as_text(cells)
    problems: dict[int, str | None] = dict.fromkeys(mask(texts.is_null()).nonzero()[0].tolist())
    texts = texts.fill_null("")
    if kind.type == pa.string():
        return column_of_array(texts), problems
    temporal = types.is_temporal(kind.type)
    plain = (Notation() if temporal else notation).plain(texts)
    present = pc.invert(_is_null(plain))
    easy = present if temporal else _matches(plain, _easy_pattern(kind))
    try:
        array = pc.if_else(easy, plain, None).cast(kind.parsed_as)
    except pa.ArrowInvalid:
        array, easy = pa.nulls(len(plain), kind.type), pa.repeat(False, len(plain))
    column = finished(array, kind, name, fills)
    hard = (mask(present) & ~mask(easy)).nonzero()[0]
    if not len(hard):
        return column, problems
    rows, dtype = list(column.rows()), np.dtype(numpy_dtype(kind.type))
    for row, cell in zip(hard.tolist(), plain.take(hard).to_pylist(), strict=True):
        try:
            rows[row] = _value(cell, kind, dtype)
        except (ValueError, ArithmeticError):
            rows[row] = np.zeros((), dtype)[()]
            problems[row] = _problem(texts[row].as_py(), kind, notation, name)
    return (Objects(rows) if temporal else column_of(rows)), problems


def _easy_pattern(kind: Kind) -> str:
    if types.is_boolean(kind.type):
        return "|".join(_BOOLEANS)
    if types.is_integer(kind.type):
        return "-?(0|[1-9][0-9]{0,17})"
    return r"-?([0-9]{1,15}|[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?)"


def _value(cell: str, kind: Kind, dtype: np.dtype[Any]) -> Any:
    """In a column of inferred numbers, a number that the type cannot hold keeps its own."""
    if dtype.kind == "b":
        words = ["false", "true", *["0", "1"] * kind.declared]
        return np.bool_(words.index(cell.lower()) % 2)
    if dtype.kind == "M":
        return column_of_array(pa.array([cell]).cast(kind.type)).rows()[0]
    is_code = dtype.kind != "f" and not kind.declared and re.match("0[0-9]", cell)
    if is_code or not re.fullmatch(_NUMBER, cell):
        raise ValueError(cell)
    if dtype.kind == "f" and (kind.declared or not re.fullmatch(_INTEGER, cell) or float(cell) == int(cell)):
        with np.errstate(over="ignore"):
            return dtype.type(float(cell))
    number = Decimal(cell)
    whole = number.is_finite() and number == number.to_integral_value()
    if whole and dtype.kind != "f" and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        return dtype.type(int(number))
    if kind.declared:
        raise ValueError(cell)
    return int(cell) if re.fullmatch(_INTEGER, cell) else np.float64(cell)


def _problem(cell: str, kind: Kind, notation: Notation, name: str) -> str:
    found = f"has {cell[:60]!r} in column {name!r}, which is {'declared' if kind.declared else 'otherwise'}"
    options = ["decimal=", "thousands="] if re.fullmatch(r"[-+]?\d[\d.,\s]*[.,\s]\d+", cell) else []
    fix = ", ".join([*options, "or " * bool(options) + f"dtypes={{{name!r}: str}} to read the column as text"])
    problem = f"{found} {numpy_dtype(kind.type)}: pass {fix}"
    is_marked = options and is_number(cell) and not re.fullmatch(_NUMBER, cell) and not notation.declared
    is_code = re.fullmatch(_INTEGER, cell.strip()) and types.is_integer(kind.type) and not kind.declared
    return Ambiguity(problem) if is_marked or is_code else problem
