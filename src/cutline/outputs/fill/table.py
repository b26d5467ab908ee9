"""Writes a copy of a table with captions and fields in their columns. A later run with the same settings resumes it."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self, cast

from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import Table
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.remote.files import MAX_FILE_BYTES, File, get_file_size
from cutline.outputs.destination import WriteTarget
from cutline.outputs.fields import OutputField, find_confidence_field
from cutline.outputs.fill.column import CellAddress, FillColumn, resolve_field_column, resolve_fill_column
from cutline.outputs.fill.field_column import FieldChange, FieldColumn, FieldTarget, names_field
from cutline.outputs.fill.text_editing import CsvEditor, JsonLinesEditor
from cutline.outputs.fill.workbook_editing import WorkbookEditor
from cutline.outputs.result import Caption
from cutline.outputs.resume import (
    RunRecord,
    check_output_path,
    encode_json_line,
    parse_complete_jsonl,
    translate_os_errors,
    truncate_for_append,
)
from cutline.progress import log_info
from cutline.storage.atomic import write_atomically
from cutline.storage.paths import redact_secrets


class _Editor(Protocol):
    table: Table
    encoding: str

    def get_protected_rows(self, column: str) -> set[int]:
        """The numbers of the rows whose cell must not be written, even if it appears empty."""

    def apply_changes(self, changes: Mapping[str, Mapping[int, Any]]) -> bytes:
        """Return the file's content with `changes`, which are keyed by column and row number."""


_EDITORS: dict[tuple[str, ...], Callable[[File, bytes, DataOptions], _Editor]] = {
    (".csv", ".tsv", ".tab", ".txt"): CsvEditor,
    (".xlsx",): WorkbookEditor,
    (".jsonl", ".ndjson"): JsonLinesEditor,
}
FILLABLE_SUFFIXES = frozenset(suffix for suffixes in _EDITORS for suffix in suffixes)


class FilledTable:
    """A `Destination`. `__enter__` raises `CutlineError` if the table cannot be filled or `out` cannot be written.

    The `fields` are filled too. If `column` is one of them, no captions are.

    Each batch is appended to the `RunRecord`, and `out` is rewritten after the first batch and on exit. The hash of
    each version is logged before it is written, so an unknown hash means that a user edited `out`.
    """

    def __init__(
        self,
        source: File,
        column: str,
        out: Path,
        options: DataOptions,
        settings: Mapping[str, object],
        overwrite: bool,
        fields: Sequence[OutputField] = (),
    ) -> None:
        self.problems: list[Problem] = []
        self._written_count = self._written_field_count = self._unsure_count = 0
        self._fields, self.fills_captions = fields, not names_field(column, fields)
        self._source, self._column_name, self._out = source, column, out
        self._options, self._settings, self._overwrite = options, settings, overwrite
        self._version_hashes: set[str] = set()
        self._confidences: dict[int, float] = {}
        self._is_current = False
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        content = self._load_source()
        settings = {**self._settings, "table": _hash_content(content), "fill": self._column.name}
        settings |= {key: getattr(self._options, key) for key in ("image_column", "group_column")}
        settings["images"] = self._options.images and redact_secrets(str(self._options.images))
        self._record = RunRecord(self._out, settings)
        self._lock = self._record.acquire_lock(self._overwrite, self._resume)
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        """With nothing to fill, write an unchanged copy. After a failure before the first caption, write nothing."""
        with self._lock, translate_os_errors(self._out):
            if not self._is_current and (self._version_hashes or error is None):
                self._publish()
        if self._written_count or self._written_field_count or error is None:  # One image may fill many cells.
            counts = {"caption": self._written_count} if self.fills_captions else {}
            counts |= {"field value": self._written_field_count} if self._fields else {}
            summary = " and ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
            log_info(f"Wrote {summary} to {self._out}.")
            if count := self._unsure_count:
                log_info(f"Left {count:,} cell{'s' * (count != 1)} empty because no value has enough confidence.")

    def find_targets(self, samples: Sequence[Sample]) -> list[WriteTarget]:
        column, targets = self._column, []
        for sample, address in self._find_cells(column, samples) if self.fills_captions else ():
            row_sample = replace(sample, fields=column.get_fields(address))
            targets.append(WriteTarget(row_sample, self._out, column.get_texts(address), address))
        return targets

    def find_field_targets(self, samples: Sequence[Sample]) -> list[FieldTarget]:
        """Return the cells of the annotators' fields. Each sample's `text_file` is the file that holds its cell."""
        targets, file = [], self._out if self._version_hashes else self._source
        for column in self._field_columns.values():
            for sample, address in self._find_cells(column.cells, samples):
                cell = column.get_cell(replace(sample, text_file=file), address)
                targets.append(FieldTarget(cell, column.field, address, self._out, column.cells.holds_captions))
        return targets

    def prepare_fields(self, values: Iterable[tuple[FieldTarget, Caption]]) -> list[FieldChange]:
        """Return the changes that writing each row's value to its target would make."""
        changes = []
        for target, row in values:
            column = self._field_columns[target.field.name]
            change = column.create_change(target, row, self._editor.encoding)
            if change and self._can_encode(change.text, target.cell.sample, target.address, column.cells.name):
                changes.append(change)
        return changes

    def write_fields(self, changes: Sequence[FieldChange]) -> None:
        entries = [[c.target.field.name, c.target.address, c.value, c.confidence] for c in changes]
        if entries:
            self._apply_field_entries(entries)
            self._written_field_count += sum(bool(change.text) for change in changes)
            self._unsure_count += sum(not change.text and change.confidence is not None for change in changes)
            self._commit_log_entry({"fields": entries})

    def _apply_field_entries(self, entries: Iterable[Sequence[Any]]) -> None:
        for name, address, value, confidence in entries:
            self._field_columns[name].set_value(CellAddress(*address), value, confidence)

    def _find_cells(self, column: FillColumn, samples: Sequence[Sample]) -> Iterator[tuple[Sample, CellAddress]]:
        addresses, protected_rows = dict(column.addresses), self._editor.get_protected_rows(column.name)
        for sample in samples:
            for address in addresses.pop(sample.image, []):
                if conflict := column.get_conflict(address):
                    self._report_problem(sample, address, conflict, column.name)
                elif address.row_number not in protected_rows:
                    yield sample, address

    def _can_encode(self, text: str, sample: Sample, address: CellAddress, column: str | None = None) -> bool:
        """Report a problem if not."""
        try:
            text.encode(encoding := self._editor.encoding)
        except UnicodeEncodeError as error:
            reason = f"{encoding} cannot encode {text[error.start]!r}; save the table as UTF-8"
            self._report_problem(sample, address, reason, column)
            return False
        return True

    def get_stored_variants(self, caption: str) -> tuple[str, ...]:
        return (self._column.decode_text(self._column.encode_caption(caption, self._editor.encoding)),)

    def write(self, captions: Sequence[tuple[WriteTarget, Caption]]) -> None:
        written_cells, confidences, encoding = [], [], self._editor.encoding
        for target, caption in captions:
            address, text = cast(CellAddress, target.location), self._column.encode_caption(caption.caption, encoding)
            if not text or self._column.get_texts(address) != target.texts:
                continue
            if not self._can_encode(text, target.sample, address):
                continue
            self._column.set_text(address, text)
            written_cells.append([*address, text])
            if self._column.has_confidence:
                confidences.append((address.row_number, round(float(caption.confidence), 4)))
        if written_cells:
            self._commit_batch(written_cells, confidences)

    def replace_drafts(self, target: WriteTarget, drafts: Collection[str], correction: str) -> None:
        """Magento stores one label per file, so a draft in any column could replace `correction` on import."""
        address = cast(CellAddress, target.location)
        linked_labels = self._column.get_linked_labels(address)
        if linked_labels and any(text in drafts for text in self._column.get_texts(address, include_linked=False)):
            text = self._column.encode_caption(correction, self._editor.encoding)
            self._column.set_text(address, text)
            self._commit_batch([[*address, text]], [])
        for label, column in linked_labels.items():
            if label in drafts:
                reason = f"its draft could replace the human label on import; fill {column!r} to update it"
                self._report_problem(target.sample, address, reason, column)

    def _commit_batch(self, cells: list[list[Any]], confidences: list[tuple[int, float]]) -> None:
        self._written_count += len(cells)
        self._confidences.update(confidences)
        self._commit_log_entry({"cells": cells, "confidences": confidences})

    def _commit_log_entry(self, batch: Mapping[str, object]) -> None:
        self._is_current = False
        with translate_os_errors(self._out):
            if self._version_hashes:
                self._append_log(batch)
            else:
                self._publish(batch)

    def _load_source(self) -> bytes:
        source, suffix = self._source, self._source.suffix.lower()
        suffixes = next((suffixes for suffixes in _EDITORS if suffix in suffixes), None)
        if not (suffixes and source.is_file()):
            raise CutlineError(
                f"{source}: {format_parameter('fill')} takes a CSV, TSV, XLSX or JSON Lines file. "
                "Save the table as one."
            )
        check_output_path(self._out, (suffix,))
        if isinstance(source, Path) and self._out.exists() and self._out.samefile(source):
            raise CutlineError(f"{self._out} is the table itself. Choose another file for the copy.")
        with source.open("rb") as file:
            content = file.read(min(get_file_size(source), MAX_FILE_BYTES))  # The editor refuses a larger file.
        self._editor = _EDITORS[suffixes](source, content, self._options)
        table, is_json = self._editor.table, isinstance(self._editor, JsonLinesEditor)
        self._field_columns = {
            field.name: FieldColumn(table, field, find_confidence_field(self._fields, field), self._options, is_json)
            for field in self._fields
            if field.has_column and not field.detail_of
        }
        resolve = resolve_fill_column if self.fills_captions else resolve_field_column
        self._column = FillColumn(table, resolve(table, self._column_name), self._options)
        if not (is_json or table.header_number) and (missing := self._get_changes().keys() - set(table.columns)):
            raise CutlineError(f"{source} has no header row, so the column {min(missing)!r} cannot be added. Add one.")
        return content

    def _get_changes(self) -> dict[str, Mapping[int, Any]]:
        changes: dict[str, Mapping[int, Any]] = (
            {self._column.name: self._column.changed_cells} if self.fills_captions else {}
        )
        for column in self._field_columns.values():
            changes |= column.get_changes(self._editor.get_protected_rows)
        if self._confidences:
            protected_rows = self._editor.get_protected_rows("confidence")
            changes["confidence"] = {
                row: value for row, value in self._confidences.items() if row not in protected_rows
            }
        return changes

    def _resume(self) -> None:
        content = self._record.path.read_bytes()
        try:
            (_, *entries), end = parse_complete_jsonl(content)
            self._version_hashes = {entry["version"] for entry in entries if "version" in entry}
            for *address, text in (cell for entry in entries for cell in entry.get("cells", ())):
                self._column.set_text(CellAddress(*address), text)
            self._apply_field_entries(field for entry in entries for field in entry.get("fields", ()))
            self._confidences.update(pair for entry in entries for pair in entry.get("confidences", ()))
        except ValueError, LookupError, TypeError, AttributeError:
            raise self._record.create_modified_error() from None
        self._check_unedited()
        truncate_for_append(self._record.path, content, end)
        self._is_current = entries[-1].get("version") == _hash_content(self._record.file.read_bytes())

    def _publish(self, batch: Mapping[str, object] | None = None) -> None:
        if not self._version_hashes:
            self._record.write_settings()
        elif self._record.file.exists():
            self._check_unedited()
        content = self._editor.apply_changes(self._get_changes())
        self._append_log({**(batch or {}), "version": _hash_content(content)})
        with write_atomically(self._record.file) as temporary_path:
            temporary_path.write_bytes(content)
        self._version_hashes.add(_hash_content(content))
        self._is_current = True

    def _check_unedited(self) -> None:
        if _hash_content(self._record.file.read_bytes()) not in self._version_hashes:
            raise self._record.create_modified_error()

    def _append_log(self, entry: Mapping[str, object]) -> None:
        with self._record.path.open("ab") as log:
            log.write(encode_json_line(entry))

    def _report_problem(self, sample: Sample, address: CellAddress, reason: str, column: str | None = None) -> None:
        where = f"{column or self._column.name!r} in row {address.row_number}"
        self.problems.append(Problem("unwritten-cell", sample.name, f"{where} was not written: {reason}"))


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
