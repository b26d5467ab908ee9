"""The served collection: its images by id, restricted to files inside the allowed root directories."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from cutline.annotations.authorship import apply_correction
from cutline.annotations.corrections import Correction, find_corrections
from cutline.annotations.database import hash_path
from cutline.annotations.drafts import ACCEPTED, Draft, find_drafts
from cutline.annotations.image_keys import find_changed_images
from cutline.annotators.human_values import HumanInputs, attach_annotations
from cutline.datasets.options import DataOptions
from cutline.datasets.read import NoImagesError, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.tables.table import normalize_column_name
from cutline.errors import CutlineError, format_parameter
from cutline.media.images import ImageSource, PictureError, is_media_name
from cutline.outputs.fields import Annotations
from cutline.outputs.result import Caption
from cutline.progress import log_info
from cutline.server.services.background import UnavailableError
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.storage.fingerprint import get_file_fingerprint
from cutline.storage.paths import parse_user_path

_MAX_LOGGED_PROBLEMS = 20
_NO_HUMAN_INPUTS: HumanInputs = {}
_TITLE_COLUMN_NAMES = ("title", "name", "producttitle", "productname", "posttitle")
_SKU_COLUMN_NAMES = ("sku", "variantsku", "productsku")
_normalize_column_name = cache(normalize_column_name)

type ReviewState = Literal["draft", "accepted", "written", "waiting", "failed"]
"""draft: generated; accepted: saved in review; written: human text in the data; waiting: no draft; failed: error."""


class CatalogEntry:
    """An image with its texts, draft and correction."""

    __slots__ = (
        "computed_fields",
        "correction",
        "draft",
        "error",
        "exported_drafts",
        "human_inputs",
        "human_sample",
        "id",
        "is_stale",
        "prefers_exported_draft",
        "sample",
    )

    def __init__(
        self, id: str, sample: Sample, exported_drafts: Mapping[str, Draft], correction: Correction | None
    ) -> None:
        self.id = id
        """A hash of the collection's path and the image's name, so sorting by id is a stable shuffle."""
        self.sample = sample
        self.exported_drafts = exported_drafts
        """The sample's texts that Cutline generated and wrote to its files."""
        self.is_stale = False
        """Whether the image has changed since `exported_drafts` were generated."""
        self.prefers_exported_draft = True
        """Whether an exported draft takes precedence over `draft`."""
        self.draft: Caption | None = None
        """The current model's caption."""
        self.error: str | None = None
        self.computed_fields: Annotations | None = None
        """None until the annotators have run. Empty if the image is unreadable."""
        self.human_inputs: HumanInputs = _NO_HUMAN_INPUTS
        self.set_correction(correction)

    def set_correction(self, correction: Correction | None) -> None:
        self.human_sample, self.correction = apply_correction(self.sample, self.exported_drafts, correction), correction

    @property
    def name(self) -> str:
        """The sample's name, with lone surrogates replaced."""
        return self.sample.name.encode(errors="replace").decode()

    @property
    def title(self) -> str:
        """The title and SKU in the image's table row, unless they repeat its name or text."""
        fields = {_normalize_column_name(column): value for column, value in self.sample.fields.items() if value}
        values = (next(filter(None, map(fields.get, names)), "") for names in (_TITLE_COLUMN_NAMES, _SKU_COLUMN_NAMES))
        return " · ".join(value for value in values if value not in ("", self.sample.name, self.text))

    @property
    def annotated_sample(self) -> Sample:
        return replace(self.sample, annotations=self.field_row.format_annotations())

    @property
    def revision(self) -> int:
        return self.correction.revision if self.correction else 0

    @property
    def image_key(self) -> str | None:
        """The image's content key, if it is known. Copies of an image have the same key."""
        return self.correction.image_key if self.correction else self.draft.image_key if self.draft else None

    @property
    def active_draft(self) -> Caption | None:
        """The generated caption to review if the image has no human caption."""
        if self.prefers_exported_draft and not self.is_stale:
            for text, draft in self.exported_drafts.items():
                if draft.settings != ACCEPTED:
                    return Caption(self.sample.name, self._remove_tags(text), draft.confidence, self.sample.id)
        return self.draft

    @property
    def state(self) -> ReviewState:
        if self.human_sample.texts:
            is_accepted = self.human_sample.accepted_caption and self.correction and self.correction.text
            return "accepted" if is_accepted else "written"
        return "failed" if self.error else "draft" if self.active_draft else "waiting"

    @property
    def text(self) -> str:
        return self.human_sample.texts[0] if self.human_sample.texts else str(self.active_draft or "")

    @property
    def is_restored(self) -> bool:
        """Whether `text` is the human text that a withdrawn correction had replaced."""
        return bool(self.correction and not self.correction.text and self.correction.replaced_text == self.text)

    @property
    def confidence(self) -> float | None:
        return draft.confidence if not self.human_sample.texts and (draft := self.active_draft) else None

    @property
    def alternatives(self) -> list[str]:
        generated_texts = (self.draft.caption, *self.draft.alternatives) if self.draft else ()
        texts = [*map(self._remove_tags, self.exported_drafts), *generated_texts]
        return [text for text in dict.fromkeys(texts) if text != self.text]

    @property
    def replaced_text(self) -> str | None:
        """The human text in the data that a new correction would replace."""
        human_texts = [text for text in self.sample.texts if text not in self.human_sample.drafts]
        corrected_texts = (
            (self.correction.replaced_text, self.correction.text)
            if self.correction and self.human_sample.accepted_caption
            else ()
        )
        return next((text for text in (*corrected_texts, *human_texts) if text in human_texts), None)

    @property
    def field_row(self) -> Caption:
        """A row without a caption, whose fields have the human values, or else the computed ones."""
        row = Caption(self.sample.name, "", 0.0, self.sample.id)
        return attach_annotations(row, self.computed_fields or {}, self.human_inputs)

    @property
    def has_field_corrections(self) -> bool:
        return any(human_input.is_corrected for human_input in self.human_inputs.values())

    @property
    def fingerprint(self) -> str:
        """A hash of file metadata that changes whenever the image may have changed."""
        file = self.sample.image.path or self.sample.text_file
        fingerprint = get_file_fingerprint(file) if isinstance(file, Path) else None
        return compute_cache_key(self.id, *fingerprint or ())

    def _remove_tags(self, text: str) -> str:
        """Return a text sidecar's draft without its trailing tags. They are reviewed and exported as fields."""
        file = self.sample.text_file
        if not (self.computed_fields and isinstance(file, Path) and file.suffix.lower() in (".caption", ".txt")):
            return text
        row = self.field_row
        tags, parts = {*row.tags, *replace(row, annotations=self.computed_fields).tags}, text.split(", ")
        while len(parts) > 1 and parts[-1] in tags:
            parts.pop()
        return ", ".join(parts)


class NotFoundError(CutlineError):
    pass


class ScanSummary(NamedTuple):
    """How the collection differs from the previous scan."""

    added_count: int = 0
    removed_count: int = 0
    changed_text_count: int = 0


class Catalog:
    def __init__(self, data: str | Path, options: DataOptions) -> None:
        self.path, self.options = Path(os.path.abspath(parse_user_path(data))), options  # noqa: PTH100
        if not self.path.exists():
            raise CutlineError(f"{data}: no such file or directory")
        self.is_directory = self.path.is_dir()
        self.is_table = not (self.is_directory or is_media_name(self.path.name))
        roots = [self.path.parent if self.is_table else self.path]
        roots += [parse_user_path(options.images)] if options.images else []
        roots += [get_cache_directory("downloads")] if options.download else []
        self._roots = tuple(os.path.realpath(root).rstrip(os.sep) + os.sep for root in roots)
        self.entries: Sequence[CatalogEntry] = ()
        self.has_texts = False
        """False until `load` finishes. A directory is listed first, because reading embedded captions is slow."""
        self.load_count = 0
        self.last_scan = ScanSummary()
        self.lock = threading.Lock()
        """Held while corrections are looked up or changed."""
        self._entries_by_id: dict[str, CatalogEntry] = {}
        self._path_hash = hash_path(self.path)

    def list_images(self) -> None:
        """Create the entries without opening any image, unless `load` has already run."""
        if not self.has_texts:
            samples = self._filter_samples(self._read_dataset(require_texts=False).samples)
            self._set_entries([CatalogEntry(self._compute_id(sample), sample, {}, None) for sample in samples])

    def load(self) -> None:
        try:
            dataset = self._read_dataset(require_texts=True)
        except CutlineError as error:
            if not self.is_table or self.options.text_column:
                raise
            dataset = self._read_dataset(require_texts=False)
            log_info(f"No texts were read. {error}")
        samples = self._filter_samples(dataset.samples)
        if excluded_count := len(dataset.samples) - len(samples):
            advice = f"To serve them, pass their directory as {format_parameter('images')}."
            log_info(f"{excluded_count:,} images are excluded: their files are outside the served directory. {advice}")
        failures = [problem for problem in dataset.problems if problem.is_failure]
        for problem in failures[:_MAX_LOGGED_PROBLEMS]:
            log_info(str(problem))
        if len(failures) > _MAX_LOGGED_PROBLEMS:
            log_info(f"And {len(failures) - _MAX_LOGGED_PROBLEMS:,} more problems; `cutline inspect` lists them.")
        drafts = find_drafts(samples)
        image_keys = [next((draft.image_key for draft in image_drafts.values()), "") for image_drafts in drafts]
        stale_flags = find_changed_images(
            [(sample.image, key) for sample, key in zip(samples, image_keys, strict=True)]
        )
        with self.lock:
            corrections = find_corrections([sample.image for sample in samples])
            entries = list(map(CatalogEntry, map(self._compute_id, samples), samples, drafts, corrections))
            for entry, is_stale in zip(entries, stale_flags, strict=True):
                entry.is_stale = is_stale
            kept_entries = [entry for entry in entries if entry.id in self]
            for entry in kept_entries:  # They are shown until the annotators have run again.
                entry.computed_fields, entry.human_inputs = self[entry.id].computed_fields, self[entry.id].human_inputs
            self.last_scan = ScanSummary(
                len(entries) - len(kept_entries),
                len(self.entries) - len(kept_entries),
                sum(entry.sample.texts != self[entry.id].sample.texts for entry in kept_entries),
            )
            self._set_entries(entries)
            self.has_texts = True

    def __contains__(self, id: str) -> bool:
        return id in self._entries_by_id

    def __getitem__(self, id: str) -> CatalogEntry:
        if entry := self._entries_by_id.get(id):
            return entry
        raise NotFoundError("There is no such image in this collection. It may have been removed.")

    def get_loaded_entries(self) -> Sequence[CatalogEntry]:
        """Return the entries, or raise `UnavailableError` if their texts have not been read yet."""
        if not self.has_texts:
            raise UnavailableError("The collection's texts have not been read yet.")
        return self.entries

    def get_image(self, entry: CatalogEntry) -> ImageSource:
        """The path is checked on every use, because the file may have become a symlink since it was listed."""
        if not self.contains_file(entry.sample.image.path):
            raise PictureError("resolves to a path outside the served directory")
        return entry.sample.image

    def contains_file(self, file: object) -> bool:
        """Whether the server may read `file`."""
        return self._is_within_roots(file, os.path.realpath)

    def count_states(self) -> dict[ReviewState, int]:
        return dict.fromkeys(get_args(ReviewState.__value__), 0) | Counter(entry.state for entry in self.entries)

    def _read_dataset(self, require_texts: bool) -> Dataset:
        try:
            return read_dataset(self.path, self.options, require_texts=require_texts)
        except NoImagesError:
            if not self.load_count:  # At startup the path is probably wrong; on a rescan the images were deleted.
                raise
            if require_texts:
                log_info(f"{self.path.name} contains no images.")
            return Dataset(())

    def _set_entries(self, entries: list[CatalogEntry]) -> None:
        self._entries_by_id, self.entries = {entry.id: entry for entry in entries}, entries
        self.load_count += 1

    def _compute_id(self, sample: Sample) -> str:
        return hashlib.blake2b(
            sample.name.encode(errors="surrogatepass"), digest_size=10, key=self._path_hash
        ).hexdigest()

    def _filter_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        resolve_directory = cache(os.path.realpath)

        def resolve_path(path: Path) -> str:
            directory, name = os.path.split(path)
            return (
                os.path.realpath(path)
                if name == ".." or path.is_symlink()
                else resolve_directory(directory) + os.sep + name
            )

        def is_allowed(sample: Sample) -> bool:
            return all(
                self._is_within_roots(path, resolve_path)
                for path in (sample.image.path, sample.text_file)
                if path != self.path
            )

        return list(filter(is_allowed, samples))

    def _is_within_roots(self, file: object, resolve_path: Callable[[Path], str]) -> bool:
        try:
            return not isinstance(file, Path) or (resolve_path(file) + os.sep).startswith(self._roots)
        except OSError, ValueError:  # Not a valid path.
            return False
