import json
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.cli.main import main
from cutline.models.dual_encoder import embedder
from cutline.retrieval import duplicates
from cutline.vision.thumbnails import ThumbnailCache

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPECTED_GROUPS = [["train/cat.png", "val/small.jpg", "train/=crop.jpg"]]


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_MIN_SIMILARITY", -1)  # The tiny encoder is untrained.
    cat, directory = Image.open(EXAMPLES / "cat.jpg"), tmp_path / "photos"
    images = {
        "train/cat.png": cat,
        "val/small.jpg": cat.reduce(2),
        "val/cup.jpg": Image.open(EXAMPLES / "coffee.jpg"),
    }
    for name, image in (images | {"train/=crop.jpg": cat.crop((30, 20, cat.width - 9, cat.height))}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
        (directory / name).with_suffix(".txt").write_text("A caption.")
    return directory


def test_groups_reach_every_output_and_no_file_changes(directory, tiny_siglip, tmp_path, capsys):
    contents = {path: path.read_bytes() for path in directory.rglob("*.*")}
    arguments = ["search", str(directory), "--duplicates", "--model", str(tiny_siglip)]
    for options in (["--out", str(tmp_path / "a.html")], ["--out", str(tmp_path / "a.csv"), "--json"], []):
        assert main([*arguments, *options]) == 0
    output, log = capsys.readouterr()
    *json_lines, first, second, third = output.splitlines()
    assert json.loads("".join(json_lines)) == [[first, second, third]] == EXPECTED_GROUPS
    assert "3 of the 4 images form 1 group of duplicates." in log
    assert (tmp_path / "a.csv").read_text().splitlines()[:2] == ['"group","image"', '1,"train/cat.png"']
    page = BeautifulSoup((tmp_path / "a.html").read_bytes(), "html.parser")
    assert [[image["alt"] for image in page.select(".grid img")]] == EXPECTED_GROUPS and page.title.text == "Duplicates"
    assert [caption.text.endswith("crop") for caption in page.select("figcaption")] == [False, False, True]
    assert contents == {path: path.read_bytes() for path in directory.rglob("*.*")}
    with pytest.raises(CutlineError, match="Omit the query"):
        cutline.search(directory, "a cat", duplicates=True)


def test_indexing_caches_the_thumbnails(directory, tiny_siglip, monkeypatch):
    monkeypatch.setattr(embedder, "THUMBNAIL_SIZE", 8)  # The tiny encoder's input then counts as detailed enough.
    for path in directory.rglob("*.jpg"):
        path.write_bytes(path.read_bytes() + b"uncached")
    key = cutline.Library(directory, model=tiny_siglip)._collection.get_content_keys()["val/cup.jpg"]
    assert ThumbnailCache().get(key).startswith(b"\xff\xd8")


def test_inspect_reports_near_duplicates_across_splits_once_they_are_indexed(directory, tiny_siglip):
    assert cutline.inspect(directory).problems == ()
    cutline.search(directory, model=tiny_siglip)
    (problem,) = cutline.inspect(directory).problems
    assert problem.kind == "near-duplicate-across-splits" and not problem.is_failure
    assert str(problem) == "val/small.jpg: is in val but is a near-duplicate of train/cat.png in train"
