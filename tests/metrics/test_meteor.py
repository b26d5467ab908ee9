"""METEOR's stages and its formula."""

import gzip

import pytest

from cutline.metrics.corpus import Corpus, TextLimitError
from cutline.metrics.meteor import alignment, score
from cutline.metrics.meteor.language import EnglishResources, find_resource_directory, load_paraphrase_table
from cutline.storage.cache import get_cache_directory

pytestmark = pytest.mark.skipif(find_resource_directory() is None, reason="the meteor extra is not installed")


def compute_statistics(candidates, references):
    return score.compute_meteor(Corpus(candidates, references), get_cache_directory("meteor"))


@pytest.mark.parametrize(
    ("word", "reference_word", "weight"),
    [("dog", "dog", 1), ("dog", "dogs", 0.6), ("mice", "mouse", 0.8), ("child", "girl", 0.6), ("dog", "tractor", None)],
    ids=["exact", "stem", "synonym", "paraphrase", "none"],
)
def test_each_stage_has_its_weight(word, reference_word, weight):
    unmatched_score = 0.5 * (1 - 0.6)
    expected = unmatched_score if weight is None else (1 + weight) / 2
    assert compute_statistics([f"purple {word}"], [[f"purple {reference_word}"]]).corpus_score == pytest.approx(
        expected
    )


def test_function_word_weights_and_fragmentation_penalty():
    precision, recall = 1.5 / 1.5, 1.5 / 1.75
    expected = precision * recall / (0.85 * precision + 0.15 * recall) * (1 - 0.6 * (1 / 2) ** 0.2)
    assert compute_statistics(["purple tractor"], [["a cloud", "the purple tractor"]]).corpus_score == pytest.approx(
        expected
    )


def test_normalization_splits_hyphens_and_joins_initials():
    assert (
        EnglishResources().normalize_text("a u.s.-based man 's t-shirt ca n't 3:30")
        == "a us based man ' s t shirt ca n 't 3 : 30"
    )


def test_batching_does_not_change_statistics(monkeypatch):
    texts = (
        ["a dog runs", "", "two men are sitting"],
        [["a dog is running"], ["a cat"], ["a couple of guys sit", "men"]],
    )
    expected = compute_statistics(*texts).rows
    monkeypatch.setattr(score, "_MAX_BATCH_COST", 1)
    assert compute_statistics(*texts).rows == pytest.approx(expected)


def test_match_limit_applies_to_each_image_and_counts_a_pair_of_words_once(monkeypatch):
    texts = ["break " * 10, "a dog runs"] * 3, [["break " * 10], ["a dog is running"]] * 3  # "break" has 75 synsets.
    expected = compute_statistics(*texts).rows
    monkeypatch.setattr(alignment, "MAX_MATCHES", 100)
    assert compute_statistics(*texts).rows.tolist() == expected.tolist()
    monkeypatch.setattr(alignment, "MAX_MATCHES", 99)
    with pytest.raises(TextLimitError):
        compute_statistics(*texts)


def test_paraphrases_are_converted_once_and_again_if_the_cache_is_corrupt(tmp_path, capsys):
    (source := tmp_path / "table.gz").write_bytes(gzip.compress(b"0.5\nnext to\nbeside\n0.5\nbeside\nnext to\n"))
    load_table = load_paraphrase_table.__wrapped__  # Bypasses the in-process cache.
    expected = load_table(source, tmp_path).tolist()
    assert expected[0] == sorted(expected[1]) != expected[1]
    assert load_table(source, tmp_path).tolist() == expected
    (cache_path,) = tmp_path.glob("paraphrases-*")
    cache_path.write_bytes(cache_path.read_bytes()[:-8])
    assert load_table(source, tmp_path).tolist() == expected
    assert capsys.readouterr().err.count("Converting") == 2
