"""The recipe `translator`, with a tiny SmolVLM and tiny translation models."""

import random
from unittest.mock import Mock

import pytest
import torch

import cutline
from cutline import CutlineError
from cutline.text.translation import translator as translator_module
from cutline.text.translation.translator import TranslatorConfig
from cutline.training.recipe import load_recipe
from cutline.training.tasks.captioning.job import CaptionJob
from tests import tiny
from tests.tiny_translators import save_m2m, save_marian

GERMAN_WORDS = "ein brauner hund rennt mit einem ball durch das hohe gras zwei kinder spielen am strand"


def write_captions(squares_table, directory, create_caption):
    header, *rows = tiny.read_table(squares_table)
    rows = [(squares_table.parent / name, create_caption(), split) for name, _, split in rows]
    return tiny.write_table(directory / "captions.csv", [header, *rows])


@pytest.fixture
def settings(tiny_smolvlm, monkeypatch):
    """The captioner's random words are replaced, because the translator keeps their codes unchanged."""
    monkeypatch.setattr("cutline.backends.degeneration.describe_degeneration", lambda text: None)
    monkeypatch.setattr(translator_module, "_split_sentences", lambda *_: [translator_module._Sentence("A dog", [])])
    return {"captioner.model": str(tiny_smolvlm), "comparison.pictures": 0}


def test_the_saved_model_writes_the_examples_wording_in_their_language(squares_table, settings, tmp_path):
    translator = save_marian(tmp_path / "marian", training_steps=40)
    table, image_path = write_captions(squares_table, tmp_path, lambda: "Hund."), squares_table.parent / "001.png"
    options = {"language": "de", "translator": translator}
    assert cutline.caption(image_path, model=settings["captioner.model"], **options)[0].caption == "Hund"

    settings |= {"training.epochs": 30, "training.learning_rate": 0.03}
    cutline.train(table, tmp_path / "model", recipe="translator", limit=5, set=settings, **options)
    model = cutline.load(tmp_path / "model")
    (row,) = model.caption(image_path)
    assert (row.caption, row.language) == ("Hund.", "de")
    assert cutline.caption(image_path, model=settings["captioner.model"], **options)[0].caption == "Hund"
    with pytest.raises(CutlineError, match="trained on captions in German"):
        model.caption(image_path, language="fr")


@pytest.mark.parametrize(("key", "value"), [("adapter.rank", 257), ("adapter.layers", 2)])
def test_invalid_adapter_settings_are_rejected(key, value):
    with pytest.raises(CutlineError, match=f"{key} must be"):
        load_recipe("translator", {key: value})


@pytest.mark.parametrize("save_model", [save_marian, save_m2m])
def test_teacher_forcing_equals_the_networks_own_loss(save_model, tmp_path):
    model = TranslatorConfig("de", str(save_model(tmp_path))).load_translator("cpu").model
    sources, groups = ["A dog", "A red dog."], [model.encode_targets(["Hund", "Ein Hund"]), model.encode_targets(["E"])]
    logits, targets = model.compute_logits(sources, groups, -100)
    inputs = model._tokenizer([sources[0], *sources], padding=True, return_tensors="pt")
    expected_loss = model.network(**inputs, labels=targets).loss
    assert torch.allclose(torch.nn.functional.cross_entropy(logits.mT, targets), expected_loss)
    assert model.network.generation_config.forced_bos_token_id in (None, groups[0][0][0])


@pytest.fixture
def german_table(squares_table, tmp_path):
    rng = random.Random(0)
    return write_captions(squares_table, tmp_path, lambda: " ".join(rng.sample(GERMAN_WORDS.split(), 5)))


@pytest.mark.parametrize("recipe", ["auto", "translator"])
def test_the_language_is_detected(recipe, german_table, settings, tmp_path, monkeypatch):
    translator = str(save_marian(tmp_path / "marian"))
    if recipe == "auto":  # The default translator, and otherwise a named one.
        monkeypatch.setitem(translator_module.DEFAULT_TRANSLATORS, "de", translator)
    options = {"recipe": recipe, "translator": None if recipe == "auto" else translator, "limit": 5}
    model = cutline.train(german_table, tmp_path / "model", set=settings | {"training.epochs": 1}, **options)
    assert (model.training["recipe"], model.training["language"]) == ("translator", "de")


def test_auto_falls_back_to_fast_unless_the_translator_was_named(german_table, tmp_path, monkeypatch, capsys):
    translator = str(save_marian(tmp_path / "marian", target="fr"))
    monkeypatch.setitem(translator_module.DEFAULT_TRANSLATORS, "de", translator)
    monkeypatch.setattr(CaptionJob, "__init__", Mock(side_effect=CutlineError("fast was loaded")))
    with pytest.raises(CutlineError, match="fast was loaded"):
        cutline.train(german_table, tmp_path / "model", limit=5)
    assert "does not translate into German" in capsys.readouterr().err
    with pytest.raises(CutlineError, match="does not translate into German"):
        cutline.train(german_table, tmp_path / "model", limit=5, translator=translator)
