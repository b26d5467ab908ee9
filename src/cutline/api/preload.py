"""Loads the compiled networks in the background while the command line imports torch."""

from collections.abc import Sequence
from contextlib import suppress

from cutline.errors import CutlineError
from cutline.generation.presets import PresetName, load_preset
from cutline.media.images import is_image_name
from cutline.runtime.config import detect_runtime
from cutline.runtime.hub import is_downloaded
from cutline.runtime.loading import preload_session
from cutline.runtime.model_directory import read_manifest
from cutline.storage.paths import parse_user_path
from cutline.vision.backbone import Backbone, EncoderConfig


def preload_networks(
    model: str | None, data: Sequence[str], device: str | None = None, preset: PresetName = None
) -> None:
    """Never downloads or compiles. Errors are ignored here because the command reports them itself."""
    with suppress(CutlineError, OSError, ValueError, LookupError, TypeError):
        config = EncoderConfig(load_preset(preset).model) if model is None else _read_encoder_config(model)
        if config and is_downloaded(config.model, config.revision):
            is_single_image = len(data) == 1 and is_image_name(data[0])
            backbone, runtime = Backbone(config), detect_runtime(device)
            preload_session(backbone.spec, runtime, is_single_image)
            if model is None and runtime.int8:
                from cutline.runtime.decoder_cache import get_decoder_path, preload_decoder

                preload_decoder(get_decoder_path(backbone.repository, runtime))


def _read_encoder_config(directory: str) -> EncoderConfig | None:
    if not (manifest := read_manifest(parse_user_path(directory))):
        return None
    recipe = manifest.recipe
    if "base" in recipe:
        return EncoderConfig(recipe["base"]["model"], recipe["base"]["revision"])
    return EncoderConfig(**recipe["encoder"])
