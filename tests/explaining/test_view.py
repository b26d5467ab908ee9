"""Browser tests of the HTML explanation page."""

import base64
import io
import json
from importlib.resources import files

import numpy as np
import pytest
from PIL import Image

from cutline.explaining.figure import highlight_region
from cutline.explaining.outputs import picture_url, write_explanation
from cutline.models.adaribert.model import CrossModalAttention
from tests.browser import launch_chromium
from tests.explaining.synthetic import CELL_BOXES, create_explanation

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page, console_errors = browser.new_page(offline=True), []
    page.on("console", lambda message: console_errors.append(message.text))
    page.on("pageerror", console_errors.append)
    yield page
    page.close()
    assert not console_errors


@pytest.fixture
def open_explanation(page, tmp_path):
    def open_explanation(explanation):
        write_explanation(explanation, tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        expect(page.get_by_role("status")).not_to_be_empty()

    return open_explanation


def test_hover_and_keyboard_highlight_word_region(page, open_explanation):
    open_explanation(create_explanation("A dog, 🐕 and ball.", [5, 0, 3, 12, 15]))
    status = page.get_by_role("status")
    expect(status).to_have_text("dog is strongest at the top left.")
    page.get_by_role("radio", name="ball").hover()
    expect(status).to_have_text("ball is strongest at the bottom right.")
    page.mouse.move(0, 0)
    expect(status).to_contain_text("dog")
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(status).to_have_text("and is strongest at the bottom left.")
    expect(page.get_by_role("radio", checked=True)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.get_by_label("Smooth")).to_be_focused()
    expect(page.get_by_role("radiogroup")).to_have_text("A dog, 🐕 and ball.")


def test_page_overlay_matches_figure(page, open_explanation):
    explanation = create_explanation("dog", [6], (720, 360))
    open_explanation(explanation)
    for smooth in (True, False):
        page.get_by_label("Smooth").set_checked(smooth)
        url = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
        overlay = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
        composite = Image.alpha_composite(explanation.display_image.convert("RGBA"), overlay).convert("RGB")
        difference = abs(
            np.asarray(composite, float)
            - highlight_region(explanation.display_image, explanation.map(*explanation.words), smooth)
        )
        assert np.quantile(difference, 0.98) <= 3


def test_markup_in_text_and_names_is_escaped(page, open_explanation):
    markup = "</script><b id=x>bold</b> <!-- {{ 7 }}"
    open_explanation(create_explanation(markup, [0] * 7, image=markup, model=markup))
    for element in (page.get_by_role("radiogroup"), page.get_by_role("heading")):
        expect(element).to_have_text(markup)
    assert page.locator("#x").count() == 0 and page.title() == markup


def test_view_works_without_inline_script_or_style(page, tmp_path):
    explanation = create_explanation("dog", [3])
    for name in ("view.js", "view.css"):
        (tmp_path / name).write_bytes(files("cutline.explaining").joinpath(name).read_bytes())
    arguments = json.dumps([explanation.to_json(viewer=True), picture_url(explanation)])
    (tmp_path / "app.js").write_text(f"cutlineExplanation(document.body, ...{arguments})")
    (tmp_path / "app.html").write_text(
        '<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="default-src file:; img-src data:">'
        '<link rel="stylesheet" href="view.css"><body><script src="view.js"></script><script src="app.js"></script>'
    )
    page.goto((tmp_path / "app.html").as_uri())
    expect(page.get_by_role("status")).to_have_text("dog is strongest at the top right.")
    box = page.locator("canvas").bounding_box()
    assert box == page.get_by_role("img").bounding_box() and box["width"] == pytest.approx(2 * box["height"], abs=1)


def test_viewer_lists_top_patches_and_words_of_selected_head(page, open_explanation):
    words = [f"w{index}" for index in range(30)]
    attention = np.random.default_rng(0).dirichlet(np.full(46, 0.3), (2, 3, 30)).astype(np.float32)
    attended = CrossModalAttention(
        words, [n in (15, 28) for n in range(30)], CELL_BOXES, attention[..., :16], attention[..., 16:], 0.5
    )
    open_explanation(create_explanation(" ".join(words), [0] * 30, cross_modal_attention=attended, layer=1))

    def assert_panels(word, weights):
        top_words = [words[n] for n in np.argsort(-weights[16:])[:10]]
        expect(page.locator("section:has-text('Strongest words') bdi")).to_have_text(top_words)
        expect(page.locator(".cx-context bdi")).to_have_text(words[word - 10 : word + 11])
        percentages = [float(text.split()[1].strip("<%")) for text in page.locator(".cx-patches li").all_inner_texts()]
        assert percentages == pytest.approx(np.sort(100 * weights[:16])[::-1][:10], rel=0.05, abs=0.11)
        expect(page.get_by_role("img", name=f"is word {weights[16:].argmax() + 1}: {top_words[0]}")).to_be_visible()

    assert_panels(15, attention[1].mean(0)[15])
    page.get_by_label("Layer").select_option("0")
    page.get_by_label("Head").select_option("2")
    assert_panels(15, attention[0, 2, 15])
    page.get_by_label("Adjectives only").check()
    page.get_by_role("radio", checked=True).press("ArrowRight")
    assert_panels(28, attention[0, 2, 28])
