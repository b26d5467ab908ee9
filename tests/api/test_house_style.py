"""`adapt`, `auto`, pseudo-labeling, self-critical training and confidence, on tiny networks."""

import random
import re
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.api.options import GenerationOptions
from cutline.api.train.comparison import format_comparison
from cutline.api.train.examples import Teacher, create_examples
from cutline.datasets.read import read_dataset
from cutline.generation.beam_search import Hypothesis, run_beam_search
from cutline.generation.captioner import create_trained_captioner
from cutline.generation.config import DecodingConfig
from cutline.generation.rescoring.config import RescoringConfig
from cutline.generation.smolvlm import load_smolvlm_encoder
from cutline.models.smolvlm.lora import LoraDecoder, merge_lora_weights
from cutline.models.smolvlm.model import SmolVLM, load_llama
from cutline.runtime.config import detect_runtime
from cutline.runtime.executor import IN_PROCESS
from cutline.runtime.model_directory import ModelDirectory
from cutline.text.vocabulary import VocabularyConfig, train_tokenizer
from cutline.training.auto_recipe import choose_recipe
from cutline.training.recipe import load_job, load_recipe
from cutline.training.tasks.captioning.self_critical import SelfCriticalConfig, SelfCriticalObjective
from cutline.vision.features import FeatureBatch
from tests import tiny
from tests.api.test_train import count_correct_captions, install_step_hook, raise_interrupt, read_weights  # noqa: F401 (a fixture)


@pytest.fixture
def lora_settings(tiny_smolvlm):
    return {
        "base.model": str(tiny_smolvlm),
        "base.prompt": "A",
        "training.learning_rate": 0.01,
        "comparison.pictures": 0,
        "rescoring.use": [],
    }


@torch.no_grad()
def test_packed_training_log_probs_equal_beam_search_scores_with_merged_lora(tiny_smolvlm, squares_table, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    encoder = load_smolvlm_encoder(str(tiny_smolvlm), None, detect_runtime())
    features = FeatureBatch.from_features(list(encoder.encode([squares_table.parent / "001.png"])))
    repository = encoder.grid_encoder.backbone.repository
    unmerged, merged = (SmolVLM(repository, load_llama(repository, encoder.grid_encoder.runtime)) for _ in range(2))
    decoder = LoraDecoder(unmerged.create_decoder("A dog."), rank=2, layer_count=2)
    for weight in decoder.parameters():
        weight.normal_(std=0.2)
    config, processors = (
        DecodingConfig(beam=2, length_penalty=0, max_tokens=4),
        [lambda _, p: p[..., :5].fill_(-torch.inf)],
    )
    base_hypotheses = run_beam_search(merged.create_decoder("A dog."), features, config, processors)[0]
    merge_lora_weights(merged.network, decoder.state_dict())
    first, second = run_beam_search(merged.create_decoder("A dog."), features, config, processors)[0]
    log_probs = decoder(features, torch.tensor([[0, *first.tokens, 0, *second.tokens]])).logits[0].log_softmax(-1)
    for start, hypothesis in ((0, first), (5, second)):
        assert log_probs[range(start, start + 4), hypothesis.tokens].sum().item() == pytest.approx(
            hypothesis.score, abs=1e-3
        )
    assert first.score != pytest.approx(base_hypotheses[0].score, abs=0.01)


def test_lora_learns_the_collection_and_saves_no_base_weights(lora_settings, tmp_path):
    table = tiny.create_collection(tmp_path / "data", caption_template="{colour} {ground}")
    model = cutline.train(table, tmp_path / "model", set=lora_settings | {"training.epochs": 30})
    saved = ModelDirectory.open(tmp_path / "model")
    assert model.training["recipe"] == "adapt"
    assert cutline.evaluate(table, model=tmp_path / "model", split="train", metrics="rouge_l").rouge_l > 99.9
    assert saved.tokenizer is None and all(name.startswith(("adapters.", "familiarity/")) for name in saved.weights)
    assert saved.recipe["base"]["revision"]


def test_lora_run_resumes_before_its_self_critical_phase(lora_settings, squares_table, tmp_path, install_step_hook):  # noqa: F811
    settings = lora_settings | {"training.epochs": 1, "self_critical.epochs": 1, "training.batch": 16}
    cutline.train(squares_table, tmp_path / "uninterrupted", set=settings)
    install_step_hook(2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cutline.train(squares_table, tmp_path / "resumed", set=settings)
    cutline.train(squares_table, tmp_path / "resumed", set=settings)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "uninterrupted")


def generate_varied_captions(words, image_count=80):
    rng = random.Random(0)
    return [
        ["the " + " ".join(rng.choice(words) + rng.choice("abcdefgh") for _ in range(8))] for _ in range(image_count)
    ]


@pytest.mark.parametrize(
    ("texts", "settings", "pseudo_label_count", "expected"),
    [
        (
            generate_varied_captions(["dog", "man", "ball"]),
            {},
            0,
            "adapt, because only .*% of the captions' word pairs",
        ),
        ([[f"{n % 4} planes are parked here"] for n in range(80)], {}, 0, "fast, because 100% of"),
        (generate_varied_captions(["dog", "man", "ball"], 3000), {}, 0, "fast, because 3,000 images"),
        (
            generate_varied_captions(["dog", "man", "ball"]),
            {"decoder.layers": 2},
            0,
            "fast, because only this recipe has the given settings",
        ),
        (generate_varied_captions(["dog", "man", "ball"]), {}, 500, "student, because a teacher"),
        (generate_varied_captions(["dog", "man", "ball"]), {"encoder.model": "own"}, 500, "fast, because a teacher"),
        ([[f"{n % 4} planes are parked here"] for n in range(80)], {}, 500, "fast, because a teacher"),
        ([[f"Ein Hund {n} läuft über die Wiese {n}"] for n in range(80)], {}, 500, "fast, because a teacher"),
    ],
)
def test_auto_reports_the_recipe_the_reason_and_the_duration(texts, settings, pseudo_label_count, expected):
    name, message = choose_recipe(texts, settings, pseudo_label_count)
    assert expected.startswith(name) and re.match(rf"Recipe {expected}.*Expect about .*minute", message)


def test_comparison_includes_the_default_model_and_the_nearest_neighbor(
    squares_table, tiny_settings, tiny_smolvlm, tmp_path
):
    settings = tiny_settings | {"comparison.pictures": 6, "comparison.model": str(tiny_smolvlm), "training.epochs": 1}
    comparison = cutline.train(squares_table, tmp_path, set=settings).training["comparison"]
    cider = {name: scores["cider"] for name, scores in comparison["scores"].items()}
    assert comparison["pictures"] == 6 and cider["neighbour"] > max(cider["trained"], cider["general"])
    assert "scored no higher than the nearest neighbor" in format_comparison(comparison)
    comparison["scores"]["trained"]["cider"] = 2000
    assert "scored no higher" not in format_comparison(comparison)


def test_baseline_that_fails_to_load_is_omitted_from_the_comparison(squares_table, tiny_settings, tmp_path):
    settings = tiny_settings | {"comparison.pictures": 6, "comparison.model": "./absent", "training.epochs": 1}
    comparison = cutline.train(squares_table, tmp_path, set=settings).training["comparison"]
    assert set(comparison["scores"]) == {"trained", "neighbour"}


def test_pseudo_labels_supplement_few_labels_and_exclude_held_out_images(
    trained_directory, squares_table, tiny_settings, tmp_path
):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    header, *rows = tiny.read_table(table)
    shutil.copy(table.parent / "009.png", table.parent / "copy-of-test.png")
    rows = [row if index < 18 else [row[0], "", ""] for index, row in enumerate(rows)]
    tiny.write_table(table, [header, *rows, ["copy-of-test.png", "", ""]])
    model = cutline.train(table, tmp_path / "model", set=tiny_settings, teacher=trained_directory)
    record = model.training
    assert (record["train_pictures"], record["taught_pictures"], record["val_pictures"]) == (2, 30, 8)
    assert count_correct_captions(model, squares_table) == 8
    assert "model-labelled" in (tmp_path / "model" / "README.md").read_text()


def test_a_student_is_a_fast_model_that_rescores_its_captions(
    trained_directory, squares_table, tiny_settings, tiny_siglip, tmp_path
):
    assert replace(load_recipe("student", {})[1], rescoring=RescoringConfig()) == load_recipe("fast", {})[1]
    settings = tiny_settings | {"rescoring.match.model": str(tiny_siglip), "training.epochs": 1}
    model = cutline.train(squares_table, tmp_path, recipe="student", limit=6, teacher=trained_directory, set=settings)
    assert len(model.create_generator().rescorers.settings) == 2
    assert not model.create_generator(GenerationOptions(rescore="none")).rescorers


def test_default_blending_depends_only_on_human_captions(trained_directory, squares_table, tiny_settings, tmp_path):
    header, *rows = tiny.read_table(squares_table)
    rows = [[squares_table.parent / name, f"{text} {name} {n}", split] for name, text, split in rows for n in range(3)]
    table = tiny.write_table(tmp_path / "three.csv", [header, *rows])
    cutline.train(
        table, tmp_path / "model", limit=6, teacher=trained_directory, set=tiny_settings | {"training.epochs": 1}
    )
    assert ModelDirectory.open(tmp_path / "model").recipe["decoder"]["blending"] == 0.2


@pytest.mark.parametrize(("teacher_task", "expected_count"), [("adapt", 3), ("caption", 1)])
def test_only_an_adapted_teachers_other_candidates_are_labels(
    teacher_task, expected_count, trained_directory, squares_table, tiny_settings
):
    model = cutline.load(trained_directory)
    model.backend.training = {"asked": {"task": teacher_task}}
    examples = create_examples(read_dataset(squares_table).samples[:1], {})
    job, options = load_job("fast", tiny_settings, model.runtime), GenerationOptions(beam=3)
    (row,) = model.create_generator(options).generate_captions([examples[0].sample])
    for _ in range(2):  # The second call reads the cache.
        (example,) = Teacher(model, options).generate_pseudo_labels(job, examples, {}, IN_PROCESS)
        assert example.sample.texts == (row.caption, *row.alternatives)[:expected_count]
        assert len(example.sample.texts) == expected_count


def test_teacher_without_unlabeled_images_is_rejected(trained_directory, squares_table, tiny_settings, tmp_path):
    with pytest.raises(CutlineError, match="nothing to caption"):
        cutline.train(squares_table, tmp_path, set=tiny_settings, teacher=trained_directory)


def test_dangling_or_truncated_captions_get_no_reward():
    references = [["A dog runs with a ball.", "A dog with a toy."], ["A man sits on a bench."], ["Vitamin A"]]
    tokenizer = train_tokenizer([text for texts in references for text in texts], VocabularyConfig(min_count=1))
    objective = SelfCriticalObjective(
        create_trained_captioner(None, tokenizer, DecodingConfig()), SelfCriticalConfig(), references
    )

    def compute_rewards(texts, *samples):
        hypotheses = [Hypothesis(tokenizer.encode(text).ids, is_finished, 0, [0]) for text, is_finished in samples]
        return objective.compute_rewards([hypotheses], [texts])[0].tolist()

    samples = ("A dog runs with a ball", True), ("A dog runs", True), ("A dog runs with a", True), ("A dog runs", False)
    complete_reward, short_reward, *incomplete_rewards = compute_rewards(references[0], *samples)
    assert complete_reward > short_reward > 0 and incomplete_rewards == [0, 0]
    assert compute_rewards(references[2], ("Vitamin A", True))[0] > 0


def test_self_critical_training_raises_cider(squares_table, tiny_settings, tmp_path):
    settings = tiny_settings | {"training.epochs": 6, "self_critical.epochs": 30, "self_critical.learning_rate": 0.003}
    epochs = cutline.train(squares_table, tmp_path, set=settings).training["epochs"]
    assert set(epochs[-1]["losses"]) == {"self-critical"} and epochs[-1]["score"] > epochs[5]["score"] + 50


def test_out_of_distribution_image_has_low_confidence_and_is_held_back(trained_directory, squares_table, tmp_path):
    magenta = Image.new("RGB", (48, 48), (255, 0, 255))
    magenta.paste((230, 0, 230), (0, 0, 8, 8))
    magenta.save(outlier_path := tmp_path / "outlier.png")
    images = [squares_table.parent / "009.png", outlier_path]
    inlier, outlier = cutline.caption(images, model=trained_directory)
    assert outlier.confidence < 0.1 < 0.5 < inlier.confidence and outlier.doubt == "unfamiliar" != inlier.doubt
    results = cutline.caption(images, model=trained_directory, min_confidence=0.3, out=tmp_path / "out.csv")
    assert [result.image for result in results] == [inlier.image] and [r.image for r in results.held_back] == [
        outlier.image
    ]
    assert len(tiny.read_table(tmp_path / "out.csv")) == 2
    with pytest.raises(CutlineError, match="changed: `min_confidence`"):
        cutline.caption(images, model=trained_directory, min_confidence=0.99, out=tmp_path / "out.csv")
