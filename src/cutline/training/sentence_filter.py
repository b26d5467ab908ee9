"""Removal of the sentences in multi-sentence training texts that do not describe their images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cutline.media.failures import track_successes
from cutline.models.dual_encoder.embedder import split_sentences
from cutline.models.dual_encoder.model import DEFAULT_DUAL_ENCODER, DualEncoder
from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.session import Array
from cutline.training.job import Example

_MAX_NEGATIVE_ITEMS = 1000


@dataclass(frozen=True)
class SentenceFilterConfig:
    enabled: bool = False
    model: str = DEFAULT_DUAL_ENCODER
    """The dual encoder that scores sentences: a SigLIP model, or a directory trained with the recipe `match`."""
    threshold: float = 0.85
    """A sentence is kept if it matches its own images better than it matches this fraction of the other groups."""

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError("threshold must be from 0 to 1")


def get_filter_fingerprint(config: SentenceFilterConfig, runtime: RuntimeConfig) -> list[str]:
    """Identify the filter's model. Loading it here also reports an invalid `config.model` before training starts."""
    if not config.enabled:
        return []
    model = DualEncoder(config.model, runtime)
    return [model.embedder.config.revision or "", model.adapter.fingerprint]


def filter_sentences(
    examples: Sequence[Example], config: SentenceFilterConfig, runtime: RuntimeConfig
) -> list[Example]:
    """Drop the sentences that score below `config.threshold`. Each text keeps at least its best sentence.

    Use this only on training texts: filtering evaluation texts would inflate the scores.
    """
    if not config.enabled:
        return list(examples)
    results, dropped_count, scored_count = [], 0, 0
    for example, scores in zip(examples, score_sentences(examples, DualEncoder(config.model, runtime)), strict=True):
        texts = []
        for text in example.sample.texts:
            selected = sentences = split_sentences(text)
            if scores and len(sentences) > 1:
                min_score = min(config.threshold, max(scores[sentence] for sentence in sentences))
                selected = [sentence for sentence in sentences if scores[sentence] >= min_score]
                dropped_count += len(sentences) - len(selected)
                scored_count += len(sentences)
            texts.append(text if selected == sentences else " ".join(selected))
        results.append(replace(example, sample=replace(example.sample, texts=tuple(texts))))
    log_info(f"The sentence filter dropped {dropped_count:,} of {scored_count:,} sentences in multi-sentence texts.")
    return results


def score_sentences(examples: Sequence[Example], model: DualEncoder) -> list[dict[str, float]]:
    """Score each sentence of a multi-sentence text by the fraction of other groups that it matches less well.

    Images with the same group and texts form one item, whose similarity is the maximum over its images. A percentile
    rank needs no calibration, and it penalizes generic sentences that match every image.
    """
    example_sentences = [
        [sentence for parts in map(split_sentences, example.sample.texts) if len(parts) > 1 for sentence in parts]
        for example in examples
    ]
    sentence_ids = {s: index for index, s in enumerate(dict.fromkeys(s for row in example_sentences for s in row))}
    results: list[dict[str, float]] = [{} for _ in examples]
    if not sentence_ids or not (image_embeddings := _embed_readable_images(examples, model)):
        return results
    text_embeddings = model.adapter.project("texts", model.embedder.embed_texts(list(sentence_ids)))
    text_embeddings -= text_embeddings.mean(0)  # Centering removes the advantage of images that match every sentence.
    items: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for index in image_embeddings:
        example = examples[index]
        items.setdefault((example.sample.group or example.key, example.sample.texts), []).append(index)
    negatives = sorted(items, key=lambda item: examples[items[item][0]].key)[:_MAX_NEGATIVE_ITEMS]
    negative_embeddings = np.array([image_embeddings[index] for item in negatives for index in items[item]])
    item_offsets = np.cumsum([0, *(len(items[item]) for item in negatives[:-1])])
    negative_groups = np.array([group for group, _ in negatives])
    for (group, _), indices in items.items():
        sentences = example_sentences[indices[0]]
        queries = text_embeddings[[sentence_ids[sentence] for sentence in sentences]].T  # (embedding_size, sentences)
        positive_scores = (np.array([image_embeddings[index] for index in indices]) @ queries).max(0)  # (sentences,)
        # (negatives, sentences)
        negative_scores = np.maximum.reduceat(negative_embeddings @ queries, item_offsets)[negative_groups != group]
        percentiles = 1 - (negative_scores > positive_scores).sum(0) / (len(negative_scores) + 1)
        for index in indices:
            results[index] = dict(zip(sentences, percentiles.tolist(), strict=True))
    return results


def _embed_readable_images(examples: Sequence[Example], model: DualEncoder) -> dict[int, Array]:
    """Return the embeddings by example index."""
    results = model.embedder.embed_images(example.sample.image for example in examples)
    successes = track_successes("Scoring sentences", range(len(examples)), results, lambda *_: None)
    return {index: model.adapter.project("pictures", features.pooled) for index, features in successes}
