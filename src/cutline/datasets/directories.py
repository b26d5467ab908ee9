"""Reads an image directory as samples, with captions from metadata files, sidecars or embedded descriptions."""

import os
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import SPLIT_NAMES
from cutline.datasets.tables.columns import NoCaptionColumnError
from cutline.datasets.tables.samples import read_annotations
from cutline.errors import CutlineError, Problem
from cutline.extras import describe_missing_extra
from cutline.media.clips.listing import can_read_videos, find_live_photo_clips
from cutline.media.images import is_media_name, is_video_name, to_image_source
from cutline.media.metadata.descriptions import (
    SIDECAR_SUFFIXES,
    find_description,
    find_sidecars,
    normalize_sidecar_name,
)
from cutline.media.raw_pairs import ImageNameIndex
from cutline.media.remote.fetching import map_with_prefetch
from cutline.media.remote.files import File, RemotePath, list_directory
from cutline.progress import log_info, log_warning

_IGNORED_NAMES = frozenset(("__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information"))
_UNSUPPORTED_SUFFIXES = (
    *(".jxr", ".psd", ".psb", ".xcf", ".svg", ".svgz", ".eps", ".ai", ".ico", ".tga", ".exr", ".hdr", ".dds"),
    *(".pcx", ".pbm", ".pgm", ".ppm", ".qoi", ".dcm", ".j2k", ".jpx", ".mpo", ".apng", ".kra", ".emf", ".wmf"),
    *(".crw", ".mrw", ".3fr", ".iiq", ".x3f", ".rwl", ".sr2", ".srf", ".erf", ".kdc", ".mef", ".mos", ".gpr"),
)
METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_directory(root: File, options: DataOptions, require_texts: bool) -> Dataset:
    problems: list[Problem] = []
    samples: list[Sample] = []
    listed_files: set[object] = set()
    for prefix, files in walk_directory(root, problems):
        directory = root / prefix
        for name in (name for name in METADATA_FILE_NAMES if name in files):
            try:
                metadata = _read_metadata(directory / name, options, require_texts)
            except CutlineError as error:
                if require_texts:
                    raise
                log_info(f"{error} (skipping this file)")
                continue
            samples += (rename_sample(sample, prefix + sample.name) for sample in metadata.samples)
            problems += (p if p.kind == "no-picture" else replace(p, where=prefix + p.where) for p in metadata.problems)
            listed_files.update(sample.image.file for sample in metadata.samples)
        unlisted_names = [
            name for name in filter(is_media_name, files) if not listed_files or directory / name not in listed_files
        ]
        if require_texts:
            samples += _read_captioned_samples(directory, prefix, unlisted_names, files, problems)
        else:
            samples += (
                Sample(sample_name := prefix + name, sample_name, to_image_source(directory / name))
                for name in unlisted_names
            )
    samples.sort(key=lambda sample: sample.name)
    return Dataset(tuple(_assign_directory_splits(samples)), tuple(problems))


def _read_metadata(path: File, options: DataOptions, require_texts: bool) -> Dataset:
    """Read a metadata file. Images without a caption in it fall back to their sidecar or embedded description."""
    try:
        dataset = read_annotations(path, options, require_texts)
    except NoCaptionColumnError as error:
        log_info(f"{error} (reading only its other columns)")
        dataset = read_annotations(path, options, require_texts=False)
    samples, problems = list(dataset.samples), list(dataset.problems)
    missing_names = {problem.where for problem in problems if problem.kind == "missing-picture"}
    for index, sample in enumerate(samples):
        if require_texts and not sample.texts and (file := sample.image.file) and sample.name not in missing_names:
            image_dataset = read_image_sample(sample.name, file, require_texts)
            problems += image_dataset.problems
            if (image_sample := image_dataset.samples[0]).texts:
                samples[index] = replace(sample, texts=image_sample.texts, text_file=image_sample.text_file)
    return Dataset(tuple(samples), tuple(problems))


def read_image_sample(name: str, image: File, require_texts: bool) -> Dataset:
    if not require_texts:
        return Dataset((Sample(name, name, to_image_source(image)),))
    sidecars = _index_sidecars([file.name for suffix in SIDECAR_SUFFIXES for file in find_sidecars(image, suffix)])
    sample, problems = _read_sample(name, [image], sidecars)
    return Dataset((sample,), problems)


def rename_sample(sample: Sample, name: str) -> Sample:
    """The id is renamed too if it equals the name."""
    return replace(sample, name=name, id=name if sample.id == sample.name else sample.id)


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def _index_sidecars(files: list[str]) -> dict[str, str]:
    return {normalize_sidecar_name(name): name for name in files if name.lower().endswith(SIDECAR_SUFFIXES)}


def _read_captioned_samples(
    directory: File, prefix: str, names: list[str], files: list[str], problems: list[Problem]
) -> list[Sample]:
    """A RAW+JPEG pair is one sample. Its files share their texts, which would otherwise leak across splits."""
    sidecars, get_paired_files, samples = _index_sidecars(files), ImageNameIndex(files).get_paired_files, []
    for sample, sample_problems in map_with_prefetch(
        lambda group: _read_sample(prefix + group[0], [directory / name for name in group], sidecars),
        (group for name in names if (group := get_paired_files(name))[0] == name),
        lambda _: isinstance(directory, RemotePath),
    ):
        samples.append(sample)
        problems += sample_problems
    return samples


def _read_sample(name: str, files: list[File], sidecars: Mapping[str, str]) -> tuple[Sample, tuple[Problem, ...]]:
    """Return a sample for `files[0]` with the texts of all `files`."""
    source = to_image_source(files[0])
    try:
        descriptions = [(texts, file) for texts, file in (find_description(f, sidecars) for f in files) if texts]
    except (OSError, ValueError) as error:
        return Sample(name, name, source), (Problem("unreadable-text", name, str(error)),)
    texts, file = descriptions[0] if descriptions else ((), files[0])
    additional_texts = dict.fromkeys(text for others, _ in descriptions[1:] for text in others if text not in texts)
    return Sample(name, name, source, (*texts, *additional_texts), text_file=file), ()


def walk_directory(root: File, problems: list[Problem]) -> Iterator[tuple[str, list[str]]]:
    """Yield the relative path prefix and the file names of each directory once, parents first.

    The clips of Live Photos are omitted, and so are all videos if their extra is not installed.
    """
    visited: set[File] = set(root.resolve().parents if isinstance(root, Path) else ())  # Links to ancestors are cycles.
    queue, unsupported_counts = deque([""]), Counter[str]()
    skipped_video_count = 0
    while queue:
        prefix = queue.popleft()
        if (resolved := (root / prefix).resolve()) in visited:
            continue
        visited.add(resolved)
        try:
            is_directory = list_directory(root / prefix)
        except OSError as error:
            if not prefix:
                raise
            problems.append(Problem("unreadable-folder", prefix, f"cannot be listed ({error.strerror})"))
            continue
        names = sorted(name for name in is_directory if not is_ignored(name))
        for name in filter(is_directory.get, names):
            # Symlinks are visited last, so a directory that is also a link target keeps its real name.
            is_link = isinstance(root, Path) and os.path.islink(root / prefix / name)  # noqa: PTH114 (never raises)
            (queue.append if is_link else queue.appendleft)(f"{prefix}{name}/")
        files = [name for name in names if not is_directory[name]]
        omitted_videos = find_live_photo_clips(files, (root / prefix).__truediv__)
        if (videos := set(filter(is_video_name, files)) - omitted_videos) and not can_read_videos():
            skipped_video_count += len(videos)
            omitted_videos |= videos
        files = [name for name in files if name not in omitted_videos]
        unsupported = (name.upper() for name in files if name.lower().endswith(_UNSUPPORTED_SUFFIXES))
        unsupported_counts.update(name.rpartition(".")[2] for name in unsupported)
        yield prefix, files
    if count := skipped_video_count:
        log_warning(f"Skipped {count:,} video{'s' * (count > 1)}. Reading video {describe_missing_extra('video')}")
    if total := unsupported_counts.total():
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(unsupported_counts.items()))
        log_warning(f"Skipped {total:,} image file{'s' * (total > 1)} of unsupported format ({counts}).")


def _assign_directory_splits(samples: list[Sample]) -> list[Sample]:
    """Use top-level directories such as `train/` and `test/` as splits if every image is in one of them."""
    directory_splits = {
        name: SPLIT_NAMES.get(name.lower()) for name in {sample.name.partition("/")[0] for sample in samples}
    }
    splits = set(directory_splits.values())
    if None in splits or "train" not in splits or len(splits) < 2:
        return samples
    return [
        replace(sample, split=sample.split or directory_splits[sample.name.partition("/")[0]]) for sample in samples
    ]
