"""Resolve a language model's name to its files and kind, without loading the network."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from cutline.errors import CutlineError, format_parameter
from cutline.runtime.hub import ModelRepository
from cutline.runtime.model_directory import MANIFEST_FILENAME, ModelDirectory, check_pretrained_name
from cutline.storage.paths import parse_user_path

LanguageModelKind = Literal["causal", "masked"]
LANGUAGE_MODEL_TASK = "language-model"
_LM_HEAD_SUFFIXES = ("ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForPreTraining")


@dataclass(frozen=True)
class LanguageModelFiles:
    repository: ModelRepository
    """The repository that the name refers to: the base model, or a model directory from `train`."""
    base: ModelRepository
    kind: LanguageModelKind
    tuned_weights: dict[str, Tensor]
    """The fine-tuned weights that override those of `base`."""

    @classmethod
    def from_name(cls, name: str, revision: str | None = None) -> LanguageModelFiles:
        directory = parse_user_path(name)
        if not (directory / MANIFEST_FILENAME).exists():
            if directory.is_dir():
                check_pretrained_name(name)
            repository = ModelRepository.resolve(name, revision)
            return cls(repository, repository, _detect_kind(repository), {})
        model_directory = ModelDirectory.open(directory)
        if model_directory.recipe.get("task") != LANGUAGE_MODEL_TASK:
            raise CutlineError(
                f"{name} is not a language model. Train one with {format_parameter('recipe', LANGUAGE_MODEL_TASK)}."
            )
        base = ModelRepository.resolve(
            model_directory.recipe["base"]["model"], model_directory.recipe["base"]["revision"]
        )
        return cls(ModelRepository.resolve(name, revision), base, _detect_kind(base), model_directory.weights)


def _detect_kind(repository: ModelRepository) -> LanguageModelKind:
    from transformers.models.auto import modeling_auto as auto

    config = repository.read_json("config.json")
    model_type, architectures = config.get("model_type"), config.get("architectures") or _LM_HEAD_SUFFIXES
    if not config.get("is_encoder_decoder") and any(name.endswith(_LM_HEAD_SUFFIXES) for name in architectures):
        if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_decoder"):
            return "masked"
        if model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return "causal"
    raise CutlineError(
        f"{repository.name} ({model_type}) does not predict words as a causal or a masked language model does. "
        "Use a model such as openai-community/gpt2 or google-bert/bert-base-uncased."
    )
