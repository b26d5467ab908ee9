"""Parses and formats cells that hold a list of images, alt texts or captions."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cutline.media.images import is_image_name
from cutline.media.urls import is_http_url, is_image_name_or_url

_SEPARATORS = re.compile(r"(?<!\\),|[;|\n]| +(?=https?://)")
_ENCLOSED = r'"((?:[^"]|"")*+)"'
_ALL_ENCLOSED = re.compile(rf"{_ENCLOSED}(?:,{_ENCLOSED})*")
_COMMA_HOMOGLYPH = "\u201a"
_STRING_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*+"' r"|'(?:[^'\\\n]|\\.)*+'")
_LIST_LITERAL = re.compile(rf"\s*\[\s*(?:(?:{_STRING_LITERAL.pattern})[\s,]*+)*+]\s*")
_MAX_NAME_LENGTH = 8192


def parse_list_literal(cell: Any) -> Any:
    """The strings of a list that JSON, pandas or NumPy wrote as text. Any other cell is returned unchanged."""
    if not (isinstance(cell, str) and _LIST_LITERAL.fullmatch(cell)):
        return cell
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [ast.literal_eval(item) for item in _STRING_LITERAL.findall(cell)]  # NumPy writes no commas.
    return cell


def split_image_cell(cell: Any) -> list[Any]:
    """Split a cell into images. A separator inside a name, as in `dog, wet.jpg`, is not a split point."""
    if isinstance(cell := parse_list_literal(cell), list):
        return cell or [None]
    if not isinstance(cell, str):
        return [cell]
    if cell == cell.strip() and not _SEPARATORS.search(cell) and "\\," not in cell:
        return [cell]
    items, start = [], 0
    for match in _SEPARATORS.finditer(cell):
        if match.start() - start > _MAX_NAME_LENGTH:  # Prose, on which this loop would take quadratic time
            return [cell]
        item, following = cell[start : match.start()].strip(), cell[match.end() : match.end() + 16].lstrip()
        if match[0].isspace() and not item:
            continue
        if not item or is_image_name(item) or is_http_url(following):
            items.append(item)
            start = match.end()
    items = [item.replace("\\,", ",") for item in (*items, cell[start:].strip())]
    while items and not items[-1]:
        items.pop()
    return (
        items
        if items and all(not item or is_image_name_or_url(item) or is_http_url(item) for item in items)
        else [cell]
    )


def detect_list_separator(cells: Iterable[Any]) -> str | None:
    """The separator of the first cell with several images: empty for a list literal, None if there is no such cell."""
    for cell in map(parse_list_literal, cells):
        if len(items := split_image_cell(cell)) > 1:
            if isinstance(cell, list):
                return ""
            match = _SEPARATORS.search(cell, cell.find(items[0]) + len(items[0]))
            return (match and match[0].strip(" ")) or ","
    return None


def is_enclosed(cell: str) -> bool:
    return bool(_ALL_ENCLOSED.fullmatch(cell))


@dataclass(frozen=True, slots=True)
class ListStyle:
    """The syntax with which a shop's importer splits a cell into items."""

    separator: str = ","
    is_escaped: bool = False
    """A backslash escapes the separator, as in WooCommerce."""
    is_enclosed: bool = False
    """Each item is quoted, as in Magento with Fields Enclosure."""

    def split(self, cell: Any, count: int) -> list[str] | None:
        """Return `count` items, or None if there are more, because they cannot be matched to the images."""
        text = "" if cell is None else str(cell)
        if isinstance(cell := parse_list_literal(cell), list):
            items = ["" if item is None else str(item) for item in cell]
        elif self.is_enclosed and is_enclosed(text):
            items = [item.replace('""', '"') for item in re.findall(_ENCLOSED, text)]
        elif count == 1 or not self.separator:
            items = [text if text.strip(self.separator) else ""]
        else:
            items = re.split(r"(?<!\\)" * self.is_escaped + re.escape(self.separator), text)
        if self.is_escaped:
            items = [item.replace("\\" + self.separator, self.separator) for item in items]
        # Texts often contain commas, so with that separator even an empty extra item means that a text was split.
        excess = items if self.separator == "," and len(items) > count else items[count:]
        return None if "".join(excess).strip() else items[:count] + [""] * (count - len(items))

    def join(self, items: Sequence[str]) -> str | list[str]:
        if self.is_enclosed:
            items = ['"' + item.replace('"', '""') + '"' for item in items]
        elif self.is_escaped:
            items = [item.replace(self.separator, "\\" + self.separator) for item in items]
        return self.separator.join(items) if self.separator else list(items)

    def sanitize_item(self, text: str) -> str:
        """Make `text` a single item. If the syntax has no escape, the separator is replaced with another character."""
        if self.is_escaped:
            return text.rstrip("\\")
        if self.is_enclosed or not self.separator:
            return text
        if self.separator == ",":  # A semicolon would change a number such as 1,5.
            return re.sub(r"(?<=\d),(?=\d)", _COMMA_HOMOGLYPH, text).replace(",", ";")
        return text.replace(self.separator, {";": ",", "|": "/", "\n": " "}[self.separator])
