import sys

import pytest

from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError


def read_paths(data, directory):
    return [sample.image.path.absolute().relative_to(directory).as_posix() for sample in read_dataset(data).samples]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("Rome [2019]/*.jpg", ["Rome [2019]/a.jpg", "Rome [2019]/b.jpg"]),
        ("Rome [2019]/?.png", ["Rome [2019]/c.png"]),
        ("**/*.png", ["Rome [2019]/c.png", "d.png"]),
        ("Rome*/*", ["Rome [2019]/a.jpg", "Rome [2019]/b.jpg", "Rome [2019]/c.png"]),
    ],
)
def test_wildcards_expand_to_sorted_paths(make_file, tmp_path, monkeypatch, pattern, expected):
    for name in ("b.jpg", "a.jpg", "c.png", "._a.jpg"):
        make_file(f"Rome [2019]/{name}")
    make_file("Rome [2019]/a.txt", "A dog."), make_file("d.png")
    monkeypatch.chdir(tmp_path)
    assert read_paths(pattern, tmp_path) == read_paths(tmp_path / pattern, tmp_path) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names cannot contain wildcards")
def test_an_existing_path_is_not_expanded(make_file, tmp_path):
    make_file("ab.jpg")
    assert read_paths(make_file("a?.jpg"), tmp_path) == ["a?.jpg"]


def test_a_pattern_without_matches_is_named_in_the_error(tmp_path):
    with pytest.raises(CutlineError, match=r"\*\.jpg: no such file"):
        read_dataset(tmp_path / "*.jpg")
