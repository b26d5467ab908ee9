"""The configs of the decoder architectures: their sizes and regularization."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class BaseDecoderConfig:
    """The settings that all built-in decoders share."""

    gist: bool = True
    """Whether to add the pooled image features to the input of every step."""
    scaling: Literal["each", "together"] = "each"
    """Scale to unit variance per channel, or jointly. Per channel, a CNN's rarely active channels would dominate."""
    blending: float | None = None
    """The maximum factor by which training interpolates between two images' features. None: infer from the data."""
    feature_dropout: float = 0.3
    cell_dropout: float = 0.5
    word_dropout: float = 0.2

    def __post_init__(self) -> None:
        self._check_fractions("blending", "feature_dropout", "cell_dropout", "word_dropout")

    def resolve_defaults(self, image_count: int, distinct_caption_count: int) -> Self:
        """Blending helps if an image has several free-form captions, and hurts if it has one correct caption."""
        default_blending = round(min(0.4, max(0.0, 0.1 * (distinct_caption_count / image_count - 1))), 2)
        return replace(self, blending=default_blending if self.blending is None else self.blending)

    def _check_fractions(self, *names: str) -> None:
        for name in names:
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1")

    def _check_sizes(self, minimum: int = 1, **maxima: int) -> None:
        for name, maximum in maxima.items():
            if not minimum <= getattr(self, name) <= maximum:
                raise ValueError(f"{name} must be from {minimum} to {maximum}")


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(BaseDecoderConfig):
    kind: Literal["transformer"] = "transformer"
    width: int = 256
    layers: int = 3
    heads: int = 4
    hidden: int = 512
    encoder_layers: int = 0
    """The number of self-attention layers over the image tokens."""
    encoder_width: int = 0
    """The width of the image tokens and of their self-attention layers. With 0, it is `width`."""
    positions: Literal["learned", "sinusoidal", "none"] = "learned"
    """The positional encoding of the image tokens."""
    channels: int = 0
    """If positive, a 1x1 convolution maps the grid to this many channels, and the decoder attends to channels."""
    channel_embeddings: bool = False
    """Whether a channel's token includes a learned embedding of the channel, multiplied by its mean activation."""
    token_scale: float = 1.0
    """Multiplies the image tokens before the positional encoding is added, which would otherwise dominate them."""
    null_token: bool = True
    """Without `gist`, whether a zero vector precedes the image tokens. Encoder layers can pool the image into it."""
    word_matching: bool = True
    """Whether to favor words whose text embedding is similar to the image's, if the encoder has a text encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes(width=2048, layers=24, heads=64, hidden=8192)
        self._check_sizes(0, encoder_layers=24, encoder_width=2048, channels=2048)
        for name, width in (("width", self.width), ("encoder_width", self.encoder_width)):
            if width % self.heads or (self.positions == "sinusoidal" and width % 4):
                sinusoids = ", and of 4 for sinusoidal positions" * (self.positions == "sinusoidal")
                raise ValueError(f"{name}, {width}, must be a multiple of heads, {self.heads}{sinusoids}")
        if self.encoder_width and self.gist:
            raise ValueError("encoder_width needs gist=false, because the pooled vector has the decoder's width")
        if not 0 < self.token_scale <= 100:
            raise ValueError(f"token_scale must be above 0 and at most 100, not {self.token_scale}")
        if self.channel_embeddings and not self.channels:
            raise ValueError("channel_embeddings needs channels above 0")
        if self.channels and self.positions == "sinusoidal":
            raise ValueError("positions cannot be sinusoidal with channels, which have no position in the image")


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(BaseDecoderConfig):
    kind: Literal["lstm", "gru", "rnn"] = "lstm"
    attention: Literal["none", "soft", "hard"] = "soft"
    """With `none`, the pooled features are the input of the first step."""
    width: int = 512
    layers: int = 1
    embedding: int = 256
    attention_width: int = 64
    dropout: float = 0.3
    """Applied between the layers and before the output."""
    sampling: float = 0.5
    """Hard attention: the fraction of training images that sample one token. The others use the expectation."""
    reinforce: float = 0.1
    entropy: float = 0.01
    discount: float = 0.0
    """The weight, per step, of later words' rewards in a sample's return. The gradient is unbiased only with 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes(width=4096, layers=8, embedding=2048, attention_width=2048)
        self._check_sizes(0, sampling=1, discount=1, reinforce=100, entropy=100)
        self._check_fractions("dropout")


@dataclass(frozen=True, kw_only=True)
class PluginDecoderConfig:
    kind: str
    """`module:Class`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the constructor."""


DecoderConfig = (
    TransformerConfig | RecurrentConfig | PluginDecoderConfig
)  # Not a `type` statement: parsing inspects it.


def get_decoder_config_type(table: Mapping[str, Any]) -> type[DecoderConfig]:
    """Return the config class for the `kind` of a `[decoder]` table."""
    kind = str(table.get("kind", "transformer"))
    if ":" in kind:
        return PluginDecoderConfig
    if kind not in ("transformer", "lstm", "gru", "rnn"):
        raise ValueError(f"kind must be transformer, lstm, gru, rnn or a module:Class, not {kind!r}")
    return TransformerConfig if kind == "transformer" else RecurrentConfig
