"""Tiny random networks of the default models' architectures, and a generated collection to train on."""

import csv
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLORS = {"red": (220, 30, 30), "green": (30, 170, 60), "blue": (40, 60, 220), "yellow": (240, 220, 40)}
BACKGROUNDS = {"white": (250, 250, 250), "black": (10, 10, 10)}
SPECIAL_TOKENS = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
TRANSFORMER_CONFIG = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
PREPROCESSOR_CONFIG = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.4, 0.3], "resample": 2}
VISION_CONFIG = {**TRANSFORMER_CONFIG, "image_size": 32, "patch_size": 8}
MAX_COMPILED_MODEL_BYTES = 10_000_000


def _save_model(model, tokenizer, directory):
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR_CONFIG))
    (directory / "README.md").write_text("---\nlicense: mit\n---\n")
    return directory


def _train_tokenizer(special_tokens):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" A dog. Two cats on a red mat. In this image St. Mark"], trainer)
    return tokenizer


def _perturb_biases(model):
    """Biases are initialized to 0 and norm weights to 1, which would hide a bug in applying either."""
    import torch

    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_siglip(directory):
    import torch
    from transformers import SiglipConfig, SiglipModel

    torch.manual_seed(0)
    tokenizer = _train_tokenizer(["<pad>"])
    text_config = {**TRANSFORMER_CONFIG, "vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 8}
    text_config |= {"bos_token_id": 0, "eos_token_id": 0}
    return _save_model(
        _perturb_biases(SiglipModel(SiglipConfig(text_config=text_config, vision_config=VISION_CONFIG))),
        tokenizer,
        directory,
    )


def save_smolvlm(directory, text_overrides=None):
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    torch.manual_seed(0)
    tokenizer = _train_tokenizer(SPECIAL_TOKENS)
    text_config = {
        **TRANSFORMER_CONFIG,
        "model_type": "llama",
        "num_key_value_heads": 2,
        "vocab_size": tokenizer.get_vocab_size(),
    }
    text_config |= {"initializer_range": 0.2, "pad_token_id": 0, **(text_overrides or {})}
    vision_config = {**VISION_CONFIG, "initializer_range": 0.1}
    config = Idefics3Config(
        text_config=text_config, vision_config=vision_config, scale_factor=2, image_token_id=3, pad_token_id=0
    )
    return _save_model(_perturb_biases(Idefics3ForConditionalGeneration(config)), tokenizer, directory)


def save_resnet(directory):
    import torch
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic")
    _perturb_biases(ResNetModel(config)).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({**PREPROCESSOR_CONFIG, "size": 32}))
    return directory


def copy_compiled_models(cache_directory):
    """Copy the compiled tiny models from `CUTLINE_CACHE` to `cache_directory`, without the large real ones."""
    (cache_directory / "towers").mkdir(parents=True)
    for path in Path(os.environ["CUTLINE_CACHE"], "towers").glob("*.[0-9]*"):
        if path.stat().st_size <= MAX_COMPILED_MODEL_BYTES:
            shutil.copy(path, cache_directory / "towers")


def create_collection(directory, copies=6, caption_template="A {colour} square on {ground}."):
    """Write images of colored squares and return their CSV file. Each caption has one `val` and one `test` image."""
    rng, rows = np.random.default_rng(0), [("image", "caption", "split")]
    directory.mkdir(parents=True, exist_ok=True)
    for copy_index, color, background in itertools.product(range(copies), COLORS, BACKGROUNDS):
        image = Image.new("RGB", (48, 48), BACKGROUNDS[background])
        left, top = rng.integers(2, 12, 2).tolist()
        ImageDraw.Draw(image).rectangle((left, top, left + 28 + copy_index, top + 28), COLORS[color])
        image.save(directory / (name := f"{len(rows):03}.png"))
        rows.append(
            (
                name,
                caption_template.format(colour=color, ground=background),
                {0: "val", 1: "test"}.get(copy_index, "train"),
            )
        )
    return write_table(directory / "captions.csv", rows)


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))
