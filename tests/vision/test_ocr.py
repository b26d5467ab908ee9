"""OCR with the real networks, which come with the extra `ocr`, and reading order on synthetic boxes."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageFont

import cutline
from cutline.backends.registry import BACKENDS
from cutline.errors import CutlineError
from cutline.media.images import PictureError, compute_content_key
from cutline.vision.ocr import detection, networks, reader
from cutline.vision.ocr.geometry import Rectangle
from cutline.vision.ocr.layout import LineBox, sort_into_rows
from cutline.vision.ocr.reader import TextReader, join_lines
from cutline.vision.ocr.recognition import Transcription

RECEIPT = [(150, 20, "CORNER SHOP"), (20, 70, "Green tea"), (380, 70, "4.50"), (20, 110, "Total"), (380, 110, "18.25")]
RECEIPT_TEXT = "CORNER SHOP\nGreen tea 4.50\nTotal 18.25"


def render_page(lines, size=(480, 170), font_size=26):
    image = Image.new("RGB", size, "white")
    for x, y, text in lines:
        ImageDraw.Draw(image).text((x, y), text, "black", ImageFont.load_default(font_size))
    return image


def read_lines(image):
    (lines,) = TextReader().read_lines([image])
    return lines


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(detection, "_PROBE_SIZE", 256)


@pytest.mark.parametrize("angle", [0, -6, 90, 184])
def test_a_receipt_is_read_by_rows_at_any_angle(angle):
    image = render_page(RECEIPT).rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    assert join_lines(read_lines(image)) == RECEIPT_TEXT


def test_boxes_refer_to_the_upright_image(tmp_path):
    upright = render_page([(200, 100, "Fresh bread")])
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "sign.png", exif=exif)
    (line,) = read_lines(tmp_path / "sign.png")
    ink_box = upright.point(lambda value: 255 - value).getbbox()
    assert line.text == "Fresh bread"
    assert np.multiply(line.box, upright.size * 2) == pytest.approx(ink_box, abs=12)
    assert line.height == pytest.approx(line.box[3] - line.box[1], abs=0.03)


def test_a_long_screenshot_keeps_its_resolution_and_a_line_across_two_tiles_is_read_once(monkeypatch):
    monkeypatch.setattr(detection, "_MAX_TILE_PIXELS", 160 * 1000)
    lines = [(10, 10, "First line"), (10, 1590, "Middle line"), (10, 3160, "Last line")]
    assert join_lines(read_lines(render_page(lines, (128, 3200), 16))) == "First line\nMiddle line\nLast line"


def test_one_small_line_on_a_blank_screen_is_found(monkeypatch):
    monkeypatch.setattr(detection, "_PROBE_SIZE", 576)
    assert join_lines(read_lines(render_page([(800, 500, "No results found")], (1920, 1080), 14))) == "No results found"


def test_an_image_without_text_takes_one_small_pass(monkeypatch):
    shapes, run_network = [], networks.Network.__call__

    def record_shape(network, pixels):
        shapes.append(pixels.shape)
        return run_network(network, pixels)

    monkeypatch.setattr(networks.Network, "__call__", record_shape)
    assert read_lines(Image.linear_gradient("L").resize((2000, 2000))) == []
    assert shapes == [(256, 256, 3)]


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2)])
def test_a_degenerate_image_has_no_text(size):
    assert read_lines(Image.new("RGB", size, "gray")) == []


def test_a_copy_is_read_from_the_cache_and_an_unreadable_file_stops_no_other(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("broken.png", "a.png", "copy.png")]
    paths[0].write_text("not an image")
    for path in paths[1:]:
        render_page([(20, 20, "Closed today")]).save(path)
    error, lines = TextReader().read_lines(paths[:2])
    assert isinstance(error, PictureError)
    assert join_lines(lines) == "Closed today"
    monkeypatch.delattr(reader, "_load_detector")
    assert read_lines(paths[2]) == lines
    assert compute_content_key(paths[2]) in TextReader().list_cached_keys()


def test_caption_adds_the_text_and_its_boxes(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "stub", "tests.stub_annotators:PromptBackend")
    render_page(RECEIPT).save(tmp_path / "receipt.png")
    render_page([]).save(tmp_path / "white.png")
    list(cutline.caption(tmp_path, model="stub:any", ocr=True, out=tmp_path / "out.jsonl"))
    receipt, white = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (receipt["text"], white["text"], white["text_boxes"]) == (RECEIPT_TEXT, "", [])
    assert [line["text"] for line in receipt["text_boxes"]] == [text for _, _, text in RECEIPT]
    assert receipt["text_boxes"][0]["box"][:2] == pytest.approx([150 / 480, 20 / 170], abs=0.04)


def test_too_many_lines_are_an_error_for_that_image(monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_COUNT", 1)
    assert "more than 1 lines" in str(read_lines(render_page(RECEIPT[:2])))


def test_the_install_command_omits_the_dependencies_of_rapidocr(monkeypatch):
    monkeypatch.setattr(networks, "DETECTION_FILENAME", "missing.onnx")
    with pytest.raises(CutlineError, match=r"needs the extra ocr.* --no-deps"):
        networks.check_ocr_installed()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([("W", 0.9, 250)], []),
        ([("42", 0.999, 60)], ["42"]),
        ([("0", 0.999, 5)], []),
        ([("8", 0.999, 400)], ["8"]),
        ([("8", 0.999, 600)], []),
        ([("42", 0.999, 600)], ["42"]),
        ([("Sales", 0.99, 20), ("9", 0.8, 18), ("W", 0.95, 250), ("blur", 0.5, 20), ("-", 0.99, 20)], ["Sales", "9"]),
    ],
)
def test_short_lines_need_more_evidence(lines, expected):
    candidates = [Transcription(text, score, Rectangle(0, 0, 100, height, 0)) for text, score, height in lines]
    assert [line.text for line in reader._select_legible(candidates, 500)] == expected


# Each layout lists its rows in reading order. A line is (left, right, y), in line heights.
LAYOUTS = {
    "columns between a title and a footer": [
        [(5, 35, 0)],
        *([(left, left + 18, y)] for left in (0, 20) for y in (2, 3, 4, 7.5, 8.5)),
        [(0, 10, 14)],
    ],
    "three columns": [[(left, left + 12, y)] for left in (0, 14, 28) for y in range(4)],
    "sidebar": [*([(0, 4, y)] for y in (0, 1.5, 3, 4.5)), *([(8, 30, y)] for y in range(7))],
    "receipt": [
        [(13, 16, 0)],
        [(0, 10, 2), (20, 23, 2)],
        [(0, 6, 3)],
        [(0, 12, 4), (20, 23, 4)],
        [(13, 17, 5)],
    ],
    "table": [[(0, 9, y), (12, 14, y), (20, 23, y)] for y in range(4)],
    "two panes": [
        *([(0, 9, y)] for y in range(8)),
        [(12, 14, 4.3), (17, 20, 4.3)],
        [(12, 30, 5.3)],
        [(12, 29, 6.3)],
    ],
    "chat": [[(0, 9, 0)], [(15, 25, 1.5)], [(0, 8, 3)], [(16, 25, 4.5)]],
}


@pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)
def test_reading_order(rows):
    boxes = [LineBox(0, *line, 1) for row in rows for line in row]
    random.Random(0).shuffle(boxes)
    assert [[box[1:4] for box in row] for row in sort_into_rows(boxes)] == rows


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20), st.integers(0, 20), st.integers(1, 4))))
def test_reading_order_is_a_permutation(lines):
    boxes = [LineBox(index, left, left + width, y, height) for index, (left, width, y, height) in enumerate(lines)]
    assert sorted(box for row in sort_into_rows(boxes) for box in row) == boxes
