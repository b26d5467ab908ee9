"""The annotators' fields over HTTP and in the web app."""

import base64
import csv
import io

import pytest

import cutline
from cutline.annotators.base import AnnotationOptions
from cutline.errors import use_flag_names
from cutline.media.metadata.xmp import XmpPacket
from tests.browser import open_page, press_keys
from tests.serving import start_server
from tests.stub_annotators import ColorAnnotator, register_stubs, save_color_images


@pytest.fixture
def photos(tmp_path, monkeypatch):
    register_stubs(monkeypatch)
    monkeypatch.setattr("cutline.server.services.search.SearchService._update_index", lambda self: None)
    directory = save_color_images(tmp_path / "photos")
    (directory / "table.csv").write_text("image,alt,color\nred.jpg,A human caption.,\ngreen.jpg,,olive\nblue.jpg,,\n")
    return directory


@pytest.fixture
def client(photos):
    with start_server(photos / "table.csv", model="stub:any", annotation=AnnotationOptions(keywords=["x"])) as client:
        yield client.wait_for_tasks()


def get_fields(client, image):
    return {field["name"]: (field["text"], field["state"]) for field in client.get_rows()[image]["fields"]}


def edit_field(client, image, name, text, revision=0):
    path = f"/app/images/{client.get_rows()[image]['id']}/field-edits"
    return client.post(path, json={"name": name, "revision": revision, "text": text})


def export_rows(client, **options):
    content = base64.b64decode(client.request_json("/app/export", options)["file"]["base64"]).decode("utf-8-sig")
    return {row["image"]: row for row in csv.DictReader(io.StringIO(content))}


def test_an_upload_gets_the_fields_that_the_server_or_the_request_enables(photos):
    content = (photos / "red.jpg").read_bytes()
    with start_server(model="stub:any") as client:
        assert "keywords" not in client.post("/api/caption", content=content).json()
        result = client.post("/api/caption?keywords=x&keywords=y", content=content).json()
        assert client.post("/api/caption?keywords=x", content=b"not an image").status_code == 400
    assert result.items() >= {"caption": "A square.", "keywords": ["square", "red paint"], "color": "red"}.items()
    with start_server(model="stub:any", annotation=AnnotationOptions(keywords=["x"])) as client:
        assert client.post("/api/caption", content=content).json() == result


def test_corrections_are_checked_learned_from_and_exported(client, photos):
    assert get_fields(client, "green.jpg")["color"] == ("olive", "written")
    assert edit_field(client, "green.jpg", "color", "lime").status_code == 200
    assert edit_field(client, "green.jpg", "color", "teal").status_code == 409
    assert edit_field(client, "green.jpg", "color_confidence", "1").status_code == 404
    assert edit_field(client, "red.jpg", "keywords", "square,  brick ").status_code == 200
    client.edit_caption(client.get_rows()["blue.jpg"], "A blue tile.")

    rows = export_rows(client, format="table", column="alt")
    assert [(row["alt"], row["color"], row["keywords"]) for row in rows.values()] == [
        ("A human caption.", "", "square; brick"),
        ("", "lime", ""),
        ("A blue tile.", "blue", "square; blue paint"),
    ]
    assert export_rows(client, format="table", column="alt", drafts=True)["red.jpg"]["color"] == "red"
    assert {name: row["color"] for name, row in export_rows(client, format="csv").items()} == {
        "red.jpg": "red",
        "green.jpg": "lime",
        "blue.jpg": "blue",
    }
    client.request_json("/app/export", {"format": "xmp"})
    assert XmpPacket((photos / "red.jpg.xmp").read_bytes()).get_values("dc:subject") == ["square", "brick"]
    client.wait_for_tasks().request_json("/app/export", {"format": "txt"})
    assert (photos / "blue.txt").read_text() == "A blue tile, square, blue paint, blue\n"
    assert get_fields(client.wait_for_tasks(), "green.jpg")["color"] == ("lime", "corrected")
    assert ColorAnnotator.examples == {"green.jpg": "lime"}


def test_the_tags_of_a_text_sidecar_are_reviewed_as_fields(photos):
    (photos / "table.csv").unlink()
    cutline.caption(photos, model="stub:any", keywords=["x"], write="txt")
    assert (photos / "red.txt").read_text() == "A square, square, red paint, red\n"
    with start_server(photos, model="stub:any", annotation=AnnotationOptions(keywords=["x"])) as client:
        edit_field(client.wait_for_tasks(), "red.jpg", "keywords", "brick")
        row = client.get_rows()["red.jpg"]
        assert row["text"] == "A square"
        client.edit_caption(row, row["text"])
        client.request_json("/app/export", {"format": "txt"})
    assert (photos / "red.txt").read_text() == "A square, brick, red\n"


@pytest.mark.parametrize(
    ("filter_text", "expected_names"),
    [("Color: Olive", ["green.jpg"]), ("color:oliv", []), ("text:sale blu", ["blue.jpg"]), ("blue pai", ["blue.jpg"])],
)
def test_the_queue_is_filtered_by_fields(client, filter_text, expected_names):
    assert [row["name"] for row in client.request_json("/app/queue", {"filter_text": filter_text})] == expected_names


def test_a_background_error_names_no_flag(photos):
    (photos / "table.csv").write_text("front,back\nred.jpg,blue.jpg\n")
    with use_flag_names(), start_server(photos / "table.csv", model="stub:any") as client:
        client.app_state.tasks["reading"].wait(90)
        error = client.request_json("/app/status")["tasks"]["reading"]["error"]
    assert error.endswith("Choose one with the server option “image-column”.")


def test_a_field_is_corrected_filtered_reset_and_undone_in_the_page(browser, client):
    expect = pytest.importorskip("playwright.sync_api").expect
    with open_page(browser, client, "#review") as page:
        color, filter_input = page.get_by_label("color", exact=True), page.get_by_label("Filter by text or name")
        filter_input.fill("color:blue")
        expect(page.locator(".queue .row")).to_have_count(1)
        expect(color).to_have_value("blue")
        color.fill("navy")
        press_keys(page, "Enter")
        expect(page.get_by_text("Saved color.")).to_be_visible()
        press_keys(page, "t")
        page.keyboard.type("sky, tile")
        page.locator(".card-image").click()  # Leaving the input saves it.
        expect(page.get_by_label("keywords", exact=True)).to_have_value("sky; tile")
        assert get_fields(client, "blue.jpg")["color"] == ("navy", "corrected")
        assert client.get_rows()["blue.jpg"]["state"] == "draft"

        edit_field(client, "blue.jpg", "text", "From another tab")
        page.get_by_label("text", exact=True).fill("Mine")
        press_keys(page, "Enter")
        expect(page.get_by_text("Not saved: “Mine”")).to_be_visible()
        expect(page.get_by_label("text", exact=True)).to_have_value("From another tab")
        page.get_by_role("button", name="Reset", exact=True).last.click()
        expect(color).to_have_value("blue")
        for label, expected_text in (("color", "navy"), ("keywords", "square; blue paint"), ("color", "blue")):
            press_keys(page, "u")
            expect(page.get_by_label(label, exact=True)).to_have_value(expected_text)

        page.goto(f"{client.base_url}/#rate?rater=Ann&system={client.request_json('/app/status')['model']}")
        expect(page.locator("form.scoring")).to_be_visible()
        press_keys(page, "4", "2")
        page.reload()
        expect(page.locator("form.scoring :checked")).to_have_count(2)
        press_keys(page, "5", "5", "3", "Enter")
        expect(page.get_by_text("1 caption rated")).to_be_visible()
