"""Browser tests of the Review and Library views. They share one server, whose directory is reset for each test."""

import codecs
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from cutline.retrieval.query import Query
from tests import tiny
from tests.browser import open_page, press_keys
from tests.serving import copy_uncaptioned_images, start_server, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
SIDECARS = {
    "txt": "Rex in Brighton",
    "xmp": """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:description><rdf:Alt>
<rdf:li xml:lang="x-default">Rex in Brighton</rdf:li></rdf:Alt></dc:description></rdf:Description>
</rdf:RDF></x:xmpmeta>""",
}
DROP_FILES_SCRIPT = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, content] of files) dataTransfer.items.add(new File([new Uint8Array(content)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def shared_client(squares_table, trained_directory, tiny_siglip, tmp_path_factory):
    directory = copy_uncaptioned_images(squares_table, tmp_path_factory.mktemp("photos"), 8)
    with start_server(directory, model=trained_directory, matcher=tiny_siglip) as client:
        yield client.wait_for_tasks()


@pytest.fixture
def directory(shared_client):
    return shared_client.app_state.collection.catalog.path


@pytest.fixture
def client(shared_client, directory, squares_table):
    """Each test has its own `CUTLINE_HOME`, so a rescan also drops the previous test's corrections."""
    shutil.rmtree(directory)
    copy_uncaptioned_images(squares_table, directory, 8)
    return rescan_collection(shared_client)


def rescan_collection(client):
    client.request_json("/app/rescan", {})
    return client.wait_for_tasks()


def get_accepted_texts(client):
    return {name: row["text"] for name, row in client.get_rows().items() if row["state"] == "accepted"}


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def type_caption(page, text):
    """Return the name of the image under review."""
    name = page.locator(".card .name").inner_text()
    page.get_by_role("textbox", name="Caption").fill(text)
    return name


def export_sidecars(client, format):
    written_count = client.request_json("/app/export", {"format": format})["written"]
    client.wait_for_tasks()
    return written_count


def test_undo_after_an_export_restores_the_original_text(browser, client, directory):
    sidecar = directory / "001.xmp"
    sidecar.write_text(SIDECARS["xmp"])
    with open_page(browser, rescan_collection(client), "#review") as page:
        page.get_by_role("button", name="Has text").click()
        expect(page.locator(".card .name")).to_have_text("001.png")
        type_caption(page, "Rex in Hove")
        press_keys(page, "Enter")
        wait_until(lambda: get_accepted_texts(client))
        assert export_sidecars(client, "xmp") == 1 and "Brighton" not in sidecar.read_text()
        press_keys(page, "u")
        expect(page.get_by_role("textbox", name="Caption")).to_have_value("Rex in Brighton")
        expect(page.locator(".card .badge")).to_have_text("Has text")
    assert export_sidecars(client, "xmp") == 1 and "Rex in Brighton" in sidecar.read_text()
    assert client.get_rows()["001.png"]["state"] == "written"


@pytest.mark.parametrize("format", ["txt", "xmp"])
def test_withdrawal_after_exports_restores_the_original_text_or_the_draft(client, directory, format):
    (directory / "001.txt").write_text(SIDECARS["txt"])
    draft_row = rescan_collection(client).get_rows()["002.png"]
    for text in ("Rex in Hove", "Rex in Lewes", None):
        for name in ("001.png", "002.png"):
            assert client.edit_caption(client.get_rows()[name], text).is_success
        assert export_sidecars(client, format) == (2 if text else 1)
    rows = client.get_rows()
    assert (rows["001.png"]["state"], rows["001.png"]["text"]) == ("written", "Rex in Brighton")
    assert [rows["002.png"][key] for key in ("state", "text", "confidence")] == [
        draft_row[key] for key in ("state", "text", "confidence")
    ]
    assert "Rex in Brighton" in next(directory.glob(f"001*.{format}")).read_text()


def test_undo_restores_a_text_that_superseded_an_earlier_correction(client, directory):
    client.edit_caption(client.get_rows()["001.png"], "Superseded.")
    (directory / "001.txt").write_text("Edited in the file.")
    (row,) = client.edit_caption(rescan_collection(client).get_rows()["001.png"], "A mistake.").json()
    assert export_sidecars(client, "txt") == 1
    (row,) = client.request_json("/app/undo", [{"id": row["id"], "revision": row["revision"]}])
    assert row["text"] == "Edited in the file."


def test_bulk_undo_skips_and_names_a_caption_that_changed_since(browser, client):
    with open_page(browser, client, "#review") as page:
        click_button(page, "Accept many…")
        page.get_by_role("slider").fill("0")
        click_button(page, "Accept 8")
        expect(page.get_by_role("dialog")).to_have_count(0)
        client.edit_caption(client.get_rows()["003.png"], "From another tab.")
        press_keys(page, "u")
        expect(page.locator("#toast")).to_contain_text("Undone for 7 captions. Changed since, and not undone: 003.png.")
    assert get_accepted_texts(client) == {"003.png": "From another tab."}


def test_conflict_survives_repeated_keys_and_navigation_until_it_is_resolved(browser, client):
    with open_page(browser, client, "#review") as page:
        name, warning = page.locator(".card .name").inner_text(), page.locator(".card").get_by_role("alert")
        client.edit_caption(client.get_rows()[name], "From another tab.")
        press_keys(page, "Enter")
        expect(warning).to_contain_text("From another tab.")
        press_keys(page, "Enter", "1", "Backspace", "e", "Enter")
        page.locator(".row").nth(1).click()
        expect(warning).to_be_empty()
        page.locator(".row").filter(has_text="Conflict").click()
        expect(warning).to_contain_text("From another tab.")
        press_keys(page, "Escape")
        expect(page.get_by_role("textbox", name="Caption")).to_have_value("From another tab.")
    assert get_accepted_texts(client) == {name: "From another tab."}


def test_second_click_of_a_double_click_does_not_accept_the_next_draft(browser, client):
    with open_page(browser, client, "#review") as page:
        name = page.locator(".card .name").inner_text()
        click_button(page, "Accept")
        expect(page.locator(".card .name")).not_to_have_text(name)
        edit_requests = []
        page.on("request", lambda request: request.url.endswith("/app/edits") and edit_requests.append(request))
        page.get_by_role("button", name="Accept", exact=True).hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        expect(page.get_by_role("button", name="Accepted")).to_have_text("Accepted1")
        click_button(page, "Export…")
        expect(page.get_by_role("dialog")).to_be_visible()
    assert (edit_requests, list(get_accepted_texts(client))) == ([], [name])


def test_typed_caption_is_marked_unsaved_and_is_saved_before_an_export(browser, client):
    with open_page(browser, client, "#review") as page:
        name = type_caption(page, "Un café")
        page.locator(".row").nth(1).click()
        expect(page.locator(".row").first).to_contain_text("Un caféNot saved yet")
        click_button(page, "Accept many…")
        page.get_by_role("dialog", name="1 caption not saved").get_by_role("button", name="Show").click()
        expect(page.get_by_role("textbox", name="Caption")).to_have_value("Un café")
        click_button(page, "Export…")
        click_button(page, "Save and continue")
        expect(page.get_by_role("dialog", name="Export")).to_be_visible()
        draft_count = client.request_json("/app/status")["collection"]["counts"]["draft"]
        expect(page.get_by_label(f"Include the {draft_count} drafts")).to_be_visible()
        with page.expect_download() as download:
            click_button(page, "Download")
        content = download.value.path().read_bytes()
        expect(page.get_by_text("not saved")).to_be_hidden()
    assert content.startswith(codecs.BOM_UTF8) and f'"{name}","Un café"' in content.decode()


def test_history_lists_and_restores_texts_from_before_the_tab_was_opened(browser, client, directory):
    (directory / "001.txt").write_text("Original.")
    for text in ("First.", "Second."):
        rescan_collection(client).edit_caption(client.get_rows()["001.png"], text)
        export_sidecars(client, "txt")
    with open_page(browser, client, "#review") as page:
        page.get_by_role("button", name="Accepted").click()
        click_button(page, "History")
        items = page.get_by_role("dialog").get_by_role("listitem")
        expect(items).to_contain_text(["Second.", "First.", "Original."])
        items.last.get_by_role("button", name="Restore").click()
        expect(page.get_by_role("textbox", name="Caption")).to_have_value("Original.")
    assert get_accepted_texts(client) == {"001.png": "Original."}


def test_table_export_is_preselected_with_its_columns_and_the_card_shows_the_row(browser, serve, image_directory):
    rows = [("image", "SKU", "Name", "Alt text"), ("001.png", "MUG-1", "Tasse à café", "")]
    with (
        serve(tiny.write_table(image_directory / "shop.csv", rows)) as client,
        open_page(browser, client.wait_for_tasks(), "#review") as page,
    ):
        expect(page.locator(".row-title")).to_have_text("Tasse à café · MUG-1")
        type_caption(page, "A mug.")
        press_keys(page, "Enter", "o")
        expect(page.get_by_label("Column to fill").locator("option")).to_have_text(["SKU", "Name", "Alt text"])
        with page.expect_download() as download:
            click_button(page, "Download")
        lines = download.value.path().read_text(encoding="utf-8").splitlines()
    assert lines == ["\ufeffimage,SKU,Name,Alt text", "001.png,MUG-1,Tasse à café,A mug."]


def test_rescan_keeps_the_selection_drops_removed_images_and_reports_them(browser, client, directory):
    with open_page(browser, client) as page:
        tiles, selected_tile = page.get_by_role("option"), page.get_by_role("option", selected=True)
        page.get_by_role("option", name="004.png").click()
        (directory / "001.png").unlink()
        click_button(page, "Rescan")
        expect(page.locator("#toast")).to_have_text("Found 7 images: 1 removed.")
        expect(tiles.first).to_have_accessible_name(re.compile("002.png"))
        expect(selected_tile).to_have_accessible_name(re.compile("004.png"))

        page.get_by_role("searchbox").fill("red")
        expect(page.locator(".summary")).to_contain_text("match")
        page.get_by_role("option", name="005.png").click()
        (directory / "005.png").unlink()
        click_button(page, "Rescan")
        expect(tiles).to_have_count(6)
        expect(page.locator(".inspector")).to_be_hidden()
        expect(selected_tile).to_have_count(0)

        for path in directory.iterdir():
            path.unlink()
        click_button(page, "Rescan")
        expect(page.get_by_text("No images to show")).to_be_visible()
        expect(tiles).to_have_count(0)


def test_every_dropped_file_is_captioned_or_reported(browser, client, directory):
    files = [[name, list((directory / name).read_bytes())] for name in ("001.png", "003.png")]
    with open_page(browser, client) as page:
        page.evaluate(DROP_FILES_SCRIPT, [files[0], ["notes.txt", list(b"text")], files[1]])
        expect(page.get_by_text("Captioned 2 of 3 files.")).to_be_visible()
        expect(page.get_by_role("dialog").get_by_role("listitem")).to_contain_text(
            ["A red square on white.", "cannot be used", "A green square on white."]
        )


def test_grid_marks_the_end_of_the_matches_and_doubtful_captions(browser, client, monkeypatch):
    monkeypatch.setattr(Query, "get_match_levels", lambda *_: np.array([2, 2, 1, 0, 0, 0, 0, 0]))
    for entry in client.app_state.collection.catalog.entries:
        entry.draft = replace(entry.draft, doubt="doubtful" if entry.name == "002.png" else None)
    with open_page(browser, client, "#library?q=red") as page:
        expect(page.locator(".summary")).to_contain_text("2 clear matches and 1 weak match in 8 images")
        expect(page.locator(".tile.unmatched")).to_have_count(5)
        expect(page.get_by_role("option").filter(has_text="Doubtful")).to_have_accessible_name(re.compile("002.png"))


def test_search_and_explanation_survive_a_reload_and_closing_the_panel_keeps_the_focus(browser, client):
    with open_page(browser, client) as page:
        page.get_by_role("option", name="003.png").click()
        click_button(page, "Close")
        expect(page.get_by_role("listbox")).to_be_focused()
        press_keys(page, "s", "/")
        page.keyboard.type("green\nlcats\n")
        page.reload()
        expect(page.get_by_role("searchbox")).to_have_value("green")
        expect(page.locator(".chip")).to_contain_text(["003.png", "cats"])
        expect(page.locator(".summary")).to_contain_text("in 8 images")
        page.get_by_role("option", name="003.png").click()
        press_keys(page, "w")
        page.get_by_label("Text to explain").fill("green square")
        press_keys(page, "Enter")
        page.reload()
        expect(page.get_by_role("radio")).to_have_text(["green", "square"])


def test_progress_and_the_panel_fit_small_screens(browser, client, monkeypatch):
    status = client.app_state.drafting.task.status
    for name, value in {"label": "Drafting", "done": 12_345, "total": 100_000}.items():
        monkeypatch.setattr(status, name, value)
    with open_page(browser, client) as page:
        page.set_viewport_size({"width": 390, "height": 800})
        progress = page.get_by_text("Drafting 12,345 of 100,000")
        expect(progress).to_be_in_viewport(ratio=1)
        assert progress.evaluate("(element) => element.scrollWidth <= element.clientWidth")
        page.set_viewport_size({"width": 667, "height": 375})
        page.get_by_role("option").first.click()
        expect(page.locator(".inspector .caption")).to_be_in_viewport(ratio=1)
        expect(page.locator(".inspector").get_by_role("button", name="Explain")).to_be_in_viewport(ratio=1)
