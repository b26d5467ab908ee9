"""The column of an annotator's field in a filled table, with the column of its confidence."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

from cutline.annotations.field_values import FieldCell
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import Table, normalize_column_name
from cutline.errors import CutlineError
from cutline.media.text_files import format_cell
from cutline.outputs.fields import OutputField, encode_cell
from cutline.outputs.fill.column import (
    CellAddress,
    FillColumn,
    create_column_cells,
    is_confidence,
    resolve_field_column,
)
from cutline.outputs.result import Caption


class FieldTarget(NamedTuple):
    cell: FieldCell
    field: OutputField
    address: CellAddress
    file: Path
    is_caption_column: bool


class FieldChange(NamedTuple):
    target: FieldTarget
    row: Caption
    value: str | list[str]
    """As it is stored."""
    text: str
    """As it is read back."""
    confidence: float | None
    """None for a human value, or a field that has no confidence."""


def names_field(column: str | None, fields: Iterable[OutputField]) -> bool:
    return any(normalize_column_name(field.name) == normalize_column_name(column or "") for field in fields)


class FieldColumn:
    def __init__(
        self,
        table: Table,
        field: OutputField,
        confidence_field: OutputField | None,
        options: DataOptions,
        stores_lists: bool,
    ) -> None:
        self.field, self._confidence_field, self._stores_lists = field, confidence_field, stores_lists
        self.cells = FillColumn(table, resolve_field_column(table, field.name), options)
        self._confidence_name = name = resolve_field_column(table, confidence_field.name) if confidence_field else ""
        self._confidences = {number: row.get(name) for number, row in table.rows} if name else {}
        self._changed_confidences = create_column_cells(table, name) if name else {}
        if not all(map(is_confidence, self._confidences.values())):
            raise CutlineError(
                f"{table.path}: column {name!r} would get the confidence of {field.name!r}, but holds other values "
                "than numbers from 0 to 1. Rename it."
            )

    def get_cell(self, sample: Sample, address: CellAddress) -> FieldCell:
        has_confidence = bool(format_cell(self._confidences.get(address.row_number)).strip())
        texts = self.cells.get_texts(address)
        text = texts[0] if len(texts) == 1 else encode_cell(texts)
        return FieldCell(sample, self.field.name, text, bool(self._confidence_field) and not has_confidence)

    def create_change(self, target: FieldTarget, row: Caption, encoding: str) -> FieldChange | None:
        """Return None if `row` has no value for the field, or if the table already has it."""
        if (field_value := row.annotations.get(self.field)) is None:
            return None
        value: str | list[str]
        if self._stores_lists and isinstance(field_value, tuple):
            value = list(field_value)
            text = value[0] if len(value) == 1 else encode_cell(field_value)
        else:
            value = self.cells.encode_caption(self.field.encode_csv(field_value), encoding)
            text = self.cells.decode_text(value)
        confidence = None
        if self._confidence_field and self.field not in row.human_fields:
            confidence = round(float(cast(float, row.annotations[self._confidence_field])), 4)
        stored_confidence = format_cell(self._confidences.get(target.address.row_number)).strip()
        is_current = stored_confidence in ([""] if confidence is None else [str(confidence), f"{confidence:.4f}"])
        return None if is_current and text == target.cell.text else FieldChange(target, row, value, text, confidence)

    def set_value(self, address: CellAddress, value: str | list[str], confidence: float | None) -> None:
        self.cells.set_text(address, value)
        if self._confidence_field:
            cell = confidence if confidence is not None or self._stores_lists else ""
            self._confidences[address.row_number] = self._changed_confidences[address.row_number] = cell

    def get_changes(self, get_protected_rows: Callable[[str], set[int]]) -> dict[str, Mapping[int, Any]]:
        """Return the modified cells by column name and row number."""
        changes: dict[str, Mapping[int, Any]] = {self.cells.name: self.cells.changed_cells}
        if name := self._confidence_name:
            protected_rows = get_protected_rows(name)
            changes[name] = {row: cell for row, cell in self._changed_confidences.items() if row not in protected_rows}
        return changes
