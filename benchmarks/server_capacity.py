"""The fraction of a mock server's capacity that `--model openai:NAME` uses, at 200 ms a request and 32 at once.

    python benchmarks/server_capacity.py IMAGE_DIRECTORY [COUNT]

It captions COUNT (3,200) files, made from the JPEGs in IMAGE_DIRECTORY, into a JSON Lines file. The command runs in a
child process. The server's rate is measured from its first request to its last response, so it excludes start-up.
Verification is off, because the local SigLIP model would be the bottleneck.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from itertools import cycle
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.chat_server import create_completion, start_chat_server

LATENCY_SECONDS, SLOT_COUNT = 0.2, 32

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    sys.exit(__doc__)
photos, image_count = sorted(Path(sys.argv[1]).resolve().glob("*.jpg")), int([*sys.argv, 3200][2])
if not photos:
    sys.exit(f"{sys.argv[1]} contains no .jpg file.")
slots, timestamps = threading.Semaphore(SLOT_COUNT), []


def respond(request):
    server.requests.clear()
    with slots:
        timestamps.append(time.monotonic())
        time.sleep(LATENCY_SECONDS)
        timestamps.append(time.monotonic())
    return create_completion("A dog runs across a lawn.", logprob=-0.3)


with tempfile.TemporaryDirectory() as directory, start_chat_server(respond) as server:
    for index, photo in zip(range(image_count), cycle(photos)):
        Path(directory, f"{index}.jpg").write_bytes(photo.read_bytes() + index.to_bytes(4))  # A copy needs no request.
    output_path = Path(directory, "captions.jsonl")
    command = [sys.executable, "-m", "cutline", "caption", directory, "--out", output_path, "--model", "openai:mock"]
    command += ["--base-url", server.url, "--concurrency", str(SLOT_COUNT), "--rescore", "none"]
    start_time = time.monotonic()
    subprocess.run(command, check=True, env=os.environ | {"CUTLINE_HOME": f"{directory}/.home", "CUTLINE_API_KEY": ""})
    total_seconds = time.monotonic() - start_time
    assert len(output_path.read_text().splitlines()) == image_count == len(timestamps) // 2

capacity, rate = SLOT_COUNT / LATENCY_SECONDS, image_count / (max(timestamps) - min(timestamps))
print(f"{rate:.1f} images per second: {rate / capacity:.1%} of the server's {capacity:.0f}")
print(f"With start-up: {image_count / total_seconds / capacity:.1%}")
print(f"CPU time of the main process, with start-up: {1000 * sum(os.times()[2:4]) / image_count:.1f} ms per image")
