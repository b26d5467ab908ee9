"""A vector index of int8 image embeddings, which selects the candidates that are then scored exactly.

The index is a set of immutable, checksummed shards in the cache. A row is live while a listed file has its fingerprint,
so no update or lock is needed: a missing or corrupt shard is rebuilt from the feature store, and duplicate rows are
ignored.
"""

import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutline.media.remote.files import File
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import EmbeddingAdapter
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.vision.store import ArrayCache

SHARD_ROWS = 8192
RETENTION_SECONDS = 30 * 86400
"""How long rows are kept after their files disappear, since the disk may only be unmounted."""
_VERSION = 1
_KEY_FIELDS = [("fingerprint", "<u8"), ("key", "S32")]
_MAX_SMALL_SHARDS = 16
_MIN_SCORE_RANGE = 0.1  # Copies of one image have equal scores, and a bonus must still separate them.
_BLOCK_ROWS = 128  # A block of float32 rows fits in a core's cache, so converting it causes no memory traffic.


class Candidate(NamedTuple):
    listing_index: int
    key: str
    """The image's content key."""
    bonus: float
    """To be added to the image's exact score."""


@dataclass
class _Shard:
    name: str
    rows: Array
    listing_indices: Array = field(default_factory=lambda: np.empty(0, np.intp))
    """Each row's index in the listing, or -1 if the row is not live."""
    score_terms: dict[str, Array] = field(default_factory=dict)
    """Each row's gain and offset, by adapter fingerprint."""


class VectorIndex:
    def __init__(self, root: File, encoder_key: str, embedding_size: int, searchable: bool = True) -> None:
        """If `searchable` is false, the rows' embeddings are not kept in memory."""
        self._searchable = searchable
        self._key = compute_cache_key(str(root.resolve()), encoder_key, _VERSION)
        self._row_dtype = np.dtype([*_KEY_FIELDS, ("scale", "<f4"), ("codes", "i1", embedding_size)])
        self._cache = ArrayCache("index", self._key, self._row_dtype)
        self._shards: dict[str, _Shard] = {}

    def load(self) -> None:
        """Load the shards that are on disk but not yet in memory."""
        for path in sorted(get_cache_directory("index", self._key).glob("*/*")):
            if path.suffix:
                if _get_age_seconds(path) > 3600:  # A temporary file of a killed writer.
                    self._remove_shard(path.name)
            elif path.name not in self._shards:
                if (rows := self._cache.get(path.name)) is None:
                    self._remove_shard(path.name)
                else:
                    self._register_shard(path.name, rows)

    def add(self, fingerprints: Array, keys: Sequence[str], vectors: Array) -> None:
        rows, vectors = np.empty(len(keys), self._row_dtype), l2_normalize(vectors)
        scales = np.abs(vectors).max(1).clip(1e-12) / 127
        rows["fingerprint"], rows["key"], rows["scale"] = fingerprints, keys, scales
        rows["codes"] = np.rint(vectors / scales[:, None])
        self._write_shard(rows)

    def align_rows(self, fingerprints: Array) -> Array:
        """Mark the rows with these `fingerprints` as live. Return the indices of the fingerprints that have no row."""
        order = fingerprints.argsort()
        sorted_fingerprints, is_missing = fingerprints[order], np.ones(len(fingerprints), bool)
        for shard in sorted(self._shards.values(), key=lambda shard: (-len(shard.rows), shard.name)):
            row_fingerprints = np.ascontiguousarray(shard.rows["fingerprint"])
            indices = order[np.searchsorted(sorted_fingerprints, row_fingerprints).clip(max=len(fingerprints) - 1)]
            shard.listing_indices = np.where(
                (fingerprints[indices] == row_fingerprints) & is_missing[indices], indices, -1
            )
            is_missing[shard.listing_indices[shard.listing_indices >= 0]] = False
        return np.flatnonzero(is_missing)

    def compact_shards(self, fingerprints: Array) -> None:
        """Remove dead rows from shards that were mostly dead for `RETENTION_SECONDS`, and merge small shards."""
        self.align_rows(fingerprints)
        rows_to_rewrite, small_shards = dict[str, Array | slice](), dict[str, Array | slice]()
        for name, shard in self._shards.items():
            if 2 * (shard.listing_indices >= 0).sum() >= len(shard.rows):
                self._cache.has(name)  # Refreshes the shard's modification time.
            elif _get_age_seconds(self._cache.get_path(name)) > RETENTION_SECONDS:
                rows_to_rewrite[name] = shard.listing_indices >= 0
            if len(shard.rows) < SHARD_ROWS // 2:
                small_shards[name] = slice(None)
        if len(small_shards) > _MAX_SMALL_SHARDS:
            rows_to_rewrite = small_shards | rows_to_rewrite
        if rows_to_rewrite:
            rows = np.concatenate(list(starmap(self._read_rows, rows_to_rewrite.items())))
            rows = rows[np.unique(rows["fingerprint"], return_index=True)[1]]
            for start in range(0, len(rows), SHARD_ROWS):
                self._write_shard(rows[start : start + SHARD_ROWS])
            for name in rows_to_rewrite:
                self._remove_shard(name)
            self.align_rows(fingerprints)

    def get_live_values(self, column: str) -> tuple[Array, Array]:
        """Return the listing index of each live row, in ascending order, and its `key` or its int8 `codes`."""
        shards = self._shards.values()
        indices = np.concatenate([np.empty(0, np.intp), *(shard.listing_indices for shard in shards)])
        values = np.concatenate([np.empty(0, self._row_dtype)[column], *(shard.rows[column] for shard in shards)])
        order = indices.argsort()[(indices < 0).sum() :]
        return indices[order], values[order]

    def find_candidates(
        self, vector: Array, adapter: EmbeddingAdapter, use_offsets: bool, count: int, bonuses: Array | None = None
    ) -> list[Candidate]:
        """Return approximately the `count` best images for a projected query.

        `bonuses`, one for each listing index, are added to the scores in multiples of the range of those scores.
        """
        shards = [shard for shard in self._shards.values() if (shard.listing_indices >= 0).any()]
        if not shards:
            return []
        folded_query, terms = (
            adapter.fold_image_projection(vector),
            [self._get_score_terms(shard, adapter) for shard in shards],
        )
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            products = list(pool.map(lambda shard: _compute_dot_products(shard.rows["codes"], folded_query), shards))
        scores = np.concatenate(
            [
                np.where(shard.listing_indices >= 0, product * gains - use_offsets * offset, -np.inf)
                for shard, product, (gains, offset) in zip(shards, products, terms, strict=True)
            ]
        )
        row_bonuses = np.zeros_like(scores)
        if bonuses is not None and bonuses.any():
            score_range = max(float(np.ptp(scores[np.isfinite(scores)])), _MIN_SCORE_RANGE)
            row_bonuses = score_range * bonuses[np.concatenate([shard.listing_indices for shard in shards])]
            scores += row_bonuses
        best_rows = np.argpartition(scores, -min(count, len(scores)))[-count:]
        best_rows = best_rows[np.isfinite(scores[best_rows])]
        shard_starts = np.cumsum([0, *(len(shard.rows) for shard in shards)])
        shard_indices = np.searchsorted(shard_starts, best_rows, "right") - 1
        rows = zip(shard_indices, best_rows - shard_starts[shard_indices], row_bonuses[best_rows].tolist(), strict=True)
        return [
            Candidate(int(shards[index].listing_indices[row]), shards[index].rows["key"][row].decode(), bonus)
            for index, row, bonus in rows
        ]

    def _get_score_terms(self, shard: _Shard, adapter: EmbeddingAdapter) -> Array:
        if adapter.fingerprint not in shard.score_terms:
            scales, name = shard.rows["scale"], f"{shard.name}.{adapter.fingerprint}"
            cache = ArrayCache("index-terms", self._key, "<f4", (2, -1))
            terms = cache.get(name) if adapter.fingerprint else np.stack([scales, np.zeros_like(scales)])
            if terms is None:
                gains, offsets = adapter.compute_gains_and_offsets(shard.rows["codes"] * scales[:, None])
                cache.put(name, terms := np.stack([gains * scales, offsets]))
            shard.score_terms[adapter.fingerprint] = terms
        return shard.score_terms[adapter.fingerprint]

    def _write_shard(self, rows: Array) -> None:
        """If the disk is full, the shard is kept only in memory."""
        name = uuid.uuid4().hex
        self._cache.put(name, rows)
        self._register_shard(name, rows)

    def _register_shard(self, name: str, rows: Array) -> None:
        self._shards[name] = _Shard(
            name, rows if self._searchable else rows[["fingerprint", "key"]].astype(_KEY_FIELDS)
        )

    def _read_rows(self, name: str, selection: Array | slice) -> Array:
        """Return the selected rows, or no rows if the shard is neither in memory nor on disk."""
        rows = self._shards[name].rows if self._searchable else self._cache.get(name)
        return np.empty(0, self._row_dtype) if rows is None else rows[selection]

    def _remove_shard(self, name: str) -> None:
        self._shards.pop(name, None)
        with suppress(OSError):
            for path in (
                self._cache.get_path(name),
                *get_cache_directory("index-terms", self._key).glob(f"*/{name}.*"),
            ):
                path.unlink(missing_ok=True)


def _compute_dot_products(codes: Array, vector: Array) -> Array:
    products, buffer = np.empty(len(codes), np.float32), np.empty((_BLOCK_ROWS, len(vector)), np.float32)
    for start in range(0, len(codes), _BLOCK_ROWS):
        block = codes[start : start + _BLOCK_ROWS]
        buffer[: len(block)] = block
        np.dot(buffer[: len(block)], vector, out=products[start : start + _BLOCK_ROWS])
    return products


def _get_age_seconds(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return 0.0
