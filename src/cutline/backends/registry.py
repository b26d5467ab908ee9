"""Resolves a model name to its task and its caption backend, without importing torch."""

import os
import pkgutil
from contextlib import suppress
from typing import Any, NamedTuple

from cutline.backends.base import CaptionBackend
from cutline.errors import CutlineError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.model_directory import CAPTION_TASKS, check_pretrained_name, read_manifest
from cutline.storage.paths import parse_user_path
from cutline.vision.backbone import SMOLVLM_MODEL_TYPES

BACKENDS = {
    "cutline": "cutline.backends.native:TrainedBackend",
    "openai": "cutline.backends.openai:OpenAIBackend",
    "peft": "cutline.backends.peft:PeftBackend",
    "smolvlm": "cutline.backends.native:SmolVLMBackend",
    "transformers": "cutline.backends.transformers:TransformersBackend",
    "translated": "cutline.backends.translated:TranslatedBackend",
}
"""The backend class of each scheme, which is imported on first use. The name `scheme:model` selects a backend."""
MATCHING_TASKS = ("match", "adaribert")
"""The tasks of models that match images with texts, and write no captions."""


class ResolvedModel(NamedTuple):
    scheme: str
    """A key of `BACKENDS`."""
    name: str
    """The model name without its scheme."""
    task: str = "caption"
    """`caption`, `match`, or the task of another recipe, such as `adaribert`."""

    def read_training_record(self) -> dict[str, Any]:
        """Return the backend's `training` without loading any weights."""
        is_trained = self.scheme in ("cutline", "peft", "translated")
        return manifest.training if is_trained and (manifest := read_manifest(parse_user_path(self.name))) else {}

    def import_backend(self) -> type[CaptionBackend]:
        backend_type: type[CaptionBackend] = pkgutil.resolve_name(BACKENDS[self.scheme])
        return backend_type

    def load_backend(self, runtime: RuntimeConfig, trust_code: bool = False) -> CaptionBackend:
        return self.import_backend()(self.name, runtime, trust_code)


def resolve_model(name: str, revision: str | None = None) -> ResolvedModel:
    """Select the backend by the scheme in `name`, else by the model's `cutline.json` or `config.json`."""
    scheme, separator, bare_name = name.partition(":")
    if separator and scheme in BACKENDS:
        return ResolvedModel(scheme, bare_name)
    if manifest := read_manifest(parse_user_path(name)):
        if manifest.task == "adapt" and str(manifest.recipe.get("base", {}).get("model")).startswith("transformers:"):
            return ResolvedModel("peft", name)
        if manifest.task == "translator":
            return ResolvedModel("translated", name)
        return ResolvedModel("cutline", name, "caption" if manifest.task in CAPTION_TASKS else manifest.task)
    check_pretrained_name(name)
    config = ModelRepository.resolve(name, revision).read_json("config.json")
    if config.get("model_type") in SMOLVLM_MODEL_TYPES:
        rope = config["text_config"].get("rope_parameters") or config["text_config"].get("rope_scaling") or {}
        if rope.get("rope_type", "default") == "default":  # The native implementation has no RoPE scaling.
            return ResolvedModel("smolvlm", name)
    return ResolvedModel("transformers", name, "match" if config.get("model_type") == "siglip" else "caption")


def get_model_task(model: object) -> str:
    """Return the task of the model that `model` names. Any other value gives `caption`, and `load` then checks it."""
    if isinstance(model, str | os.PathLike):
        with suppress(CutlineError):
            return resolve_model(os.fspath(model)).task
    return "caption"
