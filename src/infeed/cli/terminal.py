"""Output in which names and contents of files stay text."""

from rich.console import Console
from rich.table import Table


def console(stderr: bool = False) -> Console:
    """Return a console that reads no markup in what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Return the text with Python's escapes for the characters that a terminal might obey."""
    return "".join([each if each.isprintable() else repr(each)[1:-1] for each in text])


def table(*headings: str, right: tuple[str, ...] = ()) -> Table:
    """Return an empty table without borders. The columns named in `right` are aligned to the right."""
    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        result.add_column(heading, justify="right" if heading in right else "left", overflow="fold")
    return result
