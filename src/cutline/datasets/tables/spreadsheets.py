"""Reads CSV and XLSX files, detecting the separator and header, and escapes cells against formula injection."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from functools import cache
from itertools import islice
from typing import Any

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.columns import KEY_COLUMN_NAMES, KNOWN_COLUMN_NAMES
from cutline.datasets.tables.number_formats import format_value
from cutline.datasets.tables.table import Table, normalize_column_name
from cutline.errors import CutlineError
from cutline.media.remote.files import File
from cutline.media.urls import is_image_name_or_url

_HEAD_ROWS = 50
_HEAD_CHARACTERS = 1 << 20
_QUOTED_CELL = r'"(?:[^"]+|"")*+"'
_WORD_JOINER, _SOFT_HYPHEN = "\u2060", "\xad"
_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")

csv.field_size_limit(2**31 - 1)  # The largest C long on Windows. The default is 131,072 characters a cell.


def format_csv_line(cells: Iterable[str]) -> str:
    """Quote each cell, and prefix formulas with an apostrophe, which `read_csv` removes."""
    return ",".join(quote_cell(escape_formula(cell)) for cell in cells)


def quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def escape_formula(cell: str) -> str:
    return "'" * bool(_FORMULA.match(cell)) + cell


def escape_formula_invisibly(cell: str, encoding: str) -> str:
    """Like `escape_formula`, but with a zero-width prefix, for cells that a shop will display."""
    prefix = _WORD_JOINER if encoding.startswith("utf") else _SOFT_HYPHEN
    return prefix * bool(_FORMULA.match(cell)) + cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith(("'", _WORD_JOINER, _SOFT_HYPHEN)) and _FORMULA.match(cell, 1) else cell


def split_record(record: str, separator: str) -> list[tuple[str, str]]:
    """Each cell's leading spaces and source text. A quotation mark that does not enclose a whole cell is literal."""
    return _compile_cell_pattern(separator).findall(separator + record.rstrip("\r\n"))


def is_quoted(cell: str) -> bool:
    return bool(re.fullmatch(_QUOTED_CELL, cell))


@cache
def _compile_cell_pattern(separator: str) -> re.Pattern[str]:
    separator = re.escape(separator)
    return re.compile(rf"{separator}( *)({_QUOTED_CELL}(?={separator}|\Z)|[^{separator}]*)")


def read_records(text: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    """Each record's source text and cells.

    Scripts often write tables without quoting, so a cell may open with a literal quotation mark. Where that makes a
    record invalid or merges several rows, its first line is one row, provided that it has all its cells.

    Raises:
        csv.Error: A record is invalid either way.
    """
    stream, start, column_count = io.StringIO(text, newline=""), 0, 0
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
    while start < len(text):
        line_number = reader.line_num
        try:
            cells = next(reader)
            if reader.line_num > line_number + 1 and _is_merged_record(
                text[start : stream.tell()], separator, column_count
            ):
                raise csv.Error("a quoted cell spans several rows")
        except csv.Error as error:
            stream.seek(start)
            line = stream.readline()
            cells = [c[1:-1].replace('""', '"') if is_quoted(c) else c for _, c in split_record(line, separator)]
            is_truncated = "end of data" in str(error) and not line.endswith(("\r", "\n"))
            if len(cells) < column_count or is_truncated:
                raise
        column_count = max(column_count, len(cells))
        yield text[start : stream.tell()], cells
        start = stream.tell()


def _is_merged_record(record: str, separator: str, column_count: int) -> bool:
    """Whether each line of `record` is a complete row: tab-separated, or with an image name in the same column."""
    rows = []
    for line in filter(str.strip, io.StringIO(record, newline="")):
        rows.append([cell.strip() for _, cell in split_record(line, separator)])
        if len(rows[-1]) < max(2, column_count):
            return False
    return separator == "\t" or any(all(map(is_image_name_or_url, column)) for column in zip(*rows, strict=False))


def detect_csv_separator(text: str, options: DataOptions) -> str:
    def score_separator(separator: str) -> tuple[int, int]:
        stream = io.StringIO(text[:_HEAD_CHARACTERS], newline="")
        head = list(islice(csv.reader(stream, delimiter=separator, skipinitialspace=True), _HEAD_ROWS))
        header_index, known_count = _find_header(head, options)
        column_count = len(head[header_index]) if head else 0
        return known_count, sum(len(row) == column_count > 1 for row in head)

    return max(",\t;|", key=score_separator)


def read_csv(path: File, text: str, options: DataOptions) -> Table:
    grid = []
    try:
        for _, row in read_records(text, detect_csv_separator(text, options)):
            grid.append([unescape_formula(cell) for cell in row])
    except csv.Error as error:
        raise CutlineError(
            f"{path}, row {len(grid) + 1}: {error}. Look for a stray quotation mark: "
            'a cell that begins with " must end with one, and any inside it must be doubled.'
        ) from error
    return _build_grid_table(path, grid, options)


def read_xlsx(path: File, options: DataOptions) -> Table:
    return read_sheet(path, options)[1]


def read_sheet(path: File, options: DataOptions) -> tuple[str, Table]:
    """The title of the sheet that holds the data, and its table."""
    from openpyxl import load_workbook

    sheets: dict[str, list[list[str]]] = {}
    formatted_cells: list[tuple[str, int, int, str]] = []
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs write a wrong size.
                    sheets[sheet.title] = []
                    for number, row in enumerate(sheet.iter_rows(), 1):
                        sheets[sheet.title].append([_format_cell_value(cell) for cell in row])
                        formatted_cells.extend(
                            (sheet.title, number, index, format_value(cell.value, cell.number_format))
                            for index, cell in enumerate(row)
                            if isinstance(cell.value, int | float | date | time | timedelta)
                            and not (isinstance(cell.value, int) and cell.number_format == "General")
                        )
        except Exception as error:
            raise CutlineError(f"{path}: not a readable workbook ({error}); save it again as .xlsx or .csv") from error

    def score_sheet(grid: list[list[str]]) -> tuple[bool, bool, bool]:
        cells = [cell.strip() for row in grid[:_HEAD_ROWS] for cell in row]
        return any(map(is_image_name_or_url, cells)), _find_header(grid, options)[1] > 0, any(cells)

    best_score = max(map(score_sheet, sheets.values()), default=None)
    titles = [title for title, grid in sheets.items() if score_sheet(grid) == best_score and any(best_score)]
    if len(titles) > 1:
        raise CutlineError(f"{path}: the data could be on sheet {' or '.join(map(repr, titles))}; hide all but one")
    if not titles:
        return "", Table(path, [], [])
    table = _build_grid_table(path, sheets[titles[0]], options)
    # A file name or an id is a key, which a thousands separator must not change.
    keys = KEY_COLUMN_NAMES | {normalize_column_name(options.image_column or "")}
    rows = dict(table.rows)
    columns = {i: column for i, column in enumerate(table.columns) if normalize_column_name(column) not in keys}
    for title, number, index, text in formatted_cells:
        if title == titles[0] and number in rows and index in columns:
            rows[number][columns[index]] = text
    return titles[0], table


def _format_cell_value(cell: Any) -> str:
    """A cell's value as text, with the leading zeros that the workbook displays."""
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return ""
    if isinstance(cell.value, int | float) and cell.value % 1 == 0 and cell.data_type == "n":
        return str(int(cell.value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return unescape(str(cell.value))


def _find_header(grid: list[list[str]], options: DataOptions) -> tuple[int, int]:
    """Return the header's index, after any title rows, and the number of known column names in it."""
    names = KNOWN_COLUMN_NAMES | {
        normalize_column_name(name) for name in (options.image_column, options.text_column) if name
    }
    head = [[cell.strip() for cell in row if cell.strip()] for row in grid[:_HEAD_ROWS]]
    max_width = max(map(len, head), default=0)
    candidate_indices = [index for index, row in enumerate(head) if len(row) >= min(2, max_width) and row]
    first_data_index = next(
        (index for index in candidate_indices if any(map(is_image_name_or_url, head[index]))), len(head)
    )
    known_counts = {
        index: sum(normalize_column_name(cell) in names for cell in head[index])
        for index in candidate_indices
        if index < first_data_index
    }
    if not known_counts:
        return next((index for index, row in enumerate(head) if any(map(is_image_name_or_url, row))), 0), 0
    header_index = max(known_counts, key=lambda index: (known_counts[index], len(head[index])))
    return header_index, known_counts[header_index]


def _build_grid_table(path: File, grid: list[list[str]], options: DataOptions) -> Table:
    if not grid:
        return Table(path, [], [])
    header_index, known_count = _find_header(grid, options)
    header = [cell.strip() for cell in grid[header_index]]
    header_number: int | None = header_index + 1
    if not known_count and any(map(is_image_name_or_url, header)):  # Without a header, columns are numbered.
        header, header_index, header_number = [""] * max(map(len, grid)), header_index - 1, None
    columns: list[str] = []
    for position, name in enumerate(header, 1):
        columns.append(f"{name} {position}" if name in columns else name or str(position))
    rows, is_workbook = [], path.suffix.lower() == ".xlsx"
    for number, row in enumerate(grid[header_index + 1 :], header_index + 2):
        if not is_workbook and len(row) > len(columns) and "".join(row[len(columns) :]).strip():
            raise CutlineError(
                f"{path}, row {number}: {len(row)} cells under a header of {len(columns)}. "
                "Put quotation marks around a text that contains the separator."
            )
        if "".join(row).strip() and (row[0].strip() not in header or [cell.strip() for cell in row] != header):
            rows.append((number, dict(zip(columns, row, strict=False))))
    return Table(path, columns, rows, header_number=header_number)
