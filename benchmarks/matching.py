"""Score the default dual encoder, the recipe `match` and its options.

    python benchmarks/matching.py DATA_DIRECTORY WORK_DIRECTORY [ikea] [flickr] [mixed] [tuned] [floors] [--captions N]

`mixed` is for the sentence filter, and `floors` for the match thresholds. `--captions` limits the texts of each
Flickr8k image outside the test split, which avoids most of the text encoding.
"""

import csv
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from parts import print_row, run_parts

import cutline
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.media.images import compute_content_key
from cutline.models.dual_encoder.embedder import l2_normalize, split_sentences
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.config import detect_runtime
from cutline.training.job import Example
from cutline.training.sentence_filter import SentenceFilterConfig, score_sentences

DISTRACTOR_COUNT, TUNING_IMAGE_COUNT = 3, 400
COLORS = "white,black,red,blue,green,yellow,grey,brown,beige,pink"
QUALITIES = "organic;organic, woven;minimal;heavy;curved;playful;industrial;cosy;rustic;elegant;geometric;soft"
IN_FLICKR = (
    "dog,bicycle,snow,beach,football,horse,a child on a swing,surfer,crowd,ein hund,perro en la nieve,skateboard,bird,"
    "motorcycle,mountain,swimming pool"
)
IN_NEITHER = (
    "a submarine,giraffe,an x-ray of a hand,sushi,the eiffel tower,a bar chart,galaxy,tractor in a vineyard,penguins,"
    "microscope,qwzx vbnk,a dragon"
)


def evaluate_model(name, data, model=None):
    scores = cutline.evaluate(data, model=model, task="match")
    summary = f"R@1 {scores.i2t_r1:.1f}, {scores.t2i_r1:.1f}; R@10 {scores.i2t_r10:.1f}, {scores.t2i_r10:.1f}"
    print_row(f"{name}: {scores.images:,} images, {scores.texts:,} texts", summary)


def train_and_evaluate(name, data, **options):
    start_time = time.process_time()
    model = cutline.train(data, name, recipe="match", overwrite=True, **options)
    print_row(f"{name}: `train`", f"{time.process_time() - start_time:.0f} s of CPU; {model.training['validation']}")
    evaluate_model(name, data, name)


def write_table(name, samples):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        rows = [(sample.image.path, text, sample.split) for sample in samples for text in sample.texts]
        csv.writer(file).writerows([("image", "caption", "split"), *rows])
    return name


def load_products(arguments):
    samples = read_dataset(arguments.data / "ikea" / "products.csv", DataOptions(text_column="description")).samples
    return [sample for sample in samples if sample.texts]


def load_photos(arguments):
    return read_dataset(arguments.data / "flickr8k" / "dataset_flickr8k.json").samples


def get_product_type(product):
    return product.fields["title"].split(",")[0].lower()


def benchmark_ikea(arguments):
    evaluate_model("ikea, default", data := write_table("ikea.csv", load_products(arguments)))
    train_and_evaluate("ikea", data)


def benchmark_flickr(arguments):
    samples = [
        s if s.split == "test" else replace(s, texts=s.texts[: arguments.captions]) for s in load_photos(arguments)
    ]
    evaluate_model("flickr, default", data := write_table("flickr.csv", samples))
    train_and_evaluate("flickr", data)


def add_distractors(samples):
    """Shuffle into each description sentences that occur only in products of other types."""
    rng, nouns = random.Random(0), {}
    for sample in samples:
        for sentence in split_sentences(sample.texts[0]):
            nouns.setdefault(sentence, set()).add(get_product_type(sample).split()[-1])
    for sample in samples:
        # A distractor without a full stop would merge with the next sentence.
        distractors = [
            s for s, types in nouns.items() if get_product_type(sample).split()[-1] not in types and s.endswith(".")
        ]
        parts = [*split_sentences(sample.texts[0].rstrip(".") + "."), *rng.sample(distractors, DISTRACTOR_COUNT)]
        yield replace(sample, texts=(" ".join(rng.sample(parts, len(parts))),))


def benchmark_sentence_filter(arguments):
    """The filter is judged on mixed test texts; `match` trains on mixed texts and is scored on clean ones."""
    test, train_samples = (
        [s for s in load_products(arguments) if (s.split == "test") == is_test] for is_test in (True, False)
    )
    result = score_sentences(
        [Example(sample, compute_content_key(sample.image)) for sample in add_distractors(test)],
        DualEncoder(None, detect_runtime()),
    )
    pairs = [
        (score, s.rstrip(".") in sample.texts[0])
        for sample, sentence_scores in zip(test, result, strict=True)
        for s, score in sentence_scores.items()
    ]
    relevant_scores, distractor_scores = (
        np.array([score for score, is_relevant in pairs if is_relevant == expected]) for expected in (True, False)
    )
    auroc, threshold = (
        (1 + np.sign(relevant_scores[:, None] - distractor_scores).mean()) / 2,
        SentenceFilterConfig.threshold,
    )
    print_row(
        f"AUROC, {len(relevant_scores):,} relevant and {len(distractor_scores):,} distractor sentences", f"{auroc:.3f}"
    )
    print_row(
        "Relevant and distractor sentences that pass",
        f"{(relevant_scores >= threshold).mean():.0%}, {(distractor_scores >= threshold).mean():.0%}",
    )
    data = write_table("mixed.csv", [*add_distractors(train_samples), *test])
    train_and_evaluate("mixed", data)
    train_and_evaluate("mixed-filtered", data, set={"sentence_filter.enabled": True})


def benchmark_tuning(arguments):
    data = write_table("ikea.csv", load_products(arguments))
    train_and_evaluate("frozen", data, limit=TUNING_IMAGE_COUNT, set={"matching.refit": False})
    train_and_evaluate("tuned", data, limit=TUNING_IMAGE_COUNT, set={"tuning.epochs": 2})


def benchmark_thresholds(arguments):
    """The queries are labeled by a model."""
    dual_encoder, product_samples = (
        DualEncoder(None, detect_runtime()),
        [sample for sample in load_products(arguments) if sample.split == "train"],
    )
    product_types = [name for name, _ in Counter(map(get_product_type, product_samples)).most_common(24)]
    product_vectors, photo_vectors = (
        l2_normalize(
            np.array(
                [result.pooled for result in dual_encoder.embedder.embed_images(sample.image for sample in samples)]
            )
        )
        for samples in (product_samples, [sample for sample in load_photos(arguments) if sample.split == "val"])
    )
    cases = {
        "Present": [(product_vectors, product_types + COLORS.split(",")), (photo_vectors, IN_FLICKR.split(","))],
        "Qualities": [(product_vectors, QUALITIES.split(";"))],
        "Absent": [(product_vectors, f"{IN_NEITHER},{IN_FLICKR}".split(",")), (photo_vectors, IN_NEITHER.split(","))],
    }
    for name, parts in cases.items():
        best = np.concatenate([(images @ dual_encoder.embedder.embed_texts(words).T).max(0) for images, words in parts])
        print_row(
            f"{name}: none, weak, clear", np.bincount(np.searchsorted(dual_encoder.thresholds, best), minlength=3)
        )


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "ikea": benchmark_ikea,
            "flickr": benchmark_flickr,
            "mixed": benchmark_sentence_filter,
            "tuned": benchmark_tuning,
            "floors": benchmark_thresholds,
        },
        captions=int,
    )
