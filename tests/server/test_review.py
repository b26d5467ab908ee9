import base64
import json
import shutil

import pytest

import cutline
from cutline.annotations.corrections import CorrectionChange, store_corrections
from cutline.datasets.read import read_dataset
from cutline.datasets.sample import Sample
from cutline.outputs.result import Caption
from cutline.server.services.catalog import CatalogEntry
from cutline.server.services.review import build_queue, propose_replacements
from tests import tiny


def create_draft_entry(number, confidence=0.5, text="A draft."):
    entry = CatalogEntry(f"{number * 37 % 100:02}", Sample(number, f"{number}.jpg", b""), {}, None)
    entry.draft = Caption("", text, confidence, number, image_key=str(number))
    return entry


def undo_edits(client, rows):
    return client.post("/app/undo", json=[{"id": row["id"], "revision": row["revision"]} for row in rows])


def export_captions(client, **options):
    result = client.request_json("/app/export", options)
    return base64.b64decode(result["file"]["base64"]).decode() if result["file"] else result


def test_queue_orders_by_confidence_with_every_fifth_random_across_pages():
    entries = [create_draft_entry(number, number / 100) for number in range(1, 100)]
    queue = build_queue(entries, "draft", "", set(), 20)
    assert [position for position, (_, is_random) in enumerate(queue, 1) if is_random] == [5, 10, 15, 20]
    assert [entry.sample.id for entry, is_random in queue if not is_random] == list(range(1, 17))
    assert min(entry.confidence for entry, is_random in queue if is_random) > 0.17
    assert build_queue(entries, "draft", "", {entry.id for entry, _ in queue[:7]}, 13) == queue[7:]
    assert len({entry for entry, _ in build_queue(entries, "draft", "", set(), 500)}) == 99


@pytest.mark.parametrize(
    ("find", "replacement", "whole_words", "expected"),
    [
        ("cat", "dog", True, ["Dog and dog, a catalogue (1)."]),
        ("cat", "dog", False, ["Dog and dog, a dogalogue (1)."]),
        ("(1)", r"\1", True, [r"Cat and cat, a catalogue \1."]),
        ("(1)", "", True, ["Cat and cat, a catalogue."]),
        (".*", "x", False, []),
    ],
)
def test_replacement_is_literal_and_skips_drafts_by_default(find, replacement, whole_words, expected):
    entries, options = (
        [create_draft_entry(1, text="Cat and cat, a catalogue (1).")],
        {"match_case": False, "whole_words": whole_words},
    )
    assert [text for _, text in propose_replacements(entries, find, replacement, drafts=True, **options)] == expected
    assert not propose_replacements(entries, find, replacement, drafts=False, **options)


def test_deletion_removes_only_adjacent_spaces():
    entries = [create_draft_entry(1, text="Old rifle, .22 old calibre ; very old.")]
    (proposal,) = propose_replacements(entries, "old", "", match_case=False, whole_words=True, drafts=True)
    assert proposal.text == "rifle, .22 calibre ; very."


def test_an_edit_survives_a_restart_a_move_and_a_cleared_cache(
    serve, image_directory, trained_directory, tmp_path, monkeypatch
):
    with serve(image_directory) as client:
        rows = client.wait_for_tasks().get_rows()
        assert {name: row["text"] for name, row in rows.items()} == {
            result.image: result.caption for result in cutline.caption(image_directory, model=trained_directory)
        }
        assert client.edit_caption(rows["001.png"], " My own words. ").json()[0]["state"] == "accepted"
    moved_directory = image_directory.rename(tmp_path / "moved")
    (moved_directory / "001.png").rename(moved_directory / "renamed.png")
    assert cutline.caption(moved_directory / "renamed.png", model=trained_directory)[0].caption == "My own words."
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "empty"))
    with serve(moved_directory, model=tmp_path / "gone", matcher=tmp_path / "gone") as client:
        client.app_state.collection.load_task.wait()
        assert client.get_rows()["renamed.png"]["text"] == "My own words."
        response = client.post("/api/caption", content=(moved_directory / "002.png").read_bytes())
        assert (response.status_code, "no model directory" in response.text) == (503, True)
        assert client.edit_caption(client.get_rows()["002.png"], "Written without any model.").status_code == 200


def test_stale_revision_from_another_tab_or_server_conflicts(client, serve, image_directory):
    first, second, *_ = client.get_rows().values()
    with serve(image_directory) as other_client:
        other_client.wait_for_tasks()
        client.edit_caption(first, "First tab.")
        edits = [{"id": row["id"], "revision": 0, "text": "Second tab."} for row in (second, first)]
        assert client.post("/app/edits", json=edits).status_code == 409
        assert other_client.edit_caption(first, "Second server.").status_code == 409
        assert [row["text"] for row in other_client.get_rows().values()][:2] == ["First tab.", second["text"]]
        assert other_client.edit_caption(other_client.get_rows()[first["name"]], "Having seen it.").status_code == 200
    assert client.get_rows()[second["name"]]["state"] == "draft"


def test_undo_skips_a_caption_that_another_server_has_changed(client):
    rows = [client.edit_caption(row, "This server.").json()[0] for row in list(client.get_rows().values())[:2]]
    entry = client.app_state.collection.catalog[rows[0]["id"]]
    store_corrections([CorrectionChange(entry.sample.image, entry.correction, None, "Another server.")])
    assert [row["name"] for row in undo_edits(client, [*rows, {"id": "removed", "revision": 1}]).json()] == ["002.png"]
    assert client.get_rows()["001.png"]["text"] == "Another server."


def test_status_counts_every_state_including_empty_ones(client):
    expected = {"draft": 8, "accepted": 0, "written": 0, "waiting": 0, "failed": 0}
    assert client.request_json("/app/status")["collection"]["counts"] == expected


def test_rescan_keeps_drafts_of_unchanged_images_while_the_model_is_busy(client, image_directory):
    app_state, expected = client.app_state, {name: row["text"] for name, row in client.get_rows().items()}
    shutil.copy(image_directory / "003.png", image_directory / "001.png")
    with app_state.drafting.acquire_generator(app_state.models.selection):
        app_state.start()
        app_state.collection.load_task.wait()
        assert {entry.name: entry.text for entry in app_state.collection.catalog.entries} == expected | {"001.png": ""}
    assert client.wait_for_tasks().get_rows()["001.png"]["text"] == expected["003.png"]


def test_exporting_drafts_replaces_an_exported_edit_that_was_undone(client, image_directory):
    row = client.get_rows()["001.png"]
    edited_rows = client.edit_caption(row, "Undone later.").json()
    export_captions(client, format="txt")
    undo_edits(client.wait_for_tasks(), edited_rows).raise_for_status()
    export_captions(client.wait_for_tasks(), format="txt", drafts=True)
    assert (image_directory / "001.txt").read_text().strip() == row["text"]


def test_undo_reverts_edits_only_in_reverse_order(client):
    row = client.get_rows()["001.png"]
    first_rows = client.edit_caption(row, "One.").json()
    second_rows = client.edit_caption(first_rows[0], "Two.").json()
    assert undo_edits(client, first_rows).json() == []
    assert undo_edits(client, second_rows).json()[0]["text"] == "One."
    assert [
        (restored_row["state"], restored_row["text"]) for restored_row in undo_edits(client, first_rows).json()
    ] == [("draft", row["text"])]
    assert client.edit_caption(client.get_rows()["001.png"], " \0 ").status_code == 400


def test_bulk_accept_takes_confident_drafts_and_copies_share_one_correction(serve, image_directory):
    shutil.copy(image_directory / "001.png", image_directory / "copy.png")
    (image_directory / "002.txt").write_text("A person wrote this.")
    with serve(image_directory) as client:
        initial_rows = client.wait_for_tasks().get_rows()
        min_confidence = initial_rows["001.png"]["confidence"]
        edits = client.request_json("/app/proposals/confident", {"min_confidence": min_confidence})["edits"]
        edited_rows = client.request_json(
            "/app/edits", [{key: edit[key] for key in ("id", "revision", "text")} for edit in edits]
        )
        accepted = {name for name, row in client.get_rows().items() if row["state"] == "accepted"}
        assert accepted == {name for name, row in initial_rows.items() if (row["confidence"] or 0) >= min_confidence}
        assert {"001.png", "copy.png"} <= accepted and "002.png" not in accepted
        assert undo_edits(client, edited_rows).status_code == 200
        assert [row["state"] for row in client.get_rows().values()] == [row["state"] for row in initial_rows.values()]


def test_draft_is_only_an_alternative_to_a_human_caption(serve, image_directory):
    (image_directory / "002.txt").write_text("A person wrote this.")
    with serve(image_directory) as client:
        row = client.request_json(f"/app/images/{client.wait_for_tasks().get_rows()['002.png']['id']}/draft", {})
        assert (row["state"], row["text"]) == ("written", "A person wrote this.")
        assert row["alternatives"][0] == "A red square on black."


def test_sidecar_export_writes_corrections_and_keeps_drafts_as_drafts(serve, image_directory):
    (image_directory / "002.txt").write_text("A person wrote this.")
    (image_directory / "003.txt").write_text("A persn wrote this.")
    with serve(image_directory) as client:
        client.edit_caption(client.wait_for_tasks().get_rows()["003.png"], "Corrected.")
        assert export_captions(client, format="txt")["written"] == 1
        assert not (image_directory / "001.txt").exists()
        client.wait_for_tasks()
        assert export_captions(client, format="txt", drafts=True)["written"] == 6
        texts = [(image_directory / f"00{number}.txt").read_text().strip() for number in (1, 2, 3)]
        assert texts == ["A red square on white.", "A person wrote this.", "Corrected."]
        assert [row["state"] for row in client.wait_for_tasks().get_rows().values()][:3] == [
            "draft",
            "written",
            "accepted",
        ]
        assert export_captions(client, format="xmp")["written"] == 1
        assert "Corrected." in next(image_directory.glob("003*.xmp")).read_text()


@pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not on PATH")
def test_a_caption_can_be_corrected_again_after_embedding_has_changed_its_file(client, image_directory):
    for text in ("First.", "Second."):
        assert client.edit_caption(client.get_rows()["001.png"], text).is_success
        assert export_captions(client, format="embed")["written"] == 1
        assert client.wait_for_tasks().get_rows()["001.png"]["state"] == "accepted"
        assert read_dataset(image_directory / "001.png").samples[0].texts == (text,)


def test_a_table_is_exported_in_each_format_and_no_cell_becomes_a_formula(serve, image_directory):
    rows = [("image", "caption", "price"), ("001.png", "Mine.", "5"), ("002.png", "", "6"), ("003.png", "", "7")]
    table = tiny.write_table(image_directory / "shop.csv", rows)
    with serve(table) as client:
        client.edit_caption(client.wait_for_tasks().get_rows()["002.png"], "=SUM(A1)")
        assert export_captions(client, format="csv").splitlines()[1:] == [
            '"001.png","Mine.",1.0000',
            '"002.png","\'=SUM(A1)",1.0000',
        ]
        assert [row["caption"] for row in json.loads(export_captions(client, format="json"))] == ["Mine.", "=SUM(A1)"]
        assert len(export_captions(client, format="jsonl", drafts=True).splitlines()) == 3
        filled_lines = (
            export_captions(client, format="table", column="caption", drafts=True).replace('"', "").splitlines()
        )
        assert filled_lines[1:] == ["001.png,Mine.,5", "002.png,\u2060=SUM(A1),6", "003.png,A green square on white.,7"]
    assert tiny.read_table(table) == list(map(list, rows))


def test_a_written_draft_is_not_proposed_for_a_replaced_image(serve, image_directory, trained_directory):
    cutline.caption(image_directory, model=trained_directory, write="txt", template="Old: {caption}")
    shutil.copy(image_directory / "003.png", image_directory / "001.png")
    with serve(image_directory) as client:
        rows = client.wait_for_tasks().get_rows()
    assert (rows["001.png"]["state"], rows["001.png"]["text"]) == ("draft", "A green square on white.")
    assert rows["003.png"]["text"] == "Old: A green square on white."
