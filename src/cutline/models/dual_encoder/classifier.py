"""A classifier of image embeddings that starts from the classes' text embeddings, and learns from any examples."""

import numpy as np

from cutline.runtime.session import Array
from cutline.vision.concepts.embeddings import LOGIT_SCALE

_RIDGE_PENALTY = 0.3  # For features whose total variance is 1.
_INTERCEPT_FEATURE = 0.1  # It is penalized like the others, so class frequencies count after about 30 examples.
_MIN_DEVIATION = 0.005  # Of one feature. Near-identical examples would otherwise magnify every difference.
_MIN_EXAMPLE_APPLICABILITY = 0.9
_SHARPNESS_GRID = np.geomspace(0.5, 4, 13)
_MIN_SCORE = 0.01  # Divided by the class count.


class FewShotClassifier:
    """Zero-shot probabilities, plus a ridge regression of their errors on the examples.

    The examples' leave-one-out predictions determine how far the texts are trusted, as a class name may be a code that
    means nothing to the model, and calibrate the probabilities.
    """

    def __init__(
        self, class_embeddings: Array, examples: Array, labels: Array, other_embeddings: Array | None = None
    ) -> None:
        """The embeddings are unit rows. `labels` has the class index of each row of `examples`, which may be empty.

        An image that is closer to a row of `other_embeddings` than to any class gets low probabilities for all of them.
        A row is ignored if that is also true of the examples, and must win by more if there are many examples.
        """
        self._other_embeddings = class_embeddings[:0] if other_embeddings is None else other_embeddings
        self._margin_offsets = np.zeros(len(self._other_embeddings))
        self._class_embeddings, self._class_count = class_embeddings, len(class_embeddings)
        self._text_weight, self._sharpness = 1.0, 1.0
        self._weights: Array | None = None
        if len(examples):
            self._fit(examples, labels)
            self._fit_margin_offsets(examples)

    def predict_probabilities(self, embedding: Array) -> Array:
        """Return the probability of each class for one unit embedding."""
        scores = 1 / self._class_count + self._text_weight * self._compute_text_scores(embedding)
        if self._weights is not None:
            scores += self._compute_features(embedding[None])[0] @ self._weights
        applicabilities = _compute_sigmoid(self._compute_margins(embedding) + self._margin_offsets)
        return np.asarray(self._sharpen(scores, self._sharpness) * float(applicabilities.min(initial=1)))

    def _compute_margins(self, embeddings: Array) -> Array:
        """Return the best class's logit minus that of each row of `other_embeddings`: (..., rows)."""
        best_similarities = (embeddings @ self._class_embeddings.T).max(-1, keepdims=True)
        return np.asarray(LOGIT_SCALE * (best_similarities - embeddings @ self._other_embeddings.T))

    def _fit_margin_offsets(self, examples: Array) -> None:
        """Shift the margins so that none is negative on an example. The prior of an unseen class falls as 1 / count."""
        margins = self._compute_margins(examples)
        offsets = np.maximum(0, -margins.min(0)) + np.log(max(1, len(examples) / 2))
        is_competing = _compute_sigmoid(margins).mean(0) >= _MIN_EXAMPLE_APPLICABILITY
        self._margin_offsets = np.where(is_competing, offsets, np.inf)

    def _fit(self, examples: Array, labels: Array) -> None:
        self._statistics = [
            (block.mean(0), np.sqrt(2 * block.var(0).clip(_MIN_DEVIATION**2).sum()))
            for block in self._get_blocks(examples)
        ]
        features = self._compute_features(examples)  # (examples, features)
        solver = np.linalg.solve(features.T @ features + _RIDGE_PENALTY * np.eye(features.shape[1]), features.T)
        leverages = np.einsum("ij,ji->i", features, solver)[:, None]
        targets = np.eye(self._class_count)[labels] - 1 / self._class_count
        text_scores = self._compute_text_scores(examples)
        # The leave-one-out residual is `target_residuals - text_weight * text_residuals`. Its square is minimized, with
        # one pseudo-observation for a weight of 1.
        target_residuals, text_residuals = (
            (values - features @ (solver @ values)) / (1 - leverages) for values in (targets, text_scores)
        )
        text_weight = (np.vdot(target_residuals, text_residuals) + 1) / (np.vdot(text_residuals, text_residuals) + 1)
        self._text_weight = float(np.clip(text_weight, 0, 1))
        self._weights = solver @ (targets - self._text_weight * text_scores)
        held_out_scores = 1 / self._class_count + targets - target_residuals + self._text_weight * text_residuals

        def compute_log_posterior(sharpness: float) -> float:
            likelihoods = self._sharpen(held_out_scores, sharpness)[np.arange(len(labels)), labels]
            # The floor limits the influence of a mislabeled example, or of the only example of a class.
            return float(np.log(likelihoods + _MIN_SCORE).sum() - np.log(sharpness) ** 2)

        self._sharpness = max(_SHARPNESS_GRID.tolist(), key=compute_log_posterior)

    def _compute_text_scores(self, embeddings: Array) -> Array:
        """Return the zero-shot probabilities minus their mean."""
        logits = LOGIT_SCALE * embeddings @ self._class_embeddings.T
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True)) - 1 / self._class_count)

    def _get_blocks(self, embeddings: Array) -> tuple[Array, Array]:
        """The second block gives as much weight to the few directions that separate the classes as to all others."""
        return embeddings, embeddings @ (self._class_embeddings - self._class_embeddings.mean(0)).T

    def _compute_features(self, embeddings: Array) -> Array:
        blocks = [
            (block - mean) / deviation
            for block, (mean, deviation) in zip(self._get_blocks(embeddings), self._statistics, strict=True)
        ]
        return np.hstack([*blocks, np.full((len(embeddings), 1), _INTERCEPT_FEATURE)])

    def _sharpen(self, scores: Array, sharpness: float) -> Array:
        weights = scores.clip(_MIN_SCORE / self._class_count) ** sharpness
        return np.asarray(weights / weights.sum(-1, keepdims=True))


def _compute_sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
