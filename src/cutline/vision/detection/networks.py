"""Wraps transformers' detection and panoptic models as networks from uint8 pixels to per-query predictions."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig

from cutline.errors import CutlineError
from cutline.runtime.auto_models import load_auto_model
from cutline.runtime.hub import ModelRepository

_IMAGENET_MEAN, _IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_UNUSED_WEIGHTS_PATTERN = r"num_batches_tracked|^criterion\."
_BASIC_BLOCK_CONFIG = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNET_CONFIGS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": [2, 2, 2, 2], **_BASIC_BLOCK_CONFIG},
    "resnet34": {"depths": [3, 4, 6, 3], **_BASIC_BLOCK_CONFIG},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}


class _NormalizingNetwork(nn.Module):
    def __init__(self, repository: ModelRepository, preprocessor_config: Mapping[str, Any], auto_class: str) -> None:
        super().__init__()
        try:
            self.network = load_auto_model(
                repository, auto_class, **_get_resnet_options(repository.read_json("config.json"))
            )
        except ImportError as error:  # MaskFormer and Mask2Former require SciPy, although only their losses use it.
            raise CutlineError(f"{repository.name} needs another library. {' '.join(str(error).split())}") from error
        if missing_weights := [
            name for name in self.network.missing_weights if not re.search(_UNUSED_WEIGHTS_PATTERN, name)
        ]:
            raise CutlineError(
                f"{repository.name} lacks {len(missing_weights)} of its weights, such as {missing_weights[0]}."
            )
        do_normalize = preprocessor_config.get("do_normalize", True)
        mean = preprocessor_config.get("image_mean", _IMAGENET_MEAN) if do_normalize else [0.0] * 3
        std = preprocessor_config.get("image_std", _IMAGENET_STD) if do_normalize else [1.0] * 3
        self.mean, self.std = nn.Buffer(255 * torch.tensor(mean)), nn.Buffer(255 * torch.tensor(std))

    def run_model(self, pixels: Tensor) -> Any:
        return self.network(pixel_values=((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2))


class DetectionNetwork(_NormalizingNetwork):
    """Returns each query's class logits, its box as (center x, center y, width, height), and its last hidden state."""

    def __init__(self, repository: ModelRepository, preprocessor_config: Mapping[str, Any]) -> None:
        super().__init__(repository, preprocessor_config, "AutoModelForObjectDetection")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = self.run_model(pixels)
        # YOLOS's queries follow its patches in one sequence.
        return outputs.logits, outputs.pred_boxes, outputs.last_hidden_state[:, -outputs.logits.shape[1] :]


class SegmentationNetwork(_NormalizingNetwork):
    """Returns each query's class probabilities (the last is no-object) and its per-pixel mask probabilities."""

    def __init__(self, repository: ModelRepository, preprocessor_config: Mapping[str, Any], mask_size: int) -> None:
        super().__init__(repository, preprocessor_config, "AutoModelForUniversalSegmentation")
        self.mask_size = mask_size

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.run_model(pixels)
        keys = ("logits", "pred_masks") if "pred_masks" in outputs else ("class_queries_logits", "masks_queries_logits")
        masks = F.interpolate(outputs[keys[1]], (self.mask_size, self.mask_size), mode="bilinear")
        return outputs[keys[0]].softmax(-1), masks.sigmoid()


def _get_resnet_options(config_dict: dict[str, Any]) -> dict[str, Any]:
    """Return `from_pretrained` options that load a checkpoint's timm ResNet into the equivalent transformers one."""
    name = (config_dict.get("backbone_config") or config_dict).get("backbone")
    if name not in _RESNET_CONFIGS or config_dict.get("dilation"):
        return {}
    # `backbone_kwargs` only repeats the defaults, and would make transformers look up the name on the hub.
    config = AutoConfig.for_model(**{key: value for key, value in config_dict.items() if key != "backbone_kwargs"})
    stages = list(config.backbone_config.out_indices)
    config.backbone_config = AutoConfig.for_model("resnet", **_RESNET_CONFIGS[name], out_indices=stages)
    key_mapping = {}
    for timm_name, downsample_index, transformers_name in (("conv", 0, "convolution"), ("bn", 1, "normalization")):
        key_mapping[rf"\.model\.{timm_name}1\."] = f".model.embedder.embedder.{transformers_name}."
        for stage in range(4):
            block, target = rf"\.model\.layer{stage + 1}\.(\d+)", rf".model.encoder.stages.{stage}.layers.\1"
            key_mapping[rf"{block}\.downsample\.{downsample_index}\."] = f"{target}.shortcut.{transformers_name}."
            key_mapping |= {
                rf"{block}\.{timm_name}{index + 1}\.": f"{target}.layer.{index}.{transformers_name}."
                for index in range(3)
            }
    return {"config": config, "key_mapping": key_mapping}
