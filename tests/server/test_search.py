"""Full-text search and duplicates over HTTP."""

import os
import shutil

from tests.searching import create_random_images


def find_matches(client, query):
    hits = client.get("/api/search", params={"q": f'"{query}"'}).json()["hits"]
    return {hit["image"]: [(match["field"], match["text"]) for match in hit["matches"]] for hit in hits}


def test_table_cells_and_edits_are_found_but_drafts_are_not(serve, tmp_path):
    names = create_random_images(directory := tmp_path / "shop", 3)
    table = directory / "stock.csv"
    table.write_text(f"image,caption,series\n{names[0]},An oak chair,VASEN\n{names[1]},,\n{names[2]},A stool,\n")
    (directory / f"{names[2]}.txt").write_text("A sidecar")
    if os.name != "nt":
        (tmp_path / "private.txt").write_text("A secret")
        (directory / f"{names[0]}.txt").symlink_to(tmp_path / "private.txt")
    with serve(table) as client:
        rows = client.wait_for_tasks().get_rows()
        assert find_matches(client, "vasen") == {names[0]: [("series", "VASEN")]}
        assert list(find_matches(client, "sidecar")) == [names[2]] and find_matches(client, "secret") == {}
        assert rows[names[1]]["state"] == "draft" and find_matches(client, rows[names[1]]["text"]) == {}
        assert client.edit_caption(rows[names[0]], "A birch chair").status_code == 200
        assert find_matches(client, "chair") == {names[0]: [("caption", "A birch chair")]}
        assert find_matches(client, "oak") == {}
        (row,) = client.post("/app/search", params={"q": '"birch"'}).json()["rows"]
        assert (row["match"], row["matches"]) == ("clear", [{"field": "caption", "text": "A birch chair"}])


def test_duplicates_follow_a_rescan(client, image_directory):
    def get_groups():
        groups = client.request_json("/api/duplicates")["groups"]
        return [names for group in groups if "copy.png" in (names := [image["image"] for image in group])]

    assert get_groups() == []
    shutil.copy(image_directory / "003.png", image_directory / "copy.png")
    client.post("/app/rescan")
    client.wait_for_tasks()
    assert get_groups() == [["003.png", "copy.png"]]
