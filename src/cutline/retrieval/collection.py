"""Lists a directory's images, keeps their vector index up to date, and ranks them for a query."""

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cutline.datasets.directories import walk_directory
from cutline.errors import CutlineError, Problem
from cutline.media.clips.frames import get_cached_scenes, select_frame
from cutline.media.failures import track_successes
from cutline.media.images import ImageSource, PictureError, RemoteImage, is_clip_name, is_media_name, to_image_source
from cutline.media.metadata.descriptions import SIDECAR_SUFFIXES
from cutline.media.remote.files import File, RemotePath
from cutline.models.dual_encoder.model import DualEncoder
from cutline.retrieval.duplicates import Duplicate, group_duplicates
from cutline.retrieval.fusion import score_texts
from cutline.retrieval.index import SHARD_ROWS, Candidate, VectorIndex
from cutline.retrieval.indexed_roots import IndexEncoder, record_index_encoder
from cutline.retrieval.query import MATCH_LEVELS, MatchLevel, Query
from cutline.retrieval.scenes import IndexRows, find_all_scenes
from cutline.retrieval.text_index import TextIndex, TextMatch
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.session import Array
from cutline.storage.fingerprint import TIMESTAMP_RESOLUTION_SECONDS, get_file_fingerprint
from cutline.vision.ocr.reader import TextReader

_TEXT_FILE_SUFFIXES = (*SIDECAR_SUFFIXES, ".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
_SAVE_INTERVAL_SECONDS = 120  # A crash loses only the hashing since the last save: the vectors are cached separately.
_EXTRA_CANDIDATES = 100  # Retrieved in addition to `top`, to compensate for the index's quantization error.


@dataclass(frozen=True)
class ImageListing:
    names: list[str]
    fingerprints: Array  # (images,) uint64; each changes whenever the file's content may have changed
    problems: list[Problem]
    text_files: Mapping[str, int] = field(default_factory=dict)
    """The fingerprint of each file that may be a sidecar or a table, by path."""
    clip_indices: Sequence[int] = ()
    """The indices of the videos and GIFs."""


class Ranking(NamedTuple):
    scores: list[tuple[str, float]]
    """Names and exact scores, best first."""
    levels: list[MatchLevel]
    """The match level at each rank, in descending order."""
    matches: Mapping[str, tuple[TextMatch, ...]]
    """What matched, for the images that have words of the query in their texts."""
    has_visual_match: bool
    timestamps: Mapping[str, float]
    """For each clip, the time in seconds of its best scene's key frame."""

    @property
    def match(self) -> MatchLevel:
        return self.levels[0] if self.levels else "none"

    def is_match(self, name: str) -> bool:
        """If the query matches no image's content, only images whose texts match are results."""
        return self.has_visual_match or name in self.matches


def list_images(root: File) -> ImageListing:
    """List the images under `root` without opening them. Raise `CutlineError` if there are none."""
    hint = "If it is on a disk that is not mounted, mount the disk. The existing index is kept."
    problems: list[Problem] = []
    try:
        if not root.is_dir():
            raise CutlineError(
                f"{root} is a file. Pass its directory." if root.exists() else f"There is no directory {root}. {hint}"
            )
        paths = [prefix + name for prefix, files in walk_directory(root, problems) for name in files]
    except OSError as error:
        raise CutlineError(f"{root}: cannot be listed ({error.strerror or error}).") from error
    if not (names := list(filter(is_media_name, paths))):
        raise CutlineError(f"There are no images in {root}. {hint}")
    text_files = fingerprint_text_files(root, paths)
    return ImageListing(names, _fingerprint_files(root, names), problems, text_files, find_clip_indices(names))


def find_clip_indices(names: Iterable[str]) -> list[int]:
    return [index for index, name in enumerate(names) if is_clip_name(name)]


def fingerprint_text_files(root: File, paths: Sequence[str]) -> dict[str, int]:
    """Return `ImageListing.text_files` for `paths`, which are relative to `root`."""
    names = [path for path in paths if path.lower().endswith(_TEXT_FILE_SUFFIXES)]
    return dict(zip(names, _fingerprint_files(root, names).tolist(), strict=True))


def _fingerprint_files(root: File, names: Sequence[str]) -> Array:
    get_version = (
        partial(_get_remote_version, root)
        if isinstance(root, RemotePath)
        else partial(_get_local_version, f"{root}{os.sep}", time.time())
    )
    return np.fromiter((compute_fingerprint(name, get_version(name)) for name in names), "<u8", len(names))


def compute_fingerprint(name: str, version: object) -> int:
    """Return a 64-bit fingerprint. It is random if `version` is None, so that the file is read again."""
    if version is None:
        return int.from_bytes(os.urandom(8))
    content = f"{version} {name}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _get_local_version(path_prefix: str, now: float, name: str) -> str | None:
    if (fingerprint := get_file_fingerprint(path_prefix + name)) is None:
        return None
    size, mtime_ns, ctime_ns = fingerprint
    if (
        abs(now - ctime_ns / 1e9) < TIMESTAMP_RESOLUTION_SECONDS
        or abs(now - mtime_ns / 1e9) < TIMESTAMP_RESOLUTION_SECONDS
    ):
        return None
    return f"{size} {mtime_ns} {ctime_ns}"


def _get_remote_version(root: RemotePath, name: str) -> int | None:
    return RemoteImage(root / name).get_fingerprint()


class Collection:
    """An indexed directory of images. While one thread calls `update`, others may search the rows indexed so far."""

    def __init__(
        self,
        root: File,
        dual_encoder: DualEncoder,
        get_image: Callable[[str], ImageSource] | None = None,
        searchable: bool = True,
        naming: str = "paths",
    ) -> None:
        """`get_image` maps a name in the listing to its image. By default, names are paths relative to `root`.

        Collections of one `root` share their text index only if they have the same `naming`.
        """
        self.root = root
        self._dual_encoder = dual_encoder
        self._get_image = get_image or (lambda name: to_image_source(root / name))
        self.index = VectorIndex(
            root, dual_encoder.embedder.store.key, dual_encoder.embedder.embedding_size, searchable
        )
        self.text_index = TextIndex((str(root.resolve()), naming))
        """The caller fills it, under the names of the listing."""
        self.problems: list[Problem] = []
        self.image_count = 0
        """The number of searchable images."""
        self._names: list[str] = []
        self._rows = IndexRows(np.empty(0, np.uint64), {})
        self._superseded_rows: set[int] = set()
        self._lock = threading.Lock()

    def update(
        self, listing: ImageListing, yield_control: Callable[[], None] | None = None, executor: Executor = IN_PROCESS
    ) -> None:
        """Index the new files in `listing`. Only those are read, and only uncached content is encoded.

        A background task passes `yield_control`, which is called after each image. Images then become searchable before
        the update finishes. The scenes of new clips come last.
        """
        clip_fingerprints = {index: int(listing.fingerprints[index]) for index in listing.clip_indices}
        cached_scenes = ((index, get_cached_scenes(fingerprint)) for index, fingerprint in clip_fingerprints.items())
        scenes = {index: clip_scenes for index, clip_scenes in cached_scenes if clip_scenes is not None}
        errors: dict[int, PictureError] = {}
        with self._lock:
            self.index.load()
        embedder = self._dual_encoder.embedder
        record_index_encoder(self.root, IndexEncoder(embedder.store.key, embedder.embedding_size))
        self._index_rows(listing.names, IndexRows(listing.fingerprints, scenes), errors, yield_control, executor)
        if new_clips := {i: value for i, value in clip_fingerprints.items() if i not in scenes and i not in errors}:
            for index, result in find_all_scenes(new_clips, lambda index: self._get_image(listing.names[index])):
                if isinstance(result, PictureError):
                    errors[index] = result
                else:
                    scenes[index] = result
                if yield_control:
                    yield_control()
            self._index_rows(listing.names, IndexRows(listing.fingerprints, scenes), errors, yield_control, executor)
        with self._lock:
            self._align_rows()
            self.index.compact_shards(self._rows.fingerprints)
        failures = (Problem("unreadable-picture", listing.names[index], str(errors[index])) for index in sorted(errors))
        self.problems = [*listing.problems, *failures]

    def get_file_values(self, column: str) -> tuple[Array, Array]:
        """`VectorIndex.get_live_values` without the rows of scenes. The indices are those of the listing."""
        indices, values = self.index.get_live_values(column)
        file_count = np.searchsorted(indices, self._rows.file_count)
        return indices[:file_count], values[:file_count]

    def get_content_keys(self) -> dict[str, str]:
        """Return the content key of each indexed image, by name."""
        with self._lock:
            indices, keys = self.get_file_values("key")
            return {
                self._names[index]: key.decode() for index, key in zip(indices.tolist(), keys.tolist(), strict=True)
            }

    def find_duplicates(self) -> list[list[Duplicate]]:
        """Group the indexed images. A clip is grouped only with exact copies, since its row is one frame."""
        with self._lock:
            (indices, keys), (_, codes) = self.get_file_values("key"), self.get_file_values("codes")
            names = [self._names[index] for index in indices.tolist()]
            codes[[self._rows.has_scenes(index) for index in indices.tolist()]] = 0
        return group_duplicates(names, keys.astype(str).tolist(), codes, self._get_image, self.problems.append)

    def read_visible_text(self, executor: Executor = IN_PROCESS) -> None:
        """Run OCR on the indexed images whose text is not in the cache."""

        def report_failure(name: str, error: PictureError) -> None:
            self.problems.append(Problem("unreadable-text", name, str(error)))

        cached_keys = (reader := TextReader()).list_cached_keys()
        names = [name for name, key in self.get_content_keys().items() if key not in cached_keys]
        results = reader.read_lines(map(self._get_image, names), executor)
        deque(track_successes("Reading text", names, results, report_failure), maxlen=0)

    def rank_images(self, query: Query, top: int) -> Ranking:
        """Return the `top` best images by their similarity to `query` plus a bonus for its words in their texts.

        A clip has the score of its best scene.
        """
        embedder = self._dual_encoder.embedder
        with self._lock:
            all_names, index_rows = self._names, self._rows
            text_scores = score_texts(self.text_index, query.text_query, all_names)
            candidates = self._find_candidates(query, top + _EXTRA_CANDIDATES, text_scores.bonuses)
        embeddings = {row: embedder.store.get_pooled(candidate.key) for row, candidate in candidates.items()}
        row_names = {row: all_names[index_rows.listing_indices[row]] for row in candidates}
        evicted_rows = [row for row, vector in embeddings.items() if vector is None]
        results = embedder.embed_images(self._get_row_images(all_names, index_rows, evicted_rows))
        for row, result in zip(evicted_rows, results, strict=True):
            if isinstance(result, PictureError):
                self.problems.append(Problem("unreadable-picture", row_names[row], str(result)))
                del embeddings[row]
            else:
                embeddings[row] = result.pooled
        if not (rows := np.array(sorted(embeddings, key=lambda row: (row_names[row], row)))).size:
            return Ranking([], [], {}, False, {})
        pooled = np.array([embeddings[row] for row in rows], np.float32)
        scores = query.score_images(pooled) + [candidates[row].bonus for row in rows]
        order = np.argsort(-scores, kind="stable")
        order = order[np.sort(np.unique(index_rows.listing_indices[rows[order]], return_index=True)[1])]  # One per file
        rows, pooled, scores = rows[order], pooled[order], scores[order]
        names, best_rows = [row_names[row] for row in rows], range(min(top, len(rows)))
        timestamps = ((row_names[row], index_rows.get_timestamp(row)) for row in rows[:top].tolist())
        coverage = text_scores.coverage[index_rows.listing_indices[rows]]
        visual_levels = query.get_match_levels(pooled) * text_scores.has_phrases
        levels = np.maximum(visual_levels, (coverage > 0).astype(int) + (coverage == 1))
        return Ranking(
            [(names[row], float(scores[row])) for row in best_rows],
            [MATCH_LEVELS[level] for level in np.sort(levels)[::-1][:top]],
            {
                names[row]: self.text_index.find_matches(names[row], text_scores.terms)
                for row in best_rows
                if coverage[row]
            },
            bool(visual_levels.any()),
            {name: round(timestamp, 3) for name, timestamp in timestamps if timestamp is not None},
        )

    def _find_candidates(self, query: Query, file_count: int, bonuses: Array) -> dict[int, Candidate]:
        """Return the best rows, by index. They cover `file_count` files, even if one clip's scenes rank first."""
        listing_indices, count = self._rows.listing_indices, file_count
        arguments, row_bonuses = (
            (query.vector, self._dual_encoder.adapter, query.uses_offsets),
            bonuses[listing_indices],
        )
        while True:
            best_rows = self.index.find_candidates(*arguments, count, row_bonuses)
            candidates = {c.listing_index: c for c in best_rows if c.listing_index not in self._superseded_rows}
            if len(best_rows) < count or len(set(listing_indices[list(candidates)])) >= file_count:
                return candidates
            count *= 2

    def _get_row_images(self, names: list[str], index_rows: IndexRows, rows: Iterable[int]) -> Iterator[ImageSource]:
        get_clip = lru_cache(1)(lambda name: self._get_image(name).prefetch())  # One download for all of its scenes
        for row in rows:
            name, timestamp = names[index_rows.listing_indices[row]], index_rows.get_frame_time(row)
            yield self._get_image(name) if timestamp is None else select_frame(get_clip(name), timestamp)

    def _align_rows(self) -> Array:
        """Update `image_count` and `_superseded_rows`, and return the unindexed rows. The caller holds the lock."""
        new_rows = self.index.align_rows(self._rows.fingerprints)
        self.image_count = self._rows.file_count - int((new_rows < self._rows.file_count).sum())
        self._superseded_rows = self._rows.find_superseded_rows(new_rows)
        return new_rows

    def _index_rows(
        self,
        names: list[str],
        index_rows: IndexRows,
        errors: dict[int, PictureError],
        yield_control: Callable[[], None] | None,
        executor: Executor,
    ) -> None:
        """Skip the files that have an entry in `errors`, by listing index, and add those that fail."""
        with self._lock:
            self._names, self._rows = names, index_rows
            new_rows = self._align_rows()
        if not (indices := new_rows[~np.isin(index_rows.listing_indices[new_rows], list(errors))].tolist()):
            return
        rows: list[tuple[int, str, Array]] = []
        start_time = last_save_time = time.monotonic()

        def save_rows() -> None:
            if rows:
                row_indices, keys, vectors = zip(*rows, strict=True)
                with self._lock:
                    self.index.add(index_rows.fingerprints[list(row_indices)], keys, np.array(vectors))
                    if yield_control:
                        self._align_rows()
                rows.clear()

        def report_failure(index: int, error: PictureError) -> None:
            errors[int(index_rows.listing_indices[index])] = error
            if yield_control:
                yield_control()

        results = self._dual_encoder.embedder.embed_images(self._get_row_images(names, index_rows, indices), executor)
        try:
            for index, features in track_successes("Indexing", indices, results, report_failure):
                rows.append((index, features.key, features.pooled.copy()))  # A view would retain the whole batch.
                interval = (
                    min(_SAVE_INTERVAL_SECONDS, (last_save_time - start_time) / 2)
                    if yield_control
                    else _SAVE_INTERVAL_SECONDS
                )
                if len(rows) == SHARD_ROWS or time.monotonic() - last_save_time > interval:
                    save_rows()
                    last_save_time = time.monotonic()
                if yield_control:
                    yield_control()
        finally:
            save_rows()
