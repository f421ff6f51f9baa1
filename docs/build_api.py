"""Write docs/api.md from the docstrings of `infeed.__all__`. Run it with `python docs/build_api.py`."""

import ast
import enum
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import infeed
from infeed import extend
from infeed.execution.iterator import DatasetIterator
from infeed.extend import testing
from infeed.runtime.metrics.stats import Stats
from infeed.runtime.metrics.stats_table import StageStats

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

`python docs/build_api.py` makes this page from the docstrings. The examples assume `from infeed import *`."""
# Users get these from other calls, so the package does not export them.
RETURNED = [DatasetIterator, Stats, StageStats]
MADE_BY_INFEED = [infeed.Dataset, infeed.Loader, infeed.Step, *RETURNED]
# Of `infeed.extend`, the members that a third party may rely on. Its other names are constants and aliases.
PROTOCOL = {
    extend.Source: "arguments properties spec stream index block",
    extend.Operator: "arguments properties spec stream like_input",
    extend.MapNode: "step",
    extend.Properties: "",
    extend.SpecUnknown: "",
    extend.Block: "rows select slice at",
    extend.Positions: "of after",
    extend.RowError: "",
    extend.Context: "open random_key",
    extend.Reader: "read",
    extend.dataset: "",
    extend.with_rows: "",
    testing.Contract: "",
    testing.Case: "",
}
ADAPTERS = {
    "accelerate": "prepare",
    "keras": "adapt BackupAndRestore",
    "lightning": "DataModule",
    "transformers": "Trainer",
}


def signature(name, function):
    """The call without annotations, which would double its length."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return call_block(re.sub(r"<class '(.*?)'>", r"\1", f"{name}{inspect.Signature(parameters)}"))


def call_block(call):
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def prose(value):
    text, prompt, example = inspect.getdoc(value).partition(">>>")
    return [text.strip(), *([f"```pycon\n{prompt}{example}\n```"] if prompt else [])]


def members(owner):
    """The documented methods and properties, apart from those that a file source has from `Dataset`."""
    if owner is not infeed.Dataset and issubclass(owner, infeed.Dataset):
        return
    for name, member in inspect.getmembers(owner):
        is_own = inspect.isfunction(member) or isinstance(member, property | cached_property)
        if is_own and not name.startswith("_") and member.__doc__:
            yield name, member


def has_constructor(owner):
    return not (owner in MADE_BY_INFEED or issubclass(owner, Exception | enum.Enum))


def entry(name, value, level=2):
    """The paragraphs for a module, a class, a function or a property."""
    yield f"{'#' * level} {name}"
    if callable(value) and (not inspect.isclass(value) or has_constructor(value)):
        yield signature(name, value)
    yield from prose(value)
    if inspect.ismodule(value):
        inner = {key: getattr(value, key) for key in value.__all__ if key not in infeed.__all__}
        yield from entries(inner, f"{name}.", level + 1)
    elif isinstance(value, enum.EnumType):
        yield f"Values: {', '.join(f'`{key}`' for key in value.__members__)}."
    elif inspect.isclass(value):
        yield from entries(dict(members(value)), f"{name}.", level + 1)


def entries(values, prefix="", level=2):
    constants = {name: value for name, value in values.items() if isinstance(value, int)}
    if constants:
        yield f"Constants: {', '.join(f'`{prefix}{name} = {value}`' for name, value in constants.items())}."
    for name, value in values.items():
        if name not in constants:
            yield from entry(prefix + name, value, level)


def protocol():
    """The paragraphs for `infeed.extend`."""
    yield from ["## extend", *prose(extend), "[Extending](extending.md) shows how to use them."]
    for value, names in PROTOCOL.items():
        name = f"extend.{'testing.' * (value.__module__ == testing.__name__)}{value.__name__}"
        yield f"### {name}"
        if inspect.isfunction(value) or value in (extend.Properties, extend.RowError, testing.Case):
            yield signature(name, value)
        yield from prose(value)
        yield from entries({key: getattr(value, key) for key in names.split()}, f"{value.__name__}.", 4)


def adapters():
    """The paragraphs for `infeed.integrations`, from the source, since importing a framework takes seconds."""
    yield from ["## integrations", *prose(infeed.integrations)]
    yield "[Training frameworks](frameworks.md) shows how to use them."
    for module, names in ADAPTERS.items():
        source = Path(infeed.integrations.__file__).with_name(f"{module}.py").read_text("utf-8")
        found = definitions(ast.parse(source))
        for node in map(found.__getitem__, names.split()):
            name = f"integrations.{module}.{node.name}"
            yield f"### {name}"
            if function := node if isinstance(node, ast.FunctionDef) else definitions(node).get("__init__"):
                for each in ast.walk(function.args):
                    each.annotation = None
                yield call_block(f"{name}({ast.unparse(function.args).removeprefix('self, ')})")
            yield ast.get_docstring(node)


def definitions(node):
    return {each.name: each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef)}


def page():
    values = {name: getattr(infeed, name) for name in sorted(infeed.__all__, key=str.lower)}
    values = {"Dataset": infeed.Dataset} | values | {kind.__name__: kind for kind in RETURNED}
    links = [f"[{name}](#{name.lower()})" for name, value in values.items() if not isinstance(value, int)]
    contents = textwrap.fill(", ".join([*links, "[integrations](#integrations)", "[extend](#extend)"]), 112)
    return "\n\n".join([INTRODUCTION, contents, *entries(values), *adapters(), *protocol()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
