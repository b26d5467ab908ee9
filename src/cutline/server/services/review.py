"""Caption review: edits with optimistic locking, undo, the review queue, and proposals for bulk edits."""

import heapq
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from cutline.annotations.corrections import (
    CorrectionChange,
    CorrectionConflictError,
    build_undo_change,
    find_corrections,
    store_corrections,
)
from cutline.errors import CutlineError
from cutline.media.images import PictureError
from cutline.outputs.fields import list_items
from cutline.server.services.catalog import Catalog, CatalogEntry, NotFoundError, ReviewState
from cutline.server.services.thumbnails import ThumbnailService

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


class Edit(NamedTuple):
    id: str
    revision: int
    """The revision that the edit is based on."""
    text: str | None
    """None withdraws the acceptance."""


class ReviewService:
    def __init__(self, catalog: Catalog, thumbnails: ThumbnailService, restart_drafting: Callable[[], None]) -> None:
        self._catalog, self._thumbnails, self._restart_drafting = catalog, thumbnails, restart_drafting
        self.change_count = 0

    def apply_edits(self, edits: Sequence[Edit]) -> list[CatalogEntry]:
        """Apply the edits atomically. Return their entries, followed by the entries of any copies of the images."""
        self._catalog.get_loaded_entries()
        with self._catalog.lock:
            entries, changes = [self._catalog[edit.id] for edit in edits], []
            for entry, (_, revision, text) in zip(entries, edits, strict=True):
                if revision != entry.revision:
                    raise CorrectionConflictError(
                        f"The caption of {entry.name} has been changed elsewhere since you saw it."
                    )
                if text is not None and not (text := _CONTROL_CHARACTERS.sub("", text).strip()):
                    raise CutlineError(f"The caption of {entry.name} would be empty. Write one, or skip the image.")
                changes.append(CorrectionChange(entry.sample.image, entry.correction, entry.replaced_text, text))
            return self._store_changes(entries, changes)

    def undo_edits(self, revisions: Sequence[tuple[str, int]]) -> list[CatalogEntry]:
        """Revert the edits that created these (id, revision) pairs, and return the entries that changed.

        An undo creates a new revision. Captions that have changed since, and removed images, are skipped.
        """
        self._catalog.get_loaded_entries()
        with self._catalog.lock:
            with suppress(CorrectionConflictError):  # The conflict reloads the corrections, so a retry skips it.
                return self._store_undo_changes(revisions)
            return self._store_undo_changes(revisions)

    def _store_undo_changes(self, revisions: Sequence[tuple[str, int]]) -> list[CatalogEntry]:
        changes: dict[CatalogEntry, CorrectionChange] = {}
        for id, revision in revisions:
            with suppress(NotFoundError, CorrectionConflictError):
                entry = self._catalog[id]
                change = build_undo_change(entry.sample.image, entry.correction, revision)
                original_text = entry.correction and entry.correction.replaced_text
                if original_text not in (None, change.replaced_text, change.text, *entry.sample.texts):
                    # The edit replaced a text that superseded the previous correction, and an export overwrote it.
                    change = change._replace(replaced_text=original_text, text=None)
                changes[entry] = change
        return self._store_changes(list(changes), list(changes.values()))

    def _store_changes(
        self, entries: Sequence[CatalogEntry], changes: Sequence[CorrectionChange]
    ) -> list[CatalogEntry]:
        for entry in entries:
            # Storing a correction decodes the image in this process, so a worker process must have decoded it first.
            try:
                self._catalog.get_image(entry) if entry.draft else self._thumbnails.get_jpeg(self._catalog, entry)
            except PictureError as error:
                raise CutlineError(f"{entry.name}: {error}. Nothing was changed.") from error
        try:
            corrections = store_corrections(changes)
        except CorrectionConflictError:  # Changed by another server, or through an undetected copy of the image.
            for entry, stored in zip(entries, find_corrections([change.image for change in changes]), strict=True):
                entry.set_correction(stored)
            raise
        except PictureError as error:
            raise CutlineError(f"An image is missing or has changed ({error}). Nothing was stored. Rescan.") from error
        for entry, correction in zip(entries, corrections, strict=True):
            entry.set_correction(correction)
        corrections_by_key, edited = {correction.image_key: correction for correction in corrections}, set(entries)
        copies = [
            entry for entry in self._catalog.entries if entry.image_key in corrections_by_key and entry not in edited
        ]
        for entry in copies:
            entry.set_correction(corrections_by_key[entry.image_key or ""])
        self.change_count += 1
        if any(entry.state == "waiting" for entry in entries):
            self._restart_drafting()
        return [*entries, *copies]


RANDOM_SAMPLE_INTERVAL = 5
"""Reviewing only low-confidence captions would bias the training data towards outliers."""


class QueueItem(NamedTuple):
    entry: CatalogEntry
    is_random: bool = False


class ProposedEdit(NamedTuple):
    entry: CatalogEntry
    text: str


def build_queue(
    entries: Sequence[CatalogEntry], state: ReviewState, filter_text: str, seen_ids: Collection[str], count: int
) -> list[QueueItem]:
    """Return the next entries in `state` that match `filter_text`, excluding `seen_ids`.

    Drafts are in ascending order of confidence, interleaved with random ones. Accepted captions are newest first.
    """
    candidates = [entry for entry in entries if entry.state == state and entry.id not in seen_ids]
    if filter_text:
        candidates = [entry for entry in candidates if _matches_filter(entry, filter_text.casefold())]
    if state == "accepted":
        candidates = heapq.nlargest(count, candidates, attrgetter("revision"))
    if state != "draft":
        return list(map(QueueItem, candidates[:count]))
    by_confidence = iter(heapq.nsmallest(count, candidates, lambda entry: (entry.confidence or 0, entry.id)))
    shuffled = iter(heapq.nsmallest(count, candidates, attrgetter("id")))
    selected: dict[CatalogEntry, bool] = {}
    for position in range(len(seen_ids) + 1, len(seen_ids) + 1 + min(count, len(candidates))):
        is_random = position % RANDOM_SAMPLE_INTERVAL == 0
        selected[next(entry for entry in (shuffled if is_random else by_confidence) if entry not in selected)] = (
            is_random
        )
    return [QueueItem(*pair) for pair in selected.items()]


def _matches_filter(entry: CatalogEntry, filter_text: str) -> bool:
    """`FIELD:VALUE` matches a whole keyword or attribute, or part of another field. `FIELD:` matches an empty field.

    Any other text is searched in the name, the caption and the fields.
    """
    name, separator, expected_value = (part.strip() for part in filter_text.partition(":"))
    texts = [entry.text, entry.name]
    for field, value in entry.field_row.annotations.items():
        if field.detail_of:
            continue
        items = [" ".join(item.casefold().split()) for item in list_items(value)]
        if separator and field.name.casefold() == name:
            if not expected_value:
                return not items
            return expected_value in items if field.is_tag else any(expected_value in item for item in items)
        texts += items
    return any(filter_text in text.casefold() for text in texts)


def propose_confident_drafts(entries: Sequence[CatalogEntry], min_confidence: float) -> list[ProposedEdit]:
    """Return the drafts with at least `min_confidence`, in ascending order of confidence."""
    drafts = [entry for entry in entries if entry.state == "draft" and (entry.confidence or 0) >= min_confidence]
    return _deduplicate_proposals(
        ProposedEdit(entry, entry.text) for entry in sorted(drafts, key=lambda entry: entry.confidence or 0)
    )


def propose_replacements(
    entries: Sequence[CatalogEntry], find: str, replacement: str, *, match_case: bool, whole_words: bool, drafts: bool
) -> list[ProposedEdit]:
    """`find` and `replacement` are literal. Drafts are included only with `drafts`, as editing one accepts it."""
    regex = rf"(?<!\w){re.escape(find)}(?!\w)" if whole_words else re.escape(find)
    # A deletion also removes the preceding spaces if they would be doubled or precede punctuation.
    pattern = re.compile(
        regex if replacement else rf"(?<! ) +{regex}(?=[ .,;]|$)|{regex}", 0 if match_case else re.IGNORECASE
    )

    def get_replacement(match: re.Match[str]) -> str:
        is_capitalized = not match_case and find[:1].islower() and match[0][:1].isupper()
        return replacement[:1].upper() + replacement[1:] if is_capitalized else replacement

    def build_proposal(entry: CatalogEntry) -> ProposedEdit:
        text, count = pattern.subn(get_replacement, entry.text)
        return ProposedEdit(entry, text.strip() if count and not replacement else text)

    proposals = (
        build_proposal(entry) for entry in entries if entry.human_sample.texts or (drafts and entry.state == "draft")
    )
    return _deduplicate_proposals(
        proposal for proposal in proposals if proposal.text.strip() and proposal.text != proposal.entry.text
    )


def _deduplicate_proposals(proposals: Iterable[ProposedEdit]) -> list[ProposedEdit]:
    """Keep one proposal per image key, because copies of an image share one correction."""
    return list({proposal.entry.image_key or proposal.entry.id: proposal for proposal in proposals}.values())
