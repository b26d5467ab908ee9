"""`search --rerank`: rescores the best candidates with AdariBert, a cross-encoder over words and image patches."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.clips.frames import select_frame
from cutline.media.failures import track_successes
from cutline.media.images import ImageSource, PictureError
from cutline.models.adaribert.model import AdariBertModel
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.session import Array

type Ranking = list[tuple[str, float]]
"""Names and scores, best first."""
MIN_CANDIDATES, MAX_CANDIDATES = 100, 5000
RERANK_WEIGHT = 0.5
"""The standard deviation of the reranker's scores, as a fraction of that of the dual encoder's scores."""


class Reranker:
    def __init__(self, model: str | Path, get_image: Callable[[str], ImageSource], runtime: RuntimeConfig) -> None:
        self._model, self._get_image = AdariBertModel(model, runtime), get_image

    def get_candidate_count(self, top: int) -> int:
        """Return how many of the dual encoder's best results to rerank."""
        if top > MAX_CANDIDATES:
            raise CutlineError(
                f"{format_parameter('rerank')} supports no more than {MAX_CANDIDATES:,} images. "
                f"Lower {format_parameter('top')}."
            )
        return max(top, MIN_CANDIDATES)

    def rerank_images(
        self,
        ranking: Ranking,
        text: str | None,
        like_images: Sequence[ImageSource],
        report_problem: Callable[[Problem], None],
        timestamps: Mapping[str, float],
    ) -> Ranking:
        """An image that can no longer be read is passed to `report_problem` and omitted.

        For a clip, the frame at its entry in `timestamps` is scored.
        """
        model, retrieval_scores, patch_tokens = self._model, {}, []
        results = model.patch_encoder.encode(
            select_frame(self._get_image(name), timestamps.get(name)) for name, _ in ranking
        )

        def report_failure(hit: tuple[str, float], error: PictureError) -> None:
            report_problem(Problem("unreadable-picture", hit[0], str(error)))

        for (name, score), patches in track_successes("Reranking", ranking, results, report_failure):
            retrieval_scores[name] = score
            patch_tokens.append(patches.tokens)
        if not retrieval_scores:
            return []
        reranker_scores = [model.score_pairs(patch_tokens, [text])[:, 0]] if text else []
        if like_images:
            like_embedding = model.runner.embed_images(
                [model.encode_image(image).tokens for image in like_images]
            ).mean(0)
            reranker_scores.append(model.runner.embed_images(patch_tokens) @ like_embedding)
        scores = blend_scores(np.array(list(retrieval_scores.values())), reranker_scores)
        return sorted(zip(retrieval_scores, scores.tolist(), strict=True), key=lambda pair: -pair[1])


def blend_scores(scores: Array, reranker_scores: Sequence[Array]) -> Array:
    """Keep the dual encoder's `scores`, which reflect `--more`, `--not` and words that the reranker never saw."""
    z_scores = [(values - values.mean()) / max(values.std(), 1e-6) for values in reranker_scores]
    return np.asarray(scores + RERANK_WEIGHT * scores.std() * np.mean(z_scores, 0))
