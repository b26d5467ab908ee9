"""Frozen text encoders from token embeddings to one embedding per text, built from transformers checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.runtime.blocks import BERT_WEIGHT_NAMES, BertBlock, SiglipBlock, load_fused_linear, load_layer_norm

_MPNET_WEIGHT_NAMES = {
    "attention.attn.q": "attention.self.query",
    "attention.attn.k": "attention.self.key",
    "attention.attn.v": "attention.self.value",
    "attention.attn.o": "attention.output.dense",
    "attention.LayerNorm": "attention.output.LayerNorm",
}


class SiglipTextEncoder(nn.Module):
    """SigLIP's text transformer (Zhai et al. 2023). It attends to padding, and pools the last position."""

    def __init__(self, weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        super().__init__()
        self.positions = nn.Buffer(weights["embeddings.position_embedding.weight"])
        layer_count = config.get("num_hidden_layers", 12)
        self.blocks = nn.Sequential(
            *(SiglipBlock(weights, f"encoder.layers.{index}", config) for index in range(layer_count))
        )
        self.norm, self.head = load_layer_norm(weights, "final_layer_norm", config), load_fused_linear(weights, "head")

    def forward(self, token_embeddings: Tensor) -> tuple[Tensor]:
        x = self.blocks(token_embeddings.to(self.positions.dtype) + self.positions)  # (texts, tokens, hidden_size)
        return (self.head(self.norm(x[:, -1])),)


class MeanPooledBert(nn.Module):
    """BERT with mean pooling (Reimers and Gurevych 2019). An all-zero token embedding marks padding."""

    def __init__(self, weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        super().__init__()
        segment_embedding = weights["embeddings.token_type_embeddings.weight"][0]
        self.positions = nn.Buffer(weights["embeddings.position_embeddings.weight"] + segment_embedding)
        self.norm = load_layer_norm(weights, "embeddings.LayerNorm", config)
        layer_count = config.get("num_hidden_layers", 12)
        self.blocks = nn.ModuleList(
            _PaddedBertBlock(weights, f"encoder.layer.{index}", config) for index in range(layer_count)
        )

    def forward(self, token_embeddings: Tensor) -> tuple[Tensor]:
        attention_mask = (token_embeddings != 0).any(-1).to(self.positions.dtype)  # (texts, tokens)
        x = self.norm(
            token_embeddings.to(attention_mask.dtype) + self.positions[: token_embeddings.shape[1]]
        )  # (texts, tokens, hidden_size)
        attention_bias = self.compute_attention_bias(attention_mask)
        for block in self.blocks:
            x = block(x, attention_bias)
        return ((x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True),)

    def compute_attention_bias(self, attention_mask: Tensor) -> Tensor:
        return (attention_mask[:, None, None] - 1) * 1e4  # (texts, 1, 1, tokens)


class MeanPooledMPNet(MeanPooledBert):
    """MPNet (Song et al. 2020): BERT without segments, and with T5's relative position bias shared by all layers."""

    def __init__(self, weights: Mapping[str, Tensor], config: Mapping[str, Any], max_token_count: int) -> None:
        bert_weights = dict(weights)
        for mpnet_name, bert_name in _MPNET_WEIGHT_NAMES.items():
            bert_weights = {name.replace(mpnet_name, bert_name): weight for name, weight in bert_weights.items()}
        positions = weights["embeddings.position_embeddings.weight"][2:]  # They start after the padding id, which is 1.
        bert_weights["embeddings.position_embeddings.weight"] = positions
        bert_weights["embeddings.token_type_embeddings.weight"] = torch.zeros_like(positions[:1])
        super().__init__(bert_weights, config)
        # Each direction has 16 buckets: one for each distance below 8, and eight on a logarithmic scale up to 128.
        offsets = torch.arange(max_token_count) - torch.arange(max_token_count)[:, None]  # (queries, keys)
        distances = offsets.abs()
        far_buckets = (8 + 2 * torch.log2(distances.clamp(min=8) / 8)).long().clamp(max=15)
        buckets = torch.where(distances < 8, distances, far_buckets) + 16 * (offsets > 0)
        bias = weights["encoder.relative_attention_bias.weight"][buckets]  # (queries, keys, heads)
        self.position_bias = nn.Buffer(bias.permute(2, 0, 1).contiguous())

    def compute_attention_bias(self, attention_mask: Tensor) -> Tensor:
        token_count = attention_mask.shape[1]
        # Adding the two biases would let a compiler fold -1e4 into the position bias, which loses its precision.
        return torch.where(attention_mask[:, None, None] > 0, self.position_bias[:, :token_count, :token_count], -1e4)


class _PaddedBertBlock(BertBlock):
    def __init__(self, weights: Mapping[str, Tensor], prefix: str, config: Mapping[str, Any]) -> None:
        state = {
            f"{name}.{part}": weights[f"{prefix}.{source_name}.{part}"]
            for name, (source_name, _) in BERT_WEIGHT_NAMES.items()
            for part in ("weight", "bias")
        }
        intermediate_size, hidden_size = state["up.weight"].shape
        head_count, epsilon = config.get("num_attention_heads", 12), config.get("layer_norm_eps", 1e-6)
        with torch.device("meta"):
            super().__init__(hidden_size, intermediate_size, head_count, epsilon)
        self.load_state_dict(state, assign=True)

    def forward(self, x: Tensor, attention_bias: Tensor) -> Tensor:
        def attend(*projections: Tensor) -> Tensor:
            q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projections)
            return F.scaled_dot_product_attention(q, k, v, attention_bias).transpose(1, 2).flatten(2)

        return self.transform_tokens(x, x, attend)
