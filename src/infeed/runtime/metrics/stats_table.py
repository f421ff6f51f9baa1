"""One stage's statistics, and a table of them as text, in colour and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

_HEADINGS = ("stage", "rows", "bytes", "busy", "waited for", "workers", "buffer", "skipped")
_MARK = "<- bottleneck"


@dataclass(frozen=True)
class StageStats:
    """What one stage has done. `rows` and `bytes` are what it gave; after batching, a row is a batch.

    `busy_seconds` is its own work, summed over its workers. `waiting_seconds` is how long the next stage
    waited at its buffer, and `buffer_fill`, from 0 to 1, how full that buffer was on average, if it has one.
    `depth` counts the interleaves that it is inside.
    """

    name: str
    kind: str
    label: str
    depth: int
    rows: int
    bytes: int
    busy_seconds: float
    waiting_seconds: float
    parallelism: int
    executor: str | None
    buffer_fill: float | None
    skipped_errors: int


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{max(seconds, 0) * 1e3:.0f} ms"


def _cells(stage: StageStats) -> list[str]:
    from rich.filesize import decimal

    return [
        "  " * stage.depth + stage.label,
        f"{stage.rows:,}" if stage.rows else "",
        decimal(stage.bytes) if stage.bytes else "",
        duration(stage.busy_seconds),
        "" if stage.buffer_fill is None else duration(stage.waiting_seconds),
        f"{stage.parallelism} {stage.executor}" if stage.executor else "",
        "" if stage.buffer_fill is None else f"{stage.buffer_fill:.0%}",
        f"{stage.skipped_errors:,}" if stage.skipped_errors else "",
    ]


class Table(NamedTuple):
    """Lays out statistics. Names are users' text: a label holds a name's `repr`, so no control characters."""

    stages: Sequence[StageStats]
    marked: StageStats | None
    summary: list[str]

    def _lines(self) -> list[tuple[str, str]]:
        """Each line, with its style in a terminal."""
        from rich.cells import cell_len

        rows = [list(_HEADINGS), *map(_cells, self.stages)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for stage, (label, *numbers) in zip([None, *self.stages], rows, strict=True):
            label += " " * (widths[0] - cell_len(label))
            line = "  ".join([label, *map(str.rjust, numbers, widths[1:])])
            if stage is None:
                lines += [(line, "bold"), ("-" * len(line), "dim")]
            else:
                lines.append((f"{line}  {_MARK}", "bold red") if stage is self.marked else (line.rstrip(), ""))
        return [*lines, ("", "")] * bool(self.stages) + [(line, "bold") for line in self.summary]

    def text(self) -> str:
        return "\n".join(line for line, _ in self._lines())

    def styled(self) -> Any:
        from rich.text import Text

        return Text("\n").join(Text(line, style) for line, style in self._lines())

    def html(self) -> str:
        rows = [_html_row("th", _HEADINGS, "")]
        for stage in self.stages:
            style = "font-weight:bold;background:rgba(255,80,60,0.2)" if stage is self.marked else ""
            rows.append(_html_row("td", _cells(stage), style))
        return f"<table>{''.join(rows)}</table><p>{'<br>'.join(map(escape, self.summary))}</p>"


def _html_row(tag: str, cells: Sequence[str], style: str) -> str:
    sides = ["left"] + ["right"] * (len(cells) - 1)
    parts = (
        f'<{tag} style="text-align:{side};white-space:pre">{escape(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
    )
    return f'<tr style="{style}">{"".join(parts)}</tr>'
