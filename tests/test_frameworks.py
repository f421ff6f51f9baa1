"""Lightning, the Transformers Trainer, Accelerate and Keras, alone and on two ranks: see `frameworks/`."""

import json
from importlib.util import find_spec

import pytest
from frameworks.jobs import QUIET
from helpers import run_script
from isolation import can_isolate, run_isolated
from ranks import launch

FRAMEWORKS = "lightning", "accelerate", "transformers", "keras"
JOBS = {
    "torch": [
        *(f"with_{name}:everything {size}" for name in FRAMEWORKS for size in (1, 2)),
        *(f"with_{name}:other_settings 1" for name in ("lightning", "transformers", "keras")),
        "with_keras:on_a_torch_mesh 2",
        "manual:recipes 1",
        "plain_torch:gather 2",
    ],
    "jax": ["with_keras:everything", "with_keras:other_settings"],
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """All the jobs of a Keras back end run in one go, when the first is asked for."""
    found = {}

    def of(backend):
        if backend not in found:
            home = str(tmp_path_factory.mktemp(backend))
            environment = QUIET | {"KERAS_BACKEND": backend, "KERAS_HOME": home, "HF_HOME": home}
            source = "import sys; from frameworks import jobs; jobs.main(sys.argv[1:])"
            output = (run_isolated if can_isolate() else run_script)(source, *JOBS[backend], env=environment)
            found[backend] = json.loads(output.splitlines()[-1])
        return found[backend]

    return of


@pytest.mark.skipif(not all(map(find_spec, FRAMEWORKS)), reason="needs the frameworks' extras")
@pytest.mark.xdist_group("frameworks")
@pytest.mark.parametrize(("backend", "job"), [(name, job) for name, jobs in JOBS.items() for job in jobs])
def test_job(failures, backend, job):
    assert not failures(backend)[job], failures(backend)[job]


def test_keras_on_two_jax_ranks(tmp_path, monkeypatch):
    if not find_spec("keras"):
        pytest.skip("needs the keras extra")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    scenario = "frameworks.with_keras:on_jax_ranks"
    assert launch("jax", 2, tmp_path, [scenario]) == [{scenario: "passed"}] * 2


def test_no_framework_is_imported_before_its_adapter():
    loaded = run_script("import sys, infeed; infeed.integrations; print(*sys.modules)").split()
    assert not {*FRAMEWORKS, "torch", "jax"} & set(loaded)
