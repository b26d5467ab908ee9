import json
import multiprocessing
import os
import shutil

import pytest
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.annotators.keywords import Keyword, KeywordAnnotator
from tests import tiny

RED, GREEN = "A red square on white.", "A green square on white."


@pytest.fixture(scope="module")
def model(trained_directory):
    return cutline.load(trained_directory)


@pytest.fixture
def directory(squares_table, tmp_path):
    return shutil.copytree(squares_table.parent, tmp_path / "images", ignore=shutil.ignore_patterns("*.csv"))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_results_keep_input_order_when_an_image_fails(model, directory):
    (directory / "bad.png").write_text("broken")
    results = model.caption([directory / "001.png", directory / "bad.png", Image.open(directory / "003.png")])
    assert [str(result) for result in results] == [RED, "", GREEN]
    assert [result.error is None for result in results] == [True, False, True]
    assert [problem.where for problem in results.problems] == [str(directory / "bad.png")]
    assert 0.5 < results[0].confidence < 1


def test_without_keep_only_the_failures_stay_in_the_list(model, squares_table):
    callback_results = []
    results = model.caption(
        [squares_table.parent / "001.png", Image.new("RGB", (0, 0))], keep=False, each=callback_results.append
    )
    assert [row.error for row in results] == ["has no pixels"] and results.done == len(callback_results) == 1


def test_a_second_run_adds_only_what_is_missing(model, directory, tmp_path):
    out = tmp_path / "captions.jsonl"
    model.caption(directory, out=out)
    expected = read_rows(out)
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:10])[:-9])
    results = model.caption(directory, out=out)
    assert (results.earlier, len(results)) == (9, 39)
    assert [(row["image"], row["caption"]) for row in read_rows(out)] == [
        (row["image"], row["caption"]) for row in expected
    ]


def test_resuming_with_another_model_setting_or_directory_is_rejected(
    model, tiny_smolvlm, directory, squares_table, tmp_path
):
    out = tmp_path / "captions.jsonl"
    model.caption(directory, out=out)
    before = out.read_bytes()
    for change in ({"model": tiny_smolvlm}, {"beam": 1}, {"data": squares_table.parent}):
        with pytest.raises(CutlineError, match="other settings"):
            cutline.caption(**{"data": directory, "model": model, **change}, out=out)
    assert out.read_bytes() == before


def test_sampling_is_seeded_per_image(model, directory):
    def sample_captions(images, seed):
        return [result.caption for result in model.caption(images, temperature=3, seed=seed)]

    images = sorted(directory.iterdir())[:8]
    assert sample_captions(images, 1) == sample_captions(images[::-1], 1)[::-1] != sample_captions(images, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Why?"}, "takes a prompt"),
        ({"beam": 0}, "beam must be from 1 to 64"),
        ({"temperature": -1.0}, "temperature must be"),
        ({"split": "holdout"}, "no split 'holdout'"),
        ({"model": "no-such-model"}, "no model directory no-such-model"),
    ],
)
def test_an_invalid_option_raises_a_descriptive_error(model, directory, options, message):
    with pytest.raises(CutlineError, match=message):
        cutline.caption(directory, **{"model": model, **options})


def test_evaluating_equals_captioning_then_scoring(model, squares_table, tmp_path):
    model.caption(squares_table, split="test", out=tmp_path / "test.json", temperature=2)
    scores = cutline.evaluate(squares_table, model=model, temperature=2, metrics="bleu_4,cider")
    assert scores.values == cutline.score(tmp_path / "test.json", squares_table, metrics="bleu_4,cider").values
    assert scores.images == 8 and 0 < scores.bleu_4 < 100
    assert cutline.evaluate(squares_table, model=model, limit=3, metrics="bleu_4").images == 3


def test_a_split_is_read_with_the_columns_of_training(squares_table, tiny_settings, tmp_path):
    _, *table_rows = tiny.read_table(squares_table)
    table = tiny.write_table(
        tmp_path / "shop.csv", [("image", "title", "description"), *((i, t, "Nice.") for i, t, _ in table_rows)]
    )
    options = {"images": squares_table.parent}
    model = cutline.train(
        table, tmp_path / "model", set=tiny_settings | {"training.epochs": 1}, text_column="title", **options
    )
    scored = cutline.evaluate(table, model=model, metrics="bleu_4", **options).pictures
    assert all("square" in image.references[0] for image in scored)
    assert [result.image for result in model.caption(table, split="test", **options)] == [p.image for p in scored]


def test_an_automatic_split_excludes_training_images(model, squares_table, tmp_path):
    header, *table_rows = tiny.read_table(squares_table)
    table = tiny.write_table(tmp_path / "unsplit.csv", [row[:2] for row in (header, *table_rows)])
    scores = cutline.evaluate(table, model=model, images=squares_table.parent, metrics="bleu_4")
    test_names = {result.image for result in model.caption(table, split="test", images=squares_table.parent)}
    expected_names = test_names & {image for image, _, split in table_rows if split == "test"}
    assert 0 < len(expected_names) < len(test_names)
    assert {row.image for row in scores.pictures} == expected_names


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json"])
def test_keywords_are_written_with_captions_and_a_truncated_file_is_resumed(
    trained_directory, squares_table, tmp_path, monkeypatch, suffix
):
    def initialize(self, words, model, runtime):
        self.fingerprint = words[0]

    def select_keywords(self, images, executor):
        yield from ([Keyword("=red", 1.0), Keyword(image.path.stem, 0.5)] for image in images)

    monkeypatch.setattr(KeywordAnnotator, "__init__", initialize)
    monkeypatch.setattr(KeywordAnnotator, "select_keywords", select_keywords)
    images, out = sorted(squares_table.parent.glob("00[12].png")), tmp_path / f"out{suffix}"
    results = cutline.caption(images, model=trained_directory, keywords=["one"], out=out)
    assert [result.keywords for result in results] == [("=red", "001"), ("=red", "002")]
    expected = out.read_bytes()
    assert expected.count(b"=red") == 2 and (suffix != ".csv" or b'"=red' not in expected)
    if suffix != ".json":
        out.write_bytes(expected[: expected.rindex(b"red")])
    cutline.caption(images, model=trained_directory, keywords=["one"], out=out)
    assert out.read_bytes() == expected
    with pytest.raises(cutline.CutlineError, match="other settings"):
        cutline.caption(images, model=trained_directory, keywords=["two"], out=out)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_worker_is_rejected_instead_of_hanging(trained_directory, squares_table):
    model = cutline.load(trained_directory)
    image = next(squares_table.parent.glob("*.png"))

    def run_worker():
        with pytest.raises(CutlineError, match="spawn"):
            model.caption(image)

    worker = multiprocessing.get_context("fork").Process(target=run_worker, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0 and model.caption(image)[0].caption
