"""The `infeed` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import infeed
from infeed.cli.demo import run_demo
from infeed.cli.inspect import run_inspect
from infeed.cli.reader_spec import READERS
from infeed.cli.terminal import printable
from infeed.io.paths import shown

_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(" ".join(map(shown, message.split(" ")))))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of rows, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="infeed", description=infeed.__doc__)
    parser.add_argument("--version", action="version", version=f"infeed {infeed.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run the core operations on tokens from Python's library")
    demo.add_argument("--rows", type=_count, default=100_000, help="the most rows to make")
    inspect = commands.add_parser(
        "inspect",
        help="describe files, check them, and print the Python that reads them",
        epilog="The exit status is 1 if a row or a file is bad, and 2 if the files cannot be found or opened.",
    )
    inspect.add_argument("paths", nargs="+", metavar="PATH", help="a file, URL, glob or TFDS folder")
    inspect.add_argument("--format", choices=list(READERS), help="instead of going by name and contents")
    inspect.add_argument("--rows", type=_count, default=3, help="how many first rows to show")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "demo":
            return run_demo(max(options.rows, 1))
        return run_inspect(options.paths, options.format, options.rows, options.json)
    except KeyboardInterrupt:
        return _INTERRUPTED
