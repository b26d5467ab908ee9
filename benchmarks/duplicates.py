"""The accuracy and the speed of `search --duplicates`.

    python benchmarks/duplicates.py DATA_DIRECTORY WORK_DIRECTORY [versions] [products] [scale] [--images N]

`versions` runs the whole command on generated versions of photos. `products` and `scale` load no model.
"""

import csv
import os
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np
from parts import print_row, run_parts
from PIL import Image
from timing.inputs import load_flickr

import cutline
from cutline.media.images import compute_content_key, to_image_source
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.retrieval.duplicates import group_duplicates
from cutline.vision.thumbnails import ThumbnailCache, compress_thumbnail

PHOTO_COUNT, EMBEDDING_SIZE = 25, 768


def crop_randomly(image, area, rng):
    ratio = rng.uniform(max(0.75, area), min(1.33, 1 / area))
    width, height = (area * ratio) ** 0.5, (area / ratio) ** 0.5
    left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
    return image.crop(
        np.rint(np.array([left, top, left + width, top + height]) * (image.size * 2)).astype(int).tolist()
    )


def measure_versions(arguments):
    full_size = {path.name: path for path in (arguments.data / "flickr8k" / "full_size").rglob("*.jpg")}
    paths = [full_size[path.name] for path, _ in load_flickr(arguments.data, "test") if path.name in full_size]
    (directory := Path("versions")).mkdir(exist_ok=True)
    rng = random.Random(0)
    for index, path in enumerate(paths[:PHOTO_COUNT]):
        (image := Image.open(path).convert("RGB")).save(directory / f"{index}-original.png")
        small_image = image.resize((image.width // 3, image.height // 3), Image.Resampling.LANCZOS)
        small_image.save(directory / f"{index}-resized.jpg", quality=70)
        image.save(directory / f"{index}-recompressed.jpg", quality=15)
        for percent in (80, 50, 30):
            crop = crop_randomly(image, percent / 100, rng)
            crop = crop.resize((crop.width * 3 // 4, crop.height * 3 // 4))
            crop.save(directory / f"{index}-crop {percent}%.jpg", quality=80)
    groups = [[Path(name).stem.split("-") for name in group] for group in cutline.search(directory, duplicates=True)]
    for kind, count in Counter(
        kind for group in groups for index, kind in group if [index, "original"] in group
    ).items():
        print_row(f"Grouped with the original: {kind}", f"{count} of {PHOTO_COUNT}")
    print_row("Groups that mix photos", sum(len({index for index, _ in group}) > 1 for group in groups))


def measure_products(arguments):
    """All variants of a product get the same embedding, so the pixel comparison alone must separate them."""
    rng = np.random.default_rng(0)
    for name, get_product, get_variant in (
        ("ikea", lambda row: (row["series"], row["title"].split(",")[0]), lambda row: row["title"]),
        ("apparel", lambda row: row["category"], lambda row: row["color"]),
    ):
        with (arguments.data / name / "products.csv").open(encoding="utf-8") as file:
            rows = {str(arguments.data / name / row["image"]): row for row in csv.DictReader(file)}
        vectors = {get_product(row): rng.standard_normal(64) for row in rows.values()}
        embeddings = np.array([vectors[get_product(row)] for row in rows.values()])
        keys = {path: compute_content_key(Path(path)) for path in rows}
        groups = group_duplicates([*rows], [*keys.values()], embeddings, lambda n: to_image_source(Path(n)), print)
        groups = [[member.name for member in group] for group in groups]
        inexact_groups = [group for group in groups if len({keys[path] for path in group}) > 1]
        mixed_groups = [group for group in inexact_groups if len({get_variant(rows[path]) for path in group}) > 1]
        result = f"{len(groups)} groups, {len(inexact_groups)} not of identical files, {len(mixed_groups)} of variants"
        print_row(f"{name}, {len(rows):,} images", result)
        for group in mixed_groups:
            print("   ", [(Path(path).name, get_variant(rows[path])) for path in group])


def measure_scale(arguments):
    """Every embedding has neighbors at a cosine of about 0.85. The thumbnails are those of 500 photos, repeated."""
    os.environ["CUTLINE_CACHE"] = str(Path("cache").absolute())
    rng, cache = np.random.default_rng(0), ThumbnailCache()
    paths = [path for path, _ in load_flickr(arguments.data, "train")[:500]]
    photos = [Image.open(path).convert("RGB") for path in paths]
    originals = [compress_thumbnail(np.asarray(photo)) for photo in photos]
    versions = [compress_thumbnail(np.asarray(crop_randomly(p, rng.choice([0.5, 0.8, 1]), rng))) for p in photos]

    def draw_vectors(count):
        return l2_normalize(rng.random((count, EMBEDDING_SIZE), np.float32) - 0.5)

    rows = np.arange(image_count := arguments.images or 100_000)
    scenes = (0.7 * draw_vectors(1) + 0.5 * draw_vectors(200)[:, None] + 0.3 * draw_vectors(5)).reshape(1000, -1)
    embeddings = l2_normalize(scenes[rows // 100 % 1000] + 0.39 * draw_vectors(image_count))
    version_rows = rows[1::20]
    embeddings[version_rows] = l2_normalize(embeddings[version_rows - 1] + 0.4 * draw_vectors(len(version_rows)))
    keys, is_version = [f"{row % 256:02x}{row:030}" for row in rows], np.isin(rows, version_rows)
    for row, key in enumerate(keys):
        cache.put(key, (versions if is_version[row] else originals)[(row - is_version[row]) % len(photos)])
    codes = np.rint(127 * embeddings / np.abs(embeddings).max(1, keepdims=True)).astype(np.int8)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    groups = group_duplicates([*map(str, rows)], keys, codes, lambda n: to_image_source(paths[int(n) % 500]), print)
    seconds = f"{time.perf_counter() - start_time:.0f} s, {time.process_time() - start_cpu_time:.0f} s of CPU time"
    group_indices = {int(member.name): index for index, group in enumerate(groups) for member in group}
    found_count = sum(group_indices.get(row, -1) == group_indices.get(row - 1, -2) for row in version_rows.tolist())
    print_row(f"{image_count:,} images", f"{seconds}; {found_count:,} of {len(version_rows):,} versions found")


if __name__ == "__main__":
    run_parts(__doc__, {"versions": measure_versions, "products": measure_products, "scale": measure_scale}, images=int)
