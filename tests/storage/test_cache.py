import pytest

from cutline.storage.cache import get_or_compute, read_entry, write_entry


@pytest.mark.parametrize("content", [b"", b"features"])
def test_an_entry_round_trips_and_leaves_no_temporary_file(tmp_path, content):
    write_entry(path := tmp_path / "new" / "key", content)
    assert read_entry(path) == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "corrupt",
    [lambda entry: entry[:-1], lambda entry: b"F" + entry[1:], lambda entry: bytes(len(entry)), lambda _: b""],
)
def test_a_damaged_entry_is_recomputed(tmp_path, corrupt):
    write_entry(path := tmp_path / "key", b"features")
    path.write_bytes(corrupt(path.read_bytes()))
    assert get_or_compute(path, lambda: b"recomputed") == b"recomputed"
    assert get_or_compute(path, pytest.fail) == b"recomputed"


def test_an_entry_under_another_key_is_a_miss(tmp_path):
    write_entry(tmp_path / "key", b"features")
    assert read_entry((tmp_path / "key").rename(tmp_path / "other")) is None


def test_an_unwritable_entry_is_skipped(tmp_path):
    (tmp_path / "file").touch()
    assert get_or_compute(tmp_path / "file" / "key", lambda: b"features") == b"features"
