"""Presets and prompts in the server, with a backend that describes its request."""

from importlib import import_module
from types import SimpleNamespace
from typing import ClassVar, get_args

import pytest

from cutline.annotations.ratings import CRITERIA, Rating, store_ratings
from cutline.annotators.base import AnnotationOptions
from cutline.api.options import GenerationOptions
from cutline.backends import registry
from cutline.backends.base import BackendResult, CaptionBackend
from cutline.cli.main import main
from cutline.generation import presets, verification
from cutline.generation.config import Candidate, Verdict
from cutline.media.images import compute_content_key
from cutline.server.schemas import BuiltInPreset
from tests.browser import drop_file, open_page, press_keys
from tests.serving import copy_uncaptioned_images, start_server
from tests.tiny import write_table

MARKUP = "<b>a lamp</b>"


class StubBackend(CaptionBackend):
    """Replies with its name and the prompt."""

    follows_instructions = True
    requests: ClassVar[list] = []

    @property
    def fingerprint(self):
        return self.name

    def generate(self, requests, config):
        self.requests.extend(requests)
        for request in requests:
            text = f"A {self.name} model reads {request.prompt or 'nothing'}"
            yield BackendResult(compute_content_key(request.image), [Candidate(text)])


@pytest.fixture(autouse=True)
def stub_presets(monkeypatch, tmp_path, tiny_siglip):
    """Replace the built-in presets' models and instructions. Only `detailed` has a verifier."""
    tables = {
        "alt-text": {"instructions": [{"text": "alt"}]},
        "product": {"instructions": [{"text": "shop"}, {"text": "{title}"}]},
        "detailed": {"instructions": [{"text": "details"}], "verifier": str(tiny_siglip)},
        "brief": {"model": "stub:small"},
    }
    monkeypatch.setattr(
        presets, "_read_built_in_table", lambda name: {"model": "stub:large", "verifier": ""} | tables[name]
    )
    monkeypatch.setattr(verification, "_create_verdict", lambda *_: Verdict(0.25, True, MARKUP))
    monkeypatch.setitem(registry.BACKENDS, "stub", f"{__name__}:StubBackend")
    monkeypatch.setattr(StubBackend, "requests", [])
    monkeypatch.delenv("CUTLINE_PRESET")


@pytest.fixture
def image_directory(squares_table, tmp_path):
    return copy_uncaptioned_images(squares_table, tmp_path / "photos", 3)


@pytest.fixture
def serve(tiny_siglip):
    def start(data=None, generation=None, **config):
        return start_server(data, matcher=tiny_siglip, generation=GenerationOptions(**generation or {}), **config)

    return start


@pytest.fixture
def post_image(image_directory):
    content = (image_directory / "001.png").read_bytes()
    return lambda client, **parameters: client.post("/api/caption", content=content, params=parameters)


def get_texts(client):
    return [row["text"] for row in client.wait_for_tasks().get_rows().values()]


def test_command_line_passes_the_preset_and_rejects_bad_values(monkeypatch, capsys):
    configs = []
    with monkeypatch.context() as patch:
        patch.setattr("cutline.server.run.run_server", lambda config, *_: configs.append(config))
        assert main(["serve", "--preset", "brief", "--max-words", "9"]) == 0
        assert main(["serve", "--max-words", "1"])
    assert [config.generation for config in configs] == [GenerationOptions(preset="brief", max_words=9)]
    assert main(["serve", "--port", "0", "--preset", "unknown"])
    assert "There is no preset 'unknown'" in capsys.readouterr().err


def test_request_selects_a_built_in_preset_and_its_model(serve, post_image, make_file):
    assert get_args(BuiltInPreset) == presets.PRESET_NAMES
    with serve(generation={"preset": "product"}) as client:
        assert post_image(client).json()["caption"] == "A large model reads shop."
        assert post_image(client, preset="brief").json()["caption"] == "A small model reads nothing"
        assert len(post_image(client, preset="alt-text", max_words=3).json()["caption"].split()) == 3
        assert post_image(client, preset=str(make_file("own.toml", 'verifier = ""'))).status_code == 422
        assert post_image(client, max_words=2).status_code == 422
        client.request_json("/app/preset", {"preset": "brief", "prompt": "this"})
        assert post_image(client).json()["caption"] == "A large model reads shop."
    with serve(model="stub:named") as client:
        assert post_image(client, preset="brief").json()["caption"] == "A named model reads nothing"


def test_explain_captions_with_the_model_of_the_servers_preset(serve, image_directory, monkeypatch):
    def describe_model(model, *_):
        return SimpleNamespace(to_json=lambda: model.name)

    monkeypatch.setattr(import_module("cutline.api.explain"), "compute_explanation", describe_model)
    content = (image_directory / "001.png").read_bytes()
    with serve(image_directory) as client:
        client.request_json("/app/preset", {"preset": "brief", "prompt": None})
        assert client.post("/api/explain", content=content).json() == "stub:large"
        assert client.post("/api/explain?text=a draft", content=content).json() == "stub:small"


def test_trained_model_gets_neither_preset_nor_prompt(serve, post_image, image_directory, trained_directory):
    with serve(image_directory, {"preset": "product"}, rate=[str(trained_directory)]) as client:
        client.request_json("/app/preset", {"preset": "brief", "prompt": "this"})
        client.request_json("/app/model", {"id": "model-2"})
        assert get_texts(client)[0] == post_image(client).json()["caption"] == "A red square on white."
        response = post_image(client, preset="brief")
        assert response.status_code == 400 and "trained style" in response.text


def test_selection_regenerates_only_drafts_and_survives_a_restart(serve, image_directory):
    with serve(image_directory) as client:
        client.edit_caption(client.wait_for_tasks().get_rows()["001.png"], "Mine.")
        client.request_json("/app/export", {"format": "txt", "drafts": True})
        assert get_texts(client) == ["Mine.", *["A large model reads alt."] * 2]
        for prompt in ("first", "second"):
            client.request_json("/app/preset", {"preset": "brief", "prompt": prompt})
            assert get_texts(client) == ["Mine.", *[f"A small model reads {prompt}"] * 2]
    with serve(image_directory) as client:
        assert get_texts(client)[1] == "A small model reads second"
    with serve(image_directory, {"preset": "product"}) as client:
        status = client.request_json("/app/status")
        assert (status["preset"], status["prompt"], status["presets"][0]["label"]) == (None, None, "product")


def test_cached_draft_depends_on_the_cells_that_the_preset_reads(serve, image_directory):
    for title, price in (("lamp", "1"), ("lamp", "2"), ("vase", "2")):
        rows = [("image", "title", "price", "caption"), ("001.png", title, price, "")]
        write_table(image_directory / "shop.csv", rows)
        with serve(image_directory / "shop.csv", {"preset": "product"}) as client:
            assert get_texts(client) == [f"A large model reads shop {title}."]
    assert len(StubBackend.requests) == 2


def test_prompt_fields_are_filled_and_are_part_of_the_cache_key(serve, image_directory):
    (image_directory / "copy.png").write_bytes((image_directory / "001.png").read_bytes())
    for title in ("lamp", "vase"):
        rows = [("image", "title", "caption"), ("001.png", title, ""), ("copy.png", "rug", "")]
        write_table(image_directory / "shop.csv", rows)
        with serve(image_directory / "shop.csv") as client:
            client.wait_for_tasks().request_json("/app/preset", {"prompt": "{Title} {{x}}"})
            assert get_texts(client) == [f"A large model reads {text} {{x}}" for text in (title, "rug")]
            response = client.post("/app/preset", json={"prompt": "{Titel}"})
            assert response.status_code == 400 and "There is no field {Titel}" in response.text
    assert sum(request.prompt == "rug {x}" for request in StubBackend.requests) == 1


def test_prompt_may_name_an_annotators_field(serve, image_directory):
    with serve(image_directory, annotation=AnnotationOptions(keywords=["square"])) as client:
        row = client.wait_for_tasks().get_rows()["001.png"]
        client.app_state.fields.correct_field(row["id"], "keywords", 0, "lamp")
        client.request_json("/app/preset", {"prompt": "{keywords}"})
        assert get_texts(client)[0] == "A large model reads lamp"


def test_prompt_fields_are_filled_for_a_dropped_image_but_not_in_the_api(serve, post_image, image_directory):
    content = (image_directory / "001.png").read_bytes()
    with serve() as client:
        response = client.post("/app/caption", content=content, params={"name": "a.png", "prompt": "{Title}: {stem}"})
        assert response.json()["caption"] == "A large model reads a"
        assert client.post("/app/caption", content=content, params={"prompt": "{Titel}"}).status_code == 400
        assert post_image(client, prompt="{stem}").json()["caption"] == "A large model reads {stem}"


def test_copies_in_different_batches_are_drafted_once(serve, image_directory):
    for index in range(8):
        (image_directory / f"copy-{index}.png").write_bytes((image_directory / "001.png").read_bytes())
    with serve(image_directory, {"preset": "product"}) as client:
        assert len(get_texts(client)) == 11
    assert len(StubBackend.requests) == 3


def test_ratings_of_the_old_default_and_of_each_preset_stay_separate(serve, image_directory):
    old_name, image_key = "Default model (large)", compute_content_key(image_directory / "001.png")
    old_rating = Rating("001.png", image_key, old_name, "A square.", "Ann", "", 1, frozenset([old_name]))
    store_ratings(image_directory, [old_rating._replace(criterion=criterion) for criterion in CRITERIA])
    with serve(image_directory) as client:
        client.wait_for_tasks()
        for score, selection in enumerate([{}, {"preset": "product"}, {"preset": "brief"}, {"prompt": "this"}], 2):
            client.request_json("/app/preset", selection)
            batch = client.request_json("/app/ratings/items", {"rater": f"Rater {score}", "systems": ["model-1"]})
            scores = dict.fromkeys(CRITERIA, score)
            client.request_json(f"/app/ratings/items/{batch['items'][0]['token']}", {"scores": scores})
        comparisons = client.request_json("/app/ratings/results")["comparisons"]
    assert {name: means[CRITERIA[0]]["mean"] for item in comparisons for name, means in item["means"].items()} == {
        "Default model": 1,
        "stub:large, alt-text": 2,
        "stub:large, product": 3,
        "stub:small": 4,
        "stub:large, “this”": 5,
    }


def test_verifier_is_loaded_before_the_first_request(serve, post_image, monkeypatch):
    with serve(generation={"preset": "detailed"}) as client:
        client.wait_for_tasks()
        monkeypatch.setattr("cutline.models.dual_encoder.embedder.TextEmbedder", None)
        assert post_image(client).json()["doubtful_phrase"] == MARKUP


def test_page_selects_the_preset_and_shows_the_doubtful_phrase(browser, serve, image_directory):
    expect = pytest.importorskip("playwright.sync_api").expect
    with serve(image_directory) as client, open_page(browser, client.wait_for_tasks(), "#review") as page:
        editor = page.get_by_role("textbox", name="Caption")
        editor.fill("Half a sent")
        page.get_by_role("button", name="Preset: alt-text").click()
        page.get_by_role("combobox", name="Preset").select_option("detailed")
        page.get_by_role("button", name="Apply").click()
        expect(page.locator(".card mark")).to_have_text(MARKUP)
        expect(page.locator(".row .text")).to_have_text(["Half a sent", *["A large model reads details."] * 2])
        expect(editor).to_have_value("Half a sent")

        drop_file(page, image_directory / "001.png", "dropped.png")
        expect(page.locator(".inspector mark")).to_have_text(MARKUP)
        page.get_by_role("textbox", name="Prompt").fill("{stem}")
        press_keys(page, "Enter")
        expect(page.locator(".inspector .caption")).to_have_text("A large model reads dropped")
        assert client.request_json("/app/status")["prompt"] is None
    request_count = len(StubBackend.requests)
    with serve(image_directory) as client:
        assert {row["doubtful_phrase"] for row in client.wait_for_tasks().get_rows().values()} == {MARKUP}
    assert len(StubBackend.requests) == request_count
