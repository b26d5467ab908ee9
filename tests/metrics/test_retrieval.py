import numpy as np
import pytest

from cutline.metrics.retrieval import (
    build_relevance_matrix,
    compute_alignment_accuracy,
    compute_image_retrieval_metrics,
    compute_reciprocal_ranks,
    compute_retrieval_metrics,
)


def test_duplicate_texts_are_merged_and_any_relevant_item_counts():
    texts, relevance = build_relevance_matrix([["a", "b"], ["a"], ["c"]])
    scores = np.array([[0.1, 0.9, 0.5], [0.8, 0.2, 0.3], [0.7, 0.95, 0.6]])
    values = compute_retrieval_metrics(scores, relevance)
    assert texts == ["a", "b", "c"] and compute_reciprocal_ranks(scores, relevance) == pytest.approx([1, 1, 1 / 3])
    assert [values[name] for name in ("i2t_r1", "t2i_r1", "i2t_r5")] == pytest.approx([200 / 3, 200 / 3, 100])
    assert values["i2t_rank1"] == 50


def test_constant_scores_give_zero():
    assert set(compute_retrieval_metrics(np.zeros((200, 200)), np.eye(200, dtype=bool)).values()) == {0}


def test_rank_equals_the_mean_over_samples_of_100_distractors():
    rng, relevance = np.random.default_rng(0), np.eye(400, dtype=bool)
    scores = rng.standard_normal((400, 400)) + 1.5 * relevance
    negative_scores = scores[~relevance].reshape(400, 399)
    outranking_counts = [
        (rng.permuted(negative_scores, axis=1)[:, :100] >= scores[relevance][:, None]).sum(1) for _ in range(20)
    ]
    values = compute_retrieval_metrics(scores, relevance)
    for cutoff in (1, 5, 10):
        assert values[f"i2t_rank{cutoff}"] == pytest.approx(100 * np.mean(np.array(outranking_counts) < cutoff), abs=1)


def test_alignment_accuracy_is_balanced():
    relevance = np.eye(4, dtype=bool)
    assert compute_alignment_accuracy(-np.ones((4, 4)), relevance) == 50
    assert compute_alignment_accuracy(np.diag([1, 1, 1, -1]), relevance) == 87.5


def test_image_retrieval_excludes_self_matches_and_queries_without_a_relevant_image():
    angles, item_ids = np.array([0, 0.5, 0.6, 3]), np.array([0, 0, 1, 2])
    embeddings = np.stack([np.cos(angles), np.sin(angles)], 1)
    assert compute_image_retrieval_metrics(embeddings, item_ids == item_ids[:, None]) == {
        "i2i_r1": 50,
        "i2i_r5": 100,
        "i2i_r10": 100,
    }
    assert compute_image_retrieval_metrics(embeddings, np.eye(4, dtype=bool)) == {}
