"""End-to-end tests of the published systems' recipes, on tiny networks."""

import re
import sys
from pathlib import Path

import pytest
import torch

import cutline
from cutline import CutlineError
from cutline.runtime.config import detect_runtime
from cutline.runtime.model_directory import TUNED_ENCODER_PREFIX, ModelDirectory
from cutline.text.paraphrases.augmentation import Paraphraser
from cutline.training import loop
from cutline.training.encoder_tuning import TrainableEncoder, TuningConfig
from cutline.training.recipe import load_recipe
from cutline.training.tasks.captioning.task import CaptioningTask
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from tests.api.test_train import count_correct_captions, read_weights
from tests.tiny_detectors import save_detector

MIN_CORRECT = 6  # Of 8 test images; chance is 1. A randomly initialized CNN does not generalize to all of them.
RECURRENT_SETTINGS = {"decoder.width": 32, "decoder.embedding": 32, "decoder.dropout": 0.1}
TRANSFORMER_SETTINGS = {"decoder.width": 32, "decoder.hidden": 32, "decoder.layers": 1, "decoder.encoder_layers": 1}
RECIPE_SETTINGS = {
    "show-and-tell": RECURRENT_SETTINGS,
    "show-attend-tell": RECURRENT_SETTINGS,
    "hard-attention": RECURRENT_SETTINGS,
    "transformer-by-pixel": TRANSFORMER_SETTINGS,
    "transformer-by-channel": TRANSFORMER_SETTINGS,
    "low-resource": RECURRENT_SETTINGS | {"regions.count": 2, "paraphrases.enabled": False, "rescoring.use": []},
}


@pytest.fixture
def train_recipe(squares_table, tiny_resnet, tmp_path):
    def run_training(recipe="show-attend-tell", overrides=(), epochs=2, out="model"):
        encoder = {"encoder.model": str(tiny_resnet), "encoder.grid": 2, "encoder.size": 0}
        schedule = {
            "training.epochs": epochs,
            "training.learning_rate": 0.01,
            "training.batch": 8,
            "comparison.pictures": 0,
        }
        regularization = {"decoder.word_dropout": 0, "decoder.feature_dropout": 0.1, "decoder.scaling": "each"}
        settings = encoder | schedule | regularization | RECIPE_SETTINGS[recipe] | dict(overrides)
        return cutline.train(squares_table, tmp_path / out, recipe=recipe, set=settings)

    return run_training


@pytest.mark.parametrize("recipe", RECIPE_SETTINGS)
def test_each_recipe_learns_the_collection_and_reloads(train_recipe, squares_table, recipe):
    assert count_correct_captions(train_recipe(recipe, epochs=50).name, squares_table) >= MIN_CORRECT


@pytest.mark.parametrize("name", [name for name in RECIPE_SETTINGS if name != "show-and-tell"])
def test_recipe_at_published_size_trains_for_a_few_steps(name, squares_table, tiny_resnet, tmp_path):
    settings = {"encoder.model": str(tiny_resnet), "encoder.size": 32, "encoder.grid": 2, "vocabulary.min_count": 1}
    settings |= {"training.epochs": 3, "training.learning_rate": 3e-4, "comparison.pictures": 0}
    settings |= {f"decoder.{key}": 0 for key in ("feature_dropout", "cell_dropout", "word_dropout")}
    if name == "show-attend-tell":
        settings |= {"decoder.dropout": 0}
    elif name == "low-resource":
        segmenter = save_detector("detr-panoptic", tmp_path / "segmenter")
        settings |= {"regions.model": segmenter, "regions.threshold": 0}
        settings |= {"paraphrases.enabled": False, "rescoring.use": []}
    elif name.startswith("transformer"):  # At full size, a checkpoint has up to 1 GB.
        settings |= {"decoder.hidden": 16, "decoder.layers": 1, "decoder.encoder_layers": 1}
        settings |= {"decoder.encoder_width": 64} if name.endswith("pixel") else {}
    model = cutline.train(squares_table, tmp_path / "model", recipe=f"{name}-published", set=settings, limit=4)
    first_loss, *_, last_loss = (epoch["losses"]["words"] for epoch in model.training["epochs"])
    assert last_loss < first_loss


@pytest.mark.parametrize("name", [name for name in RECIPE_SETTINGS if name != "show-and-tell"])
def test_attention_recipes_do_not_feed_the_pooled_vector_to_every_step(name):
    assert not any(load_recipe(name + suffix, {})[1].decoder.gist for suffix in ("", "-published"))


def test_published_recipes_default_to_resnet_50_and_low_resource_has_all_components():
    assert {load_recipe(name, {})[1].encoder.model for name in RECIPE_SETTINGS} == {"timm/resnet50_clip.openai"}
    recipe = load_recipe("low-resource", {})[1]
    assert (recipe.decoder.attention, recipe.regions.source, recipe.regions.grid) == ("hard", "clusters", True)
    assert recipe.paraphrases.enabled and recipe.rescoring.use == ("bert",)


@pytest.mark.parametrize("recipe", ["hard-attention", "transformer-by-pixel"])
def test_cropped_regions_and_the_alpha_loss_work_with_each_decoder_family(train_recipe, squares_table, recipe):
    regions = {"regions.source": "clusters", "regions.count": 2, "regions.grid": False, "regions.features": "cropped"}
    model = train_recipe(recipe, regions | {"training.alpha": 1}, epochs=15)  # An untrained model only repeats a word.
    assert model.training["epochs"][0]["losses"]["alpha"] > 0
    assert all(result.caption for result in model.caption(squares_table, split="test"))


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("show-and-tell", {"regions.source": "clusters"}, "without attention cannot use regions"),
        ("show-and-tell", {"training.alpha": 1}, "alpha needs attention"),
        ("transformer-by-channel", {"regions.source": "clusters"}, "needs the grid and cannot use regions"),
        ("transformer-by-channel", {"decoder.positions": "sinusoidal"}, "cannot be sinusoidal"),
        ("transformer-by-pixel", {"decoder.encoder_width": 64, "decoder.gist": True}, "encoder_width needs gist=false"),
        ("transformer-by-pixel", {"decoder.token_scale": 0}, "token_scale must be above 0"),
        ("transformer-by-pixel", {"decoder.channel_embeddings": True}, "channel_embeddings needs channels"),
        ("low-resource", {"regions.features": "cropped", "tuning.epochs": 1}, "cannot be fine-tuned on cropped"),
        ("hard-attention", {"decoder.atention": "soft"}, "The nearest is decoder.attention"),
        ("hard-attention", {"decoder.heads": 2}, "decoder.heads is for another decoder.kind"),
        ("hard-attention", {"decoder.attention": "firm"}, "must be one of none, soft, hard"),
        ("hard-attention", {"decoder.kind": "lsmt"}, "decoder.kind must be transformer, lstm"),
        ("hard-attention", {"rescoring.use": "bret"}, "The nearest is bert"),
        ("hard-attention", {"vocabulary.vectors": "absent.txt"}, "absent.txt"),
    ],
)
def test_invalid_settings_are_rejected_before_encoding(train_recipe, tmp_path, monkeypatch, recipe, overrides, message):
    monkeypatch.delattr(ImageEncoder, "encode")
    with pytest.raises(CutlineError, match=message):
        train_recipe(recipe, overrides)
    assert not (tmp_path / "model").exists()


def test_changing_the_decoder_family_discards_the_decoder_table():
    decoders = [
        load_recipe(name, {"decoder.kind": "gru"})[1].decoder for name in ("transformer-by-pixel", "show-and-tell")
    ]
    assert [(decoder.kind, decoder.layers) for decoder in decoders] == [("gru", 1), ("gru", 2)]


def test_mismatch_error_names_the_changed_setting(train_recipe):
    train_recipe()
    with pytest.raises(CutlineError, match=r"other settings \(training.epochs=2\)"):
        train_recipe(epochs=3)


def test_rare_words_are_never_generated(train_recipe, squares_table):
    captions = train_recipe(overrides={"vocabulary.min_count": 9}, epochs=10).caption(squares_table, split="test")
    assert not re.search("unknown|red|green|blue|yellow", " ".join(map(str, captions)))


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_word_vectors_initialize_the_embeddings_and_can_be_frozen(train_recipe, tmp_path, tune_vectors):
    (tmp_path / "vectors.txt").write_text("red 1 0\ngreen 1 0\nblue 0 1\n")
    model = train_recipe(
        overrides={"vocabulary.vectors": tmp_path / "vectors.txt", "vocabulary.tune_vectors": tune_vectors}
    )
    saved = ModelDirectory.open(Path(model.name))
    red, green, blue = (saved.weights["words"][saved.tokenizer.token_to_id(f"▁{w}")] for w in ("red", "green", "blue"))
    assert torch.equal(red, green) != tune_vectors
    assert (red - green).norm() < (red - blue).norm() / 2


def test_only_training_captions_are_paraphrased(train_recipe, squares_table, monkeypatch):
    paraphrased_texts = []
    monkeypatch.setattr(Paraphraser, "__init__", lambda self, config, runtime: setattr(self, "config", config))
    monkeypatch.setattr(
        Paraphraser, "__call__", lambda _, texts: paraphrased_texts.extend(texts) or [f"See {t}" for t in texts]
    )
    model = train_recipe(overrides={"paraphrases.enabled": True})
    assert len(paraphrased_texts) == model.training["train_captions"] == 32
    assert ModelDirectory.open(Path(model.name)).tokenizer.token_to_id("▁See")


def test_fine_tuning_keeps_batch_norms_and_early_layers_frozen(tiny_resnet):
    encoder = ImageEncoder(EncoderConfig(str(tiny_resnet)), detect_runtime())
    trainable = TrainableEncoder(encoder, TuningConfig(epochs=1, share=0.3))
    assert len(trainable.weights) == 2
    assert all("stages.1" in name and "convolution" in name for name in trainable.weights)
    assert not any(module.training for module in trainable._network.modules())


@pytest.fixture
def prefer_fine_tuned_epochs(monkeypatch):
    """Give fine-tuning epochs the highest validation score, so that the last one is selected."""
    validate = CaptioningTask._validate
    monkeypatch.setattr(CaptioningTask, "_validate", lambda self, encoder: 0 * validate(self, encoder) + bool(encoder))


def test_fine_tuned_encoder_is_saved_and_has_separate_features(
    train_recipe, squares_table, tiny_resnet, prefer_fine_tuned_epochs
):
    tuning = {"tuning.epochs": 2, "tuning.learning_rate": 0.003, "regions.source": "clusters", "regions.count": 2}
    model = train_recipe(overrides=tuning, epochs=50)
    assert model.training["best_epoch"] == 52 and count_correct_captions(model.name, squares_table) >= MIN_CORRECT
    images = [squares_table.parent / "001.png"]
    frozen_encoder = ImageEncoder(EncoderConfig(str(tiny_resnet), grid=2), detect_runtime())
    tuned_features = next(model.backend.encoder.grid_encoder.encode(images))
    frozen_features = next(frozen_encoder.encode(images))
    assert abs(tuned_features.tokens - frozen_features.tokens).max() > 0.05


def test_fine_tuning_without_an_improvement_is_discarded(train_recipe, monkeypatch):
    monkeypatch.setattr(CaptioningTask, "_validate", lambda self, encoder: float(not encoder))
    saved = ModelDirectory.open(Path(train_recipe(overrides={"tuning.epochs": 1}).name))
    assert saved.training["best_epoch"] == 2
    assert not any(name.startswith(TUNED_ENCODER_PREFIX) for name in saved.weights)


@pytest.mark.parametrize("step", [9, 11])
def test_run_resumes_at_the_start_and_in_the_middle_of_the_second_phase(
    train_recipe, tmp_path, monkeypatch, prefer_fine_tuned_epochs, step
):
    train_recipe("hard-attention", {"tuning.epochs": 1}, out="uninterrupted")
    step_optimizer, calls = loop._step_optimizer, []

    def step_with_interrupt(*arguments):
        calls.append(1)
        if len(calls) == step:
            raise KeyboardInterrupt
        return step_optimizer(*arguments)

    monkeypatch.setattr(loop, "_step_optimizer", step_with_interrupt)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_recipe("hard-attention", {"tuning.epochs": 1})
    train_recipe("hard-attention", {"tuning.epochs": 1})
    assert read_weights(tmp_path / "model") == read_weights(tmp_path / "uninterrupted") and len(calls) == 13


def test_documented_plugin_decoder_passes_the_checks_trains_and_requires_trust_code(
    squares_table, tiny_resnet, tmp_path, monkeypatch
):
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (tmp_path / "my_decoder.py").write_text(re.search(r"```python\n(# my_decoder\.py.*?)```", manual, re.S)[1])
    (tmp_path / "custom.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.S)[1])
    monkeypatch.chdir(tmp_path)
    cutline.check_decoder("my_decoder:Gated")
    overrides = {"encoder.model": str(tiny_resnet), "training.epochs": 40, "training.learning_rate": 0.01}
    overrides["comparison.pictures"] = 0
    assert (
        count_correct_captions(
            cutline.train(squares_table, "model", recipe="custom.toml", set=overrides), squares_table
        )
        >= MIN_CORRECT
    )
    monkeypatch.delitem(sys.modules, "my_decoder")
    with pytest.raises(CutlineError, match=r"my_decoder:Gated.*`trust_code=True`"):
        cutline.load("model")
    assert "my_decoder" not in sys.modules
    assert count_correct_captions(cutline.load("model", trust_code=True), squares_table) >= MIN_CORRECT
