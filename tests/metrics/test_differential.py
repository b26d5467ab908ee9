"""Differential tests against pycocoevalcap. They are skipped unless it and Java are installed."""

import csv
import json
import random
import shutil

import numpy as np
import pytest

from cutline.api import coco

pytest.importorskip("pycocoevalcap")
if shutil.which("java") is None:
    pytest.skip("the COCO evaluation needs Java", allow_module_level=True)

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

PUNCTUATION = "''''\"\"\u2019\u2018“”«»()[]{}--\u2013—/..,,:;!?&%$#@*+=<>_°\xd7½€£²`…"
WORDS = """dog Dog man s t n't 's 're ll d O l a A I x 5 12 3.5 1,000 1990 90s 1/2 café É naïve Straße
    St Mr etc No in U.S cm can not cannot gonna The y n em o clock T e.g ft com 犬 кот 🐕"""
FRAGMENTS = [*PUNCTUATION, *" " * 30, *WORDS.split()]
PHRASES = """a | a | the | two | a couple of | a group of | man | men | guy | child | children | kid | dog | dogs
    | puppy | is running | runs | ran | jumps | leaping | sits | sitting on | next to | beside | in front of | on top of
    | on | in | with | large | big | grey | gray | beach | shore | street | road | photo | picture of | t-shirt | man's
    | (red) | U.S. flag | St. Bernard | 1 1/2 | 3.5 | and/or | can't | café | , | ."""


def tokenize_with_both(texts):
    captions = {index: [{"caption": text}] for index, text in enumerate(texts)}
    return PTBTokenizer().tokenize(captions), coco.PTBTokenizer().tokenize(captions)


@pytest.fixture(scope="module")
def real_texts(public_data):
    def load_json(name):
        return json.loads((public_data / name).read_text(encoding="utf-8"))

    def load_karpathy_captions(name):
        return [sentence["raw"] for image in load_json(name)["images"] for sentence in image["sentences"]]

    with (public_data / "ikea/products.csv").open(encoding="utf-8", newline="") as file:
        ikea = [row[column] for row in csv.DictReader(file) for column in ("title", "description") if row[column]]
    return {
        "flickr8k": load_karpathy_captions("flickr8k/dataset_flickr8k.json"),
        "ucm": load_karpathy_captions("ucm/dataset.json"),
        "coco": [annotation["caption"] for annotation in load_json("coco/captions_val2017.json")["annotations"]],
        "ikea": ikea,
    }


@pytest.fixture(scope="module")
def reference_meteor():
    return Meteor()


@pytest.fixture(scope="module", params=["generated", "real"])
def tokenized_captions(request):
    if request.param == "real":
        datasets = request.getfixturevalue("real_texts")
        texts = datasets["flickr8k"][:2500] + datasets["coco"] + datasets["ikea"][:1000]
        groups = [texts[start : start + 5] for start in range(0, len(texts), 5)]
    else:
        rng, phrases = random.Random(0), [phrase.strip() for phrase in PHRASES.split("|")]
        groups = [
            ["A " + " ".join(rng.choices(phrases, k=rng.randint(0, 12))) for _ in range(rng.randint(2, 6))]
            for _ in range(400)
        ]
        groups += [["", "a dog"], ["a dog", "a dog", "a cat"], ["a dog " * 40, "the dog and a dog " * 20]]
    tokens = coco.PTBTokenizer().tokenize(dict(enumerate(groups)))
    return {key: texts[1:] for key, texts in tokens.items()}, {key: texts[:1] for key, texts in tokens.items()}


@pytest.mark.parametrize("name", ["flickr8k", "ucm", "coco", "ikea"])
def test_tokens_of_real_captions_match(real_texts, name):
    expected, actual = tokenize_with_both(real_texts[name])
    assert np.mean([expected[key] == actual[key] for key in actual]) >= 0.999


def test_tokens_of_random_punctuation_numbers_and_accents_match():
    rng = random.Random(0)
    expected, actual = tokenize_with_both(
        "A " + "".join(rng.choices(FRAGMENTS, k=rng.randint(2, 8))) for _ in range(10_000)
    )
    mismatches = [(expected[key], actual[key]) for key in actual if expected[key] != actual[key]]
    assert len(mismatches) <= 10, mismatches


@pytest.mark.parametrize(
    ("reference_class", "cutline_class"), [(Bleu, coco.Bleu), (Rouge, coco.Rouge), (Cider, coco.Cider)]
)
def test_bleu_rouge_and_cider_match_per_corpus_and_per_image(tokenized_captions, reference_class, cutline_class):
    for expected, actual in zip(
        reference_class().compute_score(*tokenized_captions),
        cutline_class().compute_score(*tokenized_captions),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=0)


def test_meteor_matches_for_the_corpus_and_nearly_every_image(tokenized_captions, reference_meteor):
    expected, expected_image_scores = reference_meteor.compute_score(*tokenized_captions)
    actual, actual_image_scores = coco.Meteor().compute_score(*tokenized_captions)
    assert actual == pytest.approx(expected, abs=1e-4)
    assert np.isclose(actual_image_scores, expected_image_scores, rtol=1e-6).mean() >= 0.99
