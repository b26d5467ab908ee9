"""The column that `--fill` writes: maps images to cells, and encodes captions for those cells."""

import html
import re
from collections import defaultdict
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.columns import KEY_COLUMN_NAMES, infer_column_roles, resolve_column
from cutline.datasets.tables.markup import has_formatting, is_html
from cutline.datasets.tables.products import ProductIndex
from cutline.datasets.tables.references import (
    ImageReference,
    get_reference_fields,
    parse_description,
    resolve_references,
)
from cutline.datasets.tables.shops import detect_shop, find_columns
from cutline.datasets.tables.table import Row, Table, normalize_column_name
from cutline.errors import CutlineError, format_parameter
from cutline.media.images import ImageSource, to_image_source
from cutline.media.text_files import format_cell
from cutline.media.urls import redact_url

_INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MIN_MISSPELLING_SIMILARITY = 0.8


class CellAddress(NamedTuple):
    row_number: int
    item_index: int = 0
    item_count: int = 1
    """The number of images that share the cell, with one item each."""


def resolve_fill_column(table: Table, name: str) -> str:
    """Return the column that `name` refers to. A missing one is created, unless `name` looks like a misspelling."""
    names, normalized_name = list(map(normalize_column_name, table.columns)), normalize_column_name(name)
    if normalized_name and normalized_name not in names:
        shop = detect_shop(table)
        for label in shop.importable_labels if shop else ():
            if normalize_column_name(label) == normalized_name:
                return label
        # A shop would ignore any other column on import.
        if (not shop or normalized_name == "caption") and not any(_is_similar_name(normalized_name, n) for n in names):
            return name
    return resolve_column(table, name, format_parameter("fill")) or name


def _is_similar_name(name: str, column: str) -> bool:
    """Both are normalized. `imagealt` is a new column beside `image`, but `alttext` probably means `alt`."""
    is_prefix = column not in ("", *KEY_COLUMN_NAMES) and (name.startswith(column) or column.startswith(name))
    return is_prefix or SequenceMatcher(None, name, column).ratio() >= _MIN_MISSPELLING_SIMILARITY


def resolve_field_column(table: Table, name: str) -> str:
    """Return the column of the field `name`, which need not exist yet."""
    return name if name in table.columns else next(iter(find_columns(table, normalize_column_name(name))), name)


def create_column_cells(table: Table, name: str) -> dict[int, Any]:
    """Return the cells that add the column `name` if it is missing. Importers reject a row shorter than the header."""
    if name in table.columns or not table.header_number:
        return {}
    return {table.header_number: name} | {number: "" for number, _ in table.rows}


def is_confidence(cell: Any) -> bool:
    """Whether `cell` is empty or a number from 0 to 1, as a spreadsheet in any locale may have saved it."""
    number, percent_sign, _ = format_cell(cell).strip().replace(",", ".").partition("%")
    try:
        return 0 <= float(number or 0) <= (100 if percent_sign else 1)
    except ValueError:
        return False


class FillColumn:
    """The current cell values of a column being filled, which is created if `table` has no column `name`.

    Attributes:
        addresses: For each image, the cells or list items that receive its caption.
        has_confidence: Whether the table is a caption file, whose `confidence` must be updated with each caption.
        holds_captions: Whether the captions of the table are read from this column.
        changed_cells: The modified cell values, by row number.
    """

    def __init__(self, table: Table, name: str, options: DataOptions) -> None:
        if not table.rows:
            raise CutlineError(f"{table.path}: holds no rows")
        self.name, self.changed_cells = name, create_column_cells(table, name)
        if name not in table.columns:
            table = replace(table, columns=[*table.columns, name])
        self._columns = columns = infer_column_roles(table, options, require_texts=False)
        if self.name in columns.images:
            raise CutlineError(f"{table.path}: column {self.name!r} names the images. Choose another column to fill.")
        self.holds_captions = name in columns.texts
        self.has_confidence = (
            self.name == "caption"
            and {"image", "confidence"} <= set(table.columns)
            and all(is_confidence(row.get("confidence")) for _, row in table.rows)
        )
        self._cells = {number: row.get(self.name) for number, row in table.rows}
        self._style = columns.list_styles.get(self.name)
        if columns.shop:
            self._is_html = self.name in columns.shop.html_columns
        else:
            self._is_html = "html" in self.name.lower() or any(
                is_html(format_cell(cell)) for cell in self._cells.values()
            )
        self.addresses: defaultdict[ImageSource, list[CellAddress]] = defaultdict(list)
        self._products = products = ProductIndex(table, columns)
        self._references: dict[CellAddress, ImageReference] = {}
        other_references: defaultdict[tuple[int, str], list[ImageReference]] = defaultdict(list)
        self._variant_references: dict[tuple[str | None, str], ImageReference] = {}
        for reference, image, _ in resolve_references(table, columns, options):
            if columns.shop and columns.shop.name == "Shopify" and reference.column != columns.images[0]:
                product_key = columns.shop.product_keys[reference.row_index]
                self._variant_references.setdefault((product_key, reference.name), reference)
            if self.name not in columns.labels:
                address = CellAddress(table.rows[products.get_target_row_index(reference.row_index, self.name)][0])
            elif columns.labels[self.name] == reference.column:
                address = CellAddress(table.rows[reference.row_index][0], reference.item_index, reference.item_count)
            else:
                if columns.shop and columns.shop.name == "Magento":
                    other_references[reference.row_index, reference.name].append(reference)
                continue
            if address not in self._references:
                self._references[address] = reference
                self.addresses[to_image_source(image)].append(address)
        self._linked_labels: dict[CellAddress, dict[str, str]] = {}
        self._conflicts: dict[int, str] = {}
        for address, reference in self._references.items():
            for other in other_references.get((reference.row_index, reference.name), ()):
                self._link_label(address, other, table.rows[other.row_index][1])

    def _link_label(self, address: CellAddress, other: ImageReference, row: Row) -> None:
        """Magento stores one label per file, so whatever is imported at `address` replaces the label of `other`."""
        for column in (label for label, images in self._columns.labels.items() if images == other.column):
            style = self._columns.list_styles[column]
            if (labels := style.split(row.get(column), other.item_count)) is None:
                self._conflicts[address.row_number] = (
                    f"{column!r} has more items than images, and may label {other.name}"
                )
            elif label := labels[other.item_index].strip():
                self._linked_labels.setdefault(address, {}).setdefault(label, column)
                if address.item_count > 1 and style.sanitize_item(label) != label:
                    reason = f"the label of {other.name} in {column!r} contains the separator {style.separator!r}"
                    self._conflicts[address.row_number] = f"{reason}; remove it, or export with Fields Enclosure"

    def get_conflict(self, address: CellAddress) -> str | None:
        """Why the cell of `address` cannot be written without damaging a text."""
        if self._style and self._style.split(self._get_cell(address), address.item_count) is None:
            return "it has more items than the row has images; remove a separator"
        return self._conflicts.get(address.row_number)

    def _get_cell(self, address: CellAddress) -> Any:
        return self.changed_cells.get(address.row_number, self._cells[address.row_number])

    def get_fields(self, address: CellAddress) -> dict[str, str]:
        """The fields of the row and product at `address`, regardless of other products with the same image."""
        reference, shop = self._references[address], self._columns.shop
        fields = get_reference_fields(reference, self._columns, self._products)
        # Shopify may list the variant that an image shows in another row of the product.
        if shop and (variant := self._variant_references.get((shop.product_keys[reference.row_index], reference.name))):
            variant_fields = get_reference_fields(variant, self._columns, self._products)
            fields = {**fields, **{name: value for name, value in variant_fields.items() if not fields.get(name)}}
        return {
            column: redact_url(str(value)) if column in self._columns.images else str(value)
            for column, value in fields.items()
            if isinstance(value, str | int | float)
        }

    def get_linked_labels(self, address: CellAddress) -> dict[str, str]:
        """Map each label that another Magento column has for the file at `address` to that column."""
        return self._linked_labels.get(address, {})

    def get_texts(self, address: CellAddress, include_linked: bool = True) -> tuple[str, ...]:
        """Every text that a caption at `address` replaces in the cell and, with `include_linked`, on import."""
        cell = self._get_cell(address)
        if self._style and (items := self._style.split(cell, address.item_count)):
            cell = items[address.item_index]
        linked_labels = self.get_linked_labels(address) if include_linked else ()
        values = [*(cell if isinstance(cell, list) else [cell]), *linked_labels]
        return tuple(dict.fromkeys(filter(None, (self.decode_text(format_cell(value)) for value in values))))

    def encode_caption(self, caption: str, encoding: str) -> str:
        """Return `caption` as it is stored in a cell or list item."""
        text = _INVALID_XML_CHARACTER.sub(" ", caption).strip()
        if self._style or self._columns.shop:
            text = " ".join(text.split())
        if self._is_html:
            text = html.escape(text, quote=False).replace("\\", "&#92;")  # WooCommerce reads \n as a line break.
            text = text.encode(encoding, "xmlcharrefreplace").decode(encoding)
            if "&" in text and not self._columns.shop:  # Outside a shop export, only a tag marks a cell as HTML.
                text = f"<p>{text}</p>"
        return self._style.sanitize_item(text) if self._style else text

    def set_text(self, address: CellAddress, text: str | list[str]) -> None:
        cell = self._get_cell(address)
        if isinstance(text, list):
            self.changed_cells[address.row_number] = text
        elif not self._style:
            self.changed_cells[address.row_number] = [text] if isinstance(cell, list) else text
        elif items := self._style.split(cell, address.item_count):
            items[address.item_index] = text
            for index, item in enumerate(items):  # Magento imports an empty item too, which would erase a linked label.
                if not item.strip() and (labels := self._linked_labels.get(address._replace(item_index=index))):
                    items[index] = next(iter(labels))
            self.changed_cells[address.row_number] = self._style.join(items)

    def decode_text(self, text: str) -> str:
        """Convert a cell to plain text. Formatted HTML is a human edit, so it keeps its markup and matches no draft."""
        return (parse_description(text, self._columns) if self._is_html and not has_formatting(text) else text).strip()
