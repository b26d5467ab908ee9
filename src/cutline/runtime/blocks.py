"""The transformer blocks that image and text networks share. Their attribute names are keys in stored weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError

BERT_WEIGHT_NAMES = {
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "out": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "up": ("intermediate.dense", "ffn.lin1"),
    "down": ("output.dense", "ffn.lin2"),
    "norm": ("output.LayerNorm", "output_layer_norm"),
}
"""For each attribute of `BertBlock`, its name in transformers' BERT and DistilBERT."""


class _UninitializedLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Random initialization on the meta device would import SymPy, which takes seconds."""


def build_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Return a frozen linear layer that uses these tensors without copying them."""
    layer = _UninitializedLinear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def load_layer_norm(weights: Mapping[str, Tensor], name: str, config: Mapping[str, Any]) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.weight"]), config.get("layer_norm_eps", 1e-6))
    layer.load_state_dict({part: weights[f"{name}.{part}"] for part in ("weight", "bias")})
    return layer


def load_fused_linear(weights: Mapping[str, Tensor], *names: str) -> nn.Linear:
    """Fuse the named linear layers into one, concatenated along the output dimension."""
    return build_linear(
        *(concatenate_weights(weights, *(f"{name}.{part}" for name in names)) for part in ("weight", "bias"))
    )


def concatenate_weights(weights: Mapping[str, Tensor], *names: str) -> Tensor:
    """A single tensor is not copied, so its memory-mapped data is not read until it is used."""
    return torch.cat([weights[name] for name in names]) if names[1:] else weights[names[0]]


class SiglipBlock(nn.Module):
    """A pre-norm block of SigLIP's image and text encoders (Zhai et al. 2023), from transformers' weights."""

    def __init__(self, weights: Mapping[str, Tensor], name: str, config: Mapping[str, Any]) -> None:
        super().__init__()
        if config.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise CutlineError(f"This model's activation, {config['hidden_act']}, is not SigLIP's.")
        self.heads = config.get("num_attention_heads", 12)
        self.attention_norm = load_layer_norm(weights, f"{name}.layer_norm1", config)
        self.qkv = load_fused_linear(weights, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        self.out = load_fused_linear(weights, f"{name}.self_attn.out_proj")
        self.mlp_norm = load_layer_norm(weights, f"{name}.layer_norm2", config)
        self.up = load_fused_linear(weights, f"{name}.mlp.fc1")
        self.down = load_fused_linear(weights, f"{name}.mlp.fc2")

    def forward(self, x: Tensor, transform: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`transform` replaces the concatenated keys and values, and may change their number of tokens."""
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        if transform:
            parts = (parts[0], *transform(torch.cat(parts[1:], -1)).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)  # (batch, heads, tokens, _)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")))


class BertBlock(nn.Module):
    """BERT's post-norm block (Devlin et al. 2019). The caller supplies the attention for its own token layout."""

    def __init__(self, hidden_size: int, intermediate_size: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(hidden_size, hidden_size) for _ in range(4))
        self.up, self.down = nn.Linear(hidden_size, intermediate_size), nn.Linear(intermediate_size, hidden_size)
        self.attention_norm, self.norm = nn.LayerNorm(hidden_size, epsilon), nn.LayerNorm(hidden_size, epsilon)

    def transform_tokens(
        self, x: Tensor, context: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """`x` attends to `context`. `attend` maps the queries, keys and values to a tensor shaped like `x`."""
        x = self.attention_norm(x + self.out(attend(self.query(x), self.key(context), self.value(context))))
        states: Tensor = self.norm(x + self.down(F.gelu(self.up(x))))
        return states
