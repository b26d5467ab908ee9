"""Selects the samples that `evaluate` scores."""

from collections.abc import Mapping
from typing import NamedTuple

from cutline.api.inputs import select_split
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import assign_splits
from cutline.errors import CutlineError, format_parameter
from cutline.media.images import try_compute_content_key
from cutline.progress import escape_control_characters, log_info
from cutline.training.selection import shuffle_samples


class EvaluationSamples(NamedTuple):
    scored: list[Sample]
    train: list[Sample]
    """The training split, in which copied captions are counted. No splits are assigned for `all`."""


def select_evaluation_samples(
    dataset: Dataset, split: str, limit: int | None, training_splits: Mapping[str, str]
) -> EvaluationSamples:
    """`training_splits` maps the content key of each image in the model's training data to its split."""
    if not any(sample.texts for sample in dataset.samples):
        raise CutlineError("No image has a caption to score against. `cutline inspect` shows how the data was read.")
    all_samples = dataset.samples if split == "all" else assign_splits(dataset.samples)
    samples = [sample for sample in select_split(all_samples, split) if sample.texts]
    user_split_names = {sample.name for sample in dataset.samples if sample.split}
    if samples and split != "all" and not user_split_names:
        log_info(
            f"The data has no splits, so a fixed {len(samples):,} of its images are scored. "
            f"{format_parameter('split', 'all')} scores all of them."
        )
    samples = _exclude_training_images(samples, training_splits, user_split_names)
    train = [sample for sample in all_samples if sample.split == "train"]
    return EvaluationSamples(samples if limit is None else shuffle_samples(samples, 0)[:limit], train)


def _exclude_training_images(
    samples: list[Sample], training_splits: Mapping[str, str], user_split_names: set[str]
) -> list[Sample]:
    """Exclude training images that an automatic split has since moved into this split. User splits are kept."""
    if not training_splits:
        return samples
    split_by_name = {sample.name: training_splits.get(str(try_compute_content_key(sample.image))) for sample in samples}
    leaked_names = {s.name for s in samples if s.split != "train" and split_by_name[s.name] not in (None, s.split)}
    excluded_names = (leaked_names - user_split_names) & {sample.name for sample in samples if sample.split}
    if excluded_names:
        log_info(f"{len(excluded_names):,} images were used in training this model, and are left out.")
    if scored_names := leaked_names - excluded_names:
        log_info(
            f"{len(scored_names):,} of these images {'were' if len(scored_names) > 1 else 'was'} used in training this "
            f"model, which inflates its scores. The first is {escape_control_characters(min(scored_names))}."
        )
    return [sample for sample in samples if sample.name not in excluded_names]
