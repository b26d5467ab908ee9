import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from PIL import Image

from cutline.api.inspect import inspect
from cutline.datasets import splits
from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError


@pytest.fixture
def table(tmp_path):
    for name, gray_level in {"a": 1, "b": 2, "copy": 1, "unlisted": 3}.items():
        Image.new("L", (4, 4), gray_level).save(tmp_path / f"{name}.png")
    (tmp_path / "broken.png").write_text("not an image")
    rows = ["a.png,=One,train,x", "a.png,Two,train,x", "b.png,Three,val,x", "copy.png,Four,test,y"]
    path = tmp_path / "data.csv"
    path.write_text("\n".join(["image,caption,split,line", *rows, "broken.png,,train,", "gone.png,Five,train,"]))
    return path


def test_the_report_counts_the_data_and_names_each_problem(table):
    report = inspect(table, group_column="line")
    result = json.loads(json.dumps(report.to_json()))
    assert [(problem["kind"], problem["where"]) for problem in result.pop("problems")] == [
        ("missing-picture", "gone.png"),
        ("no-text", "broken.png"),
        ("unreadable-picture", "broken.png"),
        ("duplicate-across-splits", "copy.png"),
        ("group-across-splits", "b.png"),
        ("unlisted-picture", str(table.with_name("unlisted.png"))),
    ]
    assert result == {"images": 5, "texts": 5, "splits": {"train": 3, "val": 1, "test": 1}}
    assert "train 3, val 1, test 1" in str(report)
    assert str(report).index("unreadable-picture") < str(report).index("no-text")
    assert "copy.png: is in test but is the same image as a.png in train" in str(report)


@pytest.mark.parametrize(
    ("split_names", "expected_search_count", "expected_leak_count"),
    [(("test",) * 3, 0, 0), (("",) * 3, 1, 0), (("train", "val", "test"), 1, 1), (("train", "train", "test"), 2, 1)],
)
def test_copies_are_searched_for_only_if_they_can_change_the_report(
    table, monkeypatch, split_names, expected_search_count, expected_leak_count
):
    rows = [f"{name}.png,A square,{split}" for name, split in zip(("a", "b", "copy"), split_names, strict=True)]
    table.write_text("\n".join(["image,caption,split", *rows]))
    monkeypatch.setattr(splits, "find_copies", find_copies := Mock(wraps=splits.find_copies))
    leak_count = sum(problem.kind == "duplicate-across-splits" for problem in inspect(table).problems)
    assert (find_copies.call_count, leak_count) == (expected_search_count, expected_leak_count)


def test_valid_data_needs_no_slow_imports(table):
    table.write_text("image,caption\na.png,Caf\xe9\n", encoding="utf-8-sig")
    script = "import sys; from cutline.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "inspect", table], text=True)
    assert "Texts: 1" in output and not {"numpy", "rich.progress"} & set(output.split())


def test_problem_lists_are_truncated_only_in_the_text_report(tmp_path):
    for index in range(8):
        Image.new("L", (1, 1), index).save(tmp_path / f"{index}.png")
    report = inspect(tmp_path)
    assert len(report.problems) == 8
    assert "4.png" in str(report) and "5.png" not in str(report) and "3 more" in str(report)


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_the_written_dataset_round_trips(table, name):
    inspect(table, out=table.with_name(name))
    before, after = (
        [(s.name, s.texts, s.split) for s in read_dataset(p).samples] for p in (table, table.with_name(name))
    )
    assert after == before


def test_an_existing_file_is_replaced_only_on_request(table):
    (out := table.with_name("out.jsonl")).write_text("mine")
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        inspect(table, out=out)
    assert out.read_text() == "mine"
    inspect(table, out=out, overwrite=True)
    assert json.loads(out.read_text().splitlines()[0]) == {"image": "a.png", "texts": ["=One", "Two"], "split": "train"}


def test_the_output_never_replaces_an_input(squares_table):
    with pytest.raises(CutlineError, match="is one of the inputs"):
        inspect(squares_table, out=squares_table, overwrite=True)
