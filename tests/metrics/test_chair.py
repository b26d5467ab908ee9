"""CHAIR, object recall and caption length: object mentions, the formulas, instance files and outputs."""

import csv
import json

import pytest

from cutline.api.score.run import score
from cutline.cli.main import main
from cutline.errors import CutlineError
from cutline.metrics.chair import ObjectMatcher, get_coco_classes

REFERENCES = {"a.jpg": ["A man on a sofa."], "b.jpg": ["A puppy."], "c.jpg": ["A sunset."]}
CAPTIONS = {"a.jpg": "A woman, a cat and a kitten by a TV .", "b.jpg": "The dog's ball", "c.jpg": "A sky"}
OBJECTS = {"a.jpg": ["tv", "person", "person"], "b.jpg": ["sports ball"], "c.jpg": []}


def write_instances(path, objects, categories):
    table = {
        "images": [{"id": 7 + index, "file_name": name} for index, name in enumerate(objects)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(categories)],
        "annotations": [
            {"image_id": 7 + index, "category_id": categories.index(label)}
            for index, labels in enumerate(objects.values())
            for label in labels
        ],
    }
    path.write_text(json.dumps(table), encoding="utf-8-sig")
    return path


@pytest.fixture
def instances_path(tmp_path):
    return write_instances(tmp_path / "instances.json", OBJECTS, sorted(get_coco_classes()))


@pytest.fixture(scope="module")
def matcher():
    return ObjectMatcher(get_coco_classes())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two WOMEN, children and people", ["person"] * 3),
        ("knives, buses, puppies, mice, geese, calves", ["knife", "bus", "dog", "mouse", "bird", "cow"]),
        ("A dog eats hot dogs and a hot-dog", ["dog", "hot dog", "hot dog"]),
        ("It is hot, dog", ["dog"]),
        ("A bear, teddy bears and a stuffed bear", ["bear", "teddy bear", "teddy bear"]),
        ("A toilet seat, toilet paper and a toilet bowl", ["toilet", "toilet"]),
        ("A baby and baby elephants with a baby goat", ["person", "elephant"]),
        ("Passengers leave a passenger train at the train station", ["person", "train"]),
        ("A bus stops at a bus stop", ["bus"]),
        ("A catcher\u2019s mitt and the man's microwave oven", ["baseball glove", "person", "microwave"]),
        ("An orange cat, an orange and white bus and an orange, black and red kite", ["cat", "bus", "kite"]),
        ("A man in orange on a bus that is white and orange.", ["person", "bus"]),
        ("An orange on a plate, orange slices, oranges and an orange.", ["orange"] * 4),
        ("An apple, orange and banana", ["apple", "orange", "banana"]),
        ("A carpet, a catalog and a ski slope", []),
    ],
)
def test_mentions_of_coco_classes(matcher, text, expected):
    assert matcher.find_mentions(text) == expected


def test_the_classes_are_those_of_coco_and_each_matches_its_name(matcher, public_data):
    table = json.loads((public_data / "coco" / "instances_val2017.json").read_text())
    names = [category["name"] for category in table["categories"]]
    assert set(names) == get_coco_classes()
    assert matcher.find_mentions(". ".join(names)) == names


def test_custom_categories_match_by_name_and_override_synonyms():
    matcher = ObjectMatcher(["dog", "puppy", "table", "boots", "t-shirt", "floor lamp", "椅子"])
    text = "A poodle, puppies, a hot dog, a cat, a dining table, a boot, T shirts, floor lamps, 一把椅子"
    assert matcher.find_mentions(text) == ["dog", "puppy", "table", "boots", "t-shirt", "floor lamp", "椅子"]


def test_known_values_from_a_file_and_from_a_mapping(instances_path):
    scores = score(CAPTIONS, REFERENCES, metrics="chair,length", objects=instances_path)
    assert scores.values == pytest.approx({"chair_s": 100 / 3, "chair_i": 200 / 6, "object_recall": 80, "length": 5})
    assert scores.pictures[0].objects == {"correct": ["person", "tv"], "hallucinated": ["cat"], "omitted": ["couch"]}
    assert scores.pictures[2].scores == {"chair_s": 0, "chair_i": 0, "object_recall": 0, "length": 2}
    assert scores.intervals["length"] == (2, 10) and not scores.notes
    assert score(CAPTIONS, REFERENCES, metrics="chair,length", objects=OBJECTS).to_json() == scores.to_json()


def test_without_objects_only_the_references_count_and_the_signature_differs():
    scores = score(CAPTIONS, REFERENCES, metrics="chair_i")
    assert scores.values == pytest.approx({"chair_i": 400 / 6})
    assert "|objects:references|" in scores.signature and "`objects`" in scores.notes[0]
    other_objects = OBJECTS | {"c.jpg": ["Kite"]}
    signatures = {score(CAPTIONS, REFERENCES, metrics="chair", objects=o).signature for o in (OBJECTS, other_objects)}
    assert len(signatures | {scores.signature}) == 3


def test_the_paired_test_compares_ratios_and_word_counts():
    other = {"a.jpg": "A man", "b.jpg": "A dog", "c.jpg": "A sky"}
    comparisons = score(CAPTIONS, REFERENCES, against=other, metrics="chair,length", objects=OBJECTS).against
    assert [comparison.score for comparison in comparisons.values()] == pytest.approx([0, 0, 40, 2])
    assert (comparisons["length"].difference, comparisons["length"].interval) == (3, (0, 8))
    assert comparisons["length"].p == pytest.approx(0.5, abs=0.05)


def test_length_counts_characters_of_unspaced_scripts():
    assert score(["一只狗。"], [["一只猫"]], metrics="length").length == 3


def test_a_custom_instance_file_defines_the_categories(tmp_path):
    path = write_instances(tmp_path / "shop.json", {"photos/a.jpg": ["Floor_Lamp"]}, ["Floor_Lamp", "Rug"])
    scores = score({"a.jpg": "A cat, floor lamps and a rug"}, {"a.jpg": "A room"}, metrics="chair", objects=path)
    assert scores.pictures[0].objects == {"correct": ["floor lamp"], "hallucinated": ["rug"], "omitted": []}


def test_the_command_writes_every_format_and_reports_hallucinations_as_worst(instances_path, tmp_path):
    arguments = ["score", "--metrics", "chair,length", "--objects", str(instances_path)]
    for name, texts in (("candidates.json", CAPTIONS), ("references.json", REFERENCES)):
        (tmp_path / name).write_text(json.dumps(texts))
        arguments.append(str(tmp_path / name))
    outputs = {}
    for suffix in ("json", "jsonl", "csv", "html"):
        assert main([*arguments, "--out", str(tmp_path / f"out.{suffix}")]) == 0
        outputs[suffix] = (tmp_path / f"out.{suffix}").read_text(encoding="utf-8")
    first_row = json.loads(outputs["json"])["pictures"][0]
    assert first_row == json.loads(outputs["jsonl"].splitlines()[0]) and first_row["objects"]["hallucinated"] == ["cat"]
    assert next(csv.DictReader(outputs["csv"].splitlines()))["length"] == "10.0"
    assert "Hallucinated objects: cat" in outputs["html"].partition("Best captions by chair_i")[0].split("<article>")[1]
    original_content = instances_path.read_bytes()
    assert main([*arguments, "--out", str(instances_path), "--overwrite"]) != 0
    assert instances_path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("{", "not valid JSON"),
        ("[]", "not a COCO instance file"),
        ('{"images": [], "annotations": [{"image_id": 1, "caption": "A dog"}]}', "not a COCO instance file"),
        ('{"images": [], "annotations": [], "categories": []}', "'categories' is empty"),
        ('{"images": [{"id": 1}], "annotations": [], "categories": [{"id": 1, "name": "a"}]}', "no entry.*a.jpg"),
    ],
)
def test_an_invalid_instance_file_is_an_error(tmp_path, content, message):
    if content:
        (tmp_path / "instances.json").write_text(content)
    with pytest.raises(CutlineError, match=message):
        score(CAPTIONS, REFERENCES, metrics="chair", objects=tmp_path / "instances.json")


def test_objects_add_chair_to_the_default_metrics_and_are_never_ignored():
    scores = score(CAPTIONS, REFERENCES, objects=OBJECTS, tokeniser="characters")
    assert scores.cider is not None and scores.object_recall == 80
    with pytest.raises(CutlineError, match="Only chair reads `objects`"):
        score(CAPTIONS, REFERENCES, metrics="cider", objects=OBJECTS)
