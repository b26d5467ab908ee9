from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cutline.backends.base import isolate_failures
from cutline.datasets.labels import generate_plurals, parse_label_phrases
from cutline.generation.captioner import Captioner
from cutline.generation.config import DecodingConfig
from cutline.generation.logits_processors import SuppressTokens
from cutline.generation.rescoring import objects
from cutline.generation.rescoring.config import ObjectsConfig, SimilarObjectsConfig
from cutline.media.images import PictureError
from cutline.runtime.config import detect_runtime
from cutline.text.vocabulary import VocabularyConfig, get_suppressed_token_ids, train_tokenizer
from cutline.vision.store import ImageFeatures
from tests import tiny

TEXTS = ["A dog , a puppy and Dogs on a carpet .", "A car and a teddy bear , two people , hot tea ."] * 2


@pytest.fixture(autouse=True)
def mock_detector(monkeypatch):
    """Each image is represented by its tuple of labels, or by None if it cannot be read."""

    def detect(images):
        return (PictureError("missing") if labels is None else SimpleNamespace(labels=labels) for labels in images)

    monkeypatch.setattr(objects, "Detector", lambda *_, **__: SimpleNamespace(detect=detect))


def create_tokenizer(kind):
    if kind == "bytes":
        return tiny._train_tokenizer(["<end>"])
    options_by_kind = {"letters": {"size": 290}, "subwords": {}, "words": {"kind": "words"}}
    return train_tokenizer(TEXTS, VocabularyConfig(**options_by_kind[kind]))


def compute_total_bonus(rescorer, tokenizer, labels, caption):
    processor, total = rescorer.create_logits_processor([labels]), 0.0
    tokens = torch.tensor([[[*tokenizer.encode(f" {caption}").ids, 0]]])
    for step in range(tokens.shape[-1]):
        log_probs = torch.zeros(1, 1, tokenizer.get_vocab_size() + 3)
        processor(tokens[..., :step], log_probs)
        total += log_probs[0, 0, tokens[0, 0, step]].item()
    return round(total, 4)


@pytest.mark.parametrize("kind", ["letters", "subwords", "words", "bytes"])
def test_bonus_is_added_once_per_fully_mentioned_object(kind):
    tokenizer = create_tokenizer(kind)
    rescorer = objects.ObjectRescorer(tokenizer, ObjectsConfig(weight=2.0), None, detect_runtime())
    labels = ("dog", "dog", "car", "teddy bear", "person", "zebra", "hot dog")
    expected_mentions = {
        "A puppy on a carpet.": 0,
        "A dog": 1,
        "Dogs and a dog, a dog.": 1,
        "A teddy and a bear": 0,
        "A teddy teddy bear.": 1,
        "two people, a car and a dog": 3,
        "hot tea and a dog": 1,
        "a hot dog and a dog": 2,
        "a giraffe": 0,
    }
    assert {
        caption: compute_total_bonus(rescorer, tokenizer, labels, caption) / 2 for caption in expected_mentions
    } == expected_mentions
    assert compute_total_bonus(rescorer, tokenizer, (), "A dog") == 0


def test_similar_word_counts_as_mention():
    tokenizer = create_tokenizer("subwords")
    rescorer = objects.ObjectRescorer(tokenizer, ObjectsConfig(), SimilarObjectsConfig(weight=1.0), detect_runtime())
    bonuses = [
        compute_total_bonus(rescorer, tokenizer, ("dog",), text)
        for text in ("A puppy.", "A puppy and a dog.", "A carpet.")
    ]
    assert bonuses == [1, 1, 0]


def test_labels_are_parsed_and_pluralized():
    labels = ["sky-other-merged", "Sofa, couch", "hair_drier", "N/A"]
    assert list(map(parse_label_phrases, labels)) == [["sky"], ["sofa", "couch"], ["hair drier"], []]
    expected_plurals = {"bus": "buses", "knife": "knives", "old woman": "old women", "baby": "babies", "kite": "kites"}
    assert all(plural in generate_plurals(word) for word, plural in expected_plurals.items())


class EosBiasedDecoder:
    """Always prefers the EOS token, so that only bonuses extend a caption."""

    end = 0

    def __init__(self, size):
        self.logits = torch.randn(size, generator=torch.Generator().manual_seed(0)) / 10
        self.logits[0] = 6

    def start(self, features, beams, steps):
        self.shape = len(features.tokens), beams
        return self

    def step(self, tokens):
        return self.logits.expand(*self.shape, -1)

    def reorder(self, parents):
        pass

    def keep(self, images):
        self.shape = len(images), self.shape[1]


def test_objects_stay_aligned_with_images_when_others_finish_or_fail():
    tokenizer = create_tokenizer("words")
    rescorer = objects.ObjectRescorer(tokenizer, ObjectsConfig(weight=12.0), None, detect_runtime())
    config = DecodingConfig(beam=2, length_penalty=0.0, max_tokens=9, no_repeat=9)
    decoder = EosBiasedDecoder(tokenizer.get_vocab_size())
    logits_processors = [SuppressTokens(get_suppressed_token_ids(tokenizer))]
    captioner = Captioner(decoder, tokenizer, config, logits_processors)
    images = [("car",), ("tea", "puppy", "carpet", "bear"), ("bear",), ("car", "tea")]
    features = ImageFeatures("0", np.zeros((1, 2), np.float16), np.zeros(2, np.float16))

    def generate_best(images):
        return [
            n_best[0]
            for n_best in captioner.generate_candidates(
                [features] * len(images), rescorer.create_logits_processor(images)
            )
        ]

    results = generate_best(images)
    assert [sorted(text.split()) for text, *_ in results] == list(map(sorted, images))
    assert all(result.log_probability < np.log(0.1) for result in results)
    failed, *others = isolate_failures(generate_best, [None, *images])
    assert isinstance(failed, PictureError) and others == results
