"""Reads images, directories and annotation files as one dataset."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cutline.datasets.directories import read_directory, read_image_sample, rename_sample
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.shards.base import TAR_SUFFIXES
from cutline.datasets.shards.sources import expand_braces, expand_shard_directories
from cutline.datasets.shards.webdataset import WebDatasetShard
from cutline.datasets.sites.names import is_page_name
from cutline.datasets.tables import layouts
from cutline.datasets.tables.samples import read_annotations
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.clips.listing import find_live_photo_clips
from cutline.media.images import InMemoryImage, is_in_memory_image, is_media_name, to_image_source
from cutline.media.metadata.descriptions import SIDECAR_SUFFIXES
from cutline.media.raw_pairs import ImageNameIndex, is_raw
from cutline.media.remote.files import File, parse_user_file
from cutline.media.urls import is_http_url, redact_url
from cutline.progress import escape_control_characters
from cutline.storage.paths import is_url, parse_user_path, redact_secrets

type Source = str | Path | InMemoryImage
LONG_TEXT_THRESHOLD = 500
"""Captions with more characters than this are reported but kept."""
_DEFAULT_OPTIONS = DataOptions()


def _expand_wildcards(source: Source) -> list[Source]:
    """Return the sorted matches of `*` and `?`, or `[source]` if it exists, has no match or is not a path.

    Neither Windows shells nor Python callers expand wildcards.
    """
    if not isinstance(source, str | Path) or is_url(source) or not {"*", "?"} & set(str(source)):
        return [source]
    if os.path.lexists(path := parse_user_path(source)):
        return [source]
    pattern = str(path).replace("[", "[[]")  # Brackets are common in directory names, as in "Rome [2019]".
    return [*sorted(glob.glob(pattern, recursive=True))] or [source]  # noqa: PTH207 (Path.glob matches dot files)


class NoImagesError(CutlineError):
    """The sources are readable, but contain no image."""


def read_dataset(
    data: Source | Iterable[Source],
    options: DataOptions = _DEFAULT_OPTIONS,
    *,
    require_texts: bool = True,
    require_images: bool = True,
) -> Dataset:
    """Read one or more sources, in order, without decoding any image.

    Args:
        data: Images (files, Pillow images, arrays, tensors or bytes), directories and annotation files, as local paths
            or fsspec URLs.
        options: How to read annotation files.
        require_texts: If false, texts are read only from an unambiguous column, and missing texts are not reported.
        require_images: If false, a dataset whose images are all undownloaded URLs is accepted.

    Returns:
        The samples, with unique names and ids and including those whose image is missing, and the problems found.

    Raises:
        CutlineError: A source cannot be read, or no source contains an image.
    """
    sources = _exclude_companion_files(expand_shard_directories(expand_sources(data)))
    sources = _exclude_paired_raw_files(sources) if require_texts else sources
    source_datasets = [
        _read_source(source, index, options, require_texts, len(sources) == 1) for index, source in enumerate(sources)
    ]
    source_datasets = [(directory, _redact_urls(dataset)) for directory, dataset in source_datasets]
    datasets = list(_disambiguate_sources(source_datasets)) if len(sources) > 1 else [d for _, d in source_datasets]
    samples = _make_unique([sample for dataset in datasets for sample in dataset.samples])
    problems = [problem for dataset in datasets for problem in dataset.problems]
    if sources and not samples:
        raise NoImagesError(f"found no images in {', '.join(redact_secrets(str(source)) for source in sources)}")
    if require_images and not options.download:
        _check_not_all_urls(samples, problems, options)
    return Dataset(tuple(samples), (*problems, *(_find_text_problems(samples) if require_texts else ())))


def expand_sources(data: Source | Iterable[Source]) -> list[Source]:
    """Return `data` as a list of sources, with wildcards and the braces of shard patterns expanded."""
    sources = [data] if is_in_memory_image(data) or isinstance(data, str) or not isinstance(data, Iterable) else data
    return [match for source in sources for name in expand_braces(source) for match in _expand_wildcards(name)]


def _check_not_all_urls(samples: list[Sample], problems: list[Problem], options: DataOptions) -> None:
    """Raise one error instead of reporting the same problem for every image."""
    missing_count = sum(problem.kind == "missing-picture" and is_http_url(problem.where) for problem in problems)
    if samples and missing_count == len(samples):
        images = options.images and redact_secrets(str(options.images))
        hint = f"none is in {images}" if images else f"{format_parameter('images')} sets a directory of local copies"
        raise CutlineError(
            f"The images are URLs, such as {escape_control_characters(samples[0].name)}. "
            f"Pass {format_parameter('download', True)} to fetch all {len(samples):,}; {hint}."
        )


def _exclude_companion_files(sources: list[Source]) -> list[Source]:
    """A wildcard such as `photos/*` also matches sidecars, which are read with their images, and Live Photos' clips."""
    names = [os.fspath(source) if isinstance(source, str | os.PathLike) else "" for source in sources]
    stems = {stem for name in names if is_media_name(name) for stem in (name, name.rpartition(".")[0])}
    live_photo_clips = find_live_photo_clips(names, parse_user_file)
    return [
        source
        for source, name in zip(sources, names, strict=True)
        if not (name.lower().endswith(SIDECAR_SUFFIXES) and name.rpartition(".")[0] in stems)
        and name not in live_photo_clips
    ]


def _exclude_paired_raw_files(sources: list[Source]) -> list[Source]:
    """A RAW+JPEG pair is one sample, as in a directory."""
    names = [os.fspath(source) if isinstance(source, str | os.PathLike) else "" for source in sources]
    get_paired_files = ImageNameIndex(names).get_paired_files
    return [
        source
        for source, name in zip(sources, names, strict=True)
        if not is_raw(name) or get_paired_files(name)[0] == name
    ]


def _read_source(
    source: Source, index: int, options: DataOptions, require_texts: bool, is_only_source: bool
) -> tuple[File, Dataset]:
    """Return the directory that the sample names are relative to, and the dataset."""
    if is_in_memory_image(source):
        return Path(), Dataset((Sample(f"image-{index}", f"image-{index}", to_image_source(source)),))
    if not isinstance(source, str | os.PathLike) or source == "":
        raise CutlineError(f"expected a path, a Pillow image, an array, a tensor or bytes, not {source!r:.60}")
    path = parse_user_file(source)
    name = str(path) if is_url(source) else os.fspath(source)
    try:
        if path.is_dir():
            return path, read_directory(path, options, require_texts)
        if not path.exists():
            if is_only_source or not is_media_name(name):
                raise CutlineError(f"{name}: no such file or directory")
            sample = Sample(name, name, to_image_source(path))
            return Path(), Dataset((sample,), (Problem("missing-picture", name, "no such file"),))
        if path.name.lower().endswith(TAR_SUFFIXES):
            return path.parent, WebDatasetShard(path, path.name, options).read_dataset()
        if is_only_source and is_page_name(path.name):
            raise CutlineError(
                f"{name} is a page, not an image. {format_parameter('write', 'alt')} fills its alt text."
            )
        if path.suffix.lower() in layouts.ANNOTATION_SUFFIXES:
            return path.parent, read_annotations(path, options, require_texts)
        return Path(), read_image_sample(name, path, require_texts)
    except OSError as error:
        raise CutlineError(f"{error.filename or name}: cannot be read ({error.strerror or error})") from error


def _redact_urls(dataset: Dataset) -> Dataset:
    """Names, ids, fields and problems are printed and saved, so they must not hold a URL's credentials."""

    def redact_sample(sample: Sample) -> Sample:
        if (name := redact_url(sample.name)) == sample.name:
            return sample
        sample_id = redact_url(sample.id) if isinstance(sample.id, str) else sample.id
        fields = {column: redact_url(value) for column, value in sample.fields.items()}
        return replace(sample, name=name, id=sample_id, fields=fields)

    problems = (replace(problem, where=redact_url(problem.where)) for problem in dataset.problems)
    return Dataset(tuple(map(redact_sample, dataset.samples)), tuple(problems))


def _disambiguate_sources(source_datasets: list[tuple[File, Dataset]]) -> Iterator[Dataset]:
    """If a name occurs in several directories, prefix all names of those sources with their directory."""
    directory_counts = Counter(
        name for _, name in {(directory, s.name) for directory, dataset in source_datasets for s in dataset.samples}
    )
    for directory, dataset in source_datasets:
        if any(directory_counts[sample.name] > 1 for sample in dataset.samples):
            names = {sample.name: _join_name(directory, sample.name) for sample in dataset.samples}
            dataset = Dataset(
                tuple(rename_sample(sample, names[sample.name]) for sample in dataset.samples),
                tuple(replace(problem, where=names.get(problem.where, problem.where)) for problem in dataset.problems),
            )
        yield dataset


def _join_name(directory: File, name: str) -> str:
    return (directory / name).as_posix() if isinstance(directory, Path) else str(directory / name)


def _make_unique(samples: list[Sample]) -> list[Sample]:
    """Add a counter to repeated names. If the ids are not unique, replace them with the names."""
    used_names = {sample.name for sample in samples}
    if len(used_names) < len(samples):
        counts: Counter[str] = Counter()
        for index, sample in enumerate(samples):
            counts[sample.name] += 1
            if counts[sample.name] > 1:
                while (name := f"{sample.name} ({counts[sample.name]})") in used_names:
                    counts[sample.name] += 1
                used_names.add(name)
                samples[index] = rename_sample(sample, name)
    if len({str(sample.id) for sample in samples}) < len(samples):
        return [replace(sample, id=sample.name) for sample in samples]
    return samples


def _find_text_problems(samples: Sequence[Sample]) -> Iterator[Problem]:
    has_train = any(sample.split == "train" and sample.texts for sample in samples)
    for sample in samples:
        if not sample.texts:
            yield Problem("no-text", sample.name, "has no caption")
        elif has_train and sample.split is None:
            yield Problem("no-split", sample.name, "is in no split, so training and evaluation leave it out")
        for text in sample.texts:
            if len(text) > LONG_TEXT_THRESHOLD:
                message = f"a caption of {len(text)} characters, over {LONG_TEXT_THRESHOLD}"
                yield Problem("long-text", sample.name, message)
