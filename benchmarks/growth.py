"""How the time and memory of `caption --out` and of indexing grow with the number of images.

    python benchmarks/growth.py [SMALL LARGE]

The networks are tiny, so only Cutline's overhead is measured. The dual encoder's embeddings have the
real size. Each command runs in a process of its own, on distinct images that are new to the cache.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[1]
FILES_PER_DIRECTORY = 1000
# Runs a command, then prints its CPU time and peak memory, excluding the decoding processes.
MEASUREMENT_SCRIPT = """
import os, sys
from cutline.cli.main import main
status = main(sys.argv[1:])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(sum(os.times()[:2]), int(peak.split()[1]) / 1024)
sys.exit(status)
"""


def create_tiny_models(directory):
    """A caption model trained on colored squares, and a one-layer dual encoder."""
    import torch
    from transformers import SiglipConfig, SiglipModel

    import cutline

    sys.path.insert(0, str(ROOT))
    from tests import tiny

    sizes = {"decoder.width": 32, "decoder.hidden": 64, "decoder.layers": 1, "encoder.grid": 2}
    settings = {"training.epochs": 40, "training.learning_rate": 0.01, "comparison.pictures": 0}
    encoder = {"encoder.model": str(tiny.save_siglip(directory / "encoder"))}
    cutline.train(tiny.create_collection(directory / "squares"), directory / "model", set=encoder | sizes | settings)

    config = SiglipConfig.from_pretrained(dual_encoder := tiny.save_siglip(directory / "matcher"))
    config.vision_config.update({"hidden_size": 768, "num_hidden_layers": 1, "patch_size": 32})
    torch.manual_seed(0)
    SiglipModel(config).save_pretrained(dual_encoder)
    return directory / "model", dual_encoder


def create_images(directory, count):
    """A few small images, made distinct by a number after the end of each file."""
    rng, contents = np.random.default_rng(0), []
    for _ in range(16):
        Image.new("RGB", (32, 32), tuple(rng.integers(0, 256, 3).tolist())).save(file := io.BytesIO(), "BMP")
        contents.append(file.getvalue())
    for index in range(count):
        path = directory / f"{index // FILES_PER_DIRECTORY:04}" / f"{index:08}.bmp"
        if index % FILES_PER_DIRECTORY == 0:
            path.parent.mkdir(parents=True)
        path.write_bytes(contents[index % 16] + f"{count} {index}".encode())
    return directory


def measure_command(*arguments):
    """The main process's CPU seconds, and its peak in megabytes."""
    process = subprocess.run(
        [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stderr)
    return map(float, process.stdout.split()[-2:])


def main(*counts):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ.update(CUTLINE_CACHE=str(directory / "cache"), CUTLINE_HOME=str(directory / "home"))
        model, dual_encoder = create_tiny_models(directory)
        measure_command(
            "search", create_images(directory / "first", 20), "--model", dual_encoder
        )  # Compiles the encoder.
        print("| Command | Images | CPU seconds | Peak memory, MB |\n|---|---|---|---|")
        for count in counts:
            data = create_images(directory / str(count), count)
            time.sleep(2)  # The index does not store files whose timestamps are this recent.
            for title, arguments in {
                "caption --out": (
                    "caption",
                    data,
                    "--model",
                    model,
                    "--beam",
                    1,
                    "--out",
                    directory / f"{count}.jsonl",
                ),
                "search": ("search", data, "--model", dual_encoder),
            }.items():
                seconds, megabytes = measure_command(*arguments)
                print(f"| `{title}` | {count:,} | {seconds:.1f} | {megabytes:.0f} |", flush=True)
            shutil.rmtree(data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    main(*parser.parse_args().counts)
