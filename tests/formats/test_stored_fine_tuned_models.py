"""Fine-tuned models as each format version wrote them. Add new versions; never rewrite one.

Each archive holds `model`, trained on generated squares, and the tiny random network `base` that it names.
"""

import zipfile
from pathlib import Path

import pytest

import cutline
from cutline.generation.rescoring.base import Candidates
from cutline.generation.rescoring.fluency import FluencyRescorer
from cutline.runtime.config import detect_runtime
from cutline.text.language_model import LanguageModel
from cutline.text.language_model_files import LanguageModelFiles
from cutline.vision.detector import Detector
from tests import tiny
from tests.tiny_detectors import create_coco_instances


@pytest.fixture(params=[2])
def extract_model(request, tmp_path, monkeypatch):
    def extract_archive(recipe):
        with zipfile.ZipFile(Path(__file__).with_name(f"{recipe}-{request.param}.zip")) as archive:
            archive.extractall(tmp_path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")  # Random networks are sensitive to rounding.
    return extract_archive


def test_a_stored_adapter_still_captions_its_squares(extract_model, tmp_path):
    extract_model("adapt")
    table = tiny.create_collection(tmp_path / "squares", caption_template="{colour} {ground}")
    expected = [text for _, text, split in tiny.read_table(table) if split == "test"]
    assert [result.caption for result in cutline.caption(table, model="model", split="test")] == expected


def test_a_stored_translator_still_writes_its_wording(extract_model, tiny_smolvlm):
    extract_model("translator")  # Its base translates "A dog" as "Hund", without a period.
    Path("captioner").symlink_to(tiny_smolvlm)
    assert cutline.load("model").backend.translator.translate_texts(["A dog"]) == ["Hund."]


def test_a_stored_detector_still_detects_its_squares(extract_model, tmp_path):
    extract_model("detector")
    create_coco_instances(tmp_path, 3)
    detections = Detector("model").detect(tmp_path / f"{number}.png" for number in range(3))
    assert [detection.labels for detection in detections] == [("red",), ("green",), ("blue",)]


def test_a_stored_language_model_still_prefers_its_training_captions(extract_model):
    extract_model("language-model")
    batch = [Candidates(None, None, ["A red square on white.", "A white on square red."], [0, 0])]
    ((fluent_score, shuffled_score),) = FluencyRescorer(
        LanguageModel(LanguageModelFiles.from_name("model"), detect_runtime()).cast_weights()
    ).score(batch)
    assert fluent_score > -1 > shuffled_score
