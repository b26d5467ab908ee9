"""Build the subset of a large BPE tokenizer that a few texts need. It loads in milliseconds instead of a second.

Every intermediate or final BPE token is a substring of the input. A tokenizer that has only those tokens, and their
merges in the original order, therefore gives the same result.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save
from tokenizers import Tokenizer

from cutline.runtime.hub import compute_file_hash
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute

_VERSION = 1


class TokenizerSubsetBuilder:
    def __init__(self, path: Path) -> None:
        self._tables = _load_tables(path)
        metadata = json.loads(self._tables["notes"].tobytes())
        self._base_config, self._added_tokens, self._max_token_length = (
            metadata["frame"],
            metadata["added"],
            metadata["longest"],
        )
        self._base_tokenizer = Tokenizer.from_str(json.dumps(self._base_config)) if self._base_config else None

    def build_tokenizer(self, texts: Sequence[str]) -> Tokenizer | None:
        """Return a tokenizer that is valid only for `texts`, or None if they need the full tokenizer."""
        if self._base_tokenizer is None:
            return None
        normalizer, pre_tokenizer = self._base_tokenizer.normalizer, self._base_tokenizer.pre_tokenizer
        normalized_texts = [normalizer.normalize_str(text) if normalizer else text for text in texts]
        if any(token in text for text in (*texts, *normalized_texts) for token in self._added_tokens):
            return None
        words = {
            word
            for text in normalized_texts
            for word, _ in (pre_tokenizer.pre_tokenize_str(text) if pre_tokenizer else [(text, 0)])
        }
        lengths = range(1, self._max_token_length + 1)
        substrings = list(
            {word[start : start + length] for word in words for start in range(len(word)) for length in lengths}
        )
        hashes, ids, starts, ranks, split_offsets = (
            self._tables[name] for name in ("hashes", "ids", "starts", "ranks", "cuts")
        )
        substring_hashes = _hash_tokens(substrings)
        rows = np.searchsorted(hashes, substring_hashes).clip(max=len(hashes) - 1)
        token_rows = {substrings[index]: rows[index] for index in np.flatnonzero(hashes[rows] == substring_hashes)}
        merges = sorted(
            (ranks[merge], substring[: split_offsets[merge]], substring[split_offsets[merge] :])
            for substring, row in token_rows.items()
            for merge in range(starts[row], starts[row + 1])
        )
        model = self._base_config["model"]
        vocabulary = model["vocab"] | {substring: int(ids[row]) for substring, row in token_rows.items()}
        model = model | {"vocab": vocabulary, "merges": [merge[1:] for merge in merges]}
        return Tokenizer.from_str(json.dumps(self._base_config | {"model": model}))


def _load_tables(path: Path) -> dict[str, Array]:
    cache_path = get_cache_directory("tokenizers") / compute_cache_key(compute_file_hash(path), _VERSION)
    return load(bytes(get_or_compute(cache_path, lambda: save(_build_tables(json.loads(path.read_bytes()))))))


def _build_tables(config: dict[str, Any]) -> dict[str, Array]:
    """Return the tokens sorted by hash, with the rank and split offset of each merge that produces them."""
    model = config["model"]
    is_supported = model.get("type") == "BPE" and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    vocabulary: dict[str, int] = model["vocab"] if is_supported else {}
    merges = (
        [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]] if is_supported else []
    )
    # The fallback tokens for unknown characters are not substrings of the input, so every subset includes them.
    fallback_tokens = {model.get("unk_token"), *(f"<0x{byte:02X}>" for byte in range(256))} & vocabulary.keys()
    model = model | {"vocab": {token: vocabulary[token] for token in fallback_tokens}, "merges": []}
    metadata: dict[str, Any] = {
        "frame": config | {"model": model, "added_tokens": []}
        if is_supported and all(map(fallback_tokens.isdisjoint, merges))
        else None,
        "added": [token["content"] for token in config["added_tokens"]],
        "longest": max(map(len, vocabulary), default=0),
    }
    hashes = _hash_tokens(vocabulary)
    order = hashes.argsort()
    ids = np.fromiter(vocabulary.values(), np.int32)[order]
    rows = np.zeros(ids.max(initial=0) + 1, np.int32)
    rows[ids] = np.arange(len(ids))
    merged_rows = rows[np.fromiter((vocabulary[left + right] for left, right in merges), np.int32)]
    ranks = merged_rows.argsort().astype(np.int32)
    return {
        "notes": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
        "hashes": hashes[order],
        "ids": ids,
        "starts": np.searchsorted(merged_rows[ranks], np.arange(len(ids) + 1)).astype(np.int32),
        "ranks": ranks,
        "cuts": np.fromiter((len(left) for left, _ in merges), np.uint16)[ranks],
    }


def _hash_tokens(tokens: Iterable[str]) -> Array:
    return np.frombuffer(b"".join(hashlib.blake2b(token.encode(), digest_size=8).digest() for token in tokens), "<u8")
