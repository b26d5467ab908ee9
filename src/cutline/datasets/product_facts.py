"""A product's title and visible attributes, from the cells of its row."""

import re
from collections.abc import Iterator, Mapping

from cutline.datasets.tables.table import find_cell, normalize_column_name

_TITLE_COLUMNS = ("title", "product title", "name", "product name")
_ATTRIBUTES = {
    "color": ("color", "colour"),
    "pattern": ("pattern",),
    "material": ("material", "fabric"),
    "type": ("product type", "category"),
    "style": ("style", "style general", "style bottom"),
}
# Magento writes `color=Black,material=Cotton|Wool`, optionally with each value in double quotes.
_MAGENTO_ATTRIBUTE = re.compile(r'(\w+)=("[^"]*"(?:\|"[^"]*")*|.*?)(?=[,;]\w+=|$)', re.DOTALL)
_LIST_SEPARATOR = re.compile(r"\s*[|,;]\s*")
_MAX_VALUE_LENGTH = 100


def read_product_facts(cells: Mapping[str, str]) -> dict[str, str]:
    """Return `title`, `color` and `facts`, which lists the title and all attributes. Unknown ones are empty."""
    attributes = dict(_iterate_packed_attributes(cells)) | {name: cell for name, cell in cells.items() if cell.strip()}

    def find_value(names: tuple[str, ...]) -> str:
        values = (" ".join((find_cell(attributes, name) or "").split()) for name in names)
        return next((value for value in values if 0 < len(value) <= _MAX_VALUE_LENGTH), "")

    facts = {"title": find_value(_TITLE_COLUMNS)} | {name: find_value(names) for name, names in _ATTRIBUTES.items()}
    if _LIST_SEPARATOR.search(facts["color"]):  # The colors of all variants. The image shows only one of them.
        facts["color"] = ""
    summary = " ".join(f"{name.title()}: {value.replace('|', ', ')}." for name, value in facts.items() if value)
    return {"title": facts["title"], "color": facts["color"].lower(), "facts": summary}


def _iterate_packed_attributes(cells: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the entries of Magento's `additional_attributes` and of WooCommerce's numbered attribute columns."""
    for name, value in _MAGENTO_ATTRIBUTE.findall(find_cell(cells, "additional_attributes") or ""):
        yield name, value.replace('"', "")
    for column, name in cells.items():
        if number := re.fullmatch(r"attribute(\d+)name", normalize_column_name(column)):
            yield name, find_cell(cells, f"Attribute {number[1]} value(s)") or ""
