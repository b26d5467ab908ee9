"""Captions that users accepted or wrote in review. They are keyed by image content, so they survive a file move."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from cutline.annotations.database import hash_path, open_transaction
from cutline.annotations.image_keys import hash_pixels
from cutline.errors import CutlineError
from cutline.media.images import (
    ImageSource,
    PictureError,
    compute_content_key,
    to_image_source,
    try_compute_content_key,
)

_LATEST_QUERY = "SELECT max(revision), picture, replaces, text FROM corrections GROUP BY picture"
_IDENTITIES_QUERY = "SELECT picture, place, size, pixels FROM corrections ORDER BY revision"
_REVISION_QUERY = "SELECT max(revision) FROM corrections WHERE picture = ?"


class Correction(NamedTuple):
    revision: int
    """Increases with every change to any image."""
    image_key: str
    """The image's content key when it was first corrected."""
    replaced_text: str | None
    """The human text in the dataset that this correction, or else an earlier one of the image, replaced."""
    text: str | None
    """None if the correction was withdrawn."""


class CorrectionChange(NamedTuple):
    image: ImageSource
    base_correction: Correction | None
    """The correction that the user was shown, for optimistic concurrency control."""
    replaced_text: str | None
    text: str | None


class HistoryItem(NamedTuple):
    kind: Literal["original", "accepted", "withdrawn"]
    """original: a human text in the dataset, which the next item replaced."""
    text: str | None
    time: float | None


class CorrectionConflictError(CutlineError):
    """The image's correction changed after the user loaded it."""


def store_corrections(changes: Sequence[CorrectionChange]) -> list[Correction]:
    """Store all `changes` durably in one transaction. An unreadable image raises `PictureError`.

    Identical images share one correction, for which the last change wins.
    """
    keys = [base.image_key if base else compute_content_key(image) for image, base, *_ in changes]
    last_changes = dict(zip(keys, changes, strict=True))
    identities = [get_image_identity(image) for image, *_ in last_changes.values()]
    corrections: dict[str, Correction] = {}
    with open_transaction(write=True) as connection:
        for (key, (_, base, replaced_text, text)), identity in zip(last_changes.items(), identities, strict=True):
            (latest_revision,) = connection.execute(_REVISION_QUERY, [key]).fetchone()
            if latest_revision != (base and base.revision):
                raise CorrectionConflictError("This caption has been changed elsewhere since you saw it.")
            # After an export has overwritten the original text, this is its only copy.
            replaced_text = replaced_text or (base.replaced_text if base else None)
            row = (key, *identity, replaced_text, text, time.time())
            cursor = connection.execute("INSERT INTO corrections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
            corrections[key] = Correction(cursor.lastrowid or 0, key, replaced_text, text)
    return [corrections[key] for key in keys]


def build_undo_change(image: ImageSource, base_correction: Correction | None, revision: int) -> CorrectionChange:
    """Return the change that undoes `revision`, provided that its text is still current."""
    query = "SELECT revision, replaces, text FROM corrections WHERE picture = ? AND revision <= ? ORDER BY 1 DESC"
    with open_transaction() as connection:
        rows = connection.execute(query, [base_correction and base_correction.image_key, revision]).fetchmany(2)
    if not (base_correction and rows and rows[0][0] == revision and rows[0][2] == base_correction.text):
        raise CorrectionConflictError("This caption has been changed since, so that change cannot be undone.")
    _, replaced_text, text = rows[1] if len(rows) > 1 else (0, None, None)
    return CorrectionChange(image, base_correction, replaced_text, text)


def read_history(image_key: str) -> list[HistoryItem]:
    """Return the image's corrections and the texts that they replaced, newest first."""
    query = "SELECT replaces, text, time FROM corrections WHERE picture = ? ORDER BY revision"
    items: list[HistoryItem] = []
    listed_texts: set[str | None] = {None}
    with open_transaction() as connection:
        for replaced_text, text, timestamp in connection.execute(query, [image_key]):
            if replaced_text not in listed_texts:
                items.append(HistoryItem("original", replaced_text, None))
            items.append(HistoryItem("accepted" if text else "withdrawn", text, timestamp))
            listed_texts |= {replaced_text, text}
    return items[::-1]


def get_latest_change() -> tuple[int, float] | None:
    """Return the revision and the time of the last correction of any image, or None if there is none."""
    with open_transaction() as connection:
        return next(connection.execute("SELECT revision, time FROM corrections ORDER BY revision DESC LIMIT 1"), None)


def find_corrections(images: Iterable[ImageSource]) -> list[Correction | None]:
    """Return each image's latest correction."""
    with open_transaction() as connection:
        corrections = {row[1]: Correction(*row) for row in connection.execute(_LATEST_QUERY)}
        identities = connection.execute(_IDENTITIES_QUERY).fetchall()
    return [corrections.get(key) for key in match_images(images, identities)]


def get_image_identity(image: ImageSource) -> tuple[bytes, int | None, str]:
    """Return the `place`, `size` and `pixels` that are stored with a correction."""
    return hash_path(image), to_image_source(image).get_size(), hash_pixels(image)


def match_images(images: Iterable[ImageSource], identities: Sequence[tuple[str, bytes, int, str]]) -> list[str | None]:
    """Return each image's key among `identities`, which are keys with their `get_image_identity`, oldest first.

    Only files with the size or path of a corrected image are read.
    """
    sizes = {size for _, _, size, _ in identities}
    latest_identities = {key: (index, place, pixels) for index, (key, place, _, pixels) in enumerate(identities)}
    by_path = {
        place: (key, pixels)
        for key, (_, place, pixels) in sorted(latest_identities.items(), key=lambda item: item[1][0])
        if place
    }

    def match_image(image: ImageSource) -> str | None:
        has_known_size = to_image_source(image).get_size() in sizes
        if has_known_size and (key := str(try_compute_content_key(image))) in latest_identities:
            return key
        # Same path, different content: equal pixels mean that only the metadata was rewritten.
        with suppress(PictureError):
            if (match := by_path.get(hash_path(image))) and match[1] == hash_pixels(image):
                return match[0]
        return None

    return list(map(match_image, images)) if identities else [None for _ in images]
