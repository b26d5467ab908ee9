"""`ShardIndex`: the SQLite file that names the samples of a run over shards, and records which have a caption.

It keeps on disk everything that grows with the number of samples.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cutline.datasets.shards.base import Shard
from cutline.errors import CutlineError, format_parameter
from cutline.storage.fingerprint import get_file_fingerprint

FORMAT_VERSION = 1
_SCHEMA = f"""
    CREATE TABLE shards (name TEXT PRIMARY KEY, fingerprint TEXT);  -- NULL until the shard has been processed
    CREATE TABLE samples (
        shard TEXT, position INTEGER, content_key TEXT, name TEXT, PRIMARY KEY (shard, position)
    ) WITHOUT ROWID;
    CREATE TABLE names (
        base_name TEXT, content_key TEXT, number INTEGER, PRIMARY KEY (base_name, content_key)
    ) WITHOUT ROWID;
    CREATE INDEX names_by_number ON names (base_name, number);
    CREATE TABLE captions (name TEXT PRIMARY KEY, row TEXT) WITHOUT ROWID;
    PRAGMA user_version = {FORMAT_VERSION};
"""


class ShardIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._execute = connection.execute

    def clear(self) -> None:
        for table in ("shards", "samples", "names", "captions"):
            self._execute(f"DELETE FROM {table}")

    def use_temporary_captions(self) -> None:
        """Hide the stored table, for a run whose captions are in a caption file, where the user may delete rows."""
        self._execute("CREATE TEMP TABLE captions (name TEXT PRIMARY KEY, row TEXT) WITHOUT ROWID")

    def add_shard(self, shard: Shard) -> bool:
        """Return whether `shard` is new."""
        return bool(self._execute("INSERT OR IGNORE INTO shards VALUES (?, NULL)", [_encode(shard.name)]).rowcount)

    def set_processed(self, shard: Shard, fingerprint: str | None) -> None:
        self._execute("UPDATE shards SET fingerprint = ? WHERE name = ?", [fingerprint, _encode(shard.name)])
        self._connection.commit()

    def get_finished_count(self, shard: Shard, fingerprint: str) -> int | None:
        """Return the sample count of `shard` if it is unchanged, was read to its end, and lacks no caption."""
        name = _encode(shard.name)
        if not self._execute("SELECT 1 FROM shards WHERE name = ? AND fingerprint = ?", [name, fingerprint]).fetchone():
            return None
        query = "SELECT count(*), count(captions.name) FROM samples LEFT JOIN captions USING (name) WHERE shard = ?"
        sample_count, caption_count = self._execute(query, [name]).fetchone()
        return int(sample_count) if sample_count == caption_count else None

    def add_sample(self, shard: Shard, position: int, base_name: str, content_key: str) -> str:
        """Return the sample's unique name: `base_name`, with a number if another image has that name already."""
        location, key = [_encode(shard.name), position], [_encode(base_name), content_key]
        query = "SELECT content_key, name FROM samples WHERE shard = ? AND position = ?"
        if stored := self._execute(query, location).fetchone():
            if stored[0] != content_key:
                raise CutlineError(
                    f"{shard.file} has other images than when it was captioned. "
                    f"Choose another output, or pass {format_parameter('overwrite', True)} to start again."
                )
            return str(json.loads(stored[1]))
        self._execute(
            "INSERT OR IGNORE INTO names SELECT ?1, ?2, ifnull(max(number), 0) + 1 FROM names WHERE base_name = ?1", key
        )
        (number,) = self._execute("SELECT number FROM names WHERE base_name = ? AND content_key = ?", key).fetchone()
        name = f"{base_name} ({number})" if number > 1 else base_name
        self._execute("INSERT INTO samples VALUES (?, ?, ?, ?)", [*location, content_key, _encode(name)])
        return name

    def remove_sample(self, shard: Shard, position: int) -> None:
        self._execute("DELETE FROM samples WHERE shard = ? AND position = ?", [_encode(shard.name), position])

    def has_caption(self, name: str) -> bool:
        return bool(self._execute("SELECT 1 FROM captions WHERE name = ?", [_encode(name)]).fetchone())

    def add_captions(self, rows: Iterable[tuple[str, object]]) -> None:
        """Store each name with a JSON value, and commit all changes."""
        values = ((_encode(name), json.dumps(row)) for name, row in rows)
        self._connection.executemany("INSERT OR REPLACE INTO captions VALUES (?, ?)", values)
        self._connection.commit()

    def get_caption(self, shard: Shard, position: int) -> Any:
        """Return the value that `add_captions` stored for the record at `position`, or None."""
        query = "SELECT row FROM samples JOIN captions USING (name) WHERE shard = ? AND position = ?"
        stored = self._execute(query, [_encode(shard.name), position]).fetchone()
        return stored and json.loads(stored[0])


@contextmanager
def open_shard_index(path: Path | None) -> Iterator[ShardIndex]:
    """Without `path`, the index is a temporary file."""
    try:
        with closing(sqlite3.connect(path or "")) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise CutlineError(f"{path} was written by a later version of Cutline. Upgrade to open it.")
            if not version:
                connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
            yield ShardIndex(connection)
    except sqlite3.Error as error:
        raise CutlineError(
            f"{path or 'The temporary index'} cannot be used ({error}). Free disk space, or delete it if it is damaged."
        ) from error


def get_shard_fingerprint(shard: Shard) -> str:
    return repr(get_file_fingerprint(shard.file) if isinstance(shard.file, Path) else shard.file.get_entry())


def _encode(name: str) -> str:
    """SQLite rejects the lone surrogates of a name that is not valid Unicode."""
    return json.dumps(name)
