"""Creates a job's input files in the work directory."""

import csv
import json
import os
from collections import defaultdict
from functools import cache
from pathlib import Path

QUERY_COUNT = 25


@cache
def load_flickr(data, *splits):
    """Pairs of an image and its captions, split after split."""
    images = json.loads((data / "flickr8k" / "dataset_flickr8k.json").read_bytes())["images"]
    return [
        (data / "flickr8k" / "images" / image["filename"], [sentence["raw"] for sentence in image["sentences"]])
        for split in splits
        for image in images
        if image["split"] == split
    ]


def load_coco(data):
    """Return (image, captions) pairs of COCO, whose images are not downscaled."""
    content, texts = json.loads((data / "coco" / "captions_val2017.json").read_bytes()), defaultdict(list)
    for row in content["annotations"]:
        texts[row["image_id"]].append(" ".join(row["caption"].split()))
    return [(data / "coco" / "val2017" / image["file_name"], texts[image["id"]]) for image in content["images"]]


def create_job_files(name, pairs, count, validation=None):
    """A job: a directory of images and a table of them, which is all `test` unless some are for `validation`."""
    if count > len(pairs):
        raise ValueError(f"{name} needs {count:,} images, and the data has {len(pairs):,}.")
    root, pairs = Path(f"inputs/{name}-{count}").absolute(), pairs[:count]
    (root / "images").mkdir(parents=True, exist_ok=True)
    paths = [root / "images" / f"{row:05}.jpg" for row in range(count)]
    splits = ["train"] * (count - validation) + ["val"] * validation if validation else ["test"] * count
    with (root / "table.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "split"])
        for path, (source, texts), split in zip(paths, pairs, splits, strict=True):
            if not path.exists():
                path.write_bytes(source.read_bytes())
            table.writerows([f"images/{path.name}", text, split] for text in texts)
    job = {"count": count, "root": root, "directory": root / "images", "table": root / "table.csv", "images": paths}
    return job | {"references": [texts for _, texts in pairs], "validation": validation}


def invalidate_cached_features(images):
    """Change each file's content hash by appending bytes after the end of the JPEG."""
    for path in images:
        with path.open("ab") as file:
            file.write(os.urandom(8))


def build_scoring_inputs(captions, count):
    """One caption against the other four. Each further pass over the data rotates the words, to make new n-grams."""
    groups = {}
    for number in range(count):
        rotation, index = divmod(number, len(captions))
        groups[f"{number}.jpg"] = [
            " ".join(words[rotation:] + words[:rotation]) for words in map(str.split, captions[index])
        ]
    return {key: texts[0] for key, texts in groups.items()}, {key: texts[1:5] for key, texts in groups.items()}
