"""How figures are written."""

from benchmarks.runner import library

UNMEASURED = "not measured"


def significant(value):
    """Three digits, without an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def rate(value):
    unit, suffix = (1e6, "M") if value >= 999_500 else (1e3, "k") if value >= 999.5 else (1, "")
    return significant(value / unit) + suffix


def size(nbytes):
    return (
        f"{rate(nbytes)}B".replace("MB", " MB").replace("kB", " kB") if nbytes >= 999.5 else f"{nbytes:.0f} B"
    )


def duration(seconds):
    return f"{significant(seconds)} s" if seconds >= 0.9995 else f"{significant(seconds * 1000)} ms"


def times(ratio):
    return f"{ratio:.2f}x" if ratio < 10 else f"{significant(ratio)}x"


def peer_name(side):
    """As "library (spelling)"."""
    return side if side == library(side) else side.replace(": ", " (", 1) + ")"


def table(header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
