"""Parsing user-supplied paths and redacting URLs."""

import os
import re
from pathlib import Path

from cutline.errors import CutlineError

_URL = re.compile(r"(?!file://)(?:\w+::)*[A-Za-z][\w+.-]+://")
# In the excluded schemes, the part before the @ is a container, repository or file name, not a login.
_LOGIN = re.compile(r"\b((?!(?:abfss?|az|github|oci|zip|tar|file):)[\w+.-]+://)(?:[^/]*@|[^/:]*:(?!\d*/|:)[^@]*@)")
_QUERY = re.compile(r"\?[\w.-]+=\S*?(?=::|\s|$)")


def is_url(name: object) -> bool:
    """Whether `name` is an fsspec URL. A `file://` URL counts as a local path."""
    return isinstance(name, str) and bool(_URL.match(name))


def redact_secrets(text: str) -> str:
    """Remove the login and the query, which may contain a signature, from the URLs in `text`."""
    return _QUERY.sub("", remove_login(text)) if "://" in text else text


def remove_login(text: str) -> str:
    return _LOGIN.sub(r"\1", text)


def parse_user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~` unless a file has that literal name. `Path.expanduser` would raise for a name such as ~draft.jpg."""
    if is_url(name := os.fspath(name)):
        raise CutlineError(f"{redact_secrets(name)}: this cannot be a URL. Pass a path on a local disk.")
    if name.startswith("file://") and not os.path.lexists(name := re.sub("^file://(localhost(?=/))?", "", name)):
        from urllib.request import url2pathname

        name = url2pathname(name)  # fsspec does not percent-encode the path, but `Path.as_uri` does.
    return Path(name if os.path.lexists(name) else os.path.expanduser(name))  # noqa: PTH111
