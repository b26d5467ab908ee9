"""The backend for a model directory of the recipe `translator`: a pretrained SmolVLM, and an adapted translator."""

from dataclasses import dataclass

from cutline.backends.native import SmolVLMBackend
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.model_directory import ModelDirectory
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import parse_user_path
from cutline.text.translation.translator import TranslatorConfig


@dataclass(frozen=True)
class CaptionerConfig:
    model: str = ""
    """The SmolVLM model that writes the English captions. Empty selects the default preset's."""


@dataclass(frozen=True)
class _InferenceRecipe:
    captioner: CaptionerConfig
    translator: TranslatorConfig


class TranslatedBackend(SmolVLMBackend):
    """It generates English candidates, so presets and verification apply. `CaptionLanguage` applies `translator`."""

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        directory = parse_user_path(name)
        model_directory = ModelDirectory.open(directory)
        recipe = model_directory.parse_recipe(_InferenceRecipe, directory)
        super().__init__(recipe.captioner.model, runtime, trust_code)
        self.name, self.translator = name, recipe.translator.load_translator(runtime.device, model_directory.weights)
        self.fingerprint = compute_cache_key(self.fingerprint, model_directory.fingerprint)
        self.training, self.image_splits = model_directory.training, model_directory.image_splits
