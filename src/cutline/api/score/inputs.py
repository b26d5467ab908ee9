"""Load candidates and references from files, mappings or lists, and join them by id or file name."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import CutlineError, Problem
from cutline.media.images import FileImage
from cutline.outputs.result import Caption
from cutline.progress import escape_control_characters, log_info, log_warning
from cutline.storage.paths import parse_user_path

type CaptionSource = str | Path | Dataset | Mapping[Any, str | Sequence[str]] | Sequence[Caption | str | Sequence[str]]
"""A file or directory in a supported format, a dataset, the results of `caption`, or a mapping or list of texts."""
# The problem kinds that lose text. Others, such as a missing image file, do not affect scoring.
_TEXT_LOSS_PROBLEMS = ("unreadable-text", "unreadable-folder", "no-picture")
_MAX_LOGGED_PER_KIND = 10


@dataclass(frozen=True, slots=True)
class Diagnostics:
    """The messages of a run. Problems are inputs that failed; notes are informational."""

    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def log_messages(self) -> None:
        for message in self.notes:
            log_info(message)
        for kind, count in Counter(problem.kind for problem in self.problems).items():
            problems = [problem for problem in self.problems if problem.kind == kind]
            for problem in problems[:_MAX_LOGGED_PER_KIND]:
                log_warning(escape_control_characters(str(problem)))
            if count > _MAX_LOGGED_PER_KIND:
                log_info(f"And {count - _MAX_LOGGED_PER_KIND:,} more of this kind; see `problems` in the result.")


def align_lists(
    candidates: CaptionSource, references: CaptionSource, against: CaptionSource | None
) -> tuple[CaptionSource, CaptionSource, CaptionSource | None]:
    """If `references` is a list, convert all lists to mappings with shared ids. Other inputs are unchanged."""
    candidates, references, against = map(_array_to_list, (candidates, references, against))
    systems = [texts for texts in (candidates, against) if texts is not None]
    if not isinstance(references, list | tuple) or _is_caption_results(references):
        if any(isinstance(texts, list | tuple) and not _is_caption_results(texts) for texts in systems):
            raise CutlineError("A list of captions has no ids. Pass `references` as a parallel list, or use a mapping.")
        return candidates, references, against
    ids: Sequence[object] = range(len(references))
    if _is_caption_results(candidates) and len({result.image for result in candidates}) == len(references):
        ids = [result.image for result in candidates]

    def assign_ids(name: str, texts: CaptionSource) -> CaptionSource:
        if not isinstance(texts, list | tuple) or len(texts) != len(ids):
            raise CutlineError(f"`references` is a list of {len(ids):,}, so `{name}` must be a list of that length.")
        return {
            key: entry.caption if isinstance(entry, Caption) else entry
            for key, entry in zip(ids, texts, strict=True)
            if not (isinstance(entry, Caption) and entry.error and not entry.caption)
        }

    aligned_against = None if against is None else assign_ids("against", against)
    return assign_ids("candidates", candidates), assign_ids("references", references), aligned_against


def _array_to_list(texts: Any) -> Any:
    """A NumPy array or a pandas column is aligned by position, like a list."""
    return texts.tolist() if hasattr(texts, "tolist") else texts


def _is_caption_results(texts: CaptionSource) -> TypeGuard[Sequence[Caption]]:
    return isinstance(texts, list | tuple) and bool(texts) and all(isinstance(entry, Caption) for entry in texts)


def load_samples(source: CaptionSource, options: DataOptions, diagnostics: Diagnostics) -> Sequence[Sample]:
    if isinstance(source, Dataset):
        return source.samples
    if isinstance(source, str | Path):
        dataset = read_dataset(source, options, require_images=False)
        diagnostics.problems.extend(problem for problem in dataset.problems if problem.kind in _TEXT_LOSS_PROBLEMS)
        return dataset.samples
    if _is_caption_results(source):
        directory = parse_user_path(options.images or "")
        return [
            Sample(row.id, row.image, FileImage(directory / row.image), (row.caption,)) for row in source if row.caption
        ]
    if not isinstance(source, Mapping | list | tuple):
        raise CutlineError(f"Pass captions as a file, a mapping or a list, not a {type(source).__name__}.")
    samples = []
    for key, value in source.items() if isinstance(source, Mapping) else enumerate(source):
        texts = (value,) if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise CutlineError(f"{key}: expected a text or a list of texts, found {value!r}.")
        image = FileImage(parse_user_path(options.images or "") / str(key))
        samples.append(Sample(str(key), str(key), image, tuple(texts)))
    return samples


def load_secondary_samples(source: CaptionSource, options: DataOptions, diagnostics: Diagnostics) -> Sequence[Sample]:
    """Load a source other than the references. `options` apply only if it cannot be read with the defaults."""
    try:
        return load_samples(source, DataOptions(), diagnostics)
    except CutlineError:
        return load_samples(source, options, diagnostics)


def join_candidates(
    candidates: Sequence[Sample], references: Sequence[Sample], role: str, diagnostics: Diagnostics
) -> dict[int, str]:
    """Return the candidate captions by reference index, in the order of `references`."""
    find_references = create_sample_lookup(references)
    texts_by_index: dict[int, list[str]] = defaultdict(list)
    for candidate in candidates:
        if len(matches := find_references(candidate)) == 1:
            texts_by_index[matches[0]].extend(candidate.texts or ("",))
        elif matches:
            names = format_names([references[index].name for index in matches])
            diagnostics.problems.append(
                Problem("ambiguous-id", candidate.name, f"this {role} matches several images: {names}")
            )
        else:
            diagnostics.problems.append(
                Problem("extra-id", candidate.name, f"this {role} matches no image of the references")
            )
    for index, texts in texts_by_index.items():
        if len(texts) > 1:
            message = f"has {len(texts)} {role}s; the first is scored"
            diagnostics.problems.append(Problem("repeated-id", format_sample_label(references[index]), message))
    if 2 * sum(len(texts) > 1 for texts in texts_by_index.values()) > len(texts_by_index) > 1:
        raise CutlineError(f"Most images have several {role}s. Pass the {role}s first and the references second.")
    if without_references := [
        format_sample_label(references[index]) for index in texts_by_index if not get_reference_texts(references[index])
    ]:
        diagnostics.notes.append(f"Not scored, because there is no reference text: {format_names(without_references)}.")
    captions = {
        index: texts_by_index[index][0] for index in sorted(texts_by_index) if get_reference_texts(references[index])
    }
    if not captions:
        candidate_labels = [format_sample_label(sample) for sample in candidates]
        reference_labels = [format_sample_label(sample) for sample in references if get_reference_texts(sample)]
        raise CutlineError(
            f"No {role} has a reference text. The {role}s are for {format_names(candidate_labels)}; the"
            f" references are for {format_names(reference_labels)}. They must share ids or file names."
        )
    if empty_labels := [
        format_sample_label(references[index]) for index, caption in captions.items() if not caption.strip()
    ]:
        diagnostics.notes.append(f"An empty {role} scores zero: {format_names(empty_labels)}.")
    return captions


def report_missing_candidates(
    captions: Mapping[int, str], references: Sequence[Sample], diagnostics: Diagnostics
) -> list[str]:
    """Report and return the references without a candidate, within the splits that have candidates.

    A file without split labels can still contain several splits, so a scored minority of it is treated as a split.
    """
    split_counts = Counter(references[index].split for index in captions)
    missing_samples = [
        sample
        for index, sample in enumerate(references)
        if index not in captions and sample.split in split_counts and get_reference_texts(sample)
    ]
    unsplit_labels = [format_sample_label(sample) for sample in missing_samples if sample.split is None]
    if len(unsplit_labels) > split_counts[None]:
        diagnostics.notes.append(
            f"The candidates cover a subset of the references. Not scored: {format_names(unsplit_labels)}."
        )
    diagnostics.problems.extend(
        Problem("missing-id", format_sample_label(sample), "has references but no candidate, and is not scored")
        for sample in missing_samples
        if sample.split is not None or len(unsplit_labels) <= split_counts[None]
    )
    return [format_sample_label(sample) for sample in missing_samples]


def get_reference_texts(sample: Sample) -> list[str]:
    return [text for text in sample.texts if text.strip()]


def format_sample_label(sample: Sample) -> str:
    return sample.name if str(sample.id) == sample.name else f"{sample.name} (id {sample.id})"


def format_names(names: Sequence[str], max_names: int = 5) -> str:
    return (", ".join(names[:max_names]) or "nothing") + (
        f" and {len(names) - max_names:,} more" if len(names) > max_names else ""
    )


def create_sample_lookup(references: Sequence[Sample]) -> Callable[[Sample], list[int]]:
    """Return a function that matches by name, then id, then file name or stem if one path is a suffix of the other."""
    by_name = {sample.name: index for index, sample in enumerate(references)}
    by_id = {str(sample.id): index for index, sample in enumerate(references)}
    by_file_name: dict[str, list[int]] = defaultdict(list)
    for index, sample in enumerate(references):
        file_name = _split_path_reversed(sample.name)[0]
        for key in {file_name, file_name.rpartition(".")[0]}:
            by_file_name[key].append(index)

    def find_references(candidate: Sample) -> list[int]:
        if candidate.name in by_name:
            return [by_name[candidate.name]]
        # Two files can number their images independently, so ids do not join images that have different names.
        index = by_id.get(str(candidate.id))
        if index is not None and str(candidate.id) in (candidate.name, references[index].name):
            return [index]
        file_name, *directories = _split_path_reversed(candidate.name)
        return [
            match
            for match in by_file_name.get(file_name, ())
            if all(map(str.__eq__, directories, _split_path_reversed(references[match].name)[1:]))
        ]

    return find_references


def _split_path_reversed(name: str) -> list[str]:
    return name.replace("\\", "/").removeprefix("./").split("/")[::-1]
