"""Telling URLs from paths, and keeping their secrets out of sight."""

import re
from collections.abc import Mapping, ValuesView
from urllib.parse import unquote

# A password may hold a slash, but a colon, digits and a slash are a port.
_USER = r"(?<=://)(?:[^/?#\s]*|[^/?#:@\s]*:(?!\d+[/?#])[^@\s]*)@"
# Elsewhere than in HTTP a question mark is a wildcard, unless an assignment follows it.
_SECRETS = re.compile(rf"{_USER}|\?[\w.%-]+=\S*")
_HTTP_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_LINK = re.compile(r"::(?=[\w+.-]+(?:://|::))")
_SHORTEST_SECRET = 4
_NESTED = (ValuesView, list, tuple)


def is_url(path: str) -> bool:
    return "://" in path


def is_http(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def links(url: str) -> list[str]:
    """The parts of one of fsspec's chains, such as "zip://a.txt::s3://bucket/b.zip"."""
    return [url] if is_http(url) else _LINK.split(url)


def shown(path: str) -> str:
    """The path as messages and origins give it: a URL loses its user, password and query."""
    if not is_url(path):
        return path
    return "::".join(_SECRETS.sub("", _HTTP_QUERY.sub(r"\1", link)) for link in links(path))


def _texts_in(options: object) -> list[str]:
    """Each text in storage options, and the long parts of one such as a connection string or a header."""
    if isinstance(options, str):
        parts = [part for part in re.split(r"[;&=\s]", options) if len(part) >= 2 * _SHORTEST_SECRET]
        return [options] * (len(options) >= _SHORTEST_SECRET) + parts
    values = options.values() if isinstance(options, Mapping) else options
    return [text for each in values for text in _texts_in(each)] if isinstance(values, _NESTED) else []


def without_secrets(text: str, url: str, options: Mapping[str, object]) -> str:
    """Another library's message about a URL, which may quote it whole, in parts, or after a redirect."""
    text = _SECRETS.sub("", text.replace(url, shown(url)))
    for word in _texts_in(options):
        text = text if word in shown(url) else text.replace(word, "...")
    for secret in _SECRETS.findall(url):
        values = [pair.partition("=")[2] for pair in secret.split("&")] if secret[0] == "?" else []
        for word in values or secret[:-1].split(":", 1):
            if len(word) >= _SHORTEST_SECRET:
                text = text.replace(word, "...").replace(unquote(word), "...")
    return text
