"""AdariBert's network: BERT over a text and an image's patches, with one head per training task.

Tokens are packed into one (tokens, hidden_size) tensor, so that only attention computes on padding.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.models.adaribert.tokenization import MaskedText
from cutline.runtime.auto_models import load_auto_model
from cutline.runtime.blocks import BERT_WEIGHT_NAMES, BertBlock
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.vision.patches import PatchEncoder


class SequenceLayout(NamedTuple):
    """Maps each position of each sequence to a row of the packed states. Sequences may share rows."""

    rows: Tensor  # (sequences, length)
    mask: Tensor  # (sequences, length), false for padding

    @classmethod
    def from_lengths(cls, lengths: Sequence[int], device: torch.device) -> SequenceLayout:
        return cls.from_mask(torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None])

    @classmethod
    def from_mask(cls, mask: Tensor) -> SequenceLayout:
        """Return the layout of sequences whose rows are consecutive."""
        return cls((mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask), mask)

    def select_positions(self, is_selected: Tensor) -> SequenceLayout:
        order = is_selected.byte().argsort(dim=1, descending=True, stable=True)[:, : int(is_selected.sum(1).max())]
        return SequenceLayout(self.rows.gather(1, order), is_selected.gather(1, order))

    def pad_sequences(self, states: Tensor) -> Tensor:
        """Return (sequences, length, hidden_size)."""
        return states.index_select(0, self.rows.flatten()).view(*self.rows.shape, -1)


class PackedBertLayer(BertBlock):
    def forward(self, states: Tensor, queries: SequenceLayout, keys: SequenceLayout) -> Tensor:
        """Return the new states of the queries only, in the layout `SequenceLayout.from_mask(queries.mask)`."""

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q = self._split_heads(q, SequenceLayout.from_mask(queries.mask))
            k = self._split_heads(k, keys)
            v = self._split_heads(v, keys)
            with torch.autocast("cpu", enabled=False):
                attended = F.scaled_dot_product_attention(q, k, v, keys.mask[:, None, None]).transpose(1, 2)
            return attended.flatten(2).flatten(0, 1).index_select(0, queries.mask.flatten().nonzero()[:, 0])

        return self.transform_tokens(states.index_select(0, queries.rows[queries.mask]), states, attend)

    def compute_attention(self, states: Tensor) -> Tensor:
        """Return the (heads, tokens, tokens) attention weights of `states`, which is a single sequence."""
        q, k = (
            projection(states).float().unflatten(1, (self.heads, -1)).transpose(0, 1)
            for projection in (self.query, self.key)
        )
        weights: Tensor = (q @ k.mT * q.shape[-1] ** -0.5).float().softmax(-1)
        return weights

    def _split_heads(self, states: Tensor, layout: SequenceLayout) -> Tensor:
        """Return (sequences, heads, length, head_size). On the CPU, attention trains 3x faster in fp32 than bf16."""
        padded = layout.pad_sequences(states.float() if states.is_cpu else states)
        return padded.view(*layout.rows.shape, self.heads, -1).transpose(1, 2)


class TextBatch(NamedTuple):
    """A batch of texts at the input of the first joint layer."""

    states: Tensor  # (tokens, hidden_size)
    layout: SequenceLayout
    is_masked: Tensor  # (texts, length)


class PairBatch(NamedTuple):
    """A batch of image-text pairs. Each sequence is the image's patches followed by the text."""

    states: Tensor
    layout: SequenceLayout


class AdariBertNetwork(nn.Module):
    def __init__(
        self, weights: Mapping[str, Tensor], joint_layers: int, patch_encoder: PatchEncoder, mask_token_id: int
    ) -> None:
        """`weights` come from BERT or from a trained network. Missing weights keep their initial values."""
        super().__init__()
        (vocab_size, hidden_size), intermediate_size = weights["words"].shape, len(weights["layers.0.up.weight"])
        layer_count, epsilon = sum(name.endswith(".up.weight") for name in weights), float(weights["epsilon"])
        self.first_joint_layer = layer_count - (joint_layers or layer_count)
        self.patch_count = patch_encoder.patch_count
        self._mask_token_id = mask_token_id
        self.heads, self.epsilon = nn.Buffer(weights["heads"]), nn.Buffer(weights["epsilon"])
        self.words = nn.Buffer(torch.empty(vocab_size, hidden_size))
        self.positions = nn.Buffer(torch.empty(weights["positions"].shape))
        self.norm = nn.LayerNorm(hidden_size, epsilon)
        self.layers = nn.ModuleList(
            PackedBertLayer(hidden_size, intermediate_size, int(self.heads), epsilon) for _ in range(layer_count)
        )

        self.feature_mean = nn.Buffer(torch.zeros(patch_encoder.hidden_size))
        self.feature_scale = nn.Buffer(torch.ones(patch_encoder.hidden_size))
        self.patch_dense = nn.Linear(patch_encoder.hidden_size, hidden_size)
        self.patch_norm = nn.LayerNorm(hidden_size, epsilon)
        self.patch_segment = nn.Parameter(torch.zeros(hidden_size))
        self.patch_positions = (
            nn.Parameter(torch.zeros(patch_encoder.patch_count, hidden_size)) if patch_encoder.is_ordered else None
        )

        self.word_dense, self.word_norm = nn.Linear(hidden_size, hidden_size), nn.LayerNorm(hidden_size, epsilon)
        self.word_bias = nn.Parameter(torch.zeros(vocab_size))
        self.patch_head = nn.Linear(hidden_size, patch_encoder.hidden_size)
        self.alignment_head = nn.Sequential(nn.Linear(hidden_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 1))
        self.picture_head = nn.Linear(patch_encoder.hidden_size, hidden_size, bias=False)
        self.text_mean = nn.Buffer(torch.zeros(hidden_size))
        self.load_state_dict(weights, strict=False)

    def encode_texts(self, texts: Sequence[MaskedText], image_only: bool = False) -> TextBatch:
        """Run the text-only layers. With `image_only`, no text token attends to another."""
        device = self.words.device
        layout = SequenceLayout.from_lengths([len(text.tokens) for text in texts], device)
        tokens, is_masked = (torch.from_numpy(np.concatenate(part)).to(device) for part in zip(*texts, strict=True))
        states = self.norm(
            self.words[tokens.masked_fill(is_masked, self._mask_token_id)] + self.positions[layout.mask.nonzero()[:, 1]]
        )
        attention_layout = SequenceLayout.from_lengths([1] * len(states), device) if image_only else layout
        for layer in self.layers[: self.first_joint_layer]:
            states = layer(states, attention_layout, attention_layout)
        return TextBatch(states, layout, is_masked[layout.rows] & layout.mask)

    def standardize_features(self, images: Sequence[Array]) -> Tensor:
        """Return (images, patches, feature_size) features with zero mean and unit variance."""
        return (torch.from_numpy(np.stack(images)).to(self.words.device) - self.feature_mean) / self.feature_scale

    def embed_patches(self, features: Tensor) -> Tensor:
        """Return the (images, patches, hidden_size) input of the first joint layer."""
        x = self.patch_dense(features) + self.patch_segment
        states: Tensor = self.patch_norm(x if self.patch_positions is None else x + self.patch_positions)
        return states

    def build_pairs(
        self, patch_states: Tensor, text_batch: TextBatch, image_indices: Tensor, text_indices: Tensor
    ) -> PairBatch:
        """Pair `image_indices[i]` with `text_indices[i]`."""
        patch_rows = image_indices[:, None] * self.patch_count + torch.arange(
            self.patch_count, device=patch_states.device
        )
        rows = torch.cat([patch_rows, text_batch.layout.rows[text_indices] + len(patch_states) * self.patch_count], 1)
        mask = F.pad(text_batch.layout.mask[text_indices], (self.patch_count, 0), value=True)
        return PairBatch(torch.cat([patch_states.flatten(0, 1), text_batch.states]), SequenceLayout(rows, mask))

    def run_joint_layers(
        self, pairs: PairBatch, output_mask: Tensor, image_only: bool = False, depth: int | None = None
    ) -> Tensor:
        """Return the (outputs, hidden_size) final states where the (pairs, length) `output_mask` is true.

        With `image_only`, all positions attend only to the patches. `depth` is the index of the BERT layer to stop
        before.
        """
        (states, layout), layers = pairs, self.layers[self.first_joint_layer : depth]
        for layer in layers:
            keys = SequenceLayout(*(part[:, : self.patch_count] for part in layout)) if image_only else layout
            if layer is layers[-1]:
                outputs: Tensor = layer(states, layout.select_positions(output_mask), keys)
                return outputs
            states, layout = layer(states, layout, keys), SequenceLayout.from_mask(layout.mask)
        return states[layout.rows[output_mask]]

    def compute_attention(self, pairs: PairBatch) -> Tensor:
        """Return the (joint layers, heads, tokens, tokens) attention weights of a single pair."""
        (states, layout), attentions = pairs, []
        for layer in self.layers[self.first_joint_layer :]:
            attentions.append(cast(PackedBertLayer, layer).compute_attention(states))
            states = layer(states, layout, layout)
        return torch.stack(attentions)

    def compute_word_logits(self, states: Tensor) -> Tensor:
        return F.linear(self.word_norm(F.gelu(self.word_dense(states))), self.words).float() + self.word_bias

    def pool_text_states(self, text_batch: TextBatch) -> Tensor:
        """Return (texts, hidden_size): the mean final state of each text, without an image."""
        states, layout, _ = text_batch
        for layer in self.layers[self.first_joint_layer :]:
            states = layer(states, layout, layout)
        return (layout.pad_sequences(states.float()) * layout.mask[..., None]).sum(1) / layout.mask.sum(1, keepdim=True)

    def compute_cosines(self, features: Tensor, text_states: Tensor) -> Tensor:
        """Return the (images, texts) cosine similarities of the unimodal embeddings."""
        with torch.autocast(features.device.type, enabled=False):
            image_embeddings = F.normalize(self.picture_head(features.mean(1)), dim=1)
            return image_embeddings @ F.normalize(text_states - self.text_mean, dim=1).T


_SUPPORTED_MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert")
_WEIGHT_NAME_PATTERNS = {
    **{
        rf"layers.\1.{name}.\2": rf".*\.layer\.(\d+)\.(?:{'|'.join(source_names)})\.(\w+)"
        for name, source_names in BERT_WEIGHT_NAMES.items()
    },
    r"norm.\1": r".*embeddings\.LayerNorm\.(\w+)",
    r"word_dense.\1": r"(?:cls\.predictions\.transform\.dense|lm_head\.dense|vocab_transform)\.(\w+)",
    r"word_norm.\1": r"(?:cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm|vocab_layer_norm)\.(\w+)",
    "word_bias": r"cls\.predictions\.bias|lm_head\.bias|vocab_projector\.bias",
}


def validate_bert(repository: ModelRepository, joint_layers: int) -> None:
    config = repository.read_json("config.json")
    model_type, activation = config.get("model_type"), config.get("hidden_act", config.get("activation", "gelu"))
    if (
        model_type not in _SUPPORTED_MODEL_TYPES
        or activation != "gelu"
        or config.get("position_embedding_type", "absolute") != "absolute"
    ):
        raise CutlineError(
            f"{repository.name} ({model_type}) is not built as BERT is. "
            f"Name one of: {', '.join(_SUPPORTED_MODEL_TYPES)}."
        )
    if joint_layers > (depth := config.get("num_hidden_layers", config.get("n_layers", 12))):
        raise CutlineError(f"bert.joint_layers is {joint_layers}, and {repository.name} has {depth} layers.")


def load_bert_weights(repository: ModelRepository) -> dict[str, Tensor]:
    """Return a pretrained BERT's weights under `AdariBertNetwork`'s names.

    The `word_*` weights are absent if the checkpoint has no masked language modeling head.
    """
    network = load_auto_model(repository, "AutoModelForMaskedLM")
    config, embeddings = network.config, network.base_model.embeddings
    if missing := [name for name in network.missing_weights if name.startswith(network.base_model_prefix)]:
        raise CutlineError(f"{repository.name} lacks some of its network's weights, such as {missing[0]}.")
    weights = {
        match.expand(target_name): tensor
        for name, tensor in network.state_dict().items()
        for target_name, source_pattern in _WEIGHT_NAME_PATTERNS.items()
        if name not in network.missing_weights and (match := re.fullmatch(source_pattern, name))
    }
    word_embeddings = embeddings.word_embeddings.weight
    segment_embeddings = (
        embeddings.token_type_embeddings.weight if config.model_type != "distilbert" else 0 * word_embeddings[:1]
    )
    first_position = 0 if config.model_type in ("bert", "distilbert") else config.pad_token_id + 1
    return weights | {
        "words": word_embeddings,
        "positions": embeddings.position_embeddings.weight[first_position:] + segment_embeddings[0],
        "patch_segment": segment_embeddings[-1],
        "heads": torch.tensor(config.num_attention_heads),
        "epsilon": torch.tensor(embeddings.LayerNorm.eps),
    }
