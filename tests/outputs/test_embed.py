import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from PIL import Image, PngImagePlugin

from cutline.errors import CutlineError
from cutline.media.images import load_image
from cutline.outputs.embed import EmbeddedMetadata, LightroomMetadata
from tests.datasets.test_directories import build_exif
from tests.media.test_images import HEIC, build_dng
from tests.photos import (
    LONG_TEXT,
    SPECIAL_CHARACTER_TEXT,
    build_packet,
    fill_targets,
    get_problem_kinds,
    get_write_targets,
    needs_exiftool,
    read_files,
    read_tags,
    read_texts,
    run_exiftool,
    write_all_targets,
)

pytestmark = needs_exiftool
unix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks and newlines in names")


def create_image(path, **metadata):
    path.parent.mkdir(exist_ok=True)
    Image.radial_gradient("L").resize((32, 32)).convert("RGB").save(path, **metadata)
    return path


@pytest.mark.parametrize("caption", [SPECIAL_CHARACTER_TEXT, LONG_TEXT])
def test_every_format_preserves_pixels_and_round_trips(make_file, tmp_path, caption):
    pytest.importorskip("pi_heif"), pytest.importorskip("rawpy")
    suffixes = ("jpg", "jfif", "png", "tif", "webp", "gif", "avif", "jp2")
    images = [create_image(tmp_path / f"{suffix}.{suffix}") for suffix in suffixes]
    images += [make_file("h.heic", HEIC), make_file("d.dng", build_dng(images[0].read_bytes(), 1))]
    pixels = [load_image(image).tobytes() for image in images]
    with EmbeddedMetadata() as destination:
        fill_targets(destination, get_write_targets(destination, tmp_path), caption)
        assert destination.problems == []
        assert [target.texts for target in get_write_targets(destination, tmp_path)] == [
            destination.get_stored_variants(caption)
        ] * len(images)
    assert read_texts(tmp_path) == {image.name: (caption,) for image in images}
    assert [load_image(image).tobytes() for image in images] == pixels
    assert len(read_files(tmp_path)) == len(images)


def test_all_description_tags_are_updated_and_other_metadata_is_preserved(tmp_path):
    image = create_image(tmp_path / "a.jpg", exif=build_exif("Old"))
    initial_tags = (
        "-IPTC:Caption-Abstract=Older",
        "-IPTC:Keywords=Rex",
        "-IPTC:City=Köln",
        "-IPTCDigest=new",
        "-Artist=Ann",
    )
    run_exiftool("-overwrite_original", *initial_tags, "-XMP:Description-de=Hund", "-XMP:Rating=4", image)
    before = read_tags(image)
    with EmbeddedMetadata() as destination:
        [target] = get_write_targets(destination, tmp_path)
        assert set(target.texts) == {"Hund", "Old", "Older"}
        fill_targets(destination, [target], "A café", ("rex", "dog"))
        after = read_tags(image)
        fill_targets(destination, get_write_targets(destination, tmp_path), "猫", ("dog",))
    captions = ("IFD0:ImageDescription", "IPTC:Caption-Abstract", "XMP-dc:Description")
    assert after == {
        **before,
        **dict.fromkeys((*captions, "XMP-iptcCore:AltTextAccessibility"), "A café"),
        **dict.fromkeys(("IPTC:Keywords", "XMP-dc:Subject", "XMP-lr:HierarchicalSubject"), ["Rex", "dog"]),  # noqa: RUF024
        **dict.fromkeys(("File:CurrentIPTCDigest", "Photoshop:IPTCDigest"), after["File:CurrentIPTCDigest"]),
    }
    final_tags = read_tags(image)
    assert [final_tags.get(tag) for tag in captions] == ["猫", None, "猫"]
    assert (final_tags["IPTC:City"], final_tags["XMP-dc:Subject"]) == ("Köln", ["Rex", "dog"])


def test_keywords_preserve_the_description_and_existing_keywords_cause_no_write(tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Description", "Mine")
    image = create_image(tmp_path / "a.png", pnginfo=chunks)
    assert write_all_targets(EmbeddedMetadata(), tmp_path, "", ("1.50",)) == {}
    inode = image.stat().st_ino
    assert write_all_targets(EmbeddedMetadata(), tmp_path, "", ("1.50",)) == {}
    assert (read_texts(tmp_path), image.stat().st_ino) == ({"a.png": ("Mine",)}, inode)
    assert write_all_targets(EmbeddedMetadata(), tmp_path, "猫") == {}
    assert read_tags(image)["PNG:Description"] == "猫"


@unix_only
def test_special_file_names_are_literal_and_one_process_is_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["-all=.jpg", "a\n-execute\n$b @c.jpg", " #猫 %d *.jpg", "x\ny/a.jpg", "a |.jpg", os.fsdecode(b"\xe9.jpg")]
    for name in names[: 5 if sys.platform == "darwin" else 6]:
        create_image(tmp_path / name)
    processes, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: processes.append(popen(*a, **k)) or processes[-1])
    assert write_all_targets(EmbeddedMetadata(), ".") == {}
    assert set(read_texts(".").values()) == {("A dog.",)}
    assert [process.returncode for process in processes if "-stay_open" in process.args] == [0]


@unix_only
def test_permissions_and_symlinks_are_preserved(tmp_path):
    target = create_image(tmp_path / "store" / "a.jpg")
    target.chmod(0o640)
    (tmp_path / "link.jpg").symlink_to(target)
    assert write_all_targets(EmbeddedMetadata(), tmp_path) == {}
    assert (tmp_path / "link.jpg").is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert set(read_texts(tmp_path).values()) == {("A dog.",)}


def test_unwritable_files_are_reported_and_not_modified(make_file, tmp_path):
    make_file("a.NEF", b"raw"), create_image(tmp_path / "b.bmp"), create_image(tmp_path / "c.jpg").chmod(0o444)
    create_image(tmp_path / "d.tif", description="ImageJ=1.53\nimages=3")
    make_file("e.jpg", create_image(tmp_path / "a.jpg").read_bytes()[:100])
    before = read_files(tmp_path)
    expected = {"a.NEF": "raw", "b.bmp": "format", "c.jpg": "read-only", "d.tif": "format", "e.jpg": "failed"}
    assert write_all_targets(EmbeddedMetadata(), tmp_path) == expected
    assert [name for name, content in read_files(tmp_path).items() if content != before[name]] == ["a.jpg"]


def test_concurrent_edit_is_preserved_and_exiftool_crash_fails_one_image(tmp_path):
    for name in "abc":
        create_image(tmp_path / f"{name}.jpg", exif=build_exif("SONY DSC"))
    with EmbeddedMetadata() as destination:
        targets = get_write_targets(destination, tmp_path)
        assert [target.texts for target in targets] == [()] * 3
        create_image(tmp_path / "b.jpg", exif=build_exif("Mine"))
        destination._tool._process.kill()
        fill_targets(destination, targets)
    assert get_problem_kinds(destination) == {"a.jpg": "failed", "b.jpg": "changed"}
    assert list(read_texts(tmp_path).values()) == [(), ("Mine",), ("A dog.",)]


def test_without_exiftool_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CutlineError, match="brew install exiftool"), EmbeddedMetadata():
        pass


@pytest.mark.parametrize(("image_format", "name"), [("WEBP", "a.jpg"), ("PNG", "a.jpeg"), ("JPEG", "a.png")])
def test_format_is_detected_from_content(tmp_path, image_format, name):
    image = create_image(tmp_path / name, format=image_format)
    assert write_all_targets(EmbeddedMetadata(), tmp_path) == {}
    assert list(read_files(tmp_path)) == [name]
    assert (read_tags(image)["File:FileType"].split()[-1], read_tags(image)["XMP-dc:Description"]) == (
        image_format,
        "A dog.",
    )


def test_the_modification_time_is_kept(tmp_path):
    image, mtime_ns = create_image(tmp_path / "a.jpg"), 1_000_000_000_123_456_700
    os.utime(image, ns=(mtime_ns, mtime_ns))
    assert write_all_targets(EmbeddedMetadata(), tmp_path) == {}
    assert (image.stat().st_mtime_ns, read_tags(image)["XMP-dc:Description"]) == (mtime_ns, "A dog.")


def test_extended_attributes_and_the_creation_time_are_kept(tmp_path):
    image = create_image(tmp_path / "a.jpg")
    if sys.platform == "win32":
        Path(f"{image}:tag").write_bytes(b"red")
    elif sys.platform == "darwin":
        subprocess.run(["xattr", "-w", "tag", "red", image], check=True)
    else:
        try:
            os.setxattr(image, "user.tag", b"red")
        except OSError:
            pytest.skip("the file system has no extended attributes")
    creation_time = getattr(image.stat(), "st_birthtime", 0)
    assert write_all_targets(EmbeddedMetadata(), tmp_path) == {}
    assert getattr(image.stat(), "st_birthtime", 0) == pytest.approx(creation_time, abs=1e-3)
    if sys.platform == "win32":
        assert Path(f"{image}:tag").read_bytes() == b"red"
    elif sys.platform == "darwin":
        assert subprocess.check_output(["xattr", "-p", "tag", image]).strip() == b"red"
    else:
        assert os.getxattr(image, "user.tag") == b"red"


PAUSED_WRITER = """
import os, sys
from cutline.outputs.embed import EmbeddedMetadata
from tests.photos import write_all_targets

def pause(_):
    print(destination._tool._process.pid, flush=True)
    sys.stdin.read()

os.fsync, destination = pause, EmbeddedMetadata()
write_all_targets(destination, sys.argv[1])
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_a_killed_run_leaves_no_file_and_no_process(tmp_path, stop_method):
    image, temporary_directory = create_image(tmp_path / "photos" / "a.jpg"), tmp_path / "temporary"
    temporary_directory.mkdir()
    expected_files = read_files(image.parent)
    command, environment = (
        [sys.executable, "-c", PAUSED_WRITER, image],
        os.environ | {"TMPDIR": str(temporary_directory)},
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, cwd=Path(__file__).parents[2]
    ) as writer:
        exiftool_process = psutil.Process(int(writer.stdout.readline()))
        children = exiftool_process.parent().children()
        assert len(read_files(image.parent)) == 2
        getattr(writer, stop_method)()
        writer.wait()
    deadline = time.monotonic() + 30
    while any(map(is_alive, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert read_files(image.parent) == expected_files
    assert list(temporary_directory.iterdir()) == []


@pytest.mark.parametrize(
    ("present_names", "expected_names"),
    [
        ("a.jpg", "a.jpg"),
        ("a.NEF", "a.xmp"),
        ("a.NEF a.NEF.xmp", "a.xmp a.NEF.xmp"),
        ("a.NEF a.jpg", "a.xmp a.jpg"),
        ("a.dng b.tif b.tif.xmp", "a.dng b.tif"),
    ],
)
def test_lightroom_gets_a_sidecar_for_raw_and_embedded_metadata_otherwise(
    make_file, tmp_path, present_names, expected_names
):
    contents = {
        ".NEF": b"raw",
        ".xmp": build_packet(),
        ".dng": build_dng(create_image(tmp_path / "x" / "x.jpg").read_bytes(), 1),
    }
    directory = tmp_path / "photos"
    for path in map(directory.joinpath, present_names.split()):
        make_file(path, contents[path.suffix]) if path.suffix in contents else create_image(path)
    before = read_files(directory)
    assert write_all_targets(LightroomMetadata(), directory) == {}
    changed_names = {name for name, content in read_files(directory).items() if content != before.get(name)}
    assert changed_names == set(expected_names.split())
    assert {read_tags(directory / name)["XMP-dc:Description"] for name in changed_names} == {"A dog."}


def test_lightroom_needs_exiftool_only_to_embed(make_file, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert write_all_targets(LightroomMetadata(), make_file("a.NEF", b"raw")) == {}
    with pytest.raises(CutlineError, match="brew install exiftool"):
        write_all_targets(LightroomMetadata(), create_image(tmp_path / "b.jpg"))
