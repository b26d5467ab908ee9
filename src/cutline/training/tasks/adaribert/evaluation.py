"""AdariBert's masked-token accuracy, and the calibration of its pair scores."""

from collections.abc import Sequence

import numpy as np

from cutline.models.adaribert.model import AdariBertRunner
from cutline.models.adaribert.tokenization import TokenizedText
from cutline.runtime.session import Array
from cutline.training.tasks.adaribert.losses import CONTRASTIVE_LOGIT_SCALE, sample_word_mask
from cutline.training.tasks.adaribert.recipe import MaskingConfig

_UNIFORM_MASKING, _ADJECTIVE_MASKING = MaskingConfig(0.15, 0.15), MaskingConfig(1.0, 0.0)
_NEWTON_STEPS = 50


def compute_mask_accuracies(
    runner: AdariBertRunner, patch_features: Sequence[Array], texts: Sequence[TokenizedText]
) -> dict[str, float]:
    """Return the percentage of masked tokens that are predicted correctly from each image and its text.

    `masked_tokens` masks 15% of the words, with a fixed seed. `masked_adjectives` masks all adjectives at once.
    """
    accuracies = {}
    for name, config in (("masked_tokens", _UNIFORM_MASKING), ("masked_adjectives", _ADJECTIVE_MASKING)):
        rng = np.random.default_rng(0)
        pairs = ((f, sample_word_mask(text, config, rng)) for f, text in zip(patch_features, texts, strict=True))
        if masked_pairs := [(features, text) for features, text in pairs if text.is_masked.any()]:
            images, masked_texts = zip(*masked_pairs, strict=True)
            predictions = np.concatenate([p.argmax(1) for p in runner.predict_masked_tokens(images, masked_texts)])
            labels = np.concatenate([text.tokens[text.is_masked] for _, text in masked_pairs])
            accuracies[name] = 100 * float(np.mean(predictions == labels))
    return accuracies


def fit_logit_weights(pair_features: Array, is_positive: Array, use_contrast: bool) -> Array:
    """Fit the weights that map `pair_features`, (pairs, 3), to the log-odds of a match under balanced classes.

    The network memorizes its training pairs, so its logits are overconfident on new pairs. This is logistic regression
    with an L2 penalty toward those logits, which keeps it stable on small validation sets.
    """
    scales = np.array([1, use_contrast * CONTRASTIVE_LOGIT_SCALE, 1])
    prior, x = np.array([0.5, 0.5, 0]), pair_features * scales
    sample_weights, weights = np.where(is_positive, 1, is_positive.sum() / max(1, (~is_positive).sum())), prior.copy()
    # An upper bound replaces the Hessian (Böhning and Lindsay 1988), so that no Newton step overshoots.
    hessian_bound = (x.T * sample_weights) @ x / 4 + np.eye(3)
    for _ in range(_NEWTON_STEPS):
        probabilities = (1 + np.tanh(x @ weights / 2)) / 2
        gradient = x.T @ (sample_weights * (probabilities - is_positive)) + weights - prior
        weights -= np.linalg.solve(hessian_bound, gradient)
    return np.asarray(weights * scales, np.float32)
