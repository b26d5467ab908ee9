"""Attribution maps from SigLIP: each image token is pooled alone and compared with the word's embedding."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.session import Array
from cutline.vision.backbone import Backbone

_LOG_WEIGHT_PER_STD = 1.5  # The gain in log weight per standard deviation of similarity.
# Some image tokens are similar to every word. Subtracting the mean embedding of these words removes that bias.
_NEUTRAL_WORDS = ("thing", "place", "person", "animal", "photo", "the")
# Blank tokens are attention sinks for the mean of SigLIP's pooling heads, and are similar to words for the image.
# A product of powers of these heads selects the foreground instead. The exponents were fitted on `val` photos.
_SIGLIP2_BASE_EXPONENTS = {2: -0.13, 5: 1.72, 6: -0.43, 7: 0.72}
FOREGROUND_HEADS = {
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2": _SIGLIP2_BASE_EXPONENTS,
    "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b": _SIGLIP2_BASE_EXPONENTS,
}
"""The exponent of each head, by revision as in `POINTING_HEADS`."""
_FOREGROUND_LOG_WEIGHT_PER_STD = 1.16  # Fitted together with the exponents.
_ATTENTION_FLOOR = 0.001

load_pooling_head = lru_cache(2)(Backbone.build_pooling_head)


class PatchEmbeddings(NamedTuple):
    embeddings: Array  # (tokens, embedding_size): unit vectors, each pooled from a single token
    head_attention: Array  # (heads, tokens): the attention of the pooling head

    @property
    def attention(self) -> Array:
        return np.asarray(self.head_attention.mean(0))

    @classmethod
    @torch.inference_mode()
    def from_tokens(cls, tokens: Array, backbone: Backbone) -> PatchEmbeddings:
        pooling_head, x = load_pooling_head(backbone), torch.tensor(tokens, dtype=torch.float32)
        attention: Tensor = pooling_head.scores(x).softmax(0).T
        return cls(l2_normalize(pooling_head.pool(x[:, None]).numpy()), attention.numpy())


def reweight_by_similarity(attention: Array, similarities: Array, gain: float = _LOG_WEIGHT_PER_STD) -> Array:
    """Shift `attention` toward the tokens that are similar to each word. `similarities` is (words, tokens)."""
    z_scores = (similarities - similarities.mean(1, keepdims=True)) / similarities.std(1, keepdims=True).clip(1e-9)
    weights: Array = attention * np.exp(gain * z_scores)
    return weights


def compute_word_match_weights(dual_encoder: DualEncoder, tokens: Array, words: Sequence[str]) -> Array:
    """Return (words, tokens) weights. Each word is embedded without its context."""
    backbone = dual_encoder.embedder.backbone
    patches = PatchEmbeddings.from_tokens(tokens, backbone)
    embeddings = dual_encoder.adapter.project("texts", dual_encoder.embedder.embed_texts([*words, *_NEUTRAL_WORDS]))
    centered = embeddings[: len(words)] - embeddings[len(words) :].mean(0)
    similarities = centered @ dual_encoder.adapter.project("pictures", patches.embeddings).T
    if not (exponents := FOREGROUND_HEADS.get(backbone.repository.revision)):
        return reweight_by_similarity(patches.attention, similarities)
    factors = [(patches.head_attention[head] + _ATTENTION_FLOOR) ** power for head, power in exponents.items()]
    return reweight_by_similarity(np.prod(factors, 0), similarities, _FOREGROUND_LOG_WEIGHT_PER_STD)
