"""Detects HTML in table cells and converts it to plain text."""

import re
from functools import lru_cache
from html.parser import HTMLParser

_INLINE_TAGS = frozenset("a abbr b big code em font i mark s small span strike strong sub sup u wbr".split())  # noqa: SIM905
_HIDDEN_TAGS = ("script", "style")
_ATTRIBUTES = r"(?:\s+[\w:-]+\s*=[^<>]*)?\s*/?>"
# A caption may contain "a < b" or "the <title> tag", so only a closing tag, or a tag that needs none, indicates HTML.
_UNAMBIGUOUS_TAG = re.compile(
    rf"</(?:{'|'.join(sorted(_INLINE_TAGS))}|p|div|[uo]l|li|h[1-6]|t[dhr]|table|iframe|script|style)>"
    rf"|<(?:br|p|li){_ATTRIBUTES}|<img\s[^<>]*=",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&#?\w+;")
_FORMATTING_TAG = re.compile(r"<(?!/?(?:p|br)\s*/?>)[a-z!]", re.IGNORECASE)


def is_html(text: str) -> bool:
    return "<" in text and bool(_UNAMBIGUOUS_TAG.search(text))


def has_formatting(text: str) -> bool:
    """Whether `text` has tags other than `<p>` and `<br>`, such as emphasis, a link or an image."""
    return bool(_FORMATTING_TAG.search(text))


def strip_html(text: str, detect_entities: bool = False) -> str:
    """Convert HTML to one line and return other text unchanged. With `detect_entities`, `&amp;` also indicates HTML."""
    return _extract_text(text) if is_html(text) or (detect_entities and "&" in text and _ENTITY.search(text)) else text


@lru_cache(256)  # Exports repeat a description for each variant.
def _extract_text(html: str) -> str:
    parser = _TextExtractor()
    parser.feed(html.replace("<![", "<!"))  # Word's <![if]> is a comment to browsers, and an error to this parser.
    parser.close()
    return " ".join("".join(parser.parts).split())


class _TextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.handle_endtag(tag)
        self._is_hidden = tag in _HIDDEN_TAGS

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False
        if tag not in _INLINE_TAGS:
            self.parts.append(" ")

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.parts.append(data)
