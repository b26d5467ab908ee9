import math
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

import cutline
from cutline.backends import transformers as backend_module
from cutline.errors import CutlineError
from tests.tiny_transformers import build_blip, build_florence, build_git, build_llava, build_vit_gpt2, save_model


@pytest.fixture(autouse=True)
def use_short_fp32_generation(monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    monkeypatch.setattr(backend_module, "_DEFAULT_MAX_TOKENS", 6)
    monkeypatch.setattr(backend_module, "MAX_CAPTION_TOKENS", 6)
    monkeypatch.setattr(backend_module, "trim_incomplete_phrase", lambda text: text)


@pytest.fixture
def images(squares_table):
    return sorted(squares_table.parent.glob("*.png"))[:3]


@pytest.mark.parametrize("build_model", [build_blip, build_git, build_vit_gpt2, build_llava, build_florence])
@pytest.mark.parametrize("beam", [1, 3])
def test_batched_captions_equal_single_image_generate(build_model, beam, images, tmp_path):
    model = cutline.load(save_model(build_model, tmp_path))
    results = model.caption([*images, tmp_path / "missing.png"], beam=beam)
    assert results[3].error
    backend = model.backend
    for image, result in zip(images, results, strict=False):
        inputs = backend.create_inputs([Image.open(image)], None)
        tokens = backend.network.generate(**inputs, num_beams=beam, max_new_tokens=6)[0, -6:]
        assert result.caption and result.caption in " ".join(
            backend.tokenizer.decode(tokens, skip_special_tokens=True).split()
        )
        assert result.confidence == pytest.approx(model.caption(image, beam=beam)[0].confidence, rel=1e-3)


def test_confidence_is_geometric_mean_of_token_probabilities(images, tmp_path):
    model = cutline.load(save_model(build_llava, tmp_path))
    backend = model.backend
    inputs = backend.create_inputs([Image.open(images[0])], None)
    sequences = backend.network.generate(**inputs, num_beams=3, max_new_tokens=6)
    logits = backend.network(input_ids=sequences, pixel_values=inputs["pixel_values"]).logits[0, -7:-1]
    expected = math.exp(-torch.nn.functional.cross_entropy(logits, sequences[0, -6:]))
    assert model.caption(images, beam=3)[0].confidence == pytest.approx(expected, rel=1e-3)


def test_out_of_memory_halves_the_batch(images, tmp_path, monkeypatch):
    model, batch_sizes = cutline.load(save_model(build_llava, tmp_path)), []
    expected_captions, generate = [row.caption for row in model.caption(images)], model.backend.network.generate

    def generate_up_to_two(**inputs):
        batch_sizes.append(len(inputs["pixel_values"]))
        if batch_sizes[-1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return generate(**inputs)

    monkeypatch.setattr(model.backend.network, "generate", generate_up_to_two)
    assert [row.caption for row in model.caption(images)] == expected_captions
    assert batch_sizes == [3, 2, 1]


def test_images_with_different_prompts_share_a_batch(images, tmp_path, monkeypatch):
    model, prompts = cutline.load(save_model(build_llava, tmp_path)), ["A dog", "Two cats on a sofa", "Why?"]
    expected = [model.caption(image, prompt=prompt)[0] for image, prompt in zip(images, prompts, strict=True)]
    monkeypatch.setattr(model.backend.network, "generate", generate := Mock(wraps=model.backend.network.generate))
    rows = model.caption(images, prompt=prompts)
    assert generate.call_count == 1 and [row.caption for row in rows] == [row.caption for row in expected]
    assert [row.confidence for row in rows] == pytest.approx([row.confidence for row in expected], rel=1e-3)


def test_special_token_in_prompt_is_escaped_and_sampling_is_seeded(images, tmp_path):
    model = cutline.load(save_model(build_llava, tmp_path))
    assert model.caption(images[0], prompt="An <image> of {stem}")[0].error is None
    samples = [row.caption for row in model.caption(images, temperature=5)]
    assert model.caption(images[1], temperature=5)[0].caption == samples[1]
    assert model.caption(images[1], temperature=5, seed=1)[0].caption != samples[1]


class PreferLast:
    def score(self, batch):
        assert all(candidates.encoded is None and candidates.key for candidates in batch)
        return [[1000.0 * index for index in range(len(candidates.texts))] for candidates in batch]


def test_rescorers_select_from_the_n_best_list(images, tmp_path):
    model = cutline.load(save_model(build_llava, tmp_path))
    baseline = model.caption(images, beam=4)
    rescored = model.caption(images, beam=4, rescore=f"{__name__}:PreferLast")
    assert [row.caption for row in rescored] == [row.alternatives[-1] for row in baseline]
    assert [row.alternatives[0] for row in rescored] == [row.caption for row in baseline]
    assert all(after.confidence < before.confidence for before, after in zip(baseline, rescored, strict=True))
    with pytest.raises(CutlineError, match="objects acts during Cutline's own search"):
        model.caption(images, rescore="objects")


def test_model_generates_pseudo_labels_as_teacher(squares_table, tiny_settings, tmp_path):
    teacher = save_model(build_blip, tmp_path / "blip")
    student = cutline.train(
        squares_table, tmp_path / "student", limit=20, teacher=teacher, set=tiny_settings | {"training.epochs": 1}
    )
    assert student.training["taught_pictures"] == 15
    options = {
        "limit": 20,
        "teacher": teacher,
        "teacher_prompt": "Two cats",
        "set": tiny_settings | {"training.epochs": 1},
    }
    assert (
        cutline.train(squares_table, tmp_path / "prompted", **options).backend.fingerprint
        != student.backend.fingerprint
    )


def test_model_without_text_generation_is_rejected(tiny_resnet, tmp_path):
    with pytest.raises(CutlineError, match="is a resnet model"):
        cutline.load(tiny_resnet)
    torch.manual_seed(0)
    build_blip()[0].save_pretrained(tmp_path)
    with pytest.raises(CutlineError, match="no usable processor"):
        cutline.load(tmp_path)
