import contextlib
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"


def recipes(folder):
    """The page's examples run in order. They are here because they need the frameworks."""
    blocks, names = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text("utf-8"), re.M | re.S), {}
    assert blocks
    with contextlib.chdir(folder):
        for source in blocks:
            exec(source, names)
