"""A plain check of a data set: read the table, and hash and decode each image in threads."""

import csv
import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image


def decode_and_hash(path):
    content = path.read_bytes()
    with Image.open(io.BytesIO(content)) as image:
        image.draft("RGB", (1, 1))  # A JPEG is still read to its end, at an eighth of its size.
        image.load()
    return hashlib.sha256(content).digest()


def inspect(job):
    def run(job):
        table = Path(job["table"])
        with table.open(newline="", encoding="utf-8") as file:
            names = dict.fromkeys(row["image"] for row in csv.DictReader(file))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return {"output": len(list(pool.map(decode_and_hash, (table.parent / name for name in names))))}

    return run
