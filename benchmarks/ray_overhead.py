"""The time of `caption --ray`, with one worker and with two, against the same command without Ray. Linux only.

    python benchmarks/ray_overhead.py IMAGE_DIRECTORY [--count 2000] [--model MODEL]

Each command captions COUNT distinct files, made from the JPEGs in IMAGE_DIRECTORY, in a network namespace that has only
loopback. The default model is a `fast` model on a small encoder with random weights, so the added seconds are
meaningful and the ratio is far higher than with a real model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import psutil

NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
# The first argument is the number of workers, among which the cores are divided.
DRIVER_SCRIPT = """
import os, sys
from cutline.cli.main import run_program
from cutline.runtime.cluster import ray_executor
if worker_count := int(sys.argv.pop(1)):
    sys.argv.append("--ray")
    ray_executor.plan_pool = lambda *_: ray_executor.PoolConfig(worker_count, os.process_cpu_count() // worker_count, 0)
sys.exit(run_program())
"""


def create_small_model(directory):
    """Train the decoder for a few steps, on an encoder with 2% of SigLIP's multiplications."""
    import torch
    from transformers import SiglipConfig, SiglipModel

    import cutline

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests import tiny

    config = SiglipConfig.from_pretrained(encoder := tiny.save_siglip(directory / "encoder"))
    config.vision_config.update({"hidden_size": 192, "intermediate_size": 768, "image_size": 224, "patch_size": 16})
    torch.manual_seed(0)
    SiglipModel(config).save_pretrained(encoder)
    settings = {"encoder.model": str(encoder), "decoder.word_matching": False, "decoder.layers": 1}
    settings |= {"training.epochs": 8, "comparison.pictures": 0}
    cutline.train(tiny.create_collection(directory / "squares"), directory / "model", recipe="fast", set=settings)
    return directory / "model"


def measure_command(command):
    """Return the wall time, and the CPU time of the process tree, which is sampled every 0.25 s."""
    start_time, cpu_seconds = time.perf_counter(), {}
    with tempfile.TemporaryFile("w+") as log, psutil.Popen(list(map(str, command)), stderr=log) as root:
        while root.poll() is None:
            with suppress(psutil.Error):
                for process in [root, *root.children(recursive=True)]:
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            time.sleep(0.25)
        if root.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start_time, sum(cpu_seconds.values())


def main(image_directory, count, model):
    contents = [path.read_bytes() for path in sorted(image_directory.glob("*.jpg"))[:count]]
    if not contents or subprocess.run([*NAMESPACE_COMMAND, "true"]).returncode:
        sys.exit(f"This needs .jpg files in {image_directory}, and permission to create a network namespace.")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ.update(CUTLINE_CACHE=str(cache := directory / "cache"), CUTLINE_HOME=str(directory / "home"))
        (images := directory / "images").mkdir()
        for index, content in zip(range(count), cycle(contents)):
            (images / f"{index:06}.jpg").write_bytes(content + index.to_bytes(4))
        if model:  # Downloads and compiles the encoder.
            subprocess.run([sys.executable, "-m", "cutline", "caption", images / "000000.jpg", "--model", model])
        model, results = model or create_small_model(directory), []
        print("| Run | Seconds | Added | CPU seconds | Equal captions |\n|---|---|---|---|---|")
        for worker_count, title in enumerate(("Without Ray", "One worker", "Two workers")):
            for feature_directory in ("tokens", "pooled"):
                shutil.rmtree(cache / feature_directory, ignore_errors=True)
            output_path = directory / f"{worker_count}.jsonl"
            command = [*NAMESPACE_COMMAND, sys.executable, "-c", DRIVER_SCRIPT, worker_count, "caption", images]
            seconds, cpu_seconds = measure_command([*command, "--model", model, "--out", output_path])
            results.append((seconds, [json.loads(line)["caption"] for line in output_path.read_text().splitlines()]))
            added_seconds = seconds - results[0][0]
            equal_count = sum(a == b for a, b in zip(results[0][1], results[-1][1], strict=True))
            cells = f"{seconds:.1f}", f"{added_seconds:.1f} s, {added_seconds / results[0][0]:.0%}"
            print("", title, *cells, f"{cpu_seconds:.1f}", f"{equal_count:,}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--model")
    main(**vars(parser.parse_args()))
