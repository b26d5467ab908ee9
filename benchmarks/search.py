"""Time `search` on large libraries.

    python benchmarks/search.py DATA_DIRECTORY WORK_DIRECTORY [build] [queries]

`build` makes, in WORK_DIRECTORY, the libraries of synthetic vectors that `queries` times.
"""

import json
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from parts import print_row, run_parts
from processes import run_command, run_python

from cutline.datasets.read import read_dataset
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import DualEncoder
from cutline.retrieval.collection import TIMESTAMP_RESOLUTION_SECONDS, Collection, ImageListing, list_images
from cutline.retrieval.index import SHARD_ROWS
from cutline.retrieval.query import Query, TextQuery
from cutline.runtime.config import detect_runtime
from cutline.vision.store import ArrayCache

FILE_COUNT, VECTOR_COUNT, QUERY_COUNT = 100_000, 1_000_000, 40


def load_validation_samples(arguments):
    samples = read_dataset(arguments.data / "flickr8k" / "dataset_flickr8k.json").samples
    return [sample for sample in samples if sample.split == "val"]


def get_listing(count):
    """The smaller library has empty files to be listed. The larger has only names."""
    if count == FILE_COUNT:
        return list_images(Path(str(count)).absolute())
    return ImageListing([f"{row:07}.jpg" for row in range(count)], np.arange(count, dtype=np.uint64), [])


def build_indexes(arguments):
    """Each vector blends two real ones and some noise, so that neighbors are as close as in a real library."""
    samples = load_validation_samples(arguments)
    real_vectors = l2_normalize(
        np.array(
            [
                features.pooled
                for features in DualEncoder(None, detect_runtime()).embedder.embed_images(
                    sample.image for sample in samples
                )
            ]
        )
    )
    os.environ["CUTLINE_CACHE"] = str(Path("cache").absolute())
    shutil.rmtree("cache/index", ignore_errors=True)
    dual_encoder, rng = DualEncoder(None, detect_runtime()), np.random.default_rng(0)
    noise = (0.4 * rng.standard_normal((4096, real_vectors.shape[1])) * real_vectors.std(0)).astype(np.float32)
    source_indices, blend_weights = rng.integers(0, 2**30, (3, VECTOR_COUNT)), rng.random((VECTOR_COUNT, 1), np.float32)

    def synthesize_vectors(rows):
        first, second, third = source_indices[:, rows]
        return (
            blend_weights[rows] * real_vectors[first % len(real_vectors)]
            + (1 - blend_weights[rows]) * real_vectors[second % len(real_vectors)]
            + noise[third % 4096]
        )

    for row in range(FILE_COUNT):
        Path(f"{FILE_COUNT}/{row // 1000:03}").mkdir(parents=True, exist_ok=True) if row % 1000 == 0 else None
        Path(f"{FILE_COUNT}/{row // 1000:03}/{row:07}.jpg").touch()
    time.sleep(TIMESTAMP_RESOLUTION_SECONDS)
    texts = [sample.texts[0] for sample in samples[:QUERY_COUNT]]
    query_vectors = np.array([Query(dual_encoder, TextQuery(text), []).vector for text in texts])
    pooled, ground_truth = (
        ArrayCache("pooled", dual_encoder.embedder.store.key, "<f2", (real_vectors.shape[1],)),
        {"texts": texts},
    )
    for count in (FILE_COUNT, VECTOR_COUNT):
        listing, index, exact_scores = get_listing(count), Collection(Path(str(count)), dual_encoder).index, []
        for start in range(0, count, SHARD_ROWS):
            rows = np.arange(start, min(count, start + SHARD_ROWS))
            index.add(listing.fingerprints[rows], [f"{row:032}" for row in rows], block := synthesize_vectors(rows))
            exact_scores.append(query_vectors @ l2_normalize(block).T)
        ground_truth[count] = [
            [listing.names[row] for row in np.argpartition(scores, -10)[-10:]] for scores in np.hstack(exact_scores)
        ]
        index.align_rows(listing.fingerprints)
        for (
            vector
        ) in query_vectors:  # A search reads only its candidates from the feature store, so the rest are left out.
            for row, key, _ in index.find_candidates(vector, dual_encoder.adapter, False, 150):
                pooled.put(key, synthesize_vectors(row))
    Path("truth.json").write_text(json.dumps(ground_truth))
    del os.environ["CUTLINE_CACHE"]


def time_queries(count):
    """Runs in a subprocess, so that its memory can be measured. No query text is cached."""
    ground_truth, dual_encoder, times, recalls = (
        json.loads(Path("truth.json").read_text()),
        DualEncoder(None, detect_runtime()),
        [],
        [],
    )
    collection = Collection(Path(str(count)), dual_encoder)
    collection.update(get_listing(count))
    for text, expected_names in zip(ground_truth["texts"], ground_truth[str(count)], strict=True):
        start_time = time.perf_counter()
        hits = collection.rank_images(Query(dual_encoder, TextQuery(text), []), 10).scores
        times.append(1000 * (time.perf_counter() - start_time))
        recalls.append(len({name for name, _ in hits} & set(expected_names)) / 10)
    print(json.dumps([statistics.median(times), np.percentile(times, 90), statistics.fmean(recalls)]))


def benchmark_queries(arguments):
    cache = str(Path("cache").absolute())
    for count in (FILE_COUNT, VECTOR_COUNT):
        stdout, _, memory = run_python(__file__, "--time-queries", count, CUTLINE_CACHE=cache)
        median, p90, recall = json.loads(stdout)
        result = f"{median:.0f} ms (90% within {p90:.0f}), recall@10 {recall:.3f}, {memory:.2f} GB"
        print_row(f"A query on {count:,} vectors, in a running process", result)
    text, command_seconds, import_seconds = json.loads(Path("truth.json").read_text())["texts"][0], [], []
    for _ in range(3):
        command_seconds.append(run_command("search", FILE_COUNT, text, CUTLINE_CACHE=cache).seconds)
        import_seconds.append(run_python("-c", "import torch; from transformers import SiglipModel").seconds)
    print_row(f"The whole command on {FILE_COUNT:,} files", f"{statistics.median(command_seconds):.2f} s")
    print_row("Importing torch and SiglipModel", f"{statistics.median(import_seconds):.2f} s")


if __name__ == "__main__":
    time_queries(int(sys.argv[2])) if sys.argv[1:2] == ["--time-queries"] else run_parts(
        __doc__, {"build": build_indexes, "queries": benchmark_queries}
    )
