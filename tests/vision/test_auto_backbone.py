import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from cutline.errors import CutlineError
from cutline.runtime.config import detect_runtime
from cutline.runtime.hub import ModelRepository
from cutline.vision.backbone import Backbone, EncoderConfig
from cutline.vision.encoder import ImageEncoder
from tests import tiny


@pytest.fixture
def image_path(squares_table, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    return squares_table.parent / "001.png"


def preprocess_image(
    image_path, size, mean=tiny.PREPROCESSOR_CONFIG["image_mean"], std=tiny.PREPROCESSOR_CONFIG["image_std"], resample=2
):
    pixels = np.asarray(Image.open(image_path).resize((size, size), resample)) / 255
    return torch.tensor((pixels - mean) / std).float().permute(2, 0, 1)[None]


def save_model(model, directory, **options):
    model.save_pretrained(directory, **options)
    size = {"size": {"height": 32, "width": 32}}
    (directory / "preprocessor_config.json").write_text(json.dumps(tiny.PREPROCESSOR_CONFIG | size))
    return str(directory)


@torch.no_grad()
def test_cnn_tokens_are_the_pooled_feature_map_at_a_custom_size(tiny_resnet, image_path):
    (actual,) = ImageEncoder(EncoderConfig(str(tiny_resnet), grid=2, size=64), detect_runtime()).encode([image_path])
    reference = transformers.ResNetModel.from_pretrained(tiny_resnet)(preprocess_image(image_path, 64))
    expected_tokens = torch.nn.functional.adaptive_avg_pool2d(reference.last_hidden_state, 2)[0].flatten(1).T
    np.testing.assert_allclose(actual.tokens, expected_tokens, atol=5e-3)
    np.testing.assert_allclose(actual.pooled, reference.pooler_output.flatten(), atol=5e-3)


@torch.no_grad()
def test_sharded_vit_returns_patch_tokens_without_the_class_token(image_path, tmp_path):
    reference = transformers.ViTModel(transformers.ViTConfig(**tiny.VISION_CONFIG), add_pooling_layer=False).eval()
    (actual,) = ImageEncoder(
        EncoderConfig(save_model(reference, tmp_path, max_shard_size="100KB")), detect_runtime()
    ).encode([image_path])
    assert not (tmp_path / "model.safetensors").exists()
    np.testing.assert_allclose(
        actual.tokens, reference(preprocess_image(image_path, 32)).last_hidden_state[0, 1:], atol=5e-3
    )
    with pytest.raises(CutlineError, match="no feature grid for an input size of 64 pixels"):
        ImageEncoder(EncoderConfig(str(tmp_path), size=64), detect_runtime())


def test_a_text_model_is_rejected(tmp_path):
    transformers.BertModel(transformers.BertConfig(**tiny.TRANSFORMER_CONFIG, vocab_size=10)).save_pretrained(tmp_path)
    with pytest.raises(CutlineError, match="must be an image model"):
        ImageEncoder(EncoderConfig(str(tmp_path)), detect_runtime())


@torch.no_grad()
def test_timm_model_matches_the_reference(image_path):
    timm = pytest.importorskip("timm", reason="the timm extra is not installed")
    (actual,) = ImageEncoder(EncoderConfig("timm/resnet18.a1_in1k"), detect_runtime()).encode([image_path])
    weights_path = ModelRepository.resolve("timm/resnet18.a1_in1k").fetch_file("model.safetensors")
    reference = timm.create_model("resnet18.a1_in1k", checkpoint_path=str(weights_path)).eval()
    pixels = preprocess_image(
        image_path, 224, reference.pretrained_cfg["mean"], reference.pretrained_cfg["std"], Image.Resampling.BICUBIC
    )
    np.testing.assert_allclose(actual.tokens, reference.forward_features(pixels)[0].flatten(1).T, rtol=5e-3, atol=5e-3)


@pytest.fixture
def clip_resnet(tmp_path):
    """Save a narrow CLIP ResNet with random batch normalization statistics to `tmp_path`, and return it."""
    timm = pytest.importorskip("timm", reason="the timm extra is not installed")
    torch.manual_seed(0)
    model = timm.create_model("resnet50_clip", width_factor=0.125, zero_init_last=False).eval()
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(*((0.5, 1.5) if name.endswith("var") else (-0.5, 0.5)))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "resnet50_clip", "num_classes": 1024, "model_args": {"width_factor": 0.125}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": model.pretrained_cfg}))
    return model


@torch.no_grad()
def test_clip_resnet_matches_timm_without_importing_it(clip_resnet, tmp_path, monkeypatch):
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(clip_resnet.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = clip_resnet.forward_features(((pixels / 255 - mean) / std).permute(0, 3, 1, 2)).flatten(2).mT
    for name in ("timm", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    tokens, _ = Backbone(EncoderConfig(str(tmp_path), size=64)).build_network()(pixels)
    torch.testing.assert_close(tokens, expected, rtol=1e-3, atol=1e-3)


def test_clip_resnet_weights_that_were_tuned_through_timm_still_load(clip_resnet, tmp_path):
    name = "network.timm_model.stem.conv1.conv.weight"
    tuned_weight = torch.ones_like(clip_resnet.stem.conv1.conv.weight)
    network = Backbone(EncoderConfig(str(tmp_path), size=64), {name: tuned_weight}).build_network()
    assert torch.equal(network.get_parameter(name), tuned_weight)
