"""Machine code on disk: a full disk, or a damaged or stale file, never stops or misleads a run."""

import gc
import importlib
import io
import pkgutil
import resource
import shutil
import sys

import numba
import pytest
from helpers import run_script
from numba.core.caching import NullCache

import infeed
from infeed.block import jit, kernel_cache

FILES = {
    "__init__": "",
    "constants": "import numpy as np\nSTEP = 1\nSCALE = 10\nTABLE = np.array([100, 200])\nUNUSED = 0\n",
    "parts": """
from numba.core import types
from infeed.block.jit import inline, native
from made_up import constants
from made_up.constants import STEP, TABLE

def offset():
    return 1000

@native
def shift(_):
    return types.int64(), lambda context, *_: context.get_constant(types.int64, offset())

@inline
def step(x, sign=1):
    return sign * x * constants.SCALE + STEP + TABLE[0] + shift()

def unrelated():
    return 5
""",
    "kernels": """
from infeed.block.jit import kernel
from made_up.parts import step

@kernel
def run(x):
    return step(x)
""",
}
RESULT = 2 * 10 + 1 + 100 + 1000


class Package:
    """A package with one kernel, which is imported afresh for each run."""

    def __init__(self, folder):
        self.folder, self.cache = folder / "checkout", folder / "cache"
        (self.folder / "made_up").mkdir(parents=True)
        for name, text in FILES.items():
            (self.folder / "made_up" / f"{name}.py").write_text(text)

    def edit(self, name, old, new):
        path = self.folder / "made_up" / f"{name}.py"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def run(self):
        """The kernel's result, and whether it was compiled."""
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.folder)
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setattr(numba.config, "CACHE_DIR", str(self.cache))
            try:
                run = importlib.import_module("made_up.kernels").run
                return run(2), bool(run._cache_misses)
            finally:
                for name in [name for name in sys.modules if name.startswith("made_up")]:
                    del sys.modules[name]

    def stored(self):
        return [path for path in self.cache.rglob("*") if path.is_file()]


@pytest.fixture
def package(tmp_path):
    return Package(tmp_path)


def test_a_kernel_is_compiled_again_when_anything_that_it_reaches_changes(package):
    assert package.run() == (RESULT, True)
    expected = RESULT
    for name, old, new, change in [
        ("constants", "STEP = 1", "STEP = 2", 1),
        ("constants", "SCALE = 10", "SCALE = 20", 20),
        ("constants", "[100,", "[300,", 200),
        ("parts", "return 1000", "return 3000", 2000),
        ("parts", "sign=1", "sign=2", 40),
        ("parts", "+ STEP", "- STEP", -4),
    ]:
        package.edit(name, old, new)
        expected += change
        assert package.run() == (expected, True), new


def test_other_edits_and_other_checkouts_share_the_machine_code(package):
    package.run()
    package.edit("constants", "UNUSED = 0", "UNUSED = 1")
    package.edit("parts", "return 5", "return 6")
    package.edit("kernels", "@kernel", "# A comment.\n@kernel")
    package.folder = shutil.copytree(package.folder, package.folder.with_name("another"))
    assert package.run() == (RESULT, False)


def test_a_damaged_file_is_replaced(package):
    package.run()
    (path,) = package.stored()
    for damage in (lambda _: b"", lambda data: data[:-9], lambda data: data[:900] + b"\xa5" * 8 + data[908:]):
        path.write_bytes(damage(path.read_bytes()))
        assert package.run() == (RESULT, True)
        assert package.run() == (RESULT, False)


def test_a_full_disk_leaves_nothing_behind(package):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        outcome = package.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome == (RESULT, True)
    assert not package.stored()


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_is_told_of_compiling_and_only_once(package, monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: terminal
    for compiles in (True, False):
        kernel_cache._announce.cache_clear()
        assert package.run() == (RESULT, compiles)
    assert stderr.getvalue().count("compiling") == terminal


def digests():
    """The digest of each of infeed's kernels."""
    found = {}
    for module in pkgutil.walk_packages(infeed.__path__, "infeed."):
        if module.name.endswith("kernels"):
            for name, value in vars(importlib.import_module(module.name)).items():
                if isinstance(getattr(value, "_cache", None), kernel_cache.KernelCache):
                    found[f"{module.name}.{name}"] = kernel_cache._Digest(value.py_func).hash.hexdigest()
    return found


def test_every_kernel_has_the_same_digest_in_another_process():
    """Or else it would be compiled in every run, as when it reads an object whose `repr` is an address."""
    here = digests()
    assert len(here) > 20
    assert run_script("import test_kernel_cache; print(test_kernel_cache.digests())").strip() == str(here)


def test_a_subroutine_is_compiled_once_and_only_into_its_callers():
    @jit.subroutine
    def added(total, x):
        return total + x

    @jit.kernel
    def run(x):
        return added(added(1, x), 2)

    run._cache = NullCache()
    assert run(4) == 7 and gc.isenabled()
    (compiled,) = added.overloads.values()
    assert not compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
