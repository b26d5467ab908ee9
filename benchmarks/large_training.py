"""The peak memory and the time of `train` on a synthetic data set of COCO's size and layout. Linux only.

    python benchmarks/large_training.py [--images N] [--grid N] [--set key=value ...]

The encoder has one layer but SigLIP's width, since what a run keeps of each image grows with that. Tokens stay on
disk, so their number only changes the size of a batch; `--grid 7` gives the real number, and needs 10 GB of disk.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_COUNT, VALIDATION_COUNT, CAPTIONS_PER_IMAGE, VOCABULARY_SIZE, HIDDEN_SIZE, PATCH_SIZE = (
    123_287,
    5000,
    5,
    27_000,
    768,
    8,
)
SMALL_SETTINGS = [
    "decoder.width=32",
    "decoder.hidden=32",
    "decoder.layers=1",
    "training.epochs=1",
    "comparison.pictures=0",
]


def create_encoder(directory, grid):
    from tokenizers import Tokenizer, models
    from transformers import SiglipConfig, SiglipModel

    layer_config = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 64, "num_hidden_layers": 1}
    letters = {letter: index for index, letter in enumerate(["<pad>", *"abcdefghijklmnopqrstuvwxyz"])}
    text = {
        **layer_config,
        "vocab_size": len(letters),
        "max_position_embeddings": 8,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    vision = {**layer_config, "image_size": grid * PATCH_SIZE, "patch_size": PATCH_SIZE}
    SiglipModel(SiglipConfig(text_config=text, vision_config=vision)).save_pretrained(directory)
    Tokenizer(models.BPE(letters, [])).save(str(directory / "tokenizer.json"))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def create_split(directory, split, image_ids, words, rng):
    """Captions have ten or eleven words on average, drawn by Zipf's law."""
    (directory / split).mkdir()
    contents, images = [], []
    for _ in range(256):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
        contents.append(file.getvalue())
    for index in image_ids:
        name = f"{index:012}.jpg"
        (directory / split / name).write_bytes(contents[index % len(contents)] + name.encode())  # No two are the same.
        links = {key: f"http://{key}.invalid/{split}/{name}" for key in ("coco_url", "flickr_url")}
        sizes = {"height": 16, "width": 16, "license": 1, "date_captured": "2013-11-14 11:18:45"}
        images.append({"id": index, "file_name": name, **links, **sizes})
    lengths, probabilities = (
        8 + rng.poisson(2.5, len(image_ids) * CAPTIONS_PER_IMAGE),
        1 / np.arange(1, VOCABULARY_SIZE + 1) ** 1.2,
    )
    sampled_words = rng.choice(words, lengths.sum(), p=probabilities / probabilities.sum()).tolist()
    annotations = [
        {
            "id": n,
            "image_id": image_ids[n // CAPTIONS_PER_IMAGE],
            "caption": " ".join(sampled_words[end - length : end]).capitalize() + ".",
        }
        for n, (end, length) in enumerate(zip(lengths.cumsum().tolist(), lengths.tolist(), strict=True))
    ]
    path = directory / "annotations" / f"captions_{split}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations}))
    return path


def create_dataset(directory, image_count, grid):
    create_encoder(directory / "encoder", grid)
    (directory / "annotations").mkdir()
    rng, validation_count = np.random.default_rng(0), image_count * VALIDATION_COUNT // IMAGE_COUNT
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aeiou"]
    words = np.array(["".join(rng.choice(syllables, 2 + (rank > 300))) for rank in range(VOCABULARY_SIZE)], object)
    splits = {"train2017": range(validation_count, image_count), "val2017": range(validation_count)}
    return [create_split(directory, split, image_ids, words, rng) for split, image_ids in splits.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=IMAGE_COUNT)
    parser.add_argument("--grid", type=int, default=2)
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with ProcessPoolExecutor(1) as pool:  # A child's peak memory starts at its parent's.
            files = pool.submit(create_dataset, directory, options.images, options.grid).result()
        settings = [f"encoder.model={directory / 'encoder'}", *SMALL_SETTINGS, *options.set]
        command = [sys.executable, "-m", "cutline", "train", *files, "--out", directory / "model", "--set", *settings]
        environment = {"CUTLINE_CACHE": str(directory / "cache"), "CUTLINE_HOME": str(directory / "home")}
        start = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | environment).pid, 0)
        if status:
            sys.exit("train failed")
        print(
            f"{options.images:,} images: peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB, "
            f"{time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds"
        )


if __name__ == "__main__":
    main()
