"""The tables of docs/house-style.md for `fast` and SmolVLM-256M.

    python benchmarks/house_style.py DATA_DIRECTORY WORK_DIRECTORY [ROW ...]

Models, captions and finished rows are kept in WORK_DIRECTORY, so the same command resumes. Times are CPU seconds.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import cutline
from cutline.api.options import GenerationOptions
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.runtime.config import detect_runtime
from cutline.training.selection import select_samples
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder

if len(sys.argv) < 3:
    sys.exit(__doc__)
DATA_DIRECTORY, WORK_DIRECTORY = map(Path, sys.argv[1:3])
FLICKR, UCM = (DATA_DIRECTORY / "flickr8k/dataset_flickr8k.json", None), (DATA_DIRECTORY / "ucm/dataset.json", None)
IKEA = DATA_DIRECTORY / "ikea/products.csv", "title"
SMALL_ADAPTER = {"base.model": "HuggingFaceTB/SmolVLM-256M-Instruct", "adapter.layers": 0, "rescoring.use": []}
SIZES = (25, 100, 400, 1600, 6000)


def load_samples(data, split):
    return [
        sample
        for sample in read_dataset(data[0], DataOptions(text_column=data[1])).samples
        if sample.split == split and sample.texts
    ]


def train_model(name, data, settings=(), **options):
    directory, start = WORK_DIRECTORY / name, time.process_time()
    if not (directory / "cutline.json").exists():
        settings = {"comparison.pictures": 0, **dict(settings)}
        cutline.train(data[0], directory, text_column=data[1], set=settings, **options)
        (directory / "seconds").write_text(f"{time.process_time() - start:.0f}")
    return directory


def load_captions(directory, data, rescore=None):
    """Each test image's caption, its confidence, and its confidence without the familiarity factor."""
    path = WORK_DIRECTORY / f"{directory.name if directory else 'general'}-{data[0].parent.name}-{rescore}.captions"
    if not path.exists():
        model, test = cutline.load(directory, preset=None if directory else "brief"), load_samples(data, "test")
        rows = model.create_generator(GenerationOptions(rescore=rescore, beam=rescore and 6)).generate_captions(test)
        familiarities = model.backend.compute_familiarity(
            list(model.backend.encoder.encode(sample.image for sample in test))
        )
        results = [
            (row.caption, row.confidence, row.confidence / familiarity)
            for row, familiarity in zip(rows, familiarities, strict=True)
        ]
        path.write_text(json.dumps(results))
    return json.loads(path.read_text())


def score_captions(texts, data):
    references = dict(enumerate(sample.texts for sample in load_samples(data, "test")))
    return cutline.score(dict(enumerate(texts)), references, metrics="bleu_4,cider")


def round_scores(scores):
    return {name: [round(x, 1) for x in (scores.values[name], *scores.intervals[name])] for name in scores.values}


def evaluate_model(directory, data, rescore=None):
    result = round_scores(score_captions([text for text, *_ in load_captions(directory, data, rescore)], data))
    if directory:
        result["recipe"] = json.loads((directory / "cutline.json").read_text())["training"]["recipe"]
        result["seconds"] = int((directory / "seconds").read_text())
    return result


def evaluate_nearest_neighbor(data, limit=None):
    """The first caption of the nearest labeled image, by SigLIP."""
    train_samples, encoder = (
        select_samples(load_samples(data, "train") + load_samples(data, "val"), limit, 0),
        ImageEncoder(EncoderConfig(), detect_runtime()),
    )
    train_samples, test = [sample for sample in train_samples if sample.split == "train"], load_samples(data, "test")
    train_vectors, test_vectors = (
        np.float32([features.pooled for features in encoder.encode(sample.image for sample in subset)])
        for subset in (train_samples, test)
    )
    nearest = (test_vectors @ (train_vectors / np.linalg.norm(train_vectors, axis=1, keepdims=True)).T).argmax(1)
    return round_scores(score_captions([train_samples[index].texts[0] for index in nearest], data))


def compute_quintile_scores(directory):
    """CIDEr of the most and of the least confident quintile, by confidence and by mean log-probability."""
    texts, *confidences = zip(*load_captions(directory, FLICKR), strict=True)
    cider = np.array([image.scores["cider"] for image in score_captions(texts, FLICKR).pictures])
    quintiles = [np.array_split(cider[np.argsort(item)], 5) for item in confidences]
    means = [(part[-1].mean(), part[0].mean(), part[-1].mean() / part[0].mean()) for part in quintiles]
    return dict(zip(("confidence", "log-probability"), np.round(means, 2).tolist(), strict=True))


def evaluate_ood_detection(directory):
    """AUROC between UCM's test images and COCO's photos."""
    confidences = np.array([confidence for _, confidence, _ in load_captions(directory, UCM)])
    ood_results = cutline.caption(DATA_DIRECTORY / "coco/val2017", model=directory)
    auroc = (confidences[:, None] > [item.confidence for item in ood_results]).mean()
    return {
        "auroc": auroc,
        "unfamiliar": sum(item.doubt == "unfamiliar" for item in ood_results),
        "of": len(ood_results),
    }


def train_curve_point(recipe, size):
    """`fast` at the last size takes the whole training split, and the validation split beside it."""
    settings, limit = SMALL_ADAPTER if recipe == "adapt" else {}, None if (recipe, size) == ("fast", 6000) else size
    return train_model(f"{recipe}-{size}", FLICKR, settings, recipe=recipe, limit=limit)


ROWS = {
    **{
        f"{recipe}-{size}": lambda recipe=recipe, size=size: evaluate_model(train_curve_point(recipe, size), FLICKR)
        for recipe in ("fast", "adapt")
        for size in SIZES
    },
    "best": lambda: evaluate_model(train_curve_point("adapt", 6000), FLICKR, "match=12,consensus=2"),
    "pseudo-labels": lambda: evaluate_model(
        train_model("pseudo-labels", FLICKR, limit=100, teacher=train_curve_point("adapt", 100)), FLICKR
    ),
    "ucm-100": lambda: evaluate_model(train_model("ucm-100", UCM, limit=100), UCM),
    "ucm-100-neighbor": lambda: evaluate_nearest_neighbor(UCM, 100),
    "ikea": lambda: evaluate_model(train_model("ikea", IKEA), IKEA),
    "ikea-general": lambda: evaluate_model(None, IKEA),
    "ikea-neighbor": lambda: evaluate_nearest_neighbor(IKEA),
    "quintiles-fast": lambda: compute_quintile_scores(train_curve_point("fast", 6000)),
    "quintiles-adapt": lambda: compute_quintile_scores(train_curve_point("adapt", 100)),
    "out-of-distribution": lambda: evaluate_ood_detection(train_model("ucm", UCM)),
}

if __name__ == "__main__":
    WORK_DIRECTORY.mkdir(exist_ok=True)
    for name in sys.argv[3:] or ROWS:
        if not (WORK_DIRECTORY / f"{name}.json").exists():
            (WORK_DIRECTORY / f"{name}.json").write_text(json.dumps(ROWS[name]()))
        print(name, (WORK_DIRECTORY / f"{name}.json").read_text(), flush=True)
