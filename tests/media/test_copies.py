from unittest.mock import Mock

from cutline.media import copies
from cutline.media.images import to_image_source


def test_only_files_with_a_recurring_size_and_middle_block_are_hashed(make_file, tmp_path, monkeypatch):
    contents = ["head-one", "head-two", "HEAD-one", "longer than the others", "head-one"]
    paths = [make_file(f"{index}.tif", content) for index, content in enumerate(contents)]
    paths += [tmp_path / "missing.tif", tmp_path / "also missing.tif"]
    monkeypatch.setattr(copies, "try_compute_content_key", compute_key := Mock(wraps=copies.try_compute_content_key))
    assert copies.find_copies(range(len(paths)), lambda index: to_image_source(paths[index])) == [[0, 4]]
    hashed_paths = {call.args[0].path for call in compute_key.call_args_list}
    assert hashed_paths & set(paths[:5]) == {paths[0], paths[2], paths[4]}
