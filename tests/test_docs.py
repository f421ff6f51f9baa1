"""The manual's examples run, its links lead somewhere, and its reference matches the source."""

import contextlib
import doctest
import importlib
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
from simulated_time import simulated_time

import infeed

ROOT = Path(__file__).parents[1]
SOURCE = Path(infeed.__file__).parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def only_sleep_takes_time():
    with simulated_time() as clock, mock.patch("time.sleep", clock.sleep):
        yield


def without_code(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_a_pages_examples_run_in_order(page):
    """A `py` block needs a GPU, a cluster or a URL, so it is only compiled."""
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in FENCED.finditer(text):
        language, source = block.groups()
        if language in ("python", "py"):
            # The blank lines make a traceback point into the page.
            code = compile("\n" * text.count("\n", 0, block.start(2)) + source, str(page), "exec")
            # `test_frameworks.py` runs that page, in a process that has the frameworks.
            if language == "python" and page.name != "frameworks.md":
                with only_sleep_takes_time() if "time.sleep" in source else contextlib.nullcontext():
                    exec(code, names)
    names.clear()


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code(page)):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    public = {name: getattr(infeed, name) for name in infeed.__all__}
    with only_sleep_takes_time() if module == "infeed.runtime.metrics.stats" else contextlib.nullcontext():
        failed, attempted = doctest.testmod(importlib.import_module(module), extraglobs=public, verbose=False)
    assert attempted and not failed


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/build_api.py"


def test_the_resume_table_has_every_source_and_operator():
    not_operators = {
        "apply",
        "as_numpy_iterator",
        "cardinality",
        "explain",
        "get_single_element",
        "iterator",
        "options",
        "reduce",
        "with_options",
    }
    methods = {name for name in dir(infeed.Dataset) if callable(getattr(infeed.Dataset, name))}
    sources = {name for name in infeed.__all__ if name.endswith("Dataset")} - {"Dataset"}
    table = (ROOT / "docs" / "resume.md").read_text("utf-8").split("| Source or operator |")[1].split("\n\n")[0]
    wanted = {name for name in methods | sources if not name.startswith("_")} - not_operators
    assert wanted - set(re.findall(r"`(\w+)", table)) == set()
