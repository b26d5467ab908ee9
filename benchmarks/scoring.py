"""Time scoring without METEOR against pycocoevalcap, and its growth: python benchmarks/scoring.py DATA_DIRECTORY"""

import sys
import timeit
from functools import partial
from pathlib import Path

from parts import print_row
from peers.coco import Scorer
from timing.inputs import build_scoring_inputs, load_flickr

import cutline
from cutline.metrics import ptb

IMAGE_COUNT, NGRAM_METRICS = 5000, "bleu,rouge_l,cider"


def score_uncached(candidates, references, metrics):
    """Run `score`, including its confidence intervals, with an empty tokenizer cache."""
    ptb._tokenize_segment.cache_clear()
    return cutline.score(candidates, references, metrics=metrics)


def measure_best_time(function, *arguments, rounds):
    return min(timeit.repeat(partial(function, *arguments), "import gc; gc.enable()", number=1, repeat=rounds))


def main():
    if len(sys.argv) != 2 or sys.argv[1] in ("-h", "--help"):
        sys.exit(__doc__)
    captions = [texts for _, texts in load_flickr(Path(sys.argv[1]), "train", "val", "test")]
    small, large = build_scoring_inputs(captions, IMAGE_COUNT), build_scoring_inputs(captions, 10 * IMAGE_COUNT)
    score_uncached(*small, "meteor")  # Converts the paraphrases, if this is the first use.
    peer_seconds = measure_best_time(Scorer(meteor=False), *(texts.values() for texts in small), rounds=3)
    cutline_seconds = measure_best_time(score_uncached, *small, NGRAM_METRICS, rounds=3)
    print_row(
        "In process, no METEOR",
        f"pycocoevalcap {peer_seconds:.2f} s, Cutline {cutline_seconds:.2f} s, {peer_seconds / cutline_seconds:.1f}x",
    )
    for metrics in (NGRAM_METRICS, "standard"):
        small_seconds, large_seconds = (
            measure_best_time(score_uncached, *texts, metrics, rounds=1) for texts in (small, large)
        )
        print_row(
            metrics,
            f"{IMAGE_COUNT:,} images {small_seconds:.2f} s, "
            f"ten times as many {large_seconds:.2f} s, {large_seconds / small_seconds:.1f}x",
        )


if __name__ == "__main__":
    main()
