"""The part of `inspect` that checks the alt text of HTML and Markdown pages."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cutline.datasets.directories import METADATA_FILE_NAMES
from cutline.datasets.read import Source
from cutline.datasets.shards.base import SHARD_SUFFIXES
from cutline.datasets.sites.names import is_page_name, walk_site
from cutline.errors import Problem
from cutline.media.images import is_media_name
from cutline.media.urls import redact_url
from cutline.progress import escape_control_characters
from cutline.storage.paths import is_url, parse_user_path

if TYPE_CHECKING:
    from cutline.datasets.sites.site import ImageUse


class SiteReport(NamedTuple):
    dataset_sources: list[Source]
    """The sources that must also be inspected as a dataset."""
    page_count: int
    image_count: int
    text_count: int
    problems: list[Problem]


def inspect_sites(sources: Sequence[Source]) -> SiteReport:
    """Check the pages among `sources` and in their directories. No image is decoded or downloaded.

    A directory is also a dataset unless it has an index page, or its pages display at least half as many images as it
    has image files. The README of a dataset is not checked.
    """
    dataset_sources, problems, page_count = [], list[Problem](), 0
    uses: list[ImageUse] = []
    for source in sources:
        path = (
            parse_user_path(source) if isinstance(source, str | os.PathLike) and source and not is_url(source) else None
        )
        pages, file_count = _list_files(path) if path else ([], 0)
        if not (path and pages):
            dataset_sources.append(source)
            continue
        from cutline.datasets.sites.site import read_site

        site = read_site([path])
        has_index_page = any(page.parent == path and page.stem.lower() == "index" for page in pages)
        url_count = sum(len(use.element.urls) for use in site.uses)
        if is_dataset := path.is_dir() and not has_index_page and (not url_count or 2 * url_count < file_count):
            dataset_sources.append(source)
        uses += (use for use in site.uses if not (is_dataset and use.page_path.stem.lower() == "readme"))
        problems += site.problems
        page_count += len(pages)
    if uses:
        from cutline.outputs.alt_text import find_draft_uses

        for kind, message, selected_uses in (
            ("no-alt", "has no alt text", (use for use in uses if use.element.alt is None)),
            ("draft", "has an unedited draft as its alt text", find_draft_uses(uses)),
        ):
            for use in selected_uses:
                url = redact_url(next(iter(use.element.urls), "an image"))
                url = url.partition(",")[0][:40] if url.startswith("data:") else url
                problems.append(Problem(kind, use.location, f"{escape_control_characters(url)} {message}"))
    return SiteReport(dataset_sources, page_count, len(uses), sum(bool(use.element.alt) for use in uses), problems)


def _list_files(path: Path) -> tuple[list[Path], float]:
    """Return the pages, and the number of files that a dataset would be read from."""
    pages, file_count = [], 0.0
    for file in walk_site(path, []) if os.path.isdir(path) else [path]:  # noqa: PTH112 (never raises)
        pages += [file] * is_page_name(file.name)
        # Shards, tables and links to directories stand for any number of images.
        is_collection = file.name.lower().endswith(SHARD_SUFFIXES) or file.name in METADATA_FILE_NAMES
        is_collection = is_collection or (not is_media_name(file.name) and os.path.isdir(file))  # noqa: PTH112
        file_count += math.inf if is_collection else is_media_name(file.name)
    return pages, file_count
