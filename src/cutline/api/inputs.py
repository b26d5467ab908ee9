"""Input handling shared by the commands: source names, human captions, split selection and failure reports."""

import os
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from cutline.annotations.authorship import apply_corrections
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import SPLIT_NAMES, assign_splits
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.progress import escape_control_characters, log_info, log_warning
from cutline.storage.paths import is_url, parse_user_path, redact_secrets


def get_source_names(sources: Sequence[Source]) -> list[str]:
    """Return the base names of the first five sources. Model metadata may be shared, so it must not contain paths."""

    def get_name(source: str | Path) -> str:
        if not is_url(source):
            return parse_user_path(source).resolve().name
        links = re.sub(r"^(\w+::)*|[\w+.-]+://", "", redact_secrets(str(source))).split("::")
        return next(filter(None, (PurePosixPath(link).name for link in links)), "")

    return [get_name(source) for source in sources[:5] if isinstance(source, str | os.PathLike)]


def apply_training_columns(options: DataOptions, training: Mapping[str, Any], sources: Sequence[Source]) -> DataOptions:
    """Default to the columns of the run `training` if it used the same `sources`, so that the splits agree."""
    if training.get("data") != get_source_names(sources):
        return options
    return replace(options, **{key: getattr(options, key) or column for key, column in training["columns"].items()})


def keep_human_captions(dataset: Dataset) -> Dataset:
    """Remove unedited drafts and add accepted captions, and log how many there are of each."""
    samples = apply_corrections(dataset.samples)
    if draft_count := sum(len(set(sample.drafts) - {sample.accepted_caption}) for sample in samples):
        if not any(sample.texts for sample in samples):
            raise CutlineError(
                f"All {draft_count:,} texts are Cutline's own unedited drafts, and only human captions count. "
                "Correct some, or accept them in `cutline serve`."
            )
        log_info(
            f"Left out {draft_count:,} unedited draft{'s' * (draft_count > 1)} that Cutline wrote. "
            "Only human captions count."
        )
    if accepted_count := sum(sample.accepted_caption is not None for sample in samples):
        log_info(f"Using {accepted_count:,} caption{'s' * (accepted_count > 1)} accepted in review.")
    return replace(dataset, samples=tuple(samples))


def select_split(samples: Sequence[Sample], split: str) -> list[Sample]:
    if split == "all":
        return list(samples)
    if split.lower() not in SPLIT_NAMES:
        raise CutlineError(f"There is no split {split!r}. Choose train, val, test or all.")
    samples = assign_splits(samples)
    if selected_samples := [sample for sample in samples if sample.split == SPLIT_NAMES[split.lower()]]:
        return selected_samples
    available_splits = sorted({sample.split for sample in samples if sample.split})
    raise CutlineError(
        f"The data has no {split} split. "
        f"Choose with {format_parameter('split')} from: {', '.join([*available_splits, 'all'])}."
    )


def report_failed_inputs(
    dataset: Dataset, errors_by_name: Mapping[str, str], scored_names: Container[str] = ()
) -> tuple[Problem, ...]:
    """Log and return one problem for each failed image and each input that yielded no image.

    A failed image in `scored_names` is logged as scored with an empty caption, and any other as skipped.
    """
    missing_images = {problem.where: problem for problem in dataset.problems if problem.kind == "missing-picture"}
    problems = (
        *(problem for problem in dataset.problems if problem.is_failure and problem.kind != "missing-picture"),
        *(
            missing_images.get(name) or Problem("unreadable-picture", name, reason)
            for name, reason in errors_by_name.items()
        ),
    )
    for problem in problems:
        is_scored = problem.where in errors_by_name and problem.where in scored_names
        action = "Scored an empty caption for" if is_scored else "Skipped"
        log_warning(f"{action} {escape_control_characters(str(problem))}")
    return problems
