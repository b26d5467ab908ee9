"""Train and score on whole data sets, which takes too long for `speed.py`.

    python benchmarks/captioning.py DATA_DIRECTORY WORK_DIRECTORY [fast] [ucm] [quality]

`train` is timed as a whole command, with its encoders compiled and nothing else in its cache.
"""

import os
import shutil
from pathlib import Path

from parts import print_row, run_parts
from processes import run_command, run_peer_job
from timing.inputs import load_flickr

import cutline

# The final comparison would add the default model's time.
TRAIN_ARGUMENTS = ("--recipe", "fast", "--overwrite", "--set", "comparison.pictures=0")


def format_scores(scores):
    names = {"bleu_4": "BLEU-4", "cider": "CIDEr"}
    return ", ".join(
        "{} {:.1f} ({:.1f} to {:.1f})".format(names[name], scores[name], *scores["intervals"][name]) for name in names
    )


def time_training(data, out):
    run_command(
        "train", data, "--out", "warm-up", "--limit", 4, *TRAIN_ARGUMENTS, "training.epochs=1"
    )  # Compiles the encoders.
    for cache_name in ("tokens", "pooled", "words"):
        shutil.rmtree(Path(os.environ["CUTLINE_CACHE"], cache_name), ignore_errors=True)
    return run_command("train", data, "--out", out, *TRAIN_ARGUMENTS)


def run_tuned_peer(peer, images):
    """Return the peer's result with its fastest settings."""
    job = {"images": images, "vectors": "vectors.npz"}
    return run_peer_job(peer, job | run_peer_job(f"{peer.partition(':')[0]}:tune", job))


def benchmark_fast(arguments):
    data, test = arguments.data / "flickr8k" / "dataset_flickr8k.json", load_flickr(arguments.data, "test")
    rate = len(test) / run_tuned_peer("siglip:index", [image for image, _ in test])["seconds"]
    record, seconds, memory = time_training(data, "flickr")
    count = record["train_pictures"] + record["val_pictures"]
    comparison = f"{seconds * rate / count:.2f} of the {count / rate:.0f} s that transformers needs only to encode them"
    print_row(f"`train` on {count:,} Flickr8k images", f"{seconds:.0f} s, {comparison}; {memory:.2f} GB")
    print_row("Flickr8k test", format_scores(run_command("evaluate", data, "--model", "flickr").output))
    fp32_scores = run_command("evaluate", data, "--model", "flickr", CUTLINE_PRECISION="fp32").output
    print_row(f"The same model, trained on {record['kernel']} and run in fp32", format_scores(fp32_scores))


def benchmark_ucm(arguments):
    _, seconds, memory = time_training(data := arguments.data / "ucm" / "dataset.json", "ucm")
    print_row("`train` on UCM", f"{seconds:.0f} s; {memory:.2f} GB")
    print_row("UCM test", format_scores(run_command("evaluate", data, "--model", "ucm").output))


def benchmark_quality(arguments):
    """Score the default model on the first 500 `val` images. Its decoding was tuned on the others."""
    images, references = zip(*load_flickr(arguments.data, "val")[:500], strict=True)
    cutline_captions = [row["caption"] for row in run_command("caption", *images).output]
    for name, captions in (
        ("Default model", cutline_captions),
        ("transformers", run_tuned_peer("smolvlm:caption", images)["output"]),
    ):
        scores = cutline.score(dict(enumerate(captions)), dict(enumerate(references)), metrics="bleu_4,cider")
        print_row(f"{name}, 500 of Flickr8k `val`", format_scores(scores.to_json()))


if __name__ == "__main__":
    os.environ["CUTLINE_PRESET"] = "brief"  # benchmarks/presets.py measures the verified presets.
    os.environ["CUTLINE_CACHE"] = "cache"  # In the work directory.
    run_parts(__doc__, {"fast": benchmark_fast, "ucm": benchmark_ucm, "quality": benchmark_quality})
