"""The config and model directory checks of the recipe `adaribert`. This module imports no torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeGuard

from cutline.errors import CutlineError, format_parameter
from cutline.models.dual_encoder.model import DualEncoder, is_dual_encoder
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.model_directory import get_trained_task
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.vision.patches import PatchEncoder, PatchesConfig

TASK = "adaribert"


@dataclass(frozen=True)
class BertConfig:
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A BERT, DistilBERT, RoBERTa, XLM-RoBERTa or CamemBERT model."""
    revision: str | None = None
    tokens: int = 448
    """The maximum text length. The model's number of positions also limits it."""
    joint_layers: int = 2
    """The number of final layers that attend to patches and are trained, or 0 for all. The others are frozen."""

    def __post_init__(self) -> None:
        if not (3 <= self.tokens <= 8192 and self.joint_layers >= 0):
            raise ValueError("tokens must be from 3 to 8192, and joint_layers at least 0")


def is_adaribert_model(model: object) -> TypeGuard[str | Path]:
    """Whether `model` names a model directory from the recipe `adaribert`."""
    return get_trained_task(model) == TASK


def validate_adaribert_model(model: str | Path) -> None:
    if is_dual_encoder(model):
        raise CutlineError(f"{model} is a dual encoder. Pass it as {format_parameter('model')}.")
    if not is_adaribert_model(model):
        raise CutlineError(
            f"{model} is not a finished model of the recipe {TASK}. Train one with {format_parameter('recipe', TASK)}."
        )


def load_patch_encoder(
    config: EncoderConfig, patches: PatchesConfig, runtime: RuntimeConfig
) -> tuple[PatchEncoder, EncoderConfig]:
    """Return the patch encoder, and `config` with its revision pinned.

    If `config.model` is a model directory from the recipe `match`, its image encoder is used.
    """
    encoder: ImageEncoder
    if is_dual_encoder(config.model):
        repository = ModelRepository.resolve(config.model, config.revision)
        encoder = DualEncoder(repository.name, runtime).embedder
        return PatchEncoder(encoder, patches), replace(
            encoder.config, model=repository.name, revision=repository.revision
        )
    encoder = ImageEncoder(config, runtime)
    return PatchEncoder(encoder, patches), encoder.config
