"""Score captions against references, with confidence intervals and a paired test against another system."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import cutline
from cutline.api.inputs import keep_human_captions
from cutline.api.keyword_arguments import expand_arguments, select_options
from cutline.api.options import RuntimeOptions
from cutline.api.score.inputs import (
    CaptionSource,
    Diagnostics,
    align_lists,
    format_sample_label,
    get_reference_texts,
    join_candidates,
    load_samples,
    load_secondary_samples,
    report_missing_candidates,
)
from cutline.api.score.metrics import compute_length, compute_token_metrics, parse_metric_names, select_default_metrics
from cutline.api.score.objects import ObjectScorer, ObjectSource
from cutline.api.score.results import OUTPUT_SUFFIXES, Comparison, ScoredImage, Scores, write_scores
from cutline.api.score.semantic import SemanticScorer
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.metrics.chair import CHAIR_METRICS
from cutline.metrics.corpus import Corpus
from cutline.metrics.diversity import compute_diversity
from cutline.metrics.statistics import (
    MetricStatistics,
    compute_bootstrap_scores,
    compute_confidence_interval,
    compute_p_values,
)
from cutline.metrics.tokenizers import TOKENIZERS, select_tokenizer
from cutline.outputs.resume import check_new_output_path
from cutline.storage.paths import parse_user_path


def validate_score_request(
    metrics: str | Sequence[str] | None,
    out: str | Path | None,
    overwrite: bool,
    inputs: Sequence[object] = (),
    objects: ObjectSource | None = None,
) -> None:
    """Raise an error if a metric is unavailable or `out` cannot be written, before any work is done."""
    names = parse_metric_names(metrics)
    if objects is not None and names and set(names).isdisjoint(CHAIR_METRICS):
        raise CutlineError(f"Only chair reads {format_parameter('objects')}. Add it to {format_parameter('metrics')}.")
    if out is not None:
        check_new_output_path(parse_user_path(out), OUTPUT_SUFFIXES, overwrite, (*inputs, objects))


@dataclass(frozen=True)
class ScoreArguments(RuntimeOptions, DataOptions):
    """The parameters of `score`.

    Attributes:
        candidates: The captions to score: a file in any supported format, the results of `caption`, a mapping
            from id to text, or a list that is parallel to `references`.
        references: Human captions, in the same forms. They may cover more splits than the candidates do.
        against: Another system's captions, for a paired test.
        metrics: Metric names, or `module:Class` for a custom metric. By default BLEU 1-4, METEOR, ROUGE-L and CIDEr-D.
            chair, self_retrieval, length, siglip_score, ref_siglip_score, sentence_similarity and meaning run only on
            request.
        objects: The objects in each image, for chair: a COCO instance file, or a mapping from id to category names.
            It adds chair to the default metrics.
        out: A report (.html), or the scores of each image (.json, .jsonl, .csv).
        overwrite: Replace `out` if it exists.
        frequencies: References from which CIDEr-D takes its document frequencies, instead of those being scored.
        training: The training captions, to count copies. By default the references' train split.
        tokeniser: ptb, words, characters, or spaces for pretokenized text. By default chosen from the references.
    """

    candidates: CaptionSource
    references: CaptionSource
    _: KW_ONLY
    against: CaptionSource | None = None
    metrics: str | Sequence[str] | None = None
    objects: ObjectSource | None = None
    out: str | Path | None = None
    overwrite: bool = False
    frequencies: CaptionSource | None = None
    training: CaptionSource | None = None
    tokeniser: str | None = None


@expand_arguments(ScoreArguments)
def score(args: ScoreArguments) -> Scores:
    """Score one caption per image against that image's references. The data options describe the references."""
    candidates, references, against = align_lists(args.candidates, args.references, args.against)
    tokenizer_name = args.tokeniser
    inputs = candidates, references, against, args.frequencies, args.training
    validate_score_request(args.metrics, args.out, args.overwrite, inputs, args.objects)
    if tokenizer_name is not None and tokenizer_name not in TOKENIZERS:
        raise CutlineError(
            f"{format_parameter('tokeniser')} cannot be {tokenizer_name!r}. Choose from {', '.join(TOKENIZERS)}."
        )

    diagnostics, options = Diagnostics(), select_options(args, DataOptions)
    reference_samples = load_samples(references, options, diagnostics)
    if isinstance(references, str | Path):
        reference_samples = keep_human_captions(Dataset(tuple(reference_samples))).samples
    candidate_samples = load_secondary_samples(candidates, options, diagnostics)
    captions = join_candidates(candidate_samples, reference_samples, "candidate", diagnostics)
    missing = report_missing_candidates(captions, reference_samples, diagnostics)
    baseline_captions = {}
    if against is not None:
        baseline_samples = load_secondary_samples(against, options, diagnostics)
        baseline_captions = _join_baseline(captions, baseline_samples, reference_samples, diagnostics)
    requested_names = parse_metric_names(args.metrics)
    semantic_scorer = SemanticScorer(requested_names, reference_samples, args.device, args.batch_size)
    captions = semantic_scorer.encode_images(captions, diagnostics.problems)
    baseline_captions = {index: text for index, text in baseline_captions.items() if index in captions}
    samples = [reference_samples[index] for index in captions]
    tokenizer_name = tokenizer_name or select_tokenizer([sample.texts for sample in samples])
    tokenize = TOKENIZERS[tokenizer_name]
    names = requested_names or select_default_metrics(tokenizer_name, diagnostics.notes)
    if args.objects is not None and not requested_names:
        names += CHAIR_METRICS
    object_scorer = None
    if set(names) & set(CHAIR_METRICS):
        object_scorer = ObjectScorer(args.objects, dict(zip(captions, samples, strict=True)))
        if args.objects is None:
            diagnostics.notes.append(
                "CHAIR counts every object that no reference mentions as absent. To compare with published scores, "
                f"pass a COCO instance file as {format_parameter('objects')}."
            )

    def tokenize_references(selected_samples: Sequence[Sample]) -> list[list[str]]:
        return [[tokenize(text) for text in texts] for texts in map(get_reference_texts, selected_samples) if texts]

    documents = []
    if "cider" in names and args.frequencies is not None:
        documents = tokenize_references(load_secondary_samples(args.frequencies, options, diagnostics))
        if len(documents) < 2:
            raise CutlineError("CIDEr's document frequencies need the references of at least two images.")
    elif "cider" in names and len(samples) == 1:
        documents = tokenize_references(reference_samples)
        reason = "CIDEr on one image has no document frequencies"
        if len(documents) > 1:
            diagnostics.notes.append(f"{reason}; they are taken from all {len(documents):,} images of the references.")
        else:
            diagnostics.notes.append(
                f"{reason}, and is omitted. Pass a reference corpus with {format_parameter('frequencies')}."
            )
            names, documents = [name for name in names if name != "cider"], []

    reference_tokens = dict(zip(captions, tokenize_references(samples), strict=True))

    def compute_metrics(texts: Mapping[int, str]) -> dict[str, MetricStatistics]:
        corpus = Corpus([tokenize(text) for text in texts.values()], [reference_tokens[index] for index in texts])
        ids = [reference_samples[index].id for index in texts]
        results = compute_token_metrics(names, ids, corpus, documents) | semantic_scorer.compute_metrics(
            texts, captions
        )
        if object_scorer:
            results |= {name: value for name, value in object_scorer.compute_metrics(texts).items() if name in names}
        if "length" in names:
            results["length"] = compute_length(texts.values(), tokenizer_name)
        return results

    metrics = compute_metrics(captions)
    if non_mean_names := [name for name in metrics if metrics[name].corpus_score_override is not None]:
        diagnostics.notes.append(
            f"No interval or test for {', '.join(non_mean_names)}: the score is not the mean over images."
        )
    comparisons = None
    if baseline_captions:
        paired_metrics = (
            metrics
            if len(baseline_captions) == len(captions)
            else compute_metrics({index: captions[index] for index in baseline_captions})
        )
        comparisons = _compare_systems(paired_metrics, compute_metrics(baseline_captions))
        if paired_metrics is not metrics:
            diagnostics.notes.append(
                f"The comparison is over the {len(baseline_captions):,} images that both systems captioned."
            )
    training_samples = (
        [sample for sample in reference_samples if sample.split == "train"]
        if args.training is None
        else load_secondary_samples(args.training, options, diagnostics)
    )
    image_scores = {name: (statistics.scale * statistics.image_scores).tolist() for name, statistics in metrics.items()}
    similarity_matrices = semantic_scorer.compute_similarity_matrices(captions)
    scores = Scores(
        values={name: statistics.scale * statistics.corpus_score for name, statistics in metrics.items()},
        intervals={
            name: compute_confidence_interval(metrics[name].scale * bootstrap_scores)
            for name, bootstrap_scores in compute_bootstrap_scores(metrics).items()
        },
        signature=_build_signature(
            tokenizer_name,
            list(reference_tokens.values()),
            documents,
            [*semantic_scorer.signature, *([object_scorer.signature] if object_scorer else [])],
        ),
        pictures=tuple(
            ScoredImage(
                sample.id,
                sample.name,
                caption,
                tuple(get_reference_texts(sample)),
                {name: image_scores[name][row] for name in image_scores},
                matrix,
                object_scorer.compare_objects(index, caption) if object_scorer else None,
            )
            for row, (sample, (index, caption), matrix) in enumerate(
                zip(samples, captions.items(), similarity_matrices, strict=True)
            )
        ),
        diversity=compute_diversity(
            list(map(tokenize, captions.values())),
            {text for texts in tokenize_references(training_samples) for text in texts},
        ),
        against=comparisons,
        missing=tuple(missing),
        problems=tuple(diagnostics.problems),
        notes=tuple(diagnostics.notes),
    )
    diagnostics.log_messages()
    if args.out is not None:
        write_scores(scores, samples, args.out)
    return scores


def _join_baseline(
    captions: Mapping[int, str],
    against: Sequence[Sample],
    reference_samples: Sequence[Sample],
    diagnostics: Diagnostics,
) -> dict[int, str]:
    """Return the other system's captions, and report the images that only one system captioned."""
    baseline_captions = join_candidates(against, reference_samples, "caption of the other system", diagnostics)
    if not baseline_captions.keys() & captions.keys():
        raise CutlineError("The two systems have no image in common, so they cannot be compared.")
    diagnostics.problems.extend(
        Problem(
            "unpaired-id",
            format_sample_label(reference_samples[index]),
            "has a caption from one system only; it is excluded from the paired test",
        )
        for index in sorted(baseline_captions.keys() ^ captions.keys())
    )
    return baseline_captions


def _compare_systems(
    metrics: Mapping[str, MetricStatistics], baseline_metrics: Mapping[str, MetricStatistics]
) -> dict[str, Comparison]:
    bootstrap_scores = compute_bootstrap_scores(metrics)
    baseline_bootstrap_scores = compute_bootstrap_scores(baseline_metrics)
    return {
        name: Comparison(
            metrics[name].scale * baseline_metrics[name].corpus_score,
            metrics[name].scale * (metrics[name].corpus_score - baseline_metrics[name].corpus_score),
            compute_confidence_interval(
                metrics[name].scale * (bootstrap_scores[name] - baseline_bootstrap_scores[name])
            ),
            p_value,
        )
        for name, p_value in compute_p_values(
            {name: metrics[name] for name in bootstrap_scores if name in baseline_bootstrap_scores},
            baseline_metrics,
        ).items()
    }


def _build_signature(
    tokenizer_name: str,
    references: Sequence[Sequence[str]],
    documents: Sequence[Sequence[str]],
    model_parts: Sequence[str],
) -> str:
    def format_digest(groups: Sequence[Sequence[str]]) -> str:
        """Format the image count, the text count and an order-independent hash of the tokens."""
        content = json.dumps(sorted(map(sorted, groups))).encode()
        return f"{len(groups)}/{sum(map(len, groups))}/{hashlib.sha256(content).hexdigest()[:8]}"

    parts = [f"tokeniser:{tokenizer_name}", f"references:{format_digest(references)}"]
    if documents:
        parts.append(f"frequencies:{format_digest(documents)}")
    return "|".join([*parts, *model_parts, f"cutline:{cutline.__version__}"])
