"""End-to-end tests of the web app in Chromium, mostly by keyboard."""

import re

import pytest
from PIL import Image

import cutline
from cutline.datasets.sample import Sample
from cutline.server.services.catalog import CatalogEntry
from tests.browser import drop_file, open_page, press_keys
from tests.serving import TOKEN, copy_uncaptioned_images, wait_until

expect = pytest.importorskip("playwright.sync_api").expect
MARKUP = "<img src=x onerror=alert(1)> & <b>square</b>"


def replace_caption(page, text):
    expect(page.locator(".queue")).to_be_focused()
    press_keys(page, "e", "ControlOrMeta+a")
    page.keyboard.insert_text(text)
    press_keys(page, "Enter")


def expect_accepted_count(page, count):
    expect(page.get_by_role("button", name="Accepted")).to_have_text(f"Accepted{count}")


def test_draft_correct_train_search_explain_and_rate(browser, serve, squares_table, tiny_settings, tmp_path):
    image_directory = copy_uncaptioned_images(squares_table, tmp_path / "photos", 48)
    config = {"recipe": "fast", "settings": tiny_settings | {"comparison.pictures": 4}}
    with serve(image_directory, **config) as client, open_page(browser, client) as page:
        expect(page.get_by_role("option").first).to_have_accessible_name("001.png. Draft. A red square on white.")
        client.wait_for_tasks()

        press_keys(page, "g", "r")
        editor, drafts = page.get_by_role("textbox", name="Caption"), client.get_rows()
        least_confident_row = min(drafts.values(), key=lambda row: (row["confidence"], row["id"]))
        expect(page.locator(".card .name")).to_have_text(least_confident_row["name"])
        press_keys(page, "1")
        expect_accepted_count(page, 1)
        assert client.get_rows()[least_confident_row["name"]]["text"] == least_confident_row["alternatives"][0]
        replace_caption(page, MARKUP)
        expect_accepted_count(page, 2)
        expect(page.locator(".row .text").nth(1)).to_have_text(MARKUP)
        press_keys(page, "u")
        expect_accepted_count(page, 1)
        press_keys(page, "u")
        expect_accepted_count(page, 0)
        expect(editor).to_have_value(least_confident_row["text"])
        press_keys(page, "j", "j", "x", "Shift+ArrowDown", "A")
        expect_accepted_count(page, 2)
        press_keys(page, "b")
        page.get_by_role("slider").fill("0")
        page.get_by_role("button", name="Accept 46").click()
        expect_accepted_count(page, 48)
        press_keys(page, "f")
        press_keys(page, *"square", "Tab", *"tile")
        page.get_by_role("button", name="Replace 48").click()
        expect(page.locator("#toast")).to_contain_text("Changed 48 captions")
        for row in list(client.get_rows().values())[:4]:
            client.edit_caption(row, None)
        press_keys(page, "o")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.path().read_text().count(" tile on ") == 44

        press_keys(page, "Escape", "g", "t", "t")
        expect(page.get_by_role("progressbar")).to_be_visible()
        wait_until(lambda: not client.app_state.collection.training.status.label, 600)
        expect(page.get_by_role("row").filter(has_text="After")).to_be_visible()
        expect(page.locator(".example").first).to_contain_text("square")
        (training_round,), (base_model, _) = (
            client.request_json("/app/training")["rounds"],
            client.request_json("/app/status")["models"],
        )
        expect(page.get_by_text(f"Before: {base_model['label']}")).to_be_visible()
        expect(page.get_by_text(training_round["directory"])).to_be_visible()
        scores = training_round["comparison"]["scores"]
        assert scores["trained"]["cider"] > scores["general"]["cider"]
        press_keys(page, "g", "r")
        expect(page.locator(".row .text")).to_have_text([re.compile(" tile on ")] * 4)

        press_keys(page, "g", "l", "End", "s")
        expect(page.locator(".summary")).to_contain_text("in 48 images")
        expect(page.get_by_role("option").first).to_contain_text("yellow tile on black")
        press_keys(page, "/")
        page.keyboard.type("red\nmcats\n\n")
        expect(page.get_by_role("button", name="Remove: More cats")).to_be_visible()

        press_keys(page, "w")
        expect(page.get_by_role("radio")).to_have_text(["A", "yellow", "tile", "on", "black"])
        expect(page.get_by_text("Model: Round 1.")).to_be_visible()

        press_keys(page, "g", "a")
        page.get_by_label("Your name").fill("Ann")
        page.get_by_role("button", name="Start rating").click()
        for rated_count in range(2):
            expect(page.get_by_text(f"{rated_count} caption")).to_be_visible()
            assert "Round" not in page.locator("main").inner_html()
            press_keys(page, *"54321", "Enter")
        expect(page.get_by_text("2 captions rated")).to_be_visible()
        press_keys(page, "Escape")
        expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile(r"5\.00.*4\.00.*3\.00.*2\.00.*1\.00"))
    with serve(image_directory, **config) as client:
        assert client.wait_for_tasks().get_rows()["001.png"]["text"] == "A red tile on white."
    with serve(image_directory, model=training_round["directory"]) as client:
        assert client.request_json("/app/training")["rounds"][0]["baseline_label"] == base_model["label"]
    assert (
        cutline.caption(image_directory / "002.png", model=training_round["directory"])[0].caption
        == "A red tile on black."
    )


def test_duplicates_and_text_matches_in_the_library(browser, serve, image_directory):
    (image_directory / "Uncle Bernard.png").write_bytes((image_directory / "003.png").read_bytes())
    with serve(image_directory) as client, open_page(browser, client.wait_for_tasks()) as page:
        page.get_by_role("button", name="Duplicates").click()
        expect(page.locator(".summary")).to_contain_text("of duplicates in 9 images")
        page.reload()
        expect(page.get_by_role("option", name="Bernard")).to_contain_text("Group")
        page.get_by_role("searchbox").fill('"uncle bernard"')
        expect(page.get_by_role("option")).to_have_text([re.compile("^file name: Uncle Bernard.png")])


def test_conflicting_edit_is_reported_and_keeps_the_typed_text(browser, client):
    with open_page(browser, client, "#review") as page:
        name = page.locator(".card .name").inner_text()
        client.edit_caption(client.get_rows()[name], "From the first tab.")
        replace_caption(page, "From the second.")
        expect(page.locator(".card").get_by_role("alert")).to_contain_text("From the first tab.")
        expect(page.get_by_role("textbox", name="Caption")).to_have_value("From the second.")
        assert client.get_rows()[name]["text"] == "From the first tab."
        page.get_by_role("button", name="Overwrite it").click()
        wait_until(lambda: client.get_rows()[name]["text"] == "From the second.")


def test_keys_typed_during_a_slow_save_apply_to_the_next_caption(browser, client):
    client.wait_for_tasks()
    with open_page(browser, client, "#review") as page:
        expect(page.locator(".card .name")).to_be_visible()
        intercepted_routes = []
        page.route("**/app/edits", lambda route: intercepted_routes.append(route), times=1)
        replace_caption(page, "First")
        press_keys(page, "e", "ControlOrMeta+a", *"Our jug.x", "Backspace", "Enter")
        intercepted_routes[0].continue_()
        expect_accepted_count(page, 2)
    assert {row["text"] for row in client.get_rows().values() if row["state"] == "accepted"} == {"First", "Our jug."}


def test_rescan_does_not_reload_the_queue_while_a_caption_is_being_typed(browser, client):
    with open_page(browser, client, "#review") as page:
        name = page.locator(".card .name").inner_text()
        press_keys(page, "e", "ControlOrMeta+a", *"Our ")
        client.request_json("/app/rescan", {})
        client.edit_caption(
            next(row for row in client.wait_for_tasks().get_rows().values() if row["name"] != name), "Elsewhere."
        )
        expect_accepted_count(page, 1)  # The page has polled the status since the rescan.
        press_keys(page, *"teapot", "Enter")
        expect_accepted_count(page, 2)
        assert client.get_rows()[name]["text"] == "Our teapot"


def test_grid_of_100_000_images_renders_and_fetches_only_visible_tiles(browser, client, image_directory):
    catalog, image = client.app_state.collection.catalog, image_directory / "001.png"
    catalog.entries = [CatalogEntry(f"{n}", Sample(n, f"{n}.png", image), {}, None) for n in range(100_000)]
    with open_page(browser, client) as page:
        page_urls = []
        page.on("request", lambda request: "/app/images?" in request.url and page_urls.append(request.url))
        expect(page.get_by_role("option").first).to_contain_text("0.png")
        press_keys(page, "End")
        expect(page.get_by_role("option", selected=True)).to_have_text(re.compile("99999.png"))
        expect(page.get_by_role("option", selected=True)).to_be_in_viewport(ratio=1)
        assert page.get_by_role("option").count() < 60 and len(page_urls) <= 3


def test_token_leaves_the_address_bar_survives_a_reload_and_is_not_a_cookie(browser, client, image_directory):
    with Image.open(image_directory / "001.png") as image:
        image_width = image.width
    with open_page(browser, client) as page:
        thumbnail = page.get_by_role("option").first.locator("img")
        expect(thumbnail).to_have_js_property("naturalWidth", image_width)
        assert (page.url, page.context.cookies()) == (f"{client.base_url}/", [])
        page.reload()
        expect(thumbnail).to_have_js_property("naturalWidth", image_width)
        page.evaluate("localStorage.clear()")
        page.reload()
        expect(page.get_by_role("alert").first).to_contain_text("Open the address")
        page.goto(f"{client.base_url}/#token={TOKEN}")
        expect(thumbnail).to_be_visible()


def test_dropped_image_is_captioned_without_a_collection(browser, serve, image_directory):
    with serve() as client, open_page(browser, client) as page:
        expect(page.get_by_text("Drop an image here")).to_be_visible()
        drop_file(page, image_directory / "003.png", MARKUP)
        expect(page.locator(".inspector .caption")).to_have_text("A green square on white.")
        expect(page.locator(".inspector .name")).to_have_text(MARKUP)
        press_keys(page, "g", "r")
        expect(page.get_by_text("No collection is open")).to_be_visible()
        page.goto(f"{client.base_url}/docs")
        expect(page.get_by_role("heading", name="POST /api/caption")).to_be_visible()
