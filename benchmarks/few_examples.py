"""The recipe `adapt` on 100 and 400 Flickr8k images. docs/house-style.md has the results.

    python benchmarks/few_examples.py DATA_DIRECTORY WORK_DIRECTORY [ROW ...] [--test-images N]

Each of three seeds captions its own `--test-images`, so that their mean score covers three times as many images at
little more cost. Models and captions are kept in WORK_DIRECTORY, so the same command resumes.
"""

import argparse
import json
import time
from pathlib import Path

import cutline
from cutline.datasets.read import read_dataset
from cutline.training.selection import shuffle_samples

SEEDS = range(3)
METRICS = "bleu_4,cider"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data_directory", type=Path)
parser.add_argument("work_directory", type=Path)
parser.add_argument("rows", nargs="*", help="by default all: seed-0, seed-1, seed-2, mean, more-examples")
parser.add_argument("--test-images", type=int, default=333, help="for each seed")
args = parser.parse_intermixed_args()
dataset_path = args.data_directory / "flickr8k" / "dataset_flickr8k.json"
test_samples = shuffle_samples([sample for sample in read_dataset(dataset_path).samples if sample.split == "test"], 0)
references = {sample.name: sample.texts for sample in test_samples}


def load_captions(image_count, seed):
    """Train a model and caption the seed's test images, unless the captions are stored."""
    directory = args.work_directory / f"adapt-{image_count}-{seed}"
    if not (path := args.work_directory / f"{directory.name}-{args.test_images}.json").exists():
        start_time = time.perf_counter()
        settings = {"comparison.pictures": 0}
        model = cutline.train(dataset_path, directory, recipe="adapt", limit=image_count, seed=seed, set=settings)
        print(f"{directory.name} took {time.perf_counter() - start_time:.0f} s to train", flush=True)
        samples = test_samples[seed :: len(SEEDS)][: args.test_images]
        results = model.caption([sample.image.path for sample in samples])
        path.write_text(json.dumps({s.name: result.caption for s, result in zip(samples, results, strict=True)}))
    return json.loads(path.read_text())


def score_captions(captions, against=None):
    return cutline.score(captions, {name: references[name] for name in captions}, metrics=METRICS, against=against)


ROWS = {
    **{f"seed-{seed}": lambda seed=seed: score_captions(load_captions(100, seed)) for seed in SEEDS},
    "mean": lambda: score_captions({name: text for seed in SEEDS for name, text in load_captions(100, seed).items()}),
    "more-examples": lambda: score_captions(load_captions(400, 0), against=load_captions(100, 0)),
}

if __name__ == "__main__":
    args.work_directory.mkdir(parents=True, exist_ok=True)
    for name in args.rows or ROWS:
        print(name, ROWS[name](), sep="\n", flush=True)
