"""How fast 12-megapixel photos are captioned, compared with small ones of the same scenes.

    python benchmarks/large_photos.py DATA_DIRECTORY [MODEL] [COUNT]

It measures CPU seconds, including the decoding processes, with the model loaded and nothing cached.
"""

import io
import os
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
from PIL import Image

import cutline

if len(sys.argv) < 2 or sys.argv[1] in ("-h", "--help"):
    sys.exit(__doc__)
data, model, count = (sys.argv[1:] + [None, None, 120][len(sys.argv) - 1 :])[:3]
rng = np.random.default_rng(0)


def encode_jpeg(photo, size):
    """Add sensor noise: without it, an upscaled photo compresses well and decodes too fast."""
    pixels = np.asarray(Image.open(photo).convert("RGB").resize(size), np.int16)
    noisy = (pixels + rng.integers(-7, 8, (*size[::-1], 1), np.int16)).clip(0, 255).astype(np.uint8)
    Image.fromarray(noisy).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def measure_cpu_seconds(model, size):
    contents = [encode_jpeg(photo, size) for photo in sorted(Path(data, "coco/val2017").iterdir())[:4]]
    with tempfile.TemporaryDirectory() as directory:
        for index, content in zip(range(int(count)), cycle(contents)):
            Path(directory, f"{index}.jpg").write_bytes(content + os.urandom(8))  # New to the cache.
        start = sum(os.times()[:4])
        model.caption(directory)
        time.sleep(0.5)  # A decoding process counts once it has ended.
        seconds_per_image = (sum(os.times()[:4]) - start) / int(count)
    print(f"{size[0]} by {size[1]}, {len(contents[0]) / 1e6:.1f} MB: {seconds_per_image:.3f} s per image")
    return seconds_per_image


model = cutline.load(model)
model.caption(Image.frombytes("RGB", (8, 8), os.urandom(192)))
print(
    f"{measure_cpu_seconds(model, (640, 480)) / measure_cpu_seconds(model, (4000, 3000)):.0%} of the small ones' rate"
)
