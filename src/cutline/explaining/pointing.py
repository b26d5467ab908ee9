"""Pointing heads: the attention heads of a SmolVLM checkpoint that together localize a word.

Single heads localize poorly, because they share attention sinks: tokens, often blank ones, that attract every word. In
a product of powers of several heads, those with negative exponents cancel the sinks.
"""

from collections.abc import Sequence
from math import isqrt

import numpy as np

from cutline.explaining.maps import build_resampling_matrix
from cutline.runtime.session import Array

type PointingHead = tuple[int, int, int, float]
"""Phase, layer, head and exponent. The phase is 0 where the word is the target, and 1 where it is the input."""

# `benchmarks/pointing_heads.py` selects the heads of a checkpoint.
_SMOLVLM_256M_HEADS = (
    *((0, 8, 1, 0.3), (0, 23, 1, 0.3), (0, 23, 7, 0.3), (1, 4, 3, 0.3), (1, 6, 0, 0.3), (1, 9, 2, 0.3)),
    *((1, 12, 3, 0.3), (1, 15, 6, 0.3), (1, 15, 7, 0.3), (1, 17, 7, 0.3), (1, 18, 6, 0.3)),
    *((0, 25, 7, -0.3), (1, 13, 7, -0.3), (1, 17, 1, -0.3), (1, 25, 5, -0.3), (1, 25, 7, -0.3)),
)
_SMOLVLM_500M_HEADS = (
    *((0, 0, 2, -0.13), (0, 0, 14, 0.1), (0, 2, 3, -0.14), (0, 3, 3, 0.15), (0, 3, 4, 0.18)),
    *((0, 3, 5, 0.15), (0, 4, 3, 0.14), (0, 5, 14, 0.18), (0, 7, 14, 0.2), (0, 10, 1, 0.21)),
    *((0, 10, 8, 0.22), (0, 11, 12, 0.15), (0, 12, 10, 0.2), (0, 16, 9, -0.24), (0, 19, 13, -0.22)),
    *((0, 20, 13, -0.16), (0, 20, 14, -0.18), (0, 21, 9, -0.18), (0, 21, 11, -0.16), (0, 22, 9, -0.18)),
    *((0, 22, 12, 0.12), (0, 23, 0, -0.21), (0, 23, 4, 0.18), (0, 23, 10, 0.18), (0, 24, 9, 0.18)),
    *((0, 25, 6, 0.25), (0, 26, 10, 0.22), (0, 27, 11, 0.17), (0, 30, 7, -0.15), (1, 0, 1, 0.16)),
    *((1, 0, 7, -0.07), (1, 0, 8, -0.08), (1, 0, 12, -0.12), (1, 1, 8, -0.19), (1, 2, 7, -0.18)),
    *((1, 3, 4, 0.17), (1, 3, 5, 0.15), (1, 3, 8, -0.17), (1, 6, 9, -0.17), (1, 7, 1, 0.18)),
    *((1, 7, 7, 0.15), (1, 7, 14, 0.16), (1, 8, 4, 0.17), (1, 8, 13, 0.2), (1, 10, 0, 0.18)),
    *((1, 10, 1, 0.21), (1, 10, 8, 0.16), (1, 10, 14, 0.14), (1, 12, 10, 0.23), (1, 16, 9, -0.31)),
    *((1, 17, 5, 0.14), (1, 17, 14, 0.24), (1, 18, 8, 0.15), (1, 18, 13, -0.13), (1, 19, 13, -0.21)),
    *((1, 20, 1, 0.24), (1, 21, 2, 0.16), (1, 22, 12, 0.17), (1, 23, 0, -0.33), (1, 23, 3, -0.25)),
    *((1, 24, 10, 0.23), (1, 26, 0, 0.18), (1, 27, 5, 0.17), (1, 29, 1, -0.2)),
)
POINTING_HEADS: dict[str, Sequence[PointingHead]] = {
    "d039ab0d4b9311b617e8ffec1d06c8464364aeb3": _SMOLVLM_256M_HEADS,
    "74dea5904032e5ae99a2e0eef5179e6ac0f1dedc3ab0c7c2a5d4d387c843203e": _SMOLVLM_256M_HEADS,
    "753c1752602b5e739af7a7fa6947a635051897a3": _SMOLVLM_500M_HEADS,
    "d05b567eeaf534e83d375551f068ed57b5f52d37c657197f644af5ef9db091a2": _SMOLVLM_500M_HEADS,
}
"""By `ModelRepository.revision`: a checkpoint's hub commit, and for a local copy the SHA-256 of its weights."""
_ATTENTION_FLOOR = 0.002


def compute_log_attention(attention: Array) -> Array:
    """Normalize over the last axis and take the log. The floor prevents a single head from excluding a token."""
    return np.asarray(np.log(attention / attention.sum(-1, keepdims=True).clip(1e-30) + _ATTENTION_FLOOR))


def blur_cells(values: Array) -> Array:
    """Apply a Gaussian blur to the square grid that the last axis of `values` holds."""
    grid_size = isqrt(values.shape[-1])
    blur = build_resampling_matrix(grid_size, grid_size, smooth=True)
    return np.asarray(blur @ values.reshape(-1, grid_size, grid_size) @ blur.T).reshape(values.shape)


def combine_pointing_heads(heads: Sequence[PointingHead], as_target: Array, as_input: Array) -> Array:
    """Return (words, cells) weights from two (layers, heads, words, cells) attention arrays."""
    log_factors = [
        exponent * compute_log_attention((as_target, as_input)[phase][layer, head])
        for phase, layer, head, exponent in heads
    ]
    return np.exp(blur_cells(np.sum(log_factors, 0)))
