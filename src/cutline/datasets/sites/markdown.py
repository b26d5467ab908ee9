"""Converts Markdown to the HTML that locates its images, with a map back to the source offsets."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from html import escape
from typing import Any

import pyromark

_OPTIONS = (
    pyromark.Options.ENABLE_TABLES
    | pyromark.Options.ENABLE_FOOTNOTES
    | pyromark.Options.ENABLE_HEADING_ATTRIBUTES
    | pyromark.Options.ENABLE_YAML_STYLE_METADATA_BLOCKS
    | pyromark.Options.ENABLE_PLUSES_DELIMITED_METADATA_BLOCKS
)
# MkDocs indents the body of an admonition or a tab by four spaces, as if it were a list item.
_MKDOCS_BLOCK_MARKER = re.compile(r'^( *)(!!! |\?\?\?\+? |=== (?="))', re.MULTILINE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")

type _Event = tuple[str, Any, int, int]
"""The kind, such as `Text` or `Start Image`, the payload, and the span in UTF-8 bytes."""


class MarkdownSkeleton:
    """The images, links, headings, text and raw HTML of a Markdown document, as one HTML document.

    Raw HTML may enclose Markdown, as a `<figure>` or a comment does, so both must be parsed together.

    Attributes:
        alt_spans: The source span between the brackets of each Markdown image, by the offset of its tag in `html`.
    """

    def __init__(self, text: str) -> None:
        text = _MKDOCS_BLOCK_MARKER.sub(lambda match: match[1] + "-   x"[: len(match[2])], text)
        self.alt_spans: dict[int, tuple[int, int]] = {}
        self._content, self._cursor = text.encode(), (0, 0)
        self._raw_offsets: list[tuple[int, int]] = []
        parts, length, events = [], 0, _iter_events(text)
        for kind, payload, start, end in events:
            match kind:
                case "Html" | "InlineHtml":
                    self._raw_offsets.append((length, self._to_text_offset(start)))
                    part = _blank_line_prefixes(self._content[start:end].decode(), payload)
                case "Start Image":
                    alt, alt_end = _read_alt(events, start + 2)
                    self.alt_spans[length] = self._to_text_offset(start + 2), self._to_text_offset(alt_end)
                    # In `![label]` and `![label][]`, the text also selects the image, so it must never be replaced.
                    alt = alt if payload["link_type"] in ("Inline", "Reference") else ""
                    part = f'<img src="{escape(payload["dest_url"])}" title="{escape(payload["title"])}"'
                    part += f' alt="{escape(alt)}">' if alt_end > start + 2 else ">"
                case "Start Link":
                    part = f'<a href="{escape(payload["dest_url"])}">'
                case "Text" | "Code":
                    part = escape(payload)
                case _:
                    part = {"End Link": "</a>", "Start Heading": "<h1>", "End Heading": "</h1>"}.get(kind, " ")
            parts.append(part)
            length += len(part)
        self.html = "".join(parts)

    def get_source_offset(self, html_offset: int) -> int:
        """Return the source offset of the character at `html_offset`, which must be in raw HTML."""
        index = bisect_right(self._raw_offsets, html_offset, key=lambda offsets: offsets[0]) - 1
        html_start, source_start = self._raw_offsets[index]
        return source_start + html_offset - html_start

    def _to_text_offset(self, byte_offset: int) -> int:
        """`byte_offset` must not decrease between calls, which keeps the total time linear."""
        last_byte_offset, text_offset = self._cursor
        self._cursor = byte_offset, text_offset + len(self._content[last_byte_offset:byte_offset].decode())
        return self._cursor[1]


def _iter_events(text: str) -> Iterator[_Event]:
    def unpack(value: Any) -> tuple[str, Any]:
        return (value, None) if isinstance(value, str) else next(iter(value.items()))

    for event, span in pyromark.events_with_range(text, options=_OPTIONS):
        kind, payload = unpack(event)
        if kind in ("Start", "End"):
            tag, payload = unpack(payload)
            kind = f"{kind} {tag}"
        yield kind, payload, span["start"], span["end"]


def _read_alt(events: Iterator[_Event], alt_end: int) -> tuple[str, int]:
    """Consume `events` to the end of the current image. Return its plain text, and the offset at which that ends."""
    parts, depth = [], 1
    for kind, payload, _, end in events:
        depth += (kind == "Start Image") - (kind == "End Image")
        if not depth:
            break
        parts.append(payload if isinstance(payload, str) else " " * kind.endswith("Break"))
        alt_end = max(alt_end, end)
    return "".join(parts), alt_end


def _blank_line_prefixes(source: str, html: str) -> str:
    """Return `source` with spaces for the block quote markers, which the parser removed from `html`."""
    source_lines, html_lines = _LINE.findall(source), _LINE.findall(html)
    if len(source_lines) != len(html_lines):
        return source
    lines = []
    for source_line, html_line in zip(source_lines, html_lines, strict=True):
        prefix_length = max(0, len(source_line.rstrip("\r\n")) - len(html_line.rstrip("\r\n")))
        lines.append(" " * prefix_length + source_line[prefix_length:])
    return "".join(lines)
