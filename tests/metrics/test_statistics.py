"""Confidence intervals and the paired test, against their theoretical values."""

import numpy as np
import pytest

from cutline.metrics.statistics import (
    MetricStatistics,
    compute_bootstrap_scores,
    compute_confidence_interval,
    compute_p_values,
)


def compute_p_value(scores, baseline_scores):
    return compute_p_values(
        {"m": MetricStatistics.from_image_scores(scores)}, {"m": MetricStatistics.from_image_scores(baseline_scores)}
    )["m"]


def test_the_interval_of_a_mean_is_two_standard_errors_each_way():
    values = np.random.default_rng(1).normal(size=5000)
    standard_error = values.std() / np.sqrt(len(values))
    expected = values.mean() - 1.96 * standard_error, values.mean() + 1.96 * standard_error
    assert compute_confidence_interval(
        compute_bootstrap_scores({"m": MetricStatistics.from_image_scores(values)})["m"]
    ) == pytest.approx(expected, abs=0.25 * standard_error)


def test_winning_on_all_four_images_has_the_p_value_of_a_sign_test():
    assert compute_p_value([0.3, 0.5, 0.7, 0.9], [0.2, 0.4, 0.6, 0.8]) == pytest.approx(2 / 2**4, abs=0.03)


def test_the_false_positive_rate_is_five_percent():
    pairs = np.random.default_rng(2).normal(size=(400, 2, 40))
    assert np.mean([compute_p_value(*pair) < 0.05 for pair in pairs]) == pytest.approx(0.05, abs=0.025)
