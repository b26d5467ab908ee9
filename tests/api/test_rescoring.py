import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import cutline
from cutline import CutlineError
from cutline.cli.app import app
from cutline.configs import parse_config
from cutline.generation.rescoring.base import Candidates
from cutline.generation.rescoring.config import RESCORER_NAMES, RescoringConfig
from cutline.generation.rescoring.consensus import ConsensusRescorer
from cutline.runtime.config import detect_runtime
from cutline.text.embedder import TextEmbedder
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from tests.tiny_language import compute_reference_scores, save_language_model

MANUAL = (Path(__file__).parents[2] / "docs" / "rescoring.md").read_text(encoding="utf-8")
RED_CAPTION = "A red square on white."
PLUGIN_SOURCE = """
class Spy:
    received = []

    def score(self, batch):
        self.received.extend(batch)
        return [[0] * len(candidates.texts) for candidates in batch]

class Short:
    def score(self, batch):
        return [[0] for _ in batch]

class Undefined:
    def score(self, batch):
        return [[float("nan")] * len(candidates.texts) for candidates in batch]
"""


@pytest.fixture(scope="module")
def model(trained_directory):
    return cutline.load(trained_directory)


@pytest.fixture(scope="module")
def language_models(tmp_path_factory):
    return {
        model_type: save_language_model(tmp_path_factory.mktemp(model_type), model_type)
        for model_type in ("gpt2", "bert")
    }


@pytest.fixture
def images(squares_table):
    return sorted(squares_table.parent.glob("*.png"))[:4]


@pytest.fixture
def plugin_module(tmp_path, monkeypatch):
    """Write the manual's example and the test plugins as the module `house` in the working directory."""
    (tmp_path / "house.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1] + PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rare_word(trained_directory, images, plugin_module):
    """A word that occurs only in the first image's lower-ranked candidates."""
    cutline.caption(images[0], model=trained_directory, rescore="house:Spy")
    (candidates,) = sys.modules.pop("house").Spy.received
    return next(
        word
        for text in candidates.texts
        for word in re.findall(r"\w+", text.lower())
        if word not in RED_CAPTION.lower()
    )


def get_captions(results):
    return [result.caption for result in results]


@pytest.mark.parametrize("model_fixture", ["trained_directory", "tiny_smolvlm"])
def test_selected_caption_maximizes_weighted_score(
    model_fixture, request, language_models, tiny_siglip, images, plugin_module, monkeypatch
):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    model = cutline.load(request.getfixturevalue(model_fixture))
    baseline = model.caption(images, rescore="house:Spy")
    assert get_captions(baseline) == get_captions(model.caption(images, beam=8))
    batch, embedder = sys.modules["house"].Spy.received, TextEmbedder(str(tiny_siglip), None, detect_runtime())
    assert [candidates.picture for candidates in batch] == images and all(
        1 < len(candidates.texts) <= 8 for candidates in batch
    )
    totals = []
    for candidates, features in zip(
        batch, ImageEncoder(EncoderConfig(str(tiny_siglip)), detect_runtime()).encode(images), strict=True
    ):
        text_embeddings, image_embedding = embedder.embed(candidates.texts), features.pooled.astype(np.float32)
        cosines = (
            text_embeddings
            @ image_embedding
            / np.linalg.norm(text_embeddings, axis=1)
            / np.linalg.norm(image_embedding)
        )
        totals.append(np.array(candidates.scores) + 100 * cosines)
    match_options = [f"match.model={tiny_siglip}", "match=100"]
    expected = [candidates.texts[total.argmax()] for candidates, total in zip(batch, totals, strict=True)]
    assert get_captions(model.caption(images, rescore=match_options)) == expected != get_captions(baseline)

    if model_fixture == "trained_directory":  # SmolVLM's random captions exceed these language models' positions.
        for candidates, total in zip(batch, totals, strict=True):
            total += 9 * np.array(compute_reference_scores(language_models["gpt2"], candidates.texts, False))
            total += 7 * np.array(compute_reference_scores(language_models["bert"], candidates.texts, True))
        all_options = [
            *(f"{name}.model={directory}" for name, directory in language_models.items()),
            "gpt2=9",
            "bert=7",
            *match_options,
        ]
        selected = get_captions(model.caption(images, rescore=all_options))
        assert (
            selected
            == [candidates.texts[total.argmax()] for candidates, total in zip(batch, totals, strict=True)]
            != expected
        )
        assert selected[2:3] == get_captions(model.caption(images[2], rescore=all_options))


def test_consensus_prefers_ngrams_of_probable_candidates():
    captions = ["A cat sleeps.", "A dog runs on grass.", "A dog runs on sand.", "The dog runs on grass."]
    uniform, skewed = ConsensusRescorer().score(
        [Candidates(None, None, captions, scores) for scores in ([0, 0, 0, 0], [0, -9, -9, -9])]
    )
    assert (np.argmax(uniform), np.argmin(uniform), np.argmax(skewed)) == (1, 0, 0)
    assert ConsensusRescorer().score([Candidates(None, None, ["a b c d", "A b c d."], [0, -1])]) == [
        pytest.approx([1, 1])
    ]


def test_documented_plugin_runs_from_cli(model, trained_directory, images, rare_word, capsys):
    options = shlex.split(
        re.search(r"cutline caption photos/ (--rescore house.*)", MANUAL)[1].replace("black", rare_word)
    )
    assert app(["caption", str(images[0]), "--model", str(trained_directory), "--json", *options]) == 0
    (row,), (baseline,) = json.loads(capsys.readouterr().out), model.caption(images[0])
    assert baseline.caption == RED_CAPTION and rare_word in row["caption"].lower()
    assert row["confidence"] < baseline.confidence - 0.01


def test_recipe_plugin_is_default_and_requires_trust_code(
    trained_directory, squares_table, images, rare_word, tmp_path
):
    directory = shutil.copytree(trained_directory, tmp_path / "model")
    manifest = json.loads((directory / "cutline.json").read_text())
    manifest["recipe"] |= tomllib.loads(
        re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[-1].replace("black", rare_word)
    )
    (directory / "cutline.json").write_text(json.dumps(manifest))
    for call in (cutline.caption, cutline.evaluate):
        with pytest.raises(CutlineError, match="`trust_code=True`"):
            call(squares_table, model=directory)
    assert "house" not in sys.modules
    assert rare_word in cutline.caption(images[0], model=directory, trust_code=True)[0].caption.lower()
    model = cutline.load(directory, trust_code=True)
    assert (
        get_captions(model.caption(images[0], rescore="none"))
        == get_captions(model.caption(images[0], beam=1))
        == [RED_CAPTION]
    )
    rescored_bleu, baseline_bleu = (
        cutline.evaluate(squares_table, model=directory, trust_code=True, rescore=rescore, metrics="bleu_4").bleu_4
        for rescore in (None, "none")
    )
    assert rescored_bleu < baseline_bleu


def test_resuming_output_requires_same_rescoring(model, images, tmp_path):
    out = tmp_path / "captions.jsonl"
    model.caption(images[:2], out=out, rescore="consensus=2")
    for change in ({"rescore": "consensus=3"}, {"beam": 8}):
        with pytest.raises(CutlineError, match="other settings"):
            model.caption(images, out=out, **change)
    assert model.caption(images, out=out, rescore=["consensus.weight=2"]).earlier == 2


def test_invalid_rescore_options_raise_specific_errors(model, language_models, images, plugin_module):
    expected_errors = {
        "brt": "nearest is bert",
        "bert,none": "none alone",
        "": "none alone",
        "bert=much": "must be a number",
        "bert=nan": "must be a number",
        "bert=-1": "from 0 to 100",
        "bert.wieght=1": "nearest is bert.weight",
        "bert.model": "has no value",
        "bert.model=": "empty model",
        f"bert.model={language_models['gpt2']}": "causal language model. Name it as gpt2.model",
        f"match.model={language_models['bert']}": "must be a siglip model",
        f"gpt2.model={model.name}": "not a language model",
        "house:Missing": "cannot be imported",
        "house:Mentions.color=red": "cannot be constructed",
        "house:Short": "a number for each of its texts",
        "house:Undefined": "neither NaN",
    }
    for rescore, message in expected_errors.items():
        with pytest.raises(CutlineError, match=message):
            model.caption(images, rescore=rescore)
    with pytest.raises(CutlineError, match="nothing to choose from"):
        model.caption(images, rescore="consensus", beam=1)


def test_overriding_model_clears_pinned_revision():
    recipe_config = parse_config(RescoringConfig, {"use": "match", "bert": {"weight": 3, "revision": "abc"}}, "recipe")
    overridden = recipe_config.apply_overrides("bert.model=other")
    assert (overridden.use, overridden.bert.weight, overridden.bert.revision) == (("bert",), 3, None)
    assert recipe_config.apply_overrides("bert").bert == recipe_config.bert


@pytest.mark.parametrize("name", RESCORER_NAMES)
def test_documented_weights_equal_defaults(name):
    weight = re.search(rf"^\| `{name}` \|.*\| ([\d.]+) \|$", MANUAL, re.MULTILINE)[1]
    assert float(weight) == getattr(RescoringConfig(), name.replace("-", "_")).weight
