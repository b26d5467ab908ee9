"""The base class of the built-in decoders: word embeddings, and feature standardization and augmentation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.models.config import BaseDecoderConfig
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.vision.features import FeatureBatch


class BaseCaptionDecoder(nn.Module):
    end = EOS_TOKEN_ID

    def __init__(self, config: BaseDecoderConfig, vocab_size: int, embedding_size: int, feature_size: int) -> None:
        super().__init__()
        self.base_config = config
        self.words = nn.Parameter(torch.randn(vocab_size, embedding_size) * 0.5 * embedding_size**-0.5)
        self.word_bias = nn.Parameter(torch.zeros(vocab_size))
        # Set by `prepare`. Row 0 is for image tokens, and row 1 for pooled features.
        self.mean, self.scale = nn.Buffer(torch.zeros(2, feature_size)), nn.Buffer(torch.ones(2, feature_size))

    @torch.no_grad()
    def prepare(self, features: FeatureBatch, counts: Tensor) -> None:
        """Fit the feature statistics to a sample of training images, and the output bias to the token `counts`."""
        for row, values in enumerate((features.tokens[features.mask].float(), features.pooled.float())):
            std, self.mean[row] = torch.std_mean(values, 0, correction=0)
            if self.base_config.scaling == "together":
                std = std.square().mean().sqrt()
            # The lower bound avoids amplifying rounding noise when the images are nearly identical.
            self.scale[row] = 1 / std.clamp(min=0.02 * values.square().mean().sqrt().item() + 1e-6)
        self.word_bias[:] = 0.5 * ((counts + 1) / (counts + 1).sum()).log()

    @torch.no_grad()
    def init_word_embeddings(self, vectors: Tensor, has_vector: Tensor) -> None:
        """Initialize the words that `has_vector` marks from `vectors`, whose mean square is 1."""
        self.words[has_vector] = vectors[has_vector] * 0.5 * self.words.shape[1] ** -0.5

    def embed(self, tokens: Tensor) -> Tensor:
        x: Tensor = F.embedding(tokens, self.words) * self.words.shape[1] ** 0.5
        return x * (torch.rand_like(x[..., :1]) >= self.base_config.word_dropout) if self.training else x

    def augment_features(self, features: FeatureBatch, min_tokens: int = 1) -> tuple[FeatureBatch, Tensor]:
        """In training, drop random image tokens, keeping at least `min_tokens`, and blend features between images.

        Return the features and the indices of the kept tokens.
        """
        tokens, mask, pooled, boxes = features.to(self.words.device)
        kept_indices, pooled = torch.arange(mask.shape[1], device=mask.device)[None], pooled.float()
        if self.training and (
            keep_count := max(min_tokens, round(mask.shape[1] * (1 - self.base_config.cell_dropout)))
        ) < len(kept_indices[0]):
            # Padding is dropped first.
            kept_indices = (torch.rand(mask.shape, device=mask.device) + ~mask).argsort(1)[:, :keep_count]
            rows = torch.arange(len(mask), device=mask.device)[:, None]
            tokens, mask, boxes = tokens[rows, kept_indices], mask[rows, kept_indices], boxes[rows, kept_indices]
        if self.training and self.base_config.blending:
            blend_factor, tokens = self.base_config.blending * torch.rand_like(pooled[:, :1]), tokens.float()
            tokens = tokens.lerp(tokens.roll(1, 0), (blend_factor * mask.roll(1, 0))[..., None])
            pooled = pooled.lerp(pooled.roll(1, 0), blend_factor)
        return FeatureBatch(tokens, mask, pooled, boxes), kept_indices

    def standardize_features(self, values: Tensor) -> Tensor:
        """Scale image tokens or pooled features to zero mean and unit variance, with dropout in training."""
        row = int(values.ndim == 2)
        return apply_dropout(
            (values - self.mean[row]) * self.scale[row], self.base_config.feature_dropout * self.training
        )


def apply_dropout(x: Tensor, rate: float) -> Tensor:
    """Draws one random byte per element on the CPU, where random numbers dominate the time of `F.dropout`."""
    if not (x.is_cpu and (threshold := int(rate * 256))):
        return F.dropout(x, rate)
    random_bytes = x.new_empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)
    return x * random_bytes[: x.numel()].ge_(threshold).view(x.shape).to(x.dtype).mul_(256 / (256 - threshold))
