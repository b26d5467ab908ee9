"""Reads what full-text search finds: file names, human captions, photo metadata, tables and corrections."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched

import numpy as np

from cutline.annotations.corrections import Correction, find_corrections, get_latest_change
from cutline.annotations.drafts import ACCEPTED, find_drafts
from cutline.annotations.field_values import find_field_corrections, get_latest_field_change
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Sample
from cutline.datasets.tables.samples import read_annotations
from cutline.errors import CutlineError
from cutline.media.images import is_media_name
from cutline.media.metadata.descriptions import (
    SIDECAR_SUFFIXES,
    extract_descriptions,
    iter_descriptions,
    read_sidecar_packet,
)
from cutline.media.metadata.embedded import read_metadata
from cutline.media.metadata.fields import merge_xmp_fields
from cutline.media.remote.fetching import map_with_prefetch
from cutline.media.remote.files import File
from cutline.media.urls import is_image_name_or_url
from cutline.progress import TaskStatus, capture_progress, escape_control_characters, log_warning, track_progress
from cutline.retrieval.collection import Collection, ImageListing, compute_fingerprint
from cutline.retrieval.text_index import CAPTION_FIELD, NAME_FIELD, VISIBLE_TEXT_FIELD, Document, ImageText, TextIndex
from cutline.storage.cache import get_cache_directory, read_entry, write_entry
from cutline.vision.ocr.reader import TextReader, join_lines

HIT_COLUMNS = ("image", "score", "matches", "timestamp")
GROUP_COLUMNS = ("group", "image")
"""The columns of the tables that `search` writes. Those are not indexed."""
_DRAFT_BATCH_SIZE = 16_384  # Each batch reads its directories' draft manifests again.
_YIELD_INTERVAL = 128
_UNSEARCHED_XMP_FIELDS = ("Year", "Copyright")  # The date holds the year, and a notice describes no image.
_UNSEARCHED_COLUMNS = ("split", "confidence", "doubt")
_DECIMAL_NUMBER = re.compile(r"-?\d*\.\d+")


@dataclass(frozen=True)
class TextSources:
    """The files that hold the texts of the images in `listing`."""

    root: File
    listing: ImageListing
    paths: Sequence[str]
    """Each image's file, in the form of the keys of `listing.text_files`. Empty if it has none."""
    get_sample: Callable[[int], Sample]
    """Maps an index in the listing to the image and its displayed name."""
    is_allowed: Callable[[File], bool] = lambda file: True
    """Whether a sidecar or a table may be read."""

    def index_files(self, index: TextIndex, yield_control: Callable[[], None] = lambda: None) -> None:
        """Index each image's name, sidecars and embedded metadata."""
        versions = self.listing.fingerprints ^ np.fromiter(map(_hash_name, self.listing.names), np.uint64)
        for image_index, path in enumerate(self.paths if self._sidecars else ()):
            for sidecar in self._get_sidecars(path):
                versions[image_index] ^= np.uint64(self.listing.text_files[sidecar])

        def read_sources(indices: list[int]) -> Iterator[list[Document]]:
            results = map_with_prefetch(self._read_file, indices, lambda i: self.get_sample(i).image.needs_prefetch)
            with closing(results), track_progress("Reading metadata", len(indices)) as advance:
                for batch in batched(indices, _DRAFT_BATCH_SIZE):
                    texts, descriptions = dict[int, list[ImageText]](), list[tuple[int, Sample]]()
                    for image_index, (fields, samples) in zip(batch, results, strict=False):
                        texts[image_index] = fields
                        descriptions += ((image_index, sample) for sample in samples)
                        advance(1)
                        if len(texts) % _YIELD_INTERVAL == 0:
                            yield_control()
                    captions = _select_human_texts([sample for _, sample in descriptions])
                    for (image_index, _), image_captions in zip(descriptions, captions, strict=True):
                        texts[image_index] += image_captions
                    yield from ([(self.listing.names[i], list(dict.fromkeys(texts[i])))] for i in batch)

        index.sync_sources("file", versions.view(np.int64).tolist(), read_sources)

    def index_tables(self, index: TextIndex) -> None:
        """Index the rows of each listed table that refers to the images."""
        tables = [
            (name, marker)
            for name, fingerprint in self.listing.text_files.items()
            if not name.lower().endswith(SIDECAR_SUFFIXES)
            and read_entry(marker := get_cache_directory("tables-without-images") / f"{fingerprint:x}") is None
        ]
        # An added image may be one that a row refers to.
        names_hash = _hash_name("\0".join(self.listing.names)) if tables else 0

        def read_sources(indices: list[int]) -> Iterator[Iterable[Document]]:
            for name, marker in (tables[table_index] for table_index in indices):
                try:
                    samples = self._read_table(self.root / name) if self.is_allowed(self.root / name) else ()
                except OSError as error:
                    log_warning(f"{escape_control_characters(name)} is not searched: {error.strerror}")
                    yield ()
                    continue
                names = [self._names_by_file.get(_normalize_path(sample.image.file)) for sample in samples]
                if not any(names) and not any(is_media_name(sample.name) for sample in samples):
                    write_entry(marker, b"-")
                yield read_rows([(name, sample) for name, sample in zip(names, samples, strict=True) if name])

        versions = [compute_version(name, (marker.name, names_hash)) for name, marker in tables]
        index.sync_sources("table", versions, read_sources)

    def index_corrections(self, index: TextIndex) -> None:
        """Index the corrections in the record. They are looked up again only if one of them or an image has changed."""

        def read_sources(_: list[int]) -> Iterator[Iterable[Document]]:
            corrections = find_corrections(self.get_sample(i).image for i in range(len(self.paths)))
            pairs = zip(self.listing.names, corrections, strict=True)
            yield (read_correction(name, correction) for name, correction in pairs if correction)

        latest_change = get_latest_change()
        version = compute_version("", (latest_change, int(self.listing.fingerprints.sum())))
        index.sync_sources("correction", [version] if latest_change else [], read_sources)

    def index_field_corrections(self, index: TextIndex) -> None:
        """Like `index_corrections`, for keywords, attributes and visible text."""

        def read_documents() -> Iterator[Document]:
            images = [self.get_sample(image_index).image for image_index in range(len(self.paths))]
            for name, corrections in zip(self.listing.names, find_field_corrections(images), strict=True):
                for field, (_, _, text, replaced_texts, rejected_drafts) in corrections.items():
                    if text is not None:
                        replaced = (ImageText(field, old, "replaced") for old in replaced_texts | rejected_drafts)
                        yield name, [*replaced, ImageText(field, text, "accepted")]

        latest_change = get_latest_field_change()
        version = compute_version("", (latest_change, int(self.listing.fingerprints.sum())))
        index.sync_sources("field", [version] if latest_change else [], lambda _: [read_documents()])

    @cached_property
    def _sidecars(self) -> Mapping[str, list[str]]:
        """The listed sidecars by their path without its extension."""
        sidecars = defaultdict(list)
        for name in self.listing.text_files:
            if name.lower().endswith(SIDECAR_SUFFIXES):
                sidecars[name.rpartition(".")[0]].append(name)
        return sidecars

    @cached_property
    def _names_by_file(self) -> Mapping[str, str]:
        pairs = zip(self.paths, self.listing.names, strict=True)
        return {_normalize_path(self.root / path): name for path, name in pairs if path}

    def _get_sidecars(self, path: str) -> list[str]:
        return [*self._sidecars.get(path, ()), *self._sidecars.get(path.rpartition(".")[0], ())]

    def _read_file(self, image_index: int) -> tuple[list[ImageText], list[Sample]]:
        """Return the image's name and metadata fields, and a sample for each file that has descriptions of it."""
        sample = self.get_sample(image_index)
        source = sample.image.prefetch()
        metadata, packets = read_metadata(source), []
        sidecars = [self.root / name for name in self._get_sidecars(self.paths[image_index])]
        for sidecar in sidecars:
            if sidecar.suffix.lower() == ".xmp" and self.is_allowed(sidecar):
                with suppress(OSError, ValueError):
                    packets.append(read_sidecar_packet(sidecar))
        fields = merge_xmp_fields([*packets, metadata.packet])
        texts = [ImageText(name.lower(), text) for name, text in fields.items() if name not in _UNSEARCHED_XMP_FIELDS]
        descriptions: Iterable[tuple[tuple[str, ...], File | None]] = (
            [(captions, file) for captions, file in iter_descriptions(source.file) if self.is_allowed(file)]
            if sidecars and source.file
            else [(extract_descriptions(metadata, source.file), sample.image.file)]
        )
        samples = [
            # The image itself is given without its prefetched content, which would fill the memory.
            Sample(0, sample.name, sample.image, captions, text_file=sample.image.file if file == source.file else file)
            for captions, file in descriptions
            if captions
        ]
        return [ImageText(NAME_FIELD, sample.name), *(text for text in texts if text.text)], samples

    def _read_table(self, file: File) -> Sequence[Sample]:
        """A directory may hold tables about anything, so one that is not a table of images is skipped silently."""
        with suppress(CutlineError), capture_progress(TaskStatus()):
            samples = read_annotations(file, DataOptions(), require_texts=False).samples
            return [sample for sample in samples if tuple(sample.fields) not in (HIT_COLUMNS, GROUP_COLUMNS)]
        return ()


def index_visible_text(collection: Collection) -> None:
    """Index the text that OCR has read in the collection's images, whichever command ran it."""
    cached_keys = (reader := TextReader()).list_cached_keys()
    images = [item for item in collection.get_content_keys().items() if item[1] in cached_keys] if cached_keys else []

    def read_sources(indices: list[int]) -> Iterator[list[Document]]:
        for name, key in (images[index] for index in indices):
            lines = reader.get_cached(key)
            yield [(name, [ImageText(VISIBLE_TEXT_FIELD, join_lines(lines))])] if lines else []

    versions = [compute_version(name, key + reader.key) for name, key in images]
    collection.text_index.sync_sources("ocr", versions, read_sources)


def read_rows(rows: Sequence[tuple[str, Sample]]) -> Iterator[Document]:
    """Yield the cells of each table row, given as the image's name in the listing and the row's sample."""
    samples = []
    for _, sample in rows:
        cells = {
            column: cell.strip()
            for column, cell in sample.fields.items()
            if cell.strip()
            and column.lower() not in _UNSEARCHED_COLUMNS
            and not (_DECIMAL_NUMBER.fullmatch(cell) or is_image_name_or_url(cell))
        }
        samples.append(replace(sample, texts=tuple(dict.fromkeys((*sample.texts, *cells.values()))), fields=cells))
    yield from zip((name for name, _ in rows), _select_human_texts(samples), strict=True)


def read_correction(name: str, correction: Correction) -> Document:
    """A withdrawn correction restores the text that it replaced."""
    return name, [
        ImageText(CAPTION_FIELD, correction.replaced_text or "", "replaced"),
        ImageText(CAPTION_FIELD, correction.text or correction.replaced_text or "", "accepted"),
    ]


def compute_version(name: str, content: object) -> int:
    """Return the version of a source for `TextIndex.sync_sources`. `content` is hashed as a string."""
    return compute_fingerprint(name, content) >> 1


def _select_human_texts(samples: Sequence[Sample]) -> Iterator[list[ImageText]]:
    """Yield each sample's texts other than unedited drafts, under the names of their columns."""
    for sample, drafts in zip(samples, find_drafts(samples), strict=True):
        columns = {cell: column for column, cell in reversed(list(sample.fields.items()))}
        yield [
            ImageText(columns.get(text, CAPTION_FIELD), text, "exported" if text in drafts else "original")
            for text in sample.texts
            if text not in drafts or drafts[text].settings == ACCEPTED
        ]


def _hash_name(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass"))


def _normalize_path(file: File | None) -> str:
    return os.path.normpath(str(file))
