"""`caption --attribute`: chooses one value for each named field, from a list or from the rows where it is filled."""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from cutline.annotators.base import AnnotationOptions, Annotator, Examples
from cutline.datasets.labels import singularize_phrase
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.media.failures import map_each_success, track_successes
from cutline.media.images import PictureError
from cutline.models.dual_encoder.classifier import FewShotClassifier
from cutline.models.dual_encoder.embedder import ImageTextEmbedder, l2_normalize, normalize_text
from cutline.outputs.fields import KEYWORDS, FieldValue, OutputField
from cutline.progress import escape_control_characters, log_info, log_warning
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.vision.backbone import EncoderConfig
from cutline.vision.concepts.vocabulary import load_vocabulary
from cutline.vision.store import ImageFeatures

MAX_ATTRIBUTE_COUNT, MAX_VALUE_COUNT, MAX_TEXT_LENGTH = 100, 1000, 200
MIN_CONFIDENCE = 0.4
_MAX_EXAMPLE_COUNT = 10_000  # For each attribute, divided equally among its values.
_TEMPLATES = ("{value} {name}", "the {name} is {value}.")
_COLORS = ("black", "blue", "brown", "gray", "green", "orange", "pink", "purple", "red", "white", "yellow")
_VERSION = 2  # Increment when a change to the classifier or the templates alters the results.


class AttributeAnnotator(Annotator):
    """Each attribute adds two fields: its value, which is empty below `MIN_CONFIDENCE`, and that confidence."""

    def __init__(self, attributes: Mapping[str, Sequence[str]], embedder: ImageTextEmbedder) -> None:
        """`attributes` is the result of `parse_attributes`."""
        self._listed_values, self._embedder = attributes, embedder
        self._classifiers: list[tuple[Sequence[str], FewShotClassifier]] = []
        self.fields = [
            field
            for name in attributes
            for field in (
                OutputField(name, str, KEYWORDS.xmp_property, is_supervised=True),
                OutputField(f"{name}_confidence", float, detail_of=name),
            )
        ]

    @classmethod
    def from_options(cls, options: AnnotationOptions, model: str | None, runtime: RuntimeConfig) -> Self | None:
        if not options.attribute:
            return None
        return cls(parse_attributes(options.attribute), ImageTextEmbedder(EncoderConfig(), runtime))

    def fit(self, examples: Examples, executor: Executor) -> None:
        # All attributes are validated before any image is encoded.
        values_by_name = {name: self._resolve_values(name, examples.get(name, ())) for name in self._listed_values}
        classifiers, fingerprint_parts = [], []
        for name, values in values_by_name.items():
            labeled_samples = _select_examples(values, examples.get(name, ()))
            labeled_features = self._embed_examples(name, labeled_samples, executor)
            embeddings = np.array([features.pooled for features, _ in labeled_features])
            other_values = _list_other_values(values, is_listed=bool(self._listed_values[name]))
            classifier = FewShotClassifier(
                self._embed_values(name, values),
                l2_normalize(embeddings.reshape(-1, self._embedder.embedding_size)),
                np.array([label for _, label in labeled_features]),
                self._embed_values(name, other_values) if other_values else None,
            )
            classifiers.append((values, classifier))
            fingerprint_parts.append([name, values, sorted((item.key, label) for item, label in labeled_features)])
        self._classifiers = classifiers
        self.fingerprint = compute_cache_key(fingerprint_parts, self._embedder.store.key, _VERSION)

    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Sequence[FieldValue] | PictureError]:
        results = self._embedder.embed_images((sample.image for sample in samples), executor)
        return map_each_success(self._predict_values, results)

    def _predict_values(self, features: ImageFeatures) -> list[FieldValue]:
        row: list[FieldValue] = []
        for values, classifier in self._classifiers:
            probabilities = classifier.predict_probabilities(l2_normalize(features.pooled))
            confidence = round(float(probabilities.max()), 4)
            row += [values[int(probabilities.argmax())] if confidence >= MIN_CONFIDENCE else "", confidence]
        return row

    def _resolve_values(self, name: str, examples: Sequence[tuple[Sample, FieldValue]]) -> Sequence[str]:
        """Return the listed values, or else those of the column. Both get the column's most frequent spelling."""
        cell_counts = Counter(str(cell) for _, cell in examples)
        values = sorted(_deduplicate_values(sorted(cell_counts, key=lambda cell: (-cell_counts[cell], cell))))
        if listed_values := self._listed_values[name]:
            spellings = {normalize_text(value): value for value in values}
            return [spellings.get(normalize_text(value), value) for value in listed_values]
        if len(values) < 2:
            state = f"has only {values[0]!r}" if values else "is missing or has no human values"
            advice = (
                f"For several attributes, give {format_parameter('attribute')} each name separately."
                if "," in name and not values
                else "Fill some rows of that column with at least two different values, or list them: "
                f"{format_parameter('attribute', f'{name}=A,B,C')}."
            )
            raise CutlineError(
                f"{format_parameter('attribute', name)} takes its values from the column {name!r}, which {state}. "
                + advice
            )
        _check_limits(f"The column {name!r}", values)
        return values

    def _embed_values(self, name: str, values: Sequence[str]) -> Array:
        texts = [
            template.format(name=name, value=value).replace("_", " ") for value in values for template in _TEMPLATES
        ]
        return l2_normalize(self._embedder.embed_texts(texts).reshape(len(values), len(_TEMPLATES), -1).mean(1))

    def _embed_examples(
        self, name: str, labeled_samples: Sequence[tuple[Sample, int]], executor: Executor
    ) -> list[tuple[ImageFeatures, int]]:
        if not labeled_samples:
            return []

        def warn_unreadable(item: tuple[Sample, int], error: PictureError) -> None:
            log_warning(escape_control_characters(f"{item[0].name} is not used as an example of {name}: {error}"))

        log_info(escape_control_characters(f"Learning {name} from {len(labeled_samples):,} examples."))
        results = self._embedder.embed_images((sample.image for sample, _ in labeled_samples), executor)
        return [
            (features._replace(tokens=features.tokens[:0].copy()), label)
            for (_, label), features in track_successes("Encoding examples", labeled_samples, results, warn_unreadable)
        ]


def parse_attributes(option: str | Sequence[str] | Mapping[str, Sequence[str] | None]) -> dict[str, list[str]]:
    """Return the listed values of each attribute by its name. They are empty if they are to be learned."""
    flag = format_parameter("attribute")
    attributes: dict[str, list[str]] = {}
    entries = (
        list(option.items())
        if isinstance(option, Mapping)
        else [_split_entry(entry) for entry in ([option] if isinstance(option, str) else option)]
    )
    if len(entries) > MAX_ATTRIBUTE_COUNT:
        raise CutlineError(f"{flag} can add at most {MAX_ATTRIBUTE_COUNT} fields, not {len(entries):,}.")
    for raw_name, listed_values in entries:
        name = str(raw_name).strip()
        if not (name.isprintable() and any(map(str.isalnum, name)) and len(name) <= MAX_TEXT_LENGTH):
            raise CutlineError(
                f"{flag} takes NAME or NAME=A,B,C, where NAME is a column name, not {name[:MAX_TEXT_LENGTH]!r}."
            )
        if name in attributes:
            raise CutlineError(f"{flag} names {name!r} twice. List all of its values in one place.")
        items = listed_values.split(",") if isinstance(listed_values, str) else listed_values or ()
        values = attributes[name] = _deduplicate_values(str(item).strip() for item in items)
        if listed_values is not None and len(values) < 2:
            raise CutlineError(
                f"{flag} needs at least two different values for {name!r}, separated by commas, and got {values}. "
                "Give the name alone to learn the values from the filled rows."
            )
        _check_limits(f"{flag} {name!r}", values)
    return attributes


def _split_entry(entry: str) -> tuple[str, str | None]:
    name, separator, values = str(entry).partition("=")
    return name, values if separator else None


def _deduplicate_values(values: Iterable[str]) -> list[str]:
    """Return the non-empty values that differ in more than case and spacing, each in its first spelling."""
    spellings: dict[str, str] = {}
    for value in filter(None, values):
        spellings.setdefault(normalize_text(value), value)
    return list(spellings.values())


def _check_limits(source: str, values: Sequence[str]) -> None:
    max_length = max(map(len, values), default=0)
    if len(values) > MAX_VALUE_COUNT or max_length > MAX_TEXT_LENGTH:
        raise CutlineError(
            f"{source} has {len(values):,} different values of up to {max_length:,} characters. An attribute can "
            f"have {MAX_VALUE_COUNT:,} values of up to {MAX_TEXT_LENGTH} characters."
        )


def _select_examples(values: Sequence[str], examples: Sequence[tuple[Sample, FieldValue]]) -> list[tuple[Sample, int]]:
    """Return the examples of `values` with their indices. A frequent value gets a fixed pseudo-random subset."""
    samples_by_value: dict[str, list[Sample]] = {normalize_text(value): [] for value in values}
    for sample, cell in examples:
        samples_by_value.get(normalize_text(str(cell)), []).append(sample)
    max_count = _MAX_EXAMPLE_COUNT // len(values)
    return [
        (sample, label)
        for label, samples in enumerate(samples_by_value.values())
        for sample in sorted(samples, key=lambda sample: compute_cache_key(sample.name))[:max_count]
    ]


def _list_other_values(values: Sequence[str], is_listed: bool) -> list[str]:
    """Return the texts that compete with `values`. An image that matches one of them better gets no value.

    Unlike a list, the filled rows may lack a color that the other rows need.
    """
    value_words = [set(re.findall(r"\w+", normalize_text(value).replace("grey", "gray"))) for value in values]
    if 2 * sum(not words.isdisjoint(_COLORS) for words in value_words) > len(values):
        return [] if is_listed else [color for color in _COLORS if not any(color in words for words in value_words)]
    return ["other"] if _are_object_names(values) else []


def _are_object_names(values: Sequence[str]) -> bool:
    """Whether most `values` name kinds of object. Unlike a color or a style, none of those may apply to an image."""
    object_names = {
        singularize_phrase(concept.name.lower())
        for concept in load_vocabulary()
        if concept.facet == "object" and not concept.is_background
    }
    return 2 * sum(singularize_phrase(normalize_text(value)) in object_names for value in values) > len(values)
