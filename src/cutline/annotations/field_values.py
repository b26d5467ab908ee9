"""Drafts and corrections of the fields other than the caption. A value is handled as the text of its table cell."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cutline.annotations.corrections import CorrectionConflictError, get_image_identity, match_images
from cutline.annotations.database import open_transaction
from cutline.annotations.drafts import Draft, find_drafts
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import normalize_column_name
from cutline.media.images import ImageSource, compute_content_key

_MIN_DATABASE_VERSION = 3


class FieldCell(NamedTuple):
    """The cell of the field `name` in a table row of `sample`, read from `sample.text_file`."""

    sample: Sample
    name: str
    text: str
    lacks_confidence: bool = False
    """Whether the field has a confidence and the row has none. A user may well type the value that was predicted."""


class FieldCorrection(NamedTuple):
    revision: int
    image_key: str
    text: str | None
    """None if the correction was withdrawn. An empty text means that the field has no value."""
    replaced_texts: frozenset[str]
    """The human cells and the earlier corrections that it replaced."""
    rejected_drafts: frozenset[str]
    """The computed values that it replaced."""

    def overrides(self, human_cell: str) -> bool:
        """False if the correction was withdrawn, or if the table has since got another human value."""
        return self.text is not None and _normalize(human_cell) in map(
            _normalize, ("", self.text, *self.replaced_texts)
        )


def qualify_text(name: str, text: str) -> str:
    """Return the text under which a draft is recorded, so that it matches neither a caption nor another field."""
    return f"{normalize_column_name(name)}\0{text.strip()}"


def find_field_drafts(cells: Sequence[FieldCell]) -> list[Draft | None]:
    """Return the draft that each cell holds, or None for an empty cell or a human value."""
    samples = [
        replace(sample, texts=(qualify_text(name, text),) if text and not lacks_confidence else ())
        for sample, name, text, lacks_confidence in cells
    ]
    return [next(iter(drafts.values()), None) for drafts in find_drafts(samples)]


def find_field_corrections(images: Sequence[ImageSource]) -> list[Mapping[str, FieldCorrection]]:
    """Return each image's latest corrections, by field name."""
    query = "SELECT picture, place, size, pixels, revision, field, replaces, draft, text FROM field_corrections"
    with open_transaction() as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        rows = connection.execute(f"{query} ORDER BY revision").fetchall() if version >= _MIN_DATABASE_VERSION else []
    corrections_by_key: dict[str | None, dict[str, FieldCorrection]] = {None: {}}
    for key, *_, revision, name, replaced_text, draft, text in rows:
        corrections = corrections_by_key.setdefault(key, {})
        previous = corrections.get(name) or FieldCorrection(0, key, None, frozenset(), frozenset())
        replaced_texts = previous.replaced_texts.union(filter(None, (replaced_text, previous.text)))
        rejected_drafts = previous.rejected_drafts.union(filter(None, [draft]))
        corrections[name] = FieldCorrection(revision, key, text, replaced_texts, rejected_drafts)
    return [corrections_by_key[key] for key in match_images(images, [row[:4] for row in rows])]


def get_latest_field_change() -> tuple[int, float] | None:
    """Return the revision and the time of the last correction of any field, or None if there is none."""
    query = "SELECT revision, time FROM field_corrections ORDER BY revision DESC LIMIT 1"
    with open_transaction() as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        return next(connection.execute(query), None) if version >= _MIN_DATABASE_VERSION else None


def store_field_correction(
    image: ImageSource, name: str, base_revision: int, text: str | None, *, human_cell: str, draft: str
) -> None:
    """Store `text` durably, unless the field's revision is no longer `base_revision`. None withdraws the correction."""
    (corrections,) = find_field_corrections([image])
    key = next((correction.image_key for correction in corrections.values()), None) or compute_content_key(image)
    row = (key, *get_image_identity(image), name, human_cell, draft, text, time.time())
    query = "SELECT coalesce(max(revision), 0) FROM field_corrections WHERE picture = ? AND field = ?"
    with open_transaction(write=True) as connection:
        if connection.execute(query, [key, name]).fetchone() != (base_revision,):
            raise CorrectionConflictError(f"“{name}” has been changed elsewhere since you saw it.")
        connection.execute("INSERT INTO field_corrections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _normalize(text: str) -> str:
    """A shop export stores a cell on one line."""
    return " ".join(text.split())
