"""Diversity statistics of generated captions."""

from collections.abc import Sequence, Set


def compute_diversity(candidates: Sequence[str], training_captions: Set[str]) -> dict[str, float]:
    """Return the distinct percentage, vocabulary size and percentage copied from training, for tokenized captions."""
    result = {
        "distinct": 100 * len(set(candidates)) / len(candidates),
        "vocabulary": len(set(" ".join(candidates).split())),
    }
    if training_captions:
        result["copied"] = (
            100 * sum(caption in training_captions for caption in candidates if caption) / len(candidates)
        )
    return result
