"""Inference with a model from the recipe `adaribert`: pair scores, attention and masked-word prediction.

An `images` argument holds one array of patch features per image.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from cutline.configs import parse_config
from cutline.errors import CutlineError
from cutline.media.images import ImageInput, PictureError, to_image_source
from cutline.models.adaribert.config import BertConfig, load_patch_encoder, validate_adaribert_model
from cutline.models.adaribert.network import AdariBertNetwork, PairBatch
from cutline.models.adaribert.tokenization import MaskedText, TokenizedText, WordTokenizer
from cutline.progress import escape_control_characters
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.model_directory import MANIFEST_FILENAME, ModelDirectory
from cutline.runtime.session import Array
from cutline.storage.paths import parse_user_path
from cutline.vision.backbone import EncoderConfig
from cutline.vision.patches import PatchesConfig, PatchFeatures

_BATCH_TOKENS = {True: 4096, False: 65536}  # Keyed by whether the device is the CPU.
_TEXT_BATCH_SIZE = 16


class AdariBertRunner:
    def __init__(self, network: AdariBertNetwork, tokenizer: WordTokenizer, runtime: RuntimeConfig) -> None:
        self.network, self.tokenizer, self._runtime = network.to(runtime.device), tokenizer, runtime

    def compute_pair_features(
        self,
        images: Sequence[Array],
        texts: Sequence[TokenizedText],
        advance: Callable[[int], None] = lambda pairs: None,
    ) -> Array:
        """Return (images, texts, 3): the alignment head's logit, the unimodal cosine similarity, and a constant 1."""
        network, results = self.network, np.ones((len(images), len(texts), 3), np.float32)
        order = sorted(range(len(texts)), key=lambda index: len(texts[index].tokens))
        with self._enter_inference_mode():
            for batch in batched(order, _TEXT_BATCH_SIZE, strict=False):
                text_batch = network.encode_texts([texts[index].unmasked for index in batch])
                text_states = network.pool_text_states(text_batch)
                batch_size = self._get_image_batch_size(len(texts[batch[-1]].tokens), len(batch))
                for start in range(0, len(images), batch_size):
                    features = network.standardize_features(images[start : start + batch_size])
                    pair_indices = torch.cartesian_prod(
                        self._create_indices(len(features)), self._create_indices(len(batch))
                    )
                    pair_batch = network.build_pairs(network.embed_patches(features), text_batch, *pair_indices.T)
                    is_cls_token = torch.zeros_like(pair_batch.layout.mask)
                    is_cls_token[:, network.patch_count] = True
                    logits = network.alignment_head(network.run_joint_layers(pair_batch, is_cls_token)).view(
                        len(features), -1
                    )
                    pair_features = torch.stack([logits.float(), network.compute_cosines(features, text_states)], -1)
                    results[start : start + batch_size, list(batch), :2] = pair_features.cpu().numpy()
                    advance(len(pair_indices))
        return results

    def predict_masked_tokens(self, images: Sequence[Array], texts: Sequence[MaskedText]) -> Iterator[Array]:
        """Yield the (masks, vocab_size) log-probabilities of each image with the text at the same index."""
        network, batch_size = self.network, self._get_image_batch_size(max(len(text.tokens) for text in texts))
        for start in range(0, len(texts), batch_size):
            batch = texts[start : start + batch_size]
            with self._enter_inference_mode():
                pair_batch, is_masked = self._build_aligned_pairs(images[start : start + batch_size], batch)
                states = network.run_joint_layers(pair_batch, F.pad(is_masked, (network.patch_count, 0)))
                log_probs = network.compute_word_logits(states).log_softmax(-1).cpu().numpy()
            yield from np.split(log_probs, np.cumsum([text.is_masked.sum() for text in batch])[:-1])

    def embed_images(self, images: Sequence[Array]) -> Array:
        """Return (images, hidden_size) unit vectors: the penultimate layer's mean patch state, with an empty text."""
        network, empty_text, results = self.network, self.tokenizer.tokenize([""])[0].unmasked, []
        with self._enter_inference_mode():
            for batch in batched(images, self._get_image_batch_size(len(empty_text.tokens)), strict=False):
                pair_batch, is_masked = self._build_aligned_pairs(batch, [empty_text] * len(batch))
                states = network.run_joint_layers(
                    pair_batch, F.pad(is_masked, (network.patch_count, 0), value=True), depth=-1
                )
                results.append(F.normalize(states.float().unflatten(0, (len(batch), -1)).mean(1), dim=1))
        return torch.cat(results).cpu().numpy()

    def compute_attention(self, image: Array, text: TokenizedText) -> Array:
        """Return (joint layers, heads, tokens, tokens) attention weights. The patches precede the text tokens."""
        with self._enter_inference_mode():
            return self.network.compute_attention(self._build_aligned_pairs([image], [text.unmasked])[0]).cpu().numpy()

    def _build_aligned_pairs(self, images: Sequence[Array], texts: Sequence[MaskedText]) -> tuple[PairBatch, Tensor]:
        """Pair each image with the text at the same index. Also return where the texts are masked."""
        network, indices = self.network, self._create_indices(len(texts))
        text_batch = network.encode_texts(texts)
        return network.build_pairs(
            network.embed_patches(network.standardize_features(images)), text_batch, indices, indices
        ), text_batch.is_masked

    def _create_indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self._runtime.device)

    def _get_image_batch_size(self, text_length: int, texts_per_image: int = 1) -> int:
        return max(
            1,
            _BATCH_TOKENS[self._runtime.device_type == "cpu"]
            // (texts_per_image * (text_length + self.network.patch_count)),
        )

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        # The cast cache is disabled, because weights cast during validation would have no gradients in training.
        autocast = torch.autocast(
            self._runtime.device_type, torch.bfloat16, self._runtime.dtype == "bf16", cache_enabled=False
        )
        with torch.inference_mode(), autocast:
            yield


class CrossModalAttention(NamedTuple):
    """Each word's attention in the joint layers. It sums to less than 1, because special tokens are omitted."""

    words: list[str]
    is_adjective: list[bool]
    boxes: Array  # (patches, 4): left, top, right and bottom, as fractions of the upright image's size
    to_patches: Array  # (layers, heads, words, patches)
    to_words: Array  # (layers, heads, words, words)
    score: float
    """The probability that the text belongs to the image, given a prior of 0.5."""


class AdariBertModel:
    def __init__(self, directory: str | Path, runtime: RuntimeConfig) -> None:
        validate_adaribert_model(directory)
        self.name, path = os.fspath(directory), parse_user_path(directory)
        model_directory, source = ModelDirectory.open(path), str(path / MANIFEST_FILENAME)
        self.fingerprint = model_directory.fingerprint
        self.training = model_directory.training
        self.image_splits = model_directory.image_splits
        bert, weights = parse_config(BertConfig, model_directory.recipe["bert"], source), dict(model_directory.weights)
        self.patch_encoder, _ = load_patch_encoder(
            parse_config(EncoderConfig, model_directory.recipe["encoder"], source),
            parse_config(PatchesConfig, model_directory.recipe["patches"], source),
            runtime,
        )
        self.reference_features: list[Array] = list(weights.pop("examples").numpy())
        """The patch features of a sample of the training images."""
        self._score_weights = weights.pop("mix").numpy()
        tokenizer = WordTokenizer(cast(Tokenizer, model_directory.tokenizer), bert.tokens)
        network = AdariBertNetwork(weights, bert.joint_layers, self.patch_encoder, tokenizer.mask_token_id)
        self.runner = AdariBertRunner(network, tokenizer, runtime)

    def __repr__(self) -> str:
        return f"AdariBertModel({self.name!r})"

    def encode_image(self, image: str | ImageInput) -> PatchFeatures:
        source = to_image_source(parse_user_path(image) if isinstance(image, str) else image)
        (result,) = self.patch_encoder.encode([source])
        if isinstance(result, PictureError):
            raise CutlineError(f"{escape_control_characters(str(source.file or 'image'))}: {result}.")
        return result

    def score_pairs(
        self, images: Sequence[Array], texts: Sequence[str], advance: Callable[[int], None] = lambda pairs: None
    ) -> Array:
        """Return the (images, texts) log-odds that each pair matches."""
        scores: Array = (
            self.runner.compute_pair_features(images, self.runner.tokenizer.tokenize(texts), advance)
            @ self._score_weights
        )
        return scores

    def compute_attention(self, image: str | ImageInput, text: str) -> CrossModalAttention:
        """Attention is averaged over a word's query tokens and summed over its key tokens.

        A long text is truncated as in training.
        """
        (tokenized,) = self.runner.tokenizer.tokenize([text])
        if not tokenized.words:
            raise CutlineError("The text has no words. Pass a text with at least one word.")
        _, tokens, boxes = self.encode_image(image)
        word_token_mask = (tokenized.word_indices == np.arange(len(tokenized.words))[:, None]).astype(
            np.float32
        )  # (words, tokens)
        attention = (
            word_token_mask
            / word_token_mask.sum(1, keepdims=True)
            @ self.runner.compute_attention(tokens, tokenized)[:, :, len(boxes) :]
        )
        to_patches, to_tokens = np.split(attention, [len(boxes)], -1)
        score = float(np.exp(-np.logaddexp(0, -self.score_pairs([tokens], [text])[0, 0])))
        return CrossModalAttention(
            tokenized.words,
            tokenized.is_adjective.tolist(),
            np.array(boxes),
            to_patches,
            to_tokens @ word_token_mask.T,
            score,
        )


_MIN_LOG_LIFT = math.log(1.5)  # The minimum log ratio of a word's probability to its mean over the training images.
_MAX_LOG_GAP_TO_BEST = math.log(10)  # The maximum log ratio of the best word's probability to a word's.


class MaskFiller:
    """Scores candidate keywords for an image by masked-word prediction.

    The text consists only of mask tokens. A sentence template is no more accurate, and would be language-specific.
    """

    def __init__(self, model: AdariBertModel, words: Sequence[str]) -> None:
        self._runner, self._word_count = model.runner, len(words)
        # Some tokenizers encode a word differently at the start of a text.
        texts = self._runner.tokenizer.tokenize([f" {word}" for word in words])
        indices_by_length: dict[int, list[int]] = {}
        for index, text in enumerate(texts):
            if not text.words:
                raise CutlineError(f"{model.name} finds no tokens in the keyword {words[index]!r}. Remove it.")
            indices_by_length.setdefault(len(text.tokens), []).append(index)
        # Words with equal token counts have the same masked text, so they share one forward pass.
        self._index_groups = list(indices_by_length.values())
        self._target_ids = [np.array([texts[index].tokens[1:-1] for index in group]) for group in self._index_groups]
        self._texts = [
            MaskedText(texts[group[0]].tokens, np.pad(np.ones(length - 2, bool), 1))
            for length, group in indices_by_length.items()
        ]
        reference_log_probs = [self._compute_log_probs(image) for image in model.reference_features]
        self._prior_log_probs = np.logaddexp.reduce(reference_log_probs) - math.log(len(reference_log_probs))

    def score_words(self, image: Array) -> Array:
        """Return each word's probability, or negative infinity if the word fails either threshold."""
        log_probs = self._compute_log_probs(image)
        log_probs[log_probs - self._prior_log_probs < _MIN_LOG_LIFT] = -np.inf
        return np.where(log_probs > log_probs.max() - _MAX_LOG_GAP_TO_BEST, np.exp(log_probs), -np.inf)

    def _compute_log_probs(self, image: Array) -> Array:
        """Return each word's mean log-probability per token."""
        results = np.empty(self._word_count)
        predictions = self._runner.predict_masked_tokens([image] * len(self._texts), self._texts)
        for indices, target_ids, log_probs in zip(self._index_groups, self._target_ids, predictions, strict=True):
            results[indices] = log_probs[np.arange(len(log_probs)), target_ids].mean(1)
        return results
