"""Presets through `caption`, with tiny networks and a backend that returns fixed replies."""

import json
from typing import ClassVar
from unittest.mock import create_autospec

import pytest
from PIL import Image

import cutline
from cutline.backends import registry
from cutline.backends.base import BackendResult, CaptionBackend
from cutline.cli.main import main
from cutline.datasets.product_facts import read_product_facts
from cutline.generation.config import Candidate
from cutline.generation.presets import PRESET_NAMES, LabelConfig, load_preset
from cutline.generation.verification import Verifier
from cutline.media.images import compute_content_key, to_image_source
from cutline.media.tiles import count_tiles, split_image
from tests.tiny import write_table


class EchoBackend(CaptionBackend):
    """Its name is its reply."""

    fingerprint, follows_instructions = "echo", True
    requests: ClassVar[list] = []

    def generate(self, requests, config):
        self.requests.extend(requests)
        for request in requests:
            yield BackendResult(compute_content_key(request.image), [Candidate(self.name)])


class PromptSetBackend(EchoBackend):
    supports_prompt_sets = True


@pytest.fixture(autouse=True)
def requests(monkeypatch):
    monkeypatch.setitem(registry.BACKENDS, "echo", f"{__name__}:EchoBackend")
    monkeypatch.setitem(registry.BACKENDS, "sets", f"{__name__}:PromptSetBackend")
    monkeypatch.setattr(EchoBackend, "requests", [])
    return EchoBackend.requests


@pytest.fixture
def image(squares_table):
    return squares_table.parent / "001.png"


@pytest.fixture
def write_preset(make_file, tiny_siglip):
    def write(base, settings=""):
        return make_file(f"{base}.toml", f'base = "{base}"\nverifier = {json.dumps(str(tiny_siglip))}\n{settings}')

    return write


def test_the_default_is_alt_text_and_brief_is_the_small_model(monkeypatch):
    monkeypatch.delenv("CUTLINE_PRESET")
    presets = {name: load_preset(name) for name in PRESET_NAMES}
    assert load_preset(None) == presets["alt-text"] and "256M" in presets["brief"].model


@pytest.mark.parametrize("base", ["alt-text", "product", "detailed"])
def test_each_preset_runs_on_smolvlm_within_its_word_limit(base, write_preset, tiny_smolvlm, squares_table):
    images, options = sorted(squares_table.parent.glob("*.png"))[:3], {"max_words": 12, "preset": write_preset(base)}
    model = cutline.load(tiny_smolvlm)
    results = model.caption(images, **options)
    assert all(0 < len(result.caption.split()) <= 12 and 0 < result.confidence < 1 for result in results)
    assert [result.caption for result in model.caption(images[2:], **options)] == [results[2].caption]


def test_the_verifier_is_unloaded_while_a_large_batch_is_decoded(write_preset, squares_table, monkeypatch):
    images, model = sorted(squares_table.parent.glob("*.png"))[:15], cutline.load("sets:A red square on a table.")
    options = {"preset": write_preset("alt-text")}
    expected = model.caption(images, batch_size=5, **options)
    monkeypatch.setattr(Verifier, "unload", unload := create_autospec(Verifier.unload, side_effect=Verifier.unload))
    rows = model.caption(images, batch_size=12, **options)
    assert [row.confidence for row in rows] == pytest.approx([row.confidence for row in expected], abs=0.01)
    assert unload.call_count == 1


def test_a_reply_is_cleaned_and_shortened_without_verification(image):
    model = "echo:The image shows a **dog** on a lawn with a ball, possibly a toy. It is sunny."
    assert cutline.caption(image, model=model, preset="alt-text", rescore="none")[0].caption == (
        "A dog on a lawn with a ball."
    )
    assert cutline.caption(image, model=model, preset="alt-text", rescore="none", max_words=6)[0].caption == (
        "A dog on a lawn."
    )


def test_a_prompt_replaces_the_preset_but_not_max_words(image, requests):
    (result,) = cutline.caption(image, model="echo:maybe. It is", preset="alt-text", prompt="Is it?")
    assert (result.caption, requests[0].prompt) == ("maybe. It is", "Is it?")
    assert cutline.caption(image, model="echo:a b. c d e", prompt="Is it?", max_words=3)[0].caption == "a b."


def test_product_uses_the_row_as_facts(image, tmp_path, requests):
    row = {"image": str(image), "name": "Chaz {Hoodie}", "additional_attributes": "color=Black,material=Wool|Silk"}
    write_table(table := tmp_path / "shop.csv", [row.keys(), row.values()])
    options = {"preset": "product", "rescore": "none"}
    (result,) = cutline.caption(table, model="echo:black hoodie with a zip worn by a man", **options)
    assert result.caption.startswith("Chaz {Hoodie}: black hoodie") and "man" not in result.caption
    assert "Color: Black. Material: Wool, Silk." in requests[0].prompt
    cutline.caption(table, model="sets:hoodie", **options)
    assert requests[1].prompt_set[0].start == "black"


def test_product_does_not_repeat_the_title(image, tmp_path):
    write_table(table := tmp_path / "shop.csv", [["image", "title"], [image, "Orion Trail Jacket, 2-Pack"]])
    (result,) = cutline.caption(table, model="echo:navy Orion trail jacket", preset="product", rescore="none")
    assert result.caption == "Navy Orion trail jacket."
    assert "Orion Trail" in load_preset("product").get_avoided_phrases({"title": "Orion Trail Jacket"})


def test_evaluate_hides_a_title_that_is_the_reference(image, tmp_path, requests):
    write_table(table := tmp_path / "shop.csv", [["image", "title", "split"], [image, "Secret lamp", "test"]])
    cutline.evaluate(table, model="echo:a rug", text_column="title", preset="product", rescore="none", metrics="bleu_1")
    assert "Secret" not in requests[0].prompt


@pytest.mark.parametrize(
    ("cells", "color"),
    [
        ({"Colour": " Navy "}, "navy"),
        ({"additional_attributes": 'size="S",color="Red"'}, "red"),
        ({"additional_attributes": "color=Red|Blue,size=S"}, ""),
        ({"Attribute 2 name": "Color", "Attribute 2 value(s)": "Green"}, "green"),
        ({"Attribute 1 name": "Color", "Attribute 1 value(s)": "Green, Red"}, ""),
    ],
)
def test_a_color_is_a_fact_only_if_the_row_has_one(cells, color):
    assert read_product_facts(cells)["color"] == color


def test_a_label_selects_and_fills_the_prompts(image, write_preset, requests):
    labels = 'labels = [{ name = "kind", min_probability = 0, values = { chart = ["a"], logo = ["b"] } }]'
    cutline.caption(image, model="sets:A dog.", preset=write_preset("alt-text", labels))
    starts = [prompt.start.lower() for prompt in requests[0].prompt_set]
    assert len(starts) == 3 and all(start.startswith(("a chart", "a logo")) for start in starts)


def test_an_exclusive_label_removes_the_other_labels_unless_the_row_names_them():
    product, fields = load_preset("product"), {"garment": "t-shirt"}
    assert {"shorts", "hoodie"} <= set(product.get_avoided_phrases(fields)) - {"t-shirt"}
    assert "t-shirt" not in product.get_avoided_phrases(fields)
    assert "shorts" not in product.get_avoided_phrases(fields | {"title": "Tee and Shorts Set"})
    assert product.get_avoided_phrases({"garment": ""}) == list(product.avoid)


def test_a_label_may_depend_on_an_earlier_one():
    config = LabelConfig("shade", values={"red": ["a red {garment}"], "blue": ["blue"]})
    assert config.render({"garment": "coat"}).values == {"red": ["a red coat"], "blue": ["blue"]}
    assert config.render({"garment": ""}) is None


def test_another_preset_does_not_resume_an_output(image, tmp_path):
    options = {"model": "echo:A dog.", "out": tmp_path / "out.jsonl", "rescore": "none"}
    cutline.caption(image, preset="alt-text", **options)
    assert cutline.caption(image, preset="alt-text", **options).earlier == 1
    with pytest.raises(cutline.CutlineError, match="overwrite"):
        cutline.caption(image, preset="product", **options)


def test_unreadable_and_blank_images_keep_their_positions(image, make_file, write_preset, tiny_smolvlm):
    images = [make_file("bad.png", b"no"), make_file("blank.png"), image]
    bad, blank, good = cutline.caption(images, model=tiny_smolvlm, preset=write_preset("alt-text"))
    assert bad.error and blank.doubt == "blank" and good.caption


def test_a_long_image_is_split_in_reading_order():
    page = Image.new("RGB", (20, 80), "red")
    page.paste("blue", (0, 60, 20, 80))
    assert [count_tiles(to_image_source(item), 6) for item in (page, page.resize((40, 80)))] == [4, 1]
    tiles, is_vertical = split_image(to_image_source(page), 4, 20)
    assert is_vertical and [tile.getpixel((10, 10)) for tile in tiles] == [(255, 0, 0)] * 3 + [(0, 0, 255)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_word = 5", "nearest is max_words"),
        ("version = 2", "version 2 is not supported"),
        ("prompts = [{}]", "text is required"),
        ("prompts = ['Describe it.']", "prompts is a list of tables"),
        ('base = "short"', "base must be one of"),
        ("model =", "not valid TOML"),
    ],
)
def test_an_invalid_preset_names_its_cause(content, message, make_file, image, capsys):
    assert main(["caption", str(image), "--preset", str(make_file("mine.toml", content))]) == 2
    assert message in capsys.readouterr().err


def test_a_trained_model_refuses_a_preset(trained_directory, image):
    with pytest.raises(cutline.CutlineError, match="trained style"):
        cutline.caption(image, model=trained_directory, preset="product")
