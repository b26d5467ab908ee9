"""Combines the scores of several rescorers to select among finished captions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cutline.errors import CutlineError
from cutline.generation.rescoring.base import Candidates, Rescorer
from cutline.generation.rescoring.fluency import FluencyRescorer
from cutline.generation.rescoring.objects import ObjectRescorer
from cutline.runtime.session import Array


@dataclass(frozen=True)
class RescorerEnsemble:
    objects: ObjectRescorer | None = None
    """Applied during the search."""
    weighted_rescorers: Sequence[tuple[Rescorer, float]] = ()
    """The most expensive is last, where a language model can prune the candidates that cannot win."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Every setting that affects the selection, including each model's revision."""

    def select_best(self, batch: Sequence[Candidates]) -> list[int]:
        """Return the index of each image's text with the highest total score. Ties go to the lower index."""
        totals = [np.array(candidates.scores) for candidates in batch]
        for position, (rescorer, weight) in enumerate(self.weighted_rescorers if batch else (), 1):
            if position == len(self.weighted_rescorers) and isinstance(rescorer, FluencyRescorer):
                return rescorer.select_best(batch, [total.tolist() for total in totals], weight)
            totals = [
                total + weight * scores
                for total, scores in zip(totals, _compute_validated_scores(rescorer, batch), strict=True)
            ]
        return [int(total.argmax()) for total in totals]


def _compute_validated_scores(rescorer: Rescorer, batch: Sequence[Candidates]) -> list[Array]:
    raw_scores = rescorer.score(batch)
    invalid_scores_error = CutlineError(
        f"{type(rescorer).__name__}.score must return a list for each image, with a number for each of its texts "
        "that is neither NaN nor plus infinity."
    )
    try:
        rows = [np.array([float(value) for value in row]) for row in raw_scores]
    except (TypeError, ValueError) as error:
        raise invalid_scores_error from error
    if list(map(len, rows)) != [len(candidates.texts) for candidates in batch] or not all(
        (row < np.inf).all() for row in rows
    ):
        raise invalid_scores_error
    return rows
