"""The quality and speed of the presets. docs/presets.md has the results.

python benchmarks/presets.py DATA_DIRECTORY coco --preset detailed
python benchmarks/presets.py DATA_DIRECTORY speed
"""

import argparse
import csv
import json
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import cutline

GARMENTS = {
    "hoodie": r"hood|sweatshirt",
    "jacket": r"jacket|coat|windbreaker",
    "pants": r"pants|trousers|joggers|leggings",
    "shorts": r"shorts|trunks",
    "tank": r"tank|sleeveless",
    "tee": r"t-shirt|\btee\b",
}
COLORS = {"gray": "gr[ae]y", "blue": "blue|navy"}
METRICS = "self_retrieval,chair,length"


def load_references(data, name):
    """Return each image's reference captions, by path."""
    if name == "coco":
        annotations = json.loads((data / "coco" / "captions_val2017.json").read_text())
        return {
            data / "coco" / "val2017" / image["file_name"]: [
                entry["caption"] for entry in annotations["annotations"] if entry["image_id"] == image["id"]
            ]
            for image in annotations["images"]
        }
    images = json.loads((data / "flickr8k" / "dataset_flickr8k.json").read_text())["images"]
    return {
        path: [sentence["raw"] for sentence in image["sentences"]]
        for image in images
        if image["split"] == name and (path := data / "flickr8k" / "full_size" / image["filename"]).exists()
    }


def compute_auroc(scores, is_positive):
    differences = scores[is_positive, None] - scores[~is_positive]
    return (differences > 0).mean() + (differences == 0).mean() / 2


def measure_photos(data, name, preset):
    references = load_references(data, name)
    results = cutline.caption(list(references), preset=preset)
    captions = {path.name: result.caption for path, result in zip(references, results, strict=True)}
    for result in results:
        print(
            Path(result.image).name, f"{result.confidence:.2f}", result.caption, result.doubtful_phrase or "", sep="\t"
        )
    objects = data / "coco" / "instances_val2017.json" if name == "coco" else None
    named_references = {path.name: texts for path, texts in references.items()}
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory) / "scores.jsonl"
        print(cutline.score(captions, named_references, metrics=METRICS, objects=objects, out=out))
        rows = {row["image"]: row for row in map(json.loads, out.read_text().splitlines())}
    is_right = np.array([bool(rows[image]["self_retrieval"] and not rows[image]["chair_s"]) for image in captions])
    is_doubtful = np.array([bool(result.doubt) for result in results])
    word_counts = np.array([len(caption.split()) for caption in captions.values()])
    print(f"AUROC {compute_auroc(np.array([result.confidence for result in results]), is_right):.2f}")
    print(f"Wrong: {(~is_right).sum()}. Doubtful: {is_doubtful.sum()}. Both: {(is_doubtful & ~is_right).sum()}.")
    print(f"Words: at most {word_counts.max()}, and at least 35 in {(word_counts >= 35).mean():.0%}")


def measure_apparel(data, preset):
    """Only the images are given, so that no caption can use the table's labels."""
    with (data / "apparel" / "products.csv").open() as file:
        rows = list(csv.DictReader(file))
    results = cutline.caption([data / "apparel" / row["image"] for row in rows], preset=preset)
    matches = []
    for row, result in zip(rows, results, strict=True):
        patterns = GARMENTS[row["category"]], COLORS.get(row["color"], row["color"])
        matches.append([bool(re.search(pattern, result.caption, re.IGNORECASE)) for pattern in patterns])
        print(row["category"], row["color"], all(matches[-1]), result.caption, sep="\t")
    garment, color = np.mean(matches, 0)
    print(f"Garment {garment:.0%}, color {color:.0%}, both {np.all(matches, 1).mean():.0%}")


def measure_speed(data, preset, count):
    """All systems are warm, and caption images that are in no cache."""
    from peers.verified import VerifiedCaptioner

    from cutline.runtime.config import detect_runtime
    from cutline.runtime.torch_session import DTYPES

    references = load_references(data, "train")
    warm_up, *paths = list(references)[: count + 1]
    nonce = os.urandom(8)  # Bytes after a JPEG's end change its cache key, and not its pixels.
    model = cutline.load(preset=preset)
    peer = VerifiedCaptioner(DTYPES[detect_runtime().dtype], model.name)
    systems = {
        "Cutline": lambda files: [row.caption for row in model.caption([path.read_bytes() + nonce for path in files])],
        "transformers, greedy": lambda files: peer.smolvlm.generate_captions(files, len(files)),
        "transformers, the same method": lambda files: peer.generate_captions(files, len(files)),
    }
    for name, generate in systems.items():
        generate([warm_up])
        start_time = time.perf_counter()
        captions = generate(paths)
        seconds = (time.perf_counter() - start_time) / count
        scores = cutline.score(
            dict(enumerate(captions)), dict(enumerate(map(references.get, paths))), metrics="cider,length"
        )
        print(*captions, scores, f"{name}: {seconds:.2f} s per image", sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=["coco", "val", "test", "apparel", "speed"], help="val and test are Flickr8k's")
    parser.add_argument("--preset", default="alt-text")
    parser.add_argument("--count", type=int, default=16, help="the number of images for speed")
    arguments = parser.parse_args()
    if arguments.task == "apparel":
        measure_apparel(arguments.data, arguments.preset)
    elif arguments.task == "speed":
        measure_speed(arguments.data, arguments.preset, arguments.count)
    else:
        measure_photos(arguments.data, arguments.task, arguments.preset)
