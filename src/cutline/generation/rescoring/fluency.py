"""The rescorers `gpt2` and `bert`: the mean log-probability of a caption's tokens under a language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf

from cutline.generation.rescoring.base import Candidates
from cutline.text.language_model import LanguageModel, PredictionExample


@dataclass
class _PartialScore:
    """A caption's running score. No term is positive, so `total` is an upper bound on the final score."""

    total: float
    term_weight: float
    pending_terms: list[PredictionExample]


class FluencyRescorer:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def score(self, batch: Sequence[Candidates]) -> list[list[float]]:
        partials_by_image = [
            self._create_partial_scores(candidates.texts, [0.0] * len(candidates.texts), 1.0) for candidates in batch
        ]
        self._accumulate_terms([(partial, len(partial.pending_terms)) for partial in chain(*partials_by_image)])
        return [[partial.total for partial in partials] for partials in partials_by_image]

    def select_best(self, batch: Sequence[Candidates], totals: Sequence[Sequence[float]], weight: float) -> list[int]:
        """Return, for each image, the index of the first text that maximizes `totals + weight * score`.

        This is branch and bound. The leading caption is scored in full. The others are scored a few terms at a time,
        least probable terms first, and are pruned once they fall below a fully scored caption.
        """
        partials_by_image = [
            self._create_partial_scores(candidates.texts, image_totals, weight)
            for candidates, image_totals in zip(batch, totals, strict=True)
        ]
        leaders = [max(partials, key=lambda partial: partial.total) for partials in partials_by_image]
        leader_terms = [list(leader.pending_terms) for leader in leaders]
        log_probs = iter(self._accumulate_terms([(leader, len(leader.pending_terms)) for leader in leaders]))
        for partials, terms in zip(partials_by_image, leader_terms, strict=True):
            log_prob_by_label = {term.labels: next(log_probs) for term in terms}
            for partial in partials:
                partial.pending_terms.sort(key=lambda term: log_prob_by_label.get(term.labels, -inf))
        while viable := [partial for partials in partials_by_image for partial in _get_viable_candidates(partials)]:
            self._accumulate_terms([(partial, max(2, len(partial.pending_terms) // 8)) for partial in viable])
        return [
            max(range(len(partials)), key=[partial.total for partial in partials].__getitem__)
            for partials in partials_by_image
        ]

    def _create_partial_scores(
        self, texts: Sequence[str], totals: Sequence[float], weight: float
    ) -> list[_PartialScore]:
        return [
            # A text without tokens must not get log-probability 0.
            _PartialScore(total, weight / len(text.labels), self._model.build_scoring_examples(text))
            if text.labels
            else _PartialScore(-inf, 0, [])
            for text, total in zip(self._model.encode(texts), totals, strict=True)
        ]

    def _accumulate_terms(self, term_counts: Sequence[tuple[_PartialScore, int]]) -> list[float]:
        """Add the given number of pending terms to each score, and return the terms' log-probabilities."""
        selected = [
            (partial, partial.pending_terms.pop(0))
            for partial, count in term_counts
            for _ in range(min(count, len(partial.pending_terms)))
        ]
        log_probs: list[float] = self._model.compute_log_probs([term for _, term in selected]).tolist()
        for (partial, _), log_prob in zip(selected, log_probs, strict=True):
            partial.total += partial.term_weight * log_prob
        return log_probs


def _get_viable_candidates(partials: Sequence[_PartialScore]) -> list[_PartialScore]:
    best = max(partial.total for partial in partials if not partial.pending_terms)
    return [partial for partial in partials if partial.pending_terms and partial.total >= best]
