import json
import shutil

import pytest

import cutline
from cutline.api.caption.generator import CaptionGenerator
from cutline.datasets import splits
from tests import tiny


def test_the_output_file_equals_the_returned_scores_including_failures(trained_directory, squares_table, tmp_path):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    (table.parent / "009.png").write_text("not an image")
    scores = cutline.evaluate(table, model=trained_directory, metrics="rouge_l", out=tmp_path / "scores.json")
    saved_scores = json.loads((tmp_path / "scores.json").read_text())
    assert len(saved_scores.pop("pictures")) == 7
    assert saved_scores == scores.to_json()
    assert [problem["where"] for problem in saved_scores["problems"]] == ["009.png"]


def test_objects_are_scored_and_are_validated_before_captioning(trained_directory, squares_table, monkeypatch):
    objects = {row[0]: ["square", "circle"] for row in tiny.read_table(squares_table)[1:]}
    scores = cutline.evaluate(squares_table, model=trained_directory, metrics="chair,length", objects=objects)
    assert scores.values == {"chair_s": 0, "chair_i": 0, "object_recall": 50, "length": 5}
    monkeypatch.delattr(CaptionGenerator, "generate_batches")
    del objects["009.png"]
    with pytest.raises(cutline.CutlineError, match=r"`objects` has no entry.* 009\.png"):
        cutline.evaluate(squares_table, model=trained_directory, objects=objects)


def test_splits_are_assigned_once_and_copies_are_counted_in_the_training_split(
    trained_directory, squares_table, tmp_path, monkeypatch
):
    table = tiny.write_table(tmp_path / "unsplit.csv", [row[:2] for row in tiny.read_table(squares_table)])
    calls, find_duplicates = [], splits.find_duplicate_images
    monkeypatch.setattr(splits, "find_duplicate_images", lambda samples: calls.append(1) or find_duplicates(samples))
    scores = cutline.evaluate(table, model=trained_directory, images=squares_table.parent, metrics="rouge_l")
    assert (len(calls), scores.diversity["copied"]) == (1, 100)
