"""A stored ADARIBERT model directory. Add an archive for a new version; never rewrite an old one."""

import zipfile
from pathlib import Path

import cutline


def test_a_stored_adaribert_model_keeps_its_scores(squares_table, tmp_path):
    # Trained on `squares_table` with the default encoder and the BERT of `tiny_adaribert`, whose last layer is joint.
    with zipfile.ZipFile(Path(__file__).with_name("adaribert-2.zip")) as archive:
        archive.extractall(tmp_path)
    scores = cutline.evaluate(squares_table, model=tmp_path)
    assert min(scores.i2t_r1, scores.alignment, scores.masked_adjectives) > 80
