"""The SQLite database of drafts, corrections and ratings: `record.sqlite` in `CUTLINE_HOME`."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import platformdirs

from cutline.errors import CutlineError
from cutline.media.images import ImageSource
from cutline.media.remote.files import File, RemotePath

_LOCK_TIMEOUT_SECONDS = 60
# In every table, `picture` is an image key and `place` is the `hash_path` of the image.
_VERSION_1 = (
    # Texts are stored as hashes, so that the database does not contain a copy of every caption.
    """CREATE TABLE drafts (
        text BLOB, picture TEXT, file BLOB, place BLOB, settings TEXT, confidence REAL, time REAL,
        PRIMARY KEY (text, picture, file, place)
    ) WITHOUT ROWID""",
    # Append-only. An image's last row is current; a row with a NULL text withdraws the correction.
    """CREATE TABLE corrections (
        revision INTEGER PRIMARY KEY AUTOINCREMENT, picture TEXT NOT NULL, place BLOB, size INTEGER, pixels TEXT,
        replaces TEXT, text TEXT, time REAL
    )""",
    "CREATE INDEX corrections_by_picture ON corrections (picture, revision)",
    """CREATE TABLE ratings (
        picture TEXT, model TEXT, caption TEXT, rater TEXT, criterion TEXT, score INTEGER NOT NULL, time REAL,
        collection BLOB, name TEXT,
        PRIMARY KEY (picture, model, caption, rater, criterion)
    )""",
)
_VERSION_2 = (
    "UPDATE ratings SET model = 'Human captions' WHERE model = 'People'",
    "UPDATE ratings SET model = replace(model, 'General', 'Default') WHERE model GLOB 'General model (*)'",
    # A JSON array of the models that the rater had selected.
    "ALTER TABLE ratings ADD compared_models TEXT",
    """UPDATE ratings SET compared_models = (
        SELECT json_group_array(DISTINCT model) FROM ratings AS other
        WHERE other.picture = ratings.picture AND other.rater = ratings.rater
    )""",
)
_VERSION_3 = (
    # Append-only, like `corrections`. `replaces` is the human cell and `draft` the computed value, or else empty.
    """CREATE TABLE field_corrections (
        revision INTEGER PRIMARY KEY AUTOINCREMENT, picture TEXT NOT NULL, place BLOB, size INTEGER, pixels TEXT,
        field TEXT NOT NULL, replaces TEXT, draft TEXT, text TEXT, time REAL
    )""",
    "CREATE INDEX field_corrections_by_picture ON field_corrections (picture, field, revision)",
)
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
FORMAT_VERSION = len(_MIGRATIONS)


def get_home_directory() -> Path:
    """Return the directory for data that, unlike the cache, cannot be rebuilt."""
    return Path(os.environ.get("CUTLINE_HOME") or platformdirs.user_data_path("cutline", False)).expanduser()


def get_database_path() -> Path:
    return get_home_directory() / "record.sqlite"


@contextmanager
def open_transaction(write: bool = False) -> Iterator[sqlite3.Connection]:
    """Yield a connection in a transaction that commits durably.

    A read neither creates a missing database file nor migrates an older one, which may be read-only.
    """
    path = get_database_path()
    try:
        if write:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        exists = write or (path.exists() and path.stat().st_size)
        with closing(
            sqlite3.connect(path if exists else ":memory:", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)
        ) as connection:
            connection.execute("PRAGMA synchronous = EXTRA")  # Otherwise a power failure could roll back a commit.
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise CutlineError(f"{path} was written by a later version of Cutline. Upgrade to open it.")
            if not version or (write and version < FORMAT_VERSION):
                for statement in (*chain(*_MIGRATIONS[version:]), f"PRAGMA user_version = {FORMAT_VERSION}"):
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        raise CutlineError(
            f"The database of drafts and corrections, {path}, cannot be used ({error}). "
            "Free disk space, restore the file, or set CUTLINE_HOME to another directory."
        ) from error


def hash_path(file: ImageSource | File | None) -> bytes:
    """Hash the resolved path or the URL of `file`. The result is empty for an image that is not a file."""
    file = file.file if isinstance(file, ImageSource) else file
    if isinstance(file, RemotePath):
        return compute_short_hash(os.fsencode(str(file)))
    return compute_short_hash(os.fsencode(os.path.realpath(file))) if isinstance(file, Path) else b""


def compute_short_hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()
