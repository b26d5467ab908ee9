"""`caption` with each XMP destination, read back with exiftool."""

import json
import shutil

import pytest
from PIL import Image

import cutline
from cutline.annotations.authorship import apply_corrections
from cutline.annotations.corrections import CorrectionChange, store_corrections
from cutline.datasets.read import read_dataset
from tests.photos import (
    LONG_TEXT,
    build_language_alternative,
    build_packet,
    needs_exiftool,
    read_files,
    read_tags,
    run_exiftool,
)

pytestmark = needs_exiftool
HUMAN_TEXT = "Felix on his 10th birthday"
CAPTION_TAGS = ("Description", "ImageDescription", "AltTextAccessibility", "Caption-Abstract")


@pytest.fixture(scope="module")
def model(trained_directory):
    return cutline.load(trained_directory)


@pytest.fixture
def image(squares_table, tmp_path):
    path = tmp_path / "photos" / "a.jpg"
    path.parent.mkdir()
    with Image.open(squares_table.parent / "001.png") as source:
        source.convert("RGB").save(path)
    return path


def get_target(image, write):
    return image.with_name("a.jpg.xmp") if write == "xmp" else image


def read_captions(file):
    return {value for tag, value in read_tags(file).items() if tag.partition(":")[2] in CAPTION_TAGS}


def read_human_texts(directory):
    return [text for sample in apply_corrections(read_dataset(directory).samples) for text in sample.texts]


def edit_tags(file, *assignments):
    run_exiftool("-overwrite_original", *assignments, file)


@pytest.fixture
def copy_to_another_computer(tmp_path, monkeypatch):
    def copy_to_another_computer(image):
        monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "other-home"))
        return shutil.copytree(image.parent, tmp_path / "copy") / image.name

    return copy_to_another_computer


def test_embedding_keeps_a_description_without_letters(model, image):
    edit_tags(image, "-XMP:Description=❤️🎂🎉", "-EXIF:ImageDescription=❤️🎂🎉")
    assert model.caption(image, write="embed").kept == 1
    assert read_captions(image) == {"❤️🎂🎉"}


@pytest.mark.parametrize("write", ["embed", "lightroom"])
@pytest.mark.parametrize("sidecar_name", ["a.jpg.xmp", "a.xmp", "a.NEF.xmp"])
def test_embedding_keeps_a_human_description_in_a_sidecar(model, image, write, sidecar_name):
    if sidecar_name != "a.jpg.xmp":
        image.with_name("a.NEF").write_bytes(b"raw")
    sidecar = image.with_name(sidecar_name)
    sidecar.write_text(build_packet(build_language_alternative("dc:description", x_default=HUMAN_TEXT)), "utf-8")
    expected_files = read_files(image.parent)
    assert model.caption(image, write=write).kept == 1
    assert read_files(image.parent) == expected_files
    [row] = model.caption(image, write=write, overwrite=True)
    assert read_captions(image) == read_captions(sidecar) == {row.caption}
    assert "XMP-tiff:ImageDescription" not in read_tags(image)


@pytest.mark.parametrize(("first_write", "second_write"), [("xmp", "embed"), ("embed", "xmp")])
def test_a_draft_in_one_file_does_not_count_as_written_to_the_other(model, image, first_write, second_write):
    [row] = model.caption(image, write=first_write)
    assert model.caption(image, write=second_write).done == 1
    assert read_captions(image) == read_captions(get_target(image, "xmp")) == {row.caption}
    assert model.caption(image, write=second_write).earlier == 1


@pytest.mark.parametrize("write", ["xmp", "embed", "lightroom"])
def test_a_correction_propagates_to_fields_that_contain_the_draft(model, image, write):
    edit_tags(image, "-EXIF:ImageDescription=SONY DSC", "-XMP-tiff:ImageDescription=SONY DSC", "-IPTC:City=Bonn")
    model.caption(image, write=write)
    target = get_target(image, write)
    edit_tags(target, f"-XMP-dc:Description={LONG_TEXT}")
    assert model.caption(image, write=write).kept == 1
    alt_text = read_tags(target)["XMP-iptcCore:AltTextAccessibility"]
    assert read_captions(target) == {LONG_TEXT, alt_text}
    assert LONG_TEXT.startswith(alt_text) and len(alt_text) <= 250
    assert read_human_texts(image) == [LONG_TEXT]


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_a_correction_does_not_replace_another_human_text(model, image, write):
    model.caption(image, write=write)
    target = get_target(image, write)
    edit_tags(target, f"-XMP-dc:Description={HUMAN_TEXT}", "-XMP-iptcCore:AltTextAccessibility=A boy with a cake")
    model.caption(image, write=write)
    assert read_captions(target) == {HUMAN_TEXT, "A boy with a cake"}


def test_a_sidecar_correction_propagates_to_the_embedded_draft(model, image):
    model.caption(image, write="embed")
    image.with_name("a.jpg.xmp").write_text(
        build_packet(build_language_alternative("dc:description", x_default=HUMAN_TEXT)), "utf-8"
    )
    model.caption(image, write="embed")
    assert read_captions(image) == {HUMAN_TEXT}


def test_only_a_newer_embedded_text_propagates_to_a_sidecar_draft(model, image):
    edit_tags(image, "-XMP-dc:Description=Old")
    [row] = model.caption(image, write="xmp", overwrite=True)
    assert model.caption(image, write="xmp").earlier == 1
    assert read_captions(get_target(image, "xmp")) == {row.caption}
    edit_tags(image, f"-XMP-dc:Description={HUMAN_TEXT}")
    model.caption(image, write="xmp")
    assert read_captions(get_target(image, "xmp")) == {HUMAN_TEXT}


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_provenance_is_copied_with_the_file(model, image, write, copy_to_another_computer):
    [row] = model.caption(image, write=write)
    provenance = json.loads(read_tags(get_target(image, write))["XMP-cutline:Provenance"])
    assert (provenance["version"], provenance["confidence"]) == (1, row.confidence)
    image = copy_to_another_computer(image)
    assert read_human_texts(image.parent) == []
    assert model.caption(image, write=write).earlier == 1
    model.caption(image, write=write, template="Better: {caption}")
    assert read_captions(get_target(image, write)) == {f"Better: {row.caption}"}


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_an_edited_draft_is_human_text_on_another_computer(model, image, write, copy_to_another_computer):
    model.caption(image, write=write)
    edit_tags(get_target(image, write), f"-XMP-dc:Description={HUMAN_TEXT}")
    image = copy_to_another_computer(image)
    assert read_human_texts(image.parent) == [HUMAN_TEXT]
    assert model.caption(image, write=write).kept == 1
    assert read_captions(get_target(image, write)) == {HUMAN_TEXT}


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_an_accepted_draft_is_human_text_on_another_computer(model, image, write, copy_to_another_computer):
    [row] = model.caption(image, write=write)
    store_corrections([CorrectionChange(image, None, None, row.caption)])
    model.caption(image, write=write)
    assert read_human_texts(copy_to_another_computer(image)) == [row.caption]


def test_a_draft_that_a_manager_copied_to_a_sidecar_is_still_a_draft(model, image, copy_to_another_computer):
    [row] = model.caption(image, write="embed")
    image.with_name("a.jpg.xmp").write_text(
        build_packet(build_language_alternative("dc:description", x_default=row.caption)), "utf-8"
    )
    image = copy_to_another_computer(image)
    assert read_human_texts(image) == []
    model.caption(image, write="xmp", template="Better: {caption}")
    assert read_captions(get_target(image, "xmp")) == {f"Better: {row.caption}"}


@pytest.mark.parametrize("replacement", ['"version": 2', '"version": '])
def test_a_later_or_malformed_provenance_leaves_the_text_human(model, image, replacement, copy_to_another_computer):
    [row] = model.caption(image, write="xmp")
    sidecar = get_target(image, "xmp")
    sidecar.write_text(sidecar.read_text("utf-8").replace('"version": 1', replacement), "utf-8")
    assert read_human_texts(copy_to_another_computer(image)) == [row.caption]


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_copies_of_a_correction_follow_the_next_correction(model, image, write):
    model.caption(image, write=write)
    target = get_target(image, write)
    for correction in ("Felix", HUMAN_TEXT):
        edit_tags(target, f"-XMP-dc:Description={correction}")
        assert read_human_texts(image) == [correction]
        model.caption(image, write=write)
        assert read_captions(target) == {correction}
    edit_tags(target, "-XMP-iptcCore:AltTextAccessibility=A boy with a cake")
    model.caption(image, write=write)
    assert read_captions(target) == {HUMAN_TEXT, "A boy with a cake"}
