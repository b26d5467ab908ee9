"""The verifier, with a bag-of-words model in place of SigLIP."""

import numpy as np
import pytest

from cutline.generation.presets import LabelConfig
from cutline.generation.verification import Subject, Verifier
from cutline.text.sentences import normalize_word, parse_sentences

NOUNS = ["dog", "lawn", "ball", "horse", "fence", "tree", "sign"]


def embed(text):
    """A shared noun adds about 0.1 to the cosine similarity, as in SigLIP."""
    terms = set(map(normalize_word, text.split()))
    return np.array([noun in terms for noun in NOUNS], np.float32)


class BagOfWordsEmbedder:
    def embed_texts(self, texts, quiet=False):
        return [0.15 * embed(text) / max(1, np.linalg.norm(embed(text))) for text in texts]

    embed_uncached_texts = embed_texts


@pytest.fixture
def verifier():
    verifier = object.__new__(Verifier)
    verifier._embedder = BagOfWordsEmbedder()
    return verifier


def compose(verifier, content, replies, log_prob=-0.5, paragraph_words=0, **knowledge):
    parsed = [list(parse_sentences(reply, [log_prob] * len(reply.split()))) for reply in replies]
    ((captions, verdict),) = verifier.compose_captions([Subject(embed(content), parsed, **knowledge)], paragraph_words)
    return ". ".join(map(str, captions[0])), verdict


def test_the_most_specific_true_candidate_is_selected(verifier):
    replies = ["A dog is on a lawn.", "A horse is on a lawn with a ball.", "A dog is on a lawn with a ball."]
    caption, verdict = compose(verifier, "dog lawn ball", replies)
    assert caption == "A dog is on a lawn with a ball" and not verdict.is_doubtful


def test_a_clause_about_an_absent_object_is_removed(verifier):
    assert compose(verifier, "dog lawn", ["A dog is on a lawn next to a fence."])[0] == "A dog is on a lawn"


def test_an_absent_subject_is_named_as_doubtful_and_lowers_the_confidence(verifier):
    _, wrong = compose(verifier, "dog lawn", ["A brown horse is on a lawn."])
    _, right = compose(verifier, "dog lawn", ["A brown dog is on a lawn."])
    assert wrong.is_doubtful and wrong.weakest_phrase == "A brown horse" and wrong.confidence < right.confidence


def test_the_users_facts_need_no_evidence(verifier):
    assert compose(verifier, "dog", ["A brown horse is here."], facts="Title: Toy horse.")[1].confidence > (
        compose(verifier, "dog", ["A brown horse is here."])[1].confidence
    )


@pytest.mark.parametrize("claim", ['that says "No Entry"', "with the number 18"])
@pytest.mark.parametrize(
    ("log_prob", "visible_text", "is_kept"),
    [(-0.1, None, True), (-1.0, None, False), (-1.0, "NO\nENTRY 18", True), (-0.1, "No entry2 180", False)],
)
def test_quoted_text_and_numbers_must_be_read(verifier, claim, log_prob, visible_text, is_kept):
    caption, _ = compose(verifier, "dog sign", [f"A dog is by a sign {claim}."], log_prob, visible_text=visible_text)
    assert caption == "A dog is by a sign" + f" {claim}" * is_kept


def test_a_paragraph_has_only_true_sentences_that_add_something_and_fit(verifier):
    replies = ["A dog is on a lawn. A horse is near. The dog is on the lawn. There is a ball. There is a tall tree."]
    assert (
        compose(verifier, "dog lawn ball tree", replies, paragraph_words=14)[0] == "A dog is on a lawn. There is a ball"
    )


def test_a_longer_version_of_a_sentence_replaces_it(verifier):
    replies = ["A dog is on a lawn. There is a ball. There is a ball by a tree."]
    caption, _ = compose(verifier, "dog lawn ball tree", replies, paragraph_words=30)
    assert caption == "A dog is on a lawn. There is a ball by a tree"


def test_an_uncertain_label_is_empty(verifier):
    verifier._embedder.embed_texts = lambda texts, quiet: np.array(list(map(embed, texts))) / 10
    config = LabelConfig("animal", 0.7, {"": ["tree"], "canine": ["dog"], "equine": ["horse"]})
    images = [embed("dog"), embed("horse"), embed("dog horse"), embed("tree")]
    assert [verifier.select_label(config, image) for image in images] == ["canine", "equine", "", ""]
