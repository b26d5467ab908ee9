"""Generate, filter and cache paraphrases of training captions."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cutline.errors import CutlineError
from cutline.progress import log_info, track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.storage.cache import compute_cache_key, get_cache_directory, read_entry, write_entry
from cutline.text.embedder import TextEmbedder
from cutline.text.paraphrases.checks import Verdict, classify_paraphrase, is_copy

_VERSION = 1  # Of the decoding in generation.py. Checks run after the cache is read, so they are not in the key.

Candidates = dict[str, tuple[str, float]]
"""Maps each text to its unchecked paraphrase and their cosine similarity."""


@dataclass(frozen=True)
class ParaphraseConfig:
    enabled: bool = False
    model: str = "google/flan-t5-small"
    """The Hub id or directory of a transformers sequence-to-sequence model."""
    revision: str | None = None
    prompt: str = "{text}\nWrite a sentence with the same meaning."
    """`{text}` is replaced by the caption."""
    similarity_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    min_similarity: float = 0.85
    """The minimum cosine similarity between a paraphrase and its source."""

    def __post_init__(self) -> None:
        if "{text}" not in self.prompt:
            raise ValueError("prompt must contain {text}, which is replaced by the caption")
        if not 0 <= self.min_similarity <= 1:
            raise ValueError("min_similarity must be from 0 to 1")


class Paraphraser:
    def __init__(self, config: ParaphraseConfig, runtime: RuntimeConfig) -> None:
        self._repository, self._runtime = ModelRepository.resolve(config.model, config.revision), runtime
        model_config = self._repository.read_json("config.json")
        # Speech and vision models are also encoder-decoders, but their encoders do not take tokens.
        non_text_keys = {"num_mel_bins", "input_feat_per_channel", "encoder", "vision_config", "backbone_config"}
        if (
            not model_config.get("is_encoder_decoder")
            or "vocab_size" not in model_config
            or non_text_keys & set(model_config)
        ):
            raise CutlineError(
                f"{config.model} is a {model_config.get('model_type')} model. Set paraphrases.model to a "
                f"sequence-to-sequence model of text, such as {ParaphraseConfig.model}."
            )
        self._embedder = TextEmbedder(config.similarity_model, None, runtime)
        self.config = replace(config, model=self._repository.name, revision=self._repository.revision)
        self._cache_key = compute_cache_key(
            self._repository.revision, model_config, config.prompt, self._embedder.files.revision, _VERSION
        )

    def __call__(self, texts: Sequence[str]) -> list[str | None]:
        """Return one paraphrase per text, or None where it fails a check."""
        directory = get_cache_directory("paraphrases", self._cache_key)
        candidates = _read_shards(directory)
        if pending_texts := sorted(set(texts) - set(candidates)):
            with track_progress("Paraphrasing", len(pending_texts)) as advance:
                for batch in self._generate_candidates(pending_texts):
                    write_entry(directory / f"{compute_cache_key(batch)}.shard", json.dumps(batch).encode())
                    candidates |= batch
                    advance(len(batch))
        verdicts = [self._classify_candidate(text, *candidates[text]) for text in texts]
        counts = Counter(verdicts)
        log_info(
            f"Paraphrases: {counts['kept']:,} kept of {len(texts):,}; {counts['repeated']:,} repeated their source, "
            f"{counts['meaning']:,} changed its meaning, {counts['junk']:,} were unusable."
        )
        return [
            candidates[text][0] if verdict == "kept" else None for text, verdict in zip(texts, verdicts, strict=True)
        ]

    def _classify_candidate(self, text: str, paraphrase: str, similarity: float) -> Verdict:
        verdict = classify_paraphrase(text, paraphrase, self.config.prompt)
        return "meaning" if verdict == "kept" and similarity < self.config.min_similarity else verdict

    def _generate_candidates(self, texts: list[str]) -> Iterator[Candidates]:
        from cutline.text.paraphrases.generation import ParaphraseGenerator

        for batch in ParaphraseGenerator(self._repository, self.config.prompt, self._runtime)(texts):
            changed_texts = [text for text, paraphrase in batch.items() if paraphrase and not is_copy(text, paraphrase)]
            similarities = {}
            if changed_texts:
                embeddings = self._embedder.embed([*changed_texts, *(batch[text] for text in changed_texts)])
                source_embeddings, paraphrase_embeddings = np.split(
                    embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True), 2
                )
                similarities = dict(
                    zip(changed_texts, (source_embeddings * paraphrase_embeddings).sum(1).tolist(), strict=True)
                )
            yield {text: (paraphrase, round(similarities.get(text, 1.0), 4)) for text, paraphrase in batch.items()}


def _read_shards(directory: Path) -> Candidates:
    """Read the cached paraphrases. Shards are content-addressed and immutable, so no lock is needed."""
    candidates: Candidates = {}
    for path in sorted(directory.glob("*.shard")):
        if content := read_entry(path):
            candidates |= json.loads(bytes(content))
    return candidates
