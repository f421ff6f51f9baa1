"""The saved form of a position: one JSON string, with a version, a fingerprint and a checksum."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import zip_longest
from typing import Any

from infeed.execution.data_digest import data_digests
from infeed.execution.pipeline import Pipeline
from infeed.io.paths import shown
from infeed.ops.sources.foreign_state import checked
from infeed.plan.node import STATE_VERSION
from infeed.planner.analysis import analyse
from infeed.planner.describe import signature

KEY = "infeed"
# Up to this many files, a state can tell which one has changed.
_MOST_FILES_LISTED = 256
_FILE_DIGEST_LENGTH = 4


def _dumps(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"))


def digest(data: Any) -> str:
    return f"{zlib.crc32(_dumps(data).encode()):08x}"


class StateSerializer:
    """Writes and reads the states of one pipeline, for one `kind` of iterator."""

    def __init__(self, pipeline: Pipeline, kind: str) -> None:
        self._pipeline, self._kind = pipeline, kind
        self.analysis = pipeline.analysis()

    @cached_property
    def _names(self) -> list[tuple[str, int]]:
        """Each file's name below the folder that it shares with its neighbours, and its size."""
        named = []
        for node in self._pipeline.plan.walk():
            paths = [shown(file.path) for file in node.files]
            # By character, since URLs are not paths; then back to the last slash.
            folder = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
            named += [
                (path[len(folder) :].lstrip("/"), f.size) for path, f in zip(paths, node.files, strict=True)
            ]
        return named

    @cached_property
    def files(self) -> dict[str, Any]:
        listed = self._names if len(self._names) <= _MOST_FILES_LISTED else []
        return {
            "count": len(self._names),
            "bytes": sum(size for _, size in self._names),
            "digest": digest(self._names),
            "each": "".join(digest(file)[:_FILE_DIGEST_LENGTH] for file in listed),
        }

    @cached_property
    def data(self) -> list[str]:
        """A digest of each source in memory."""
        return data_digests(self._pipeline.plan)

    def write(self, content: Mapping[str, Any], key: str = KEY) -> dict[str, str]:
        """Return a state that holds `content`, which has a `position`."""
        body: dict[str, Any] = {"version": STATE_VERSION, "rules": self.analysis.version, "kind": self._kind}
        body |= {
            "plan": signature(self.analysis.plan),
            "files": self.files,
            "data": digest(self.data),
            **content,
        }
        if sources := self._pipeline.iterables():
            begun = content["position"] is not None
            body["starts"] = [checked((begun and each.reading.start) or each.snapshot()) for each in sources]
        return {key: _dumps({**body, "checksum": digest(body)})}

    def read(
        self, state: Mapping[str, Any], key: str = KEY, check: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Return a state's content and adopt its seeds, or raise a ValueError that says why it does not fit."""
        body = parsed(state, key)
        if body["kind"] != self._kind:
            raise ValueError(f"the state was saved by a {body['kind']}, not by a {self._kind}")
        if check:
            check(body)
        if body["files"]["count"] and self._names:
            self._compare_files(body["files"])
        analysis = analyse(self._pipeline.plan, body.get("rules", 1))
        for saved, own in zip_longest(body["plan"], signature(analysis.plan), fillvalue="nothing"):
            if saved != own:
                raise ValueError(f"the state is of another pipeline: it has {saved} where this one has {own}")
        # States of format 1 have no digest.
        if "data" in body and body["data"] != digest(self.data):
            raise ValueError(
                "the state is of other rows: the data in memory, or their order, have changed since it was "
                "saved. Sort a listing of files, and seed whatever draws or splits the data"
            )
        for source, start in zip(self._pipeline.iterables(), body.get("starts", ()), strict=False):
            source.load(start)
        self.analysis = analysis
        for counter in self._pipeline.counters:
            counter.version = analysis.version
        # Format 1 has no seeds for the global generators.
        body["seeds"] += self._pipeline.fixed_seeds()[len(body["seeds"]) :]
        self._pipeline.adopt(body["seeds"])
        return body

    def _compare_files(self, saved: dict[str, Any]) -> None:
        if saved == self.files:
            return
        problem = (
            f"the files have changed since the state was saved: there were {saved['count']} with "
            f"{saved['bytes']} bytes, and now there are {self.files['count']} with {self.files['bytes']} bytes"
        )
        before = {
            saved["each"][i : i + _FILE_DIGEST_LENGTH]
            for i in range(0, len(saved["each"]), _FILE_DIGEST_LENGTH)
        }
        changed = [
            file[0] for file in self._names if before and digest(file)[:_FILE_DIGEST_LENGTH] not in before
        ]
        raise ValueError(problem + (f"; {changed[0]!r} is new, renamed or of another size" if changed else ""))


def parsed(state: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the content of a state that is whole, under `key` if it has several."""
    keys = [name for name in state if str(name).startswith(KEY)] if isinstance(state, Mapping) else []
    if not keys:
        raise ValueError(
            f"this is not an infeed state: expected a dict with the key {key!r}, from state_dict()"
        )
    try:
        body: dict[str, Any] = json.loads(state[key if key in keys else keys[0]])
        version = body["version"]
        newer = version > STATE_VERSION
    except (TypeError, ValueError, KeyError, RecursionError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    if newer:
        raise ValueError(
            f"the state has format version {version}, and this infeed reads up to {STATE_VERSION}: upgrade it"
        )
    if body.pop("checksum", None) != digest(body):
        raise ValueError("the state is damaged: its checksum is wrong")
    return body
