from pathlib import PurePosixPath, PureWindowsPath

import pytest

from cutline.datasets import locate
from cutline.datasets.locate import ImageLocator, is_foreign_share


@pytest.mark.parametrize(
    ("name", "base", "expected"),
    [
        ("//host/a.jpg", "C:/shop", True),
        ("//host", "shop", True),
        (r"\/host\share\a.jpg", "shop", True),
        (r"\\?\UNC\host\share\a.jpg", "C:/shop", True),
        (r"\??\UNC\host\share\a.jpg", "shop", True),
        (r"\\host\share\a.jpg", "//nas/share/shop", True),
        (r"\\NAS\share\other\a.jpg", "//nas/share/shop", False),
        (r"D:\photos\a.jpg", "C:/shop", False),
        ("/photos/a.jpg", "shop", False),
    ],
)
def test_only_the_base_network_share_is_trusted_on_windows(name, base, expected):
    assert is_foreign_share(name, PureWindowsPath(base)) == expected
    assert not is_foreign_share(name, PurePosixPath(base))


def test_a_path_on_a_foreign_share_is_only_looked_up_in_the_base_directory(make_file, tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "is_foreign_share", lambda *_: True)
    base, name = make_file("shop/b.jpg").parent, str(make_file("outside/a.jpg"))
    assert ImageLocator(base, ["."], [name]).find_image(name) is None
    assert ImageLocator(base, ["."], []).get_expected_path("//host/a.jpg") == base / "host/a.jpg"
    assert ImageLocator(base, ["."], []).find_image("//host/share/b.jpg") == base / "b.jpg"
