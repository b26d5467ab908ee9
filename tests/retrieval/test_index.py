import numpy as np
import pytest

from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import EmbeddingAdapter
from cutline.retrieval.index import VectorIndex
from cutline.storage.cache import get_cache_directory

VECTORS = l2_normalize(np.random.default_rng(0).standard_normal((400, 32)))
FINGERPRINTS = np.arange(400, dtype=np.uint64)


@pytest.fixture
def open_index(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))

    def open_index(*row_slices, searchable=True):
        index = VectorIndex(tmp_path, "encoder", 32, searchable)
        index.load()
        for rows in row_slices:
            index.add(FINGERPRINTS[rows], [f"{fingerprint:032}" for fingerprint in FINGERPRINTS[rows]], VECTORS[rows])
        return index

    return open_index


def find_indices(index, count=1000, adapter=None):
    return sorted(row for row, *_ in index.find_candidates(VECTORS[0], adapter or EmbeddingAdapter(), True, count))


@pytest.mark.parametrize("searchable", [True, False])
def test_duplicate_rows_are_ignored_and_small_shards_are_merged(open_index, searchable):
    open_index(*(slice(start, start + 30) for start in range(0, 400, 20)), searchable=searchable).compact_shards(
        FINGERPRINTS[:300]
    )
    assert len(list(get_cache_directory("index").glob("*/*/*"))) == 1
    index = open_index()
    assert not len(index.align_rows(FINGERPRINTS)) and find_indices(index) == list(range(400))


def test_rows_of_missing_files_are_kept_for_the_retention_period(open_index, monkeypatch):
    open_index(slice(None)).compact_shards(FINGERPRINTS[:10])
    assert not len(open_index().align_rows(FINGERPRINTS))
    monkeypatch.setattr("cutline.retrieval.index.RETENTION_SECONDS", -1)
    open_index().compact_shards(FINGERPRINTS[:10])
    assert open_index().align_rows(FINGERPRINTS).tolist() == list(range(10, 400))


def test_a_full_disk_leaves_the_index_in_memory(open_index, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", raise_disk_full)
    index = open_index(slice(None))
    index.compact_shards(FINGERPRINTS)
    assert len(find_indices(index)) == 400 and len(open_index().align_rows(FINGERPRINTS)) == 400


def test_candidates_are_ranked_with_the_adapter(open_index):
    rng, weights = np.random.default_rng(1), {"floor": np.zeros(1)}
    for modality in ("pictures", "texts"):
        weights |= {f"{modality}.matrix": rng.standard_normal((32, 32)), f"{modality}.bank": VECTORS[:3]}
        weights[f"{modality}.offsets"] = np.array([20, 0.5, 0.1])
    adapter = EmbeddingAdapter(weights, "adapter")
    projected = adapter.project("pictures", VECTORS)
    expected_indices = set(
        np.argsort(projected @ VECTORS[0] - adapter.compute_offsets("pictures", projected))[-20:].tolist()
    )
    for index in (open_index(slice(None)), open_index()):  # The second reads cached score terms.
        index.align_rows(FINGERPRINTS)
        assert expected_indices <= set(find_indices(index, 23, adapter)) and not expected_indices <= set(
            find_indices(index, 23)
        )
