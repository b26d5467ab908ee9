"""Edits cells of an XLSX workbook and preserves everything else.

The sheet's XML is edited directly, because saving with openpyxl drops images, charts and cached formula results.
"""

import io
import posixpath
import re
from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from zipfile import ZipFile

from openpyxl.utils.cell import column_index_from_string, get_column_letter, range_boundaries

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.spreadsheets import read_sheet
from cutline.errors import CutlineError
from cutline.media.remote.files import File

_ROW = re.compile(r"(<((?:\w+:)?)row\b[^>]*(?<!/)>)(.*?)(</\2row>)", re.DOTALL)
_CELL = re.compile(r"<((?:\w+:)?)c\b([^>]*?)(?:/>|>(.*?)</\1c>)", re.DOTALL)
_CELL_REFERENCE = re.compile(r"""\sr=["']([A-Z]*)(\d+)["']""")
_STYLE = re.compile(r"""\ss=["']\d+["']""")
_FORMULA = re.compile(r"<(?:\w+:)?f\b")
_DIMENSION = re.compile(r"<(?:\w+:)?dimension\b[^>]*/>")
_MERGED_RANGE = re.compile(r"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z\d:]+)""")


class WorkbookEditor:
    encoding = "utf-8"

    def __init__(self, path: File, content: bytes, options: DataOptions) -> None:
        title, self.table = read_sheet(path, options)
        self._archive = ZipFile(io.BytesIO(content))
        try:
            self._part = self._find_sheet_part(title)
            self._sheet = self._archive.read(self._part).decode()
            self._cells = [
                (*_parse_cell_reference(cell[2]), bool(_FORMULA.search(cell[3] or "")))
                for cell in _CELL.finditer(self._sheet)
            ]
        except (KeyError, ValueError) as error:
            raise CutlineError(
                f"{path}: this workbook cannot be copied faithfully. Save it again, or as .csv."
            ) from error

    def get_protected_rows(self, column: str) -> set[int]:
        """The rows whose cell holds a formula or is hidden by a merge."""
        column_number = self._get_column_number(column)
        rows = {
            number for cell_column, number, is_formula in self._cells if cell_column == column_number and is_formula
        }
        for left, top, right, bottom in map(range_boundaries, _MERGED_RANGE.findall(self._sheet)):
            if left and top and right and bottom and left <= column_number <= right:
                rows.update(range(top + (left == column_number), bottom + 1))
        return rows

    def apply_changes(self, changes: Mapping[str, Mapping[int, Any]]) -> bytes:
        sheet, result = self._sheet, io.BytesIO()
        new_columns = [column for column in changes if column not in self.table.columns]
        for column, cells in changes.items():
            column_number = self._get_column_number(column) + (
                new_columns.index(column) if column in new_columns else 0
            )
            sheet = _ROW.sub(partial(_edit_row, column_number, cells), sheet)
        if new_columns:  # The optional range of the sheet would hide them from streaming readers.
            sheet = _DIMENSION.sub("", sheet, count=1)
        with ZipFile(result, "w") as archive:
            for entry in self._archive.infolist():
                content = sheet.encode() if entry.filename == self._part else self._archive.read(entry)
                archive.writestr(copy(entry), content)  # Writing changes the entry's offset.
        return result.getvalue()

    def _get_column_number(self, column: str) -> int:
        """The first new column follows all cells, including any that have no header."""
        if column in self.table.columns:
            return self.table.columns.index(column) + 1
        return max(number for number, _, _ in self._cells) + 1

    def _find_sheet_part(self, title: str) -> str:
        book, relationships = (
            ElementTree.fromstring(self._archive.read(name))
            for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        sheet = {sheet.attrib["name"]: sheet for sheet in book.iterfind(".//{*}sheet")}[title]
        (relationship_id,) = (value for key, value in sheet.attrib.items() if key.endswith("}id"))
        target = {relation.attrib["Id"]: relation.attrib["Target"] for relation in relationships}[relationship_id]
        return posixpath.normpath(posixpath.join("/xl", target))[1:]


def _edit_row(column_number: int, cells: Mapping[int, Any], row: re.Match[str]) -> str:
    opening, prefix, row_xml, closing = row.groups()
    first = _CELL.search(row_xml)
    if not first or (number := _parse_cell_reference(first[2])[1]) not in cells:
        return row[0]
    start, end, style = _find_cell_span(row_xml, column_number)
    if isinstance(value := cells[number], float):
        content = f"><{prefix}v>{value}</{prefix}v>"
    else:
        # An inline string is never a formula. Excel decodes _x0041_ as a character, unless its _ is escaped.
        text = re.sub(r"_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", escape(value))
        content = f' t="inlineStr"><{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'
    cell_xml = f'<{prefix}c r="{get_column_letter(column_number)}{number}"{style}{content}</{prefix}c>'
    return f"{opening}{row_xml[:start]}{cell_xml}{row_xml[end:]}{closing}"


def _parse_cell_reference(attributes: str) -> tuple[int, int]:
    if not (match := _CELL_REFERENCE.search(attributes)):
        raise ValueError("a cell without a reference")
    return column_index_from_string(match[1]), int(match[2])


def _find_cell_span(row: str, column_number: int) -> tuple[int, int, str]:
    """Return the span and style of a cell in `row`. A missing cell gets an empty span at its insertion point."""
    end = 0
    for cell in _CELL.finditer(row):
        cell_column = _parse_cell_reference(cell[2])[0]
        if cell_column == column_number:
            return cell.start(), cell.end(), "".join(_STYLE.findall(cell[2]))
        if cell_column < column_number:
            end = cell.end()
    return end, end, ""
