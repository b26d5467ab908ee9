"""`caption --attribute`, and its classifier."""

import numpy as np
import pytest

import cutline
from cutline.annotators import attributes
from cutline.annotators.attributes import parse_attributes
from cutline.cli.app import app
from cutline.models.dual_encoder.classifier import FewShotClassifier
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.vision.backbone import EncoderConfig
from tests import tiny

AXES = np.eye(32, dtype=np.float32)
NO_EXAMPLES = np.empty((0, 32)), np.empty(0, int)


def create_embeddings(labels, seed):
    """As in SigLIP, an image of class `i` has a similarity of about 0.1 to its text, `AXES[i]`."""
    noise = np.random.default_rng(seed).normal(0, 0.01, (len(labels), 32))
    return l2_normalize(AXES[-1] + 0.1 * AXES[labels] + noise)


def predict(classifier, embeddings):
    return np.array([classifier.predict_probabilities(embedding) for embedding in embeddings])


@pytest.mark.parametrize("example_count", [0, 1, 2, 30])
def test_meaningful_class_names_work_with_any_number_of_examples(example_count):
    example_labels, labels = np.arange(example_count) % 3, np.arange(30) % 3
    classifier = FewShotClassifier(AXES[:3], create_embeddings(example_labels, 0), example_labels)
    probabilities = predict(classifier, create_embeddings(labels, 1))
    assert probabilities[np.arange(30), labels].min() > 0.8
    assert probabilities.sum(1) == pytest.approx(1)


def test_examples_override_misleading_class_names():
    labels = np.arange(30) % 3
    classifier = FewShotClassifier(AXES[[1, 2, 0]], create_embeddings(labels, 0), labels)
    assert predict(classifier, create_embeddings(labels, 1))[np.arange(30), labels].min() > 0.8


def test_random_labels_give_low_confidence():
    labels = np.random.default_rng(2).integers(5, size=200)
    classifier = FewShotClassifier(AXES[:5], create_embeddings(np.arange(200) % 5, 0), labels)
    assert np.median(predict(classifier, create_embeddings(np.arange(50) % 5, 1)).max(1)) < attributes.MIN_CONFIDENCE


def test_an_image_of_something_else_gets_no_class_unless_the_examples_resemble_it():
    matching, unrelated = predict(FewShotClassifier(AXES[:2], *NO_EXAMPLES, AXES[5:6]), create_embeddings([0, 5], 0))
    assert matching[0] > 0.9 and unrelated.max() < 0.1
    classifier = FewShotClassifier(AXES[:2], create_embeddings([0, 5] * 5, 1), np.array([0, 1] * 5), AXES[5:6])
    assert predict(classifier, create_embeddings([5], 0))[0, 1] > 0.8
    assert attributes._are_object_names(["Chairs", "tables", "misc"])
    assert not attributes._are_object_names(["orange", "red", "blue"])


def test_a_color_that_no_example_has_gets_no_class():
    other_colors = attributes._list_other_values(["Navy blue", "Light Grey", "red", "Sand"], is_listed=False)
    assert other_colors == ["black", "brown", "green", "orange", "pink", "purple", "white", "yellow"]
    assert attributes._list_other_values(["blue", "red"], is_listed=True) == []
    assert attributes._list_other_values(["S", "M", "orange"], is_listed=False) == []
    labels = np.arange(10) % 2
    classifier = FewShotClassifier(AXES[:2], create_embeddings(labels, 1), labels, AXES[5:7])
    known, unknown = predict(classifier, create_embeddings([1, 6], 0))
    assert known[1] > attributes.MIN_CONFIDENCE > unknown.max()


def test_all_forms_of_the_option_are_equivalent():
    expected = {"color": ["Navy blue", "red"], "size": []}
    assert parse_attributes([" color = Navy blue, red,navy  BLUE,", "size"]) == expected
    assert parse_attributes({"color": ["Navy blue", "red"], "size": None}) == expected
    assert parse_attributes("size") == {"size": []}
    arguments = app.parse_args(["caption", "--attribute", "a=x,y", "--attribute", "b", "photos"])[1].arguments
    assert arguments["fields"].attribute == ["a=x,y", "b"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("=a,b", "NAME is a column name"),
        ("color=", "at least two different values"),
        ("color=red,RED", "at least two different values"),
        (["color", "color=a,b"], "twice"),
        ({"sku": list(map(str, range(1001)))}, "1,001 different values"),
    ],
)
def test_an_invalid_option_is_refused(option, message):
    with pytest.raises(cutline.CutlineError, match=message):
        parse_attributes(option)


def test_filled_rows_teach_the_empty_ones_and_a_listed_attribute_gets_a_column(
    tiny_siglip, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(attributes, "EncoderConfig", lambda: EncoderConfig(str(tiny_siglip)))
    _, *rows = tiny.read_table(tiny.create_collection(tmp_path, 4, "{ground}"))
    # The codes mean nothing to the model, and one is misspelled in case only.
    codes = [{"white": "W1", "black": "B2"}[background] for _, background, _ in rows]
    cells = [*[""] * 8, "w1", *codes[9:]]
    table = [("image", "Backdrop"), *((row[0], cell) for row, cell in zip(rows, cells, strict=True))]
    path, out = tiny.write_table(tmp_path / "shop.csv", table), tmp_path / "filled.csv"
    cutline.caption(path, attribute=["backdrop", "shape=round,square"], fill="backdrop", out=out)
    header, *filled_rows = tiny.read_table(out)
    columns = dict(zip(header, map(list, zip(*filled_rows, strict=True)), strict=True))
    assert columns["Backdrop"] == [*codes[:8], *cells[8:]]
    assert set(columns["shape"]) <= {"round", "square"} and min(map(float, columns["shape_confidence"])) >= 0.5

    results = cutline.caption(path, attribute="backdrop=w1,b2", fill="backdrop", out=tmp_path / "listed.csv")
    assert [result.to_json()["backdrop"] for result in results] == codes[:8]

    monkeypatch.setattr(attributes, "MIN_CONFIDENCE", 1.1)
    caplog.set_level("INFO", "cutline")
    results = cutline.caption(path, attribute="shape=round,square", fill="shape", out=tmp_path / "unsure.csv")
    assert {result.to_json()["shape"] for result in results} == {""}
    assert f"Left {len(rows)} cells empty" in caplog.text
    with pytest.raises(cutline.CutlineError, match="each name separately"):
        cutline.caption(path, attribute="shape,backdrop", fill="backdrop", out=tmp_path / "failed.csv")
    with pytest.raises(cutline.CutlineError, match="column 'shape', which is missing"):
        cutline.caption(path, attribute="shape", fill="shape", out=tmp_path / "failed.csv")
