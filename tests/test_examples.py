"""The training examples learn, and a run that is stopped and resumed ends where an uninterrupted one does."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TESTS
from isolation import run_isolated

# Runs an example with each list of arguments in turn. One process serves for all, to import a framework once.
_IN_TURN = """
    import json, runpy, sys
    script, runs = sys.argv[1], json.loads(sys.argv[2])
    for arguments in runs:
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")
        print("==")
"""
_TORCHRUN = "from torch.distributed.run import main; main()"
_TWO_JAX_PROCESSES = """
    import subprocess, sys
    command = [sys.executable, *sys.argv[1:], "--coordinator=127.0.0.1:1234", "--processes=2"]
    children = [subprocess.Popen([*command, f"--index={index}"]) for index in range(2)]
    sys.exit(any(child.wait() for child in children))
"""
_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=3",
}


def example(name):
    return TESTS.parent / "examples" / f"{name}.py"


def alone(name, *runs):
    output = run_isolated(_IN_TURN, example(name), json.dumps(runs, default=str), env=_ON_CPU)
    return output.split("==\n")[:-1]


def under_torchrun(name, *arguments):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return run_isolated(_TORCHRUN, *options, example(name), *arguments, env=_ON_CPU)


def scores(output):
    return {int(step): float(score) for step, score in re.findall(r"^step (\d+): \D+(\S+)$", output, re.M)}


def place(state):
    """A state without the seeds of the global generators, which each run draws anew."""
    return {key: value for key, value in json.loads(str(state)).items() if key not in ("seeds", "checksum")}


def assert_same_scores(whole, stopped, resumed):
    """The run was stopped at step 110, and so resumed from the checkpoint of step 100."""
    assert list(scores(whole)) == list(range(32, 257, 32))
    # Guessing gets a third.
    assert scores(whole)[256] > 0.95
    assert list(scores(stopped)) == [32, 64, 96]
    assert list(scores(resumed)) == [128, 160, 192, 224, 256]
    assert scores(stopped) | scores(resumed) == pytest.approx(scores(whole), abs=0.005)


def test_torch_stopped_on_two_ranks_and_resumed_on_one(tmp_path):
    torch = pytest.importorskip("torch")
    paths = tmp_path / "whole.pt", tmp_path / "resumed.pt"
    stopped = under_torchrun("torch_ddp", paths[1], "--stop-at=110")
    whole, resumed = alone("torch_ddp", [paths[0]], [paths[1]])
    assert_same_scores(whole, stopped, resumed)
    expected, found = (torch.load(path, weights_only=True) for path in paths)
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-4)
    assert place(found["input"]["infeed"]) == place(expected["input"]["infeed"])


def test_jax_stopped_on_two_processes_and_resumed_on_one(tmp_path):
    pytest.importorskip("jax")
    paths = tmp_path / "whole.npz", tmp_path / "resumed.npz"
    stopped = run_isolated(_TWO_JAX_PROCESSES, example("jax_training"), paths[1], "--stop-at=110", env=_ON_CPU)
    whole, resumed = alone("jax_training", [paths[0]], [paths[1]])
    assert_same_scores(whole, stopped, resumed)
    expected, found = (dict(np.load(path)) for path in paths)
    assert place(found.pop("infeed")) == place(expected.pop("infeed"))
    for name, weights in expected.items():
        np.testing.assert_allclose(found[name], weights, rtol=0, atol=1e-4)


def test_the_language_model_resumes_exactly(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("tokenizers")
    runs = [tmp_path / "whole"], [tmp_path / "resumed", "--stop-at=50"], [tmp_path / "resumed"]
    whole, stopped, resumed = map(scores, alone("language_model", *runs))
    # Guessing among the 376 tokens has a loss of 5.9.
    assert whole[1] > 5.5
    assert whole[80] < 4
    assert stopped == {step: whole[step] for step in (1, 10, 20, 30, 40, 50)}
    assert resumed == {step: whole[step] for step in (50, 60, 70, 80)}


def test_the_language_model_reads_each_shard_once_in_a_pass(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("tokenizers")
    for shard in range(4):
        (tmp_path / f"{shard}.txt").write_text("".join(f"{n}\n" for n in range(shard, 20_000, 4)))
    tokenizer = SimpleNamespace(encode_batch=lambda lines: [SimpleNamespace(ids=[int(line)]) for line in lines])
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "language_model.py"))
    batches = example["make_dataset"]([tmp_path / "*.txt"], [1], tokenizer).take(10)
    lines = [line for batch in batches for line in batch["tokens"].ravel().tolist()]
    assert len(set(lines)) == len(lines) == 10_240
