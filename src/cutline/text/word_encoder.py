"""Approximates SigLIP's embeddings of single words by computing only some of their positions.

SigLIP pads a word to 64 positions and computes in the padding, so the sequence cannot be shortened. Across words,
however, the keys and values of those positions are nearly linear in those of a few. Only these are computed, and the
others are interpolated, as in the empirical interpolation method (Barrault et al. 2004).
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched
from typing import cast

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cutline.progress import track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.runtime.torch_session import DTYPES
from cutline.runtime.weight_packing import pack_linear_weights
from cutline.text.embedder import TextEmbedder, embed_words
from cutline.text.networks import SiglipTextEncoder
from cutline.text.vocabulary import get_token_words

_CALIBRATION_WORD_COUNT = 8
_POSITION_COUNT = 24  # With 16, the cosine similarity to the exact embedding, both centered, can fall from 0.98 to 0.7.
_BATCH_SIZES = {True: 16, False: 256}  # Keyed by whether the device is the CPU.
_RIDGE = 1e-6


def embed_vocabulary(
    tokenizer: Tokenizer,
    token_ids: Iterable[int],
    repository: ModelRepository,
    dimension_count: int,
    runtime: RuntimeConfig,
) -> Array:
    """Return (vocab_size, dimensions): the embedding of each of `token_ids` that starts a word, and zeros elsewhere."""

    def interpolate_embeddings(embedder: TextEmbedder, words: list[str]) -> Array:
        def load_inputs(indices: Iterable[int]) -> Tensor:
            return torch.from_numpy(np.stack(embedder.load_token_embeddings([words[i].lower() for i in indices])))

        with torch.random.fork_rng(devices=[]):  # Training must not depend on whether the result was cached.
            network = cast(SiglipTextEncoder, embedder.build_network())
        pack_linear_weights(network, runtime, allows_int8=True)
        network.to(runtime.device, DTYPES[runtime.dtype])
        calibration_indices = range(0, len(words), -(-len(words) // _CALIBRATION_WORD_COUNT))
        encoder = InterpolatingWordEncoder(network, load_inputs(calibration_indices))
        encodings = embedder.tokenize_texts([word.lower() for word in words])
        order = sorted(range(len(words)), key=lambda index: sum(encodings[index].attention_mask))
        word_embeddings = np.empty((len(words), dimension_count), np.float32)
        with track_progress("Embedding words", len(words)) as advance:
            for indices in batched(order, _BATCH_SIZES[runtime.device == "cpu"], strict=False):
                word_embeddings[list(indices)] = encoder.encode(load_inputs(indices)).numpy()
                advance(len(indices))
        return word_embeddings

    token_words = get_token_words(tokenizer)
    words = {token: token_words[token] for token in token_ids if token_words[token]}
    embeddings = np.zeros((tokenizer.get_vocab_size(), dimension_count), np.float32)
    if words:
        embeddings[list(words)] = embed_words(list(words.values()), repository, runtime, interpolate_embeddings)
    return embeddings


class InterpolatingWordEncoder:
    @torch.inference_mode()
    def __init__(self, network: SiglipTextEncoder, token_embeddings: Tensor) -> None:
        """`token_embeddings` are those of a few words, which run at full length to fit the interpolation."""
        self._network, length = network, token_embeddings.shape[1]
        self._means: list[Tensor] = []  # Per layer, (positions, 2 * hidden_size)
        gram_matrices = []  # Per layer, (positions, positions)

        def record_statistics(_: int, keys_values: Tensor) -> Tensor:
            self._means.append(keys_values.mean(0))
            deviations = (keys_values - self._means[-1]).transpose(0, 1).flatten(1).float()
            gram_matrix = (deviations @ deviations.T).cpu().double()
            gram_matrices.append(gram_matrix / gram_matrix.trace().clamp(min=_RIDGE))
            return keys_values

        self._run_network(token_embeddings, list(range(length)), record_statistics)
        grams = torch.stack(gram_matrices)
        self._positions = positions = _select_positions(grams, min(length, _POSITION_COUNT))
        regularized = grams[:, positions][:, :, positions] + _RIDGE * torch.eye(len(positions))
        self._weights = torch.linalg.solve(regularized, grams[:, positions]).mT.to(self._means[0])

    @torch.inference_mode()
    def encode(self, token_embeddings: Tensor) -> Tensor:
        """Map (words, positions, hidden_size) to (words, hidden_size). A word's own tokens are never interpolated."""
        is_token = (token_embeddings != token_embeddings[:, -1:]).any(2).any(0)
        positions = sorted({*is_token.nonzero()[:, 0].tolist()} - {*self._positions}) + self._positions

        def interpolate(layer_index: int, keys_values: Tensor) -> Tensor:
            mean = self._means[layer_index]
            deviations = keys_values[:, -len(self._positions) :] - mean[self._positions]
            interpolated: Tensor = (self._weights[layer_index] @ deviations).add_(mean)
            interpolated[:, positions] = keys_values
            return interpolated

        return self._run_network(token_embeddings, positions, interpolate)

    def _run_network(
        self, token_embeddings: Tensor, positions: list[int], transform: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Compute only `positions`, which end with the pooled one."""
        network = self._network
        x = token_embeddings[:, positions].to(network.positions) + network.positions[positions]
        for layer_index, block in enumerate(network.blocks):
            x = block(x, partial(transform, layer_index))
        embeddings: Tensor = network.head(network.norm(x[:, -1]))
        return embeddings.float().cpu()


def _select_positions(gram_matrices: Tensor, count: int) -> list[int]:
    """Start with the last position, and greedily add the one that explains the most variance that remains."""
    positions = [gram_matrices.shape[1] - 1]
    while len(positions) < count:
        column = gram_matrices[:, positions[-1]]  # (layers, positions)
        variance = column[:, positions[-1], None, None] + _RIDGE
        gram_matrices = gram_matrices - column[:, :, None] * column[:, None] / variance
        gains = (gram_matrices.square().sum(2) / (gram_matrices.diagonal(dim1=1, dim2=2) + _RIDGE)).sum(0)
        gains[positions] = -1
        positions.append(int(gains.argmax()))
    return sorted(positions)
