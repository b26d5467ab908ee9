"""`Table`, the common representation of all annotation files: numbered rows of named cells."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cutline.errors import CutlineError
from cutline.media.remote.files import File

type Row = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Table:
    path: File
    columns: list[str]
    rows: list[tuple[int, Row]]
    """Each row with its 1-based number in the file."""
    image_directories: tuple[str, ...] = ()
    """The layout's conventional image directories, relative to the file."""
    group_column: str | None = None
    """The layout's default group column, which `DataOptions.group_column` overrides."""
    header_number: int | None = None
    """The row number of the header, in a spreadsheet that has one."""


def build_table(path: File, rows: list[tuple[int, Any]], directories: tuple[str, ...] = ()) -> Table:
    """Build a table whose columns are the union of the rows' keys."""
    columns: Row = {}
    for number, row in rows:
        if not isinstance(row, dict):
            raise CutlineError(f'{path}, row {number}: expected an object such as {{"image": ..., "caption": ...}}')
        columns |= row
    return Table(path, list(columns), rows, directories)


def normalize_column_name(name: str) -> str:
    """Remove case, spaces and punctuation from a column or split name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def find_cell(row: Mapping[str, str], name: str) -> str | None:
    """Return the cell of the column `name`, or else of the first column that has the same normalized name."""
    if name in row:
        return row[name]
    normalized_name = normalize_column_name(name)
    return next((cell for column, cell in row.items() if normalize_column_name(column) == normalized_name), None)
