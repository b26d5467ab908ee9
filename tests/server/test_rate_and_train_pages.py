"""Browser tests of the Rate and Train views and of error messages. They share one server, and training is a stub."""

import re
import shutil
import sys

import pytest

from cutline.errors import use_flag_names
from cutline.retrieval.query import MAX_QUERY_CHARACTERS
from cutline.server.services.model_pool import get_model_label
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL
from tests.browser import open_page, press_keys
from tests.serving import copy_uncaptioned_images, start_server, wait_until
from tests.tiny import write_table

expect = pytest.importorskip("playwright.sync_api").expect
SESSION_FRAGMENT = "#rate?rater={}&system=model-1&system=human"
# The stubs receive the training process's JSON argument last.
COPY_MODEL_SCRIPT = """import json, pathlib, shutil, sys
path = pathlib.Path(shutil.copytree(sys.argv[1], json.loads(sys.argv[3])["out"]), "cutline.json")
manifest = json.loads(path.read_text())
manifest["recipe"]["decoding"]["max_tokens"] = int(sys.argv[2])
path.write_text(json.dumps(manifest))"""
FAILURE_SCRIPT = """import json, sys
print(json.dumps({"error": json.loads(sys.argv[1])["data"] + ": no space left"}))
sys.exit(1)"""


@pytest.fixture(scope="module")
def client(trained_directory, tiny_siglip, squares_table, tmp_path_factory):
    """A served table of 10 images with a human caption and 2 without. The model was trained on none of them."""
    directory = copy_uncaptioned_images(squares_table, tmp_path_factory.mktemp("shop"), 12)
    rows = [(f"{number:03}.png", f"Human {number}" * (number <= 10), "", "") for number in range(1, 13)]
    table = write_table(directory / "products.csv", [("image", "caption", "note a", "note_a"), *rows])
    with start_server(table, model=trained_directory, matcher=tiny_siglip) as client:
        yield client.wait_for_tasks()


@pytest.fixture
def stub_training(monkeypatch):
    def set_script(script, *arguments):
        command = sys.executable, "-S", "-c", script, *map(str, arguments)
        monkeypatch.setattr("cutline.server.services.training._COMMAND", command)

    return set_script


def expect_scores(page, digits):
    expect(page.locator(".scale :checked + span")).to_have_text(list(digits))


def test_session_survives_a_reload_and_finish_and_previous_save_scores(browser, client):
    with open_page(browser, client, "#rate") as page:
        page.get_by_label("Your name").fill("Ann")
        page.get_by_label("Human captions").check()
        page.get_by_role("button", name="Start rating").click()
        expect(page.get_by_text("0 captions rated, at most 20 left")).to_be_visible()
        first_caption = page.locator(".caption").inner_text()
        press_keys(page, *"11")
        page.reload()
        expect_scores(page, "11")
        page.route("**/app/ratings/items/*", lambda route: route.abort(), times=1)
        press_keys(page, *"111", "Escape")
        expect(page.get_by_text("Not saved")).to_be_visible()
        press_keys(page, "Enter")
        expect(page.get_by_text("1 caption rated, at most 19 left")).to_be_visible()
        expect(page.get_by_text("Not saved")).to_have_count(0)

        page.reload()
        expect(page.get_by_text("1 caption rated, at most 19 left")).to_be_visible()
        press_keys(page, "p")
        expect(page.locator(".caption")).to_have_text(first_caption)
        expect_scores(page, "11111")
        press_keys(page, *"54321", "Enter")
        expect_scores(page, "")
        press_keys(page, *"54321", "Escape")
        expect(page.get_by_role("columnheader").first).to_have_text("On 1 image")
        expect(page.locator("tbody tr")).to_have_text([re.compile(r"5\.004\.003\.002\.001\.00")] * 2)

        page.get_by_role("button", name="Rate captions").click()
        page.reload()
        expect(page.get_by_label("Your name")).to_have_value("Ann")
        expect(page.get_by_role("heading", name="Results")).to_have_count(0)


def test_second_tab_of_the_same_rater_does_not_overwrite_scores(browser, client):
    with open_page(browser, client, SESSION_FRAGMENT.format("ann")) as page:
        caption = page.locator(".caption").inner_text()
        batch = client.request_json("/app/ratings/items", {"rater": "Ann", "systems": ["model-1", "human"]})
        token = next(item["token"] for item in batch["items"] if item["caption"] == caption)
        scores = {"grammaticality": 5, "adequacy": 4, "readability": 3, "logic": 2, "humanness": 1}
        client.request_json(f"/app/ratings/items/{token}", {"scores": scores})
        press_keys(page, *"11111", "Enter")
        expect(page.get_by_text("rated this caption differently in another tab")).to_be_visible()
        expect_scores(page, "54321")


def test_retrained_round_replaces_a_deleted_round_with_the_same_id(browser, client, stub_training, trained_directory):
    def get_draft():
        return client.wait_for_tasks().get_rows()["011.png"]["text"]

    def train_model(max_tokens):
        stub_training(COPY_MODEL_SCRIPT, trained_directory, max_tokens)
        client.request_json("/app/training", {})
        wait_until(lambda: not client.app_state.collection.training.status.label)

    base_draft, round_directory = get_draft(), client.app_state.models.directory / "round-1"
    with open_page(browser, client) as page:
        expect(page.get_by_role("option").first).to_be_visible()
        train_model(max_tokens=2)
        first_draft = get_draft()
        expect(page.locator("#toast")).to_contain_text("Training has finished. Round 1 is drafting")
        shutil.rmtree(round_directory)
        train_model(max_tokens=3)
        assert len(first_draft) < len(get_draft()) < len(base_draft)
    shutil.rmtree(round_directory)
    assert (client.request_json("/app/status")["model"], get_draft()) == ("model-1", base_draft)


def test_failed_training_is_reported_in_every_view_until_dismissed(browser, client, stub_training):
    stub_training(FAILURE_SCRIPT)
    with open_page(browser, client, "#train") as page:
        banner = page.locator("#error-banner")
        for _ in range(2):  # The second failure has the same message as the dismissed one.
            page.get_by_role("button", name="Train").click()
            press_keys(page, "g", "r")
            expect(banner).to_contain_text(
                re.compile(r"Training failed.*\. unfinished.reviewed-captions.jsonl: no space")
            )
            expect(page.locator("#toast")).to_be_empty()
            page.get_by_role("button", name="Dismiss").click()
            expect(banner).to_be_empty()
            page.get_by_role("link", name="Train").click()


def test_search_accepts_a_long_query_and_states_its_limits(browser, client):
    with open_page(browser, client) as page:
        for text, expected in [
            ("кошка " * 2700, "12 images"),
            ("🐈" * (2 * MAX_QUERY_CHARACTERS), "The text is too long"),
            ("🐈" * (MAX_QUERY_CHARACTERS + 1), "more than 50,000 characters"),
        ]:
            page.get_by_role("searchbox").evaluate("(input, text) => { input.value = text; }", text)
            page.get_by_role("searchbox").press("Enter")
            expect(page.locator("main")).to_contain_text(expected)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (
            "/app/export",
            {"format": "table", "column": "NOTE A", "drafts": True},
            r"^products\.csv: .* “Column to fill”\.$",
        ),
        ("/api/search?q=red&not=+", None, "^The query, “more” or “not” is empty"),
        ("/api/caption?prompt=Why", None, r"^trained\d+ generates captions"),
    ],
)
def test_error_names_no_flag_or_server_path(client, squares_table, path, body, expected):
    content = None if body else squares_table.with_name("001.png").read_bytes()
    with use_flag_names():
        response = client.post(path, json=body, content=content)
    assert response.status_code == 400 and re.search(expected, response.json()["detail"]), response.text


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("more=a&" * 17, "“more” takes at most 16 values."),
        ("top=1001", "“top” must be at most 1,000."),
        ("top=few", "“top” must be a valid integer, unable to parse string as an integer."),
    ],
)
def test_validation_error_is_a_sentence(client, query, expected):
    assert client.get(f"/api/search?{query}").json()["detail"][0]["msg"] == expected


def test_default_model_has_one_label_whether_it_is_named_or_omitted():
    assert get_model_label(None) == get_model_label(DEFAULT_CAPTION_MODEL) == "Default model"
