"""A backend and an annotator are each one class and one registry line."""

import csv
import json
import math
import shutil
import subprocess
import sys

import pytest
from openpyxl import load_workbook
from PIL import Image

import cutline
from cutline.annotators.base import Annotator
from cutline.annotators.registry import ANNOTATORS
from cutline.backends.base import BackendResult, CaptionBackend
from cutline.backends.registry import BACKENDS
from cutline.generation.config import Candidate
from cutline.media.images import PictureError, compute_content_key
from cutline.media.metadata.embedded import read_metadata
from cutline.media.metadata.xmp import XmpPacket
from cutline.outputs.fields import OutputField


class EchoBackend(CaptionBackend):
    fingerprint = "echo-1"

    def generate(self, requests, config):
        for image, prompt, _ in requests:
            try:
                text = f"{self.name} says {prompt or image.path.stem}"
                yield BackendResult(
                    compute_content_key(image), [Candidate(text, math.log(0.5)), Candidate("Other", -9, -9)]
                )
            except PictureError as error:
                yield error


class SizeAnnotator(Annotator):
    fingerprint = "size-1"
    fields = (
        OutputField("size", str, "photoshop:Instructions"),
        OutputField("sides", tuple, "photoshop:SupplementalCategories", encode_csv="|".join),
        OutputField("ratio", float),
    )

    @classmethod
    def from_options(cls, options, model, runtime):
        return cls()

    def annotate(self, samples, executor):
        for sample in samples:
            with Image.open(sample.image.path) as image:
                yield f"{image.width}x{image.height}", tuple(map(str, image.size)), image.width / image.height


class PreferShort:
    def score(self, batch):
        return [[-10.0 * len(text) for text in candidates.texts] for candidates in batch]


@pytest.fixture(autouse=True)
def register_backend(monkeypatch):
    monkeypatch.setitem(BACKENDS, "echo", f"{__name__}:EchoBackend")


@pytest.fixture
def register_annotator(monkeypatch):
    monkeypatch.setitem(ANNOTATORS, "size", f"{__name__}:SizeAnnotator")


@pytest.fixture
def images(tmp_path):
    paths = [tmp_path / name for name in ("a.jpg", "b.jpg")]
    for path, width in zip(paths, (20, 30), strict=True):
        Image.radial_gradient("L").resize((width, 10)).save(path)
    return paths


def test_a_new_backend_gets_templates_confidence_failures_and_rescoring(images):
    first, _, missing = cutline.caption([*images, images[0].with_stem("c")], model="echo:Ann", template="{caption}!")
    assert (first.caption, first.confidence, first.alternatives) == ("Ann says a!", 0.5, ("Other",))
    assert missing.error
    (rescored,) = cutline.caption(images[0], model="echo:Ann", rescore=f"{__name__}:PreferShort")
    assert (rescored.caption, rescored.alternatives) == ("Other", ("Ann says a",))
    with pytest.raises(cutline.CutlineError, match="has no map"):
        cutline.explain(images[0], model="echo:Ann")


def test_a_backend_without_torch_captions_without_importing_it(images, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    script = f"""
import runpy, sys, cutline
from cutline.backends.registry import BACKENDS
EchoBackend = runpy.run_path({__file__!r})["EchoBackend"]
BACKENDS["echo"] = "__main__:EchoBackend"
print(cutline.load("echo:Ann", device="cpu").caption({str(images[0])!r})[0], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Ann says a False\n"


def test_each_image_gets_its_own_prompt(images, tmp_path):
    model, data = cutline.load("echo:Ann"), [*images, images[0]]
    results = model.caption(data, prompt=["one {stem}", None, "three"])
    assert [result.caption for result in results] == ["Ann says one a", "Ann says b", "Ann says three"]
    with pytest.raises(cutline.CutlineError, match="has 2 entries, but the data has 3 images"):
        model.caption(data, prompt=["one", "two"])
    with pytest.raises(cutline.CutlineError, match="must be a string, or a list"):
        model.caption(images, prompt=["one", 2])
    model.caption(images, prompt=["one", "two"], out=tmp_path / "out.jsonl")
    assert model.caption(images, prompt=["one", "two"], out=tmp_path / "out.jsonl").earlier == 2
    with pytest.raises(cutline.CutlineError, match="other settings"):
        model.caption(images, prompt=["two", "one"], out=tmp_path / "out.jsonl")


def test_a_new_annotators_fields_reach_every_caption_file(images, tmp_path, register_annotator):
    for suffix in ("jsonl", "json", "csv", "xlsx"):
        cutline.caption(images, model="echo:Ann", out=tmp_path / f"out.{suffix}")
    fields = {"size": "20x10", "sides": ["20", "10"], "ratio": 2.0}
    row = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert row == {"image": str(images[0]), "caption": "Ann says a", "confidence": 0.5} | fields
    assert json.loads((tmp_path / "out.json").read_text())[0].items() >= fields.items()
    header, cells, _ = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["image", "caption", "size", "sides", "ratio", "confidence"]
    assert cells[2:] == ["20x10", "20|10", "2.0", "0.5000"]
    assert list(load_workbook(tmp_path / "out.xlsx").active.values)[1][2:4] == ("20x10", "20|10")
    assert cutline.caption(images, model="echo:Ann", out=tmp_path / "out.csv").earlier == 2


@pytest.mark.parametrize("write", ["xmp", "embed"])
def test_a_new_annotators_fields_reach_xmp_once(images, register_annotator, write):
    if write == "embed" and not shutil.which("exiftool"):
        pytest.skip("exiftool is not installed")
    for _ in range(2):
        assert cutline.caption(images, model="echo:Ann", write=write, overwrite=True).done == 2
    sidecar = images[1].with_suffix(".jpg.xmp")
    packet = read_metadata(images[1]).packet if write == "embed" else XmpPacket(sidecar.read_bytes())
    assert packet.get_values("photoshop:Instructions") == ["30x10"]
    assert packet.get_values("photoshop:SupplementalCategories") == ["30", "10"]


def test_a_field_never_replaces_an_existing_xmp_value(images, register_annotator):
    packet, sidecar = XmpPacket(), images[0].with_suffix(".xmp")
    packet.put_values("photoshop:Instructions", ["Do not publish"])
    packet.put_values("photoshop:SupplementalCategories", ["Archive", "10"], is_list=True)
    sidecar.write_bytes(bytes(packet))
    cutline.caption(images[0], model="echo:Ann", write="xmp")
    packet = XmpPacket(sidecar.read_bytes())
    assert packet.get_values("photoshop:Instructions") == ["Do not publish"]
    assert packet.get_values("photoshop:SupplementalCategories") == ["Archive", "10", "20"]
