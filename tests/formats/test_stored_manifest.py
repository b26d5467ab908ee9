"""A `.cutline-drafts` entry of each format version. Add one for a new version; never rewrite an old one."""

import pytest

from cutline.annotations.drafts import Draft, find_drafts
from cutline.datasets.sample import Sample

ENTRIES = {
    1: '{"version":1,"text":"4e0bbeeda5b7e278067ee36d","file":"86dacaabb397060cf489fad3",'
    '"image":"3a01aab5bbe95ee25bb5e6a4","image_key":"432e403cd2c14996c6bed73a34ce589d",'
    '"settings":"5f1543a241b7ebe8acacfb93","confidence":0.5364,"time":1799353510.3757346}',
}


@pytest.mark.parametrize("version", ENTRIES)
def test_a_stored_manifest_identifies_its_draft(tmp_path, version):
    (tmp_path / ".cutline-drafts").write_text(ENTRIES[version])
    texts = ("red white", "Edited.")
    sample = Sample(1, "http://127.0.0.1:18731/a.png", tmp_path / "a.png", texts, text_file=tmp_path / "f.csv")
    expected_draft = Draft("5f1543a241b7ebe8acacfb93", 0.5364, "432e403cd2c14996c6bed73a34ce589d")
    assert find_drafts([sample]) == [{"red white": expected_draft}]
