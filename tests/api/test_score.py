"""Scoring from files and mappings."""

import csv
import json
import re
import subprocess
import sys

import pytest
from PIL import Image

from cutline.api import coco
from cutline.api.score import metrics as score_metrics
from cutline.api.score.run import score, validate_score_request
from cutline.errors import CutlineError

TOKEN_METRICS = "bleu,rouge_l,cider"
REFERENCES = {
    "dog.jpg": ["A brown dog runs on the grass.", "The dog is running."],
    "cat.jpg": ["A cat sleeps on a red sofa.", "A sleeping cat."],
    "bus.jpg": ["Two buses wait at the station.", "Buses in a row."],
}
CAPTIONS = {"bus.jpg": "A bus at the station", "dog.jpg": "A dog runs on the grass", "cat.jpg": "A cat on a sofa"}


def write_json(path, value):
    path.write_text("\n".join(map(json.dumps, value)) if path.suffix == ".jsonl" else json.dumps(value))
    return path


def get_problem_locations(scores):
    return [(problem.kind, problem.where) for problem in scores.problems]


@pytest.fixture
def karpathy_path(tmp_path):
    """A Karpathy-format file with two training images, then the three images of `REFERENCES` as the test split."""
    texts = {"t1.jpg": ["A cat on a sofa."], "t2.jpg": ["A boat."]} | REFERENCES
    images = [
        {
            "imgid": index,
            "filename": name,
            "split": "test" if index > 1 else "train",
            "sentences": [{"raw": text} for text in group],
        }
        for index, (name, group) in enumerate(texts.items())
    ]
    return write_json(tmp_path / "dataset.json", {"images": images})


def test_the_coco_example_gives_its_published_values(public_data):
    files = [public_data / "scores" / name for name in ("coco_results.json", "coco_references.json")]
    scores = score(*files, tokeniser="spaces")
    actual = [scores.bleu_1, scores.bleu_2, scores.bleu_3, scores.bleu_4, scores.rouge_l, scores.cider]
    assert actual == pytest.approx([57.93995755, 40.43912974, 27.85363857, 19.08290438, 39.62526936, 59.97905185])
    assert scores.meteor == pytest.approx(19.52546718, abs=0.001)
    assert all(low < scores.values[name] < high for name, (low, high) in scores.intervals.items())
    assert (scores.images, scores.problems, list(scores.intervals)) == (1000, (), list(scores.values))


@pytest.mark.parametrize("key", ["dog.jpg", "photos/dog.jpg", "photos\\dog.jpg", "dog", 2, "2"])
def test_candidates_join_by_id_or_file_name_in_any_order(karpathy_path, tmp_path, key):
    rows = [{"image_id": key if name == "dog.jpg" else name, "caption": text} for name, text in CAPTIONS.items()]
    scores = score(write_json(tmp_path / "results.json", rows), karpathy_path, metrics=TOKEN_METRICS)
    expected = score(CAPTIONS, REFERENCES, metrics=TOKEN_METRICS)
    assert (scores.values, scores.signature, scores.problems) == (expected.values, expected.signature, ())


def test_column_options_are_for_the_references(tmp_path):
    table = tmp_path / "shop.csv"
    table.write_text("photo,title,description\ndog.jpg,A dog,Runs on grass\ncat.jpg,A cat,Sleeps on sofas\n")
    rows = [{"image": "dog.jpg", "caption": "runs on grass"}, {"image": "cat.jpg", "caption": "sleeps on sofas"}]
    candidates = write_json(tmp_path / "captions.jsonl", rows)
    assert score(candidates, table, metrics="rouge_l", text_column="description").rouge_l == pytest.approx(100)


def test_missing_extra_and_repeated_ids_are_reported(karpathy_path, tmp_path):
    pairs = [("dog.jpg", "a dog"), ("cat.jpg", "a cat"), ("dog.jpg", "a boat"), ("cow.jpg", "a cow")]
    candidates = write_json(tmp_path / "c.jsonl", [{"image": name, "caption": text} for name, text in pairs])
    scores = score(candidates, karpathy_path, metrics=TOKEN_METRICS)
    assert get_problem_locations(scores) == [
        ("extra-id", "cow.jpg"),
        ("repeated-id", "dog.jpg (id 2)"),
        ("missing-id", "bus.jpg (id 4)"),
    ]
    assert [scored.caption for scored in scores.pictures] == ["a dog", "a cat"]


def test_a_subset_of_references_without_splits_gives_a_note_and_no_problem(capsys):
    references = REFERENCES | {f"{number}.jpg": ["Something else."] for number in range(4)}
    scores = score(CAPTIONS, references, metrics=TOKEN_METRICS)
    assert (scores.problems, scores.missing) == ((), ("0.jpg", "1.jpg", "2.jpg", "3.jpg"))
    assert "Not scored: 0.jpg" in capsys.readouterr().err


def test_a_file_name_in_two_directories_is_ambiguous():
    references = {"a/1.jpg": ["a dog"], "b/1.jpg": ["a cat"], "b/2.jpg": ["a cow"]}
    scores = score({"1.jpg": "a cat", "a/2.jpg": "a cow", "all/b/1.jpg": "a cat"}, references, metrics="rouge_l")
    assert get_problem_locations(scores) == [("ambiguous-id", "1.jpg"), ("extra-id", "a/2.jpg")]
    assert [scored.image for scored in scores.pictures] == ["b/1.jpg"]


def test_equal_ids_with_different_file_names_do_not_join(karpathy_path, tmp_path):
    candidates = write_json(tmp_path / "c.jsonl", [{"image_id": 2, "image": "boat.jpg", "caption": "a boat"}])
    with pytest.raises(CutlineError, match=r"boat\.jpg.*share ids or file names"):
        score(candidates, karpathy_path)


@pytest.mark.parametrize("candidates", [["a dog"], {"dog.jpg": None}, {"dog.jpg": [3]}, {}])
def test_candidates_of_the_wrong_shape_are_rejected(candidates):
    with pytest.raises(CutlineError):
        score(candidates, REFERENCES)


def test_an_empty_caption_counts_and_scores_zero(tmp_path):
    rows = [{"image": name, "caption": text} for name, text in (CAPTIONS | {"dog.jpg": ""}).items()]
    scores = score(write_json(tmp_path / "c.jsonl", rows), REFERENCES)
    assert (scores.images, scores.problems, set(scores.pictures[0].scores.values())) == (3, (), {0})


def test_cider_on_one_image_needs_a_reference_corpus():
    caption, references = {"dog.jpg": CAPTIONS["dog.jpg"]}, {"dog.jpg": REFERENCES["dog.jpg"]}
    without_corpus = score(caption, references, metrics=TOKEN_METRICS)
    assert without_corpus.cider is None
    assert "no document frequencies" in without_corpus.notes[0]
    expected = score(CAPTIONS, REFERENCES, metrics="cider").pictures[0].scores["cider"]
    for scores in (
        score(caption, references, metrics="cider", frequencies=REFERENCES),
        score(caption, REFERENCES, metrics="cider"),
    ):
        assert scores.cider == pytest.approx(expected)
        assert "frequencies:3/6/" in scores.signature


def test_text_without_spaces_is_scored_by_character():
    scores = score({1: "一只狗在跑", 2: "猫"}, {1: ["一只狗在草地上跑。"], 2: ["猫"]})
    assert scores.signature.startswith("tokeniser:characters|")
    assert scores.pictures[0].scores["rouge_l"] == pytest.approx(100 * 2.44 * 5 / (5 + 1.44 * 8))


def test_the_signature_changes_with_the_references_alone():
    signature = score(CAPTIONS, REFERENCES, metrics=TOKEN_METRICS).signature
    assert (
        score(dict.fromkeys(CAPTIONS, "x"), dict(reversed(REFERENCES.items())), metrics=TOKEN_METRICS).signature
        == signature
    )
    assert score(CAPTIONS, REFERENCES | {"cat.jpg": ["A cat.", "A pet."]}, metrics=TOKEN_METRICS).signature != signature


def test_diversity_counts_copies_of_the_training_split(karpathy_path):
    scores = score(CAPTIONS | {"bus.jpg": "a cat on a SOFA!"}, karpathy_path, metrics="bleu_1")
    assert scores.diversity == pytest.approx({"distinct": 200 / 3, "vocabulary": 8, "copied": 200 / 3})


def test_identical_systems_give_a_p_value_of_one():
    result = score(CAPTIONS, REFERENCES, against=CAPTIONS).to_json()
    assert result["against"] == {
        name: {"score": result[name], "difference": 0, "interval": [0, 0], "p": 1} for name in result["intervals"]
    }


def test_a_better_system_wins_on_the_images_that_both_captioned():
    references = {number: [f"item {number} on a shelf"] for number in range(30)}
    candidates = {number: texts[0] for number, texts in references.items()} | {0: "wrong"}
    scores = score(candidates, references, against=dict.fromkeys(range(1, 30), "item x x x x"), metrics="rouge_l")
    assert get_problem_locations(scores) == [("unpaired-id", "0")]
    assert scores.rouge_l == pytest.approx(100 * 29 / 30)
    assert (scores.against["rouge_l"].difference, scores.against["rouge_l"].p) == pytest.approx((80, 1 / 1001))
    assert re.search(r"rouge_l +96\.67 .* 20\.00 +\+80\.00 +0\.001", str(scores))


@pytest.mark.parametrize(
    ("metric", "caption", "reference", "expected"),
    [
        ("meteor", "a " * 1000, "a " * 1000, "METEOR takes up to 400,000 word matches"),
        ("meteor", "child " * 1000, "girl " * 1000, "METEOR takes up to 400,000 word matches"),
        ("meteor", "a dog " * 50_000, "a dog", "METEOR takes texts of up to 2,000 words, not 100,000"),
        ("meteor", "a dog", "red-brown " * 1001, "METEOR takes texts of up to 2,000 words, not 2,002"),
        ("rouge_l", "a " * 20_001, "a dog", "ROUGE-L takes texts of up to 20,000 words, not 20,001"),
    ],
    ids=["exact matches", "paraphrases", "long caption", "hyphenated reference", "rouge"],
)
def test_texts_over_a_limit_are_rejected_with_the_image_name(metric, caption, reference, expected):
    texts = {"a.jpg": "a cat", "b.jpg": caption}, {"a.jpg": ["a cat"], "b.jpg": [reference] * 5}
    with pytest.raises(CutlineError, match=f"'b.jpg': {expected}.* `metrics`"):
        score(*texts, metrics=metric)
    assert score(*texts, metrics="bleu_1").images == 2


def test_meteor_is_omitted_with_one_message_if_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(score_metrics, "find_resource_directory", lambda: None)
    assert "meteor" not in score(CAPTIONS, REFERENCES).to_json()
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search("extra meteor.* install .*pycocoevalcap", line)
    with pytest.raises(CutlineError, match="extra meteor"):
        validate_score_request("meteor", None, False)


@pytest.mark.parametrize(
    ("name", "message"),
    [("blue", "no metric 'blue'"), ("SPICE", "not supported"), ("absent:X", "be imported"), ("json:loads", "a class")],
)
def test_an_unavailable_metric_is_rejected(name, message):
    with pytest.raises(CutlineError, match=message):
        validate_score_request(["cider", name], None, False)


def test_a_custom_metric_is_imported_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "custom_metrics.py").write_text(
        "class Cats:\n"
        "    aggregate = staticmethod(lambda scores: sum(scores) / len(scores))\n"
        "    def compute_score(self, gts, res):\n"
        "        scores = [res[key][0].startswith('a cat') for key in gts]\n"
        "        return self.aggregate(scores), scores\n"
        "class Maximum(Cats): aggregate = staticmethod(max)\n"
        "class Broken(Cats): aggregate = staticmethod(list)\n"
    )
    monkeypatch.chdir(tmp_path)
    scores = score(CAPTIONS, REFERENCES, metrics="custom_metrics:Cats,custom_metrics:Maximum", against=CAPTIONS)
    assert scores.values == pytest.approx({"custom_metrics:Cats": 100 / 3, "custom_metrics:Maximum": 100})
    assert list(scores.intervals) == list(scores.against) == ["custom_metrics:Cats"]
    with pytest.raises(CutlineError, match="one for each of 3 images"):
        score(CAPTIONS, REFERENCES, metrics="custom_metrics:Broken")


def test_the_coco_classes_give_the_same_scores_as_fractions():
    gts, res = (
        coco.PTBTokenizer().tokenize(texts)
        for texts in (REFERENCES, {key: [caption] for key, caption in CAPTIONS.items()})
    )
    scores = score(CAPTIONS, REFERENCES, metrics="bleu_2,cutline.api.coco:Bleu,cider")
    assert 100 * coco.Cider().compute_score(gts, res)[1] == pytest.approx(
        [scored.scores["cider"] for scored in scores.pictures]
    )
    assert scores.values["cutline.api.coco:Bleu_2"] == scores.bleu_2
    with pytest.raises(CutlineError, match=r"Only in one of them: bus\.jpg"):
        coco.Rouge().compute_score(gts, {key: res[key] for key in ("dog.jpg", "cat.jpg")})


def test_the_report_is_self_contained_and_lists_the_worst_captions_first(tmp_path):
    Image.new("RGB", (900, 600), "red").save(tmp_path / "dog.jpg")
    captions = CAPTIONS | {"cat.jpg": "<script>alert(1)</script>"}
    score(captions, REFERENCES, metrics=TOKEN_METRICS, images=tmp_path, out=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.index("Worst") < html.index("&lt;script&gt;") < html.index("Best") < html.index(CAPTIONS["dog.jpg"])
    assert "<script" not in html
    assert re.findall(r'(?:src|href)="([^,"]*)', html) == ["data:image/jpeg;base64"]


def test_a_tilde_expands_to_the_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    Image.new("RGB", (9, 9)).save(tmp_path / "dog.jpg")
    score(CAPTIONS, REFERENCES, metrics=TOKEN_METRICS, images="~", out="~/report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 1


def test_per_image_scores_are_written_as_rows(tmp_path):
    captions = CAPTIONS | {"cat.jpg": "=cat()"}
    for suffix in ("csv", "jsonl", "json"):
        scores = score(captions, REFERENCES, metrics=TOKEN_METRICS, out=tmp_path / f"scores.{suffix}")
    table = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    lines = list(map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines()))
    assert json.loads((tmp_path / "scores.json").read_text()) == scores.to_json() | {"pictures": lines}
    assert [float(row["cider"]) for row in table] == [row["cider"] for row in lines]
    assert sum(row["cider"] for row in lines) / 3 == pytest.approx(scores.cider)
    assert table[1]["caption"] == "'=cat()"


def test_an_output_is_replaced_only_on_request_and_an_input_never(karpathy_path, tmp_path):
    out = write_json(tmp_path / "scores.json", "existing")
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        score(CAPTIONS, karpathy_path, out=out)
    assert out.read_text() == '"existing"'
    with pytest.raises(CutlineError, match="one of the inputs"):
        score(CAPTIONS, karpathy_path, out=karpathy_path, overwrite=True)
    score(CAPTIONS, karpathy_path, metrics=TOKEN_METRICS, out=out, overwrite=True)
    assert json.loads(out.read_text())["images"] == 3


def test_token_metrics_import_no_torch():
    program = f"import sys, cutline; cutline.score({CAPTIONS}, {REFERENCES}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "cutline.metrics.cider" in modules
    assert not {"torch", "transformers", "openvino"} & set(modules)


def test_problems_are_logged_to_stderr(capsys):
    score(
        CAPTIONS | {"ghost.jpg": "A ghost"},
        REFERENCES,
        against={"dog.jpg": "A dog", "cat.jpg": "A cat"},
        metrics=TOKEN_METRICS,
    )
    error = capsys.readouterr().err
    assert "ghost.jpg: " in error and "bus.jpg: " in error and "the 2 images that both systems captioned" in error


def test_swapped_arguments_are_rejected():
    with pytest.raises(CutlineError, match="references second"):
        score(REFERENCES, CAPTIONS, metrics=TOKEN_METRICS)
