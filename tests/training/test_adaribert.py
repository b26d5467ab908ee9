from itertools import product

import numpy as np
import pytest

from cutline import CutlineError
from cutline.datasets.sample import Sample
from cutline.models.adaribert.tokenization import TokenizedText
from cutline.training.job import Example
from cutline.training.recipe import load_recipe
from cutline.training.tasks.adaribert.evaluation import fit_logit_weights
from cutline.training.tasks.adaribert.losses import compute_task_weights, sample_word_mask
from cutline.training.tasks.adaribert.pairs import ItemIndex, sample_negatives
from cutline.training.tasks.adaribert.recipe import AdariBertRecipe, MaskingConfig


def test_adaptive_weights_are_positive_sum_to_one_and_favor_the_larger_loss():
    for losses in product([0, 0.5, 3**0.5, 11, 1e30], repeat=3):
        weights = list(compute_task_weights(dict(zip("abc", losses, strict=True)), True).values())
        assert min(weights) > 0 and sum(weights) == pytest.approx(1)
    assert compute_task_weights({"a": 0, "b": 50, "c": 0}, True) == pytest.approx({"a": 2 / 7, "b": 3 / 7, "c": 2 / 7})
    assert compute_task_weights({"a": 0, "b": 50}, False) == {"a": 0.5, "b": 0.5}


def test_adjectives_and_other_words_are_masked_at_separate_rates():
    text = TokenizedText(np.arange(40_000), np.arange(40_000), ["soft", "chair"] * 20_000)
    is_masked = sample_word_mask(text, MaskingConfig(0.135, 0.015), np.random.default_rng(0)).is_masked
    assert is_masked.reshape(-1, 2).mean(0) == pytest.approx([0.135, 0.015], rel=0.1)


def test_negatives_are_never_from_the_same_item():
    rows = [
        ("k0", "Soft.", None),
        ("k1", " soft.", None),
        ("k2", "Tall.", "g"),
        ("k3", "Oak.", "g"),
        ("k0", "Red.", None),
    ]
    examples = [Example(Sample(text, text, b"", (text,), group=group), key) for key, text, group in rows]
    is_related = ItemIndex(examples).get_related_mask(examples, [text for _, text, _ in rows])
    rng = np.random.default_rng(0)
    negatives = np.array([sample_negatives(is_related, rng)[1] for _ in range(100)])
    assert [set(column) for column in negatives.T] == [{2, 3}, {2, 3, 4}, {0, 1, 4}, {0, 1, 4}, {2, 3}]
    assert sample_negatives(np.array([[True, True], [False, True]]), rng)[0].tolist() == [1]


def test_logit_weights_are_calibrated_for_balanced_classes_and_ignore_noise():
    rng, is_positive = np.random.default_rng(0), np.arange(20_000) % 5 == 0
    cosines = rng.normal(0.2 * is_positive, 0.1)  # The true log-odds are 20 * cosine - 2.
    pair_features = np.stack([rng.normal(size=len(is_positive)), cosines, np.ones(len(is_positive))], 1)
    assert fit_logit_weights(pair_features, is_positive, True) == pytest.approx([0, 20, -2], rel=0.05, abs=0.05)
    assert fit_logit_weights(pair_features, is_positive, False)[1] == 0


def test_recipe_file_equals_the_defaults():
    assert load_recipe("adaribert", {})[1] == AdariBertRecipe()
    assert load_recipe("adaribert-published", {})[1].bert.joint_layers == 0


@pytest.mark.parametrize(
    "overrides", [{"patches.source": "equal", "patches.count": 60}, {"masking.patches": 1}, {"training.batch": 1}]
)
def test_invalid_settings_are_rejected(overrides):
    with pytest.raises(CutlineError, match=list(overrides)[-1].split(".")[1]):
        load_recipe("adaribert", overrides)
