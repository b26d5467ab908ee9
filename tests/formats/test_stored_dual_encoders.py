"""Stored model directories of the recipe `match`. Add an archive for a new version; never rewrite an old one."""

import zipfile
from pathlib import Path

import pytest

import cutline
from tests import tiny


@pytest.mark.parametrize("version", [2])
def test_a_stored_dual_encoder_still_finds_its_squares(tmp_path, monkeypatch, version):
    # Projections and a fine-tuned encoder for the archive's tiny SigLIP. The default encoder would take megabytes.
    with zipfile.ZipFile(Path(__file__).with_name(f"match-{version}.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    table = tiny.create_collection(tmp_path / "squares", caption_template="{colour} {ground}")
    texts = {name: text for name, text, _ in tiny.read_table(table)[1:]}
    table.unlink()  # Full-text search would find its texts.
    library = cutline.Library(table.parent, model="model")
    for text in set(texts.values()):
        assert [texts[hit.image] for hit in library.search(text, top=3)] == [text] * 3
