from PIL import Image

from cutline.api.caption.image_fields import PATH_FIELDS, read_image_fields
from cutline.datasets.read import read_dataset
from cutline.datasets.sample import Sample
from cutline.media.metadata.fields import XMP_FIELDS
from cutline.media.urls import get_download_path
from cutline.storage.cache import get_cache_directory
from tests.photos import build_language_alternative, build_packet, needs_exiftool, run_exiftool


def read_nonempty_fields(data):
    fields = read_image_fields(read_dataset(data, require_texts=False).samples[0])
    assert tuple(fields) == PATH_FIELDS + XMP_FIELDS
    return {name: value for name, value in fields.items() if value}


def test_an_image_without_metadata_has_its_path(make_file, tmp_path, monkeypatch):
    monkeypatch.chdir(make_file("Rome/a.b.jpg").parent)
    make_file("Rome/a.b.xmp", "<damaged")
    assert read_nonempty_fields(tmp_path) == {
        "name": "a.b.jpg",
        "stem": "a.b",
        "folder": "Rome",
        "path": "Rome/a.b.jpg",
    }
    assert read_nonempty_fields("a.b.jpg")["folder"] == "Rome"
    assert read_image_fields(Sample(0, "x/c.png", b"damaged"))["stem"] == "c"


@needs_exiftool
def test_each_field_comes_from_the_sidecar_else_xmp_else_iptc_else_exif(make_file, tmp_path):
    image = tmp_path / "a.jpg"
    Image.new("RGB", (8, 8)).save(image)
    run_exiftool(
        "-overwrite_original",
        *("-EXIF:Artist=Camera owner", "-EXIF:Copyright=Ann", "-EXIF:DateTimeOriginal=1999:12:31 23:59:00"),
        *("-IPTC:By-line=Zoë", "-IPTC:City=Bonn", "-IPTC:Keywords=a", "-IPTC:Keywords=b", "-IPTC:Headline=Old"),
        *("-XMP:Headline=News", "-XMP:Title=Old", "-XMP-iptcExt:Event=Fair", "-XMP:LocationShownCountryName=Germany"),
        *("-XMP:PersonInImage=Ann", "-XMP:PersonInImage=Cy", "-XMP:RegionPersonDisplayName=Bo"),
        "-XMP-mwg-rs:RegionInfo={RegionList=[{Name=Ann,Type=Face},{Name=Rex,Type=Pet}]}",
        image,
    )
    make_file(
        "a.XMP",
        build_packet(
            build_language_alternative("dc:title", de="Dom", x_default="The\ncathedral"), 'photoshop:City="Köln"'
        ),
    )
    assert {name: value for name, value in read_nonempty_fields(tmp_path).items() if name in XMP_FIELDS} == {
        "Title": "The cathedral",
        "City": "Köln",
        "Headline": "News",
        "Event": "Fair",
        "Country": "Germany",
        "People": "Ann, Bo, Cy",
        "Creator": "Zoë",
        "Keywords": "a, b",
        "Copyright": "Ann",
        "Date": "1999-12-31",
        "Year": "1999",
    }


def test_path_fields_of_a_downloaded_image_come_from_its_url():
    url = "https://example.org/chairs/red%20oak.jpg?v=1"
    fields = read_image_fields(Sample(0, url, get_download_path(get_cache_directory("downloads"), url)))
    assert [fields[name] for name in PATH_FIELDS] == ["red oak.jpg", "red oak", "chairs", url]
