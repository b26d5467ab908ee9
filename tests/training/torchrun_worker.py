"""A script for `torchrun` that executes the training runs listed in a JSON file and reports on each."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import pytest

import cutline
from cutline.training import checkpoint, distributed, loop
from cutline.training.tasks.captioning import task as captioning
from cutline.vision.encoder import ImageEncoder


def run_training(arguments, failure=None):
    """`failure` is the [rank, step] at which to raise a disk-full error."""
    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:

        def count_calls(owner, name, get_increment=lambda *_: 1):
            original = getattr(owner, name)

            def wrapper(*args):
                counts[name] += get_increment(*args)
                if name == "_compute_losses" and failure == [int(os.environ.get("RANK", 0)), counts[name]]:
                    raise OSError("the disk is full")
                return original(*args)

            patch.setattr(owner, name, wrapper)

        count_calls(ImageEncoder, "encode_pixels", lambda _, pixels: len(pixels))
        count_calls(captioning, "cross_entropy", lambda logits, *_: len(logits))
        count_calls(checkpoint, "save_checkpoint")
        count_calls(captioning.CaptioningTask, "_compute_losses")
        patch.setattr(distributed, "_ITEMS_PER_GATHER", 3)
        patch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0 if failure else 1000)
        try:
            model = cutline.train(**arguments)
        except cutline.CutlineError as error:
            return {"error": str(error)}
    return {**model.training, "problems": [problem.where for problem in model.problems], "counts": counts}


if __name__ == "__main__":
    plan_path = Path(sys.argv[1])
    reports = {name: run_training(*parameters) for name, parameters in json.loads(plan_path.read_text()).items()}
    plan_path.with_name(f"report-{os.environ['RANK']}.json").write_text(json.dumps(reports))
