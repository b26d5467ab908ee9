"""Inter-rater agreement: Krippendorff's alpha for ordinal data."""

from collections.abc import Iterable, Sequence

import numpy as np


def compute_ordinal_alpha(units: Iterable[Sequence[int]]) -> float | None:
    """Return alpha from the ratings of each unit: 1 is perfect agreement, and 0 is chance.

    Return None if no unit has two ratings, or if all such ratings are equal.
    """
    pairable_units = [ratings for ratings in units if len(ratings) > 1]
    values = sorted({rating for ratings in pairable_units for rating in ratings})
    if len(values) < 2:
        return None
    counts = np.array([[ratings.count(value) for value in values] for ratings in pairable_units])  # (units, values)
    totals = counts.sum(0)
    midranks = totals.cumsum() - totals / 2
    distances = (midranks[:, None] - midranks) ** 2
    observed_disagreement = (((counts @ distances) * counts).sum(1) / (counts.sum(1) - 1)).sum()
    return float(1 - observed_disagreement * (totals.sum() - 1) / (totals @ distances @ totals))
