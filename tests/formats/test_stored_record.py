"""`record.sqlite` as each format version wrote it. Add one for a new version; never rewrite an old one."""

import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from cutline.annotations.authorship import apply_corrections
from cutline.annotations.corrections import build_undo_change, find_corrections, store_corrections
from cutline.annotations.field_values import find_field_corrections, store_field_correction
from cutline.annotations.ratings import find_ratings
from cutline.datasets.read import read_dataset
from cutline.media.images import compute_content_key


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_database_keeps_its_drafts_corrections_and_ratings(tmp_path, monkeypatch, version):
    with zipfile.ZipFile(Path(__file__).with_name(f"record-{version}.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path))
    photos = tmp_path / "photos"
    os.utime(photos / "draft.txt", (2_100_000_000,) * 2)  # Later than the draft's timestamp.

    assert {
        sample.name: (sample.texts, sample.drafts) for sample in apply_corrections(read_dataset(photos).samples)
    } == {
        "corrected.png": (("Corrected twice.",), ()),
        "draft.png": ((), ("A generated text.",)),
        "withdrawn.png": ((), ()),
    }
    keywords = find_field_corrections([photos / "corrected.png"])[0].get("keywords")
    assert (keywords and (keywords.text, keywords.rejected_drafts)) == (("dog", {"cat; dog"}) if version >= 3 else None)
    store_field_correction(photos / "draft.png", "color", 0, "teal", human_cell="", draft="blue")
    assert find_field_corrections([photos / "draft.png"])[0]["color"].text == "teal"
    (correction,) = find_corrections([photos / "corrected.png"])
    assert (
        store_corrections([build_undo_change(photos / "corrected.png", correction, correction.revision)])[0].text
        == "Corrected once."
    )
    (rating,) = find_ratings(photos, lambda name, key: compute_content_key(photos / name) == key)
    assert rating[2:] == ("Human captions", "Corrected twice.", "Ann", "logic", 4, {"Human captions"})


def test_version_1_is_read_without_migration_and_its_ratings_get_current_model_names(tmp_path, monkeypatch):
    with zipfile.ZipFile(Path(__file__).with_name("record-1.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path))
    with closing(sqlite3.connect(path := tmp_path / "record.sqlite", autocommit=True)) as connection:
        connection.execute(
            "INSERT INTO ratings SELECT picture, 'General model (a1b2c3)', 'A draft.', rater, criterion, 2, time + 1, "
            "collection, name FROM ratings"
        )
    content = path.read_bytes()
    assert find_corrections([tmp_path / "photos" / "corrected.png"])[0].text == "Corrected twice."
    assert path.read_bytes() == content

    models = {"Human captions", "Default model (a1b2c3)"}
    assert [
        (rating.model, rating.score, rating.compared_models) for rating in find_ratings(tmp_path, lambda *_: True)
    ] == [
        ("Human captions", 4, models),
        ("Default model (a1b2c3)", 2, models),
    ]
