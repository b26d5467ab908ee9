"""Model directories as each format version wrote them. Add one for a new version; never rewrite an old one."""

import zipfile
from pathlib import Path

import pytest

import cutline
from tests import tiny


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_still_captions_its_squares(squares_table, tmp_path, version):
    # Trained on `squares_table` with the default encoder, width 16 and 1 layer. Version 1 is a transformer, 2 an LSTM.
    with zipfile.ZipFile(Path(__file__).with_name(f"model-{version}.zip")) as archive:
        archive.extractall(tmp_path)
    expected = [text for _, text, split in tiny.read_table(squares_table) if split == "test"]
    assert [result.caption for result in cutline.caption(squares_table, model=tmp_path, split="test")] == expected
