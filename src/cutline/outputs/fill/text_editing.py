"""Edits cells of a CSV or JSON Lines file and preserves all other bytes."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.layouts import read_table
from cutline.datasets.tables.spreadsheets import (
    detect_csv_separator,
    escape_formula_invisibly,
    is_quoted,
    quote_cell,
    read_records,
    split_record,
)
from cutline.errors import CutlineError, format_parameter
from cutline.media.remote.files import File
from cutline.media.text_files import decode_with_encoding

_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s')  # All separators, since a spreadsheet may assume another.


class _TextEditor:
    def __init__(self, path: File, content: bytes, options: DataOptions) -> None:
        self.table = read_table(path, options)
        self._text, self.encoding = decode_with_encoding(content)
        body = self._text.encode(self.encoding, "replace")
        self._byte_order_mark = content[: len(content) - len(body)]
        if self._byte_order_mark + body != content:
            raise CutlineError(
                f"{path}: some of its bytes are not {self.encoding}, and a copy would lose them. Save it as UTF-8."
            )

    def get_protected_rows(self, column: str) -> set[int]:
        return set()

    def apply_changes(self, changes: Mapping[str, Mapping[int, Any]]) -> bytes:
        records = list(self._iter_records())
        self._columns = [*self.table.columns, *(column for column in changes if column not in self.table.columns)]
        for column, cells in changes.items():
            for number, value in cells.items():
                records[number - 1] = self._replace_cell(records[number - 1], column, value)
        return self._byte_order_mark + "".join(records).encode(self.encoding)

    def _iter_records(self) -> Iterator[str]:
        raise NotImplementedError

    def _replace_cell(self, record: str, column: str, value: Any) -> str:
        raise NotImplementedError


class CsvEditor(_TextEditor):
    def __init__(self, path: File, content: bytes, options: DataOptions) -> None:
        super().__init__(path, content, options)
        if self.table.image_directories:
            raise CutlineError(
                f"{path}: a list of Flickr tokens has no columns to fill. Omit {format_parameter('fill')}."
            )
        self._separator = detect_csv_separator(self._text, options)

    def _iter_records(self) -> Iterator[str]:
        return (record for record, _ in read_records(self._text, self._separator))

    def _replace_cell(self, record: str, column: str, value: Any) -> str:
        line, position = record.rstrip("\r\n"), self._columns.index(column)
        cells = split_record(line, self._separator)
        cells += [("", "")] * (position + 1 - len(cells))
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        spaces, old_cell = cells[position]
        new_cell = f"{value:.4f}" if isinstance(value, float) else escape_formula_invisibly(value, self.encoding)
        if is_quoted(old_cell) or _NEEDS_QUOTES.search(new_cell) or all(cell[0] == '"' for _, cell in cells if cell):
            # To most readers, a quotation mark after a space does not open a cell.
            spaces, new_cell = spaces * old_cell.startswith('"'), quote_cell(new_cell)
        cells[position] = spaces, new_cell
        return self._separator.join(map("".join, cells)) + record[len(line) :]


class JsonLinesEditor(_TextEditor):
    def _iter_records(self) -> Iterator[str]:
        return io.StringIO(self._text, newline="")

    def _replace_cell(self, record: str, column: str, value: Any) -> str:
        start, end, new_cell = *_find_value_span(record, column), json.dumps(value, ensure_ascii=self._text.isascii())
        if start == end:
            new_cell = (
                f", {json.dumps(column)}: {new_cell}"
                if record[:start].strip() != "{"
                else f"{json.dumps(column)}: {new_cell}"
            )
        return record[:start] + new_cell + record[end:]


def _find_value_span(record: str, column: str) -> tuple[int, int]:
    """The span of `column`'s value in a JSON object, or an empty span after the last value if the key is missing."""
    decoder, end, close = json.JSONDecoder(), record.index("{") + 1, record.rindex("}")
    span = None
    while (start := _skip_delimiters(record, end)) < close:
        key, end = decoder.raw_decode(record, start)
        start = _skip_delimiters(record, end)
        _, end = decoder.raw_decode(record, start)
        span = (start, end) if key == column else span
    return span or (end, end)


def _skip_delimiters(record: str, position: int) -> int:
    while record[position] in " \t:,":
        position += 1
    return position
