import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import cutline
from cutline import CutlineError
from cutline.annotators.keywords import KeywordAnnotator
from cutline.api.evaluate import retrieval
from cutline.cli.main import main
from cutline.media.images import PictureError
from cutline.models.adaribert.model import AdariBertModel, MaskFiller
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.config import detect_runtime
from cutline.training import loop
from cutline.training.tasks.adaribert import task as adaribert_task
from tests import tiny
from tests.searching import copy_images
from tests.tiny_adaribert import create_adaribert_settings, train_adaribert
from tests.tiny_language import save_language_model

RED_ON_WHITE = [f"{1 + 8 * copy:03}.png" for copy in range(6)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = train_adaribert(tmp_path_factory.mktemp("adaribert"))
    shutil.rmtree(directory.parent / "bert")  # The saved model must not depend on the base model.
    return directory


@pytest.fixture(scope="module")
def short_settings(tmp_path_factory):
    return create_adaribert_settings(tmp_path_factory.mktemp("bases")) | {"training.epochs": 2, "training.batch": 8}


def train_model(data, directory, settings):
    return cutline.train(data, directory, recipe="adaribert", set=settings)


def test_adaribert_learns_alignment_and_predicts_masked_words_from_the_image(model, squares_table):
    scores = cutline.evaluate(squares_table, model=model, split="all")
    assert min(scores.alignment, scores.i2t_r1, scores.i2i_r1) > 85
    assert scores.masked_adjectives > 85 > 45 > scores.masked_adjectives_shuffled
    assert f"{scores.alignment:.1f}" in str(scores)
    assert "tuned and included" in (model / "README.md").read_text()


def test_evaluation_rejects_too_many_pairs(model, squares_table, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_ADARIBERT_PAIRS", 60)
    with pytest.raises(CutlineError, match="`limit="):
        cutline.evaluate(squares_table, model=model)


def test_attention_is_per_word_and_the_score_identifies_the_matching_text(model, squares_table):
    adaribert, image = AdariBertModel(model, detect_runtime()), squares_table.parent / RED_ON_WHITE[0]
    attention = adaribert.compute_attention(image, "A red square on white.")
    assert attention.words == ["A", "red", "square", "on", "white", "."]
    assert attention.is_adjective == [False, True, False, False, True, False]
    assert attention.boxes[1].tolist() == [0.5, 0, 1, 0.5]
    assert (attention.to_patches.shape, attention.to_words.shape) == ((2, 4, 6, 4), (2, 4, 6, 6))
    assert (attention.to_patches.sum(-1) + attention.to_words.sum(-1)).max() <= 1.0001
    assert attention.score > 0.5 > adaribert.compute_attention(str(image), "A blue square on black.").score
    for arguments, message in (((image, " "), "no words"), ((squares_table, "red"), "captions.csv")):
        with pytest.raises(CutlineError, match=message):
            adaribert.compute_attention(*arguments)


def test_keywords_must_be_more_probable_than_for_the_reference_images(short_settings, tmp_path):
    squares, model = tiny.create_collection(tmp_path / "data", caption_template="{colour}"), tmp_path / "model"
    train_model(squares, model, short_settings | {"training.epochs": 12, "masking.adjectives": 0.8})
    images = [squares.parent / "001.png", squares.parent / "006.png", squares]
    red, blue, error = KeywordAnnotator([*tiny.COLORS, "dog puppy"], model, detect_runtime()).select_keywords(images)
    assert [keyword.word for keyword in (*red, *blue)] == ["red", "blue"]
    assert isinstance(error, PictureError)
    adaribert = AdariBertModel(model, detect_runtime())
    adaribert.reference_features = [adaribert.encode_image(images[0]).tokens]
    assert MaskFiller(adaribert, list(tiny.COLORS)).score_words(adaribert.reference_features[0]).max() == -np.inf


def test_reranking_improves_the_rank_of_matching_images(model, squares_table, tiny_siglip, tmp_path, capsys):
    def get_mean_rank(hits):
        return np.mean([[hit["image"] for hit in hits].index(name) for name in RED_ON_WHITE])

    directory = copy_images(squares_table, tmp_path / "images")
    command = ["search", str(directory), "A red square on white.", "--model", str(tiny_siglip), "--nearest"]
    results = []
    for options in (["--top", "48"], ["--top", "48", "--rerank", str(model)], ["--top", "3", "--rerank", str(model)]):
        assert main([*command, "--json", *options]) == 0
        results.append(json.loads(capsys.readouterr().out))
    baseline, reranked, top_three = results
    assert get_mean_rank(reranked) < get_mean_rank(baseline)
    assert top_three == reranked[:3]
    library = cutline.Library(squares_table.parent, model=tiny_siglip, rerank=model)
    similar_hits = library.search(like="001.png", top=48).to_json()
    assert get_mean_rank(similar_hits) < get_mean_rank(
        cutline.search(squares_table.parent, like="001.png", model=tiny_siglip, top=48).to_json()
    )
    with pytest.raises(CutlineError, match="Lower `top`"):
        library.search("red", top=5001)
    with pytest.raises(CutlineError, match="`recipe='adaribert'`"):
        cutline.search(squares_table.parent, "red", model=tiny_siglip, rerank=tiny_siglip)


def test_detecting_an_adaribert_directory_imports_no_torch(model):
    script = "import sys, cutline.annotators.keywords as k"
    script += "; print(k.is_adaribert_model(sys.argv[1]), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, model], text=True).split() == ["True", "False"]


def test_resumed_equals_uninterrupted_with_the_same_image_only_steps(
    squares_table, short_settings, tmp_path, monkeypatch
):
    settings, compute_losses, steps = (
        short_settings | {"tasks.image_only_every": 3},
        adaribert_task.compute_adaribert_losses,
        [],
    )

    def record_step(*arguments):
        if len(steps) == 8 + 4:
            steps.append("stop")
            raise KeyboardInterrupt
        steps.append("alignment" not in (step_losses := compute_losses(*arguments)))
        return step_losses

    monkeypatch.setattr(adaribert_task, "compute_adaribert_losses", record_step)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    train_model(squares_table, tmp_path / "whole", settings)
    with pytest.raises(KeyboardInterrupt):
        train_model(squares_table, tmp_path / "resumed", settings)
    train_model(squares_table, tmp_path / "resumed", settings)
    assert (
        AdariBertModel(tmp_path / "resumed", detect_runtime()).fingerprint
        == AdariBertModel(tmp_path / "whole", detect_runtime()).fingerprint
    )
    steps.remove("stop")
    assert steps == [step % 3 == 0 for step in range(1, 9)] * 2


def test_the_published_recipe_trains_on_cropped_patches(
    squares_table, short_settings, tiny_resnet, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp16")  # In PyTorch, so that nothing is compiled.
    settings = {"bert.model": short_settings["bert.model"], "encoder.model": tiny_resnet, "training.epochs": 1}
    settings |= {"patches.source": "random", "patches.count": 3}
    result = cutline.train(squares_table, tmp_path, recipe="adaribert-published", set=settings)
    assert set(result.training["epochs"][0]["losses"]) == {"words", "patches", "alignment"}
    attention = AdariBertModel(tmp_path, detect_runtime()).compute_attention(squares_table.parent / "001.png", "red")
    assert attention.to_patches.shape == (2, 4, 1, 3)


def test_a_fine_tuned_dual_encoder_supplies_the_features_and_must_not_change(
    squares_table, short_settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp16")
    base = {"encoder.model": short_settings["encoder.model"], "encoder.grid": 2}
    tuning = {"training.learning_rate": 0.01, "tuning.epochs": 2, "tuning.learning_rate": 0.001}
    cutline.train(squares_table, tmp_path / "match", recipe="match", set=base | tuning)
    train_model(squares_table, tmp_path / "model", short_settings | {"encoder.model": tmp_path / "match"})
    image = squares_table.parent / "001.png"
    (tuned,) = DualEncoder(tmp_path / "match", detect_runtime()).embedder.encode([image])
    assert np.array_equal(AdariBertModel(tmp_path / "model", detect_runtime()).encode_image(image).tokens, tuned.tokens)
    cutline.train(
        squares_table, tmp_path / "match", recipe="match", set=base | {"training.learning_rate": 0.02}, overwrite=True
    )
    with pytest.raises(CutlineError, match="not those that this model was trained on"):
        AdariBertModel(tmp_path / "model", detect_runtime())


def test_the_sentence_filter_applies_to_training_texts_only(short_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp16")
    data = tiny.create_collection(tmp_path / "data", 3, "A {colour} square. On {ground}.")
    datasets, original_init = [], adaribert_task.AdariBertTask.__init__
    monkeypatch.setattr(
        adaribert_task.AdariBertTask,
        "__init__",
        lambda *arguments: datasets.extend(arguments[-2:]) or original_init(*arguments),
    )
    filter_settings = {"sentence_filter.model": short_settings["encoder.model"], "sentence_filter.threshold": 1}
    train_model(data, tmp_path / "model", short_settings | filter_settings | {"sentence_filter.enabled": True})
    assert [min(example.sample.texts[0].count(".") for example in examples) for examples in datasets] == [1, 2]


def test_invalid_training_configurations_are_rejected(squares_table, short_settings, tmp_path):
    identical_captions = tiny.create_collection(tmp_path / "same", 3, "A square.")
    for data, change, message in (
        (squares_table, {"bert.model": save_language_model(tmp_path / "gpt2", "gpt2")}, "not built as BERT"),
        (squares_table, {"bert.joint_layers": 3}, "has 2 layers"),
        (identical_captions, {}, "no wrong pair"),
    ):
        with pytest.raises(CutlineError, match=message):
            train_model(data, tmp_path / "model", short_settings | change)
        assert not (tmp_path / "model").exists()
