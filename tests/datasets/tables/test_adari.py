import json

import pytest

from cutline import CutlineError
from cutline.datasets.read import read_dataset
from cutline.datasets.splits import assign_splits


def write_articles(directory, articles):
    (directory / "design.json").write_text(json.dumps(json.dumps(articles)))
    return directory / "design.json"


def create_article(*images, text=("A chair.",)):
    return {"text": list(text), "images": list(images), "title": "Chairs", "image-tags": ["0"], "text-tags": ["a"]}


def test_each_image_gets_the_full_article_text(tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "a.jpg").touch()
    quotations = ("It bends,", " ", "light and airy ", "Does it hold?")
    dataset = read_dataset(
        write_articles(
            tmp_path, [create_article("full/a.jpg", "full/b.jpg", "full/a.jpg", text=quotations), create_article()]
        )
    )
    assert [sample.texts for sample in dataset.samples] == [("It bends. light and airy. Does it hold?",)] * 2
    assert (
        dataset.samples[0].image.path == tmp_path / "full" / "a.jpg" and dataset.samples[0].fields["title"] == "Chairs"
    )
    assert [problem.kind for problem in dataset.problems] == ["missing-picture"]


def test_articles_that_share_an_image_form_one_group(tmp_path):
    articles = [
        create_article("c.jpg", "d.jpg"),
        create_article("a.jpg", "b.jpg"),
        create_article("e.jpg"),
        create_article("b.jpg", "d.jpg"),
    ]
    groups = {sample.name[0]: sample.group for sample in read_dataset(write_articles(tmp_path, articles)).samples}
    assert groups["a"] == groups["b"] == groups["c"] == groups["d"] != groups["e"]


@pytest.mark.parametrize("malformed_article", [3, {"text": "A chair.", "images": []}, {"text": [], "images": [None]}])
def test_error_names_the_malformed_article(tmp_path, malformed_article):
    with pytest.raises(CutlineError, match="article 2"):
        read_dataset(write_articles(tmp_path, [create_article("a.jpg"), malformed_article]))


def test_no_public_article_spans_two_splits(public_data):
    path = public_data / "adari" / "design.json"
    splits = {sample.name: sample.split for sample in assign_splits(read_dataset(path).samples) if sample.texts}
    assert len(splits) > 4700 and set(splits.values()) == {"train", "val", "test"}
    assert all(
        len({splits.get(name) for name in entry["images"]}) == 1 for entry in json.loads(json.loads(path.read_text()))
    )
