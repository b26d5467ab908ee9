from dataclasses import replace

import numpy as np
import pytest

from cutline.datasets.sample import Sample
from cutline.media.images import PictureError
from cutline.models.dual_encoder.embedder import ImageTextEmbedder
from cutline.runtime.config import detect_runtime
from cutline.training.job import Example
from cutline.training.sentence_filter import SentenceFilterConfig, filter_sentences
from cutline.vision.store import ImageFeatures


@pytest.fixture
def config(tiny_siglip):
    return SentenceFilterConfig(True, str(tiny_siglip), 0.95)


@pytest.fixture
def examples(monkeypatch):
    """Twelve images, where the sentence "About n." matches only image n."""
    embeddings = np.eye(12, 64) + np.random.default_rng(0).normal(0, 0.02, (12, 64))

    def embed_images(embedder, images):
        contents = (image.content for image in images)
        return (
            ImageFeatures("", None, embeddings[content[0]]) if content else PictureError("empty")
            for content in contents
        )

    monkeypatch.setattr(ImageTextEmbedder, "embed_images", embed_images)
    monkeypatch.setattr(
        ImageTextEmbedder, "embed_texts", lambda embedder, texts: embeddings[[int(text[6:-1]) for text in texts]]
    )
    return [Example(Sample(n, str(n), bytes([n]), (f"About {n}.",)), f"key {n}") for n in range(12)]


def replace_texts(example, *texts, **fields):
    return replace(example, sample=replace(example.sample, texts=texts, **fields))


def test_sentences_about_other_images_are_dropped(examples, config):
    mixed = [
        replace_texts(e, f"About {(n + 1) % 12}. About {n}.\nAbout {(n + 5) % 12}.") for n, e in enumerate(examples)
    ]
    assert filter_sentences(mixed, config, detect_runtime()) == examples
    assert (
        filter_sentences(mixed, replace(config, threshold=0), detect_runtime())
        == mixed
        == filter_sentences(mixed, SentenceFilterConfig(), detect_runtime())
    )


def test_group_keeps_the_sentences_that_match_any_of_its_images(examples, config):
    def filter_texts(group):
        article = [replace_texts(example, "About 0. About 7. About 1.", group=group) for example in examples[:2]]
        return [
            example.sample.texts
            for example in filter_sentences([*article, *examples[2:]], config, detect_runtime())[:2]
        ]

    assert filter_texts("article") == [("About 0. About 1.",)] * 2
    assert filter_texts(None) == [("About 0.",), ("About 1.",)]


def test_each_text_keeps_a_sentence_and_unscored_texts_are_unchanged(examples, config):
    mismatched = replace_texts(examples[0], "About 4. About 5.", "About 6.")
    unreadable = replace_texts(examples[1], "About 1. About 2.", image=b"")
    first, second, *_ = filter_sentences([mismatched, unreadable, *examples[2:]], config, detect_runtime())
    assert first.sample.texts in (("About 4.", "About 6."), ("About 5.", "About 6.")) and second == unreadable
    assert filter_sentences([mismatched], config, detect_runtime()) == [mismatched]
