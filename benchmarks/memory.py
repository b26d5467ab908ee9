"""The resident memory of `caption` at its peak, and of `serve` once it is idle, with the default preset. Linux only.

    python benchmarks/memory.py IMAGE_DIRECTORY [caption] [serve] [--count 20]

Each command gets COUNT JPEGs from IMAGE_DIRECTORY that are new to the cache. Run `caption` once before, so that the
encoders are compiled. The figures include the decoding processes.
"""

import argparse
import os
import re
import secrets
import tempfile
import time
from pathlib import Path

import httpx2
import psutil
from processes import Process

SETTLING_SECONDS = 6


def measure_caption(directory):
    with Process("-m", "cutline", "caption", directory, "--out", directory / "captions.jsonl") as process:
        if process.child.wait():
            raise process.create_error()
    print(f"caption, peak: {process.memory:.2f} GB")


def measure_serve(directory):
    token = secrets.token_hex(16)
    with Process("-m", "cutline", "serve", directory, "--port", 0, CUTLINE_TOKEN=token) as process:

        def is_idle():
            if process.child.poll() is not None:
                raise process.create_error()
            if not (url := re.search(r"http://127.0.0.1:\d+", process.read_log())):
                return False
            response = httpx2.get(f"{url[0]}/app/status", headers={"Authorization": f"Bearer {token}"}, timeout=60)
            return not any(task["label"] for task in response.json()["tasks"].values())

        while not is_idle():
            time.sleep(1)
        time.sleep(SETTLING_SECONDS)
        root = psutil.Process(process.child.pid)
        idle_bytes = sum(member.memory_info().rss for member in [root, *root.children(recursive=True)])
        print(f"serve, peak: {process.memory:.2f} GB; idle: {idle_bytes / 1e9:.2f} GB")
        root.terminate()


if __name__ == "__main__":
    commands = {"caption": measure_caption, "serve": measure_serve}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("commands", nargs="*", choices=commands)
    parser.add_argument("--count", type=int, default=20)
    arguments = parser.parse_args()
    for name in arguments.commands or commands:
        with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as os.environ["CUTLINE_HOME"]:
            for path in sorted(arguments.image_directory.glob("*.jpg"))[: arguments.count]:
                Path(directory, path.name).write_bytes(path.read_bytes() + os.urandom(8))
            commands[name](Path(directory))
