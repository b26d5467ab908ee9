"""Attribution maps for a caption model, from the attention of one teacher-forced pass."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from cutline.errors import CutlineError
from cutline.explaining.pointing import POINTING_HEADS, combine_pointing_heads
from cutline.explaining.similarity import PatchEmbeddings, reweight_by_similarity
from cutline.explaining.words import PackedTexts
from cutline.generation.captioner import Captioner
from cutline.models.decoder import Forced, Trainable
from cutline.models.smolvlm.model import PromptedDecoder
from cutline.models.transformer import TransformerDecoder
from cutline.runtime.session import Array
from cutline.text.vocabulary import get_suppressed_token_ids
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.store import ImageFeatures


class AttentionWeights(NamedTuple):
    """Attention to the image tokens, of shape (layers, heads, words, tokens), averaged over each word's tokens."""

    as_target: Array
    """At the positions that predict the word."""
    as_input: Array
    """At the positions whose input is the word."""
    log_probs: Array  # (words,)


class CaptionAttribution:
    def __init__(self, captioner: Captioner, encoder: ImageEncoder) -> None:
        self.decoder = cast(Trainable | PromptedDecoder, captioner.decoder)
        self.tokenizer, self.encoder = captioner.tokenizer, encoder

    def pack_texts(self, texts: Sequence[str]) -> PackedTexts:
        prefix = " " if isinstance(self.decoder, PromptedDecoder) else ""
        return PackedTexts.from_texts(texts, self.tokenizer, prefix).to(self.encoder.runtime.device)

    def get_in_vocabulary_flags(self, packed: PackedTexts) -> list[bool]:
        """Return, for each word, whether the vocabulary can represent it."""
        is_unknown = torch.isin(packed.tokens[0], packed.tokens.new_tensor(get_suppressed_token_ids(self.tokenizer)))
        return (packed.input_mask @ is_unknown.float() == 0).tolist()

    def run_teacher_forcing(self, features: FeatureBatch, packed: PackedTexts, attention: bool = False) -> Forced:
        return self.decoder(features.to(packed.tokens.device), packed.tokens.expand(len(features.mask), -1), attention)

    @torch.inference_mode()
    def compute_attention(self, features: ImageFeatures, packed: PackedTexts) -> AttentionWeights:
        output = self.run_teacher_forcing(FeatureBatch.from_features([features]), packed, attention=True)
        if (attention := output.image_attention) is None:
            raise CutlineError(
                "This model has no spatial attention: it encodes an image as one vector, so its words have no map. "
                "The default model and recipes such as fast and show-attend-tell have one."
            )
        means = (
            mask / mask.sum(1, keepdim=True).clamp(min=1) @ attention[0].float()
            for mask in (packed.target_mask, packed.input_mask)
        )
        return AttentionWeights(
            *(tensor.cpu().numpy() for tensor in (*means, packed.compute_word_log_probs(output.logits)[0]))
        )

    def compute_default_weights(
        self, features: ImageFeatures, packed: PackedTexts, word_attention: AttentionWeights
    ) -> tuple[str, Array]:
        """Return the name of this model's default method (docs/explain.md) and its (words, tokens) weights."""
        decoder = self.decoder
        # LoRA adapters share the repository of their base model, and so inherit its heads.
        if isinstance(decoder, PromptedDecoder) and (
            heads := POINTING_HEADS.get(self.encoder.backbone.repository.revision)
        ):
            return "pointing heads", combine_pointing_heads(heads, word_attention.as_target, word_attention.as_input)
        attention = word_attention.as_target.mean((0, 1))
        if isinstance(decoder, TransformerDecoder) and decoder.config.word_matching and decoder.meanings.any():
            # This decoder uses the image through both its cross-attention and the encoder's pooling head.
            patches = PatchEmbeddings.from_tokens(features.tokens, self.encoder.backbone)
            word_embeddings = packed.input_mask @ decoder.meanings[packed.tokens[0]]
            combined = attention / attention.sum(1, keepdims=True).clip(1e-30) + patches.attention
            return "attention and word match", reweight_by_similarity(
                combined, word_embeddings.cpu().numpy() @ patches.embeddings.T
            )
        # After a CNN's final ReLU, a token's norm marks the foreground, but the decoder's layer normalization removes
        # it. In signed features, such as a ViT's, high norms mark attention sinks instead.
        if isinstance(decoder, TransformerDecoder) and not decoder.config.channels and features.tokens.min() >= 0:
            return "attention times norm", attention * np.linalg.norm(features.tokens.astype(np.float32), axis=1)
        return "attention", np.asarray(attention)
