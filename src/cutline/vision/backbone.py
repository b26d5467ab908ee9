"""`Backbone`: a pretrained image model's preprocessing, output shape and `ModelSpec`, without loading its weights."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from math import isqrt
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from cutline.errors import CutlineError
from cutline.media.images import DECODING_VERSION
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array, ModelSpec, is_quantizable_block_weight
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute

if TYPE_CHECKING:
    from torch import Tensor, nn

    from cutline.vision.siglip import SiglipVisionModel

_VERSION = 3  # Increment when a change to a network, its calibration or its quantization alters the features.
DEFAULT_CAPTION_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
SMOLVLM_MODEL_TYPES = ("idefics3", "smolvlm")
_CLIP_RESNET_ARCHITECTURES = ("resnet50_clip", "resnet101_clip")
_IMAGE_MODEL_KEYS = {"pretrained_cfg", "vision_config", "num_channels", "image_size"}


@dataclass(frozen=True)
class EncoderConfig:
    model: str = "google/siglip2-base-patch16-224"
    revision: str | None = None
    grid: int = 7
    """The feature map is average-pooled to at most `grid` by `grid` cells."""
    size: int = 0
    """Images are resized to `size` by `size` pixels. With 0, the model's training resolution is used."""

    def __post_init__(self) -> None:
        if self.grid < 1:
            raise ValueError("grid must be at least 1")
        if not (self.size == 0 or 16 <= self.size <= 2048):
            raise ValueError("size must be 0, or from 16 to 2048")


class Backbone:
    """SigLIP and SmolVLM have native implementations, which run in int8.

    transformers builds all other models, except for CLIP's ResNets.
    """

    def __init__(self, config: EncoderConfig, tuned_weights: Mapping[str, Tensor] | None = None) -> None:
        self.repository, self._tuned_weights = (
            ModelRepository.resolve(config.model, config.revision),
            tuned_weights or {},
        )
        self._config = self.repository.read_json("config.json")
        self._model_type = self._config.get("model_type")
        if not _IMAGE_MODEL_KEYS & self._config.keys():
            raise CutlineError(f"{config.model} is a {self._model_type} model. The encoder must be an image model.")
        self.has_text_encoder: bool = self._model_type == "siglip"
        """Whether the model has a text encoder that shares an embedding space with the pooled vectors."""
        self._is_native = self._model_type in ("siglip", *SMOLVLM_MODEL_TYPES)
        self._preprocessor_config = _read_preprocessor_config(self.repository, self._config)
        self.resample: int = self._preprocessor_config.get("resample", Image.Resampling.BILINEAR)
        self.image_size: int
        self.grid_size: int = config.grid
        self.hidden_size: int
        if self._is_native:
            micro_batch_size = self._read_shape(config)
        else:
            self.image_size, micro_batch_size = config.size or _get_training_resolution(self._preprocessor_config), 1
            self.grid_size, self.hidden_size = self._probe_shape()
        key = compute_cache_key(
            self.repository.revision,
            self._config,
            self._preprocessor_config,
            self.grid_size,
            DECODING_VERSION,
            _VERSION,
        )
        if self._tuned_weights or not self._is_native:
            hashes = {
                name: hashlib.sha256(value.numpy().data).hexdigest() for name, value in self._tuned_weights.items()
            }
            key = compute_cache_key(key, self.image_size, hashes)
        self.spec = ModelSpec(
            config.model,
            key,
            self.build_network,
            self._load_calibration_images,
            is_quantizable_block_weight,
            micro_batch_size,
            allows_float16_outputs=True,
        )

    def build_network(self) -> nn.Module:
        """The network maps uint8 pixels of shape (images, size, size, 3) to tokens and pooled vectors."""
        network = self._build_pretrained_network()
        if network.load_state_dict(self._tuned_weights, strict=False).unexpected_keys:
            raise CutlineError(f"The tuned weights do not fit {self.repository.name} as this version builds it.")
        return network

    def build_pooling_head(self) -> SiglipVisionModel:
        """Return SigLIP's vision model without its transformer blocks, for pooling precomputed tokens."""
        from cutline.vision.siglip import SiglipTrunk, SiglipVisionModel

        weights, vision_config = self.repository.load_weights("vision_model."), self._config["vision_config"]
        network = SiglipVisionModel(
            SiglipTrunk(weights, vision_config | {"num_hidden_layers": 0}, self._preprocessor_config),
            weights,
            vision_config,
            self.grid_size,
        )
        network.load_state_dict(self._tuned_weights, strict=False)
        return network.float()

    def _read_shape(self, config: EncoderConfig) -> int:
        """Set `image_size`, `grid_size` and `hidden_size` from the model's config. Return the micro-batch size."""
        vision_config = self._config["vision_config"]
        self.image_size = vision_config.get("image_size", 224)
        if config.size not in (0, self.image_size):
            raise CutlineError(
                f"{config.model} supports only an input size of {self.image_size} pixels. Set encoder.size=0."
            )
        patches_per_side = self.image_size // vision_config.get("patch_size", 16)
        if self.has_text_encoder:
            self.grid_size, self.hidden_size = min(config.grid, patches_per_side), vision_config.get("hidden_size", 768)
        else:
            self.grid_size = patches_per_side // self._config["scale_factor"]
            self.hidden_size = self._config["text_config"]["hidden_size"]
        return 2 if patches_per_side**2 < 400 else 1

    def _probe_shape(self) -> tuple[int, int]:
        def compute_shape() -> bytes:
            import torch

            try:
                tokens, _ = self._build_pretrained_network()(
                    torch.zeros(1, self.image_size, self.image_size, 3, dtype=torch.uint8)
                )
            except (ValueError, RuntimeError, TypeError, AttributeError, AssertionError) as error:
                reason = f"returns no feature grid for an input size of {self.image_size} pixels"
                raise CutlineError(f"{self.repository.name} {reason}: {str(error).splitlines()[0]}") from error
            return json.dumps([isqrt(tokens.shape[1]), tokens.shape[2]]).encode()

        cache_path = get_cache_directory("shapes") / compute_cache_key(
            self.repository.revision, self._config, self.image_size, self.grid_size, _VERSION
        )
        grid_size, hidden_size = json.loads(bytes(get_or_compute(cache_path, compute_shape)))
        return grid_size, hidden_size

    def _build_pretrained_network(self) -> nn.Module:
        from cutline.vision.auto_backbone import AutoBackbone, load_image_network
        from cutline.vision.clip_resnet import ClipResNet
        from cutline.vision.siglip import SiglipTrunk, SiglipVisionModel, SmolVLMVisionModel

        if not self._is_native:
            # Stored weights that were fine-tuned in timm's implementation have its parameter names.
            is_clip_resnet = self._config.get("architecture") in _CLIP_RESNET_ARCHITECTURES and not any(
                "timm_model" in name for name in self._tuned_weights
            )
            repository = self.repository
            network = ClipResNet(repository.load_weights("")) if is_clip_resnet else load_image_network(repository)
            return AutoBackbone(network, self._preprocessor_config, self.grid_size)
        vision_config = self._config["vision_config"]
        if self.has_text_encoder:
            weights = self.repository.load_weights("vision_model.")
            return SiglipVisionModel(
                SiglipTrunk(weights, vision_config, self._preprocessor_config), weights, vision_config, self.grid_size
            )
        trunk = SiglipTrunk(
            self.repository.load_weights("model.vision_model."), vision_config, self._preprocessor_config
        )
        projection = self.repository.load_weights("model.connector.modality_projection.proj.")["weight"]
        return SmolVLMVisionModel(trunk, projection, self._config["scale_factor"])

    def _load_calibration_images(self) -> list[Array]:
        """Return the bundled photos, plus two of them on solid backgrounds to resemble product images."""
        files = sorted((resources.files("cutline.vision") / "calibration").iterdir(), key=lambda file: file.name)
        photos = [Image.open(str(file)).convert("RGB") for file in files if file.name.endswith(".jpg")]
        photos += [ImageOps.expand(photos[0], 200, "white"), ImageOps.expand(photos[3], 150, "black")]
        return [np.asarray(photo.resize((self.image_size, self.image_size), self.resample)) for photo in photos]


def _read_preprocessor_config(repository: ModelRepository, config: Mapping[str, Any]) -> Any:
    """Return the config in transformers' format. timm stores it in the model config, under other keys."""
    if not (timm_config := config.get("pretrained_cfg")):
        return repository.read_json("preprocessor_config.json")
    resample = Image.Resampling.__members__.get(timm_config["interpolation"].upper(), Image.Resampling.BICUBIC)
    return {
        "image_mean": timm_config["mean"],
        "image_std": timm_config["std"],
        "size": timm_config["input_size"][-1],
        "resample": resample,
    }


def _get_training_resolution(preprocessor_config: Mapping[str, Any]) -> int:
    size = (
        (preprocessor_config.get("do_center_crop") and preprocessor_config.get("crop_size"))
        or preprocessor_config.get("size")
        or 224
    )
    return int(min(filter(None, size.values())) if isinstance(size, Mapping) else size)
