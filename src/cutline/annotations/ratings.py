"""Human ratings of captions, stored in `record.sqlite`."""

import json
import time
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from cutline.annotations.database import hash_path, open_transaction

CRITERIA = ("grammaticality", "adequacy", "readability", "logic", "humanness")
SCORES = range(1, 6)
_COLUMNS = (
    "name, picture, model, caption, rater, criterion, score, compared_models"  # In the order of `Rating`'s fields.
)


class Rating(NamedTuple):
    name: str
    """The image's name when it was rated."""
    image_key: str
    model: str
    caption: str
    rater: str
    criterion: str
    score: int
    compared_models: frozenset[str]
    """The models that the rater had selected, including `model`."""

    @property
    def rater_key(self) -> str:
        return normalize_rater(self.rater)


def normalize_rater(name: str) -> str:
    """Return the key that identifies a rater, regardless of case, spacing and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def store_ratings(collection: Path, ratings: Iterable[Rating]) -> None:
    """Store `ratings` durably. A rater's second score for the same caption and criterion replaces the first."""
    with open_transaction(write=True) as connection:
        connection.executemany(
            f"INSERT OR REPLACE INTO ratings ({_COLUMNS}, collection, time) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (*rating[:-1], json.dumps(sorted(rating.compared_models)), hash_path(collection), time.time())
                for rating in ratings
            ],
        )


def find_ratings(collection: Path, contains_image: Callable[[str, str], bool]) -> list[Rating]:
    """Return the ratings made in `collection` and, as it may have moved, those where `contains_image(name, key)`.

    They are in chronological order. If a rater's name is stored in several spellings, the latest score counts.
    """
    query = f"SELECT collection = ?, {_COLUMNS} FROM ratings ORDER BY time, rowid"
    with open_transaction(write=True) as connection:  # Version 1 must be migrated first.
        rows = connection.execute(query, [hash_path(collection)]).fetchall()
    ratings: dict[tuple[str, ...], Rating] = {}
    for is_same_collection, *fields, compared_models in rows:
        rating = Rating._make([*fields, frozenset(json.loads(compared_models))])
        if is_same_collection or contains_image(rating.name, rating.image_key):
            ratings[rating.image_key, rating.model, rating.caption, rating.rater_key, rating.criterion] = rating
    return list(ratings.values())
