"""Tiny random detection and panoptic models, and generated boxes for fine-tuning."""

import json

import numpy as np
from PIL import Image, ImageDraw

from tests.tiny import COLORS

LABELS = {"id2label": {0: "red", 1: "sky", 2: "Dog"}}
RESNET_CONFIG = {
    "embedding_size": 8,
    "hidden_sizes": [16, 16, 32, 32],
    "depths": [1, 1, 1, 1],
    "out_indices": [1, 2, 3, 4],
}
DETR_CONFIG = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 12,
}
PIXELS = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.4, 0.3], "size": {"height": 64, "width": 64}}


def save_detector(architecture, directory):
    import torch
    import transformers

    torch.manual_seed(0)
    backbone = {"backbone_config": transformers.ResNetConfig(**RESNET_CONFIG), **LABELS}
    detr = {"d_model": 128, "init_std": 0.2, **DETR_CONFIG}
    if architecture == "yolos":
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.YolosConfig(
            **sizes, image_size=[64, 96], num_detection_tokens=12, initializer_range=0.2, **LABELS
        )
        model = transformers.YolosForObjectDetection(config)
    elif architecture == "conditional":
        model = transformers.ConditionalDetrForObjectDetection(transformers.ConditionalDetrConfig(**detr, **backbone))
    elif architecture == "maskformer":
        sizes = {"fpn_feature_size": 32, "mask_feature_size": 32, "init_std": 0.2}
        config = transformers.MaskFormerConfig(
            decoder_config=transformers.DetrConfig(**detr, **backbone), **sizes, **backbone
        )
        model = transformers.MaskFormerForInstanceSegmentation(config)
    elif architecture == "mask2former":
        sizes = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), 32)
        sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 12, "init_std": 0.2}
        model = transformers.Mask2FormerForUniversalSegmentation(transformers.Mask2FormerConfig(**sizes, **backbone))
    else:
        model = (transformers.DetrForObjectDetection if architecture == "detr" else transformers.DetrForSegmentation)(
            transformers.DetrConfig(**detr, **backbone)
        )
    for name, parameter in model.named_parameters():
        if "detection_tokens" in name:  # Identical queries would all detect the same object.
            parameter.data.normal_()
        elif "bbox_predictor.layers.2" in name:  # Large weights would leave boxes without area.
            parameter.data.normal_(std=0.01)
        elif "query_position_embeddings" in name:
            parameter.data.normal_()
        elif name == "mask_head.conv1.conv.weight":  # Masks differ only by the last channels, each query's attention.
            parameter.data[:, :-8] = 0
        elif "fpn_adapter" in name:
            parameter.data.zero_()
        elif name == "mask_head.output_conv.weight":  # Each query's mask then covers little of the image.
            parameter.data.normal_(-0.3)
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(PIXELS))
    return directory


def create_coco_instances(directory, count=60):
    """A COCO instance file of images that each show one large square, whose class is its color."""
    rng, class_names, images, annotations = np.random.default_rng(0), list(COLORS)[:3], [], []
    for index in range(count):
        image, (left, top) = Image.new("RGB", (80, 64), "white"), rng.integers(8, 16, 2).tolist()
        ImageDraw.Draw(image).rectangle((left, top, left + 49, top + 39), COLORS[class_names[index % 3]])
        image.putpixel((index, 0), (0, 0, 0))  # Makes each file unique.
        image.save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 80, "height": 64})
        annotations.append({"image_id": index, "category_id": index % 3, "bbox": [left, top, 50, 40]})
    categories = [{"id": index, "name": name.title()} for index, name in enumerate(class_names)]
    path = directory / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
