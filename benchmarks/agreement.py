"""Agreement of each score with Flickr8k's experts: python benchmarks/agreement.py FLICKR8K_DIRECTORY

Kendall's tau-c as in Hessel et al. 2021: pairs whose caption is one of the image's own are dropped, and each of a
pair's three ratings is a row.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cutline.api.score.run import score
from cutline.api.score.semantic import SEMANTIC_METRICS
from cutline.datasets.read import read_dataset
from cutline.datasets.sample import Dataset, Sample

PUBLISHED_TAU = {"bleu_4": 30.8, "rouge_l": 32.3, "meteor": 41.8, "cider": 43.9}


def compute_tau_c(scores: ArrayLike, ratings: ArrayLike) -> float:
    """Stuart's tau-c, for ratings with fewer levels than the scores have."""
    scores, ratings = np.asarray(scores), np.asarray(ratings)
    levels, concordance = np.unique(ratings), 0
    for level in levels:
        lower, tied = np.sort(scores[ratings < level]), scores[ratings == level]
        concordance += np.sum(np.searchsorted(lower, tied, "left") + np.searchsorted(lower, tied, "right") - len(lower))
    return float(2 * concordance / (len(scores) ** 2 * (len(levels) - 1) / len(levels)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--metrics", default=",".join(["standard", *SEMANTIC_METRICS]))
    arguments = parser.parse_args()
    samples_by_name = {
        sample.name: sample for sample in read_dataset(arguments.directory / "Flickr8k.token.txt").samples
    }
    captions: dict[str, str] = {}
    samples: list[Sample] = []
    ratings: list[int] = []
    for line in (arguments.directory / "ExpertAnnotations.txt").read_text().splitlines():
        image, source, *expert_ratings = line.split("\t")
        source_image, caption_index = source.split("#")
        if (caption := samples_by_name[source_image].texts[int(caption_index)]) not in samples_by_name[image].texts:
            name = f"pair {len(samples)}"
            captions[name] = caption
            samples.append(Sample(name, name, samples_by_name[image].image, samples_by_name[image].texts))
            ratings += map(int, expert_ratings)
    scores = score(captions, Dataset(tuple(samples)), metrics=arguments.metrics)
    print(f"{scores.images:,} pairs; {scores.signature}")
    for name in scores.values:
        tau = 100 * compute_tau_c(np.repeat([image.scores[name] for image in scores.pictures], 3), ratings)
        print(f"{name:20} {tau:.2f}" + (f"  published {PUBLISHED_TAU[name]}" if name in PUBLISHED_TAU else ""))


if __name__ == "__main__":
    main()
