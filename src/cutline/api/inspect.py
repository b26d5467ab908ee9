"""`inspect`: a summary of a dataset and its problems."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import KW_ONLY, asdict, dataclass, replace
from pathlib import Path

from cutline.annotations.authorship import apply_corrections
from cutline.api.keyword_arguments import expand_arguments, select_options
from cutline.api.site_report import inspect_sites
from cutline.api.split_leaks import find_split_leaks
from cutline.datasets.directories import is_ignored
from cutline.datasets.options import DataOptions
from cutline.datasets.read import NoImagesError, Source, expand_sources, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import assign_splits
from cutline.datasets.tables.spreadsheets import format_csv_line
from cutline.errors import Problem
from cutline.media.decoding.loading import find_decoding_errors
from cutline.media.images import is_image_name
from cutline.media.remote.files import File, list_directory
from cutline.outputs.resume import check_new_output_path, encode_json_line, translate_os_errors
from cutline.progress import track_progress
from cutline.storage.atomic import write_atomically

_MAX_EXAMPLES_PER_KIND = 5


@dataclass(frozen=True, slots=True)
class Report:
    """The result of `inspect`: the counts of images and texts, and the problems of the data."""

    images: int
    texts: int
    splits: Mapping[str, int]
    """The number of images in each split, as `train` would assign them."""
    problems: tuple[Problem, ...]

    def to_json(self) -> dict[str, object]:
        return {**asdict(self), "problems": [asdict(problem) for problem in self.problems]}

    def __str__(self) -> str:
        lines = [f"Images: {self.images:,}", f"Texts: {self.texts:,}"]
        lines.append(f"Splits: {', '.join(f'{name} {count:,}' for name, count in self.splits.items()) or 'none'}")
        lines.append(f"Problems: {len(self.problems):,}")
        failures_first = sorted(self.problems, key=lambda problem: not problem.is_failure)
        for kind, count in Counter(problem.kind for problem in failures_first).items():
            lines.append(f"  {kind}: {count:,}")
            max_count = count if kind == "no-alt" else _MAX_EXAMPLES_PER_KIND  # A CI log must name every image.
            lines += [f"    {problem}" for problem in self.problems if problem.kind == kind][:max_count]
            if count > max_count:
                lines.append(f"    and {count - max_count:,} more; the JSON result lists all")
        return "\n".join(lines)


@dataclass(frozen=True)
class InspectArguments(DataOptions):
    """The parameters of `inspect`.

    Attributes:
        data: Images, directories, annotation files, shards and pages, as paths or fsspec URLs.
        out: A .jsonl or .csv file that receives the parsed dataset.
        overwrite: Replace `out` if it exists.
    """

    data: Source | Iterable[Source]
    _: KW_ONLY
    out: str | Path | None = None
    overwrite: bool = False


@expand_arguments(InspectArguments)
def inspect(args: InspectArguments) -> Report:
    """Read a dataset as `train` does, decode every image, and report counts and problems.

    For HTML and Markdown pages, report the images that have no alt text.
    """
    sources = expand_sources(args.data)
    if args.out is not None:
        check_new_output_path(Path(args.out), (".jsonl", ".csv"), args.overwrite, sources)
    site, dataset = inspect_sites(sources), Dataset(())
    with suppress(NoImagesError) if site.page_count else nullcontext():
        dataset = read_dataset(site.dataset_sources if args.out is None else sources, select_options(args, DataOptions))
    corrected = assign_splits(apply_corrections(dataset.samples))
    # Drafts are listed, but get no automatic split because training excludes them.
    samples = [
        replace(s, texts=(*s.texts, *(t for t in s.drafts if t not in s.texts))) if s.drafts else s for s in corrected
    ]
    drafts = [Problem("draft", s.name, "its text is an unedited draft") for s in corrected if s.drafts and not s.texts]
    missing_names = {problem.where for problem in dataset.problems if problem.kind == "missing-picture"}
    existing_samples = [sample for sample in samples if sample.name not in missing_names]
    problems = (
        *site.problems,
        *dataset.problems,
        *drafts,
        *_find_unreadable_images(existing_samples),
        *find_split_leaks(samples, all_splits_generated=not any(sample.split for sample in dataset.samples)),
        *_find_unlisted_images(existing_samples),
    )
    if args.out is not None:
        _write_samples(Path(args.out), samples)
    counts = Counter(sample.split for sample in samples)
    splits = {name: counts[name] for name in ("train", "val", "test") if counts[name]}
    text_count = sum(len(sample.texts) for sample in samples) + site.text_count
    return Report(len(samples) + site.image_count, text_count, splits, problems)


def _find_unreadable_images(samples: Sequence[Sample]) -> Iterator[Problem]:
    errors = find_decoding_errors([sample.image for sample in samples])
    with closing(errors), track_progress("Checking images", len(samples)) as advance:
        for sample, error in zip(samples, errors, strict=True):
            advance(1)
            if error:
                yield Problem("unreadable-picture", sample.name, str(error))


def _find_unlisted_images(samples: Sequence[Sample]) -> Iterator[Problem]:
    """Find images that share a directory with an annotation file's images but are not listed in it."""
    listed_names: dict[File, set[str]] = defaultdict(set)
    table_directories: dict[File, None] = {}
    for sample in samples:
        if file := sample.image.file:
            listed_names[directory := file.parent].add(file.name)
            if sample.fields:  # Only samples from a table have fields.
                table_directories[directory] = None
    for directory in table_directories:
        with suppress(OSError):
            for name in sorted(list_directory(directory).keys() - listed_names[directory]):
                if is_image_name(name) and not is_ignored(name):
                    where = str(directory / name)
                    yield Problem("unlisted-picture", where, "is not in the annotation file, so it has no caption")


def _write_samples(path: Path, samples: Sequence[Sample]) -> None:
    with translate_os_errors(path), write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() == ".jsonl":
            file.writelines(encode_json_line({"image": s.name, "texts": s.texts, "split": s.split}) for s in samples)
        else:
            rows = ((s.name, text, s.split or "") for s in samples for text in s.texts or ("",))
            file.write(b"image,text,split\r\n")
            file.writelines(f"{format_csv_line(row)}\r\n".encode(errors="backslashreplace") for row in rows)
