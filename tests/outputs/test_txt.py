import errno
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from cutline.datasets.sample import Sample
from cutline.outputs.file_destination import TextSidecars
from cutline.outputs.sidecar import XmpSidecars
from tests.photos import fill_targets, get_problem_kinds, get_write_targets, read_files, read_texts, write_all_targets

unix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks and permissions")


def test_a_caption_is_one_line_of_utf8_that_reads_back(make_file, tmp_path):
    make_file("a.b.jpg")
    caption = "\ufeff Cafe\u0301\r\nwith\u2028猫\0 \ud800"
    assert write_all_targets(TextSidecars(), tmp_path, caption, ("dog",)) == {}
    assert (tmp_path / "a.b.txt").read_bytes() == "Café with 猫\n".encode()
    assert (
        read_texts(tmp_path)["a.b.jpg"]
        == get_write_targets(TextSidecars(), tmp_path)[0].texts
        == TextSidecars().get_stored_variants(caption)
    )


def test_no_file_is_ever_empty(make_file, tmp_path):
    make_file("a.jpg")
    assert write_all_targets(TextSidecars(), tmp_path, " \n") == {"a.jpg": "empty"}
    assert write_all_targets(TextSidecars(), tmp_path, "", ("dog",)) == {}
    assert list(read_files(tmp_path)) == ["a.jpg"]


@pytest.mark.parametrize(
    ("name", "conflicting_name"), [("a.jpg", "a.png"), ("é.jpg", "E\u0301.PNG"), ("a.jpg.png", "a.jpg")]
)
def test_sidecar_shared_by_two_images_is_not_written(make_file, tmp_path, name, conflicting_name):
    image, _ = make_file(name), make_file(conflicting_name)
    before = read_files(tmp_path)
    assert write_all_targets(TextSidecars(), image) == {str(image): "shared"}
    assert read_files(tmp_path) == before


def test_raw_jpeg_pair_and_repeated_image_have_one_target(make_file, tmp_path):
    raw, jpeg = make_file("a.NEF", b"raw"), make_file("a.jpg")
    for data in (tmp_path, [raw, jpeg, jpeg], raw):
        assert [(target.sample.image.path, target.file.name) for target in get_write_targets(TextSidecars(), data)] == [
            (jpeg, "a.txt")
        ]


@pytest.mark.parametrize("content", ["猫".encode("shift_jis"), "A dog".encode("utf-16-le"), None])
def test_a_file_that_cannot_be_read_is_never_replaced(make_file, tmp_path, content):
    make_file("a.jpg")
    make_file("a.txt", content) if content else (tmp_path / "a.txt").mkdir()
    before = read_files(tmp_path)
    assert write_all_targets(TextSidecars(), tmp_path) == {"a.jpg": "damaged"}
    assert read_files(tmp_path) == before


def test_concurrent_edit_is_preserved(make_file, tmp_path):
    make_file("a.jpg"), make_file("b.jpg")
    destination = TextSidecars()
    targets = get_write_targets(destination, tmp_path)
    make_file("a.txt", "Mine")
    fill_targets(destination, targets)
    assert read_texts(tmp_path) == {"a.jpg": ("Mine",), "b.jpg": ("A dog.",)}
    assert get_problem_kinds(destination) == {"a.jpg": "changed"}


def test_image_without_a_file_has_no_target(tmp_path):
    destination = TextSidecars()
    images = {"bytes": b"x", "image": Image.new("RGB", (1, 1)), "gone": tmp_path / "no" / "a.jpg"}
    assert destination.find_targets([Sample(name, name, image) for name, image in images.items()]) == []
    assert get_problem_kinds(destination) == {"bytes": "no-file", "image": "no-file", "gone": "missing"}


@unix_only
def test_permissions_and_symlinks_are_preserved_and_read_only_paths_are_reported(make_file, tmp_path):
    for name in ("a.jpg", "b.jpg", "c.jpg", "d.jpg", "locked/e.jpg"):
        make_file(name)
    make_file("a.txt", "Old").chmod(0o640)
    make_file("b.txt", "Old").chmod(0o444)
    link_target = make_file("store/text", "Old")
    for name in ("c.txt", "d.txt"):
        (tmp_path / name).symlink_to(link_target)
    (tmp_path / "locked").chmod(0o555)
    assert write_all_targets(TextSidecars(), tmp_path) == {
        "b.jpg": "read-only",
        "d.jpg": "shared",
        "locked/e.jpg": "read-only",
    }
    assert (tmp_path / "a.txt").stat().st_mode & 0o777 == 0o640
    assert (tmp_path / "c.txt").is_symlink()
    assert [(tmp_path / f"{name}.txt").read_text() for name in "abc"] == ["A dog.\n", "Old", "A dog.\n"]


def test_full_disk_fails_one_image_and_preserves_its_text(make_file, tmp_path, monkeypatch):
    make_file("a.jpg"), make_file("a.txt", "Old"), make_file("b.jpg")
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    assert write_all_targets(TextSidecars(), tmp_path) == {"a.jpg": "failed"}
    assert read_texts(tmp_path) == {"a.jpg": ("Old",), "b.jpg": ("A dog.",)}
    assert len(read_files(tmp_path)) == 4


@pytest.mark.parametrize("destination_type", [TextSidecars, XmpSidecars])
def test_directory_is_listed_once(make_file, tmp_path, monkeypatch, destination_type):
    samples = [Sample(name, name, make_file(f"{name}.jpg")) for name in "abc"]
    listed_directories, listdir = [], os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda directory: listed_directories.append(Path(directory)) or listdir(directory)
    )
    assert len(destination_type().find_targets(samples)) == 3
    assert listed_directories == [tmp_path]
