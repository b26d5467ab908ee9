"""`evaluate --task match`: retrieval metrics for a dual encoder or an ADARIBERT model."""

import json
from collections.abc import Generator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cutline.api.evaluate.samples import select_evaluation_samples
from cutline.api.inputs import apply_training_columns, keep_human_captions, report_failed_inputs
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.failures import track_successes
from cutline.media.images import PictureError
from cutline.metrics.retrieval import (
    DISTRACTOR_COUNT,
    RANK_CUTOFFS,
    build_relevance_matrix,
    compute_alignment_accuracy,
    compute_image_retrieval_metrics,
    compute_retrieval_metrics,
)
from cutline.models.adaribert.config import is_adaribert_model
from cutline.models.adaribert.model import AdariBertModel
from cutline.models.dual_encoder.embedder import normalize_text
from cutline.models.dual_encoder.model import DualEncoder
from cutline.outputs.resume import check_new_output_path, translate_os_errors
from cutline.progress import track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.session import Array
from cutline.storage.atomic import write_atomically
from cutline.storage.paths import parse_user_path
from cutline.training.job import Example
from cutline.training.selection import shuffle_samples
from cutline.training.tasks.adaribert.evaluation import compute_mask_accuracies
from cutline.training.tasks.adaribert.pairs import ItemIndex, sample_negatives
from cutline.vision.patches import PatchFeatures
from cutline.vision.store import ImageFeatures

MAX_PAIRS = 400_000_000
"""Images times distinct texts. The score matrix then takes 2 GB."""
MAX_ADARIBERT_PAIRS, MAX_ADARIBERT_IMAGES = 5_000_000, 5000
"""ADARIBERT runs a forward pass per pair, and the patch features of all images are held in memory."""
_ADARIBERT_METRIC_LABELS = {
    "i2i_r1": "image to image, R@1",
    "i2i_r10": "image to image, R@10",
    "alignment": "alignment",
    "masked_tokens": "masked tokens",
    "masked_tokens_shuffled": "  with another image",
    "masked_adjectives": "masked adjectives",
    "masked_adjectives_shuffled": "  with another image",
}


@dataclass(frozen=True)
class MatchScores:
    """The result of `evaluate` for retrieval: images to texts (`i2t`) and texts to images (`t2i`)."""

    values: Mapping[str, float]
    """In percent, such as `i2t_r1` and `t2i_rank10`. Each is also an attribute."""
    images: int
    texts: int
    """The number of distinct texts."""
    signature: str
    problems: tuple[Problem, ...] = ()

    def __getattr__(self, name: str) -> float:
        if name not in self.__dict__.get("values", ()):
            raise AttributeError(name)
        return self.values[name]

    def to_json(self) -> dict[str, Any]:
        counts = {"images": self.images, "texts": self.texts, "signature": self.signature}
        return {**self.values, **counts, "problems": [asdict(problem) for problem in self.problems]}

    def __str__(self) -> str:
        columns = {
            f"{title}@{cutoff}": f"{key}{cutoff}"
            for title, key in (("R", "r"), ("Rank", "rank"))
            for cutoff in RANK_CUTOFFS
        }
        lines = [" " * 13 + "".join(f"{title:>9}" for title in columns)]
        for label, direction in (("image to text", "i2t"), ("text to image", "t2i")):
            lines.append(label + "".join(f"{self.values[f'{direction}_{key}']:9.1f}" for key in columns.values()))
        if rows := [
            f"{title:<27}{self.values[key]:6.1f}"
            for key, title in _ADARIBERT_METRIC_LABELS.items()
            if key in self.values
        ]:
            lines += ["", *rows]
        summary = (
            f"R: recall among all {self.images:,} images or {self.texts:,} distinct texts. "
            f"Rank: recall of each correct answer against up to {DISTRACTOR_COUNT} distractors."
        )
        return "\n".join([*lines, "", summary, self.signature])


def evaluate_retrieval(
    sources: Sequence[Source],
    options: DataOptions,
    runtime: RuntimeConfig,
    executor: Executor,
    model_name: str | Path | None,
    split: str,
    limit: int | None,
    out: str | Path | None,
    overwrite: bool,
) -> MatchScores:
    """Score a dual encoder or ADARIBERT on one split. The arguments are as for `evaluate`; `out` is a .json file."""
    if limit is not None and limit < 2:
        raise CutlineError(f"{format_parameter('limit')} must be at least 2 for retrieval, not {limit}.")
    if out is not None:
        check_new_output_path(parse_user_path(out), (".json",), overwrite, sources)
    model = AdariBertModel(model_name, runtime) if is_adaribert_model(model_name) else DualEncoder(model_name, runtime)
    dataset = keep_human_captions(read_dataset(sources, apply_training_columns(options, model.training, sources)))
    samples = _select_gallery(dataset, model, split, limit)

    examples, features, errors = [], [], dict[str, str]()
    encode = model.patch_encoder.encode if isinstance(model, AdariBertModel) else model.embedder.embed_images
    results: Generator[ImageFeatures | PatchFeatures | PictureError] = encode(
        (sample.image for sample in samples), executor
    )
    successes = track_successes(
        "Encoding images", samples, results, lambda sample, error: errors.update({sample.name: str(error)})
    )
    for sample, result in successes:
        examples.append(Example(sample, result.key))
        features.append(result.tokens if isinstance(result, PatchFeatures) else result.pooled.copy())
    problems = report_failed_inputs(dataset, errors)
    texts, relevance = build_relevance_matrix([map(normalize_text, example.sample.texts) for example in examples])
    if min(relevance.shape) < 2:
        raise CutlineError(f"The {split} split needs two readable images with different texts.")
    if isinstance(model, AdariBertModel):
        values = compute_adaribert_metrics(model, examples, features, texts, relevance)
    else:
        values = compute_retrieval_metrics(
            model.adapter.compute_scores(np.array(features), model.embedder.embed_texts(texts)), relevance
        )
    scores = MatchScores(values, len(examples), len(texts), _format_signature(model), problems)
    if out is not None:
        with translate_os_errors(path := parse_user_path(out)), write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(scores.to_json(), indent=2))
    return scores


def compute_adaribert_metrics(
    model: AdariBertModel, examples: Sequence[Example], patches: Sequence[Array], texts: Sequence[str], relevance: Array
) -> dict[str, float]:
    """Return percentages. `texts` are distinct and normalized; `relevance` is a boolean (images, texts) matrix."""
    original_by_normalized = {normalize_text(text): text for example in examples for text in example.sample.texts}
    original_texts = [original_by_normalized[text] for text in texts]
    related = ItemIndex(examples).get_related_mask(examples, texts)
    with track_progress("Scoring pairs", relevance.size) as advance:
        scores = model.score_pairs(patches, original_texts, advance)
    values = compute_retrieval_metrics(scores, relevance)
    image_relevance = related.astype(np.float32) @ relevance.T > 0  # (images, images)
    values |= compute_image_retrieval_metrics(model.runner.embed_images(patches), image_relevance)
    if not related.all():
        values["alignment"] = compute_alignment_accuracy(scores[relevance | ~related], relevance[relevance | ~related])

    tokenized, (image_indices, text_indices) = model.runner.tokenizer.tokenize(original_texts), relevance.nonzero()
    values |= compute_mask_accuracies(
        model.runner, [patches[i] for i in image_indices.tolist()], [tokenized[i] for i in text_indices.tolist()]
    )
    rows, negative_indices = sample_negatives(related.T[text_indices], np.random.default_rng(0))
    shuffled_values = compute_mask_accuracies(
        model.runner, [patches[i] for i in negative_indices], [tokenized[i] for i in text_indices[rows]]
    )
    return values | {f"{name}_shuffled": value for name, value in shuffled_values.items()}


def _format_signature(model: DualEncoder | AdariBertModel) -> str:
    if isinstance(model, AdariBertModel):
        return f"adaribert:{model.fingerprint[:8]}|kernel:{model.patch_encoder.encoder.runtime}"
    base, adapter = model.embedder.backbone.repository, model.adapter.fingerprint[:8] or "none"
    return f"matcher:{Path(base.name).name}@{base.revision[:8]}|adapter:{adapter}|kernel:{model.embedder.runtime}"


def _select_gallery(
    dataset: Dataset, model: DualEncoder | AdariBertModel, split: str, limit: int | None
) -> list[Sample]:
    samples = shuffle_samples(select_evaluation_samples(dataset, split, limit, model.image_splits).scored, 0)
    pair_count = len(samples) * len({text for sample in samples for text in sample.texts})
    if isinstance(model, AdariBertModel) and (pair_count > MAX_ADARIBERT_PAIRS or len(samples) > MAX_ADARIBERT_IMAGES):
        limits = f"{MAX_ADARIBERT_IMAGES:,} images and {MAX_ADARIBERT_PAIRS:,} pairs of an image and a text"
        raise CutlineError(f"This model is scored on at most {limits}. Pass {format_parameter('limit', 500)}.")
    if pair_count > MAX_PAIRS:
        raise CutlineError(
            f"These images and texts make more than {MAX_PAIRS:,} pairs. Pass {format_parameter('limit', 5000)}."
        )
    return samples
