"""Drafts are replaced and excluded from training. Human texts are kept and never mistaken for drafts."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image, PngImagePlugin

import cutline
from cutline import CutlineError
from cutline.annotations.authorship import apply_corrections
from cutline.annotations.corrections import (
    CorrectionChange,
    CorrectionConflictError,
    find_corrections,
    store_corrections,
)
from cutline.annotations.database import FORMAT_VERSION, get_database_path, open_transaction
from cutline.datasets.read import read_dataset
from tests import tiny

SECOND_PASS_OPTIONS = {"template": "Better: {caption}"}


@pytest.fixture(scope="module")
def model(trained_directory):
    return cutline.load(trained_directory)


@pytest.fixture
def directory(squares_table, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("001.png", "002.png", "003.png"):
        shutil.copy(squares_table.parent / name, tmp_path / "photos")
    return tmp_path / "photos"


def read_captions(source):
    return [" | ".join(sample.texts) for sample in read_dataset(source).samples]


def accept_caption(image, text, replaced_text=None):
    return store_corrections([CorrectionChange(image, find_corrections([image])[0], replaced_text, text)])


@pytest.mark.parametrize("write", ["txt", "xmp", "embed"])
def test_a_second_pass_replaces_drafts_only_even_after_a_move(model, directory, write, monkeypatch):
    if write == "embed" and not shutil.which("exiftool"):
        pytest.skip("needs exiftool")
    accept_caption(directory / "002.png", "Mine: a square.")
    model.caption(directory / "002.png", write=write)
    monkeypatch.setenv("CUTLINE_HOME", str(directory.parent / "other"))  # Without the correction, that is human text.
    first = model.caption(directory, write=write)
    assert (len(first), first.kept, first.problems) == (2, 1, ())
    repeated = model.caption(directory, write=write)
    assert (len(repeated), repeated.earlier, repeated.kept) == (0, 2, 1)
    directory = directory.rename(directory.with_name("moved"))
    model.caption(directory, write=write, **SECOND_PASS_OPTIONS)
    assert [text.split(":")[0] for text in read_captions(directory)] == ["Better", "Mine", "Better"]
    model.caption(directory, write=write, overwrite=True)
    assert read_captions(directory)[1] == "A red square on black."


def test_an_edited_draft_is_human_text(model, directory):
    model.caption(directory, write="txt")
    (directory / "001.txt").write_text("a red square on white.")
    (directory / "002.txt").write_bytes(b"\xef\xbb\xbfA red square on black.\r\n\r\n")  # Only saved again.
    model.caption(directory, write="txt", **SECOND_PASS_OPTIONS)
    assert read_captions(directory)[:2] == ["a red square on white.", "Better: A red square on black."]


def test_a_draft_does_not_shadow_human_text_in_a_lower_priority_sidecar(model, directory):
    model.caption(directory, write="xmp")
    model.caption(directory, write="txt")
    sidecar = directory / "002.png.xmp"
    sidecar.write_text(sidecar.read_text().replace("A red square", "Scarlet", 1))
    assert [sample.texts for sample in apply_corrections(read_dataset(directory).samples)] == [
        (),
        ("Scarlet on black.",),
        (),
    ]


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
def test_an_accepted_caption_that_was_embedded_and_moved_stays(model, directory):
    accept_caption(directory / "002.png", "Scarlet.")
    model.caption(directory, write="embed")
    directory = directory.rename(directory.with_name("moved"))
    assert (
        model.caption(directory, write="embed", **SECOND_PASS_OPTIONS).kept == 1
        and read_captions(directory)[1] == "Scarlet."
    )


def test_fill_replaces_only_empty_cells_and_drafts_even_with_overwrite(model, directory):
    rows = [("image", "Title", "alt"), ("001.png", "Cube", ""), ("002.png", "Box", "Mine"), ("003.png", "", "")]
    table, first, second = (
        tiny.write_table(directory / "shop.csv", rows),
        directory / "first.csv",
        directory / "second.csv",
    )
    model.caption(table, fill="alt", out=first, template="{title}: {caption}", overwrite=True)
    filled = ["Cube: A red square on white.", "Mine", "A green square on white."]
    assert [row[2] for row in tiny.read_table(first)[1:]] == filled
    first.write_text(first.read_text().replace("A green square", "An emerald"))
    model.caption(first, fill="alt", out=second, **SECOND_PASS_OPTIONS)
    assert [row[2] for row in tiny.read_table(second)[1:]] == [
        "Better: " + filled[0][6:],
        "Mine",
        "An emerald on white.",
    ]


def test_products_that_share_an_image_keep_their_own_titles_and_columns(model, directory):
    (table := directory / "shop.csv").write_text("image,Title,alt,price\n001.png,Cube, ,5\n001.png,Box,,6\n")
    model.caption(table, fill="alt", out=directory / "out.csv", template="{Title}, large: {caption}")
    assert tiny.read_table(directory / "out.csv")[1:] == [
        ["001.png", "Cube", "Cube, large: A red square on white.", "5"],
        ["001.png", "Box", "Box, large: A red square on white.", "6"],
    ]
    with pytest.raises(CutlineError, match="is one of the inputs"):
        model.caption(table, out=table, overwrite=True)


def test_training_and_scoring_exclude_drafts_and_report_the_count(
    model, squares_table, tiny_settings, tmp_path, capsys
):
    data = shutil.copytree(squares_table.parent, tmp_path / "data")
    model.caption(data, out=data / "drafts.csv")
    with pytest.raises(CutlineError, match="All 48 texts are Cutline's own unedited drafts"):
        cutline.train(data / "drafts.csv", tmp_path / "model", set=tiny_settings)
    header, *rows = tiny.read_table(data / "drafts.csv")
    edited = [[name, text + " Mine." * (index < 20), confidence] for index, (name, text, confidence) in enumerate(rows)]
    table = tiny.write_table(data / "corrected.csv", [header, *edited])
    run = cutline.train(table, tmp_path / "model", set=tiny_settings | {"training.epochs": 1}).training
    assert (run["train_pictures"], run["val_pictures"]) == (16, 2)
    assert "Left out 28 unedited drafts" in capsys.readouterr().err
    assert cutline.evaluate(table, model=model, split="all", metrics="rouge_l").images == 20
    assert cutline.score(data / "drafts.csv", table, metrics="rouge_l").images == 20
    report = cutline.inspect(table)
    assert (report.texts, sum(report.splits.values()), sum(p.kind == "draft" for p in report.problems)) == (48, 20, 28)


def test_a_human_text_that_the_model_repeats_is_not_a_draft(model, squares_table, tmp_path):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    model.caption(table, out=tmp_path / "knowing.csv")
    os.utime(table)
    assert cutline.evaluate(table, model=model, metrics="rouge_l").images == 8
    os.utime(table, (1e9, 1e9))
    model.caption(table.parent, out=tmp_path / "unknowing.csv")
    assert cutline.evaluate(table, model=model, metrics="rouge_l").images == 8


def test_a_draft_copied_from_another_image_is_human_text(model, directory):
    (draft,) = model.caption(directory / "001.png", write="txt")
    (directory / "002.txt").write_text(draft.caption)
    assert model.caption(directory, write="txt", **SECOND_PASS_OPTIONS).kept == 1


def test_an_accepted_caption_is_returned_written_and_replaced_by_a_later_one(model, directory):
    model.caption(directory, write="txt")
    accept_caption(directory / "002.png", "Scarlet.")
    results = model.caption(directory, **SECOND_PASS_OPTIONS)
    assert [(row.caption[:7], row.confidence == 1) for row in results] == [
        ("Better:", False),
        ("Scarlet", True),
        ("Better:", False),
    ]
    for text in ("Scarlet.", "Crimson."):
        accept_caption(directory / "002.png", text)
        assert len(model.caption(directory, write="txt")) == 1 and read_captions(directory)[1] == text
    (directory / "002.txt").write_text("Edited since.")
    assert model.caption(directory, write="txt").kept == 1 and read_captions(directory)[1] == "Edited since."


def test_training_learns_accepted_captions(squares_table, tiny_settings, tmp_path):
    data = shutil.copytree(squares_table.parent, tmp_path / "data")
    for number in range(1, 11):
        accept_caption(data / f"{number:03}.png", "Accepted.")
    assert (
        cutline.train(data, tmp_path / "model", set=tiny_settings | {"training.epochs": 1}).training["train_pictures"]
        == 8
    )


def test_a_correction_is_keyed_by_image_content_and_not_by_name(directory):
    accept_caption(directory / "001.png", "Mine.")
    shutil.copy(directory / "001.png", directory / "moved.png")
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Rating", "5")
    Image.open(directory / "moved.png").save(directory / "001.png", pnginfo=tags)
    assert [correction.text for correction in find_corrections([directory / "moved.png", directory / "001.png"])] == [
        "Mine."
    ] * 2
    shutil.copy(directory / "002.png", directory / "001.png")
    assert find_corrections([directory / "001.png"]) == [None]


def test_a_conflicting_correction_rolls_back_the_transaction(directory):
    accept_caption(directory / "001.png", "First tab.")
    with pytest.raises(CorrectionConflictError):
        store_corrections(
            [
                CorrectionChange(directory / "002.png", None, None, "Fine."),
                CorrectionChange(directory / "001.png", None, None, "Second."),
            ]
        )
    assert [correction and correction.text for correction in find_corrections(sorted(directory.iterdir()))] == [
        "First tab.",
        None,
        None,
    ]


def test_a_newer_or_corrupt_database_stops_the_run_before_anything_is_written(model, directory):
    with open_transaction(write=True):
        pass
    with closing(sqlite3.connect(get_database_path())) as connection:
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(CutlineError, match="later version"):
        model.caption(directory, write="txt")
    get_database_path().write_bytes(b"damaged" * 999)
    with pytest.raises(CutlineError, match="CUTLINE_HOME"):
        model.caption(directory, write="txt")
    assert not list(directory.glob("*.txt"))


def test_a_template_uses_the_filled_row_when_another_product_lists_the_image(model, directory):
    table, out = directory / "export.csv", directory / "out.csv"
    table.write_text("sku,name,base_image,base_image_label,additional_images\n1,Sofa,,,001.png\n2,Lamp,001.png,,\n")
    model.caption(table, fill="base_image_label", out=out, template="{name}: {caption}")
    assert out.read_text().splitlines()[2].startswith("2,Lamp,001.png,Lamp: ")


def test_a_magento_draft_follows_a_correction_in_another_label_column(model, directory):
    export, first, second, third = (directory / f"{index}.csv" for index in range(4))
    header = "sku,base_image,base_image_label,additional_images,additional_image_labels\n"
    export.write_text(f'{header}1,001.png,,"001.png,002.png",\n')
    model.caption(export, fill="additional_image_labels", out=first)
    first.write_text(first.read_text().replace("001.png,,", "001.png,Mine,"))
    [problem] = model.caption(first, fill="base_image_label", out=second).problems
    assert "fill 'additional_image_labels'" in problem.message
    for _ in range(2):  # The second run resumes the first.
        assert not model.caption(first, fill="additional_image_labels", out=third).problems
        assert third.read_text() == f'{header}1,001.png,Mine,"001.png,002.png","Mine,A red square on black."\n'
