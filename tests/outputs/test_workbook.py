"""`--out FILE.xlsx`."""

import subprocess
import sys

import pytest
from openpyxl import load_workbook
from openpyxl.chart import BarChart

from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.outputs import workbook
from cutline.outputs.caption_file import CaptionFile
from cutline.outputs.fields import KEYWORDS
from cutline.outputs.result import Caption

ROWS = [Caption(f"{name}.jpg", f"Café {name}.", 0.5, name) for name in "abc"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.xlsx"


def write_rows(path, rows, fields=()):
    """Return the captions that the file held before."""
    with CaptionFile(path, {}, False, fields) as file:
        stored_captions = dict(file.stored_captions)
        for row in rows:
            file.write([row])
    return stored_captions


def read_rows(path):
    return list(load_workbook(path).active.values)


def test_the_workbook_has_a_header_keywords_and_a_numeric_confidence(path):
    write_rows(path, [Caption("猫.jpg", "A cat.", 0.123456, 1, annotations={KEYWORDS: ("cat", "pet")})], [KEYWORDS])
    assert read_rows(path) == [("image", "caption", "keywords", "confidence"), ("猫.jpg", "A cat.", "cat; pet", 0.1235)]


@pytest.mark.parametrize("text", ["=1+1", "-1", "007", "#1", "'=x", "_x0041_", "a\x01b", "a\nb", "<b>&amp;"])
def test_text_stays_text(path, text):
    write_rows(path, [Caption("=caf\udce9.jpg", text, 0.5, 1)])
    assert [cell.data_type for cell in load_workbook(path).active[2]] == ["s", "s", "n"]
    assert write_rows(path, []) == {"=caf\udce9.jpg": (text,)}
    assert [sample.texts for sample in read_dataset(path).samples] == [(text,)]


def test_a_killed_run_loses_no_row(path):
    script = f"""
import os, pathlib
from cutline.outputs.fields import KEYWORDS
from cutline.outputs.caption_file import CaptionFile
from cutline.outputs.result import Caption
with CaptionFile(pathlib.Path({str(path)!r}), {{}}, False) as file:
    for row in {ROWS[:2]!a}:
        file.write([row])
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert write_rows(path, ROWS).keys() == {"a.jpg", "b.jpg"}
    assert read_rows(path)[1:] == [(row.image, row.caption, 0.5) for row in ROWS]


def test_resuming_keeps_edits_and_columns_and_refills_deleted_and_discarded_rows(path):
    write_rows(path, ROWS)
    book = load_workbook(path)
    book.active.delete_rows(4)
    book.active.insert_cols(1)
    for cell, value in {"A1": "SKU", "A2": 17, "C3": "Edited."}.items():
        book.active[cell] = value
    book.save(path)
    with CaptionFile(path, {}, False) as file:
        file.discard({"a.jpg"})
        file.write([Caption(row.image, "New.", 0.25, row.id) for row in ROWS])
    expected_rows = [(17, "a.jpg", "New.", 0.25), (None, "b.jpg", "Edited.", 0.5), (None, "c.jpg", "New.", 0.25)]
    assert read_rows(path)[1:] == expected_rows


@pytest.mark.parametrize("change", ["chart", "formula", "header", "damage"])
def test_a_workbook_that_cannot_be_saved_without_loss_is_rejected_unchanged(path, change):
    write_rows(path, ROWS[:1])
    book = load_workbook(path)
    if change == "chart":
        book.active.add_chart(BarChart())
    else:
        book.active["D2" if change == "formula" else "B1"] = "=LEN(B2)" if change == "formula" else "alt"
    book.save(path)
    if change == "damage":
        path.write_text("notes")
    content = path.read_bytes()
    with pytest.raises(CutlineError, match="cannot be resumed"):
        write_rows(path, ROWS)
    assert path.read_bytes() == content


def test_more_rows_than_a_worksheet_holds_are_rejected(path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROW_COUNT", 3)
    with pytest.raises(CutlineError, match="at most 3 rows"):
        write_rows(path, ROWS)
