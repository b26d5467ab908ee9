"""Outputs of `caption`, each with its record, from runs that were interrupted after three images."""

import json
from pathlib import Path

import pytest

import cutline
from tests import tiny

NAMES = [f"{number:03}.png" for number in range(9, 17)]
CAPTIONS = [f"{color} {ground}" for color in ("red", "green", "blue", "yellow") for ground in ("white", "black")]


@pytest.fixture(autouse=True)
def interrupted_runs(extract_sample):
    extract_sample("adapt-2")
    extract_sample("caption-files-1")


def read_captions(path):
    if path.suffix == ".csv":
        return [(row[0], row[1]) for row in tiny.read_table(path)[1:]]
    if path.suffix == ".json":
        return [(row["image_id"], row["caption"]) for row in json.loads(path.read_bytes())]
    return [(row["image"], row["caption"]) for row in map(json.loads, path.read_bytes().splitlines())]


@pytest.mark.parametrize("name", ["captions.csv", "captions.jsonl", "captions.json"])
def test_a_stored_caption_file_resumes(name):
    results = cutline.caption("images", model="model", out=name)
    assert (results.earlier, [result.image for result in results]) == (3, NAMES[3:])
    assert read_captions(Path(name)) == list(zip(NAMES, CAPTIONS, strict=True))


def test_a_stored_caption_file_rejects_other_settings():
    with pytest.raises(cutline.CutlineError, match="beam"):
        cutline.caption("images", model="model", out="captions.csv", beam=2)


def test_a_stored_filled_table_resumes():
    results = cutline.caption("products.csv", model="model", fill="alt", out="filled.csv")
    assert (results.earlier, results.kept, len(results)) == (3, 1, 4)
    expected_cells = [CAPTIONS[0], "Written by hand.", *CAPTIONS[2:]]
    assert [cell for _, cell in read_captions(Path("filled.csv"))] == expected_cells
