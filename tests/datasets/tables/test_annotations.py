import json
import sys
import unicodedata

import openpyxl
import pytest

from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.datasets.tables import layouts
from cutline.datasets.tables.spreadsheets import quote_cell
from cutline.errors import CutlineError

CLEAN = 'image,caption,split\n007.jpg,"Café, “chic”",train\nb.jpg,"Two\nlines",val\n007.jpg,A cup,train\n'
SEMICOLONS = 'image;caption;split\n007.jpg;Café, “chic”;train\nb.jpg;"Two\nlines";val\n007.jpg;A cup;train\n'
EXPECTED = [("007.jpg", ("Café, “chic”", "A cup"), "train"), ("b.jpg", ("Two\nlines",), "val")]


def read_summary(path, **options):
    """Return the resolved file name, texts and split of each sample."""
    dataset = read_dataset(path, DataOptions(**options))
    assert all(sample.image.path.is_file() for sample in dataset.samples)
    return [(sample.image.path.name, sample.texts, sample.split) for sample in dataset.samples]


def get_problems(dataset):
    return [(problem.kind, problem.where) for problem in dataset.problems]


@pytest.fixture(autouse=True)
def image_files(make_file):
    make_file("images/007.jpg")
    make_file("images/b.jpg")


EXPORTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "separator line": "sep=;\n" + SEMICOLONS,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "terminal escapes": CLEAN.replace("A cup", "\x1b[32mA cup\x1b[0m\x1b[?25h"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Photos, spring, 2024, final\nImage,,\n,,\n" + CLEAN,
    "title and semicolons": "Photos, spring\n\n" + SEMICOLONS,
    "empty rows": "\n" + CLEAN.replace("train\n", "train\n,,\n\n"),
    "header case and spaces": CLEAN.replace("image,caption,split", " File Name , CAPTION ,Split "),
    "header in another language": "Fotos\n" + SEMICOLONS.replace("image;caption", "Bild;Beschreibung"),
    "repeated header": CLEAN.replace("b.jpg", "image,caption,split\nb.jpg"),
    "spaces around cells": CLEAN.replace(".jpg,", ".jpg , "),
    "backslashes": CLEAN.replace("b.jpg", ".\\images\\b.jpg"),
    "two spellings of a path": CLEAN.replace("007.jpg", "images/007.jpg", 1),
    "another computer's paths": CLEAN.replace("b.jpg", "C:\\Users\\Ann\\b.jpg"),
    "leading slash": CLEAN.replace("b.jpg", "/images/b.jpg"),
    "letter case": CLEAN.replace("b.jpg", "B.JPG"),
    "ids for names": CLEAN.replace("image", "id").replace(".jpg", ""),
    "split names": CLEAN.replace("train", "restval").replace(",val", ",Dev"),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_export_variant_matches_the_clean_file(make_file, export):
    assert read_summary(make_file("data.csv", EXPORTS[export])) == EXPECTED


def test_workbook_matches_csv_and_preserves_leading_zeros(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read the next sheet"])
    sheet = book.create_sheet()
    rows = [["Photos"], [], ["Image", "Caption", "Split"], [7, "Café, “chic”", "train"], ["b.jpg", "Two\nlines", "val"]]
    for row in (*rows, ["007", "A cup", "train"]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(path := tmp_path / "data.xlsx")
    assert read_summary(path) == EXPECTED
    book.copy_worksheet(sheet).title = "Old"
    book.save(path)
    with pytest.raises(CutlineError, match="'Sheet1' or 'Old'"):
        read_dataset(path)


ROWS = [{"file_name": name, "captions": list(texts), "split": split} for name, texts, split in EXPECTED]
KARPATHY = [
    {
        "filename": name,
        "imgid": n,
        "cocoid": 70 + n,
        "split": split,
        "sentences": [{"raw": t, "tokens": []} for t in texts],
    }
    for n, (name, texts, split) in enumerate(EXPECTED)
]
COCO = {
    "images": [{"id": 70 + n, "file_name": name, "split": split} for n, (name, _, split) in enumerate(EXPECTED)],
    "annotations": [{"image_id": 70 + n, "caption": text} for n in (1, 0) for text in EXPECTED[n][1]],
}


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS)), ["007.jpg", "b.jpg"]),
        ("a.JSON", json.dumps(ROWS), ["007.jpg", "b.jpg"]),
        ("a.json", json.dumps({row["file_name"]: row for row in ROWS}), ["007.jpg", "b.jpg"]),
        ("a.json", json.dumps({"images": KARPATHY}), [70, 71]),
        ("a.json", json.dumps(COCO), [70, 71]),
    ],
    ids=["lines", "list", "mapping", "karpathy", "coco"],
)
def test_json_layouts_give_equal_samples_and_keep_their_ids(make_file, name, content, ids):
    assert read_summary(path := make_file(name, content)) == EXPECTED
    assert [sample.id for sample in read_dataset(path).samples] == ids


def test_coco_and_karpathy_image_directories_are_searched(make_file):
    image = make_file("val2017/c.jpg")
    coco = {"images": [{"id": 1, "file_name": "c.jpg"}], "annotations": [{"image_id": 1, "caption": "A cat"}]}
    karpathy = {"images": [{"filepath": "val2017", "filename": "c.jpg", "sentences": [{"tokens": ["A", "cat"]}]}]}
    for name, content in (("annotations/captions_val2017.json", coco), ("dataset.json", karpathy)):
        (sample,) = read_dataset(make_file(name, json.dumps(content))).samples
        assert (sample.name, sample.image.path.resolve(), sample.texts) == ("c.jpg", image.resolve(), ("A cat",))


def test_results_are_joined_by_id(make_file):
    rows = [{"image_id": n, "caption": text} for n, text in ((5, "One"), (0, "Two"), (5, "Three"))]
    samples = read_dataset(make_file("results.json", json.dumps(rows))).samples
    assert [(sample.id, sample.texts) for sample in samples] == [(5, ("One", "Three")), (0, ("Two",))]


def test_flickr_tokens_get_splits_from_split_files(make_file):
    make_file("Flickr_8k.trainImages.txt", "007.jpg\r\n")
    make_file("Flickr_8k.devImages.txt", "b.jpg\n")
    path = make_file("Flickr8k.token.txt", '007.jpg#0\t"Open" sign , red\r\n007.jpg#1\tA cup\r\nb.jpg#0\tA dog\r\n')
    assert read_summary(path) == [("007.jpg", ('"Open" sign , red', "A cup"), "train"), ("b.jpg", ("A dog",), "val")]


def test_parquet_holds_image_names_or_bytes(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(ROWS), path := tmp_path / "train-0.parquet")
    assert read_summary(path) == EXPECTED
    cells = [(b"1", "a.jpg", "One"), (b"2", None, "Two"), (b"1", "a.jpg", "Three"), (b"3", "a.jpg", "Four")]
    rows = [{"image": {"bytes": content, "path": name}, "text": text} for content, name, text in cells]
    parquet.write_table(arrow.Table.from_pylist(rows), path)
    assert [(s.name, s.image.unwrap(), s.texts, s.split) for s in read_dataset(path).samples] == [
        ("a.jpg", b"1", ("One", "Three"), None),
        ("train-0.parquet#2", b"2", ("Two",), None),
        ("a.jpg (2)", b"3", ("Four",), None),
    ]


def test_parquet_without_pyarrow_names_the_extra(make_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(CutlineError, match=r"extra parquet.*pyarrow"):
        read_dataset(make_file("a.parquet", "PAR1"))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("b.jpg,A dog\n", ("A dog",)),
        ("image,caption_1,caption_2,caption_3\nb.jpg,A dog,,A pet\n", ("A dog", "A pet")),
        ("image,caption,caption\nb.jpg,A dog,A pet\n", ("A dog", "A pet")),
        ("image,title,caption\nb.jpg,Rex,A dog\n", ("A dog",)),
        ("image,title,alt text\nb.jpg,Rex,\n", ("Rex",)),
        ("image_name| comment_number| comment\nb.jpg| 0| A dog, wet\n", ("A dog, wet",)),
        ("id,url,file,text\n1,https://example.com/x.jpg,b.jpg,A dog\n", ("A dog",)),
    ],
)
def test_column_roles_are_inferred(make_file, content, texts):
    assert read_summary(make_file("a.csv", content)) == [("b.jpg", texts, None)]


def test_ambiguous_text_column_raises_only_if_texts_are_required(make_file):
    path = make_file("a.csv", "image,Title,Description,Line\nb.jpg,Rex,A dog,Pets\n")
    with pytest.raises(CutlineError, match=r"'Title' or 'Description'.*`text_column`"):
        read_dataset(path)
    assert read_dataset(path, require_texts=False).samples[0].texts == ()
    (sample,) = read_dataset(path, DataOptions(text_column="description", group_column="line")).samples
    assert (sample.texts, sample.group, sample.fields["Title"]) == (("A dog",), "Pets", "Rex")
    with pytest.raises(CutlineError, match=r"no column 'series'.*'Line'.*`group_column`"):
        read_dataset(path, DataOptions(group_column="series"), require_texts=False)


def test_ambiguous_image_column_raises(make_file):
    path = make_file("a.csv", "front,back,caption\n007.jpg,b.jpg,A dog\n")
    with pytest.raises(CutlineError, match=r"'front' or 'back'.*`image_column`"):
        read_dataset(path)
    assert read_summary(path, image_column="back") == [("b.jpg", ("A dog",), None)]


def test_images_option_sets_the_image_directory(make_file, tmp_path):
    image, path = make_file("elsewhere/b.jpg"), make_file("a.csv", "image,caption\nb.jpg,A dog\n")
    assert read_dataset(path, DataOptions(images=image.parent)).samples[0].image.path == image
    with pytest.raises(CutlineError, match="no such directory"):
        read_dataset(path, DataOptions(images=tmp_path / "absent"))


def test_name_is_preserved_and_resolved_across_unicode_normalization_forms(make_file):
    image = make_file(unicodedata.normalize("NFD", "été/é.jpg"))
    (sample,) = read_dataset(make_file("a.csv", "image,caption\nété\\é.jpg,Summer\n")).samples
    assert sample.name == "été\\é.jpg"
    assert sample.image.path.samefile(image)


def test_missing_image_does_not_resolve_to_a_same_named_file(make_file):
    make_file("cats/other.jpg")
    for names in (["dogs/b.jpg"], ["/old/cats/b.jpg"], ["/x/007.jpg", "/y/007.jpg"]):
        dataset = read_dataset(make_file("a.csv", "image,caption\n" + "".join(f"{name},A pet\n" for name in names)))
        assert get_problems(dataset) == [("missing-picture", name) for name in names]


def test_relocated_images_are_resolved_by_path_suffix(make_file, tmp_path):
    images = [make_file("new/cats/1.jpg"), make_file("new/dogs/1.jpg")]
    path = make_file("a.csv", "image,caption\nold/cats/1.jpg,A cat\nold/dogs/1.jpg,A dog\n")
    assert [sample.image.path for sample in read_dataset(path, DataOptions(images=tmp_path / "new")).samples] == images


def test_inferred_column_and_encoding_are_logged(make_file, capsys):
    assert read_summary(make_file("a.csv", "Bild;Art\nb.jpg;Größer\n".encode("cp1252"))) == [
        ("b.jpg", ("Größer",), None)
    ]
    stderr = capsys.readouterr().err
    assert "column 'Art'" in stderr and "windows-1252" in stderr


def test_problems_are_reported_and_samples_are_kept(make_file):
    make_file("c.jpg")
    make_file("d.jpg")
    rows = ["007.jpg,A cup,train", "007.jpg, ,test", "b.jpg,#N/A,val", "gone.jpg,A dog,train", ",An orphan,train"]
    path = make_file(
        "a.csv", "\n".join(["image,caption,split", *rows, f"c.jpg,{'x' * 501},val", "d.jpg,A cat,holdout"])
    )
    dataset = read_dataset(path)
    assert [len(sample.texts) for sample in dataset.samples] == [1, 0, 1, 1, 1]
    assert sorted(get_problems(dataset)) == [
        ("empty-text", "007.jpg"),
        ("long-text", "c.jpg"),
        ("missing-picture", "gone.jpg"),
        ("no-picture", f"{path}, row 6"),
        ("no-split", "d.jpg"),
        ("no-text", "b.jpg"),
        ("split-conflict", "007.jpg"),
        ("unknown-split", "d.jpg"),
    ]
    assert [kind for kind, _ in get_problems(read_dataset(path, require_texts=False))] == [
        "no-picture",
        "missing-picture",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "image,caption\n", "no rows"),
        ("a.csv", "image,caption\nb.jpg,A dog\n007.jpg,A cup, red\n", "row 3: 3 cells"),
        ("a.csv", 'image,caption\nb.jpg,"A d', "row 2.*quotation mark"),
        ("a.csv", 'image,caption,split\nb.jpg,"A dog\nof 12" height",val\n', "row 2.*quotation mark"),
        ("a.csv", "image,price\nb.jpg,3\n", "no captions.*`text_column`"),
        ("a.csv", b"PK\3\4\0\0", "not a text file"),
        ("a.jsonl", '{"image": "b.jpg"}\n{"image"', "line 2"),
        ("a.jsonl", '{"image": "b.jpg"}\n[1]', "row 2"),
        ("a.json", "{}\n{}", r"\.jsonl"),
        ("a.json", "3", "expected a list"),
        ("a.json", '{"images": [{"id": 1}], "annotations": [{"caption": "A"}]}', "image_id"),
        ("a.json", '{"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}', "the id 1"),
        ("a.txt", "b.jpg#0\tA dog\nA cat\n", "line 2"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.xls", "text", r"\.xlsx or \.csv"),
    ],
)
def test_malformed_file_error_states_the_cause(make_file, name, content, message):
    with pytest.raises(CutlineError, match=f"{name}.*{message}"):
        read_dataset(make_file(name, content))


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "captions",
    [('"Big" sign', 'A 12" record'), ('"Big sign', 'A record of 12"'), ('"Big sign', "A cup"), ('"A" or "B"', '"C')],
)
def test_a_literal_quotation_mark_in_an_unquoted_table_merges_no_rows(make_file, separator, captions):
    content = "image|caption\n007.jpg|{}\n\nb.jpg|{}\n".replace("|", separator).format(*captions)
    assert read_summary(make_file("a.csv", content)) == [("007.jpg", captions[:1], None), ("b.jpg", captions[1:], None)]


@pytest.mark.parametrize("row", ['b.jpg,"See\nthe cup, too"', '"b.jpg","See\n007.jpg, too"'])
def test_a_quoted_cell_with_a_line_break_and_a_separator_is_one_caption(make_file, row):
    assert read_summary(make_file("a.csv", f"image,caption\n{row}\n")) == [("b.jpg", (row.split('"')[-2],), None)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (json.dumps(["A dog, wet", 'A "pet" 🐕']), ("A dog, wet", 'A "pet" 🐕')),
        (str(["A dog's bed", "A pet"]), ("A dog's bed", "A pet")),
        ("['A dog' 'A pet'\n 'A pup']", ("A dog", "A pet", "A pup")),
        ("[]", ()),
        ("[Untitled]", ("[Untitled]",)),
        ('["Rex"] in a park', ('["Rex"] in a park',)),
    ],
)
def test_a_list_literal_in_a_cell_is_several_captions(make_file, cell, expected):
    assert read_summary(make_file("a.csv", f"image,caption\nb.jpg,{quote_cell(cell)}\n")) == [("b.jpg", expected, None)]


def test_a_generated_caption_is_never_parsed_as_a_list(make_file):
    path = make_file("a.jsonl", json.dumps({"image": "b.jpg", "caption": '["dog", "pet"]', "confidence": 0.5}))
    assert read_summary(path) == [("b.jpg", ('["dog", "pet"]',), None)]


def test_cell_length_is_not_limited(make_file):
    body = "oak, " * 400_000 + "end"
    (sample,) = read_dataset(make_file("a.csv", f'image,body,caption\nb.jpg,"{body}",A dog\n')).samples
    assert (sample.texts, sample.fields["body"] == body) == (("A dog",), True)


def test_rejected_and_precanned_annotations_are_excluded(make_file, capsys):
    flagged = [{"image_id": 70, "caption": "Spam", flag: True} for flag in ("is_rejected", "is_precanned")]
    valid = [annotation | {"is_rejected": False, "is_precanned": False} for annotation in COCO["annotations"]]
    assert read_summary(make_file("a.json", json.dumps(COCO | {"annotations": flagged + valid}))) == EXPECTED
    assert "left out (2)" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["#zhc#0 ", "#enc#0\t", "#0 "])
def test_a_token_may_have_a_language_tag_and_end_at_a_space(make_file, suffix):
    path = make_file("a.txt", f"007.jpg{suffix}一只狗\nb.jpg{suffix}Player #1 runs\n")
    assert read_summary(path) == [("007.jpg", ("一只狗",), None), ("b.jpg", ("Player #1 runs",), None)]
    assert read_summary(make_file("a.txt", "b.jpg,Player#1 runs\n")) == [("b.jpg", ("Player#1 runs",), None)]


@pytest.mark.parametrize(
    "chat",
    [
        {"conversations": [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "A dog"}]},
        {"messages": [{"role": "assistant", "content": [{"type": "text", "text": t}]} for t in ("A dog", "Yes")]},
    ],
)
def test_the_first_reply_of_a_chat_is_the_caption(make_file, chat):
    assert read_summary(make_file("a.jsonl", json.dumps({"file_name": "b.jpg", **chat}))) == [
        ("b.jpg", ("A dog",), None)
    ]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
def test_an_empty_file_logs_no_decoding_failure(make_file, caplog, content):
    with pytest.raises(CutlineError, match="no rows"):
        read_dataset(make_file("a.csv", content))
    assert not caplog.records


def test_file_over_the_size_limit_is_rejected(make_file, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_FILE_BYTES", 10)
    with pytest.raises(CutlineError, match="over the limit"):
        read_dataset(make_file("a.csv", CLEAN))


def test_flickr8k_karpathy_and_token_layouts_match(public_data):
    karpathy, tokens = (
        read_dataset(public_data / "flickr8k" / name) for name in ("dataset_flickr8k.json", "Flickr8k.token.txt")
    )
    assert (len(karpathy.samples), karpathy.problems) == (8000, ())
    assert {(s.image.path, s.split, s.texts) for s in karpathy.samples} == {
        (s.image.path, s.split, s.texts) for s in tokens.samples if s.split
    }
    assert [where for kind, where in get_problems(tokens) if kind == "missing-picture"] == [
        "2258277193_586949ec62.jpg.1"
    ]
