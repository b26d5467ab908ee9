"""`OutputField`: the declaration of a field that an annotator adds to each caption, from which writers encode it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

type FieldValue = str | float | tuple[str, ...] | list[Any]
type Annotations = Mapping[OutputField, FieldValue]

_KEYWORDS_PROPERTY = "dc:subject"


class XmpValues(NamedTuple):
    """Both mappings are keyed by XMP property."""

    values: Mapping[str, str | tuple[str, ...]]
    rejected_texts: Mapping[str, frozenset[str]]
    """The texts and list items that a user's correction replaced, which are removed."""
    language: str | None = None
    """The `xml:lang` of the caption."""


def encode_cell(value: FieldValue) -> str:
    if isinstance(value, tuple):  # Without a semicolon, commas would be read as separators.
        return "; ".join(value) + ";" * (len(value) == 1 and "," in value[0])
    return str(value)


@dataclass(frozen=True)
class OutputField:
    name: str
    """The key in JSON and the column in CSV."""
    value_type: type[FieldValue]
    """`str`, `float`, `tuple` for a list of strings, or `list` for structured data that only JSON holds."""
    xmp_property: str | None = None
    """Such as `dc:subject`. New items are added to a list; any other value is written only where there is none."""
    encode_csv: Callable[[Any], str] = encode_cell
    detail_of: str | None = None
    """The name of the field that this one qualifies, as its confidence (`float`) or its boxes (`list`)."""
    is_supervised: bool = False
    """Whether the human cells of the input table's column `name` are examples, and replace the computed values."""

    @property
    def has_column(self) -> bool:
        return self.value_type is not list

    @property
    def is_tag(self) -> bool:
        """Whether the value is among the image's keywords in XMP and its tags in a text sidecar."""
        return self.xmp_property == _KEYWORDS_PROPERTY

    def encode_json(self, value: FieldValue) -> object:
        return list(value) if isinstance(value, tuple) else self.value_type(value)  # type: ignore[arg-type]

    def decode_cell(self, text: str) -> FieldValue:
        """Parse a human value. A list is separated by semicolons or, if it has none, by commas."""
        if self.value_type is not tuple:
            return text
        return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(";" if ";" in text else ",")))))


def list_items(value: FieldValue) -> tuple[str, ...]:
    """Return the items of a list of strings, or else the value as the only item, if it is not empty."""
    return value if isinstance(value, tuple) else tuple(filter(None, [str(value)]))


def find_confidence_field(fields: Iterable[OutputField], field: OutputField) -> OutputField | None:
    return next((other for other in fields if other.detail_of == field.name and other.value_type is float), None)


KEYWORDS = OutputField("keywords", tuple, _KEYWORDS_PROPERTY)
"""Declared here because `Caption.keywords` reads it."""
