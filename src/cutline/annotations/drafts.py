"""Identifying drafts: texts that Cutline generated and that have not been edited.

Three sources identify a draft. XMP provenance and a directory's manifest are copied with the files. `record.sqlite`
also identifies a text that was moved or exported without them.
"""

import math
import time
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from cutline.annotations.database import compute_short_hash, hash_path, open_transaction
from cutline.annotations.manifest import DraftEntry, append_to_manifest, merge_into_manifest, read_manifest
from cutline.datasets.sample import Sample
from cutline.media.images import is_image_name, try_compute_content_key
from cutline.media.metadata.provenance import DraftText
from cutline.media.remote.files import File

ACCEPTED = "accepted"
"""The `settings` of a caption accepted in review. It is recorded as a draft so that a later correction replaces it."""


class Draft(NamedTuple):
    settings: str
    """A hash of the model and all options that affect the text."""
    confidence: float
    image_key: str
    """The content key, or for an embedded text the pixel key, of the image that it was generated for."""


_NO_DRAFTS: Mapping[str, Draft] = {}


class GeneratedText(NamedTuple):
    sample: Sample
    text: str
    file: Path | None
    """The output file, if Cutline writes the text."""
    draft: Draft


def insert_drafts(texts: Sequence[GeneratedText]) -> None:
    """Call this before writing `texts`, so that no file ever contains an unrecorded draft."""
    if not texts:
        return
    # Deduplicate: several rows of a table may refer to one image.
    texts = list({(t.sample.name, t.sample.image, t.text, t.file): t for t in texts}.values())
    rows = [
        (_hash_text(text), hash_path(file), hash_path(sample.image), *draft, _get_timestamp(sample, text) or math.inf)
        for sample, text, file, draft in texts
    ]
    with open_transaction(write=True) as connection:
        connection.executemany(
            "INSERT INTO drafts (text, file, place, settings, confidence, picture, time) VALUES (?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET settings = excluded.settings, confidence = excluded.confidence, "
            "time = min(time, excluded.time)",
            rows,
        )
    for directory, entries in _build_manifest_entries(texts).items():
        append_to_manifest(directory, entries)


def complete_manifests(texts: Iterable[GeneratedText]) -> None:
    """Add previously written drafts to the manifests that lack them."""
    for directory, entries in _build_manifest_entries(texts).items():
        merge_into_manifest(directory, entries)


def copy_manifest_entries(table_path: Path, copy_path: Path) -> None:
    """Record the drafts in every column of `table_path` in the manifest of its copy, `copy_path`."""
    table_hash, copy_hash = _hash_text(table_path.name).hex(), _hash_text(copy_path.name).hex()
    # The table may be a renamed copy of another file, whose entries already apply in the same directory.
    saved_time = -math.inf if copy_path.parent.samefile(table_path.parent) else _get_saved_time(table_path)
    manifest = read_manifest(table_path.parent)
    entries = (e for e in manifest if e.file == table_hash or (e.time or math.inf) <= saved_time)
    merge_into_manifest(copy_path.parent, (entry._replace(file=copy_hash) for entry in entries))


def find_drafts(samples: Sequence[Sample]) -> list[Mapping[str, Draft]]:
    """Return each sample's drafts by text. Time is linear in the number of texts and entries.

    A draft must have been generated for this image, identified by its location or its content. A model may generate
    exactly what a user wrote, so the text must also be in the file that Cutline wrote it to, or in a file saved later.
    """
    # The texts are hashed only if there are entries to compare them with.
    get_text_hash = cache(lambda text: _hash_text(text).hex())
    get_known_hashes = cache(lambda: {get_text_hash(text) for sample in samples for text in sample.texts})
    record_index = _DraftIndex(_select_entries(get_known_hashes))
    hash_file_path, get_saved_time = cache(hash_path), cache(_get_saved_time)

    @cache
    def load_manifest(directory: File) -> _DraftIndex:
        return _DraftIndex(entry for entry in read_manifest(directory) if entry.text in get_known_hashes())

    @lru_cache(1)  # The samples of a table are adjacent.
    def get_manifest(file: File | None) -> _DraftIndex:
        return load_manifest(file.parent) if file and _uses_manifest(file) else _DraftIndex(())

    def find_draft(
        sample: Sample, text: str, manifest: _DraftIndex, get_image_key: Callable[[], object]
    ) -> Draft | None:
        if isinstance(text, DraftText):
            return Draft(*text.provenance)
        text_hash, file, queries = get_text_hash(text), sample.text_file, []
        if file and text_hash in manifest:
            queries.append((manifest, _Query(text_hash, *_hash_names(sample, file), get_saved_time(file))))
        if text_hash in record_index:
            locations = hash_file_path(file).hex(), hash_path(sample.image).hex()
            queries.append((record_index, _Query(text_hash, *locations, get_saved_time(file))))
        for find in (_DraftIndex.find_by_location, _DraftIndex.find_by_content):  # The second reads the whole image.
            for index, query in queries:
                if entry := find(index, query, get_image_key):
                    return Draft(entry.settings, entry.confidence, entry.image_key)
        return None

    def find_sample_drafts(sample: Sample) -> Mapping[str, Draft]:
        manifest = get_manifest(sample.text_file)
        has_entries = bool(manifest or record_index)
        texts = [
            text
            for text in sample.texts
            if isinstance(text, DraftText)
            or (has_entries and (get_text_hash(text) in manifest or get_text_hash(text) in record_index))
        ]
        if not texts:
            return _NO_DRAFTS
        get_image_key = cache(lambda: try_compute_content_key(sample.image))
        drafts = {text: draft for text in texts if (draft := find_draft(sample, text, manifest, get_image_key))}
        return drafts or _NO_DRAFTS

    return [find_sample_drafts(sample) if sample.texts else _NO_DRAFTS for sample in samples]


class _Query(NamedTuple):
    """The first three fields are those of a `DraftEntry`."""

    text: str
    file: str
    image: str
    saved_time: float


class _DraftIndex:
    """An index of one source's entries, given oldest first. Lookup time is independent of how many share a text."""

    def __init__(self, entries: Iterable[DraftEntry]) -> None:
        self._entries = list(entries)
        self._texts = {entry.text for entry in self._entries}
        self._by_location: defaultdict[tuple[str, str], list[DraftEntry]] = defaultdict(list)
        for entry in self._entries:
            if entry.image:
                self._by_location[entry.text, entry.image].append(entry)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, text_hash: str) -> bool:
        return text_hash in self._texts

    def find_by_location(self, query: _Query, get_image_key: Callable[[], object]) -> DraftEntry | None:
        entries = self._by_location.get((query.text, query.image), [])
        matches = [entry for entry in entries if entry.file and entry.file == query.file]
        matches = matches or [entry for entry in entries if _precedes(entry, query)]
        if len({entry.image_key for entry in matches}) > 1:  # Several versions of the image got the same text.
            matches = [entry for entry in matches if entry.image_key == get_image_key()] or matches
        return matches[-1] if matches else None

    def find_by_content(self, query: _Query, get_image_key: Callable[[], object]) -> DraftEntry | None:
        if entry := self._by_content.get((query.text, get_image_key(), query.file)):
            return entry
        entry = self._by_content.get((query.text, get_image_key(), None))
        return entry if entry and _precedes(entry, query) else None

    @cached_property
    def _by_content(self) -> dict[tuple[str, object, str | None], DraftEntry]:
        """The last entry for each file; under None, the last for any file, with the time of the first."""
        index: dict[tuple[str, object, str | None], DraftEntry] = {}
        for entry in self._entries:
            if entry.file:
                index[entry.text, entry.image_key, entry.file] = entry
            if entry.time is not None:
                first_time = index.get(key := (entry.text, entry.image_key, None), entry).time
                index[key] = entry._replace(time=first_time)
        return index


def _precedes(entry: DraftEntry, query: _Query) -> bool:
    return entry.time is not None and entry.time <= query.saved_time


def _select_entries(get_text_hashes: Callable[[], Iterable[str]]) -> Iterator[DraftEntry]:
    query = "SELECT file, place, picture, settings, confidence, time FROM drafts WHERE text = ? ORDER BY time"
    with open_transaction() as connection:
        if not connection.execute("SELECT 1 FROM drafts").fetchone():
            return
        for text in get_text_hashes():
            for file, image, key, settings, confidence, stored_time in connection.execute(query, [bytes.fromhex(text)]):
                generation_time = stored_time if math.isfinite(stored_time) else None
                yield DraftEntry(text, file.hex(), image.hex(), key, settings, confidence, generation_time)


def _build_manifest_entries(texts: Iterable[GeneratedText]) -> dict[Path, list[DraftEntry]]:
    by_directory: defaultdict[Path, list[DraftEntry]] = defaultdict(list)
    for sample, text, file, (settings, confidence, image_key) in texts:
        if file and _uses_manifest(file):
            hashes = _hash_text(text).hex(), *_hash_names(sample, file)
            entry = DraftEntry(*hashes, image_key, settings, round(float(confidence), 4), _get_timestamp(sample, text))
            by_directory[file.parent].append(entry)
    return by_directory


def _uses_manifest(file: File) -> bool:
    """XMP sidecars and images hold their own provenance."""
    return not (file.suffix.lower() == ".xmp" or is_image_name(file.name))


def _hash_names(sample: Sample, file: File) -> tuple[str, str]:
    """Hash the names of `file` and its image. A sidecar's name replaces the sample's, which depends on the root."""
    is_sidecar = (image := sample.image.file) is not None and file.name.lower() == f"{image.stem}.txt".lower()
    return _hash_text(file.name).hex(), _hash_text(file.name if is_sidecar else sample.name).hex()


def _get_timestamp(sample: Sample, text: str) -> float | None:
    """Return None if `text` repeats one of the sample's texts, which must remain human in the user's own file."""
    return None if text in sample.texts else time.time()


def _hash_text(text: str) -> bytes:
    return compute_short_hash(" ".join(unicodedata.normalize("NFC", text).split()).encode(errors="surrogatepass"))


def _get_saved_time(file: File | None) -> float:
    """Return an upper bound on the time when `file` was saved. FAT timestamps have a resolution of two seconds."""
    with suppress(OSError):
        if isinstance(file, Path):
            mtime = file.stat().st_mtime
            return mtime + (2 if mtime.is_integer() else 0.05)
    return math.inf
