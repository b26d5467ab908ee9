"""Search over the collection, which is indexed in the background."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

import numpy as np

from cutline.annotations.corrections import Correction
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.media.failures import require_success
from cutline.media.images import BytesImage, ImageSource, PictureError
from cutline.media.remote.files import list_directory
from cutline.models.dual_encoder.model import DualEncoder
from cutline.retrieval.collection import (
    Collection,
    ImageListing,
    Ranking,
    find_clip_indices,
    fingerprint_text_files,
    list_images,
)
from cutline.retrieval.duplicates import Duplicate
from cutline.retrieval.query import NEUTRAL_TEXT, MatchLevel, Query, TextQuery
from cutline.retrieval.text_index import Document, TextIndex
from cutline.retrieval.text_sources import TextSources, compute_version, index_visible_text, read_correction, read_rows
from cutline.runtime.config import RuntimeConfig
from cutline.server.services.background import BackgroundTask, PriorityGate, UnavailableError
from cutline.server.services.catalog import Catalog, CatalogEntry, NotFoundError
from cutline.server.services.model_pool import create_noise_image


class SearchResult(NamedTuple):
    hits: list[tuple[CatalogEntry, float]]
    levels: list[MatchLevel]
    """The match level at each rank, in descending order."""
    ranking: Ranking
    indexed_count: int

    @property
    def match(self) -> MatchLevel:
        return self.levels[0] if self.levels else "none"


class SearchService:
    def __init__(
        self, catalog: Catalog, model: str | None, gate: PriorityGate, get_runtime: Callable[[], RuntimeConfig]
    ) -> None:
        self._get_runtime = get_runtime
        self._catalog, self._model, self._gate = catalog, model, gate
        self._index: tuple[DualEncoder, Collection] | None = None
        self._indexed_corrections: list[tuple[str, Correction]] | None = None
        self._text_sources: TextSources | None = None
        self._update_count = 0
        self._duplicates: tuple[tuple[int, int], list[list[Duplicate]]] | None = None
        self.task = BackgroundTask("Preparing search", self._update_index, gate)

    @property
    def indexed_count(self) -> int:
        return min(self._index[1].image_count, len(self._catalog.entries)) if self._index else 0

    def get_index(self) -> tuple[DualEncoder, Collection]:
        if not (self._index and self.indexed_count):
            raise UnavailableError(self.task.status.error or "No image is indexed yet. Try again in a moment.")
        return self._index

    def search(
        self, text: str | None, query_images: Sequence[ImageSource], more: Sequence[str], not_: Sequence[str], top: int
    ) -> SearchResult:
        """Return the `top` nearest of the images indexed so far, however low their similarity."""
        text_query = TextQuery.parse(text, more, not_)
        if not (text_query.text or query_images):
            raise CutlineError("A search needs a query text or a query image.")
        dual_encoder, collection = self.get_index()
        vectors = [require_success(result).pooled for result in dual_encoder.embedder.embed_images(query_images)]
        indexed_count = self.indexed_count  # The background task may change the index during the search.
        self._index_corrections(collection.text_index)
        ranking = collection.rank_images(Query(dual_encoder, text_query, vectors), top)
        # After a rescan, the index holds removed images until it has been updated.
        hits = [(self._catalog[id], score) for id, score in ranking.scores if id in self._catalog]
        levels = [level for (id, _), level in zip(ranking.scores, ranking.levels, strict=True) if id in self._catalog]
        return SearchResult(hits, levels, ranking, max(len(hits), min(indexed_count, self.indexed_count)))

    def find_duplicates(self) -> tuple[list[list[tuple[CatalogEntry, Duplicate]]], int]:
        """Return the groups among the images indexed so far, and the number of those images."""
        _, collection = self.get_index()
        indexed_count, index_state = self.indexed_count, (self._update_count, collection.image_count)
        if self._duplicates is None or self._duplicates[0] != index_state:
            self._duplicates = index_state, collection.find_duplicates()
        catalog = self._catalog
        groups = ([(catalog[d.name], d) for d in group if d.name in catalog] for group in self._duplicates[1])
        return [group for group in groups if len(group) > 1], indexed_count

    def _update_index(self) -> None:
        if not self._index:
            with self._gate.model_load_lock:
                dual_encoder = DualEncoder(self._model, self._get_runtime())
                dual_encoder.embedder.embed_query(NEUTRAL_TEXT)  # Warm up both encoders.
                list(dual_encoder.embedder.embed_images([create_noise_image()]))
            self._index = dual_encoder, Collection(self._catalog.path, dual_encoder, self._get_image, naming="ids")
        has_texts, entries, collection = self._catalog.has_texts, self._catalog.entries, self._index[1]
        if entries:
            listing = self._build_listing(entries)
            if has_texts:  # Texts come first, since they take a small fraction of the time.
                self._index_texts(collection.text_index, entries, listing)
            collection.update(listing, self.task.yield_to_requests)
            self._update_count += 1
            index_visible_text(collection)
            collection.text_index.save()

    def _index_texts(self, index: TextIndex, entries: Sequence[CatalogEntry], listing: ImageListing) -> None:
        def get_sample(row: int) -> Sample:
            return Sample(row, entries[row].sample.name, self._get_image(entries[row].id))

        def read_sources(indices: list[int]) -> Iterable[list[Document]]:
            return ([document] for document in read_rows([rows[row] for row in indices]))

        paths = [str(entry.sample.image.path or "") for entry in entries]
        sources = TextSources(self._catalog.path, listing, paths, get_sample, self._catalog.contains_file)
        rows = [(entry.id, entry.sample) for entry in entries if entry.sample.fields]
        try:
            index.sync_sources("row", [compute_version(id, (s.texts, s.fields)) for id, s in rows], read_sources)
            sources.index_files(index, self.task.yield_to_requests)
            if self._catalog.is_directory:
                sources.index_tables(index)
            self._text_sources = sources
            self._index_corrections(index)
        finally:
            index.save()

    def _index_corrections(self, index: TextIndex) -> None:
        """Called before each search, so that an edit is found at once."""
        has_texts = self._catalog.has_texts
        corrections = [(entry.id, entry.correction) for entry in self._catalog.entries if entry.correction]
        if has_texts and corrections != self._indexed_corrections:
            versions = list(starmap(compute_version, corrections))
            index.sync_sources("correction", versions, lambda rows: ([read_correction(*corrections[i])] for i in rows))
            self._indexed_corrections = corrections
        if self._text_sources:
            self._text_sources.index_field_corrections(index)

    def _get_image(self, name: str) -> ImageSource:
        try:
            return self._catalog.get_image(self._catalog[name])
        except NotFoundError, PictureError:
            return BytesImage(b"")

    def _build_listing(self, entries: Sequence[CatalogEntry]) -> ImageListing:
        """The listing's names are the entries' ids, and its text files have absolute paths."""
        root = self._catalog.path
        file_fingerprints, text_files = dict[str, int](), dict[str, int]()
        if self._catalog.is_directory:
            # Use the fingerprints of `cutline search` for a directory's files, so that both share one index.
            with suppress(CutlineError):
                listing = list_images(root)
                paths = (str(root / name) for name in listing.names)
                file_fingerprints = dict(zip(paths, listing.fingerprints.tolist(), strict=True))
                text_files = {str(root / name): value for name, value in listing.text_files.items()}
        else:
            for directory in {path.parent for entry in entries if (path := entry.sample.image.path)}:
                with suppress(OSError):
                    fingerprints = fingerprint_text_files(directory, list(list_directory(directory)))
                    text_files |= {str(directory / name): value for name, value in fingerprints.items()}

        def get_fingerprint(entry: CatalogEntry) -> int:
            path = entry.sample.image.path
            return (path and file_fingerprints.get(str(path))) or int(entry.fingerprint[:16], 16)

        ids = [entry.id for entry in entries]
        clip_indices = find_clip_indices(str(entry.sample.image.path) for entry in entries)
        return ImageListing(ids, np.array(list(map(get_fingerprint, entries)), "<u8"), [], text_files, clip_indices)
