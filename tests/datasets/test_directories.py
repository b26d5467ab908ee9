import struct
import sys
import tarfile
import tracemalloc

import pytest
from PIL import Image

from cutline.datasets import directories
from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.media.images import PictureError, load_image

XMP = """<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:description><rdf:Alt>
<rdf:li xml:lang="de">Ein Café</rdf:li><rdf:li xml:lang="x-default">A café &amp; bar</rdf:li>
</rdf:Alt></dc:description></rdf:Description></rdf:RDF></x:xmpmeta>"""
unix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks and newlines in names")


def read_names(data):
    return [sample.name for sample in read_dataset(data, require_texts=False).samples]


def read_texts(data):
    return {sample.name: sample.texts for sample in read_dataset(data).samples}


def test_images_are_found_recursively_and_hidden_files_are_ignored(make_file, tmp_path):
    expected_names = ["B.JPEG", "a b.png", "x/same.webp", "y/same.webp", "猫.heic"]
    for name in (*expected_names, "._a.jpg", ".git/a.jpg", "__MACOSX/a.jpg", "x/@eaDir/a.jpg", "notes.pdf"):
        make_file(name)
    assert read_names(tmp_path) == expected_names
    assert read_names(tmp_path / ".git") == ["a.jpg"]


@unix_only
def test_symlinks_are_followed_without_cycles(make_file, tmp_path):
    for name in ("root/real/a\nb.jpg", "outside/c.jpg", "beside.jpg"):
        make_file(name)
    for link, target in {"again": "real", "real/up": "..", "top": "..", "out": "../outside", "self": "self"}.items():
        (tmp_path / "root" / link).symlink_to(target)
    assert read_names(tmp_path / "root") == ["out/c.jpg", "real/a\nb.jpg"]


def test_sidecars_have_one_caption_per_line(make_file, tmp_path):
    for name in "abcdef":
        make_file(f"{name}.jpg")
    make_file("a.txt", "One\r\n\r\nTwo\r\n".encode("utf-8-sig"))
    make_file("b.jpg.TXT", "Café".encode("cp1252"))
    make_file("c.caption", "A sentence")
    make_file("c.txt", "tags, only")
    make_file("d.txt", "")
    make_file("d.xmp", XMP)
    make_file("e.jpg.xmp", "<broken")
    expected = [("One", "Two"), ("Café",), ("A sentence",), ("A café & bar",), (), ()]
    assert list(read_texts(tmp_path).values()) == expected
    problems = [(problem.kind, problem.where) for problem in read_dataset(tmp_path).problems]
    assert problems == [("unreadable-text", "e.jpg"), ("no-text", "e.jpg"), ("no-text", "f.jpg")]
    assert read_dataset(tmp_path, require_texts=False).problems == ()


def build_exif(description):
    tags = Image.Exif()
    tags[0x010E] = description
    return tags


def build_iptc(caption):
    record = b"\x1c\x02\x78" + struct.pack(">H", len(caption)) + caption
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(record)) + record
    return b"\xff\xed" + struct.pack(">H", len(block) + 2) + block


@pytest.mark.parametrize(
    ("name", "metadata", "expected"),
    [
        ("a.jpg", {"xmp": XMP.encode(), "exif": build_exif("Older")}, ("A café & bar",)),
        ("a.webp", {"xmp": XMP.encode()}, ("A café & bar",)),
        ("a.jpg", {"extra": build_iptc("A café".encode())}, ("A café",)),
        ("a.jpg", {"xmp": b"<broken", "exif": build_exif("A café".encode())}, ("A café",)),
        ("a.png", {"exif": build_exif("A dog")}, ("A dog",)),
        ("a.tif", {"description": "A dog"}, ("A dog",)),
        ("a.jpg", {"exif": build_exif("A black digital camera")}, ("A black digital camera",)),
        ("a.jpg", {"exif": build_exif("OLYMPUS DIGITAL CAMERA         ")}, ()),
        ("a.jpg", {"exif": build_exif("SONY DSC")}, ()),
        ("a.jpg", {"exif": build_exif("DCIM\\100GOPRO\\GOPR0001.JPG")}, ()),
    ],
)
def test_embedded_description_is_read_unless_it_is_boilerplate(tmp_path, name, metadata, expected):
    Image.new("RGB", (8, 8)).save(tmp_path / name, **metadata)
    assert read_texts(tmp_path) == {name: expected}


def test_hugging_face_layout_provides_texts_and_splits(make_file, tmp_path):
    for name in ("train/a.jpg", "train/more/b.jpg", "train/unlisted.jpg", "validation/a.jpg"):
        make_file(name)
    make_file("train/metadata.csv", "file_name,text\na.jpg,One\nmore/b.jpg,Two\ngone.jpg,Three\n")
    make_file("validation/metadata.jsonl", '{"file_name": "a.jpg", "text": "Four"}\n')
    dataset = read_dataset(tmp_path)
    assert [(sample.name, sample.texts, sample.split) for sample in dataset.samples] == [
        ("train/a.jpg", ("One",), "train"),
        ("train/gone.jpg", ("Three",), "train"),
        ("train/more/b.jpg", ("Two",), "train"),
        ("train/unlisted.jpg", (), "train"),
        ("validation/a.jpg", ("Four",), "val"),
    ]
    assert [problem.where for problem in dataset.problems] == ["train/gone.jpg", "train/unlisted.jpg"]


@pytest.mark.parametrize("header", ["file_name,year", "file_name,year,text"])
def test_uncaptioned_metadata_row_falls_back_to_sidecar(make_file, tmp_path, header):
    make_file("a.jpg")
    make_file("b.jpg")
    make_file("a.txt", "A dog")
    make_file("metadata.csv", f"{header}\na.jpg,2020\nb.jpg,2021\n")
    samples = read_dataset(tmp_path).samples
    assert [(sample.texts, sample.fields["year"]) for sample in samples] == [(("A dog",), "2020"), ((), "2021")]
    assert samples[0].text_file == tmp_path / "a.txt"


def test_invalid_metadata_file_raises_only_if_texts_are_required(make_file, tmp_path):
    make_file("a.jpg")
    make_file("metadata.csv", "station,depth\n1,20\n")
    assert read_names(tmp_path) == ["a.jpg"]
    with pytest.raises(CutlineError, match=r"metadata\.csv"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("files", [("train_1.jpg", "test_1.jpg"), ("train/a.jpg", "bus/a.jpg"), ("train/a.jpg",)])
def test_split_is_not_inferred_from_an_ambiguous_name(make_file, tmp_path, files):
    for name in files:
        make_file(name)
    assert {sample.split for sample in read_dataset(tmp_path).samples} == {None}


def test_source_list_preserves_order_duplicates_and_missing_images(make_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = Image.new("RGB", (2, 2))
    make_file("b.jpg")
    make_file("a.scan")
    dataset = read_dataset(iter(["b.jpg", image, "gone.jpg", "a.scan", "b.jpg", image]), require_texts=False)
    expected = ["b.jpg", "image-1", "gone.jpg", "a.scan", "b.jpg (2)", "image-5"]
    assert [sample.name for sample in dataset.samples] == [sample.id for sample in dataset.samples] == expected
    assert [(problem.kind, problem.where) for problem in dataset.problems] == [("missing-picture", "gone.jpg")]


def test_sidecars_in_a_source_list_are_read_with_their_images(make_file):
    image, sidecar = make_file("a.jpg"), make_file("a.txt", "A dog")
    assert read_texts([image, sidecar]) == {str(image): ("A dog",)}


def test_duplicate_names_are_prefixed_with_their_directory(make_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x/a.jpg", "x/b.jpg", "y/a.jpg", "z/c.jpg"):
        make_file(name)
    assert read_names(["x", "y", "z"]) == ["x/a.jpg", "x/b.jpg", "y/a.jpg", "c.jpg"]


def test_conflicting_ids_are_replaced_with_names(make_file):
    files = [make_file(f"{name}.csv", f"image_id,image,caption\n1,{name}.jpg,A dog\n") for name in "ab"]
    assert [sample.id for sample in read_dataset(files).samples] == ["a.jpg", "b.jpg"]


def test_empty_missing_or_invalid_source_raises(tmp_path):
    for data, message in ((tmp_path, "no images"), (tmp_path / "a.jpg", "no such file"), ([3], "expected a path")):
        with pytest.raises(CutlineError, match=message):
            read_dataset(data)


def test_memory_overhead_per_sample_is_bounded(make_file, tmp_path):
    for number in range(500):
        make_file(f"{number:08}.jpg", b"")
    tracemalloc.start()
    samples = read_dataset(tmp_path, require_texts=False).samples
    lengths = sum(len(str(sample.image.path)) for sample in samples)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (allocated_bytes - lengths) / len(samples) < 350


def test_unsupported_formats_are_counted_in_a_warning(make_file, tmp_path, monkeypatch):
    monkeypatch.setattr(directories, "log_warning", (warnings := []).append)
    for name in ("a.jpg", "b.psd", "inner/c.PSD", "d.jxr", "e.pdf", ".f.svg"):
        make_file(name)
    assert read_names(tmp_path) == ["a.jpg"]
    assert warnings == ["Skipped 3 image files of unsupported format (1 JXR, 2 PSD)."]


@pytest.mark.parametrize("prefix", [".", ""])
def test_a_tar_is_read_with_or_without_a_dot_prefix(make_file, tmp_path, prefix):
    image, _, _ = make_file("in/a.jpg"), make_file("in/a.txt", "A dog"), make_file("in/inner/b.jpg")
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "in", prefix)
    assert read_texts(f"tar://::{path}") == {"a.jpg": ("A dog",), "inner/b.jpg": ()}
    assert read_names(f"tar://inner::{path}") == ["b.jpg"]
    assert load_image(read_dataset(f"tar://a.jpg::{path}").samples[0].image) == load_image(image)
    with pytest.raises(PictureError, match="put tar://:: before its path"):
        load_image(path)
