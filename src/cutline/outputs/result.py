"""`Caption`, the result for one image, and its serialization."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from cutline.outputs.fields import KEYWORDS, Annotations, FieldValue, OutputField, XmpValues, list_items

ROW_KEYS = ("image", "caption", "confidence")
RESERVED_KEYS = (*ROW_KEYS, "image_id", "doubt", "doubtful_phrase", "alternatives")


@dataclass(frozen=True, slots=True)
class Caption:
    """The result of `caption` for one image. An unreadable image has an empty `caption` and an `error`."""

    image: str
    """The sample's name."""
    caption: str
    confidence: float
    """From 0 to 1."""
    id: int | str
    """The image's id in the annotation file, or else its name."""
    error: str | None = None
    """The reason that captioning failed, if it did."""
    doubt: str | None = None
    """`doubtful` (low confidence for this model), `unfamiliar` (out of distribution) or `blank` (one solid color)."""
    annotations: Annotations = field(default_factory=dict, hash=False)
    """The value of each field that an annotator computed."""
    alternatives: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The other finished hypotheses, best first."""
    image_key: str = field(default="", compare=False, repr=False)
    """A hash of the image's content."""
    human_fields: Mapping[OutputField, tuple[FieldValue, ...]] = field(default_factory=dict, compare=False, repr=False)
    """The `annotations` whose value is a user's, each with the values that the user rejected."""
    doubtful_phrase: str | None = field(default=None, compare=False, repr=False)
    """The phrase of a doubtful caption that has the least evidence, in English. Only verification sets it."""
    language: str | None = field(default=None, compare=False, repr=False)
    """The caption's language code, if the option `language` was given."""

    @property
    def keywords(self) -> tuple[str, ...] | None:
        """The words of the `keywords` list that match the image, best first. None if no list was given."""
        return cast("tuple[str, ...] | None", self.annotations.get(KEYWORDS))

    def to_json(self, keys: Iterable[str] = ROW_KEYS) -> dict[str, Any]:
        """Return `keys` and the annotators' fields. All `RESERVED_KEYS` are valid keys."""
        values: dict[str, object] = {
            "image": self.image,
            "image_id": self.id,
            "caption": self.caption,
            "doubt": self.doubt,
            "doubtful_phrase": self.doubtful_phrase,
        }
        values |= {"confidence": round(float(self.confidence), 4), "alternatives": list(self.alternatives)}
        fields = {
            output_field.name: output_field.encode_json(value) for output_field, value in self.annotations.items()
        }
        return {key: values[key] for key in keys} | fields

    def encode_cells(self) -> dict[str, str]:
        """Return the annotators' fields as table cells, by column name."""
        return {
            output_field.name: output_field.encode_csv(value)
            for output_field, value in self.annotations.items()
            if output_field.has_column
        }

    def format_annotations(self) -> dict[str, str]:
        """Return the annotators' fields as they appear in a caption or a prompt, by name."""
        return {
            output_field.name: ", ".join(list_items(value))
            for output_field, value in self.annotations.items()
            if output_field.has_column
        }

    @property
    def tags(self) -> tuple[str, ...]:
        """The keywords and the attribute values."""
        return tuple(
            dict.fromkeys(tag for key, value in self.annotations.items() if key.is_tag for tag in list_items(value))
        )

    def encode_xmp(self) -> XmpValues | None:
        """Return the annotators' fields that have an XMP property, or None if there is nothing to add or remove."""
        values: dict[str, str | tuple[str, ...]] = {}
        rejected_texts: dict[str, frozenset[str]] = {}
        for output_field, value in self.annotations.items():
            if not (name := output_field.xmp_property):
                continue
            items = self.tags if output_field.is_tag else list_items(value)
            if items:
                values[name] = items if output_field.is_tag or isinstance(value, tuple) else items[0]
            rejected = {item for other in self.human_fields.get(output_field, ()) for item in list_items(other)}
            if rejected := rejected.difference(items):
                rejected_texts[name] = rejected_texts.get(name, frozenset()) | rejected
        return XmpValues(values, rejected_texts, self.language) if values or rejected_texts or self.language else None

    def __str__(self) -> str:
        return self.caption
