import hashlib
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cutline.errors import CutlineError
from cutline.storage.cache import get_cache_directory
from cutline.vision.store import FeatureStore, ImageFeatures

KEYS = [hashlib.md5(bytes([index])).hexdigest() for index in range(8)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store with capacity for the tokens of three images."""
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    monkeypatch.setenv("CUTLINE_CACHE_GB", "3.5e-6")
    return FeatureStore("encoder", 5, 100)


def fill_store(store, keys):
    for key in keys:
        store.put(ImageFeatures(key, np.full((5, 100), KEYS.index(key)), np.full(100, KEYS.index(key))))
        os.utime(store.tokens.get_path(key), (0, KEYS.index(key)))


def get_cached_indices(store):
    return [index for index, key in enumerate(KEYS) if store.get(key)]


def test_lru_tokens_are_evicted_and_pooled_vectors_are_kept(store):
    fill_store(store, KEYS[:3])
    assert store.has(KEYS[0])
    fill_store(store, KEYS[3:])
    assert get_cached_indices(store) == [0, 6, 7]
    assert [store.get_pooled(key)[0] for key in KEYS] == list(range(8))


def test_pinned_tokens_are_not_evicted_until_unpinned(store):
    with store.pin_features(KEYS[:4]):
        fill_store(store, KEYS[:7])
        assert get_cached_indices(store) == [0, 1, 2, 3, 4, 5, 6]
    fill_store(store, KEYS[7:])
    assert get_cached_indices(store) == [5, 6, 7]


def test_a_stale_pin_is_ignored(store):
    (get_cache_directory("pins") / "dead.keys").write_text(KEYS[0])
    fill_store(store, KEYS)
    assert get_cached_indices(store) == [5, 6, 7]


def test_pinning_fails_if_disk_space_is_insufficient(store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2000))
    with pytest.raises(CutlineError, match="Free disk space"), store.pin_features(KEYS):
        pass


def test_an_entry_copied_to_another_key_is_a_cache_miss(store):
    fill_store(store, KEYS[:2])
    shutil.copy(store.tokens.get_path(KEYS[0]), store.tokens.get_path(KEYS[1]))
    assert get_cached_indices(store) == [0]
