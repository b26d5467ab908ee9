"""Score the recipe `adaribert` and its variants on IKEA's descriptions.

    python benchmarks/design_intents.py DATA_DIRECTORY WORK_DIRECTORY [default] [uses] [variants] [VARIANT ...]

`default` trains the recipe as it is and scores the test split. `uses` tries that model as a reranker and for keywords,
and the variants train for three epochs; those score the validation split. Results in WORK_DIRECTORY are reused.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import numpy as np

import cutline
from cutline.annotators.keywords import KeywordAnnotator
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.metrics.retrieval import build_relevance_matrix, compute_reciprocal_ranks
from cutline.models.adaribert.model import AdariBertModel
from cutline.models.dual_encoder.embedder import normalize_text
from cutline.models.dual_encoder.model import DualEncoder
from cutline.retrieval.reranking import MIN_CANDIDATES, blend_scores
from cutline.runtime.config import detect_runtime

UNIFORM_MASKING = {"masking.adjectives": 0.15, "masking.other_words": 0.15}
ADJECTIVE_MASKING = {"masking.adjectives": 0.135, "masking.other_words": 0.015}
CROP_ENCODER = {"encoder.model": "microsoft/resnet-50", "encoder.size": 32}
VARIANTS = {
    "equal-plain": {**CROP_ENCODER, "patches.source": "equal", **UNIFORM_MASKING},
    "random-plain": {**CROP_ENCODER, "patches.source": "random", **UNIFORM_MASKING},
    "equal-adjective": {**CROP_ENCODER, "patches.source": "equal", **ADJECTIVE_MASKING},
    "random-adjective": {**CROP_ENCODER, "patches.source": "random", **ADJECTIVE_MASKING},
    "salient-plain": {**CROP_ENCODER, "patches.source": "salient", **UNIFORM_MASKING},
    "objects-plain": {**CROP_ENCODER, "patches.source": "objects", **UNIFORM_MASKING},
    "grid-plain": UNIFORM_MASKING,
    "grid": {},
    "equal-weights": {"tasks.adaptive": False},
    "no-masked-patches": {"masking.patches": 0},
    "image-only-often": {"tasks.image_only_every": 5},
    "no-contrast": {"tasks.contrast": False},
}
KEYWORD_COUNT = 60


def evaluate_variant(name, data, directory, split, settings):
    start_time, out = time.process_time(), directory / f"{name}-{split}.json"
    if not out.exists():
        cutline.train(data, directory / name, recipe="adaribert", text_column="description", set=settings)
        print(f"{name}: `train` took {time.process_time() - start_time:.0f} s of CPU")
        cutline.evaluate(data, model=directory / name, split=split, out=out)
    values = json.loads(out.read_text())
    print(name, {key: round(value, 1) for key, value in values.items() if type(value) is float}, flush=True)


def evaluate_reranking(data, directory, samples):
    """Each description as a query. `match` must not train on these images, as it would by default."""
    cutline.train(data, directory / "match", recipe="match", text_column="description", set={"matching.refit": False})
    adaribert, images = AdariBertModel(directory / "default", detect_runtime()), [sample.image for sample in samples]
    texts, relevance = build_relevance_matrix([map(normalize_text, sample.texts) for sample in samples])
    pair_scores = adaribert.score_pairs([patches.tokens for patches in adaribert.patch_encoder.encode(images)], texts).T
    tables = {"adaribert alone": pair_scores}
    for name, dual_encoder in (
        ("default", DualEncoder(None, detect_runtime())),
        ("match", DualEncoder(directory / "match", detect_runtime())),
    ):
        pooled = np.array([result.pooled for result in dual_encoder.embedder.embed_images(images)])
        tables[name] = scores = dual_encoder.adapter.compute_scores(pooled, dual_encoder.embedder.embed_texts(texts)).T
        tables[f"{name}, reranked"] = reranked = np.full_like(scores, -np.inf)
        for row, initial_scores, rerank_scores in zip(reranked, scores, pair_scores, strict=True):
            top_indices = np.argsort(-initial_scores)[:MIN_CANDIDATES]
            row[top_indices] = blend_scores(initial_scores[top_indices], [rerank_scores[top_indices]])
    for name, table in tables.items():
        ranks = compute_reciprocal_ranks(table, relevance.T)
        print(f"{name}: R@1 {np.mean(ranks == 1):.1%}, R@10 {np.mean(ranks >= 0.1):.1%}, MRR {ranks.mean():.3f}")


def evaluate_keywords(directory, samples, train_samples):
    """Rank the most frequent training adjectives. One is correct if the image's description contains it."""
    tokenizer = AdariBertModel(directory / "default", detect_runtime()).runner.tokenizer

    def find_adjectives(text):
        (tokenized,) = tokenizer.tokenize([normalize_text(text)])
        return {
            word for word, is_adjective in zip(tokenized.words, tokenized.is_adjective, strict=True) if is_adjective
        }

    counts = Counter(
        word for text in sorted({sample.texts[0] for sample in train_samples}) for word in sorted(find_adjectives(text))
    )
    words = [word for word, _ in counts.most_common(KEYWORD_COUNT)]
    expected_sets = [find_adjectives(sample.texts[0]) & set(words) for sample in samples]
    predictions = {"the five most frequent": [set(words[:5])] * len(samples)}
    for name, model in (("default", None), ("match", directory / "match"), ("adaribert", directory / "default")):
        selected = KeywordAnnotator(words, model, detect_runtime()).select_keywords(sample.image for sample in samples)
        predictions[name] = [{keyword.word for keyword in predicted} for predicted in selected]
    for name, predicted in predictions.items():
        correct_count, count = sum(map(len, map(set.intersection, predicted, expected_sets))), sum(map(len, predicted))
        precision, recall = correct_count / count, correct_count / sum(map(len, expected_sets))
        print(f"{name}: {count / len(predicted):.1f} per image, precision {precision:.1%}, recall {recall:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", default=["default", "uses", "variants"])
    arguments = parser.parse_args()
    data, directory = arguments.data / "ikea" / "products.csv", arguments.directory
    for part in arguments.parts:
        if part == "default":
            evaluate_variant(part, data, directory, "test", {})
        elif part == "uses":
            samples = read_dataset([data], DataOptions(text_column="description")).samples
            train_samples, val = (
                [sample for sample in samples if sample.texts and sample.split == split] for split in ("train", "val")
            )
            evaluate_reranking(data, directory, val)
            evaluate_keywords(directory, val, train_samples)
        else:
            for name in VARIANTS if part == "variants" else [part]:
                evaluate_variant(name, data, directory, "val", {**VARIANTS[name], "training.epochs": 3})


if __name__ == "__main__":
    main()
