"""Finding local files by a path, a glob or a `file:` URL."""

import glob
import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from urllib.parse import unquote

_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/)|(?=/[^/]))(?!.*::)", re.IGNORECASE)
_ANY_FOLDERS = re.compile(r"(?<![^/])\*\*(?:/|$)")


def is_file_url(path: str) -> bool:
    return bool(_FILE_URL.match(path))


def size(name: str) -> int | None:
    """The bytes in the file that a match names, or None if it is a folder."""
    path = name.removeprefix("file://")
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if os.path.islink(path):
            raise FileNotFoundError(f"{path!r} is a link to {os.readlink(path)!r}, which is missing") from None
        raise
    return None if stat.S_ISDIR(status.st_mode) else status.st_size


def _folders(root: str) -> Iterator[str]:
    """`root` and the folders below it that are not hidden. Links are followed, but no folder comes twice."""
    top, seen, waiting = os.path.realpath(root), set(), deque([root])
    while waiting:
        real = os.path.realpath(folder := waiting.popleft())
        if real in seen or (real != top and os.path.commonpath([real, top]) == real):
            continue
        seen.add(real)
        yield folder
        for name in sorted(glob.glob("*/", root_dir=folder or None)):
            # Links wait, so that a folder goes by its own name if it has one here.
            path = os.path.join(folder, name)
            (waiting.append if os.path.islink(path[:-1]) else waiting.appendleft)(path)


def _glob(pattern: str) -> list[str]:
    """As `glob.glob(recursive=True)`, which would go round and round a link to an enclosing folder."""
    head, *rest = _ANY_FOLDERS.split(pattern, maxsplit=1)
    if not rest:
        return glob.glob(pattern)
    folders = [folder for root in (glob.glob(head) if head else [""]) for folder in _folders(root)]
    return list({path for folder in folders for path in _glob(glob.escape(folder) + (rest[0] or "*"))})


def matches(pattern: str) -> list[str]:
    """The files and folders that a pattern matches."""
    if url := _FILE_URL.match(pattern):
        path = pattern[url.end() :]
        return [f"file://{each}" for each in matches(path) or matches(unquote(path, errors="surrogateescape"))]
    pattern = os.path.expanduser(pattern)
    # A name such as "data [1].txt" means itself before it means a pattern.
    return [pattern] if os.path.lexists(pattern) else _glob(pattern) or _glob(pattern.replace("[", "[[]"))


def below(folder: str) -> list[str]:
    """All that lies in a folder and in its subfolders, and is not hidden."""
    path = folder.removeprefix("file://")
    return [folder.removesuffix(path) + each for each in _glob(os.path.join(glob.escape(path), "**"))]
