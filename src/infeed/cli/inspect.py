"""`infeed inspect`: what is in some files, whether they are whole, and how to read them."""

import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from infeed.cli import terminal
from infeed.cli.profile import MOST_FIELDS
from infeed.cli.reader_spec import ReaderSpec, reader_specs_for
from infeed.cli.survey import survey
from infeed.cli.terminal import printable
from infeed.errors import DataLossError

WHOLE, DAMAGED, UNREADABLE = 0, 1, 2
_MOST_FILES = 10
_BARS = " ▁▂▃▄▅▆▇█"
_FIGURES = ("min", "median", "p99", "max")


def _surveyed(spec: ReaderSpec, first_rows: int) -> dict[str, Any]:
    label, errors = TextColumn("Checking {task.fields[rows]:,} rows"), terminal.console(stderr=True)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        return survey(spec, first_rows, partial(bar.update, bar.add_task("", total=None, rows=0)))


def _files(files: list[dict[str, Any]]) -> Table:
    table = terminal.table("file", "size", "rows", right=("size", "rows"))
    for file in files[:_MOST_FILES]:
        table.add_row(printable(file["path"]), decimal(file["bytes"]), f"{file['rows']:,}")
    if len(files) > _MOST_FILES:
        table.add_row(f"and {len(files) - _MOST_FILES:,} more")
    return table


def _fields(fields: list[dict[str, Any]], with_bars: bool) -> Table:
    table = terminal.table("field", "type", "missing", *_FIGURES, "lengths", right=("missing", *_FIGURES))
    for field in fields:
        cells = [printable(field["name"]) or "(the row)", " | ".join(field["types"]), f"{field['missing']:,}"]
        if lengths := field["lengths"]:
            heights = [math.ceil(count * (len(_BARS) - 1) / max(lengths["bins"])) for count in lengths["bins"]]
            cells += [f"{lengths[name]:,}" for name in _FIGURES]
            cells += ["".join(_BARS[height] for height in heights)] * (with_bars and len(heights) > 1)
        table.add_row(*cells)
    return table


def _show(out: Console, report: dict[str, Any]) -> None:
    details = [report["format"], report["records"], *report["options"].values()]
    counts = f"{report['rows']:,} rows in {len(report['files']):,} file{'s' * (len(report['files']) != 1)}"
    title = f"{', '.join(filter(None, details))}: {counts}, {decimal(report['bytes'])}"
    out.print(printable(title), style="bold")
    out.print(_files(report["files"]))
    if report["fields"]:
        out.print("\nSchema and lengths", style="bold")
        out.print(_fields(report["fields"], with_bars=not out.options.ascii_only))
    if not report["all_fields_listed"]:
        out.print(f"Only the first {MOST_FIELDS:,} fields are listed.")
    if report["first_rows"]:
        out.print("\nFirst rows", style="bold")
        out.print("\n".join(map(repr, report["first_rows"])), soft_wrap=True)
    out.print("\nTo read it", style="bold")
    out.print(report["python"], soft_wrap=True)
    if count := report["problem_count"]:
        shown = len(report["problems"])
        listed = "" if count == shown else f", of which the first {shown} are"
        out.print(f"{count:,} problem{'s' * (count > 1)}{listed}:", style="bold red")
        out.print("\n".join(map(printable, report["problems"])), soft_wrap=True)
    else:
        out.print("Every row was read, and every checksum in the files is right.", style="green")


def run_inspect(paths: Sequence[str], format_name: str | None, first_rows: int, as_json: bool) -> int:
    """Print a report on each dataset among the paths, and return the exit status."""
    out = terminal.console()
    try:
        reports = [_surveyed(spec, first_rows) for spec in reader_specs_for(paths, format_name)]
    except (DataLossError, OSError, ValueError, ImportError) as error:
        if as_json:
            out.out(json.dumps({"ok": False, "error": str(error), "datasets": []}))
        terminal.console(stderr=True).print(printable(f"infeed inspect: {error}"), soft_wrap=True)
        return DAMAGED if isinstance(error, DataLossError) else UNREADABLE
    whole = not any(report["problem_count"] for report in reports)
    if as_json:
        out.out(json.dumps({"ok": whole, "error": None, "datasets": reports}, indent=2))
    else:
        for number, report in enumerate(reports):
            out.line(2 if number else 0)
            _show(out, report)
    return WHOLE if whole else DAMAGED
