"""Degenerate output of any backend is replaced by another candidate, or fails."""

import json

import pytest
from PIL import Image

import cutline
from cutline.backends.base import BackendResult, CaptionBackend
from cutline.backends.degeneration import describe_degeneration
from cutline.backends.registry import BACKENDS
from cutline.cli.main import main
from cutline.generation.config import Candidate
from cutline.media.images import PictureError, try_compute_content_key

CANDIDATES = {"loop": ["A dog on a log. A dog on a log.", r"\n\n\n"], "mixed": [r"\n\n\n", "A dog.", "", "A log."]}


class FixedBackend(CaptionBackend):
    fingerprint = "fixed-1"

    def generate(self, requests, config):
        for image, *_ in requests:
            if isinstance(key := try_compute_content_key(image), PictureError):
                yield key
            else:
                yield BackendResult(key, [Candidate(text, -1, -1) for text in CANDIDATES[image.path.stem]])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\n\n\n", "contains no words"),
        (r"\n", "contains no words"),
        (r"- \t.", "contains no words"),
        (". .", "contains no words"),
        (r"Open \n \n \n", "repeats a literal escape sequence"),
        ("A red red red red red bus", "repeats 'red'"),
        ("A cup, a fork, a fork, a fork", "repeats 'a fork'"),
        ("It is a map. It is a map.", "repeats 'it is a map'"),
        (
            "A plate with a fork beside it, a bowl with a fork beside it, a cup with a fork beside it, a jug with a "
            "fork beside it, a pan",
            "repeats 'with a fork beside it a'",
        ),
        ("这是" + "一只黑色的猫在桌上，" * 3, "repeats '一只黑色的猫在桌上，'"),  # noqa: RUF001 (full-width comma)
        ("A sign says " + "ha" * 20, "repeats 'ha'"),
    ],
)
def test_degenerate_text_is_described(text, expected):
    assert describe_degeneration(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "7",
        "\U0001f415",
        "A very, very, very tall man in a red shirt and a man in a red hat.",
        "A runway with a number and a number and a letter.",
        "A cat is on the left side of the image, a dog at the right side of the image, a mat at each side of the image",
        r"A terminal shows C:\new\table",
        "| Total |------------------------------| 1,000,000,000,000,000,000,000,000 |",
    ],
)
def test_ordinary_text_is_not_degenerate(text):
    assert describe_degeneration(text) is None


def test_degenerate_output_is_never_saved(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "fixed", f"{__name__}:FixedBackend")
    for index, name in enumerate(CANDIDATES):
        Image.linear_gradient("L").rotate(90 * index).save(tmp_path / f"{name}.png")
    failed, replaced = cutline.caption(tmp_path, model="fixed:test")
    assert failed.caption == "" and "degenerate: it repeats 'a dog on a log'" in failed.error
    assert (replaced.caption, replaced.alternatives, replaced.error) == ("A dog.", ("A log.",), None)
    output_path = tmp_path / "captions.jsonl"
    assert main(["caption", str(tmp_path), "--model", "fixed:test", "--out", str(output_path)]) == 1
    assert [json.loads(line)["caption"] for line in output_path.read_text().splitlines()] == ["A dog."]


@pytest.mark.parametrize(("has_own_style", "expected_options"), [(False, "`prompt` or `model`"), (True, "`model`")])
def test_evaluate_scores_degenerate_output_as_an_empty_caption(
    tmp_path, monkeypatch, capsys, has_own_style, expected_options
):
    monkeypatch.setitem(BACKENDS, "fixed", f"{__name__}:FixedBackend")
    monkeypatch.setattr(FixedBackend, "has_own_style", has_own_style)
    for index, name in enumerate(CANDIDATES):
        Image.linear_gradient("L").rotate(90 * index).save(tmp_path / f"{name}.png")
    (table := tmp_path / "captions.csv").write_text(
        "image,caption\nloop.png,A dog.\nmixed.png,A dog.\ngone.png,A dog.\n"
    )
    scores = cutline.evaluate(table, model="fixed:test", split="all", metrics="rouge_l")
    assert (scores.images, scores.rouge_l, len(scores.problems)) == (2, 50, 2)
    messages = capsys.readouterr().err
    assert "Scored an empty caption for loop.png: the model's output is degenerate" in messages
    assert f"Try another {expected_options}\n" in messages
    assert "Skipped gone.png" in messages and "Skipped loop.png" not in messages
