"""Blind rating: shuffled captions under opaque tokens that hide their source, and statistics over the ratings."""

import re
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from cutline.annotations.ratings import CRITERIA, SCORES, Rating, find_ratings, normalize_rater, store_ratings
from cutline.datasets.tables.spreadsheets import format_csv_line
from cutline.errors import CutlineError
from cutline.media.images import PictureError, compute_content_key
from cutline.metrics.agreement import compute_ordinal_alpha
from cutline.metrics.statistics import MetricStatistics, compute_bootstrap_scores, compute_confidence_interval
from cutline.server.services.background import ConflictError
from cutline.server.services.catalog import Catalog, CatalogEntry, NotFoundError
from cutline.server.services.drafting import DraftService
from cutline.server.services.model_pool import ModelPool, ModelReference, Selection, get_model_label
from cutline.storage.cache import compute_cache_key
from cutline.text.truncation import truncate_text

if TYPE_CHECKING:
    from cutline.api.caption.generator import CaptionGenerator

HUMAN_SYSTEM_ID = "human"
"""The system id that selects the human and accepted captions."""
_IMAGES_PER_BATCH = 8
_MAX_LABEL_PROMPT_CHARACTERS = 40
_LOOKAHEAD_IMAGE_COUNT = 200  # Checking an image may read its file, so later ones are assumed to need rating.

type Scores = Mapping[str, int]


class RatingItem(NamedTuple):
    entry: CatalogEntry
    image_key: str
    caption: str
    models: tuple[str, ...]
    """Every model that generated exactly this caption."""
    rater: str
    compared_models: frozenset[str]


@dataclass(frozen=True)
class ClientItem:
    """What the rater's browser receives of a `RatingItem`."""

    token: str
    caption: str
    scores: Scores | None


@dataclass(frozen=True)
class RatingBatch:
    rated_items: list[ClientItem]
    """What the rater has rated of the selected systems, oldest first."""
    items: list[ClientItem]
    """The next items to rate."""
    later_count: int
    """An upper bound on the number of items after `items`."""
    excluded_image_count: int
    """The number of images that the rater has seen without one of the selected systems."""


class RatingService:
    def __init__(self, catalog: Catalog, models: ModelPool, drafting: DraftService) -> None:
        self._catalog, self._models, self._drafting = catalog, models, drafting
        self._items_by_token: dict[str, RatingItem] = {}
        self._keys_by_fingerprint: dict[str, str] = {}
        self._token_secret, self._save_lock = secrets.token_hex(16), threading.Lock()

    def build_batch(self, rater: str, systems: Sequence[str]) -> RatingBatch:
        """All raters get the images in the same order, except the selected models' training images.

        An image that the rater has seen without one of `systems` is excluded: its unseen caption would not be blind.
        """
        selections = {
            system: self._models.selection._replace(reference=self._models[system])
            for system in systems
            if system != HUMAN_SYSTEM_ID
        }
        names, train_keys = self._resolve_systems(systems, selections)
        compared_models, ratings = frozenset(names.values()), self._list_rater_ratings(rater)
        rated = {(rating.image_key, rating.model) for rating in ratings}

        def get_unrated_models(image_key: str) -> list[str]:
            return [model for model in compared_models if (image_key, model) not in rated]

        seen_keys = {rating.image_key for rating in ratings if not compared_models <= rating.compared_models}
        excluded_keys = set(filter(get_unrated_models, seen_keys - train_keys))
        skipped_keys = train_keys | excluded_keys
        entries = sorted(self._catalog.get_loaded_entries(), key=lambda entry: entry.id)
        unchecked = (entry for entry in entries if entry.human_sample.texts or HUMAN_SYSTEM_ID not in names)
        pending: dict[str, CatalogEntry] = {}
        for entry in unchecked:
            if (
                (image_key := self._get_image_key(entry))
                and image_key not in skipped_keys
                and get_unrated_models(image_key)
            ):
                pending.setdefault(image_key, entry)
            if len(pending) == _LOOKAHEAD_IMAGE_COUNT:
                break

        items: list[ClientItem] = []
        for image_keys in batched(list(pending), _IMAGES_PER_BATCH, strict=False):
            batch = [pending.pop(image_key) for image_key in image_keys]
            texts = {name: self._get_captions(selections.get(system), batch) for system, name in names.items()}
            for index, (image_key, entry) in enumerate(zip(image_keys, batch, strict=True)):
                models_by_text = defaultdict(list)
                for model in get_unrated_models(image_key):
                    models_by_text[texts[model][index]].append(model)
                if all(captions[index] for captions in texts.values()):
                    image_items = (
                        self._register_item(RatingItem(entry, image_key, text, tuple(models), rater, compared_models))
                        for text, models in models_by_text.items()
                    )
                    # An image's captions are consecutive, so that stopping leaves at most one image incomplete.
                    # Tokens are keyed hashes, so sorting by token is a shuffle that is the same after a page reload.
                    items += sorted(image_items, key=lambda item: item.token)
            if items:
                break
        later_count = sum(len(get_unrated_models(key)) for key in pending) + len(names) * sum(1 for _ in unchecked)
        return RatingBatch(self._build_rated_items(ratings, compared_models), items, later_count, len(excluded_keys))

    def __getitem__(self, token: str) -> RatingItem:
        if item := self._items_by_token.get(token):
            return item
        raise NotFoundError("The server has restarted. Reload the page; your earlier ratings are saved.")

    def save_scores(self, token: str, scores: Scores, base_scores: Scores | None) -> None:
        """`base_scores` are the stored scores that the rater was shown, for optimistic concurrency control."""
        if set(scores) != set(CRITERIA) or not all(score in SCORES for score in scores.values()):
            raise CutlineError(f"Give each of these a score from 1 to 5: {', '.join(CRITERIA)}.")
        entry, image_key, caption, models, rater, compared_models = self[token]
        with self._save_lock:
            stored_scores = {
                rating.criterion: rating.score
                for rating in self._list_rater_ratings(rater)
                if (rating.image_key, rating.caption) == (image_key, caption) and rating.model in models
            }
            if stored_scores not in ({}, base_scores, scores):
                raise ConflictError("You have rated this caption differently in another tab.")
            rows = (
                Rating(entry.name, image_key, model, caption, rater, criterion, score, compared_models)
                for model in models
                for criterion, score in scores.items()
            )
            store_ratings(self._catalog.path, rows)

    def list_ratings(self) -> list[Rating]:
        entries_by_name = {entry.name: entry for entry in self._catalog.entries}
        has_image = cache(
            lambda name, image_key: name in entries_by_name and self._get_image_key(entries_by_name[name]) == image_key
        )
        return find_ratings(self._catalog.path, has_image)

    def _list_rater_ratings(self, rater: str) -> list[Rating]:
        rater_key = normalize_rater(rater)
        return [rating for rating in self.list_ratings() if rating.rater_key == rater_key]

    def _build_rated_items(self, ratings: Sequence[Rating], compared_models: frozenset[str]) -> list[ClientItem]:
        entries_by_name, items = {entry.name: entry for entry in self._catalog.entries}, []
        for group in _group_ratings(ratings, lambda rating: (rating.image_key, rating.caption)).values():
            latest, models = group[-1], {rating.model for rating in group}
            entry = entries_by_name.get(latest.name)
            if entry and compared_models <= latest.compared_models and models & compared_models:
                item = RatingItem(
                    entry, latest.image_key, latest.caption, tuple(models), latest.rater, latest.compared_models
                )
                items.append(self._register_item(item, {rating.criterion: rating.score for rating in group}))
        return items

    def _register_item(self, item: RatingItem, scores: Scores | None = None) -> ClientItem:
        """Equal items get the same token, so repeated requests do not accumulate tokens."""
        fields = (
            item.image_key,
            item.caption,
            sorted(item.models),
            normalize_rater(item.rater),
            sorted(item.compared_models),
        )
        self._items_by_token[token := compute_cache_key(self._token_secret, fields)] = item
        return ClientItem(token, item.caption, scores)

    def _resolve_systems(
        self, systems: Sequence[str], selections: Mapping[str, Selection]
    ) -> tuple[dict[str, str], set[str]]:
        """Return each system's stored name, and the keys of the images that any of them was trained on."""
        names, train_keys = dict[str, str](), set[str]()
        for system in systems:
            if system == HUMAN_SYSTEM_ID:
                names[system] = "Human captions"
                continue
            with self._drafting.acquire_generator(selections[system]) as generator:
                names[system] = self._format_system_name(generator, selections[system].reference)
                splits = generator.model.backend.image_splits
                train_keys |= {image_key for image_key, split in splits.items() if split == "train"}
        return names, train_keys

    def _format_system_name(self, generator: CaptionGenerator, reference: ModelReference) -> str:
        """Return the key of a system's stored ratings, which differs for each model, preset, prompt and language.

        The label `Default model` is never used, because ratings from 0.1.0 have it for SmolVLM-256M.
        """
        model, options, runner = generator.model, generator.options, generator.runner
        label = reference.label if reference.label != get_model_label(None) else Path(model.name).name
        details = (
            runner and self._models.get_preset_label(options.preset),
            generator.prompt and f"“{truncate_text(generator.prompt, _MAX_LABEL_PROMPT_CHARACTERS)}”",
            options.max_words and f"{options.max_words} words",
            options.language,
        )
        if not any(details):
            return f"{label} ({model.backend.fingerprint[-6:]})"
        settings = model.backend.fingerprint, runner and runner.settings, generator.prompt
        return f"{', '.join([label, *map(str, filter(None, details))])} ({compute_cache_key(settings)[:6]})"

    def _get_captions(self, selection: Selection | None, entries: Sequence[CatalogEntry]) -> list[str]:
        """None selects the human captions."""
        if selection is None:
            return [entry.text for entry in entries]
        return [caption.caption for caption in self._drafting.get_captions(selection, entries)]

    def _get_image_key(self, entry: CatalogEntry) -> str | None:
        if entry.draft:
            return entry.draft.image_key
        if (fingerprint := entry.fingerprint) not in self._keys_by_fingerprint:
            with suppress(PictureError):
                self._keys_by_fingerprint[fingerprint] = compute_content_key(self._catalog.get_image(entry))
        return self._keys_by_fingerprint.get(fingerprint)


@dataclass(frozen=True)
class MeanScore:
    mean: float
    interval: tuple[float, float] | None
    """The 95% bootstrap interval over images; None for a single image."""


@dataclass(frozen=True)
class Comparison:
    """The means of models that were rated together, over the same images and raters."""

    image_count: int
    means: dict[str, dict[str, MeanScore]]
    """By model label, then by criterion."""


@dataclass(frozen=True)
class RatingSummary:
    comparisons: list[Comparison]
    """One for each selection of models, the latest first."""
    rater_count: int
    agreement: dict[str, float | None]
    """Krippendorff's ordinal alpha for each criterion."""
    shared_caption_count: int
    """The number of captions with more than one rater, from which `agreement` is computed."""


def summarize_ratings(ratings: Sequence[Rating]) -> RatingSummary:
    units: dict[str, dict[tuple[str, str], dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for rating in ratings:
        units[rating.criterion][rating.image_key, rating.caption][rating.rater_key] = rating.score
    labels = _get_model_labels({rating.model for rating in ratings})
    groups = _group_ratings(ratings, lambda rating: (rating.rater_key, rating.image_key)).values()
    comparisons = []
    for models in dict.fromkeys(rating.compared_models for rating in reversed(ratings)):
        complete_groups = (group for group in groups if models <= {rating.model for rating in group})
        if selected := [rating for group in complete_groups for rating in group if rating.model in models]:
            by_model = _group_ratings(selected, lambda rating: rating.model)
            means = {labels[model]: _compute_means(by_model[model]) for model in sorted(models)}
            comparisons.append(Comparison(len({rating.image_key for rating in selected}), means))
    return RatingSummary(
        comparisons,
        len({rating.rater_key for rating in ratings}),
        {name: compute_ordinal_alpha(list(unit.values()) for unit in units[name].values()) for name in CRITERIA},
        sum(len(unit) > 1 for unit in units[CRITERIA[0]].values()),
    )


def _compute_means(ratings: Sequence[Rating]) -> dict[str, MeanScore]:
    """Return the mean for each criterion. Each image counts once, with the mean of its raters' scores."""
    means = {}
    for criterion, criterion_ratings in _group_ratings(ratings, lambda rating: rating.criterion).items():
        groups = _group_ratings(criterion_ratings, lambda rating: rating.image_key).values()
        statistics = MetricStatistics.from_image_scores([fmean(rating.score for rating in group) for group in groups])
        interval = (
            compute_confidence_interval(compute_bootstrap_scores({"": statistics})[""]) if len(groups) > 1 else None
        )
        means[criterion] = MeanScore(statistics.corpus_score, interval)
    return means


def _get_model_labels(models: Iterable[str]) -> dict[str, str]:
    """Remove the fingerprint from each stored model name, unless two models would then have the same label."""
    labels = {model: re.sub(r" \([^()]+\)$", "", model) for model in models}
    counts = Counter(labels.values())
    return {model: label if counts[label] == 1 else model for model, label in labels.items()}


def _group_ratings[K: Hashable](ratings: Iterable[Rating], get_key: Callable[[Rating], K]) -> dict[K, list[Rating]]:
    groups = defaultdict(list)
    for rating in ratings:
        groups[get_key(rating)].append(rating)
    return groups


def format_ratings_csv(ratings: Sequence[Rating]) -> bytes:
    """Return a CSV file with one row per image, model and rater. Excel needs the byte order mark to read UTF-8."""
    raters = {rating.rater_key: rating.rater for rating in reversed(ratings)}
    rows: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for rating in ratings:
        rows[rating.name, rating.model, rating.caption, raters[rating.rater_key]][rating.criterion] = rating.score
    lines = [",".join(("image", "model", "caption", "rater", *CRITERIA))]
    lines += (
        ",".join([format_csv_line(cells), *(str(scores[name]) for name in CRITERIA)]) for cells, scores in rows.items()
    )
    return "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig")
