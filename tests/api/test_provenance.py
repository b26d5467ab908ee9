"""A draft is tied to the image that it was generated for, and is still a draft on another computer."""

import json
import os
import shutil
import sys

import pytest
from openpyxl import load_workbook
from PIL import Image, PngImagePlugin

import cutline
from cutline import CutlineError
from cutline.annotations import image_keys
from cutline.annotations.authorship import apply_corrections
from cutline.annotations.corrections import CorrectionChange, store_corrections
from cutline.annotations.drafts import Draft, GeneratedText, find_drafts, insert_drafts
from cutline.annotations.manifest import MANIFEST_NAME
from cutline.datasets.read import read_dataset
from cutline.datasets.sample import Sample
from cutline.media.images import compute_content_key
from tests import tiny

NAMES = ["001.png", "002.png", "003.png"]
CAPTIONS = ["A red square on white.", "A red square on black.", "A green square on white."]
EMBED = pytest.param("embed", marks=pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool"))
SIDECARS = ["txt", "xmp", EMBED]
FILES = ["out.csv", "out.jsonl", "out.xlsx"]


@pytest.fixture(scope="module")
def model(trained_directory):
    return cutline.load(trained_directory)


@pytest.fixture
def directory(squares_table, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    for name in NAMES:
        shutil.copy(squares_table.parent / name, directory)
    tiny.write_table(directory / "shop.csv", [("image", "caption"), *((name, "") for name in NAMES)])
    return directory


@pytest.fixture
def copy_to_other_computer(tmp_path, monkeypatch):
    """Copy a directory, with modification times earlier than any draft, and switch to an empty record."""

    def copy_directory(directory):
        copy = shutil.copytree(directory, tmp_path / "other" / "copy")
        for path in copy.iterdir():
            os.utime(path, (1e9, 1e9))
        monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "other" / "home"))
        return copy

    return copy_directory


def run_caption(model, directory, output, **options):
    if output == "filled.csv":
        return model.caption(directory / "shop.csv", fill="caption", out=directory / output, **options)
    return model.caption(directory, **({"out": directory / output} if "." in output else {"write": output}), **options)


def read_samples(directory, output):
    samples = read_dataset(directory / output if "." in output else directory).samples
    return sorted(samples, key=lambda sample: str(sample.id))


def read_captions(directory, output):
    return [" | ".join(sample.texts) for sample in read_samples(directory, output)]


def replace_pixels(path, source):
    """Replace the pixels and keep the embedded metadata, as an image editor does."""
    metadata = PngImagePlugin.PngInfo()
    with Image.open(path) as old, Image.open(source) as new:
        for key, text in old.text.items():
            metadata.add_itxt(key, text)
        pixels = new.copy()
    pixels.save(path, pnginfo=metadata)


def edit_caption(directory, output):
    """Change the second image's caption to "Scarlet on black."."""
    path = directory / {"txt": "002.txt", "xmp": "002.png.xmp", "embed": "002.png"}.get(output, output)
    if output == "embed":
        metadata = PngImagePlugin.PngInfo()
        with Image.open(path) as image:
            for key, text in image.text.items():
                metadata.add_itxt(key, text.replace(CAPTIONS[1], "Scarlet on black."))
            pixels = image.copy()
        pixels.save(path, pnginfo=metadata)
    elif output == "out.xlsx":
        book = load_workbook(path)
        book.active["B3"] = "Scarlet on black."
        book.save(path)
    else:
        path.write_bytes(path.read_bytes().replace(CAPTIONS[1].encode(), b"Scarlet on black."))


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("output", [*SIDECARS, *FILES, "out.json", "filled.csv"])
def test_a_replaced_image_gets_a_new_caption(model, directory, output, is_copied, copy_to_other_computer):
    run_caption(model, directory, output)
    directory = copy_to_other_computer(directory) if is_copied else directory
    replace_pixels(directory / "001.png", directory / "003.png")
    results = run_caption(model, directory, output)
    assert ([row.image for row in results], results.earlier) == (["001.png"], 2)
    assert read_captions(directory, output) == [CAPTIONS[2], *CAPTIONS[1:]]
    assert run_caption(model, directory, output).earlier == 3


@pytest.mark.parametrize("output", [*SIDECARS, *FILES])
def test_human_text_stays_when_its_image_is_replaced(model, directory, output):
    run_caption(model, directory, output)
    edit_caption(directory, output)
    replace_pixels(directory / "002.png", directory / "003.png")
    assert not run_caption(model, directory, output)
    assert read_captions(directory, output)[1] == "Scarlet on black."


@pytest.mark.parametrize("output", ["txt", "out.csv"])
def test_versions_of_an_image_that_get_the_same_caption_are_each_captioned_once(model, directory, output):
    path, original = directory / "001.png", (directory / "001.png").read_bytes()
    for content, expected_count in [(original, 3), (original + b"\0", 1), (original + b"\0", 0), (original, 0)]:
        path.write_bytes(content)
        assert len(run_caption(model, directory, output)) == expected_count


def test_a_caption_that_equals_the_tables_own_text_is_replaced_with_its_image(model, directory):
    table = tiny.write_table(directory / "known.csv", [("image", "caption"), *zip(NAMES, CAPTIONS, strict=True)])
    model.caption(table, out=directory / "out.csv")
    (directory / "001.png").write_bytes((directory / "003.png").read_bytes() + b"\0")
    assert [row.caption for row in model.caption(table, out=directory / "out.csv")] == [CAPTIONS[2]]
    os.utime(table)
    assert [sample.texts for sample in apply_corrections(read_dataset(table).samples)] == [
        (caption,) for caption in CAPTIONS
    ]


def test_resuming_reads_only_the_images_whose_fingerprint_changed(model, directory, monkeypatch):
    read_paths = []
    monkeypatch.setattr(image_keys, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(
        image_keys, "compute_content_key", lambda image: read_paths.append(image.path) or compute_content_key(image)
    )
    run_caption(model, directory, "txt")
    os.utime(directory / "002.png", (1e9, 1e9))
    assert [run_caption(model, directory, "txt").earlier for _ in range(2)] == [3, 3]
    assert read_paths == [directory / "002.png"]


@pytest.mark.parametrize("output", [*SIDECARS, *FILES, "filled.csv"])
def test_drafts_are_known_on_another_computer_and_edits_are_human(model, directory, output, copy_to_other_computer):
    run_caption(model, directory, output)
    edit_caption(directory, output)
    copy = copy_to_other_computer(directory)
    assert [sample.texts for sample in apply_corrections(read_samples(copy, output))] == [
        (),
        ("Scarlet on black.",),
        (),
    ]
    if "." in output:
        source, output = copy / output, f"second-{output}"
        model.caption(source, fill="caption", out=copy / output, template="New: {caption}")
    else:
        run_caption(model, copy, output, template="New: {caption}")
    assert read_captions(copy, output) == [f"New: {CAPTIONS[0]}", "Scarlet on black.", f"New: {CAPTIONS[2]}"]


@pytest.mark.parametrize("output", SIDECARS)
def test_a_draft_accepted_unchanged_is_human_on_another_computer(model, directory, output, copy_to_other_computer):
    run_caption(model, directory, output)
    store_corrections([CorrectionChange(directory / "001.png", None, None, CAPTIONS[0])])
    assert [len(run_caption(model, directory, output)) for _ in range(2)] == [1, 0]
    samples = apply_corrections(read_dataset(copy_to_other_computer(directory)).samples)
    assert [sample.texts for sample in samples] == [(CAPTIONS[0],), (), ()]


def test_train_and_inspect_see_drafts_and_no_extra_data(model, directory, tiny_settings, copy_to_other_computer):
    problems = cutline.inspect(directory).problems
    run_caption(model, directory, "txt")
    copy = copy_to_other_computer(directory)
    assert [path.name for path in copy.glob(".*")] == [MANIFEST_NAME]
    assert {problem.kind for problem in cutline.inspect(copy).problems if problem not in problems} == {"draft"}
    with pytest.raises(CutlineError, match="All 3 texts are Cutline's own unedited drafts"):
        cutline.train(copy, copy / "model", set=tiny_settings)


def test_drafts_are_identified_at_a_url(model, directory, copy_to_other_computer):
    run_caption(model, directory, "txt")
    edit_caption(directory, "txt")
    samples = apply_corrections(read_dataset(copy_to_other_computer(directory).as_uri()).samples)
    assert [sample.texts for sample in samples] == [(), ("Scarlet on black.",), ()]


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
@pytest.mark.parametrize("output", ["xmp", "embed", "lightroom"])
def test_writing_a_raw_and_jpeg_pair_does_not_count_as_changing_it(model, directory, output):
    for path in directory.glob("*.png"):
        Image.open(path).save(path.with_suffix(".jpg"))
        path.rename(path.with_suffix(".NEF"))
    paths = sorted(directory.glob("*.jpg"))
    assert [model.caption(paths, write=output).done for _ in range(2)] == [3, 0]


def test_a_table_saved_under_another_name_keeps_its_drafts(model, directory, monkeypatch, tmp_path):
    run_caption(model, directory, "out.csv")
    (directory / "corrected.csv").write_text((directory / "out.csv").read_text().replace(CAPTIONS[1], "Mine."))
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "empty"))
    assert [sample.texts for sample in apply_corrections(read_samples(directory, "corrected.csv"))] == [
        (),
        ("Mine.",),
        (),
    ]


def test_a_filled_copy_in_another_directory_knows_the_drafts_in_other_columns(model, directory, monkeypatch, tmp_path):
    table = tiny.write_table(directory / "two.csv", [("image", "caption", "note"), *((n, "", "") for n in NAMES)])
    model.caption(table, fill="caption", out=directory / "first.csv")
    (copy := tmp_path / "elsewhere" / "second.csv").parent.mkdir()
    model.caption(directory / "first.csv", fill="note", out=copy, template="Note: {caption}")
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "empty"))
    assert model.caption(copy, fill="caption", out=tmp_path / "third.csv", images=directory, beam=1).done == 3


@pytest.mark.parametrize("output", ["txt", "out.csv"])
def test_resuming_restores_a_missing_manifest_once(model, directory, output, copy_to_other_computer):
    run_caption(model, directory, output)
    (directory / MANIFEST_NAME).unlink()
    assert [run_caption(model, directory, output).earlier for _ in range(2)] == [3, 3]
    assert len((directory / MANIFEST_NAME).read_text().split()) == 3
    assert not any(
        sample.texts for sample in apply_corrections(read_samples(copy_to_other_computer(directory), output))
    )


def test_the_hidden_records_hold_no_path(model, directory):
    model.caption([directory / name for name in NAMES], write="txt")
    model.caption(directory, out=directory / "out.csv")
    model.caption(directory / "shop.csv", fill="caption", out=directory / "filled.csv", images=directory)
    records = [path.read_text() for path in directory.glob(".*")]
    assert len(records) == 3 and not any(directory.name in text or directory.parent.name in text for text in records)


def test_a_caption_file_is_not_continued_from_another_directory(model, directory, tmp_path):
    model.caption(directory, out=tmp_path / "out.csv")
    with pytest.raises(CutlineError, match="the source of the"):
        model.caption(shutil.copytree(directory, tmp_path / "others"), out=tmp_path / "out.csv")


def test_a_torn_manifest_line_is_skipped_and_a_later_version_is_refused(model, directory, monkeypatch, tmp_path):
    (manifest := directory / MANIFEST_NAME).write_text('[1]\n{"version":1,"te')
    run_caption(model, directory, "txt")
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "empty"))
    assert run_caption(model, directory, "txt").earlier == 3
    manifest.write_text(json.dumps({"version": 2}))
    with pytest.raises(CutlineError, match="later version"):
        run_caption(model, directory, "txt")


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("has_record", [False, True])
def test_finding_drafts_is_linear_in_images_that_share_a_caption(tmp_path, monkeypatch, has_record, is_moved):
    def count_executed_lines(image_count):
        (directory := tmp_path / str(image_count)).mkdir()
        monkeypatch.setenv("CUTLINE_HOME", str(directory / "home"))
        images = [Sample(n, f"{n}.png", directory / f"{n}.png") for n in range(image_count)]
        draft, table = Draft("settings", 0.5, compute_content_key(b"identical")), directory / "out.csv"
        insert_drafts([GeneratedText(sample, "A square.", table, draft) for sample in images])
        (directory / (MANIFEST_NAME if has_record else "home/record.sqlite")).unlink()
        samples = [
            Sample(
                s.id,
                "moved/" * is_moved + s.name,
                b"identical" if is_moved else s.image,
                ("A square.",),
                text_file=table,
            )
            for s in images
        ]
        line_count, previous_trace = 0, sys.gettrace()

        def count_line(*_):
            nonlocal line_count
            line_count += 1
            return count_line

        sys.settrace(count_line)
        try:
            drafts = find_drafts(samples)
        finally:
            sys.settrace(previous_trace)
        assert drafts == [{"A square.": draft}] * image_count
        return line_count

    assert count_executed_lines(400) < 4.2 * count_executed_lines(100)
