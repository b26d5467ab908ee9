"""A full-text index (SQLite FTS5) of the texts that belong to a collection's images.

The database is held in memory and saved as one cache entry, so concurrent processes need no lock and a damaged entry is
rebuilt. Texts come from sources, such as an image file or a table. A source is identified by a version, a hash that
changes with its content, and is read only if the index lacks that version.
"""

import json
import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple

import numpy as np

from cutline.retrieval.terms import Term, tokenize_text
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key, get_cache_directory, read_entry, write_entry

NAME_FIELD, CAPTION_FIELD, VISIBLE_TEXT_FIELD = "file name", "caption", "visible text"
_VERSION = 1
_SCHEMA = """
    CREATE TABLE sources (kind TEXT, version INTEGER, PRIMARY KEY (kind, version)) WITHOUT ROWID;
    CREATE TABLE images (id INTEGER PRIMARY KEY, name BLOB UNIQUE);
    CREATE TABLE documents (image INTEGER, kind TEXT, version INTEGER, texts TEXT);
    CREATE INDEX documents_by_image ON documents (image);
    CREATE INDEX documents_by_source ON documents (kind, version);
    CREATE VIRTUAL TABLE words USING fts5(tokens, content='', columnsize=0, tokenize='ascii');
"""
_TEXT_SEPARATOR = " ¶ "  # A token that no text has, so that a phrase cannot span two texts.
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_WRITE_BATCH_SIZE = 512
_EXCERPT_CHARACTERS, _EXCERPT_LEAD_CHARACTERS = 120, 30
_MAX_MATCHES_PER_IMAGE = 3


class ImageText(NamedTuple):
    field: str
    text: str
    role: Literal["original", "exported", "replaced", "accepted"] = "original"
    """exported: a caption from review that was written to a file. replaced and accepted: the parts of a correction."""


type Document = tuple[str, list[ImageText]]
"""An image's name, and its texts in one source."""


@dataclass(frozen=True, slots=True)
class TextMatch:
    """A text of an image that contains words of the query."""

    field: str
    """`file name`, `caption`, `visible text`, a metadata field such as `keywords`, or the name of a table's column."""
    text: str
    """The text, or an excerpt of a long one."""

    def __str__(self) -> str:
        return f"{self.field}: {self.text}"


class TextIndex:
    """One thread may update the index while others search it."""

    def __init__(self, key: object) -> None:
        """`key` identifies the collection. It must be JSON-serializable."""
        self._path = get_cache_directory("text-index") / compute_cache_key(key, unicodedata.unidata_version, _VERSION)
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._lock, self._is_saved = threading.Lock(), True
        self._alignment: tuple[Sequence[str], Array] | None = None
        if content := read_entry(self._path):
            with closing(sqlite3.connect(":memory:")) as stored:
                stored.deserialize(content)
                stored.backup(self._connection)  # A deserialized database cannot grow beyond 1 GiB.
        else:
            self._connection.executescript(_SCHEMA)

    def sync_sources(
        self, kind: str, versions: Sequence[int], read_sources: Callable[[list[int]], Iterable[Iterable[Document]]]
    ) -> None:
        """Make `versions`, which are signed 64-bit integers, the only sources of `kind`.

        `read_sources` receives the indices of the new versions, and yields the documents of each.
        """
        with self._lock:
            stored_versions = self._select_integers("version", "sources WHERE kind = ?", kind)
        removed_versions = stored_versions[~np.isin(stored_versions, versions)].tolist()
        new_indices = np.flatnonzero(~np.isin(versions, stored_versions)).tolist()
        for removed_batch in batched(removed_versions, _WRITE_BATCH_SIZE):
            self._replace_sources(kind, removed_batch, {})
        if new_indices:
            for batch in batched(zip(new_indices, read_sources(new_indices), strict=True), _WRITE_BATCH_SIZE):
                self._replace_sources(kind, (), {versions[index]: list(documents) for index, documents in batch})

    def save(self) -> None:
        """If the disk is full, or the index exceeds SQLite's limit of 2 GiB for one value, it stays only in memory."""
        with self._lock, suppress(sqlite3.Error, MemoryError):
            if not self._is_saved:
                write_entry(self._path, self._connection.serialize())
                self._is_saved = True

    def find_images(self, term: Term, names: Sequence[str]) -> Array:
        """Return the indices in `names` of the images that have `term` in a text."""
        with self._lock:
            if self._alignment is None or self._alignment[0] is not names:
                self._alignment = names, self._align_ids(names)
            indices = self._alignment[1][self._select_integers("rowid", "words WHERE words MATCH ?", term.expression)]
        return np.asarray(indices[indices >= 0])

    def find_matches(self, name: str, terms: Sequence[Term]) -> tuple[TextMatch, ...]:
        """Return the fewest of the image's texts that show where `terms` occur."""
        with self._lock:
            row = self._connection.execute("SELECT id FROM images WHERE name = ?", [_encode_name(name)]).fetchone()
            texts = self._read_texts(row[0]) if row else []
        terms_by_text = {
            text: {term for term in terms if term.occurs_in(tokens)}
            for text, tokens in zip(texts, map(_tokenize_image_text, texts), strict=True)
        }
        matches, remaining_terms = list[TextMatch](), set[Term]().union(*terms_by_text.values())
        while remaining_terms and len(matches) < _MAX_MATCHES_PER_IMAGE:
            best = max(texts, key=lambda text: (len(terms_by_text[text] & remaining_terms), -len(text.text)))
            matches.append(TextMatch(best.field, _extract_excerpt(best.text, terms_by_text[best] & remaining_terms)))
            remaining_terms -= terms_by_text[best]
        return tuple(matches)

    def _replace_sources(self, kind: str, removed: Sequence[int], added: dict[int, list[Document]]) -> None:
        execute, execute_many = self._connection.execute, self._connection.executemany
        removed_keys = [(kind, version) for version in removed]
        with self._lock, self._connection:
            rows = [
                (self._ensure_image_id(name), kind, version, json.dumps(texts))
                for version, documents in added.items()
                for name, texts in documents
            ]
            query = "SELECT image FROM documents WHERE kind = ? AND version = ?"
            ids = sorted({row[0] for key in removed_keys for row in execute(query, key)} | {row[0] for row in rows})
            # A contentless FTS5 table deletes a row by its former tokens.
            execute_many("INSERT INTO words (words, rowid, tokens) VALUES ('delete', ?, ?)", self._build_rows(ids))
            execute_many("DELETE FROM documents WHERE kind = ? AND version = ?", removed_keys)
            execute_many("DELETE FROM sources WHERE kind = ? AND version = ?", removed_keys)
            execute_many("INSERT INTO documents VALUES (?, ?, ?, ?)", rows)
            execute_many("INSERT OR IGNORE INTO sources VALUES (?, ?)", [(kind, version) for version in added])
            execute_many("INSERT INTO words (rowid, tokens) VALUES (?, ?)", self._build_rows(ids))
            execute_many(
                "DELETE FROM images WHERE id = ? AND NOT EXISTS (SELECT 1 FROM documents WHERE image = id)",
                zip(ids, strict=True),
            )
            self._is_saved = False

    def _ensure_image_id(self, name: str) -> int:
        key = [_encode_name(name)]
        if self._connection.execute("INSERT OR IGNORE INTO images (name) VALUES (?)", key).rowcount:
            self._alignment = None
        return int(self._connection.execute("SELECT id FROM images WHERE name = ?", key).fetchone()[0])

    def _build_rows(self, ids: Iterable[int]) -> list[tuple[int, str]]:
        return [
            (id, _TEXT_SEPARATOR.join(" ".join(_tokenize_image_text(text)) for text in texts))
            for id in ids
            if (texts := self._read_texts(id))
        ]

    def _read_texts(self, id: int) -> list[ImageText]:
        """Return the image's texts, without those that its corrections replace."""
        rows = self._connection.execute("SELECT texts FROM documents WHERE image = ? ORDER BY rowid", [id])
        texts = [ImageText(*text) for (document,) in rows for text in json.loads(document)]
        if not (replaced := [text for text in texts if text.role == "replaced"]):
            return texts
        hidden_roles = ("replaced", "exported") if any(t.field == CAPTION_FIELD for t in replaced) else ("replaced",)
        replaced_texts = {text.text for text in replaced}
        return [t for t in texts if t.role == "accepted" or not (t.role in hidden_roles or t.text in replaced_texts)]

    def _align_ids(self, names: Sequence[str]) -> Array:
        """Return each image id's index in `names`, or -1."""
        ids = {name: id for id, name in self._connection.execute("SELECT id, name FROM images")}
        indices = np.full(max(ids.values(), default=0) + 1, -1)
        indices[[ids.get(_encode_name(name), 0) for name in names]] = np.arange(len(names))  # No image has the id 0.
        return indices

    def _select_integers(self, column: str, clauses: str, parameter: str) -> Array:
        """One joined string is several times faster to fetch than a row for each value."""
        (text,) = self._connection.execute(f"SELECT group_concat({column}) FROM {clauses}", [parameter]).fetchone()
        return np.fromstring(text or "", np.int64, sep=",")


def _encode_name(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _tokenize_image_text(text: ImageText) -> list[str]:
    """A file name such as `UncleBernard.jpg` is indexed both as it is and as separate words."""
    if text.field == NAME_FIELD and (spaced_name := _CAMEL_CASE_BOUNDARY.sub(" ", text.text)) != text.text:
        return [*tokenize_text(text.text), _TEXT_SEPARATOR.strip(), *tokenize_text(spaced_name)]
    return tokenize_text(text.text)


def _extract_excerpt(text: str, terms: Iterable[Term]) -> str:
    """Return `text` on one line. A long one is shortened to the part around the first of `terms`."""
    text = " ".join(text.encode(errors="replace").decode().split())
    if len(text) <= _EXCERPT_CHARACTERS:
        return text
    starts = range(0, len(text), _EXCERPT_LEAD_CHARACTERS)
    windows = ((start, tokenize_text(text[start : start + _EXCERPT_CHARACTERS - 40])) for start in starts)
    start = next((start for start, tokens in windows if any(term.occurs_in(tokens) for term in terms)), 0)
    start = text.rfind(" ", max(0, start - 15), start) + 1 or start
    end = start + _EXCERPT_CHARACTERS
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
