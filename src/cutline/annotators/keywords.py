"""`caption --keywords`: tags each image with the matching keywords from a list."""

from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from cutline.annotators.base import AnnotationOptions, Annotator
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.media.failures import filter_successes, map_each_success
from cutline.media.images import ImageSource, PictureError
from cutline.media.text_files import decode_text, extract_texts
from cutline.models.adaribert.config import is_adaribert_model
from cutline.models.dual_encoder.embedder import l2_normalize, normalize_text
from cutline.models.dual_encoder.model import DualEncoder
from cutline.outputs.fields import KEYWORDS, FieldValue
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import IN_PROCESS, Executor
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import parse_user_path

MAX_KEYWORD_COUNT, MAX_KEYWORD_LENGTH = 50_000, 500
_MAX_FILE_BYTES = 10_000_000
_MIN_MARGIN_OVER_BASELINE = 0.03  # Over the keyword's median similarity to the reference images.
_MAX_GAP_TO_BEST = 0.035  # To the score of the image's best keyword.


class Keyword(NamedTuple):
    word: str
    score: float


class KeywordAnnotator(Annotator):
    """Selects keywords for each image independently of the other images in the run."""

    fields = (KEYWORDS,)

    def __init__(
        self,
        words: str | Path | Sequence[str],
        model: str | Path | DualEncoder | None,
        runtime: RuntimeConfig,
        max_keywords: int = 5,
    ) -> None:
        """`words` is a list or a file path. `model` is as for `search`, or an `adaribert` model directory."""
        if max_keywords < 1:
            raise CutlineError("max_keywords must be at least 1.")
        self.words = _load_keywords(words)
        self._scorer = (
            _MaskedTokenScorer(model, self.words, runtime)
            if is_adaribert_model(model)
            else _SimilarityScorer(model if isinstance(model, DualEncoder) else DualEncoder(model, runtime), self.words)
        )
        self._max_keywords = max_keywords
        self.fingerprint = compute_cache_key(self.words, max_keywords, *self._scorer.fingerprint_parts)

    @classmethod
    def from_options(cls, options: AnnotationOptions, model: str | None, runtime: RuntimeConfig) -> Self | None:
        """With `auto_keywords`, that annotator fills the field, and calls this one."""
        return None if options.keywords is None or options.auto_keywords else cls(options.keywords, model, runtime)

    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Sequence[FieldValue] | PictureError]:
        results = self.select_keywords((sample.image for sample in samples), executor)
        return map_each_success(lambda keywords: [tuple(keyword.word for keyword in keywords)], results)

    def select_keywords(
        self, images: Iterable[ImageSource], executor: Executor = IN_PROCESS
    ) -> Generator[list[Keyword] | PictureError]:
        """Yield for each image, in order, its keywords by descending score (possibly none) or an error."""
        return map_each_success(self._select_top_k, self._scorer.score_images(images, executor))

    def _select_top_k(self, scores: Array) -> list[Keyword]:
        top_indices = np.argsort(-scores, kind="stable")[: self._max_keywords]
        return [Keyword(self.words[i], float(scores[i])) for i in top_indices if scores[i] > -np.inf]


class _MaskedTokenScorer:
    """Scores keywords by ADARIBERT's masked-token predictions."""

    def __init__(self, model: str | Path, words: Sequence[str], runtime: RuntimeConfig) -> None:
        from cutline.models.adaribert.model import AdariBertModel, MaskFiller

        adaribert = AdariBertModel(model, runtime)
        self._patch_encoder, self._mask_filler = adaribert.patch_encoder, MaskFiller(adaribert, words)
        self.fingerprint_parts = adaribert.patch_encoder.key, adaribert.fingerprint

    def score_images(self, images: Iterable[ImageSource], executor: Executor) -> Generator[Array | PictureError]:
        """Yield one score per keyword, which is -inf if the keyword does not match."""
        results = self._patch_encoder.encode(images, executor)
        return map_each_success(lambda patches: self._mask_filler.score_words(patches.tokens), results)


class _SimilarityScorer:
    """Scores keywords by a dual encoder's cosine similarity."""

    def __init__(self, model: DualEncoder, words: Sequence[str]) -> None:
        self._model = model
        self.fingerprint_parts = model.embedder.store.key, model.adapter.fingerprint
        self._base_embeddings = model.embedder.embed_texts(words)
        self._adapted_embeddings = model.adapter.project("texts", self._base_embeddings)
        self._offsets = model.adapter.compute_offsets("texts", self._adapted_embeddings)
        self._baselines = np.median(self._get_reference_embeddings() @ self._adapted_embeddings.T, 0)

    def score_images(self, images: Iterable[ImageSource], executor: Executor) -> Generator[Array | PictureError]:
        """Yield one score per keyword, which is -inf if the keyword does not match."""
        results = self._model.embedder.embed_images(images, executor)
        return map_each_success(lambda features: self._score_embedding(features.pooled), results)

    def _score_embedding(self, pooled: Array) -> Array:
        model = self._model
        embedding = model.adapter.project("pictures", pooled[None])
        similarities = self._adapted_embeddings @ embedding[0]
        scores = similarities - self._offsets - model.adapter.compute_offsets("pictures", embedding)
        is_match = self._base_embeddings @ l2_normalize(pooled) >= model.thresholds.weak
        is_match |= scores >= model.adapter.score_threshold
        scores = np.where(is_match & (similarities - self._baselines >= _MIN_MARGIN_OVER_BASELINE), scores, -np.inf)
        return np.where(scores >= scores.max() - _MAX_GAP_TO_BEST, scores, -np.inf)

    def _get_reference_embeddings(self) -> Array:
        """Return embeddings of the adapter's training images or, without an adapter, of the calibration images."""
        if (embeddings := self._model.adapter.training_image_embeddings) is not None:
            return embeddings[:1000]
        embedder = self._model.embedder
        results = embedder.embed_images(map(Image.fromarray, embedder.backbone.spec.load_examples()))
        return l2_normalize(np.array([result.pooled for result in filter_successes(results)]))


def _load_keywords(words: str | Path | Sequence[str]) -> list[str]:
    """Return the distinct keywords, each in its first spelling."""
    source = "The list of keywords"
    if isinstance(words, str | Path):
        source, words = str(words), _read_keyword_file(parse_user_path(words))
    keywords_by_normalized_text: dict[str, str] = {}
    for word in filter(None, extract_texts(list(words))):
        keywords_by_normalized_text.setdefault(normalize_text(word), word)
    if (
        not 0 < len(keywords_by_normalized_text) <= MAX_KEYWORD_COUNT
        or max(map(len, keywords_by_normalized_text)) > MAX_KEYWORD_LENGTH
    ):
        raise CutlineError(
            f"{source} must have from 1 to {MAX_KEYWORD_COUNT:,} words or phrases, one per line, "
            f"each of at most {MAX_KEYWORD_LENGTH} characters."
        )
    return list(keywords_by_normalized_text.values())


def _read_keyword_file(path: Path) -> list[str]:
    """A file with a single line is comma-separated."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CutlineError(f"{path}: cannot be read ({error.strerror or error}). Pass a file of keywords.") from error
    if len(content) > _MAX_FILE_BYTES:
        raise CutlineError(
            f"{path} is larger than {_MAX_FILE_BYTES // 10**6} MB. Pass a file with one keyword per line."
        )
    lines = decode_text(content, path).strip().splitlines()
    return lines[0].split(",") if len(lines) == 1 else lines
