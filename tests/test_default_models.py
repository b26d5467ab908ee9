"""The real default models, which the first run of these tests downloads."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, SiglipVisionModel

import cutline
from cutline.datasets.read import read_dataset
from cutline.generation.presets import load_preset
from cutline.generation.smolvlm import DEFAULT_PROMPT
from cutline.runtime.config import detect_runtime
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL, EncoderConfig
from cutline.vision.encoder import ImageEncoder

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def default_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUTLINE_PRESET")
        return cutline.load()


def test_the_alt_text_preset_gives_each_example_one_plain_sentence_about_its_subject(default_model):
    subjects = {
        "astronaut.jpg": "astronaut|woman",
        "cat.jpg": r"\bcat\b",
        "coffee.jpg": "cup",
        "rocket.jpg": "rocket|launch",
    }
    assert default_model.preset == load_preset("alt-text")
    results = default_model.caption(EXAMPLES)
    assert [result.image for result in results] == list(subjects)
    for result in results:
        assert re.fullmatch(r"[A-Z][^.]+\.", result.caption) and not re.search("image|the picture", result.caption)
        assert re.search(subjects[result.image], result.caption)
        assert len(result.caption.split()) <= default_model.preset.max_words


def test_a_caption_need_not_begin_with_a(default_model, public_data):
    samples = read_dataset(public_data / "flickr8k" / "dataset_flickr8k.json").samples
    image_paths = [
        sample.image.path
        for sample in samples
        if sample.split == "val" and all(text.startswith("Two ") for text in sample.texts)
    ]
    results = default_model.caption(image_paths[:4], preset="brief")  # The preset's settings on the loaded model.
    assert sum(result.caption.startswith("Two ") for result in results) >= 2


def test_a_custom_prompt_is_answered(default_model):
    (answer,) = default_model.caption(EXAMPLES / "cat.jpg", prompt="Is this a dog? Answer yes or no.")
    assert answer.caption.lower().startswith("no")


def test_the_prompt_is_the_one_that_transformers_builds(default_model):
    processor = AutoProcessor.from_pretrained(DEFAULT_CAPTION_MODEL, do_image_splitting=False)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": DEFAULT_PROMPT}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    expected = processor(text=text, images=[Image.new("RGB", (64, 64))])["input_ids"][0]
    decoder = default_model.backend.get_attribution_parts()[1].decoder
    assert [*decoder.prefix_ids, *[processor.image_token_id] * 64, *decoder.suffix_ids] == list(expected)


def test_the_default_runtime_matches_transformers_outside_the_calibration_set(public_data):
    paths = sorted((public_data / "coco" / "val2017").iterdir())[:4]
    images = [Image.open(path).convert("RGB") for path in paths]
    name = EncoderConfig().model
    pixels = AutoProcessor.from_pretrained(name).image_processor(images, return_tensors="pt")
    with torch.no_grad():
        expected = SiglipVisionModel.from_pretrained(name)(**pixels).pooler_output
    actual = torch.tensor(
        np.stack([result.pooled for result in ImageEncoder(EncoderConfig(), detect_runtime()).encode(images)])
    ).float()
    assert torch.cosine_similarity(actual, expected).min() > 0.99


def test_a_model_trained_on_100_aerial_images_learns_their_vocabulary(public_data, tmp_path):
    data = public_data / "ucm" / "dataset.json"
    model = cutline.train(data, tmp_path, limit=100, set={"comparison.pictures": 4, "training.epochs": 28})
    scores = model.training["comparison"]["scores"]
    assert model.training["recipe"] == "fast" and scores["trained"]["cider"] > scores["general"]["cider"]
    assert cutline.evaluate(data, model=model, split="val", metrics="cider").cider > 200


def test_smolvlm_through_transformers_own_generate():
    model = cutline.load(f"transformers:{DEFAULT_CAPTION_MODEL}")
    model.backend.processor.image_processor.do_image_splitting = False  # 1 tile instead of 17, for speed.
    cat, cup = model.caption([EXAMPLES / "cat.jpg", EXAMPLES / "coffee.jpg"], prompt="Name the main subject briefly.")
    assert "cat" in cat.caption.lower() and re.search("cup|coffee", cup.caption.lower())
    assert "Assistant" not in cat.caption and 0.1 < cat.confidence < 1
