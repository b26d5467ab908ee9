"""Resumable caption files in JSON Lines, CSV, JSON and XLSX format."""

import codecs
import csv
import io
import json
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from cutline.datasets.tables.spreadsheets import escape_formula, quote_cell, unescape_formula
from cutline.outputs.fields import OutputField
from cutline.outputs.result import Caption
from cutline.outputs.resume import (
    RunRecord,
    check_output_path,
    encode_json_line,
    parse_complete_jsonl,
    translate_os_errors,
    truncate_for_append,
)
from cutline.storage.atomic import write_atomically

if TYPE_CHECKING:
    from cutline.outputs.workbook import CaptionWorkbook

CAPTION_FILE_SUFFIXES = (".jsonl", ".csv", ".json", ".xlsx")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Matches the start of a quoted cell. Only a prefix of a generated row is discarded; other text may be a user's edit.
_QUOTED_PREFIX = r'"(?:[^"]|"")*+'

_NUMBER_PREFIX = r"\d(?:\.\d{0,3})?"  # A confidence without its last digit


class _StoredRow(NamedTuple):
    image: str
    caption: str
    cells: dict[str, Any]
    start: int
    end: int
    """With `start`, the row's byte offsets in its file."""


class _CsvLayout(NamedTuple):
    """A spreadsheet may save the file with another delimiter, and with added or reordered columns."""

    delimiter: str
    columns: list[str]


class CaptionFile:
    """A `.jsonl`, `.csv`, `.json` or `.xlsx` caption file, which a later run with the same settings resumes.

    A `RunRecord` stores the settings. JSON lists and workbooks cannot be appended to, so their rows are logged in the
    record, and the file is rewritten after the first batch and on exit. `__enter__` raises `CutlineError` if the file
    cannot be written. An existing file is not replaced before the first `write`.

    Attributes:
        stored_captions: The captions in the file, by image name.
    """

    def __init__(
        self, path: Path, settings: Mapping[str, object], overwrite: bool, fields: Sequence[OutputField] = ()
    ) -> None:
        self.path = path
        self.stored_captions: dict[str, tuple[str, ...]] = {}
        self._overwrite = overwrite
        self._suffix = path.suffix.lower()
        self._record = RunRecord(path, settings)
        self._file = self._record.file
        self._is_appendable = self._suffix in (".jsonl", ".csv")
        self._log_path = self._file if self._is_appendable else self._record.path
        self._columns = ["image", "caption", *(field.name for field in fields if field.has_column), "confidence"]
        self._header = f"{','.join(map(_encode_header_cell, self._columns))}\r\n".encode()
        self._csv_layout = _CsvLayout(",", self._columns)
        self._user_cells: dict[str, dict[str, Any]] = {}
        self._is_initialized = False
        self._is_current = True
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        check_output_path(self.path, CAPTION_FILE_SUFFIXES)
        self._lock = self._record.acquire_lock(self._overwrite, self._resume)
        return self

    def write(self, captions: Iterable[Caption]) -> None:
        new_captions = {caption.image: caption for caption in captions if caption.image not in self.stored_captions}
        if not new_captions:
            return
        rows = b"".join(map(self._encode_row, new_captions.values()))
        with translate_os_errors(self.path):
            if is_first_batch := not self._is_initialized:
                self._initialize()
            with self._log_path.open("ab") as log:
                log.write(rows)
            self.stored_captions.update((name, (row.caption,)) for name, row in new_captions.items())
            self._is_current = self._is_appendable
            if is_first_batch and not self._is_current:
                self._publish()

    def discard(self, names: Collection[str]) -> None:
        """Remove the captions of the images `names`, so that they can be written again.

        A row with values in user-added columns is removed only on exit, after its replacement has those values.
        """
        if not names:
            return
        with translate_os_errors(self.path):
            if self._suffix == ".xlsx":
                self._publish_workbook(names)
            else:
                for row in self._parse_rows(self._log_path.read_bytes())[0] if self._is_appendable else ():
                    cells = {key: cell for key, cell in row.cells.items() if key not in self._columns and cell != ""}
                    if cells and row.image in names:
                        self._user_cells.setdefault(row.image, {}).update(cells)
                if self._suffix == ".json":  # The list must stay a prefix of the record's rows, even after a crash.
                    with self._replace_file(self._file) as temporary_path:
                        temporary_path.write_bytes(b"[]\n")
                    self._is_current = False
                self._remove_rows(set(names) - self._user_cells.keys())
                if not self._is_current:
                    self._publish()
        for name in names:
            del self.stored_captions[name]

    def __exit__(self, *_: object) -> None:
        with self._lock, translate_os_errors(self.path):
            if not self._is_current:
                self._publish()
            if replaced_names := self._user_cells.keys() & self.stored_captions.keys():
                self._remove_rows(replaced_names, keep_last=True)

    def _remove_rows(self, names: Collection[str], keep_last: bool = False) -> None:
        content, position = self._log_path.read_bytes(), 0
        rows = [row for row in self._parse_rows(content)[0] if row.image in names]
        last_rows = {row.image: row for row in rows} if keep_last else {}
        with self._replace_file(self._log_path) as temporary_path, temporary_path.open("wb") as log:
            for row in rows:
                if row is not last_rows.get(row.image):
                    log.write(content[position : row.start])
                    position = row.end
            log.write(content[position:])

    def _resume(self) -> None:
        """Load `stored_captions`, and remove a truncated last line."""
        content = self._log_path.read_bytes()
        if self._suffix == ".csv" and self._header.startswith(content):
            return
        try:
            if self._suffix == ".csv":
                self._csv_layout = self._detect_csv_layout(content)
            rows, end = self._parse_rows(content)
            for row in rows:
                self.stored_captions[row.image] = (*self.stored_captions.get(row.image, ()), row.caption)
            if self._suffix == ".json":
                published = json.loads(self._file.read_bytes())
                if published != list(map(_to_coco_result, islice(self._read_log(), len(published)))):
                    raise ValueError
                self._is_current = len(published) == len(rows)
            elif self._suffix == ".xlsx":
                self.stored_captions |= self._load_workbook().get_captions()
                self._is_current = not rows
        except UnicodeError:
            raise self._record.create_modified_error("save it as UTF-8 to resume it") from None
        except ValueError, KeyError, TypeError, csv.Error:
            raise self._record.create_modified_error() from None
        truncate_for_append(self._log_path, content, end)
        self._is_initialized = True

    def _detect_csv_layout(self, content: bytes) -> _CsvLayout:
        header = re.split(rb"[\r\n]", content, maxsplit=1)[0].decode("utf-8-sig")
        for delimiter in ",;\t":
            columns = next(csv.reader([header], delimiter=delimiter))
            if set(self._columns) <= set(columns) and len(set(columns)) == len(columns):
                return _CsvLayout(delimiter, columns)
        raise self._record.create_modified_error(
            f"its first row must name the columns {', '.join(self._columns)}, and no column twice"
        )

    def _parse_rows(self, content: bytes) -> tuple[list[_StoredRow], int]:
        """Return the complete rows in the log's `content`, and the offset at which they end."""
        if self._suffix == ".csv":
            return _parse_csv(content, self._csv_layout)
        end, rows = parse_complete_jsonl(content)[1], []
        position = 0 if self._is_appendable else content.index(b"\n") + 1  # Skip the settings.
        for line in io.BytesIO(content[position:end]):
            if line.strip():
                row = json.loads(line)
                rows.append(_StoredRow(row["image"], str(row.get("caption")), row, position, position + len(line)))
            position += len(line)
        return rows, end

    def _initialize(self) -> None:
        """The file is emptied first, so a crash cannot leave old rows with new settings."""
        self._file.write_bytes(b"")
        self._record.write_settings()
        if self._suffix == ".csv":
            self._file.write_bytes(self._header)
        self._is_initialized = True

    def _encode_row(self, row: Caption) -> bytes:
        user_cells = self._user_cells.get(row.image, {})
        if self._suffix == ".csv":
            texts = {"image": row.image, "caption": row.caption, **row.encode_cells(), **user_cells}
            delimiter, columns = self._csv_layout
            cells = (
                f"{row.confidence:.4f}" if name == "confidence" else quote_cell(escape_formula(texts.get(name, "")))
                for name in columns
            )
            return f"{delimiter.join(cells)}\r\n".encode(errors="surrogateescape")
        if self._suffix == ".json":
            return encode_json_line(row.to_json(("image", "image_id", "caption")))
        return encode_json_line(row.to_json() | (row.encode_cells() if self._suffix == ".xlsx" else user_cells))

    def _read_log(self) -> Iterator[dict[str, Any]]:
        with self._log_path.open("rb") as log:
            # Skip the settings line. A full disk may have truncated the last line.
            yield from (json.loads(line) for line in islice(log, 1, None) if line.endswith(b"}\n"))

    def _publish(self) -> None:
        if self._suffix == ".xlsx":
            self._publish_workbook()
            return
        with self._replace_file(self._file) as temporary_path, temporary_path.open("wb") as file:
            file.write(b"[")
            rows = enumerate(self._read_log())
            file.writelines(b"," * bool(n) + b"\n" + encode_json_line(_to_coco_result(row))[:-1] for n, row in rows)
            file.write(b"\n]\n")
        self._is_current = True

    def _publish_workbook(self, discarded_names: Collection[str] = ()) -> None:
        """Merge the logged rows into the current workbook, which preserves edits saved during the run."""
        book = self._load_workbook()
        for row in self._read_log():
            book.add_row(row)
        book.clear_rows(discarded_names)
        with self._replace_file(self._file) as temporary_path:
            book.save(temporary_path)
        self._record.write_settings()
        self._is_current = True

    def _load_workbook(self) -> CaptionWorkbook:
        from cutline.outputs.workbook import CaptionWorkbook  # openpyxl is slow to import.

        try:
            return CaptionWorkbook(self._columns, self._file if self._file.stat().st_size else None)
        except ValueError as error:
            raise self._record.create_modified_error(str(error)) from None

    @contextmanager
    def _replace_file(self, path: Path) -> Iterator[Path]:
        with write_atomically(path) as temporary_path:
            yield temporary_path
            if path.exists():
                shutil.copymode(path, temporary_path)


def _encode_header_cell(name: str) -> str:
    return quote_cell(name) if re.search(r'[",;\t\r\n]', name) else name


def _to_coco_result(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != "image"}


def _parse_csv(content: bytes, layout: _CsvLayout) -> tuple[list[_StoredRow], int]:
    delimiter, columns = layout
    position = len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8)

    def read_lines() -> Iterator[str]:
        nonlocal position
        for line in _LINE.finditer(content, position):
            position = line.end()
            yield line[0].decode(errors="surrogateescape")

    reader = csv.reader(read_lines(), delimiter=delimiter)
    if next(reader, None) != columns:
        raise ValueError
    row_prefix = _NUMBER_PREFIX if columns[-1] == "confidence" else _QUOTED_PREFIX
    for name in reversed(columns[:-1]):
        prefix, ending = (_NUMBER_PREFIX, r"\d") if name == "confidence" else (_QUOTED_PREFIX, '"')
        row_prefix = rf"{prefix}(?:{ending}(?:{delimiter}(?:{row_prefix})?)?)?"
    truncated_row = re.compile(rf"{row_prefix}|\0+".encode())
    rows, end = [], position
    for row in reader:
        if position == len(content) and truncated_row.fullmatch(content, end):
            break
        if row:
            cells = dict(zip(columns, map(unescape_formula, row), strict=True))
            image = cells.pop("image")
            "".join(cells.values()).encode()  # Fails if a spreadsheet has saved the file in another encoding.
            rows.append(_StoredRow(image, cells["caption"], cells, end, position))
        end = position
    return rows, end
