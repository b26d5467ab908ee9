"""`caption`: reads the images, generates captions and annotations, and writes them."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import KW_ONLY, dataclass, replace
from itertools import batched, chain
from pathlib import Path

from cutline.annotations.authorship import apply_corrections
from cutline.annotators.base import AnnotationOptions
from cutline.annotators.registry import AnnotatorSet
from cutline.api.caption.generator import CaptionModel, resolve_runtime
from cutline.api.caption.scenes import split_scenes
from cutline.api.caption.shards import ShardStream
from cutline.api.caption.template import CaptionTemplate
from cutline.api.caption.writers import CaptionOutput, CaptionWriter
from cutline.api.inputs import apply_training_columns, report_failed_inputs, select_split
from cutline.api.keyword_arguments import expand_arguments, get_keywords, select_options
from cutline.api.options import ExecutionOptions, GenerationOptions, OutputOptions
from cutline.backends.registry import MATCHING_TASKS, get_model_task
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, expand_sources, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import Problem
from cutline.media.images import PictureError, is_media_name, try_compute_content_key
from cutline.outputs.fields import Annotations
from cutline.outputs.fill.field_column import names_field
from cutline.outputs.result import Caption
from cutline.progress import escape_control_characters, log_warning, track_progress
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.endpoint import resolve_endpoint
from cutline.storage.paths import is_url, parse_user_path, redact_secrets

_FIELD_BATCH_SIZE = 64


def _write_captions(
    generated_batches: Iterable[list[Caption]],
    samples: Sequence[Sample],
    writer: CaptionWriter,
    template: CaptionTemplate,
    annotate: Callable[[Caption], Caption],
    min_confidence: float,
) -> Generator[Caption]:
    """Write and yield each sample's row. Of a row below `min_confidence` only the fields are written.

    `generated_batches` has the captions of the samples that have no accepted caption. `annotate` is called in the order
    of `samples`, and then of the writer's `field_only_samples`, whose rows have no caption.
    """

    def is_writable(row: Caption) -> bool:
        return not row.error and row.confidence >= min_confidence

    for batch in _insert_accepted_captions(generated_batches, samples):
        batch = [(sample, annotate(row)) for sample, row in batch]
        writer.write_fields([(sample, row) for sample, row in batch if not is_writable(row)])
        written_rows = iter(writer.write([(sample, row) for sample, row in batch if is_writable(row)], template))
        yield from (
            next(written_rows) if is_writable(row) else template.format_caption(sample, row) for sample, row in batch
        )
    if writer.field_only_samples:
        with track_progress("Annotating", len(writer.field_only_samples)) as advance:
            for chunk in batched(writer.field_only_samples, _FIELD_BATCH_SIZE, strict=False):
                batch = [(sample, annotate(_create_empty_row(sample))) for sample in chunk]
                writer.write_fields(batch)
                advance(len(batch))
                yield from (row for _, row in batch)


def _annotate_in_advance(
    samples: Sequence[Sample], annotators: AnnotatorSet, stream: Iterator[Annotations | PictureError]
) -> tuple[list[Sample], Iterator[Annotations | PictureError]]:
    """Return `samples` with their `annotations` from the start of `stream`, and a stream that starts over."""
    annotated_samples, results = [], []
    with track_progress("Annotating", len(samples)) as advance:
        for sample in samples:
            results.append(next(stream))
            row = annotators.attach(_create_empty_row(sample), results[-1])
            annotated_samples.append(replace(sample, annotations=row.format_annotations()))
            advance(1)
    return annotated_samples, chain(results, stream)


def _create_empty_row(sample: Sample) -> Caption:
    return Caption(sample.name, "", 1.0, sample.id)


def _insert_accepted_captions(
    generated_batches: Iterable[list[Caption]], samples: Sequence[Sample]
) -> Iterator[list[tuple[Sample, Caption]]]:
    remaining_samples = iter(samples)
    for rows in generated_batches:
        batch = []
        for row in rows:
            while (sample := next(remaining_samples)).accepted_caption:
                batch.append((sample, _create_accepted_caption(sample)))
            batch.append((sample, row))
        yield batch
    yield [(sample, _create_accepted_caption(sample)) for sample in remaining_samples]


def _create_accepted_caption(sample: Sample) -> Caption:
    image_key = str(try_compute_content_key(sample.image))
    return Caption(sample.name, sample.accepted_caption or "", 1.0, sample.id, image_key=image_key)


class Captions(list[Caption]):
    """One entry per image, in input order. An unreadable image has an empty caption and an `error`."""

    problems: tuple[Problem, ...] = ()
    """Every input that failed."""
    done: int = 0
    """The number of images that were captioned."""
    earlier: int = 0
    """The number of images skipped because an earlier run captioned them."""
    kept: int = 0
    """The number of images skipped because the destination holds a human caption."""
    held_back: tuple[Caption, ...] = ()
    """The captions below `min_confidence`, which are neither in the list nor written."""
    diff: str = ""
    """With `dry_run`, the changes to the pages as a unified diff."""


@dataclass(frozen=True)
class ModelCaptionArguments(OutputOptions, GenerationOptions, AnnotationOptions, ExecutionOptions, DataOptions):
    """The parameters of `Model.caption`.

    Attributes:
        data: Images (paths, Pillow images, arrays, tensors or bytes), directories, annotation files, shards and pages.
        split: Caption only this split: train, val or test.
        each: Called with every caption as soon as it is ready.
        keep: If False, the list holds only failed images, so that memory does not grow with the number of images.
    """

    data: Source | Iterable[Source]
    _: KW_ONLY
    split: str | None = None
    each: Callable[[Caption], None] | None = None
    keep: bool = True


@dataclass(frozen=True, kw_only=True)
class CaptionArguments(ModelCaptionArguments):
    """The parameters of `caption`.

    Attributes:
        model: As for `load`.
    """

    model: str | Path | CaptionModel | None = None


@expand_arguments(CaptionArguments)
def caption(args: CaptionArguments) -> Captions:
    """Caption images. An image whose caption was accepted in review gets that caption."""
    sources, options = expand_sources(args.data), select_options(args, DataOptions)
    output = CaptionOutput(**get_keywords(args, OutputOptions))
    output.create_template(())  # Fails early if the template is invalid.
    output.validate()
    needs_all_samples = args.split or not isinstance(args.prompt, str | None)
    if not (shards := None if needs_all_samples else ShardStream.open(sources, options, output)):
        output.validate_sources(sources, options)
    endpoint = resolve_endpoint([args.model], args.base_url, args.concurrency)
    model, runtime = args.model, resolve_runtime(args.model, args.device, args.batch_size, endpoint)
    with ExitStack() as stack:
        executor, annotator_model = stack.enter_context(open_executor(args.ray, args.device)), None
        if args.keywords is not None and get_model_task(model) in MATCHING_TASKS:
            annotator_model, model = str(model), None
        annotators = AnnotatorSet(args, annotator_model, runtime, args.language, args.translator)
        needs_captions = not names_field(args.fill, annotators.fields)
        if args.split:
            language = args.language if needs_captions else None
            model = CaptionModel.load(model, runtime, args.trust_code, args.preset, language)
            options = apply_training_columns(options, model.training, sources)
        if shards and shards.has_examples(annotators.fields):
            shards = None
            output.validate_sources(sources, options)
        site = output.read_site(sources, options) if args.write == "alt" else None
        dataset = site or (shards.preview if shards else read_dataset(sources, options, require_texts=bool(args.split)))
        dataset = split_scenes(dataset) if output.writes_cues else dataset
        samples = dataset.samples if output.is_in_place and not args.split else apply_corrections(dataset.samples)
        samples = select_split(samples, args.split or "all")
        annotators.fit(() if shards else dataset.samples, executor, reads_all_columns=args.fill is not None)
        template = output.create_template(annotators.fields).with_prompt(args.prompt, dataset.samples)
        generator, caption_settings = None, template.get_settings()
        if needs_captions:
            model = CaptionModel.load(model, runtime, args.trust_code, args.preset, args.language)
            generator = model.create_generator(args, runtime.batch_size, template)
            generator = replace(generator, requires_confidence=args.min_confidence > 0)
            caption_settings |= generator.settings
        # Visible text is an input of the generator, whatever the prompt.
        prompt_fields = template.find_annotation_names([*template.get_prompts(), "{text}"])
        settings = caption_settings | annotators.settings
        caption_settings |= annotators.select_settings(
            prompt_fields | template.find_annotation_names([template.template])
        )
        name_settings = {
            "pictures": _get_source_roots(sources),
            "images": args.images and _normalize_location(args.images),
            "image_column": options.image_column,
            "min_confidence": args.min_confidence or None,
        }
        writer = stack.enter_context(
            shards.open_writer(settings, name_settings, annotators.fields, executor.is_distributed)
            if shards
            else output.open_writer(
                sources, options, settings, name_settings, annotators.fields, caption_settings, site
            )
        )

        def iter_rows(pending_samples: list[Sample]) -> Generator[Caption]:
            with ExitStack() as streams:
                stream: Iterator[Annotations | PictureError] = streams.enter_context(
                    closing(annotators.annotate([*pending_samples, *writer.field_only_samples], executor))
                )
                # Ray workers run one job at a time, so annotation must finish before captioning starts.
                if pending_samples and annotators.fields and (prompt_fields or executor.is_distributed):
                    pending_samples, stream = _annotate_in_advance(pending_samples, annotators, stream)
                batches: Iterable[list[Caption]] = ()
                if generator:
                    requests = [sample for sample in pending_samples if not sample.accepted_caption]
                    batches = streams.enter_context(closing(generator.generate_batches(requests, executor)))

                def annotate(row: Caption) -> Caption:
                    return annotators.attach(row, next(stream)) if annotators.fields else row

                yield from _write_captions(batches, pending_samples, writer, template, annotate, args.min_confidence)

        results, held_back, done_names = Captions(), list[Caption](), set[str]()
        for pending_samples in stack.enter_context(closing(writer.iter_pending_samples(samples))):
            done_names = {sample.name for sample in (pending_samples if generator else writer.field_only_samples)}
            with closing(iter_rows(pending_samples)) as rows:
                for row in rows:
                    if row.error:
                        results.append(row)
                        done_names.discard(row.image)
                    elif generator and not row.caption:
                        continue
                    elif row.confidence < args.min_confidence:
                        held_back.append(row)
                        done_names.discard(row.image)
                    else:
                        if args.keep:
                            results.append(row)
                        if args.each:
                            args.each(row)
            results.done += len(done_names)
    for problem in writer.problems:
        log_warning(f"Not written: {escape_control_characters(str(problem))}")
    write_errors = {problem.where: problem.message for problem in writer.problems}
    input_errors = {row.image: row.error for row in results if row.error}
    results[:] = [replace(row, error=write_errors[row.image]) if row.image in write_errors else row for row in results]
    results.earlier, results.kept = writer.up_to_date_count, writer.kept_count
    results.held_back, results.diff = tuple(held_back), writer.diff
    results.done -= len(done_names & write_errors.keys())  # A writer that reports write errors has only one window.
    dataset = Dataset((), (*dataset.problems, *writer.input_problems))
    results.problems = (*report_failed_inputs(dataset, input_errors), *writer.problems)
    return results


def _get_source_roots(sources: Sequence[Source]) -> list[str]:
    """Return the locations that image names are relative to. An output is resumed only if these are unchanged."""

    def get_root(index: int, source: Source) -> str:
        if not isinstance(source, str | os.PathLike):
            return f"{index}:{try_compute_content_key(source)}"
        if is_url(source):
            return _normalize_location(source)
        path = parse_user_path(source)
        if path.is_dir() or not is_media_name(path.name):
            return os.path.realpath(path)
        return path.anchor or os.path.realpath(Path.cwd())

    return sorted({get_root(index, source) for index, source in enumerate(sources)})


def _normalize_location(name: str | Path) -> str:
    return redact_secrets(str(name)) if is_url(name) else os.path.realpath(parse_user_path(name))
