"""Reading every row of some files, and saying what was found as plain data."""

import math
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

import infeed
from infeed.block.block import Block
from infeed.block.origins import LABEL
from infeed.block.structure import MIXED
from infeed.cli.examples import features_in
from infeed.cli.profile import ITEMS, Field, Path, Profile
from infeed.cli.reader_spec import Feature, ReaderSpec
from infeed.execution.execution import Execution
from infeed.io.paths import shown
from infeed.plan.context import Context
from infeed.plan.node import STATE_VERSION
from infeed.planner.physical import for_iterator

_SAMPLE_RECORDS, _SAMPLE_BYTES = 2000, 64 << 20
_MOST_PROBLEMS = 20
_MOST_ITEMS, _MOST_CHARACTERS, _MOST_KEYS = 12, 80, 100
# Gets the `rows` so far, roughly the bytes `completed`, and their `total`.
OnProgress = Callable[..., None]


def _with_features(spec: ReaderSpec) -> ReaderSpec:
    records, size = [], 0
    dataset = spec.dataset(num_parallel_reads=infeed.AUTOTUNE).ignore_errors(log_warning=False)
    with iter(dataset.take(_SAMPLE_RECORDS)) as iterator:
        for record in iterator:
            records.append(record)
            if (size := size + len(record)) > _SAMPLE_BYTES:
                break
    return replace(spec, features=features_in(records))


class _Scan:
    def __init__(self, dataset: infeed.Dataset, on_progress: OnProgress) -> None:
        self.sizes = {shown(file.path): file.size for node in dataset.plan.walk() for file in node.files}
        self.rows, self.profile = Counter[str](), Profile()
        self.problems: list[str] = []
        self.problem_count = 0
        self._file, self._done_bytes, self._file_bytes = "", 0, 0

        def blocks(context: Context) -> Generator[tuple[Block, dict[int, str]], None, None]:
            with context.open(for_iterator(dataset.pipeline.analysis())) as reader:
                yield from ((block, context.run.labels) for block in reader)

        pipeline, total, rows = dataset.pipeline, sum(self.sizes.values()), 0
        with closing(Execution(pipeline, STATE_VERSION, 0, pipeline.seeds(), blocks)) as execution:
            for block, labels in iter(execution.next, None):
                self._add(block, labels)
                rows += len(block)
                completed = self._done_bytes + min(self._file_bytes, self.sizes.get(self._file, 0))
                on_progress(rows=rows, completed=completed, total=total)

    def _add(self, block: Block, labels: dict[int, str]) -> None:
        for row_error in block.error_map().values():
            self.problem_count += 1
            if len(self.problems) < _MOST_PROBLEMS:
                self.problems.append(f"{type(row_error.error).__name__}: {row_error.error}")
        if not len(good := block.without_errors()):
            return
        typed = good.with_numpy_numbers()
        self.profile.add(typed.columns[0] if typed.structure == MIXED else typed.structure.build(typed.columns))
        # The files come one after another, so each is one run of rows.
        for run in np.split(good.origins[:, LABEL], np.flatnonzero(np.diff(good.origins[:, LABEL])) + 1):
            if (name := labels[int(run[0])]) != self._file:
                self._file, self._done_bytes = name, self._done_bytes + self.sizes.get(self._file, 0)
                self._file_bytes = 0
            self.rows[name] += len(run)
            self._file_bytes += good.nbytes * len(run) // len(good)


def _narrowed(spec: ReaderSpec, fields: dict[Path, Field]) -> ReaderSpec:
    """Give a shape to each feature whose length never varied, and make `fields` describe the rows read so."""
    parts = [dict(part) for part in spec.features]
    for place, part in enumerate(parts):
        for key, feature in part.items():
            path: Path = (key,) if len(parts) == 1 else (place, key)
            values = (*path, ITEMS) if place else path
            if not (size := fields.get(values, Field()).constant_length()):
                continue
            part[key] = Feature(feature.dtype, () if size == 1 else (size,))
            if size == 1:
                scalars = Field(Counter({feature.dtype: fields[values].types.total()}))
                fields[values] = fields.pop((*values, ITEMS), scalars)
            if place and feature.dtype != "bytes":
                kind = feature.dtype + "[]" * (1 + (size > 1))
                fields[path].types = Counter({kind: fields[path].types.total()})
                del fields[values]
    return replace(spec, features=tuple(parts))


def _name(path: Path, spec: ReaderSpec) -> str:
    keys = [("context", "sequences")[path[0]], *path[1:]] if len(spec.features) == 2 else path
    return "".join("[]" if key is ITEMS else f".{key}" for key in keys).removeprefix(".")


def _preview(value: Any) -> Any:
    """A row as JSON can hold it, with what is long cut short."""
    if isinstance(value, dict):
        return {str(key): _preview(item) for key, item in list(value.items())[:_MOST_KEYS]}
    if isinstance(value, str | bytes):
        start = value[:_MOST_CHARACTERS]
        return (repr(start) if isinstance(start, bytes) else start) + "..." * (len(value) > len(start))
    if isinstance(value, list | tuple) or np.ndim(value):
        return [*map(_preview, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = float(str(value)) if value.dtype.kind == "f" else value.item()
    plain = isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else str(value)


def survey(spec: ReaderSpec, first_rows: int, on_progress: OnProgress) -> dict[str, Any]:
    """Read every row, and return the report that `infeed inspect --json` prints."""
    spec = _with_features(spec) if spec.format == "tfrecord" else spec
    scan = _Scan(spec.dataset(), on_progress)
    spec, rows = _narrowed(spec, scan.profile.fields), scan.rows.total()
    good_rows = spec.dataset().ignore_errors(log_warning=False)
    return {
        "format": spec.format,
        "records": [None, "Example", "SequenceExample"][len(spec.features)],
        "options": spec.options,
        "rows": rows,
        "bytes": sum(scan.sizes.values()),
        "files": [{"path": path, "bytes": size, "rows": scan.rows[path]} for path, size in scan.sizes.items()],
        "fields": [
            {
                "name": _name(path, spec),
                "types": sorted(found.types),
                "missing": found.nulls if ITEMS in path else rows - found.types.total(),
                "lengths": found.distribution(),
            }
            for path, found in scan.profile.in_order()
        ],
        "all_fields_listed": scan.profile.complete,
        "first_rows": list(map(_preview, good_rows.take(min(first_rows, rows)))),
        "problem_count": scan.problem_count,
        "problems": scan.problems,
        "python": spec.code(),
    }
