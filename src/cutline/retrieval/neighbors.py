"""Approximate nearest neighbors of every embedding in a set, from an inverted file of k-means clusters."""

import math
from collections.abc import Iterator

import numpy as np

from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.runtime.session import Array

_MIN_CLUSTER_SIZE = 256
_PROBE_COUNT = 6
_KMEANS_ITERATIONS, _KMEANS_SAMPLES_PER_CLUSTER = 3, 32
_BLOCK_ROWS = 2048


def find_neighbors(embeddings: Array, count: int, min_similarity: float) -> tuple[Array, Array]:
    """Return each row's `count` nearest other rows and their cosines, in no order.

    Neighbors below `min_similarity` may be missing, and then have the cosine -inf. A row is compared only with the
    members of its `_PROBE_COUNT` nearest clusters, so the time grows as rows ** 1.5.
    """
    probes = _rank_clusters(embeddings, _train_centroids(embeddings), _PROBE_COUNT)
    neighbors = np.zeros((len(embeddings), count), np.intp)
    cosines = np.full((len(embeddings), count), -np.inf, np.float32)
    for cluster in np.unique(probes[:, 0]):
        is_probed = probes == cluster
        for members in _split_rows(np.flatnonzero(is_probed[:, 0])):
            member_vectors = l2_normalize(embeddings[members])
            for queries in _split_rows(np.flatnonzero(is_probed) // probes.shape[1]):
                scores = l2_normalize(embeddings[queries]) @ member_vectors.T
                scores[queries[:, None] == members] = -np.inf
                has_neighbor = scores.max(1) >= np.maximum(min_similarity, cosines[queries].min(1))
                rows = queries[has_neighbor]
                scores = np.hstack([cosines[rows], scores[has_neighbor]])
                best = np.argpartition(scores, -count, 1)[:, -count:]
                previous = np.take_along_axis(neighbors[rows], np.minimum(best, count - 1), 1)
                neighbors[rows] = np.where(best < count, previous, members[np.maximum(best - count, 0)])
                cosines[rows] = np.take_along_axis(scores, best, 1)
    return neighbors, cosines


def _train_centroids(embeddings: Array) -> Array:
    cluster_count = max(1, min(len(embeddings) // _MIN_CLUSTER_SIZE, 2 * math.isqrt(len(embeddings))))
    rows = np.random.default_rng(0).permutation(len(embeddings))[: cluster_count * _KMEANS_SAMPLES_PER_CLUSTER]
    samples = l2_normalize(embeddings[rows])
    centroids = samples[:cluster_count]
    for _ in range(_KMEANS_ITERATIONS):
        assignments = _rank_clusters(samples, centroids, 1)[:, 0]
        centroids = l2_normalize(np.array([samples[assignments == index].sum(0) for index in np.unique(assignments)]))
    return centroids


def _rank_clusters(embeddings: Array, centroids: Array, count: int) -> Array:
    """Return each row's `count` nearest centroids, nearest first."""
    blocks = (embeddings[rows].astype(np.float32) for rows in _split_rows(np.arange(len(embeddings))))
    return np.concatenate([np.argsort(block @ -centroids.T, 1)[:, :count].copy() for block in blocks])


def _split_rows(rows: Array) -> Iterator[Array]:
    return (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))
