"""The GPU tests, the GPU benchmarks and a scaling curve over cores, within a time limit and with no network.

Nothing is installed: infeed runs from `src`, and wheels in `.wheels` are unpacked into a temporary folder.
A step that lacks a package or runs out of time is named at the end, and the exit status is then 1.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
ALWAYS_NEEDED = ("numpy", "numba", "torch", "cloudpickle")
TESTS = ("tests/test_cuda.py", "tests/test_image_operator.py::test_nvjpeg_on_a_gpu")
_JPEG = ("psutil", "PIL", "simplejpeg")
# The packages that each step needs besides, in the order in which the steps run.
STEPS = {
    "tests": ("pytest", "hypothesis", "PIL"),
    "feed": ("psutil",),
    "images-gpu": _JPEG,
    "cores-tokens": ("psutil",),
    "cores-images": _JPEG,
    "cores-python": ("psutil",),
}
# infeed imports isal, but only for compressed files, indexes and cache files. No step has those.
_ZLIB_AS_ISAL = "import sys, zlib as isal_zlib\nsys.modules['isal.isal_zlib'] = isal_zlib\n"


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"by default, {' '.join(STEPS)}")
    parser.add_argument("--minutes", type=float, default=7.75, help="the limit for everything")
    parser.add_argument("--device", default="cuda", help="'cpu' tries this command without a GPU")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows and the time of a side")
    parser.add_argument("--save", type=Path, default=ROOT / "build/gpu.json", help="the file of results")
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in STEPS]:
        parser.error(f"no step is called {unknown[0]!r}")
    return options


def _missing(modules):
    return [module for module in modules if not importlib.util.find_spec(module)]


def _prepare(packages):
    """Fill the folder `packages` with what this Python lacks, and exit if nothing can run."""
    for wheel in (ROOT / ".wheels").glob("*.whl"):
        if not list(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
    sys.path.append(str(packages))
    if missing := _missing(ALWAYS_NEEDED):
        sys.exit(f"Nothing can run without {', '.join(missing)}. `make wheels` fetches the small packages.")
    if _missing(["isal"]):
        print("isal is missing, so zlib stands in for it. No step uses either.")
        (packages / "isal.py").write_text(_ZLIB_AS_ISAL)


class Jobs(contextlib.ExitStack):
    """Python processes that end, with their children, at a deadline or when this context does."""

    def __init__(self, seconds, variables):
        super().__init__()
        self.deadline, self._variables = time.monotonic() + seconds, os.environ | variables

    def start(self, *arguments):
        command = [sys.executable, "-u", *map(str, arguments)]
        job = subprocess.Popen(command, cwd=ROOT, env=self._variables, process_group=0)
        self.callback(self._end, job)
        return job

    def _end(self, job):
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()

    def fault(self, job):
        """Wait for a job, and say what went wrong, if anything did."""
        try:
            return "failed" if job.wait(max(self.deadline - time.monotonic(), 0)) else None
        except subprocess.TimeoutExpired:
            self._end(job)
            return "ran out of time"


def _run(options, jobs, data):
    """Each step, and its fault or None."""
    lacking = {step: missing for step in options.steps if (missing := _missing(STEPS[step]))}
    yield from ((step, f"not run: needs {', '.join(missing)}") for step, missing in lacking.items())
    steps = [step for step in options.steps if step not in lacking]

    def benchmark(action, step):
        return jobs.start("-m", "benchmarks.gpu_steps", action, step, data, options.scale, options.save)

    # The data is written while the tests run. Nothing runs beside a benchmark.
    writers = {step: benchmark("write", step) for step in steps if step != "tests"}
    if "tests" in steps:
        yield "tests", jobs.fault(jobs.start("-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *TESTS))
    for step, fault in {step: jobs.fault(writer) for step, writer in writers.items()}.items():
        yield step, f"writing its data {fault}" if fault else jobs.fault(benchmark("measure", step))


def main():
    options, start = _options(), time.monotonic()
    options.save = options.save.absolute()
    options.save.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="infeed-gpu-") as folder:
        (packages := Path(folder, "packages")).mkdir()
        _prepare(packages)
        path = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH"), str(packages)])
        variables = {"PYTHONPATH": os.pathsep.join(path), "BENCHMARK_DEVICE": options.device}
        with Jobs(60 * options.minutes, variables) as jobs:
            probe = f"import torch; torch.zeros(1, device={options.device!r})"
            if jobs.fault(jobs.start("-c", probe)):
                sys.exit(f"torch cannot use {options.device}. Without a GPU, try --device cpu --scale 0.02.")
            faults = dict(_run(options, jobs, folder))
    print(f"\nAfter {time.monotonic() - start:.0f} s, with the figures in {options.save}:")
    for step in options.steps:
        print(f"  {step:14}{faults[step] or 'done'}")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
