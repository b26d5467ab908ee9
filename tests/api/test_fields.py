"""The annotators' fields in filled tables, text sidecars, XMP and templates, with human values and corrections."""

import csv
import json
import shutil
from functools import partial

import pytest
from openpyxl import Workbook, load_workbook
from PIL import Image

import cutline
from cutline.annotations.authorship import apply_corrections
from cutline.annotations.corrections import CorrectionConflictError
from cutline.annotations.field_values import find_field_corrections, store_field_correction
from cutline.datasets.read import read_dataset
from cutline.media.metadata.embedded import read_metadata
from cutline.media.metadata.xmp import XmpPacket
from tests.stub_annotators import ColorAnnotator, register_stubs, save_color_images

caption = partial(cutline.caption, model="stub:any")
HEADER = ["image", "alt", "Color"]
ROWS = [["red.jpg", "A human caption.", ""], ["green.jpg", "", "olive"], ["blue.jpg", "", ""]]


@pytest.fixture(autouse=True)
def photos(monkeypatch, tmp_path):
    register_stubs(monkeypatch)
    return save_color_images(tmp_path / "photos")


def write_table(path, header=HEADER, rows=ROWS):
    if path.suffix == ".xlsx":
        book = Workbook()
        for row in (header, *rows):
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return path


def read_rows(path):
    if path.suffix == ".xlsx":
        book = load_workbook(path, read_only=True)
        header, *rows = book.active.values
        book.close()
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def correct_field(image, name, text, human_cell="", draft=""):
    correction = find_field_corrections([image])[0].get(name)
    store_field_correction(
        image, name, correction.revision if correction else 0, text, human_cell=human_cell, draft=draft
    )


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
def test_fill_creates_columns_keeps_human_cells_and_annotates_captioned_rows(photos, suffix):
    table, out = write_table(photos / f"table{suffix}"), photos / f"out{suffix}"
    results = caption(table, fill="alt", out=out)
    assert (results.done, results.kept, len(results)) == (2, 1, 2)
    assert ColorAnnotator.examples == {"green.jpg": "olive"}
    rows = read_rows(out)
    assert list(rows[0]) == [*HEADER, "keywords", "text", "color_confidence"]
    assert [(row["alt"], row["Color"], float(row.get("color_confidence") or 0)) for row in rows] == [
        ("A human caption.", "red", 0.75),
        ("A square.", "olive", 0),
        ("A square.", "blue", 0.75),
    ]
    assert rows[0]["keywords"] == (["square", "red paint"] if suffix == ".jsonl" else "square; red paint")
    assert rows[0]["text"].endswith("=SALE\nRED") and rows[0]["text"].startswith("=") == (suffix != ".csv")
    content = out.read_bytes()
    assert caption(table, fill="alt", out=out).done == 0 and out.read_bytes() == content

    caption(out, fill="alt", out=photos / f"second{suffix}")
    assert ColorAnnotator.examples == {"green.jpg": "olive"}
    assert read_rows(photos / f"second{suffix}") == rows


def test_a_second_pass_learns_from_edits_and_replaces_only_field_drafts(photos, monkeypatch, tmp_path):
    caption(write_table(photos / "table.csv"), fill="alt", out=photos / "out.csv")
    rows = read_rows(photos / "out.csv")
    rows[0] |= {"Color": "crimson", "keywords": "mine"}
    table = write_table(photos / "edited.csv", list(rows[0]), [list(row.values()) for row in rows])
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "other-machine"))  # Only the manifest identifies the drafts.
    monkeypatch.setattr("tests.stub_annotators.get_color", lambda image: "gray")
    results = caption(table, fill="alt", out=photos / "second.csv")
    assert ColorAnnotator.examples == {"red.jpg": "crimson", "green.jpg": "olive"}
    assert (results.done, results.earlier) == (0, 2)  # New examples do not outdate the captions.
    assert [(row["Color"], row["keywords"]) for row in read_rows(photos / "second.csv")] == [
        ("crimson", "mine"),
        ("olive", "square; gray paint"),
        ("gray", "square; gray paint"),
    ]


def test_a_typed_value_that_equals_an_earlier_prediction_is_human(photos):
    caption(write_table(photos / "table.csv"), fill="alt", out=photos / "out.csv")
    table = write_table(photos / "table.csv", rows=[*ROWS[:2], ["blue.jpg", "", "blue"]])
    caption(table, fill="alt", out=photos / "second.csv")
    assert ColorAnnotator.examples == {"green.jpg": "olive", "blue.jpg": "blue"}


def test_a_caption_file_has_human_values_and_its_drafts_are_no_examples(photos):
    results = caption(write_table(photos / "table.csv"), out=photos / "out.csv")
    assert [(row["color"], row["color_confidence"]) for row in read_rows(photos / "out.csv")] == [
        ("red", "0.75"),
        ("olive", "1.0"),
        ("blue", "0.75"),
    ]
    assert "text_boxes" in results[0].to_json() and "text_boxes" not in read_rows(photos / "out.csv")[0]
    caption(photos / "out.csv")
    assert ColorAnnotator.examples == {"green.jpg": "olive"}


def test_filling_a_field_loads_no_caption_model(photos):
    results = cutline.caption(write_table(photos / "t.csv"), model="missing", fill="color", out=photos / "out.csv")
    assert results.done == 3
    assert [(row["alt"], row["Color"]) for row in read_rows(photos / "out.csv")] == [
        ("A human caption.", "red"),
        ("", "olive"),
        ("", "blue"),
    ]


def test_visible_text_is_not_taken_for_a_human_caption(photos):
    caption(write_table(photos / "table.jsonl", ["image"], [["red.jpg"]]), fill="text", out=photos / "out.jsonl")
    (sample,) = apply_corrections(read_dataset(photos / "out.jsonl").samples)
    assert (sample.texts, sample.drafts) == ((), ("=SALE\nRED",))


def test_a_missing_caption_column_is_created_and_a_held_back_row_gets_its_fields(photos):
    table = write_table(photos / "table.csv", ["image"], [["red.jpg"]])
    assert caption(table, fill="caption", out=photos / "out.csv", min_confidence=0.9).held_back
    (row,) = read_rows(photos / "out.csv")
    assert (row["caption"], row["color"]) == ("", "red")


@pytest.mark.parametrize(
    ("header", "row", "fill", "message"),
    [
        (["image", "text"], ["red.jpg", "A human caption."], "text", "holds the table's captions"),
        (["image", "color_confidence"], ["red.jpg", "high"], "caption", "other values than numbers"),
        (["red.jpg", ""], ["blue.jpg", ""], "2", "no header row"),
    ],
)
def test_a_table_that_cannot_take_the_fields_is_rejected(photos, header, row, fill, message):
    with pytest.raises(cutline.CutlineError, match=message):
        caption(write_table(photos / "table.csv", header, [row]), fill=fill, out=photos / "out.csv")
    assert not (photos / "out.csv").exists()


def test_a_correction_replaces_the_cell_that_it_was_made_for_but_not_a_later_edit(photos):
    correct_field(photos / "green.jpg", "color", "lime", human_cell="olive")
    correct_field(photos / "blue.jpg", "color", "navy", draft="blue")
    correct_field(photos / "red.jpg", "text", "", draft="=SALE\nRED")
    table = write_table(photos / "table.csv", rows=[*ROWS[:2], ["blue.jpg", "", "blue"]])
    caption(table, fill="alt", out=photos / "out.csv")
    rows = read_rows(photos / "out.csv")
    assert [row["Color"] for row in rows] == ["red", "lime", "blue"] and rows[0]["text"] == ""
    assert ColorAnnotator.examples == {"green.jpg": "lime", "blue.jpg": "blue"}
    assert caption(photos / "red.jpg")[0].to_json()["text_boxes"] == []
    with pytest.raises(CorrectionConflictError):
        store_field_correction(photos / "blue.jpg", "color", 0, "teal", human_cell="", draft="blue")


def test_templates_and_prompts_take_fields(photos):
    (row,) = caption(photos / "red.jpg", prompt="Quote {text}", template="{caption} ({Color}): {keywords}")
    assert row.caption == "Quote =SALE RED (red): square, red paint"
    with pytest.raises(cutline.CutlineError, match=r"no field \{size\}.*color"):
        caption(photos / "red.jpg", template="{caption} {size}")


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({}, "A square, square, red paint, red"),
        ({"template": "{keywords}, {caption}"}, "square, red paint, A square, red"),
    ],
)
def test_a_text_sidecar_gets_each_tag_once(photos, options, expected_text):
    (photos / "blue.txt").write_text("A human caption.")
    caption(photos, write="txt", **options)
    assert (photos / "red.txt").read_text() == f"{expected_text}\n"
    assert (photos / "blue.txt").read_text() == "A human caption."
    assert caption(photos, write="txt", **options).earlier == 2


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_xmp_gets_the_fields_and_loses_the_values_that_a_correction_rejected(photos, write):
    if write == "embed" and not shutil.which("exiftool"):
        pytest.skip("exiftool is not installed")
    image = photos / "red.jpg"

    def write_and_read():
        assert not caption(image, write=write).problems
        sidecar = image.with_suffix(".jpg.xmp")
        packet = read_metadata(image).packet if write == "embed" else XmpPacket(sidecar.read_bytes())
        assert packet.get_values("dc:subject") == packet.get_values("lr:hierarchicalSubject")
        return packet.get_values("dc:subject"), packet.get_values("cutline:VisibleText")

    assert write_and_read() == (["square", "red paint", "red"], ["=SALE\nRED"])
    correct_field(image, "keywords", "square; Paris, Texas", draft="square; red paint")
    correct_field(image, "color", "crimson", draft="red")
    correct_field(image, "text", "SALE", draft="=SALE\nRED")
    assert write_and_read() == (["square", "Paris, Texas", "crimson"], ["SALE"])


def test_an_unusable_output_is_rejected_before_the_model_loads(photos):
    with pytest.raises(cutline.CutlineError, match="needs image files"):
        cutline.caption(Image.new("RGB", (4, 4)), model="missing", write="txt")
    with pytest.raises(cutline.CutlineError, match=r"must end in \.jsonl"):
        cutline.caption(photos, model="missing", out=photos / "out.parquet")
