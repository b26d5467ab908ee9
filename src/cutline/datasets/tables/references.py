"""Finds the image references in a table's cells, and the file and field values of each."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from cutline.datasets.locate import ImageLocator
from cutline.datasets.options import DataOptions
from cutline.datasets.tables.columns import ColumnRoles
from cutline.datasets.tables.lists import split_image_cell
from cutline.datasets.tables.markup import strip_html
from cutline.datasets.tables.products import ProductIndex
from cutline.datasets.tables.table import Row, Table
from cutline.errors import CutlineError, format_parameter
from cutline.media.remote.files import File, parse_user_file
from cutline.media.text_files import format_cell
from cutline.media.urls import get_download_path, is_http_url
from cutline.storage.cache import get_cache_directory

_MAGENTO_NO_IMAGE = "no_selection"
_LOOKUP_CACHE_SIZE = 256  # The rows of one image are usually adjacent.


class ImageReference(NamedTuple):
    name: str
    content: bytes | None
    id: int | str | None
    row_index: int
    column: str
    item_index: int
    item_count: int
    """The number of images in the cell."""


class ResolvedReference(NamedTuple):
    reference: ImageReference
    image: File | bytes
    """The file or its bytes. If it was not found, the expected path or the download destination."""
    is_found: bool


def resolve_references(table: Table, columns: ColumnRoles, options: DataOptions) -> Iterator[ResolvedReference]:
    """Locate each referenced image without downloading it."""
    names = (reference.name for reference in _iter_references(table, columns))
    directories = table.image_directories + (columns.shop.image_directories if columns.shop else ())
    if options.images is None:
        locator = ImageLocator(table.path.parent, (".", "images", *directories), names)
    elif (image_root := parse_user_file(options.images)).is_dir():
        locator = ImageLocator(image_root, (".", *directories), names, is_relocated=True)
    else:
        raise CutlineError(f"{format_parameter('images', image_root)}: no such directory")
    find_image = lru_cache(_LOOKUP_CACHE_SIZE)(locator.find_image)
    download_directory = get_cache_directory("downloads") if options.download else None
    for reference in _iter_references(table, columns):
        if reference.name != reference.name.strip() and not find_image(reference.name):
            reference = reference._replace(name=reference.name.strip())
        if image := reference.content or find_image(reference.name):
            yield ResolvedReference(reference, image, True)
        elif download_directory and is_http_url(reference.name):
            yield ResolvedReference(reference, get_download_path(download_directory, reference.name), False)
        else:
            yield ResolvedReference(reference, locator.get_expected_path(reference.name), False)


def _iter_references(table: Table, columns: ColumnRoles) -> Iterator[ImageReference]:
    for index, (_, row) in enumerate(table.rows):
        if columns.shop and columns.shop.product_keys[index] is None:
            continue
        for column in columns.images:
            cells = split_image_cell(row.get(column))
            image_id = row.get(columns.id or "") if len(cells) == 1 else None
            for item_index, cell in enumerate(cells):
                name, content = get_image_name(cell, image_id), get_image_bytes(cell)
                if content or name not in ("", _MAGENTO_NO_IMAGE):
                    yield ImageReference(name, content, normalize_id(image_id), index, column, item_index, len(cells))


def get_reference_fields(reference: ImageReference, columns: ColumnRoles, products: ProductIndex) -> Row:
    """Return the reference's row as plain text, with inherited values and without other images' alt texts.

    An alt text is None if its cell has more items than there are images.
    """
    row = products.get_merged_row(reference.row_index, reference.column)
    fields = {
        column: strip_html(cell) if isinstance(cell, str) and "<" in cell else cell for column, cell in row.items()
    }
    for column in columns.shop.texts if columns.shop else ():
        if isinstance(cell := row.get(column), str):
            fields[column] = parse_description(cell, columns)
    for label, image_column in columns.labels.items():
        if image_column != reference.column:
            fields[label] = ""
        elif label in columns.list_styles:
            items = columns.list_styles[label].split(row.get(label), reference.item_count)
            fields[label] = strip_html(items[reference.item_index]) if items else None
    if reference.item_count > 1:
        fields[reference.column] = reference.name
    return fields


def parse_description(cell: str, columns: ColumnRoles) -> str:
    """Convert an HTML cell to plain text. WooCommerce exports a line break as a backslash followed by `n`."""
    if columns.shop and columns.shop.name == "WooCommerce":
        cell = "\\n".join(part.replace("\\n", "\n") for part in cell.split("\\\\n"))
    return strip_html(cell, detect_entities=True)


def normalize_id(value: Any) -> int | str | None:
    if isinstance(value, int | float) and value % 1 == 0:
        return int(value)
    return format_cell(value).strip() or None


def get_image_bytes(cell: Any) -> bytes | None:
    """Parquet stores an image as raw bytes or as Hugging Face's `{"bytes", "path"}`."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def get_image_name(cell: Any, image_id: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(name, str) and name.strip():
        return name
    return format_cell(normalize_id(name if isinstance(name, int | float) else image_id))
