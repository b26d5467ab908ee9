"""Reads the pages of a site, and resolves their image URLs without leaving the site's directory."""

import base64
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin

from PIL import Image

from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.sites.names import is_page_name, walk_site
from cutline.datasets.sites.page import TEMPLATE_CODE, Page, PageImage
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import BytesImage, FileImage, ImageSource, PictureError
from cutline.media.urls import get_download_path, is_http_url, redact_url
from cutline.storage.cache import get_cache_directory
from cutline.storage.paths import is_url, parse_user_path

_PUBLIC_DIRECTORIES = ("", "static", "public")  # Hugo, Docusaurus, Astro and VitePress serve these at the root.
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*:")


@dataclass(frozen=True, slots=True)
class UnresolvedImage(ImageSource):
    """A URL that yields no image. It fails only if it needs a caption."""

    reason: str
    is_encoded = False

    def open(self) -> AbstractContextManager[Image.Image]:
        raise PictureError(self.reason)

    def compute_content_key(self) -> str:
        raise PictureError(self.reason)


class ImageUse(NamedTuple):
    """One image element of a page."""

    sample: Sample
    """Shared by the elements that have the same image and context."""
    page_path: Path
    element_index: int
    """The index of `element` in `Page.images`."""
    element: PageImage
    download_url: str | None

    @property
    def location(self) -> str:
        return f"{self.page_path}:{self.element.line_number}"


@dataclass(frozen=True, slots=True)
class Site(Dataset):
    uses: tuple[ImageUse, ...] = ()
    page_count: int = 0

    @classmethod
    def from_uses(cls, uses: Sequence[ImageUse], problems: Iterable[Problem], page_count: int) -> Site:
        samples = {use.sample.name: use.sample for use in uses}
        return cls(tuple(samples.values()), tuple(problems), tuple(uses), page_count)


class _ResolvedImage(NamedTuple):
    name: str
    image: ImageSource
    download_url: str | None = None


def read_site(sources: Sequence[object], download: bool = False) -> Site:
    """Read the pages that `sources` name or contain. The site's directory is the source, or a page's own directory.

    Nothing is downloaded. With `download`, a remote image is the cache file that `download_images` would write.
    """
    problems: list[Problem] = []
    uses: list[ImageUse] = []
    samples: dict[tuple[str, object, str], Sample] = {}
    name_counts, page_count = Counter[str](), 0
    for root, path in _find_pages(sources, problems):
        try:
            page = Page(path)
        except (OSError, ValueError) as error:
            problems.append(Problem("unreadable-page", str(path), getattr(error, "strerror", None) or str(error)))
            continue
        page_count += 1
        for index, element in enumerate(page.images):
            name, image, download_url = _resolve_element(element, root, path, page.base_url, download)
            if (key := (name, image, element.context)) not in samples:
                name_counts[name] += 1
                name += f" ({name_counts[name]})" * (name_counts[name] > 1)
                samples[key] = Sample(name, name, image, fields={"context": element.context})
            uses.append(ImageUse(samples[key], path, index, element, download_url))
    return Site.from_uses(uses, problems, page_count)


def download_site_images(site: Site, urls: set[str]) -> Site:
    """Download `urls`. Return `site` with the reason of each failure as its image."""
    from cutline.media.downloads import download_images

    directory = get_cache_directory("downloads")
    failures = download_images({url: get_download_path(directory, url) for url in sorted(urls)})
    uses = [
        use._replace(sample=replace(use.sample, image=UnresolvedImage(f"download failed ({use.location}); {reason}")))
        if (reason := failures.get(use.download_url or ""))
        else use
        for use in site.uses
    ]
    return Site.from_uses(uses, site.problems, site.page_count)


def _find_pages(sources: Sequence[object], problems: list[Problem]) -> Iterator[tuple[Path, Path]]:
    """Yield each page once, after the site's directory."""
    visited_paths = set[Path]()
    for source in sources:
        if not isinstance(source, str | os.PathLike) or is_url(source):
            raise CutlineError(f"{format_parameter('write', 'alt')} needs pages or their directory on a local disk.")
        if not (path := parse_user_path(source)).exists():
            raise CutlineError(f"{path}: no such file or directory")
        if not (path.is_dir() or is_page_name(path.name)):
            raise CutlineError(f"{path}: not an HTML or Markdown file, which {format_parameter('write', 'alt')} needs.")
        root, files = (path, walk_site(path, problems)) if path.is_dir() else (path.parent, iter([path]))
        for file in files:
            if not is_page_name(file.name):
                continue
            if not (file == path or _is_inside(file, root)):
                problems.append(Problem("linked-page", str(file), "links to a file outside the site's directory"))
            elif file.is_file() and (resolved_path := file.resolve()) not in visited_paths:
                visited_paths.add(resolved_path)
                yield root, file


def _is_inside(path: Path, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))


def _resolve_element(element: PageImage, root: Path, page_path: Path, base_url: str, download: bool) -> _ResolvedImage:
    """Return the first local image among the element's URLs, else the first download, else the first failure."""
    page_name = page_path.relative_to(root).as_posix()
    urls = element.urls
    if not all(url.startswith("data:") for url in urls):
        urls = tuple(url for url in urls if not url.startswith("data:"))  # A caption of the placeholder would be wrong.
    candidates = [_resolve_url(url, root, page_name, base_url, download) for url in urls]
    return min(
        candidates or [_ResolvedImage(page_name, UnresolvedImage("has an image without a source"))],
        key=lambda candidate: (isinstance(candidate.image, UnresolvedImage), bool(candidate.download_url)),
    )


def _resolve_url(url: str, root: Path, page_name: str, base_url: str, download: bool) -> _ResolvedImage:
    def create_failure(name: str, reason: str) -> _ResolvedImage:
        return _ResolvedImage(redact_url(name), UnresolvedImage(f"{reason} (in {page_name})"))

    if url.startswith("data:"):
        header, _, data = url.partition(",")
        try:
            content = unquote_to_bytes(data)
            image = BytesImage(base64.b64decode(content + b"==") if header.endswith(";base64") else content)
        except ValueError:
            return create_failure(header[:40], "invalid base64 data")
        return _ResolvedImage(f"data:{image.compute_content_key()[:12]}", image)
    if TEMPLATE_CODE.search(url):
        return create_failure(url, "the URL contains template code; run the command on the built site")
    url = re.sub(r"[\t\n\r]", "", url).replace("\\", "/")  # As in the URL standard
    base_url = "" if TEMPLATE_CODE.search(base_url) else base_url
    if is_http_url(base_url) or base_url.startswith("//"):
        try:
            url = urljoin(base_url, url)
        except ValueError as error:
            return create_failure(url, f"not a valid URL: {error}")
    url = f"https:{url}" if url.startswith("//") else url
    if is_http_url(url) and download:
        return _ResolvedImage(redact_url(url), FileImage(get_download_path(get_cache_directory("downloads"), url)), url)
    if is_http_url(url):
        return create_failure(url, f"a remote image, which {format_parameter('download', True)} fetches")
    if _SCHEME.match(url):
        return create_failure(url, "only paths and http, https and data URLs are read")
    # `urljoin` would silently drop a `..` that leaves the root.
    base_path = posixpath.join(posixpath.dirname(quote(page_name, errors="surrogateescape")), base_url)
    url_path = posixpath.join(posixpath.dirname(base_path) if base_url else base_path, re.split(r"[?#]", url)[0])
    name = posixpath.normpath(unquote(url_path, errors="surrogateescape").lstrip("/") or ".")
    for directory in _PUBLIC_DIRECTORIES if url_path.startswith("/") else ("",):
        relative_name = posixpath.join(directory, name)
        # The first conditions avoid touching a network share on Windows, and a name that no system call accepts.
        if "\0" in name or "\\" in name or not _is_inside(path := root / relative_name, root):
            return create_failure(name, "is outside the site's directory; pass a directory that contains both")
        if os.path.isfile(path):  # noqa: PTH113 (never raises)
            return _ResolvedImage(relative_name, FileImage(path))
    return create_failure(name, "no such file")
