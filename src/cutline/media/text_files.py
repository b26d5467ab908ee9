"""Decoding text files and extracting captions from table cells."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from cutline.media.remote.files import File
from cutline.progress import log_info

_SPREADSHEET_ERRORS = frozenset(("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NULL!", "#NUM!"))
_TERMINAL_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")  # In captions that were piped from a model's command line


def decode_text(content: bytes, source: File | None = None) -> str:
    """Decode text with a byte-order mark, or as UTF-8 or Windows-1252. A non-Unicode `source` is logged."""
    text, encoding = decode_with_encoding(content)
    if source and not encoding.startswith("utf"):
        log_info(f"{source}: read as {encoding}; if characters are garbled, save it as UTF-8")
    return text


def decode_with_encoding(content: bytes) -> tuple[str, str]:
    """Return the text without its byte-order mark, and the detected encoding."""
    if content in (b"", codecs.BOM_UTF8):  # UnicodeDammit logs a decoding failure for an empty text.
        return "", "utf-8"
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def extract_texts(value: Any) -> Iterator[str]:
    """Yield the captions in a string, a list, or Karpathy-format sentences. A blank caption is the empty string."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", _TERMINAL_ESCAPE.sub("", value)).replace("\r\n", "\n").replace("\r", "\n")
        text = text.replace("\xa0", " ").replace("\0", "").strip()
        yield "" if text in _SPREADSHEET_ERRORS else text
    elif isinstance(value, list):
        for item in value:
            yield from extract_texts(item)
    elif isinstance(value, dict):
        raw = value.get("raw") or value.get("caption") or value.get("text")
        yield from extract_texts(raw or " ".join(map(str, value.get("tokens") or ())))
    else:
        yield format_cell(value)


def format_cell(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(cell)  # pandas writes NaN for an empty cell
