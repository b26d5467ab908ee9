"""Generates and caches draft captions in the background for images that have no text."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import numpy as np

from cutline.api.caption.preset import read_preset_fields
from cutline.api.caption.template import CaptionTemplate
from cutline.media.images import DECODING_VERSION, PictureError, try_compute_content_key
from cutline.outputs.result import Caption
from cutline.progress import TaskStatus, capture_progress
from cutline.server.services.background import BackgroundTask, PriorityGate
from cutline.server.services.catalog import Catalog, CatalogEntry
from cutline.server.services.fields import FieldService
from cutline.server.services.model_pool import ModelPool, Selection
from cutline.storage.cache import compute_cache_key
from cutline.vision.store import ArrayCache

if TYPE_CHECKING:
    from cutline.api.caption.generator import CaptionGenerator

_TARGET_BATCH_SECONDS = 2.0  # A request waits for at most one batch.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 128
_CACHE_VERSION = 2
_CACHED_ATTRIBUTES = ("caption", "confidence", "doubt", "doubtful_phrase", "alternatives", "image_key", "language")


class DraftService:
    def __init__(self, catalog: Catalog | None, models: ModelPool, gate: PriorityGate, fields: FieldService) -> None:
        self._catalog, self._models, self._fields = catalog, models, fields
        self.task = BackgroundTask("Loading the model", self._draft_all, gate)
        self.change_count, self._switch_lock = 0, threading.RLock()
        self._cache: _DraftCache | None = None
        """The current selection's drafts. None until its model has loaded."""

    def switch_model(self, model_id: str) -> None:
        with self._switch_lock:
            self._apply_selection(self._models.selection._replace(reference=self._models[model_id]))

    def switch_preset(self, preset: str | None, prompt: str | None) -> None:
        self._fields.validate_prompt(prompt)
        with self._switch_lock:
            selection = Selection(self._models.current, None if preset == self._models.preset_name else preset, prompt)
            if selection != self._models.selection:
                self._apply_selection(selection)

    def _apply_selection(self, selection: Selection) -> None:
        """Discard the drafts and regenerate them with `selection`. Human captions are unaffected."""
        self._models.save_selection(selection)
        self._cache = None
        for entry in self._catalog.entries if self._catalog else ():
            entry.draft = entry.error = None
            entry.prefers_exported_draft = not selection.replaces_exported_drafts
        self.change_count += 1
        self.task.start()

    def refresh_model(self) -> None:
        """If the current model's directory was replaced, switch to the new model; if deleted, to the base model."""
        with self._switch_lock:
            references = {reference.id: reference for reference in self._models.list_models()}
            if (reference := references.get(self._models.current.id, self._models.base)) != self._models.current:
                self.switch_model(reference.id)

    @contextmanager
    def acquire_generator(self, selection: Selection) -> Iterator[CaptionGenerator]:
        options = self._models.get_draft_options(selection)
        template = self._fields.create_template(cast(str | None, options.prompt))
        with self._models.acquire_model(selection.reference, selection.preset) as model:
            yield model.create_generator(options, template=template)

    def update_drafts(self, entries: Sequence[CatalogEntry]) -> None:
        captions = self.get_captions(selection := self._models.selection, entries)
        with self._switch_lock:
            if selection == self._models.selection:
                for entry, caption in zip(entries, captions, strict=True):
                    entry.draft, entry.error = None if caption.error else caption, caption.error
                self.change_count += 1

    def restore_drafts(self) -> None:
        """Give waiting entries their cached drafts. It does not acquire the model, which a batch may be using."""
        for entry in self._catalog.entries if self._catalog else ():
            with self._switch_lock:
                entry.prefers_exported_draft = not self._models.selection.replaces_exported_drafts
                if self._cache and entry.state == "waiting":
                    entry.draft = self._cache.get(entry) or entry.draft
        self.change_count += 1

    def get_captions(self, selection: Selection, entries: Sequence[CatalogEntry]) -> list[Caption]:
        """Return the caption that `selection` gives each entry, from the cache where possible."""
        with self.acquire_generator(selection) as generator:
            return self._generate_captions(generator, entries)

    def _generate_captions(self, generator: CaptionGenerator, entries: Sequence[CatalogEntry]) -> list[Caption]:
        assert self._catalog
        cache = _DraftCache(generator, self._fields.options.ocr)
        if cache.needs_annotations:
            self._fields.compute_missing_fields(entries)  # The cache keys depend on them.
        captions, keys = dict[CatalogEntry, Caption](), dict[CatalogEntry, str]()
        for entry in entries:
            try:
                self._catalog.get_image(entry)
            except PictureError as error:
                captions[entry] = Caption(entry.sample.name, "", 0.0, entry.sample.id, str(error))
                continue
            if cached := cache.get(entry):
                captions[entry] = cached
                continue
            key, content_key = cache.compute_key(entry), try_compute_content_key(entry.sample.image)
            if generator.reuses_results and isinstance(content_key, str) and (cached := cache.get(entry, content_key)):
                captions[entry] = cached
                cache.put(key, cached)
            else:
                keys[entry] = key
        with capture_progress(TaskStatus()):
            generated = generator.generate_captions(self._fields.prepare_samples(list(keys), cache.needs_annotations))
        for (entry, key), caption in zip(keys.items(), generated, strict=True):
            captions[entry] = caption
            if not caption.error:
                cache.put(key, caption)
                cache.put(cache.compute_key(entry, caption.image_key), caption)  # For copies of the image.
        return [captions[entry] for entry in entries]

    def _draft_all(self) -> None:
        with self.acquire_generator(selection := self._models.selection) as generator:
            cache = _DraftCache(generator, self._fields.options.ocr)
        with self._switch_lock:
            if selection != self._models.selection:
                return  # The task has been restarted.
            self._cache = cache
        if not (self._catalog and self._catalog.has_texts):
            return
        self.restore_drafts()
        # Ids are hashes, so the drafts at any point are a random sample of the collection.
        pending = sorted(
            (entry for entry in self._catalog.entries if entry.state == "waiting"), key=lambda entry: entry.id
        )
        self.task.status.begin("Drafting", len(pending))
        batch_size = min_batch_size = max(_MIN_BATCH_SIZE, generator.model.backend.concurrency)
        while pending:
            self.task.yield_to_requests()
            start_time, batch, pending = time.monotonic(), pending[:batch_size], pending[batch_size:]
            self.update_drafts([entry for entry in batch if entry.state == "waiting"])
            self.task.status.advance(len(batch))
            target_size = round(batch_size * _TARGET_BATCH_SECONDS / max(time.monotonic() - start_time, 0.01))
            batch_size = max(min_batch_size, min(target_size, 2 * batch_size, _MAX_BATCH_SIZE))


class _DraftCache:
    """One generator's drafts on disk."""

    def __init__(self, generator: CaptionGenerator, reads_text: bool) -> None:
        settings = generator.settings, generator.prompt, str(generator.model.runtime), reads_text
        self._arrays = ArrayCache("drafts", compute_cache_key(settings, DECODING_VERSION, _CACHE_VERSION), np.uint8)
        self._preset = generator.runner.preset if generator.runner else None  # The runner would keep the model loaded.
        self._template = generator.template or CaptionTemplate()
        self.needs_annotations = bool(self._template.find_annotation_names(self._template.get_prompts()))
        """Whether the prompt names an annotator's field."""

    def compute_key(self, entry: CatalogEntry, content_key: str | None = None) -> str:
        """The key includes the fields that the prompt or the preset reads, such as a product's title.

        With `content_key`, it is the same for all copies of the image.
        """
        image_key = content_key or entry.fingerprint
        if self._template.prompt:
            sample = entry.annotated_sample if self.needs_annotations else entry.sample
            return compute_cache_key(image_key, self._template.render_prompt(sample))
        if self._preset and (entry.sample.fields or content_key):
            return compute_cache_key(image_key, sorted(read_preset_fields(self._preset, entry.sample).items()))
        return image_key

    def get(self, entry: CatalogEntry, content_key: str | None = None) -> Caption | None:
        if self.needs_annotations and entry.computed_fields is None:
            return None
        if (content := self._arrays.get(self.compute_key(entry, content_key))) is None:
            return None
        values = json.loads(content.tobytes())
        values["alternatives"] = tuple(values["alternatives"])
        return Caption(image=entry.sample.name, id=entry.sample.id, **values)

    def put(self, key: str, caption: Caption) -> None:
        values = {name: getattr(caption, name) for name in _CACHED_ATTRIBUTES}
        self._arrays.put(key, np.frombuffer(json.dumps(values, default=float).encode(), np.uint8))
