"""The metrics that need a model. Each embedding is computed once, and only if a requested metric uses it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cutline.api.score.inputs import format_sample_label, get_reference_texts
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.failures import track_successes
from cutline.media.images import PictureError
from cutline.metrics import semantic as meaning
from cutline.metrics.semantic import Embeddings
from cutline.metrics.statistics import MetricStatistics
from cutline.runtime.config import RuntimeConfig, detect_runtime, validate_runtime_options

if TYPE_CHECKING:
    from cutline.text.embedder import TextEmbedder

DUAL_ENCODER_MODEL = "google/siglip2-base-patch16-224"
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# It must differ from every model that selects captions, which would otherwise be scored on its own objective.
RETRIEVAL_MODEL = "sentence-transformers/all-mpnet-base-v2"
SEMANTIC_METRICS = ("siglip_score", "ref_siglip_score", "sentence_similarity", "meaning", "self_retrieval")


class SemanticScorer:
    """Scores captions that are keyed by sample index. It loads no model if `names` has no semantic metric."""

    def __init__(
        self, names: Collection[str], samples: Sequence[Sample], device: str | None, batch_size: int | None
    ) -> None:
        validate_runtime_options(device, batch_size)
        self._runtime_options = device, batch_size
        self._names, self._samples = [name for name in names if name in SEMANTIC_METRICS], samples
        self._needs_images = bool(set(self._names) - {"sentence_similarity", "self_retrieval"})
        self._needs_sentence_model = bool(set(self._names) & {"sentence_similarity", "meaning"})
        self._image_embeddings: dict[int, Embeddings] = {}
        self._text_embeddings: dict[tuple[TextEmbedder, str], Embeddings] = {}
        self.signature: list[str] = []

    def encode_images(self, captions: Mapping[int, str], problems: list[Problem]) -> dict[int, str]:
        """Encode the images, and return the captions of those that could be opened."""
        if not self._needs_images:
            return dict(captions)
        from cutline.vision.backbone import EncoderConfig
        from cutline.vision.encoder import ImageEncoder

        encoder, failures = ImageEncoder(EncoderConfig(DUAL_ENCODER_MODEL), self._runtime), list[Problem]()
        results = encoder.encode(self._samples[index].image for index in captions)

        def report_failure(index: int, error: PictureError) -> None:
            failures.append(
                Problem("unreadable-picture", format_sample_label(self._samples[index]), f"{error}; not scored")
            )

        for index, features in track_successes("Encoding images", list(captions), results, report_failure):
            self._image_embeddings[index] = features.pooled.copy()
        if not self._image_embeddings:
            raise CutlineError(
                f"No image could be opened ({failures[0]}). Set {format_parameter('images')} to the image directory."
            )
        problems += failures
        self.signature.append(f"kernel:{encoder.runtime}")
        return {index: captions[index] for index in self._image_embeddings}

    def compute_metrics(self, captions: Mapping[int, str], all_indices: Collection[int]) -> dict[str, MetricStatistics]:
        """`all_indices` are the samples among which `self_retrieval` searches. They include those of `captions`."""
        values = {}
        if self._needs_images:
            candidates = self._embed_texts(self._dual_encoder, list(captions.values()))
            siglip_scores = meaning.compute_siglip_score(
                np.array([self._image_embeddings[index] for index in captions]), candidates
            )
            values["siglip_score"] = siglip_scores
            if "ref_siglip_score" in self._names:
                references = self._embed_references(self._dual_encoder, captions)
                values["ref_siglip_score"] = meaning.compute_ref_siglip_score(siglip_scores, candidates, references)
        if self._needs_sentence_model:
            values["sentence_similarity"] = meaning.compute_sentence_similarity(*self._embed_sentences(captions))
        if "meaning" in self._names:
            values["meaning"] = meaning.compute_meaning_score(values["siglip_score"], values["sentence_similarity"])
        if "self_retrieval" in self._names:
            rows = {index: row for row, index in enumerate(all_indices)}
            values["self_retrieval"] = meaning.compute_self_retrieval(
                self._embed_texts(self._retrieval_model, list(captions.values())),
                self._embed_references(self._retrieval_model, all_indices),
                [rows[index] for index in captions],
            )
        has_text = [bool(caption.strip()) for caption in captions.values()]
        return {name: MetricStatistics.from_image_scores(np.where(has_text, values[name], 0)) for name in self._names}

    def compute_similarity_matrices(self, captions: Mapping[int, str]) -> Sequence[list[list[float]] | None]:
        if not self._needs_sentence_model:
            return [None] * len(captions)
        return [
            cosines.round(3).tolist()
            for cosines in map(meaning.compute_similarity_matrix, *self._embed_sentences(captions))
        ]

    @cached_property
    def _runtime(self) -> RuntimeConfig:
        """Detected on first use, because detection imports an inference library."""
        return detect_runtime(*self._runtime_options)

    @cached_property
    def _dual_encoder(self) -> TextEmbedder:
        return self._load_embedder("matcher", DUAL_ENCODER_MODEL)

    @cached_property
    def _sentence_model(self) -> TextEmbedder:
        return self._load_embedder("sentences", SENTENCE_MODEL)

    @cached_property
    def _retrieval_model(self) -> TextEmbedder:
        return self._load_embedder("retrieval", RETRIEVAL_MODEL)

    def _load_embedder(self, role: str, model: str) -> TextEmbedder:
        from cutline.text.embedder import TextEmbedder

        embedder = TextEmbedder(model, None, self._runtime)
        self.signature.append(f"{role}:{model}@{embedder.files.revision[:8]}")
        return embedder

    def _embed_sentences(self, captions: Mapping[int, str]) -> tuple[Embeddings, list[Embeddings]]:
        model = self._sentence_model
        return self._embed_texts(model, list(captions.values())), self._embed_references(model, captions)

    def _embed_references(self, model: TextEmbedder, indices: Collection[int]) -> list[Embeddings]:
        groups = [get_reference_texts(self._samples[index]) for index in indices]
        embeddings = self._embed_texts(model, [text for group in groups for text in group])
        return np.split(embeddings, np.cumsum([len(group) for group in groups[:-1]], dtype=int))

    def _embed_texts(self, model: TextEmbedder, texts: Sequence[str]) -> Embeddings:
        pending_texts = [text for text in dict.fromkeys(texts) if (model, text) not in self._text_embeddings]
        self._text_embeddings.update(
            zip(((model, text) for text in pending_texts), model.embed(pending_texts), strict=True)
        )
        return np.array([self._text_embeddings[model, text] for text in texts])
