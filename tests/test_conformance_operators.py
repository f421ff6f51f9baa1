"""Generated cases and everyday programs, against what TensorFlow gave for the same code."""

import json
from functools import partial
from pathlib import Path

import pytest
from conformance.operators import everyday, generated
from conformance.operators.outcome import outcome, plain

import infeed
from infeed.extend.testing import block_sizes

RECORDED = list(map(json.loads, Path(generated.__file__).with_name("expected.jsonl").read_text().splitlines()))
PIPELINES = sorted({case["pipeline"] for case in RECORDED if "pipeline" in case})
RESULTS = {case["program"]: case["result"] for case in RECORDED if "program" in case}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("rows", [3, 1000])
def test_generated_cases(name, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for case in (case for case in RECORDED if case.get("pipeline") == name):
        with block_sizes(rows):
            found = outcome(partial(getattr(generated, name), infeed, *case["arguments"]), ValueError)
        assert found["rows"] == case["rows"], case["arguments"]
        if case["length"] is not None:
            assert found["length"] == case["length"], case["arguments"]


@pytest.mark.parametrize("program", everyday.PROGRAMS, ids=lambda program: program.__name__)
def test_everyday_program_ports_by_changing_the_import(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert plain(program(infeed)) == RESULTS[program.__name__]
