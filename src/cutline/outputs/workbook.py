"""The workbook that `--out FILE.xlsx` writes, which a user may edit in a spreadsheet between runs."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import Workbook, load_workbook
from openpyxl.utils.escape import unescape

from cutline.errors import CutlineError

MAX_ROW_COUNT = 1_048_576
_COLUMN_WIDTHS = {"image": 32, "caption": 90, "keywords": 40}
# ECMA-376 writes a character that XML lacks as _xHHHH_. In a literal sequence of that form the "x" is escaped, because
# openpyxl drops the escape of an underscore on reading.
_NEEDS_ESCAPE = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|x(?=[0-9A-Fa-f]{4}_)")
_UNSUPPORTED_PART = re.compile(r"xl/(drawings/drawing|charts|media|pivot|threadedComments|embeddings)")


class CaptionWorkbook:
    """Rows are found by their `image` cell and columns by their header, so a user may sort rows and insert columns.

    Loading `path` raises `ValueError` if a column is missing, or if openpyxl would lose part of the workbook on saving:
    an image, a chart, or the result of a formula.
    """

    def __init__(self, columns: Sequence[str], path: Path | None = None) -> None:
        self._book = _load_editable_workbook(path) if path else _create_workbook(columns)
        self._sheet = self._book.worksheets[0]
        header = [cell.value for cell in self._sheet[1]]
        if missing := [column for column in columns if column not in header]:
            raise ValueError(f"it has no column {missing[0]}")
        self._column_numbers = {column: header.index(column) + 1 for column in columns}
        self._row_count = self._sheet.max_row
        self._row_numbers: dict[str, list[int]] = {}
        for number in range(2, self._row_count + 1):
            self._row_numbers.setdefault(self._get_text(number, "image"), []).append(number)

    def get_captions(self) -> dict[str, tuple[str, ...]]:
        """By image name. An image whose caption cell is empty is left out."""
        return {name: texts for name in self._row_numbers if (texts := self._get_texts(name))}

    def clear_rows(self, names: Iterable[str]) -> None:
        """Empty the generated cells of these images. Their rows stay, with the cells of the user's own columns."""
        for number in (number for name in names for number in self._row_numbers.get(name, ())):
            for column in self._column_numbers.keys() - {"image"}:
                self._get_cell(number, column).value = None

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Fill the image's row or append one, unless it has a caption already."""
        if self._get_texts(name := row["image"]):
            return
        if name not in self._row_numbers:
            if self._row_count >= MAX_ROW_COUNT:
                raise CutlineError(f"A worksheet holds at most {MAX_ROW_COUNT:,} rows. Write .csv or .jsonl instead.")
            self._row_count += 1
            self._row_numbers[name] = [self._row_count]
        for column in self._column_numbers:
            cell, value = self._get_cell(self._row_numbers[name][0], column), row.get(column)
            if isinstance(value, str):
                cell.value = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
                # The type keeps "=1+1" or "007" text in the file, and the prefix after the user edits the cell.
                cell.data_type, cell.quotePrefix = "s", value.startswith(("=", "+", "-", "@")) or value[:1].isdigit()
            else:
                cell.value = value

    def save(self, path: Path) -> None:
        self._book.save(path)

    def _get_texts(self, name: str) -> tuple[str, ...]:
        return tuple(text for number in self._row_numbers.get(name, ()) if (text := self._get_text(number, "caption")))

    def _get_text(self, row_number: int, column: str) -> str:
        value = self._get_cell(row_number, column).value
        return "" if value is None else unescape(str(value))

    def _get_cell(self, row_number: int, column: str) -> Any:
        return self._sheet.cell(row_number, self._column_numbers[column])


def _create_workbook(columns: Sequence[str]) -> Workbook:
    book = Workbook()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = "Captions", "A2"
    sheet.append(list(columns))
    for cell in sheet[1]:
        sheet.column_dimensions[cell.coordinate.removesuffix("1")].width = _COLUMN_WIDTHS.get(str(cell.value), 14)
    return book


def _load_editable_workbook(path: Path) -> Workbook:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            part_names, book = ZipFile(file).namelist(), load_workbook(file, rich_text=True)
        except Exception as error:  # A damaged archive or sheet raises nearly every type of exception.
            raise ValueError("it is not a readable workbook") from error
    has_formula = any(cell.data_type == "f" for sheet in book.worksheets for row in sheet.iter_rows() for cell in row)
    if has_formula or any(map(_UNSUPPORTED_PART.match, part_names)):
        raise ValueError("it holds a formula, an image or a chart")
    return book
