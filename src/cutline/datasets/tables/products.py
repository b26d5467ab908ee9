"""Groups table rows into products, and resolves the values that blank cells inherit."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from cutline.datasets.tables.columns import ColumnRoles
from cutline.datasets.tables.shops import find_columns, split_column_name
from cutline.datasets.tables.table import Row, Table
from cutline.media.text_files import format_cell

_IMAGE_SPECIFIC_WORDS = frozenset(
    ("caption", "captions", "text", "sentence", "comment", "image", "images", "img", "picture", "photo", "position")
)


@dataclass(slots=True)
class Product:
    key: str
    row_indices: list[int] = field(default_factory=list)
    inherited_from: dict[str, int] = field(default_factory=dict)
    """For each inherited column, the index of the row that has the value."""


class ProductIndex:
    """The products of a shop export, or the groups of a table read with `group_column`."""

    def __init__(self, table: Table, columns: ColumnRoles) -> None:
        self._rows, self._shop_name = [row for _, row in table.rows], columns.shop and columns.shop.name
        excluded_columns = {*columns.images, *columns.labels, columns.id, columns.group}
        self._product_columns = {
            column
            for column in table.columns
            if column not in excluded_columns and not _IMAGE_SPECIFIC_WORDS.intersection(split_column_name(column))
        }
        # Shopify lists a product's images and its variants side by side, and only this column links the two.
        self._variant_image_column = columns.images[1] if self._shop_name == "Shopify" and columns.images[1:] else None
        self._product_by_row: dict[int, Product] = {}
        if columns.shop:
            keys = columns.shop.product_keys
        elif columns.group and columns.group != table.group_column:
            keys = self._get_group_keys(columns.group, columns.split)
        else:
            keys = []
        products: dict[str, Product] = {}
        for index, key in enumerate(keys):
            if key:
                self._product_by_row[index] = products.setdefault(key, Product(key))
                self._product_by_row[index].row_indices.append(index)
        if self._shop_name != "Magento":  # Magento's variants are complete rows and inherit nothing.
            self._resolve_inheritance([product for product in products.values() if len(product.row_indices) > 1], table)

    def get_product(self, index: int) -> Product | None:
        return self._product_by_row.get(index)

    def is_image_specific(self, column: str) -> bool:
        """Whether `column` describes the image rather than the product."""
        return column not in self._product_columns

    def get_merged_row(self, index: int, image_column: str) -> Row:
        """Return the row with its inherited values, omitting variant fields that do not apply to `image_column`."""
        row, product = self._rows[index], self.get_product(index)
        if not (product and product.inherited_from):
            return row
        if self._variant_image_column and row.get(self._variant_image_column) not in ("", None, row.get(image_column)):
            row = {column: cell if self.is_image_specific(column) else "" for column, cell in row.items()}
        return row | {c: self._rows[source][c] for c, source in product.inherited_from.items() if _is_blank(row.get(c))}

    def get_target_row_index(self, index: int, column: str) -> int:
        """The row that stores `column` for row `index`: that row, or the one that holds the product's value."""
        row, product = self._rows[index], self.get_product(index)
        if not product or self.is_image_specific(column) or not _is_blank(row.get(column)):
            return index
        if column in product.inherited_from:
            return product.inherited_from[column]
        blank_count = sum(_is_blank(row.get(name)) for name in product.inherited_from)
        is_continuation = self._shop_name == "Shopify" or (
            not self._shop_name and 2 * blank_count > len(product.inherited_from)
        )
        return product.row_indices[0] if is_continuation else index

    def _get_filled_columns(self, index: int) -> list[str]:
        cells = self._rows[index].items()
        return [name for name, cell in cells if cell != "" and name in self._product_columns and not _is_blank(cell)]

    def _get_group_keys(self, group_column: str, split_column: str | None) -> list[str | None]:
        """A row with only image-specific values belongs to the preceding row's product, if that has product fields."""
        keys: list[str | None] = []
        previous_key = None
        for index, row in enumerate(self._rows):
            key = format_cell(row.get(group_column)).strip()
            has_product_fields = bool(set(self._get_filled_columns(index)) - {split_column})
            if has_product_fields or key not in ("", previous_key):
                previous_key = key if has_product_fields else None
            keys.append(key or previous_key)
        return keys

    def _resolve_inheritance(self, products: list[Product], table: Table) -> None:
        if self._shop_name == "WooCommerce":  # Variations inherit from their parent, never from each other.
            parent_column = next(iter(find_columns(table, "parent")), "")
            for product in products:
                parent_rows = [
                    index for index in product.row_indices if _is_blank(self._rows[index].get(parent_column))
                ]
                product.inherited_from = (
                    dict.fromkeys(self._get_filled_columns(parent_rows[0]), parent_rows[0]) if parent_rows else {}
                )
            return
        votes: Counter[str] = Counter()
        for product in products:
            filled_rows = defaultdict(list)
            for index in product.row_indices:
                for column in self._get_filled_columns(index):
                    filled_rows[column].append(index)
            for column, (first, *others) in filled_rows.items():
                if any(self._rows[other][column] != self._rows[first][column] for other in others):
                    votes[column] -= 1
                else:
                    product.inherited_from[column] = first
                    votes[column] += 1
        if not self._shop_name:  # A column that varies within most products is image-specific in all of them.
            for product in products:
                product.inherited_from = {
                    column: row for column, row in product.inherited_from.items() if votes[column] > 0
                }


def _is_blank(cell: object) -> bool:
    return not format_cell(cell).strip()
