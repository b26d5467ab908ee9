"""Custom metrics: a `module:Class` with the `compute_score` method of the pycocoevalcap scorers."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cutline.errors import CutlineError
from cutline.metrics.corpus import Corpus
from cutline.metrics.statistics import MetricStatistics
from cutline.plugins import import_plugin_class


def import_metric_class(name: str) -> Any:
    return import_plugin_class(name, "metric", "compute_score")


def compute_custom_metric(name: str, ids: Sequence[int | str], corpus: Corpus) -> dict[str, MetricStatistics]:
    """Return the metric as `name`, or as `name_1`, `name_2`, ... if the class returns several scores, as BLEU does."""
    gts = {key: list(references) for key, references in zip(ids, corpus.references, strict=True)}
    res = {key: [candidate] for key, candidate in zip(ids, corpus.candidates, strict=True)}
    result = import_metric_class(name)().compute_score(gts, res)
    result_error = CutlineError(
        f"{name}.compute_score must return a finite score, and one for each of {len(ids)} images."
    )
    try:
        corpus_scores, image_scores = (np.asarray(part, dtype=np.float64) for part in result)
    except (TypeError, ValueError) as error:
        raise result_error from error
    if image_scores.shape != (*corpus_scores.shape, len(ids)) or not (
        np.isfinite(corpus_scores).all() and np.isfinite(image_scores).all()
    ):
        raise result_error
    metrics = {}
    for number, (corpus_score, values) in enumerate(
        zip(corpus_scores.flat, image_scores.reshape(-1, len(ids)), strict=True), 1
    ):
        statistics = MetricStatistics.from_image_scores(values)
        if not math.isclose(corpus_score, statistics.corpus_score, rel_tol=1e-6):
            statistics = replace(statistics, corpus_score_override=float(corpus_score))
        metrics[f"{name}_{number}" if corpus_scores.ndim else name] = statistics
    return metrics
