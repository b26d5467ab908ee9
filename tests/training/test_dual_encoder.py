import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import cutline
from cutline import CutlineError
from cutline.annotators.keywords import KeywordAnnotator
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.media.images import PictureError, compute_content_key
from cutline.models.dual_encoder.model import DualEncoder, is_dual_encoder
from cutline.runtime.config import detect_runtime
from cutline.runtime.executor import IN_PROCESS
from cutline.training.job import Example
from cutline.training.recipe import load_job
from cutline.training.tasks.dual_encoder import projections
from cutline.training.tasks.dual_encoder.projections import ContrastiveBatch, ProjectionPair
from tests import tiny
from tests.searching import TRAINING_SETTINGS, copy_images, count_encodings


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return tiny.create_collection(tmp_path_factory.mktemp("squares"), caption_template="{colour} {ground}")


@pytest.fixture(scope="module")
def settings(tiny_siglip):
    return {"encoder.model": str(tiny_siglip), **TRAINING_SETTINGS}


@pytest.fixture(scope="module")
def trained_model(table, settings, tmp_path_factory):
    return cutline.train(table, tmp_path_factory.mktemp("match"), recipe="match", set=settings)


def test_training_learns_the_texts_of_the_collection(trained_model, table, tiny_siglip, tmp_path):
    baseline = cutline.evaluate(table, model=tiny_siglip)
    scores = cutline.evaluate(table, model=trained_model.name, out=tmp_path / "scores.json")
    assert max(baseline.i2t_r1, baseline.t2i_r1) <= 50 and min(scores.i2t_r1, scores.t2i_r1) >= 75
    assert (scores.images, scores.texts) == (8, 8) and "text to image" in str(scores)
    assert json.loads((tmp_path / "scores.json").read_text()) == scores.to_json()
    assert is_dual_encoder(trained_model.name) and not is_dual_encoder(tiny_siglip)


def test_search_reuses_cached_features_and_does_not_import_torch(trained_model, table, tiny_siglip, tmp_path):
    directory = copy_images(table, tmp_path / "images")
    cutline.search(directory, "red white", model=tiny_siglip)
    with count_encodings() as encoded:
        hits = cutline.search(directory, "red white", model=trained_model.name, top=4)
    texts = {name: text for name, text, _ in tiny.read_table(table)}
    assert not encoded and [texts[hit.image] for hit in hits] == ["red white"] * 4
    if DualEncoder(tiny_siglip, detect_runtime()).embedder.runtime.engine == "openvino":
        arguments = ["search", directory, "red white", "--model", trained_model.name, "--top=4", "--json"]
        process = subprocess.run([sys.executable, "-X", "importtime", "-m", "cutline", *arguments], capture_output=True)
        imported = {line.rpartition(b"|")[2].strip() for line in process.stderr.splitlines()}
        assert json.loads(process.stdout) == hits.to_json() and not {b"torch", b"transformers"} & imported


def test_base_model_is_kept_without_an_improvement(table, settings, tiny_siglip, tmp_path):
    header, *rows = tiny.read_table(table)
    ambiguous_rows = [(name, "red white" if split == "val" else text, split) for name, text, split in rows]
    data = tiny.write_table(tmp_path / "table.csv", [header, *ambiguous_rows])
    options = {"recipe": "match", "set": settings | {"training.epochs": 5}, "images": table.parent}
    model = cutline.train(data, tmp_path / "model", **options)
    assert not model.training["validation"]["adapted"]
    expected_hits = cutline.search(table.parent, "red", model=tiny_siglip)
    assert cutline.search(table.parent, "red", model=model.name) == expected_hits


def test_equal_texts_and_texts_of_the_same_group_are_not_negatives(table, tiny_siglip):
    def compute_loss(batch, **overrides):
        examples = [Example(replace(s, **overrides), compute_content_key(s.image)) for s in read_dataset(table).samples]
        pooled = dict.fromkeys((example.key for example in examples), np.ones(64, np.float32))
        return ProjectionPair(examples, pooled, embedder, 20).compute_losses(batch)["i2t"].item()

    embedder = DualEncoder(tiny_siglip, detect_runtime()).embedder
    assert (
        compute_loss(ContrastiveBatch([0, 8, 16]))
        == 0
        == compute_loss(ContrastiveBatch([0, 1, 2], [3]), group="one article")
    )
    assert compute_loss(ContrastiveBatch([0, 1, 2])) > 0.5
    assert compute_loss(ContrastiveBatch([0], [1, 8])) > 0 == compute_loss(ContrastiveBatch([0], [8]))


def test_refit_trains_on_the_validation_images_and_evaluate_reports_it(table, settings, tmp_path, capsys):
    header, *rows = tiny.read_table(table)
    # This class of image occurs only in the validation split.
    rows = [row for row in rows if (row[1], row[2]) != ("red white", "train")]
    data = tiny.write_table(tmp_path / "table.csv", [header, *rows])
    scores = {}
    for refit in (False, True):
        overrides = settings | {"matching.refit": refit}
        model = cutline.train(data, tmp_path / str(refit), recipe="match", set=overrides, images=table.parent)
        result = cutline.evaluate(data, model=model.name, split="val", images=table.parent)
        assert ("inflates" in capsys.readouterr().err) == refit
        scores[refit] = (model.training["validation"]["i2t_r1"], result.i2t_r1)
    assert scores[False][0] == scores[False][1] == scores[True][0] < scores[True][1] == 100


def test_sentence_filter_removes_unrelated_sentences_from_training(trained_model, table, settings, tmp_path):
    header, *rows = tiny.read_table(table)
    mixed = [(name, f"{text}. {rows[(n + 3) % 8][1]}.", split) for n, (name, text, split) in enumerate(rows)]
    data = tiny.write_table(tmp_path / "table.csv", [header, *mixed])
    examples = [
        Example(s, compute_content_key(s.image)) for s in read_dataset(data, DataOptions(images=table.parent)).samples
    ]
    job = load_job(
        "match",
        settings | {"sentence_filter.enabled": True, "sentence_filter.model": trained_model.name},
        detect_runtime(),
    )
    list(job.precompute_features(examples, IN_PROCESS))
    for pair in job.create_task(examples[8:], examples[:8]).network["maps"]:
        assert all(len(example.sample.texts[0].split()) == 2 for example in pair.examples)


def test_fine_tuned_encoder_is_saved_and_has_a_separate_index(table, settings, tiny_siglip, tmp_path):
    # The projections are effectively frozen, so any improvement comes from the encoder.
    overrides = {"training.epochs": 1, "training.learning_rate": 1e-9, "tuning.decoder_learning_rate": 1e-9}
    overrides |= {"tuning.epochs": 40, "tuning.learning_rate": 3e-3}
    model = cutline.train(table, tmp_path, recipe="match", set=settings | overrides)
    fine_tuned, baseline = DualEncoder(model.name, detect_runtime()), DualEncoder(tiny_siglip, detect_runtime())
    assert model.training["validation"]["tuned"] and fine_tuned.embedder.store.key != baseline.embedder.store.key
    assert cutline.evaluate(table, model=model.name, split="val").t2i_r1 == model.training["validation"]["t2i_r1"] >= 75
    directory = copy_images(table, tmp_path / "images")
    baseline_hits = cutline.search(directory, "red white", model=baseline, nearest=True)
    hits = cutline.search(directory, "red white", model=fine_tuned, top=4, nearest=True)
    texts = {name: text for name, text, _ in tiny.read_table(table)}
    assert [texts[hit.image] for hit in hits] == ["red white"] * 4
    assert cutline.search(directory, "red white", model=baseline, nearest=True) == baseline_hits


def test_keywords_match_each_image_regardless_of_its_batch(trained_model, table, tmp_path):
    rows = tiny.read_table(table)[9:17]
    (tmp_path / "words.txt").write_text("\r\n".join([*(text for _, text, _ in rows), "", "RED white"]), "utf-16")
    annotator = KeywordAnnotator(tmp_path / "words.txt", trained_model.name, detect_runtime())
    *results, error = annotator.select_keywords([*(table.parent / name for name, _, _ in rows), tmp_path / "words.txt"])
    assert len(annotator.words) == 8 and isinstance(error, PictureError)
    assert sum(words[0].word == text for words, (_, text, _) in zip(results, rows, strict=True)) >= 6
    assert list(annotator.select_keywords([table.parent / rows[3][0]])) == [results[3]]
    with pytest.raises(CutlineError, match="one per line"):
        KeywordAnnotator([" "], trained_model.name, detect_runtime())


def test_word_that_scores_high_on_all_images_is_not_a_keyword(table, tiny_siglip, monkeypatch):
    dual_encoder = DualEncoder(tiny_siglip, detect_runtime())
    (features,) = dual_encoder.embedder.embed_images([path := table.parent / "001.png"])
    direction, orthogonal = (
        features.pooled / np.linalg.norm(features.pooled.astype(np.float32)),
        np.eye(64, dtype=np.float32)[0],
    )
    orthogonal = (orthogonal - (orthogonal @ direction) * direction) / np.sqrt(1 - (orthogonal @ direction) ** 2)
    monkeypatch.setattr(
        dual_encoder.embedder, "embed_texts", lambda words: np.array([direction, 0.8 * direction - 0.6 * orthogonal])
    )
    monkeypatch.setattr(
        "cutline.annotators.keywords._SimilarityScorer._get_reference_embeddings",
        lambda self: np.array([0.99 * direction + 0.141 * orthogonal]),
    )
    (keywords,) = KeywordAnnotator(["everywhere", "here"], dual_encoder, detect_runtime()).select_keywords([path])
    assert [keyword.word for keyword in keywords] == ["here"]


def test_sentences_of_a_long_text_are_embedded_once(tiny_siglip, monkeypatch):
    embedder = DualEncoder(tiny_siglip, detect_runtime()).embedder
    embeddings = embedder.embed_texts(["A dog. Two cats. A red mat. St. Mark"])
    assert embeddings[0] @ embedder.embed_query("A dog. Two cats. A red mat. St. Mark") > 0.995  # Queries use int8.
    monkeypatch.setattr(embedder._embedder, "embed", None)
    assert not np.allclose(embedder.embed_texts(["A red mat. A dog. Two cats."]), embeddings, atol=0.01)


def test_chunked_and_shared_embeddings_give_the_same_projections(table, tiny_siglip, monkeypatch):
    samples = read_dataset(table).samples[:20]
    examples = [Example(sample, compute_content_key(sample.image)) for sample in samples]
    embedder = DualEncoder(tiny_siglip, detect_runtime()).embedder
    pooled = {features.key: features.pooled for features in embedder.embed_images(sample.image for sample in samples)}
    expected = ProjectionPair(examples[:6], pooled, embedder, 20)
    monkeypatch.setattr(projections, "_CHUNK_ROWS", 3)
    shared = ProjectionPair(examples[:6], pooled, embedder, 20, ProjectionPair(examples, pooled, embedder, 20))
    assert np.array_equal(shared.text_embeddings, expected.text_embeddings)
    assert np.array_equal(shared.image_embeddings, expected.image_embeddings)
    for actual_buffer, expected_buffer in zip(shared.buffers(), expected.buffers(), strict=True):
        np.testing.assert_allclose(actual_buffer, expected_buffer, atol=1e-5)
