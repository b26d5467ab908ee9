import json
from pathlib import Path

import pytest

import cutline
from cutline.api.caption import copies
from cutline.backends.registry import BACKENDS
from tests import tiny
from tests.color_backend import CLASS_PATH, ColorBackend


@pytest.fixture
def requested_names(monkeypatch):
    names, generate = [], ColorBackend.generate

    def record_requests(self, requests, config):
        names.extend(request.image.path.name for request in requests)
        return generate(self, requests, config)

    monkeypatch.setitem(BACKENDS, "color", CLASS_PATH)
    monkeypatch.setattr(ColorBackend, "generate", record_requests)
    return names


@pytest.fixture
def images(make_file):
    """a, c and e are copies of one image, and b and d of another."""
    originals = [make_file("a.png"), make_file("b.png")]
    return originals + [make_file(f"{name}.png", originals[i % 2].read_bytes()) for i, name in enumerate("cde")]


def caption(data, **options):
    return cutline.caption(data, model="color:Color {}.", **options)


@pytest.mark.parametrize("max_memory_bytes", [1, 10**6])
def test_copies_are_captioned_once(images, requested_names, monkeypatch, max_memory_bytes):
    monkeypatch.setattr(copies, "_MAX_MEMORY_BYTES", max_memory_bytes)
    rows = caption(images, template="{stem}: {caption}", batch_size=2)
    assert requested_names == ["a.png", "b.png"]
    assert list(rows) == [caption(image, template="{stem}: {caption}")[0] for image in images]


def test_copies_with_different_prompts_are_captioned_separately(images, requested_names, tmp_path):
    table = tiny.write_table(tmp_path / "t.csv", [("image", "Name"), *zip(images, "xxyxy", strict=True)])
    assert [row.caption[-1] for row in caption(table, prompt="{Name}")] == list("xxyxy")
    assert requested_names == ["a.png", "b.png", "c.png"]


def test_a_copy_that_changes_during_the_run_gets_its_own_caption(images, requested_names):
    rows = caption(images, batch_size=1, each=lambda _: images[4].write_bytes(images[1].read_bytes()))
    assert rows[4].caption == rows[1].caption != rows[0].caption
    assert requested_names == ["a.png", "b.png", "e.png"]


def test_copies_survive_the_deletion_of_their_original(images, requested_names):
    expected = caption(images[3])[0].caption
    rows = caption(images, batch_size=1, each=lambda _: images[1].unlink(missing_ok=True))
    assert (rows[1].error, rows[3].caption) == ("no such file", expected)


def test_a_resumed_run_writes_the_remaining_copies(images, requested_names, tmp_path):
    output_path = tmp_path / "captions.jsonl"
    caption(images[:2], out=output_path)
    caption(images, out=output_path)
    rows = list(map(json.loads, output_path.read_text().splitlines()))
    assert [Path(row["image"]).name for row in rows] == [image.name for image in images]
    assert rows[0]["caption"] == rows[2]["caption"] == rows[4]["caption"] != rows[3]["caption"]


class PathRescorer:
    def score(self, batch):
        return [[0.0] * len(candidates.texts) for candidates in batch]


def test_a_users_rescorer_receives_every_copy(images, requested_names):
    caption(images, rescore=f"{__name__}:PathRescorer")
    assert requested_names == [image.name for image in images]
