"""Detects the product exports of Shopify, WooCommerce and Magento, and the roles of their columns."""

import re
from dataclasses import dataclass, field, replace

from cutline.datasets.tables.lists import ListStyle, detect_list_separator, is_enclosed
from cutline.datasets.tables.table import Row, Table, normalize_column_name
from cutline.media.text_files import format_cell

_MAGENTO_LABELS = {
    "baseimage": "base_image_label",
    "image": "image_label",
    "smallimage": "small_image_label",
    "thumbnailimage": "thumbnail_image_label",
    "thumbnail": "thumbnail_label",
    "additionalimages": "additional_image_labels",
    "swatchimage": "swatch_image_label",
}


@dataclass(frozen=True, slots=True)
class ShopSchema:
    name: str
    images: list[str]
    labels: dict[str, str]
    """Maps each alt text column to the image column that it describes."""
    texts: list[str]
    """The product description columns, in order of preference as captions."""
    html_columns: list[str]
    product_keys: list[str | None]
    """The product key of each row, or None if the row is skipped."""
    list_columns: list[str] = field(default_factory=list)
    """The columns that the importer splits according to `list_style`."""
    list_style: ListStyle = field(default_factory=ListStyle)
    image_directories: tuple[str, ...] = ()
    importable_labels: tuple[str, ...] = ()
    """The alt text columns that the importer accepts for the table's image columns, whether or not it has them."""


def detect_shop(table: Table) -> ShopSchema | None:
    return _detect_shopify(table) or _detect_woocommerce(table) or _detect_magento(table)


def find_columns(table: Table, *names: str) -> list[str]:
    """Return the columns whose normalized names are in `names`, in the order of `names`."""
    return [column for name in names for column in table.columns if normalize_column_name(column) == name]


def split_column_name(column: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)]


def _get_cell_text(row: Row, columns: list[str]) -> str:
    return format_cell(row.get(columns[0])).strip() if columns else ""


def _detect_shopify(table: Table) -> ShopSchema | None:
    """Shopify has renamed its columns, and accepts both sets of names."""
    handle, images = find_columns(table, "handle", "urlhandle"), find_columns(table, "imagesrc", "productimageurl")
    if not (handle and images):
        return None
    title, body = find_columns(table, "title"), find_columns(table, "bodyhtml", "description")
    return ShopSchema(
        "Shopify",
        images=images + find_columns(table, "variantimage", "variantimageurl"),
        labels=dict.fromkeys(find_columns(table, "imagealttext"), images[0]),
        texts=body + title,
        html_columns=body,
        product_keys=[
            _get_cell_text(row, handle) or _get_cell_text(row, title) or f"row {number}" for number, row in table.rows
        ],
        list_columns=find_columns(table, "tags"),
        importable_labels=("Image Alt Text" if find_columns(table, "imagesrc") else "Image alt text",),
    )


def _detect_woocommerce(table: Table) -> ShopSchema | None:
    images, sku, ids, parent = (find_columns(table, name) for name in ("images", "sku", "id", "parent"))
    if not (images and (sku or ids) and find_columns(table, "shortdescription", "regularprice", "visibilityincatalog")):
        return None
    # A variation names its parent by SKU, or as id:42.
    row_keys = [
        _get_cell_text(row, sku) or f"id:{_get_cell_text(row, ids) or f'row {number}'}" for number, row in table.rows
    ]
    keys_by_id = {f"id:{_get_cell_text(row, ids)}": key for (_, row), key in zip(table.rows, row_keys, strict=True)}
    parents = [_get_cell_text(row, parent) for _, row in table.rows]
    descriptions = find_columns(table, "shortdescription", "description")
    return ShopSchema(
        "WooCommerce",
        images=images,
        labels={column: images[0] for column in table.columns if "alt" in split_column_name(column)},  # From a plugin
        texts=descriptions + find_columns(table, "name"),
        html_columns=descriptions,
        product_keys=[
            keys_by_id.get(parent_key, parent_key) or key for parent_key, key in zip(parents, row_keys, strict=True)
        ],
        list_columns=find_columns(table, "tags", "categories")
        + [column for column in table.columns if column.endswith("value(s)")],
        list_style=ListStyle(is_escaped=True),
    )


def _detect_magento(table: Table) -> ShopSchema | None:
    sku, view, variations = (find_columns(table, name) for name in ("sku", "storeviewcode", "configurablevariations"))
    if not (sku and find_columns(table, "baseimage", "smallimage", "thumbnailimage", "additionalimages")):
        return None
    labels = {
        label: image_column
        for image_name, label_name in _MAGENTO_LABELS.items()
        for image_column in find_columns(table, image_name)
        for label in find_columns(table, normalize_column_name(label_name))
    }
    attributes, gallery = find_columns(table, "additionalattributes"), find_columns(table, "additionalimages")
    rows = [row for _, row in table.rows]
    parents = {
        child.strip(): _get_cell_text(row, sku)
        for row in rows
        for child in re.findall(r"(?:^|[|,])sku=([^,|]+)", _get_cell_text(row, variations))
    }
    # A store view's row translates the default row, and its blank cells inherit from that row.
    default_view_skus = {_get_cell_text(row, sku) for row in rows if not _get_cell_text(row, view)}
    keys = [
        None
        if _get_cell_text(row, view) and _get_cell_text(row, sku) in default_view_skus
        else _get_cell_text(row, sku)
        for row in rows
    ]
    style = ListStyle(detect_list_separator(_get_cell_text(row, gallery) for row in rows) or ",")
    if any(
        re.match(r'\w+=".*"$', _get_cell_text(row, attributes), re.DOTALL)
        or any('","' in _get_cell_text(row, [label]) and is_enclosed(_get_cell_text(row, [label])) for label in labels)
        for row in rows
    ):
        style = replace(style, is_enclosed=True)
    descriptions = find_columns(table, "shortdescription", "description")
    return ShopSchema(
        "Magento",
        images=find_columns(table, *_MAGENTO_LABELS),
        labels=labels,
        texts=descriptions + find_columns(table, "name"),
        html_columns=descriptions,
        product_keys=[key and parents.get(key, key) for key in keys],
        list_columns=list(labels),  # The importer splits even the label of a single image.
        list_style=style,
        image_directories=("pub/media/catalog/product", "catalog/product", "var/import/images"),
        importable_labels=tuple(label for images, label in _MAGENTO_LABELS.items() if find_columns(table, images)),
    )
