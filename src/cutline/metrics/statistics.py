"""A metric as per-image statistics plus a reduction, with bootstrap intervals and a paired significance test."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.float64]
RESAMPLE_COUNT = 1000
_SEED = 0
_MAX_BATCH_ELEMENTS = 2_000_000


@dataclass(frozen=True, slots=True)
class MetricStatistics:
    rows: FloatArray
    """(images, statistics). The statistics of a set of images are the sum of their rows."""
    reduce: Callable[[FloatArray], FloatArray]
    """Maps the statistics on the last axis to a score that is not multiplied by `scale`."""
    corpus_score_override: float | None = None
    """The corpus score, if it cannot be computed from `rows`. Such a metric cannot be resampled."""
    scale: float = 100
    """The factor by which scores are multiplied when they are reported."""

    @classmethod
    def from_image_scores(cls, values: ArrayLike) -> Self:
        """Create a metric whose corpus score is the mean of `values`."""
        return cls.from_counts(values, np.ones(np.shape(values)))

    @classmethod
    def from_counts(cls, numerators: ArrayLike, denominators: ArrayLike) -> Self:
        """Create a metric whose score is the ratio of two sums over the images. A ratio of 0 to 0 is 0."""
        rows = np.column_stack([np.asarray(column, dtype=np.float64) for column in (numerators, denominators)])
        return cls(rows, lambda sums: sums[..., 0] / np.maximum(sums[..., 1], 1))

    @property
    def corpus_score(self) -> float:
        if self.corpus_score_override is not None:
            return self.corpus_score_override
        return float(self.reduce(self.rows.sum(axis=0)))

    @property
    def image_scores(self) -> FloatArray:
        return self.reduce(self.rows)


def compute_bootstrap_scores(metrics: Mapping[str, MetricStatistics]) -> dict[str, FloatArray]:
    """Score bootstrap samples of the images. The samples depend only on the image count, so calls are paired."""
    rng, image_count = np.random.default_rng(_SEED), _count_images(metrics)
    scores: dict[str, list[FloatArray]] = {
        name: [] for name, statistics in metrics.items() if statistics.corpus_score_override is None
    }
    for batch_size in _iter_batch_sizes(image_count):
        weights = np.empty((batch_size, image_count))
        for row in weights:
            row[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        for name, batches in scores.items():
            batches.append(metrics[name].reduce(weights @ metrics[name].rows))
    return {name: np.concatenate(batches) for name, batches in scores.items()}


def compute_confidence_interval(samples: FloatArray) -> tuple[float, float]:
    """Return the 95% percentile interval of bootstrap scores."""
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def compute_p_values(
    metrics: Mapping[str, MetricStatistics], baseline_metrics: Mapping[str, MetricStatistics]
) -> dict[str, float]:
    """Run a two-sided paired randomization test, which swaps the two systems' captions of random images."""
    rng, image_count = np.random.default_rng(_SEED), _count_images(metrics)
    extreme_counts = dict.fromkeys(metrics, 0)
    for batch_size in _iter_batch_sizes(image_count):
        swaps = rng.integers(2, size=(batch_size, image_count), dtype=np.uint8).astype(np.float64)
        for name, system in metrics.items():
            baseline = baseline_metrics[name]
            shifts = swaps @ (baseline.rows - system.rows)
            differences = system.reduce(system.rows.sum(axis=0) + shifts) - system.reduce(
                baseline.rows.sum(axis=0) - shifts
            )
            # The tolerance keeps ties that rounding error would break.
            extreme_counts[name] += int(
                np.sum(np.abs(differences) >= abs(system.corpus_score - baseline.corpus_score) - 1e-12)
            )
    return {name: (count + 1) / (RESAMPLE_COUNT + 1) for name, count in extreme_counts.items()}


def _count_images(metrics: Mapping[str, MetricStatistics]) -> int:
    return max((len(statistics.rows) for statistics in metrics.values()), default=1)


def _iter_batch_sizes(image_count: int) -> Iterator[int]:
    batch_size = max(1, _MAX_BATCH_ELEMENTS // image_count)
    return (min(batch_size, RESAMPLE_COUNT - start) for start in range(0, RESAMPLE_COUNT, batch_size))
