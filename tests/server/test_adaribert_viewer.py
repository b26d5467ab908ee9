"""The ADARIBERT viewer in the Explain view, and the HTTP route behind it."""

from functools import partial

import pytest

import cutline
from cutline import CutlineError
from cutline.runtime import config
from cutline.server.services.state import ServerConfig
from tests.browser import open_page, press_keys
from tests.serving import start_server
from tests.tiny_adaribert import create_adaribert_settings

expect = pytest.importorskip("playwright.sync_api").expect
TEXT = "A red square on white."


@pytest.fixture
def serve(tiny_smolvlm, monkeypatch):
    """Compiling the encoders would take most of the time, and changes nothing here."""
    monkeypatch.setattr(config, "_detect_openvino_dtype", lambda: None)
    return partial(start_server, model=tiny_smolvlm)


def test_the_explain_view_shows_the_attention_of_a_selected_head(browser, serve, squares_table, tmp_path):
    model_directory, image_path = tmp_path / "intents", squares_table.parent / "001.png"
    settings = create_adaribert_settings(tmp_path) | {"training.epochs": 1, "bert.tokens": 16}
    cutline.train(squares_table, model_directory, recipe="adaribert", set=settings)
    expected = cutline.explain(image_path, model=model_directory, text=TEXT)
    with serve(adaribert=str(model_directory)) as client, open_page(browser, client, "#explain") as page:
        response = client.post(f"/api/explain?model=adaribert&text={TEXT}", content=image_path.read_bytes())
        assert response.json()["words"] == expected.to_json()["words"]

        page.get_by_label("Model").select_option("ADARIBERT")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Choose an image").click()
        chooser.value.set_files(image_path)
        expect(page.locator(".explanation")).to_contain_text("writes no captions")
        assert str(tmp_path) not in page.locator(".explanation").inner_text()

        page.get_by_label("Text to explain").fill(TEXT)
        press_keys(page, "Enter")
        page.get_by_role("radio", name="square").click()
        page.get_by_label("Layer").select_option("1")
        page.get_by_role("combobox", name="Head").select_option("0")
        weights = expected.cross_modal_attention.to_patches[1, 0, 2]
        expect(page.locator(".cx-patches li")).to_have_count(len(weights))
        top_location = ["top left", "top right", "bottom left", "bottom right"][weights.argmax()]
        expect(page.locator(".cx-status")).to_contain_text(f"most at the {top_location}")
        expect(page.get_by_text("The rest is omitted")).to_have_count(0)

        page.get_by_label("Text to explain").fill(f"{TEXT} " * 9)
        press_keys(page, "Enter")
        expect(page.get_by_text("The rest is omitted")).to_be_visible()


def test_a_missing_or_different_model_is_rejected(serve, tiny_smolvlm):
    with pytest.raises(CutlineError, match="not a finished ADARIBERT model"):
        ServerConfig(adaribert=str(tiny_smolvlm))
    with serve() as client:
        response = client.post("/api/explain?model=adaribert&text=red", content=b"image")
        assert response.status_code == 404 and "server option “adaribert”" in response.json()["detail"]
