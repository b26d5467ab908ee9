"""The objects that each scored image contains, and the CHAIR metrics of captions against them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cutline.api.score.inputs import (
    Diagnostics,
    create_sample_lookup,
    format_names,
    format_sample_label,
    load_samples,
)
from cutline.datasets.instances import read_instance_labels
from cutline.datasets.labels import parse_label_phrases
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.metrics.chair import ObjectMatcher, compute_chair, get_coco_classes
from cutline.metrics.statistics import MetricStatistics
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import parse_user_path

type ObjectSource = str | Path | Mapping[Any, Sequence[str]]
"""A COCO instance file, or a mapping from an image's id or name to the categories of its objects."""


class ObjectScorer:
    """Scores captions that are keyed like `samples`. Without a `source`, only the references name the objects."""

    def __init__(self, source: ObjectSource | None, samples: Mapping[int, Sample]) -> None:
        categories, labels = load_object_labels(source, list(samples.values()))
        self._matcher = ObjectMatcher(categories)
        self._objects = {
            index: image_labels.union(*map(self._matcher.find_mentions, sample.texts))
            for (index, sample), image_labels in zip(samples.items(), labels, strict=True)
        }
        digest = compute_cache_key(sorted(categories), sorted(map(sorted, labels)))[:8]
        self.signature = "objects:references" if source is None else f"objects:{len(categories)}/{digest}"

    def compute_metrics(self, captions: Mapping[int, str]) -> dict[str, MetricStatistics]:
        mentions = list(map(self._matcher.find_mentions, captions.values()))
        return compute_chair(mentions, [self._objects[index] for index in captions])

    def compare_objects(self, index: int, caption: str) -> dict[str, list[str]]:
        """Return the categories that `caption` mentions correctly, mentions although they are absent, and omits."""
        mentioned, present = set(self._matcher.find_mentions(caption)), self._objects[index]
        groups = {"correct": mentioned & present, "hallucinated": mentioned - present, "omitted": present - mentioned}
        return {name: sorted(categories) for name, categories in groups.items()}


def load_object_labels(source: ObjectSource | None, samples: Sequence[Sample]) -> tuple[set[str], list[set[str]]]:
    """Return all categories, and the annotated categories of each sample. Raise an error if a sample has no entry."""
    if source is None:
        return set(get_coco_classes()), [set() for _ in samples]
    categories: Collection[str]
    if isinstance(source, str | Path):
        categories, entries = read_instance_labels(parse_user_path(source))
    elif isinstance(source, Mapping):
        entries = list(load_samples(source, DataOptions(), Diagnostics()))
        categories = {*get_coco_classes(), *(label for entry in entries for label in entry.texts)}
    else:
        raise CutlineError(f"Pass {format_parameter('objects')} as a file or a mapping, not a {type(source).__name__}.")
    # Labels with the same phrases, such as "Teddy_Bear" and "teddy bear", are one category.
    names = {label: name for label in categories if (name := ", ".join(parse_label_phrases(label)))}
    matches = list(map(create_sample_lookup(entries), samples))
    if unmatched := [format_sample_label(s) for s, indices in zip(samples, matches, strict=True) if len(indices) != 1]:
        raise CutlineError(
            f"{format_parameter('objects')} has no entry, or several, for {format_names(unmatched)}. Its images are "
            f"{format_names(list(map(format_sample_label, entries)))}. It must list every scored image by id or name."
        )
    labels = [{names[label] for label in entries[index].texts if label in names} for (index,) in matches]
    return set(names.values()), labels
