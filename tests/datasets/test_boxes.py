import json
import shutil

import numpy as np
import pytest
from PIL import Image

from cutline.datasets.boxes import read_boxes
from cutline.datasets.options import DataOptions
from cutline.errors import CutlineError
from tests.tiny_detectors import create_coco_instances

SENTENCES = """\
[/EN#1/people A little Boy] and [/EN#2/people someone] pat [/EN#3/animals two puppies] on [/EN#5/scene the beach] .
[/EN#4/people Two children] have [/EN#6/notvisual fun] with [/EN#7/other a red one] .
[/EN#4/people The children] sit .
"""
CHAINS = [(1, 4), (2, 4), (3,), (3,), (6,), (7,)]
BOX = "<bndbox><xmin>101</xmin><ymin>1</ymin><xmax>300</xmax><ymax>100</ymax></bndbox>"
OBJECTS = "".join(f"<object>{''.join(f'<name>{n}</name>' for n in chains)}{BOX}</object>" for chains in CHAINS)
XML = f"""<annotation><size><width>400</width><height>200</height></size>{OBJECTS}
<object><name>5</name><scene>1</scene></object></annotation>"""
FLICKR8K = {"train": ["1", "2"], "val": ["3"], "test": ["4"]}
EXPECTED = {"1.jpg": "train", "2.jpg": "test", "3.jpg": "val", "4.jpg": "test", "5.jpg": "train"}


@pytest.fixture
def entities(tmp_path):
    """Entities' split files put Flickr8k's held-out images in train, and one of its training images in test."""
    directory, images = tmp_path / "a/entities", tmp_path / "b/images"
    for path in (directory / "Annotations", directory / "Sentences", images, tmp_path / "c"):
        path.mkdir(parents=True)
    for stem in "12345":
        (directory / f"Annotations/{stem}.xml").write_text(XML)
        (directory / f"Sentences/{stem}.txt").write_text(SENTENCES)
        Image.new("RGB", (8, 8)).save(images / f"{stem}.jpg")
    (directory / "train.txt").write_text("1\n3\n4\n5\n")
    (directory / "test.txt").write_text("2\n")
    return directory, DataOptions(images=images)


def write_split_files(directory):
    paths = [directory / f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test")]
    for path, stems in zip(paths, FLICKR8K.values(), strict=True):
        path.write_text("".join(f"{stem}_0123456789.jpg\n" for stem in stems))
    return paths


def write_karpathy_json(directory):
    images = [
        {"filename": f"{n}_0123456789.jpg", "split": split, "sentences": []}
        for split in FLICKR8K
        for n in FLICKR8K[split]
    ]
    (directory / "dataset_flickr8k.json").write_text(json.dumps({"images": images}))
    return [directory / "dataset_flickr8k.json"]


def read_splits(sources, options):
    return {sample.name: sample.split for sample in read_boxes(sources, options)[0].samples}


def test_labels_are_singular_nouns_and_boxes_are_normalized(entities):
    dataset, objects = read_boxes([entities[0]], entities[1], protect_flickr8k=False)
    assert dataset.samples[0].texts == objects["1.jpg"].labels == ("boy", "child", "puppy", "puppy")
    assert objects["1.jpg"].boxes[0].tolist() == [0.25, 0, 0.75, 0.5]


@pytest.mark.parametrize("write", [write_split_files, write_karpathy_json])
@pytest.mark.parametrize("location", ["c", "b", "b/images", "a"])
def test_held_out_split_takes_precedence_across_split_files(entities, tmp_path, write, location):
    files = write(tmp_path / location)
    assert read_splits([entities[0], *(files if location == "c" else ())], entities[1]) == EXPECTED


def test_entities_requires_flickr8k_val_and_test_split_files(entities, tmp_path):
    for split_files in ([], write_split_files(tmp_path / "c")[2:]):
        (tmp_path / "c/Flickr_8k.devImages.txt").unlink(missing_ok=True)
        with pytest.raises(CutlineError, match="Flickr8k's validation and test"):
            read_splits([entities[0], *split_files], entities[1])


@pytest.mark.parametrize("archive_format", ["zip", "xztar"])
def test_archive_matches_directory(entities, tmp_path, archive_format):
    archive = shutil.make_archive(tmp_path / "c/entities", archive_format, tmp_path / "a")
    write_split_files(tmp_path / "b")
    assert read_splits([archive], entities[1]) == EXPECTED
    with open(archive, "r+b") as file:  # noqa: PTH123
        file.truncate(150)
    with pytest.raises(CutlineError, match="not an archive"):
        read_splits([archive], entities[1])


def test_corrupt_and_missing_files_are_reported_and_skipped(entities):
    directory, options = entities
    (directory / "Annotations/1.xml").write_text("<annotation>")
    (directory / "Annotations/2.xml").write_text(XML.replace("400", "0"))
    (directory / "Sentences/3.txt").unlink()
    (options.images / "4.jpg").unlink()
    dataset, _ = read_boxes([directory], options, protect_flickr8k=False)
    assert [sample.name for sample in dataset.samples] == ["4.jpg", "5.jpg"]
    assert [problem.where[-5:] for problem in dataset.problems] == ["1.xml", "2.xml", "3.xml", "4.jpg"]
    assert all(problem.is_failure for problem in dataset.problems)


def test_coco_file_names_determine_splits(tmp_path):
    table = json.loads(create_coco_instances(tmp_path, 4).read_text())
    table["annotations"][3]["iscrowd"] = 1
    paths = [tmp_path / f"instances_{split}2017.json" for split in ("train", "val")]
    for path, part in zip(paths, (slice(3), slice(3, 4)), strict=True):
        path.write_text(json.dumps(table | {key: table[key][part] for key in ("images", "annotations")}))
    dataset, objects = read_boxes(paths, DataOptions())
    assert [(s.texts, s.split) for s in dataset.samples[2:]] == [(("blue",), "train"), (("red",), "val")]
    left, top = table["annotations"][3]["bbox"][:2]
    np.testing.assert_allclose(objects["3.png"].boxes * [80, 64, 80, 64], [[left, top, left + 50, top + 40]], 1e-6)
    assert objects["3.png"].is_crowd.tolist() == [True]
    assert read_splits(paths[1:], DataOptions()) == {"3.png": None}


def test_files_without_valid_boxes_are_rejected(tmp_path, squares_table):
    table = json.loads((path := create_coco_instances(tmp_path, 2)).read_text())
    table["annotations"][1]["bbox"] = [1, 2]
    path.write_text(json.dumps(table))
    for source, message in (
        (path, "annotation 2"),
        (squares_table, "no boxes"),
        (tmp_path, "no Annotations directory"),
    ):
        with pytest.raises(CutlineError, match=message):
            read_boxes([source], DataOptions())


def test_public_entities_preserve_flickr8k_splits(public_data):
    directory = public_data / "flickr8k"
    splits_by_name = read_splits([directory / "flickr30k-entities.tar.xz"], DataOptions())
    train = {name for name, split in splits_by_name.items() if split == "train"}
    assert len(train) > 5900 and train <= set((directory / "Flickr_8k.trainImages.txt").read_text().split())
