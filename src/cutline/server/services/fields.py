"""The annotators' fields in the server: computed in the background and for uploads, and corrected in review."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import batched

from cutline.annotations.corrections import CorrectionConflictError
from cutline.annotations.field_values import store_field_correction
from cutline.annotators.base import AnnotationOptions
from cutline.annotators.human_values import HumanInput, find_human_inputs
from cutline.annotators.registry import AnnotatorSet
from cutline.api.caption.template import CaptionTemplate
from cutline.api.options import GenerationOptions
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.media.failures import map_successes, require_success
from cutline.media.images import BytesImage, PictureError
from cutline.media.metadata.xmp import sanitize_xml_text
from cutline.outputs.fields import Annotations, OutputField, list_items
from cutline.outputs.result import Caption
from cutline.progress import TaskStatus, capture_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import IN_PROCESS
from cutline.server.services.background import BackgroundTask, PriorityGate
from cutline.server.services.catalog import Catalog, CatalogEntry, NotFoundError
from cutline.text.templates import get_field_names

_BATCH_SIZE = 4  # A request waits for at most one batch.
_MAX_REQUEST_ANNOTATOR_SETS = 2
_MAX_LISTED_VALUES = 200


def has_annotators(options: AnnotationOptions) -> bool:
    return any(asdict(options).values())


class FieldService:
    """`options` are the server's. A rescan fits the annotators to the human values again."""

    def __init__(
        self,
        catalog: Catalog | None,
        options: AnnotationOptions,
        matcher: str | None,
        gate: PriorityGate,
        get_runtime: Callable[[], RuntimeConfig],
        generation: GenerationOptions,
    ) -> None:
        self.options, self.is_enabled = options, has_annotators(options)
        self.task = BackgroundTask("Loading the annotators", self._annotate_all, gate)
        self.change_count = 0
        self._catalog, self._matcher, self._gate, self._get_runtime = catalog, matcher, gate, get_runtime
        self._generation = generation
        self._lock = threading.RLock()
        self._annotators: AnnotatorSet | None = None
        self._fitted_load_count: int | None = None
        self._request_annotators: dict[str, AnnotatorSet] = {}

    @property
    def fields(self) -> Sequence[OutputField]:
        """Empty until the annotators are loaded."""
        return self._annotators.fields if self._annotators else ()

    def annotate_upload(self, content: bytes, options: AnnotationOptions, language: str | None) -> Caption:
        """Return a row that has only the fields."""
        with self._lock, capture_progress(TaskStatus()):
            is_default = (options, language) == (self.options, self._generation.language)
            annotators = self._get_annotators() if is_default else self._get_request_annotators(options, language)
            (result,) = annotators.annotate([Sample("", "", BytesImage(content))], IN_PROCESS)
        return Caption("", "", 1.0, "", annotations=require_success(result))

    def update_entries(self, entries: Sequence[CatalogEntry]) -> None:
        """Compute the fields of `entries`. An unreadable image gets none."""
        with self._lock, capture_progress(TaskStatus()):
            annotators, samples = self._get_annotators(), list(map(self._get_readable_sample, entries))
            results = map_successes(lambda samples: annotators.annotate(samples, IN_PROCESS), samples)
            for entry, result in zip(entries, results, strict=True):
                entry.computed_fields = {} if isinstance(result, PictureError) else result

    def compute_missing_fields(self, entries: Sequence[CatalogEntry]) -> None:
        self.update_entries([entry for entry in entries if entry.computed_fields is None])

    def create_template(self, prompt: str | None) -> CaptionTemplate:
        """The annotators are loaded only if `prompt` has fields."""
        fields = self._get_annotators().fields if self.is_enabled and get_field_names(prompt or "") else ()
        return CaptionTemplate(prompt, annotation_names=[field.name for field in fields])

    def validate_prompt(self, prompt: str | None) -> None:
        """Raise `CutlineError` if `prompt` names a field that neither the collection nor an annotator has."""
        if get_field_names(prompt or ""):
            entries = self._catalog.get_loaded_entries() if self._catalog else ()
            self.create_template(prompt).validate_fields([entry.sample for entry in entries])

    def prepare_samples(self, entries: Sequence[CatalogEntry], needs_annotations: bool) -> list[Sample]:
        """Return the samples to caption. With `ocr`, they always have `annotations`: a caption may quote the text."""
        if not (needs_annotations or self.options.ocr):
            return [entry.sample for entry in entries]
        self.compute_missing_fields(entries)
        return [entry.annotated_sample for entry in entries]

    def correct_field(self, entry_id: str, name: str, revision: int, text: str | None) -> CatalogEntry:
        """Store `text` as the field's value. None withdraws the correction."""
        assert self._catalog
        with self._catalog.lock:
            entry = self._catalog[entry_id]
            computed: Annotations = entry.computed_fields or {}
            if not (field := next((f for f in computed if f.name == name and not f.detail_of), None)):
                raise NotFoundError(f"{entry.name} has no field “{name}”.")
            if text is not None:
                text = field.encode_csv(field.decode_cell(sanitize_xml_text(text)))
            cell = entry.human_inputs.get(field, HumanInput()).cell
            draft = field.encode_csv(computed[field])
            try:
                store_field_correction(
                    self._catalog.get_image(entry), name, revision, text, human_cell=cell, draft=draft
                )
            except PictureError as error:
                raise CutlineError(f"{entry.name}: {error}. Nothing was stored. Rescan.") from error
            except CorrectionConflictError:  # Changed in another tab, or through a copy of the image.
                self._read_human_inputs([entry])
                raise
            self._read_human_inputs([entry])
        self.change_count += 1
        return entry

    def list_values(self) -> dict[str, list[str]]:
        """Return the most frequent values of the keywords and of each attribute."""
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for entry in self._catalog.entries if self._catalog else ():
            for field, value in entry.field_row.annotations.items():
                if field.is_tag:
                    counts[field.name].update(list_items(value))
        return {name: [item for item, _ in items.most_common(_MAX_LISTED_VALUES)] for name, items in counts.items()}

    def _get_readable_sample(self, entry: CatalogEntry) -> Sample | PictureError:
        assert self._catalog
        try:
            self._catalog.get_image(entry)
        except PictureError as error:
            return error
        return entry.sample

    def _get_annotators(self) -> AnnotatorSet:
        with self._lock:
            annotators = self._annotators = self._annotators or self._load_annotators(
                self.options, self._generation.language
            )
            if (load_count := self._catalog.load_count if self._catalog else 0) != self._fitted_load_count:
                self._fit(annotators)
                if self._catalog:
                    with self._catalog.lock:
                        self._read_human_inputs(self._catalog.entries)
                self._fitted_load_count = load_count
            return annotators

    def _get_request_annotators(self, options: AnnotationOptions, language: str | None) -> AnnotatorSet:
        """The most recently used ones stay loaded."""
        cached, key = self._request_annotators, repr((options, language, self._catalog and self._catalog.load_count))
        if not (annotators := cached.pop(key, None)):
            self._fit(annotators := self._load_annotators(options, language))
        self._request_annotators = dict([*cached.items(), (key, annotators)][-_MAX_REQUEST_ANNOTATOR_SETS:])
        return annotators

    def _load_annotators(self, options: AnnotationOptions, language: str | None) -> AnnotatorSet:
        with self._gate.model_load_lock:
            return AnnotatorSet(options, self._matcher, self._get_runtime(), language, self._generation.translator)

    def _fit(self, annotators: AnnotatorSet) -> None:
        needs_examples = self._catalog and any(field.is_supervised for field in annotators.fields)
        entries = self._catalog.get_loaded_entries() if self._catalog and needs_examples else ()
        annotators.fit([entry.sample for entry in entries], IN_PROCESS)

    def _read_human_inputs(self, entries: Sequence[CatalogEntry]) -> None:
        inputs = find_human_inputs([entry.sample for entry in entries], self.fields, reads_all_columns=True)
        for entry in entries:
            entry.human_inputs = inputs.get(entry.sample.name, {})

    def _annotate_all(self) -> None:
        self._get_annotators()
        entries = sorted(self._catalog.entries if self._catalog else (), key=lambda entry: entry.id)  # As for drafts.
        self.task.status.begin("Annotating", len(entries))
        for batch in batched(entries, _BATCH_SIZE, strict=False):
            self.task.yield_to_requests()
            self.update_entries(batch)
            self.task.status.advance(len(batch))
            self.change_count += 1
