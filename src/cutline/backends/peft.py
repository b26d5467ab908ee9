"""The backend for a model directory with LoRA adapters for a transformers model. It does not need PEFT itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutline.backends.base import BackendResult, CaptionRequest, GenerationConfig
from cutline.backends.decoded_images import DecodedImage
from cutline.backends.transformers import TransformersBackend
from cutline.errors import CutlineError
from cutline.generation.config import DecodingConfig
from cutline.generation.rescoring.config import RescoringConfig
from cutline.generation.smolvlm import DEFAULT_PROMPT, BaseModelConfig
from cutline.plugins import check_plugins_trusted
from cutline.runtime.adapters import merge_adapters
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.model_directory import ModelDirectory
from cutline.storage.paths import parse_user_path

BASE_MODEL_PREFIX = "transformers:"


@dataclass(frozen=True)
class _InferenceRecipe:
    base: BaseModelConfig
    decoding: DecodingConfig
    rescoring: RescoringConfig


class PeftBackend(TransformersBackend):
    has_own_style = True

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        directory = parse_user_path(name)
        model_directory = ModelDirectory.open(directory)
        recipe = model_directory.parse_recipe(_InferenceRecipe, directory)
        check_plugins_trusted(directory, recipe.rescoring.plugin_names, trust_code)
        super().__init__(recipe.base.model.removeprefix(BASE_MODEL_PREFIX), runtime, trust_code, recipe.base.revision)
        merge_adapters(self.network, model_directory.weights)
        self.name, self.follows_instructions, self._prompt = name, False, get_training_prompt(recipe.base)
        self.apply_stored_settings(model_directory, recipe.decoding, recipe.rescoring)

    def resolve_decoding(self, prompt: str | None, decoding: DecodingConfig) -> DecodingConfig:
        if prompt is not None:
            raise CutlineError(f"{self.name} generates captions in its trained style, so it takes no prompt.")
        return decoding

    def generate_batch(
        self, requests: Sequence[CaptionRequest], inputs: Sequence[DecodedImage], config: GenerationConfig
    ) -> list[BackendResult]:
        return super().generate_batch([request._replace(prompt=self._prompt) for request in requests], inputs, config)


def get_training_prompt(base: BaseModelConfig) -> str | None:
    """None selects the model's own caption prompt, because the default prompt suits only a chat model."""
    return None if base.prompt == DEFAULT_PROMPT else base.prompt
