"""What full-text search does to the recall and the latency of `search`.

python benchmarks/search_texts.py DATA_DIRECTORY WORK_DIRECTORY [recall] [latency] [--images N] [--queries N]
"""

import os
import statistics
import time
from pathlib import Path

import numpy as np
from parts import print_row, run_parts
from timing.inputs import load_flickr

from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import DualEncoder
from cutline.retrieval.collection import Collection, ImageListing
from cutline.retrieval.fusion import score_texts
from cutline.retrieval.index import SHARD_ROWS
from cutline.retrieval.query import Query, TextQuery
from cutline.retrieval.text_index import CAPTION_FIELD, NAME_FIELD, ImageText, TextIndex
from cutline.runtime.config import detect_runtime

IMAGE_COUNT = 100_000


def index_captions(index, names, captions):
    """An empty caption stands for an image that has none."""

    def read_sources(rows):
        return ([(names[i], [ImageText(NAME_FIELD, names[i]), ImageText(CAPTION_FIELD, captions[i])])] for i in rows)

    index.sync_sources("file", range(len(names)), read_sources)


def measure_recall(arguments):
    """An image's first caption is the query, and its last is the text that a user wrote."""
    pairs = load_flickr(arguments.data, "test")[: arguments.images or 500]
    names, queries = [path.name for path, _ in pairs], [texts[0] for _, texts in pairs[: arguments.queries or 300]]
    embedder = DualEncoder(None, detect_runtime()).embedder
    images = l2_normalize(np.array([features.pooled for features in embedder.embed_images(path for path, _ in pairs)]))
    scores = embedder.embed_texts(queries) @ images.T

    def format_recall(scores):
        return f"R@1 {100 * (scores.argmax(1) == np.arange(len(queries))).mean():.1f}"

    print_row("Embeddings alone", format_recall(scores))
    for label, interval in (("File names", 0), ("A caption on 20%", 5), ("A caption on 50%", 2), ("On all", 1)):
        captions = [texts[4] * (interval and row % interval == 0) for row, (_, texts) in enumerate(pairs)]
        index_captions(index := TextIndex("benchmark"), names, captions)
        bonuses = np.array([score_texts(index, TextQuery(query), names).bonuses for query in queries])
        print_row(label, format_recall(scores + np.ptp(scores, axis=1, keepdims=True) * bonuses))


def measure_latency(arguments):
    """Random embeddings, each with a Flickr8k caption. The text encoder is timed separately."""
    dual_encoder, rng = DualEncoder(None, detect_runtime()), np.random.default_rng(0)
    texts = [texts[0] for _, texts in load_flickr(arguments.data, "val")[:12]]
    texts += ["dog", "man", "golden retriever", "IMG_0054321", '"red shirt"', "uncle bernard", "trip 42", "a boy, red"]
    queries, encoder_times = [], []
    for text in texts:
        start_time = time.process_time()
        queries.append(Query(dual_encoder, TextQuery.parse(text, (), ()), []))
        encoder_times.append(1000 * (time.process_time() - start_time))
    os.environ["CUTLINE_CACHE"] = str(Path(f"cache-{os.getpid()}").absolute())
    collection = Collection(Path("library"), dual_encoder := DualEncoder(None, detect_runtime()))
    names, rows = [f"trip {row // 1000}/IMG_{row:07}.jpg" for row in range(IMAGE_COUNT)], np.arange(IMAGE_COUNT)
    vectors = rng.random((IMAGE_COUNT, dual_encoder.embedder.embedding_size), np.float32) - 0.5
    for block in np.split(rows, range(SHARD_ROWS, IMAGE_COUNT, SHARD_ROWS)):
        collection.index.add(block.astype(np.uint64), [f"{row:032}" for row in block], vectors[block])
    collection.update(ImageListing(names, rows.astype(np.uint64), []))
    captions = [text for _, texts in load_flickr(arguments.data, "train") for text in texts]
    start_time = time.process_time()
    index_captions(collection.text_index, names, [captions[row % len(captions)] for row in rows])
    collection.text_index.save()
    print_row(f"Indexing {IMAGE_COUNT:,} names and captions", f"{time.process_time() - start_time:.1f} s of CPU time")
    start_time = time.process_time()
    TextIndex((str(Path("library").resolve()), "paths"))
    print_row("Loading that index", f"{time.process_time() - start_time:.2f} s of CPU time")
    pooled, times = dual_encoder.embedder.store._pooled, {"Full-text scoring": [], "The ranking, with that": []}
    for query in queries:
        bonuses = score_texts(collection.text_index, query.text_query, names).bonuses
        for row, key, _ in collection.index.find_candidates(query.vector, dual_encoder.adapter, True, 120, bonuses):
            pooled.put(key, vectors[row])  # A search reads only its candidates from the feature store.
        steps = (score_texts, collection.text_index, query.text_query, names), (collection.rank_images, query, 20)
        for durations, (function, *parameters) in zip(times.values(), steps, strict=True):
            start_time = time.process_time()
            function(*parameters)
            durations.append(1000 * (time.process_time() - start_time))
    for label, durations in (times | {"The text encoder": encoder_times[1:]}).items():
        print_row(label, f"{statistics.median(durations):.0f} ms of CPU time, at most {max(durations):.0f}")


if __name__ == "__main__":
    run_parts(__doc__, {"recall": measure_recall, "latency": measure_latency}, images=int, queries=int)
