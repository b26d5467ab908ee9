"""Camera boilerplate is not human text, and human text is not boilerplate."""

from datetime import date, timedelta

import pytest
from PIL import Image

from cutline.outputs.embed import EmbeddedMetadata
from cutline.outputs.sidecar import XmpSidecars
from tests.photos import (
    build_language_alternative,
    build_packet,
    fill_targets,
    get_write_targets,
    needs_exiftool,
    read_tags,
    read_texts,
    write_all_targets,
)

CODE = "M2E6L0-0R350B362"


def save_image(path, description, make=None, model=None, day=None, with_xmp=False):
    exif = Image.Exif()
    exif.update(
        {tag: value for tag, value in {0x010E: description.encode(), 0x010F: make, 0x0110: model}.items() if value}
    )
    if day is not None:
        exif.get_ifd(0x8769)[0x9003] = f"{date(2024, 1, 1) + timedelta(day):%Y:%m:%d} 12:00:00"
    xmp = (
        build_packet(build_language_alternative("dc:description", x_default=description.replace("<", "&lt;"))).encode()
        if with_xmp
        else b""
    )
    Image.new("RGB", (8, 8)).save(path, exif=exif, xmp=xmp)
    return path


@pytest.mark.parametrize("with_xmp", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "❤️🎂🎉",
        "<unknown man>",
        "{Grandma}",
        "Oz",
        "???",
        "Dav",
        "rex",
        "1987",
        "Our new Huawei",
        "Anna: 5, Bo: 7, Cy: 9",
    ],
)
def test_human_text_is_read_in_every_field(tmp_path, text, with_xmp):
    save_image(tmp_path / "a.jpg", text, None if text == "rex" else "HUAWEI", with_xmp=with_xmp)
    assert read_texts(tmp_path) == {"a.jpg": (text,)}


@pytest.mark.parametrize(
    ("text", "make", "model", "is_boilerplate_in_xmp"),
    [
        ("_cuva", None, None, True),
        ("HELLOMOTO", None, None, True),
        ("bsh", None, None, True),
        ("MOULTRIE DIGITAL GAME CAMERA", None, None, True),
        ("<KENOX S1050  / Samsung S1050>", None, None, True),
        ("smart", "HUAWEI", "CTR-AL00", True),
        ("smart", None, None, False),
        ("Digital Camera", None, None, False),
        ("edf", "HUAWEI", "EML-L29", False),
        ("Acme TC-8 trail cam", "ACME", "TC-8", False),
        ("CameraID=2.FrameCount=15.profileID=1.Version=9", None, None, False),
    ],
)
def test_boilerplate_depends_on_the_field_and_the_camera(tmp_path, text, make, model, is_boilerplate_in_xmp):
    save_image(tmp_path / "exif.jpg", text, make, model)
    save_image(tmp_path / "xmp.jpg", text, make, model, with_xmp=True)
    assert read_texts(tmp_path) == {"exif.jpg": (), "xmp.jpg": () if is_boilerplate_in_xmp else (text,)}


@pytest.mark.parametrize(
    ("text", "shared_count", "day_step", "expected"),
    [(CODE, 12, 3, ()), (CODE, 12, 1, (CODE,)), (CODE, 10, 3, (CODE,)), ("Our garden", 12, 3, ("Our garden",))],
)
def test_code_shared_by_a_cameras_images_over_weeks_is_boilerplate(tmp_path, text, shared_count, day_step, expected):
    for index in range(12):
        save_image(tmp_path / f"{index}.jpg", text if index < shared_count else "", "Acme", day=index * day_step)
    assert read_texts(tmp_path)["0.jpg"] == expected


@needs_exiftool
def test_a_resumed_run_still_recognizes_shared_boilerplate(tmp_path):
    directory = tmp_path / "first"
    directory.mkdir()
    for index in range(10):
        save_image(directory / f"{index}.jpg", CODE, "Acme", day=index * 3)
    with EmbeddedMetadata() as destination:
        fill_targets(destination, get_write_targets(destination, directory)[:3])
    assert list(read_texts(directory.rename(tmp_path / "second")).values()) == [("A dog.",)] * 3 + [()] * 7


@needs_exiftool
def test_replaced_boilerplate_is_recoverable(make_file, tmp_path):
    image = save_image(tmp_path / "a.jpg", "smart")
    assert write_all_targets(EmbeddedMetadata(), image) == write_all_targets(EmbeddedMetadata(), image, "A cat.") == {}
    sidecar = make_file("a.xmp", build_packet(build_language_alternative("dc:description", x_default="dav")))
    assert write_all_targets(XmpSidecars(), image) == {}
    assert read_tags(image)["IFD0:ImageDescription"] == "A cat."
    assert [read_tags(file)["XMP-cutline:ReplacedDescriptions"] for file in (image, sidecar)] == ["smart", "dav"]


@needs_exiftool
def test_boilerplate_is_not_copied_to_a_new_sidecar(tmp_path):
    save_image(tmp_path / "a.jpg", "_cuva", with_xmp=True)
    write_all_targets(XmpSidecars(), tmp_path, "", ("dog",))
    assert "XMP-dc:Description" not in read_tags(tmp_path / "a.jpg.xmp")
