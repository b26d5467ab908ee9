"""Recurrent decoders: Show and Tell (Vinyals et al. 2015), and soft and hard attention (Xu et al. 2015)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.models.base import BaseCaptionDecoder, apply_dropout
from cutline.models.config import RecurrentConfig
from cutline.models.decoder import Forced, Packing
from cutline.models.stepwise import Stepwise, Tensors
from cutline.vision.features import FeatureBatch

_CELL_TYPES = {"lstm": nn.LSTMCell, "gru": nn.GRUCell, "rnn": nn.RNNCell}
_BASELINE_RATE = 0.1
_FORGET_GATE_BIAS = 3.0


class RecurrentDecoder(BaseCaptionDecoder, Stepwise):
    def __init__(self, config: RecurrentConfig, vocab_size: int, feature_size: int) -> None:
        super().__init__(config, vocab_size, config.embedding, feature_size)
        self.config, width, embedding_size = config, config.width, config.embedding
        self.has_attention = config.attention != "none"
        self._state_tensor_count = 2 if config.kind == "lstm" else 1  # Per layer.
        input_size = embedding_size * (1 + self.has_attention)
        self.cells = nn.ModuleList(
            _CELL_TYPES[config.kind](width if index else input_size, width) for index in range(config.layers)
        )
        self.read_pooled = nn.Sequential(nn.Linear(feature_size, embedding_size), nn.LayerNorm(embedding_size))
        self.out, self.norm = nn.Linear(width + input_size, embedding_size), nn.LayerNorm(embedding_size)
        if self.has_attention:
            self.first_state = nn.Linear(embedding_size, width * self._state_tensor_count * config.layers)
            self.read_tokens = nn.Sequential(nn.Linear(feature_size, embedding_size), nn.LayerNorm(embedding_size))
            self.keys = nn.Linear(embedding_size, config.attention_width)
            # The last output gates the context.
            self.query = nn.Linear(width + embedding_size, config.attention_width + 1)
            self.energy = nn.Parameter(torch.randn(config.attention_width) * config.attention_width**-0.5)
        elif config.kind != "rnn":
            for cell in self.cells:  # The image is input only once, so the forget gate starts open.
                nn.init.constant_(cell.get_parameter("bias_hh")[width : 2 * width], _FORGET_GATE_BIAS)
        if config.attention == "hard":
            self.baseline = nn.Buffer(torch.zeros(vocab_size))

    def begin(self, features: FeatureBatch) -> tuple[Tensors, Tensors]:
        config = self.config
        if not self.has_attention:
            features = FeatureBatch(
                features.tokens[:, :1], features.mask[:, :1], features.pooled, features.boxes[:, :1]
            )
        features, _ = self.augment_features(features)
        image_embedding = self.read_pooled(self.standardize_features(features.pooled))
        pooled_input = image_embedding[:, None] * config.gist
        if not self.has_attention:
            zeros = (image_embedding.new_zeros(len(image_embedding), config.width),) * (
                self._state_tensor_count * config.layers
            )
            return (pooled_input,), self._run_cells(image_embedding, zeros)[0]
        values = self.read_tokens(self.standardize_features(features.tokens))
        keys = self.keys(values)
        padding_bias = torch.where(features.mask, 0.0, -torch.inf)[:, None]
        is_sampled = (
            torch.rand_like(padding_bias[..., :1]) < config.sampling if self._is_sampling else padding_bias[..., :0]
        )
        state = self.first_state(image_embedding).tanh().split(config.width, -1)
        return (pooled_input, keys[:, None], values.to(keys.dtype), padding_bias, is_sampled), state

    def advance(self, memory: Tensors, state: Tensors, words: Tensor) -> tuple[Tensors, Tensors]:
        x = (words if self.has_attention else words + memory[0]).to(state[0].dtype)
        attention_outputs: Tensors = ()
        if self.has_attention:
            pooled_input, keys, values, padding_bias, is_sampled = memory
            query = self.query(torch.cat([state[-self._state_tensor_count], x], -1))
            log_weights = ((keys + query[..., None, :-1]).tanh_() @ self.energy + padding_bias).log_softmax(-1)
            weights = log_weights.exp()  # (images, beams, tokens)
            attention_outputs = (weights,)
            if self._is_sampling:
                sampled_index = _sample_index(weights)
                attention_outputs += (log_weights.gather(-1, sampled_index) * is_sampled,)
                weights = torch.where(is_sampled, torch.zeros_like(weights).scatter_(-1, sampled_index, 1), weights)
            x = torch.cat([x, (query[..., -1:].sigmoid() * (weights @ values) + pooled_input).to(x.dtype)], -1)
        flat_state, top_output = self._run_cells(x.flatten(0, 1), tuple(part.flatten(0, 1) for part in state))
        state = tuple(part.unflatten(0, x.shape[:2]) for part in flat_state)
        return state, (top_output.unflatten(0, x.shape[:2]), x, *attention_outputs)

    def logits(self, *outputs: Tensor) -> Tensor:
        """The deep output layer of Xu et al., equation 7, over the state, the previous word and the context."""
        combined = apply_dropout(torch.cat(outputs[:2], -1), self.config.dropout * self.training)
        return F.linear(self.norm(self.out(combined)), self.words, self.word_bias)

    def forward(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        memory, state = self.begin(features)
        outputs = self.unroll(memory, state, tokens)
        logits = self.logits(*outputs)
        if not self.has_attention:
            return Forced(logits)
        losses = (
            self._compute_reinforce_losses(logits, Packing.of(tokens), memory[4], *outputs[2:])
            if self._is_sampling
            else {}
        )
        return Forced(logits, outputs[2][:, None, None] if attention else None, memory[3][:, 0] == 0, losses=losses)

    @property
    def _is_sampling(self) -> bool:
        return self.training and self.config.attention == "hard"

    def _run_cells(self, x: Tensor, state: Tensors) -> tuple[Tensors, Tensor]:
        next_state: list[Tensor] = []
        for index, cell in enumerate(self.cells):
            cell_state = state[index * self._state_tensor_count :][: self._state_tensor_count]
            cell_input = apply_dropout(x, self.config.dropout * self.training) if index else x
            next_state += (
                cell(cell_input, cell_state) if self._state_tensor_count == 2 else [cell(cell_input, cell_state[0])]
            )
            output = next_state[-self._state_tensor_count]
            if not self.has_attention:
                # Only the state carries the image, and its small values would be dwarfed by the word embedding.
                output = F.layer_norm(output, output.shape[-1:])
            x = x + output if index else output
        return tuple(next_state), x

    def _compute_reinforce_losses(
        self, logits: Tensor, packing: Packing, is_sampled: Tensor, weights: Tensor, sampled_log_weights: Tensor
    ) -> dict[str, Tensor]:
        """Xu et al., section 4.1. A word's reward is its log-probability, and its baseline the moving average of that.

        A sampled token also affects the later words, through the state, so its return includes their advantages.
        """
        loss_mask = packing.mask & is_sampled[..., 0]
        with torch.no_grad():
            words = packing.targets[loss_mask]
            reward = -F.cross_entropy(logits[loss_mask].float(), words, reduction="none")
            baseline = self.baseline[words]
            advantage = reward.new_zeros(loss_mask.shape)  # (images, positions)
            # A word's first reward only sets its baseline.
            advantage[loss_mask] = torch.where(baseline < 0, reward - baseline, 0)
            delay = packing.position[:, None] - packing.position[..., None]  # (images, positions, later positions)
            is_affected = (packing.caption[:, None] == packing.caption[..., None]) & (delay >= 0)
            returns = (advantage[:, None] * is_affected * self.config.discount ** delay.clamp(min=0)).sum(-1)
            mean_reward = self.baseline.scatter_reduce(0, words, reward, "mean", include_self=False)
            self.baseline.lerp_(mean_reward, torch.where(self.baseline < 0, _BASELINE_RATE, 1.0))
        attention, token_count = weights[loss_mask], packing.mask.sum()
        surrogate = (returns * sampled_log_weights[..., 0])[loss_mask].sum()
        return {
            "reinforce": -self.config.reinforce * surrogate / token_count,
            "entropy": self.config.entropy * (attention * attention.clamp(min=1e-12).log()).sum() / token_count,
        }


def _sample_index(weights: Tensor) -> Tensor:
    """Sample from the distribution on the last axis, by the Gumbel-max trick."""
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
