"""Builds a trainable decoder from its config."""

from typing import cast

from cutline.errors import CutlineError
from cutline.models.config import DecoderConfig, PluginDecoderConfig, RecurrentConfig, TransformerConfig
from cutline.models.decoder import Trainable
from cutline.models.recurrent import RecurrentDecoder
from cutline.models.transformer import TransformerDecoder
from cutline.plugins import import_plugin_class


def build_decoder(config: DecoderConfig, vocab_size: int, image_token_count: int, feature_size: int) -> Trainable:
    """`image_token_count` is the maximum number of tokens per image."""
    match config:
        case TransformerConfig():
            return cast(Trainable, TransformerDecoder(config, vocab_size, image_token_count, feature_size))
        case RecurrentConfig():
            return cast(Trainable, RecurrentDecoder(config, vocab_size, feature_size))
        case PluginDecoderConfig():
            decoder_class = import_plugin_class(config.kind, "decoder", "forward", "start", "state_dict")
            try:
                return cast(Trainable, decoder_class(vocab_size, image_token_count, feature_size, **config.options))
            except TypeError as error:
                call = f"{config.kind}(vocab_size, image_token_count, feature_size, **decoder.options)"
                raise CutlineError(f"{call} failed: {error}") from error
