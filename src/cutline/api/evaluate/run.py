"""`evaluate`: caption a split and score the captions against its references."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain
from pathlib import Path

from cutline.api.caption.generator import resolve_runtime
from cutline.api.caption.template import CaptionTemplate
from cutline.api.evaluate.retrieval import MatchScores, evaluate_retrieval
from cutline.api.evaluate.samples import select_evaluation_samples
from cutline.api.inputs import apply_training_columns, keep_human_captions, report_failed_inputs
from cutline.api.keyword_arguments import expand_arguments, get_keywords, select_options
from cutline.api.model import Model
from cutline.api.options import ExecutionOptions, GenerationOptions
from cutline.api.score.objects import ObjectSource, load_object_labels
from cutline.api.score.results import Scores, write_scores
from cutline.api.score.run import score, validate_score_request
from cutline.backends.registry import MATCHING_TASKS, get_model_task
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, expand_sources, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import CutlineError, format_parameter
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.endpoint import resolve_endpoint


@dataclass(frozen=True)
class EvaluateArguments(GenerationOptions, ExecutionOptions, DataOptions):
    """The parameters of `evaluate`.

    Attributes:
        data: An annotation file, or a directory of images with their texts.
        model: As for `load`, or a dual encoder.
        task: `caption`, or `match` to score retrieval. By default the model's own task.
        split: train, val, test or all.
        limit: Score a fixed random sample of this many images.
        metrics: As for `score`.
        objects: As for `score`.
        out: As for `score`.
        overwrite: Replace `out` if it exists.
    """

    data: Source | Iterable[Source]
    _: KW_ONLY
    model: str | Path | Model | None = None
    task: str | None = None
    split: str = "test"
    limit: int | None = None
    metrics: str | Sequence[str] | None = None
    objects: ObjectSource | None = None
    out: str | Path | None = None
    overwrite: bool = False


@expand_arguments(EvaluateArguments)
def evaluate(args: EvaluateArguments) -> Scores | MatchScores:
    """Score a model on one split of `data`: train, val, test or all.

    If `data` is the model's training data, the column options default to those used in training.
    """
    model = args.model
    options = select_options(args, DataOptions)
    if args.task not in (None, "caption", "match"):
        raise CutlineError(f"{format_parameter('task')} must be caption or match, not {args.task!r}.")
    endpoint = resolve_endpoint([model], args.base_url, args.concurrency)
    runtime = resolve_runtime(model, args.device, args.batch_size, endpoint)
    if args.task == "match" or (args.task is None and get_model_task(model) in MATCHING_TASKS):
        generation_options = get_keywords(args, GenerationOptions).values()
        if isinstance(model, Model) or any(
            value is not None for value in (args.metrics, args.objects, *generation_options)
        ):
            raise CutlineError(
                f"Retrieval needs a dual encoder's name or directory, and takes neither {format_parameter('metrics')}, "
                f"{format_parameter('objects')} nor decoding options."
            )
        with open_executor(args.ray, args.device) as executor:
            return evaluate_retrieval(
                expand_sources(args.data),
                options,
                runtime,
                executor,
                model,
                args.split,
                args.limit,
                args.out,
                args.overwrite,
            )
    sources = expand_sources(args.data)
    validate_score_request(args.metrics, args.out, args.overwrite, sources, args.objects)
    if args.limit is not None and args.limit < 1:
        raise CutlineError(f"{format_parameter('limit')} must be at least 1.")
    model = Model.load(model, runtime, args.trust_code, args.preset, args.language)
    dataset = keep_human_captions(read_dataset(sources, apply_training_columns(options, model.training, sources)))
    template = CaptionTemplate().with_prompt(args.prompt, dataset.samples)
    generator = model.create_generator(args, runtime.batch_size, template)
    samples, train_samples = select_evaluation_samples(dataset, args.split, args.limit, model.backend.image_splits)
    load_object_labels(args.objects, samples)  # An invalid file must fail before any caption is generated.

    requests = samples if args.prompt else list(map(_hide_references, samples))
    with open_executor(args.ray, args.device) as executor:
        captions = list(chain.from_iterable(generator.generate_batches(requests, executor)))
    # An image that was read but got no usable caption counts as an empty one. Omitting it would raise the scores.
    candidates = {result.image: result.caption for result in captions if result.error is None or result.image_key}
    errors = {result.image: result.error for result in captions if result.error}
    problems = report_failed_inputs(dataset, errors, scored_names=candidates)
    if not candidates:
        raise CutlineError(
            f"The {args.split} split has no readable image with a caption, so there is nothing to score."
        )
    references = Dataset(tuple(sample for sample in samples if sample.name in candidates))
    scores = score(
        candidates,
        references,
        metrics=args.metrics,
        objects=args.objects,
        training=None if args.split == "all" else Dataset(tuple(train_samples)),
        device=runtime.device,
        batch_size=runtime.batch_size,
    )
    scores = replace(scores, problems=(*problems, *scores.problems))
    if args.out is not None:
        write_scores(scores, samples, args.out)
    return scores


def _hide_references(sample: Sample) -> Sample:
    """A preset reads columns such as the title, which must not give away the reference."""
    return replace(sample, fields={name: cell for name, cell in sample.fields.items() if cell not in sample.texts})
