"""Finds a site's pages by their names. This module imports no parser."""

import os
from collections.abc import Iterator
from pathlib import Path

from cutline.datasets.directories import is_ignored
from cutline.errors import Problem

_MARKDOWN_SUFFIXES = (".md", ".markdown")


def is_markdown_name(name: str) -> bool:
    return name.lower().endswith(_MARKDOWN_SUFFIXES)


def is_page_name(name: str) -> bool:
    return name.lower().endswith((".html", ".htm", *_MARKDOWN_SUFFIXES))


def walk_site(root: Path, problems: list[Problem]) -> Iterator[Path]:
    """Yield the files under `root` in sorted order. Links to directories are not followed: they may leave the site."""

    def report_error(error: OSError) -> None:
        problems.append(Problem("unreadable-folder", os.fspath(error.filename), f"cannot be listed ({error.strerror})"))

    for directory, directory_names, names in root.walk(on_error=report_error):
        directory_names[:] = sorted(
            name for name in directory_names if not (is_ignored(name) or name == "node_modules")
        )
        yield from (directory / name for name in sorted(names) if not is_ignored(name))
