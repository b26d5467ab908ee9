"""One HTML or Markdown file: the images that it displays, and replacing their alt text and nothing else."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote

import turbohtml
from turbohtml import Element
from turbohtml.detect import detect

from cutline.datasets.sites.markdown import MarkdownSkeleton
from cutline.datasets.sites.names import is_markdown_name
from cutline.media.text_files import decode_with_encoding
from cutline.media.urls import is_image_name_or_url
from cutline.storage.paths import redact_secrets

MAX_PAGE_BYTES = 64 * 1024**2
TEMPLATE_CODE = re.compile(r"[{<]")
"""Occurs in `{{ x }}`, `${x}` and `<?= $x ?>`, and in neither a URL nor an attribute name."""
_MAX_CONTEXT_PART_CHARS = 200
_MAX_SOURCES = 32
_HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
# With lazy loading, `src` is a placeholder.
_URL_ATTRIBUTES = ("data-src", "data-srcset", "data-lazy-src", "data-lazy-srcset", "data-original", "src", "srcset")
# WordPress declares every SVG file as 1 by 1 pixels.
_TRACKING_PIXEL = (
    ':is([width="0"], [width="1"]):is([height="0"], [height="1"]):is([src^="http" i], [src^="//"]):not([src*=".svg" i])'
)
_BOUND_ALT = re.compile(r":alt$|^\[(attr\.)?alt\]$")  # Vue, Alpine, Thymeleaf and Angular
_SRCSET_CANDIDATE = re.compile(r"[\s,]*+(\S*[^\s,])(?:,+|\s*(\d+(?:\.\d+)?)?[^,]*)")
# The code blocks and comments of Jekyll and Hugo
_TEMPLATE_BLOCK = re.compile(r"(\{[%{][-< ]{0,3})(highlight|comment)\b(?:(?!\1\2).)*?\1(?:end|/ ?)\2", re.DOTALL)
_NAMED_REFERENCES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}


class PageImage(NamedTuple):
    urls: tuple[str, ...]
    """The alternative sources of the image, best first."""
    alt: str | None
    """None if it is missing. Empty if it must not be written, as for a decorative image."""
    context: str
    line_number: int
    span: tuple[int, int]
    """The characters that a new alt text replaces: the attribute in HTML, the text itself in Markdown."""
    syntax: Literal["html", "markdown"]
    may_be_spacer: bool
    """Whether a blank image is decorative here, and not a color swatch or a placeholder that a script replaces."""


class Page:
    """Reads and parses `path`. Raises `OSError`, or `ValueError` with a message for the user.

    Attributes:
        text: The decoded content, without the byte-order mark and with the original line endings.
        images: The images, in the order of the parsed document.
        base_url: The `href` of the `<base>` element, or the empty string.
    """

    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_PAGE_BYTES:
            raise ValueError(f"over the limit of {MAX_PAGE_BYTES >> 20} MiB for a page")
        self._content, is_markdown = path.read_bytes(), is_markdown_name(path.name)
        encoding = decode_with_encoding(self._content)[1] if is_markdown else detect(self._content).encoding
        self._encoding = (encoding or "utf-8").lower().removesuffix("-sig")
        try:
            text = self._content.decode(self._encoding, "surrogateescape")
        except LookupError, UnicodeError:
            raise ValueError(f"cannot be decoded as {self._encoding}; save it as UTF-8") from None
        self._byte_order_mark = "\ufeff" * text.startswith("\ufeff")
        self.text = text.removeprefix("\ufeff")
        self._line_starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]
        # No substitution changes an offset. The HTML parser would count CRLF as one character.
        source = _TEMPLATE_BLOCK.sub(lambda match: re.sub(r"[^\r\n]", " ", match[0]), self.text)
        source = re.sub(r"\r(?!\n)", "\n", re.sub(r"[\ud800-\udfff]", "\ufffd", source))
        self._skeleton = MarkdownSkeleton(source) if is_markdown else None
        html = (self._skeleton.html if self._skeleton else source).replace("\r", "\n")
        document = turbohtml.parse(html, source_locations=True, allow_declarative_shadow_roots=False)
        base = document.select_one("base[href]")
        self.base_url = (base.attr("href") or "").strip() if base else ""
        self.images = list(self._find_images(document))

    def replace_alt_texts(self, texts: Mapping[int, str]) -> str:
        """Return `text` with the alt text `texts[index]` for each `images[index]`. An empty one marks decoration."""
        parts, position = list[str](), 0
        for image, alt in sorted(((self.images[i], alt) for i, alt in texts.items()), key=lambda pair: pair[0].span):
            start, end = image.span
            alt = _escape_alt(alt, image.syntax, self._encoding.startswith("utf"))
            parts += (
                self.text[position:start],
                (alt or " ") if image.syntax == "markdown" else f'{" " * (start == end)}alt="{alt}"',
            )
            position = end
        return "".join((*parts, self.text[position:]))

    def encode_text(self, text: str) -> bytes:
        """Encode the result of `replace_alt_texts`. Raises `ValueError` if that would change any other byte."""
        original, content = (
            (self._byte_order_mark + version).encode(self._encoding, "surrogateescape") for version in (self.text, text)
        )
        if original != self._content:
            raise ValueError(f"writing {self._encoding} would change other bytes; save it as UTF-8")
        return content

    def _find_images(self, document: turbohtml.Document) -> Iterator[PageImage]:
        headings, get_figure_caption = dict[Element | None, str](), cache(_get_figure_caption)
        for element in document.iter_elements(("img", *_HEADING_TAGS)):
            region = element.closest("aside, footer, nav")  # The article's headings do not apply in these.
            if element.tag != "img":
                headings[region] = element.text
                continue
            caption = get_figure_caption(figure) if (figure := element.closest("figure")) else element.attr("title")
            parts = (caption or "", headings.get(region, ""), _get_link_target(element))
            context = "; ".join(filter(None, (" ".join(part.split())[:_MAX_CONTEXT_PART_CHARS] for part in parts)))
            span, syntax = self._locate_alt(element)
            line_number = bisect_right(self._line_starts, span[0])
            is_content = element.closest("a[href], button, label, figure") or element.attr("title")
            may_be_spacer = not (is_content or any(name.startswith("data-") for name in element.attrs))
            yield PageImage(_get_urls(element), _get_alt(element), context, line_number, span, syntax, may_be_spacer)

    def _locate_alt(self, element: Element) -> tuple[tuple[int, int], Literal["html", "markdown"]]:
        location = element.source_location
        assert location is not None
        tag_start = location.start_tag.start_offset
        if self._skeleton and (span := self._skeleton.alt_spans.get(tag_start)):
            return span, "markdown"
        to_source = self._skeleton.get_source_offset if self._skeleton else int
        if alt := location.attrs.get("alt"):
            return (to_source(alt.start_offset), to_source(alt.end_offset - 1) + 1), "html"
        # The span of an attribute without a value omits a trailing `=`, so nothing may be inserted after it.
        ends = [span.end_offset for name, span in location.attrs.items() if element.attr(name)]
        end = to_source(max(ends, default=tag_start + len("<img")) - 1) + 1
        return (end, end), "html"


def _get_alt(element: Element) -> str | None:
    if any(_BOUND_ALT.search(name) or TEMPLATE_CODE.search(name) for name in element.attrs):
        return ""  # A template generates the attributes.
    if (alt := element.attr("alt")) is not None:
        return "" if "{{" in alt or "{%" in alt or "<?" in alt else " ".join(alt.split())
    is_decorative = element.matches(f'[role="presentation" i], [role="none" i], {_TRACKING_PIXEL}')
    is_labeled = element.attr("aria-label") or element.attr("aria-labelledby")
    return "" if is_decorative or is_labeled or element.closest('[aria-hidden="true" i]') else None


def _get_urls(element: Element) -> tuple[str, ...]:
    picture = element.closest("picture")
    urls: list[str] = []
    for source in (element, *(islice(picture.iter_elements("source"), _MAX_SOURCES) if picture else ())):
        for name in _URL_ATTRIBUTES:
            value = (source.attr(name) or "").strip()
            if name.endswith("srcset") and not TEMPLATE_CODE.search(value):
                candidates = _SRCSET_CANDIDATE.findall(value.rstrip(", \t\n"))
                urls += (url for url, _ in sorted(candidates, key=lambda candidate: -float(candidate[1] or 1)))
            elif value:
                urls.append(value)
    return tuple(urls)


def _get_figure_caption(figure: Element) -> str:
    return next((child.text for child in figure if isinstance(child, Element) and child.tag == "figcaption"), "")


def _get_link_target(element: Element) -> str:
    """A link to a larger copy of the image, or within the page, says nothing about the image."""
    link = element.closest("a[href]")
    target = re.split(r"[?#]", (link.attr("href") or "").strip(), maxsplit=1)[0] if link else ""
    if is_image_name_or_url(target) or TEMPLATE_CODE.search(target) or target.startswith(("javascript:", "data:")):
        return ""
    return unquote(redact_secrets(target)) if target.strip("./") else ""


def _escape_alt(text: str, syntax: str, is_unicode: bool) -> str:
    """Braces would start template code. In a Markdown file, `|` ends a table cell and a backtick starts code.

    Markdown dialects agree on few backslash escapes, so the other characters become character references.
    """
    if syntax == "markdown":
        text = re.sub(r"[\\*_\[\]]", r"\\\g<0>", text)
    special_characters = r"[&<>{}|`~^]" if syntax == "markdown" else r'[&<>{}|`"]'
    text = re.sub(special_characters, lambda match: _NAMED_REFERENCES.get(match[0], f"&#{ord(match[0])};"), text)
    return text if is_unicode else text.encode("ascii", "xmlcharrefreplace").decode()
