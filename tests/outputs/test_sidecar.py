import pytest
from PIL import Image

from cutline.annotations.authorship import apply_corrections
from cutline.annotations.drafts import Draft, GeneratedText, insert_drafts
from cutline.datasets.read import read_dataset
from cutline.media.images import compute_content_key
from cutline.outputs.sidecar import XmpSidecars
from tests.datasets.test_directories import build_exif, build_iptc
from tests.photos import (
    LONG_TEXT,
    SPECIAL_CHARACTER_TEXT,
    build_bag,
    build_language_alternative,
    build_packet,
    fill_targets,
    get_problem_kinds,
    get_write_targets,
    needs_exiftool,
    read_files,
    read_tags,
    read_texts,
    write_all_targets,
)

BLOCKS = """<?xml version="1.0" encoding="UTF-8"?>
<!-- a remark --><x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<r:Description r:about="" xmlns:dt="http://darktable.sf.net/" dt:note="one&#xA;two" xmlns:dc="urn:another" dc:x="1">
 <dt:history><r:Seq><r:li dt:operation="exposure" dt:params="00ff"/></r:Seq></dt:history></r:Description>
<r:Description r:about="" xmlns:d="http://purl.org/dc/elements/1.1/" d:description="Old" d:subject="Pet"/>
<r:Description r:about="" xmlns:t="http://ns.adobe.com/tiff/1.0/"><t:ImageDescription>Older</t:ImageDescription>
</r:Description></r:RDF></x:xmpmeta>"""


def read_target_texts(data):
    return [target.texts for target in get_write_targets(XmpSidecars(), data)]


@needs_exiftool
def test_exiftool_reads_the_caption_and_all_existing_properties(make_file, tmp_path):
    make_file("a.jpg")
    body = build_language_alternative("dc:description", de="Ein Hund", x_default="Old") + build_bag("dc:subject", "Pet")
    sidecar = make_file(
        "a.XMP", build_packet(body + build_bag("lr:hierarchicalSubject", "Animal|Pet"), 'xmp:Rating="4" crs:Tint="+5"')
    )
    before = read_tags(sidecar)
    assert write_all_targets(XmpSidecars(), tmp_path, SPECIAL_CHARACTER_TEXT + "\x07", ("pet", "R&D", "r&d")) == {}
    assert read_tags(sidecar) == before | {
        "XMP-dc:Description": SPECIAL_CHARACTER_TEXT,
        "XMP-tiff:ImageDescription": SPECIAL_CHARACTER_TEXT,
        "XMP-iptcCore:AltTextAccessibility": SPECIAL_CHARACTER_TEXT,
        "XMP-dc:Subject": ["Pet", "R&D"],
        "XMP-lr:HierarchicalSubject": ["Animal|Pet", "R&D"],
    }
    assert before["XMP-dc:Description-de"] == "Ein Hund"
    assert sidecar.read_text("utf-8").startswith("<?xpacket begin") and len(read_files(tmp_path)) == 2
    assert list(read_texts(tmp_path / "a.jpg").values()) == [(SPECIAL_CHARACTER_TEXT,)]


def test_namespace_prefixes_blocks_and_attributes_are_preserved(make_file, tmp_path):
    make_file("a.jpg")
    sidecar = make_file("a.jpg.xmp", BLOCKS)
    assert read_target_texts(tmp_path) == [("Old", "Older")]
    write_all_targets(XmpSidecars(), tmp_path, keywords=("dog",))
    content = sidecar.read_text()
    expected_fragments = (
        "<?xml ",
        "<!-- a remark -->",
        'dt:note="one&#10;two"',
        'dc:x="1"',
        '<r:li dt:operation="exposure"',
    )
    assert all(part in content for part in expected_fragments) and "Old" not in content
    assert "<d:subject><r:Bag><r:li>Pet</r:li><r:li>dog</r:li></r:Bag></d:subject>" in content
    assert read_target_texts(tmp_path) == [("A dog.",)]


@pytest.mark.parametrize("caption", [LONG_TEXT, "猫" * 300, "A digital camera", "<br>", "{" + LONG_TEXT + "}"])
def test_caption_round_trips_and_alt_text_is_truncated(make_file, tmp_path, caption):
    make_file("a.jpg")
    write_all_targets(XmpSidecars(), tmp_path, caption)
    variants = XmpSidecars().get_stored_variants(caption)
    assert read_target_texts(tmp_path) == [variants] and read_texts(tmp_path) == {"a.jpg": (caption,)}
    assert len(variants[-1]) <= 250 and caption.startswith(variants[-1])


def test_alt_text_is_truncated_at_a_word_boundary():
    assert XmpSidecars().get_stored_variants("word " * 49 + "and, extraordinary")[1] == "word " * 49 + "and"


@pytest.mark.parametrize(
    ("present_names", "expected_names"),
    [
        ("a.jpg", "a.jpg.xmp"),
        ("a.NEF", "a.xmp"),
        ("a.jpg a.xmp", "a.xmp"),
        ("a.jpg a.xmp a.jpg.xmp", "a.xmp a.jpg.xmp"),
        ("a.NEF a.NEF.xmp", "a.NEF.xmp"),
        ("a.NEF a.jpg", "a.xmp"),
        ("a.NEF a.jpg a.NEF.xmp", "a.NEF.xmp a.jpg.xmp"),
        ("a.NEF a.jpg a.jpg.xmp", "a.xmp a.jpg.xmp"),
        ("a.NEF a.jpg a.png", "a.xmp a.png.xmp"),
        ("a.jpg a.png", "a.jpg.xmp a.png.xmp"),
    ],
)
def test_sidecar_selection_depends_on_existing_files(make_file, tmp_path, present_names, expected_names):
    for name in present_names.split():
        make_file(name, build_packet() if name.endswith("xmp") else None)
    before = read_files(tmp_path)
    assert write_all_targets(XmpSidecars(), tmp_path) == {}
    assert {name for name, content in read_files(tmp_path).items() if content != before.get(name)} == set(
        expected_names.split()
    )
    assert set(read_texts(tmp_path).values()) == set(read_target_texts(tmp_path)) == {("A dog.",)}


def test_ambiguous_sidecar_is_neither_modified_nor_shadowed(make_file, tmp_path):
    make_file("a.jpg"), make_file("a.png"), make_file("a.xmp", build_packet())
    before = read_files(tmp_path)
    assert write_all_targets(XmpSidecars(), tmp_path) == {"a.jpg": "shared", "a.png": "shared"}
    assert read_files(tmp_path) == before


def test_raw_jpeg_pair_draft_is_excluded_from_training_until_edited(make_file, tmp_path):
    raw, _, _ = make_file("a.NEF", b"raw"), make_file("a.jpg"), make_file("a.NEF.xmp", build_packet())
    destination = XmpSidecars()
    [target] = get_write_targets(destination, raw)
    insert_drafts(
        [GeneratedText(target.sample, "A dog.", target.file, Draft("", 1.0, compute_content_key(target.sample.image)))]
    )
    fill_targets(destination, [target])
    assert [(sample.name, sample.texts) for sample in apply_corrections(read_dataset(tmp_path).samples)] == [
        ("a.jpg", ())
    ]
    make_file("a.NEF.xmp", build_packet(build_language_alternative("dc:description", x_default="Rex")))
    assert [sample.texts for sample in apply_corrections(read_dataset(tmp_path).samples)] == [("Rex",)]


def test_target_texts_include_embedded_descriptions_but_not_boilerplate(make_file, tmp_path):
    image = Image.new("RGB", (8, 8))
    image.save(tmp_path / "a.jpg", exif=build_exif("Grandmother"), extra=build_iptc(b"Granny"))
    image.save(tmp_path / "b.jpg", exif=build_exif("OLYMPUS DIGITAL CAMERA"))
    image.save(tmp_path / "c.nef", "TIFF", description="From the RAW")
    make_file("a.xmp", build_packet()), make_file("c.jpg"), make_file("d.jpg")
    make_file("d.xmp", build_packet(build_language_alternative("dc:description", x_default="SONY DSC", de="Oma")))
    assert read_target_texts(tmp_path) == [("Granny", "Grandmother"), (), ("From the RAW",), ("Oma",)]


@needs_exiftool
def test_new_sidecar_copies_embedded_catalog_properties(tmp_path):
    embedded_xmp = build_packet(build_bag("dc:subject", "Rex"), 'xmp:Rating="5" crs:Tint="+5"').encode()
    artist = build_exif("My dog")
    artist[0x013B] = "Ann"
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", xmp=embedded_xmp, exif=artist)
    write_all_targets(XmpSidecars(), tmp_path, "", ("dog",))
    assert {tag: value for tag, value in read_tags(tmp_path / "a.jpg.xmp").items() if tag.startswith("XMP")} == {
        "XMP-xmp:Rating": 5,
        "XMP-dc:Creator": "Ann",
        "XMP-dc:Description": "My dog",
        "XMP-dc:Subject": ["Rex", "dog"],
        "XMP-lr:HierarchicalSubject": ["Rex", "dog"],
    }


@pytest.mark.parametrize(
    "content",
    [
        build_packet()[:-60],
        "<html/>",
        b"\0" * 9,
        '<!DOCTYPE x [<!ENTITY a "b">]>' + build_packet("<dc:title>&a;</dc:title>"),
    ],
)
def test_corrupt_sidecar_is_reported_and_not_modified(make_file, tmp_path, content):
    make_file("a.jpg"), make_file("a.xmp", content)
    before = read_files(tmp_path)
    assert write_all_targets(XmpSidecars(), tmp_path) == {"a.jpg": "damaged"}
    assert read_files(tmp_path) == before


def test_concurrent_sidecar_edits_are_preserved(make_file, tmp_path):
    make_file("a.jpg"), make_file("b.jpg")
    destination = XmpSidecars()
    targets = get_write_targets(destination, tmp_path)
    make_file("a.xmp", build_packet(build_language_alternative("dc:description", x_default="Mine")))
    rated_sidecar = make_file("b.xmp", build_packet(attributes='xmp:Rating="3"'))
    fill_targets(destination, targets)
    assert get_problem_kinds(destination) == {"a.jpg": "changed"}
    assert read_texts(tmp_path) == {"a.jpg": ("Mine",), "b.jpg": ("A dog.",)}
    assert 'xmp:Rating="3"' in rated_sidecar.read_text("utf-8") and len(read_files(tmp_path)) == 4


@needs_exiftool
def test_a_new_sidecar_has_no_date(tmp_path):
    embedded_xmp = build_packet(
        build_bag("dc:date", "2024-07-01"), 'photoshop:DateCreated="2024-07-01T18:30:00" xmp:Rating="2"'
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", xmp=embedded_xmp.encode())
    assert write_all_targets(XmpSidecars(), tmp_path) == {}
    sidecar_tags = read_tags(tmp_path / "a.jpg.xmp")
    assert sidecar_tags["XMP-xmp:Rating"] == 2
    assert [tag for tag in sidecar_tags if "Date" in tag] == []


@needs_exiftool
def test_raw_and_jpeg_keep_their_different_ratings(tmp_path):
    image = Image.new("RGB", (8, 8))
    image.save(tmp_path / "a.NEF", "TIFF", tiffinfo={700: build_packet(attributes='xmp:Rating="0"').encode()})
    image.save(tmp_path / "a.jpg", xmp=build_packet(attributes='xmp:Rating="5"').encode())
    assert write_all_targets(XmpSidecars(), tmp_path) == {}
    assert [read_tags(tmp_path / name)["XMP-xmp:Rating"] for name in ("a.xmp", "a.jpg.xmp")] == [0, 5]
