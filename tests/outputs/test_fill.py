"""`--fill` changes only one column of a table, and resumes after interruptions."""

import codecs
import csv
import io
import json
import shutil
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook
from openpyxl.styles import Font

from cutline.annotations.manifest import read_manifest
from cutline.cli.main import main
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.outputs.fill.table import FilledTable
from cutline.outputs.result import Caption

THREE_ROW_CSV = "image,alt\na.jpg,\nb.jpg,\nc.jpg,\n"


def create_filled_table(source, column="alt", settings=None, overwrite=False, **options):
    return FilledTable(source, column, source.with_stem("out"), DataOptions(**options), settings or {}, overwrite)


def find_empty_targets(table, source, **options):
    samples = read_dataset(source, DataOptions(**options), require_texts=False, require_images=False).samples
    return [target for target in table.find_targets(samples) if not target.texts]


def write_captions(table, targets, text="Of {}"):
    table.write(
        [(target, Caption(target.sample.name, text.replace("{}", target.sample.name), 1, 0)) for target in targets]
    )


def fill_table(source, column="alt", text="Of {}", overwrite=False, **options):
    with create_filled_table(source, column, overwrite=overwrite, **options) as table:
        write_captions(table, find_empty_targets(table, source, **options), text)
    return source.with_stem("out")


def read_column(path, column):
    return [row[column] for row in csv.DictReader(io.StringIO(path.read_text(), newline=""))]


@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "cp1252")],
)
@pytest.mark.parametrize(("separator", "newline"), [(",", "\r\n"), (";", "\n"), ("\t", "\r")])
def test_no_other_byte_changes(make_file, byte_order_mark, encoding, separator, newline):
    def encode_table(*texts):
        rows = 'Größen~~image|note|alt|n~a.jpg|"x~""y""|"|{}|007~~b.jpg| 5" tall| "{}"|~c.jpg||Mine|~d.jpg{}'
        return byte_order_mark + rows.format(*texts).replace("|", separator).replace("~", newline).encode(encoding)

    output_path = fill_table(make_file("a.csv", encode_table("", "", "")), text="Süß {}")
    assert output_path.read_bytes() == encode_table("Süß a.jpg", "Süß b.jpg", "||Süß d.jpg")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("a ,;\"'=-\n\t\\<&é", min_size=1).filter(str.strip), st.sampled_from(["alt", "html"]))
def test_any_caption_round_trips_and_is_not_a_formula(make_file, text, column):
    source = make_file("a.csv", f'"image","{column}","n"\n"a.jpg",,"1"\n')
    output_path = fill_table(source, column, text, overwrite=True)
    assert (
        read_column(output_path, "n") == ["1"]
        and read_column(output_path, column)[0][0] not in "=-\t"
        and ',"' in output_path.read_text()
    )
    with create_filled_table(source, column) as table:
        (target,) = table.find_targets(read_dataset(source, require_texts=False).samples)
        assert (
            target.texts
            == table.get_stored_variants(text)
            == read_dataset(output_path, DataOptions(text_column=column)).samples[0].texts
        )
        assert target.texts[0].split() == text.split()


def test_unencodable_caption_is_reported(make_file):
    source = make_file("a.csv", "image,alt,é\na.jpg,,\nb.jpg,,\n".encode("cp1252"))
    with create_filled_table(source) as table:
        first, second = find_empty_targets(table, source)
        write_captions(table, [first], "Łódź")
        write_captions(table, [second], "Köln")
    assert source.with_stem("out").read_bytes() == "image,alt,é\na.jpg,,\nb.jpg,Köln,\n".encode("cp1252")
    assert [(problem.where, "UTF-8" in problem.message) for problem in table.problems] == [("a.jpg", True)]


def test_shopify_alt_text_is_per_image_and_description_is_per_product(make_file):
    source = make_file(
        "a.csv",
        "Handle,Title,Body (HTML),Image Src,Image Alt Text,Variant Image\nmug,Mug,,a,,b\nmug,,,b,,a\nmug,,,,,a\n"
        "cup,Cup,<p></p>,,,\ncup,,,a,,\njug,Jug,<img src=x>,c,Mine,\njug,,,d,,\n",
    )
    assert read_column(fill_table(source, "image alt text"), "Image Alt Text") == [
        "Of a",
        "Of b",
        "",
        "",
        "Of a",
        "Mine",
        "Of d",
    ]
    bodies = read_column(fill_table(source, "Body (HTML)", "{} <&", overwrite=True), "Body (HTML)")
    assert bodies == ["a &lt;&amp;", "", "", "a &lt;&amp;", "", "<img src=x>", ""]


def test_woocommerce_uses_the_first_image_and_escapes_commas(make_file):
    source = make_file(
        "a.csv",
        'SKU,Short description,Tags,Images,Parent\ntee,,,"a.jpg, b.jpg",\ncap,Mine,,c.jpg,\ncap-s,,,d.jpg,cap\n',
    )
    output_path = fill_table(source, "Short description", "Red, {}")
    assert read_column(output_path, "Short description") == ["Red, a.jpg", "Mine", ""]
    assert read_column(fill_table(source, "Tags", "Red, {}", overwrite=True), "Tags")[0] == r"Red\, a.jpg"


@pytest.mark.parametrize(
    ("attributes", "labels", "base"),
    [
        ("size=S", "Red; 1\u201a5 m a.jpg,Mine,Red; 1\u201a5 m c.jpg", "Red; 1\u201a5 m a.jpg"),
        ('"size=""S"""', '"Red, 1,5 m a.jpg","Mine","Red, 1,5 m c.jpg"', '"Red, 1,5 m a.jpg"'),
    ],
)
def test_magento_labels_follow_image_order(make_file, attributes, labels, base):
    source = make_file(
        "a.csv",
        "sku,store_view_code,base_image,base_image_label,additional_images,additional_image_labels,additional_attributes"
        f'\nbag,,a.jpg,,"a.jpg,b.jpg,c.jpg",",Mine",{attributes}\nbag,de,b.jpg,,,,\nhat,,,,"d.jpg,e.jpg","x,,y",\n',
    )
    column = "additional_image_labels"
    assert read_column(fill_table(source, column, "Red, 1,5 m {}"), column) == [labels, "", "x,,y"]
    with create_filled_table(source, column) as table:
        assert not find_empty_targets(table, source)
    assert [problem.where for problem in table.problems] == ["d.jpg", "e.jpg"]
    output_path = fill_table(source, "base_image_label", "Red, 1,5 m {}", overwrite=True)
    assert read_column(output_path, "base_image_label") == [base, "", ""]


MAGENTO_HEADER = (
    "sku,base_image,base_image_label,small_image,small_image_label,additional_images,additional_image_labels\n"
)


@pytest.mark.parametrize(
    ("row", "column", "expected", "is_reported"),
    [
        ("a.jpg,Mine,a.jpg,,,", "small_image_label", "", False),
        ("a.jpg,Mine,b.jpg,,,", "small_image_label", "Of b.jpg", False),
        (',,b.jpg,,"a.jpg,b.jpg",",Mine"', "small_image_label", "", False),
        (',,b.jpg,,"a.jpg,b.jpg","Mine,"', "small_image_label", "Of b.jpg", False),
        (',,b.jpg,,"a.jpg,b.jpg","Red, large,"', "small_image_label", "", True),
        ('a.jpg,Mine,,,"a.jpg,b.jpg",', "additional_image_labels", "Mine,Of b.jpg", False),
        ('a.jpg,"Red, large",,,"a.jpg,b.jpg",', "additional_image_labels", "", True),
        (',,,,"a.jpg,b.jpg,c.jpg","Red, large,,"', "additional_image_labels", "Red, large,,", True),
    ],
)
def test_existing_magento_label_in_any_column_is_preserved(make_file, row, column, expected, is_reported):
    source = make_file("a.csv", f"{MAGENTO_HEADER}bag,{row}\n")
    with create_filled_table(source, column) as table:
        write_captions(table, find_empty_targets(table, source))
    assert (read_column(source.with_stem("out"), column), bool(table.problems)) == ([expected], is_reported)


def test_a_magento_label_belongs_to_one_product(make_file):
    source = make_file("a.csv", f"{MAGENTO_HEADER}bag,a.jpg,Mine,a.jpg,,,\nhat,a.jpg,,a.jpg,,,\n")
    assert read_column(fill_table(source, "small_image_label"), "small_image_label") == ["", "Of a.jpg"]


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        (
            'sku,additional_images\r\nbag,"a.jpg,b.jpg"\r\nhat\r\n',
            "Additional image labels",
            'sku,additional_images,additional_image_labels\r\nbag,"a.jpg,b.jpg","Of a.jpg,Of b.jpg"\r\nhat,,\r\n',
        ),
        ("Handle,Image Src\nmug,a.jpg", "image alt text", "Handle,Image Src,Image Alt Text\nmug,a.jpg,Of a.jpg"),
    ],
)
def test_a_shops_missing_alt_text_column_is_added(make_file, content, column, expected):
    source = make_file("a.csv", content)
    for _ in range(2):  # The second run resumes the first.
        assert fill_table(source, column).read_bytes() == expected.encode()
    with (
        pytest.raises(CutlineError, match="no column 'small_image_label'"),
        create_filled_table(source, "small_image_label"),
    ):
        pass


def test_a_new_workbook_column_follows_cells_without_a_header(tmp_path):
    book, source = Workbook(), tmp_path / "a.xlsx"
    for row in (["sku", "base_image"], ["bag", "a.jpg", "Note"]):
        book.active.append(row)
    book.save(source)
    rows = list(load_workbook(fill_table(source, "base_image_label")).active.values)
    assert rows == [("sku", "base_image", None, "base_image_label"), ("bag", "a.jpg", "Note", "Of a.jpg")]


@pytest.mark.parametrize("text", ["-20% off", "+1 size", "=1+1", "@home"])
@pytest.mark.parametrize(("encoding", "prefix"), [("utf-8", "\u2060"), ("cp1252", "\xad")])
def test_a_formula_is_disabled_by_an_invisible_prefix(make_file, text, encoding, prefix):
    content = "Handle,Image Src,Image Alt Text\ncafé,a.jpg,"
    output_path = fill_table(make_file("a.csv", content.encode(encoding)), "Image Alt Text", text)
    assert output_path.read_text(encoding) == content + prefix + text
    assert read_dataset(output_path).samples[0].texts == (text,)


def test_a_table_with_literal_quotation_marks_is_filled_row_by_row(make_file):
    content = 'image\ttitle\talt\na.jpg\t"Big sign\t{}\nb.jpg\tA record of 12"\t{}\n'
    output_path = fill_table(make_file("a.tsv", content.format("", "")), text="Red, {}")
    assert output_path.read_text() == content.format('"Red, a.jpg"', '"Red, b.jpg"')
    assert [s.texts for s in read_dataset(output_path, DataOptions(text_column="alt")).samples] == [
        ("Red, a.jpg",),
        ("Red, b.jpg",),
    ]


def test_a_list_literal_of_images_gets_a_list_literal_of_captions(make_file):
    output_path = fill_table(make_file("a.csv", "images,alt\n\"['a.jpg', 'b.jpg']\",\n"))
    assert json.loads(read_column(output_path, "alt")[0]) == ["Of a.jpg", "Of b.jpg"]


def test_variant_rows_are_filled_but_continuation_rows_are_not(make_file):
    source = make_file("a.csv", "item,title,image,about\n1,Tee,a.jpg,\n1,Tee,A.JPG,\n1,,b.jpg,\n")
    make_file("a.jpg")
    assert read_column(fill_table(source, "about", group_column="item"), "about") == ["Of a.jpg", "Of a.jpg", ""]


def test_json_lines_formatting_is_preserved(make_file):
    lines = '{"n": 1.50, "x": {"alt": ""},"alt" : %s,"image":"a.jpg"}\r\n\n{"image": "b.jpg"%s }'
    output_path = fill_table(make_file("a.jsonl", lines % ("null", "")), text="=é")
    assert output_path.read_bytes().decode() == lines % (r'"=\u00e9"', r', "alt": "=\u00e9"')
    output_path = fill_table(make_file("a.jsonl", '{"images": ["a.jpg", "b.jpg"], "alt": []}'), overwrite=True)
    assert json.loads(output_path.read_text())["alt"] == ["Of a.jpg", "Of b.jpg"]


def test_other_workbook_content_is_preserved(tmp_path):
    book, source = Workbook(), tmp_path / "a.xlsx"
    sheet = book.create_sheet("Stock & more")
    rows = [["a.jpg", None, 1], ["b.jpg"], ["c.jpg", '=""'], ["d.jpg", "Mine"], ["e.jpg"]]
    for row in [["Spring"], [], ["image", "alt", "n"], *rows]:
        sheet.append(row)
    sheet["B5"].font = Font(bold=True)
    sheet.merge_cells("B7:B8")
    book.save(source)
    with create_filled_table(source) as table:
        for target in find_empty_targets(table, source):
            write_captions(table, [target], "=<{}> & _x0041_")
    output_path = source.with_stem("out")
    assert [s.texts for s in read_dataset(output_path).samples] == [(f"=<{n}.jpg> & _x0041_",) for n in "ab"] + [
        (),
        ("Mine",),
        (),
    ]
    sheet = load_workbook(output_path)["Stock & more"]
    assert (sheet["B4"].data_type, sheet["C4"].value, sheet["B5"].font.b, sheet["B6"].value) == ("s", 1, True, '=""')
    with zipfile.ZipFile(source) as before, zipfile.ZipFile(output_path) as after:
        assert [n for n in before.namelist() if before.read(n) != after.read(n)] == ["xl/worksheets/sheet2.xml"]
        assert b'r="B8" t="inlineStr"' not in after.read("xl/worksheets/sheet2.xml")


def test_killed_run_resumes(make_file, tmp_path):
    source, snapshot = make_file("run/a.csv", THREE_ROW_CSV), tmp_path / "snapshot"
    with create_filled_table(source) as table:
        for target in find_empty_targets(table, source)[:2]:
            write_captions(table, [target])
        shutil.copytree(source.parent, snapshot)  # The state after a SIGKILL
    with (snapshot / ".out.csv.cutline").open("ab") as record:
        record.write(b'{"cells": [[4, 0, 1, "To')
    assert read_column(fill_table(snapshot / "a.csv", text="New"), "alt") == ["Of a.jpg", "Of b.jpg", "New"]
    assert read_column(fill_table(snapshot / "a.csv", text="Newer"), "alt") == ["Of a.jpg", "Of b.jpg", "New"]


def test_keyboard_interrupt_saves_captions_and_overwrites_only_after_the_first(make_file):
    source, output_path = make_file("a.csv", THREE_ROW_CSV), make_file("out.csv", "Old")
    for count, expected in ((0, "Old"), (2, "image,alt\na.jpg,Of a.jpg\nb.jpg,Of b.jpg\nc.jpg,\n")):
        with pytest.raises(KeyboardInterrupt), create_filled_table(source, overwrite=True) as table:
            for target in find_empty_targets(table, source)[:count]:
                write_captions(table, [target])
            raise KeyboardInterrupt
        assert output_path.read_text() == expected


def test_target_is_written_only_if_unchanged(make_file):
    source = make_file("a.csv", "image,alt\na.jpg,Draft\n")
    with create_filled_table(source) as table:
        targets = table.find_targets(read_dataset(source).samples)
        for text in ("", "First", "Second"):
            write_captions(table, targets, text)
    assert read_column(targets[0].file, "alt") == ["First"]


def test_with_nothing_to_fill_the_copy_is_exact(make_file):
    source = make_file("a.csv", "image,alt\na.jpg,Mine\n")
    assert fill_table(source).read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("edited_name", "changes", "message"),
    [("out.csv", {}, "has been changed"), ("a.csv", {}, "content of the table"), ("x", {"beam": 2}, "`beam`")],
)
def test_unresumable_copy_is_not_modified(make_file, edited_name, changes, message):
    source = make_file("a.csv", THREE_ROW_CSV)
    output_path = fill_table(source)
    make_file(edited_name, THREE_ROW_CSV + "d.jpg,Mine\n")
    before = output_path.read_bytes()
    with (
        pytest.raises(CutlineError, match=rf"{message}.*`overwrite=True`"),
        create_filled_table(source, settings=changes),
    ):
        pass
    assert output_path.read_bytes() == before
    assert read_column(fill_table(source, text="New", overwrite=True), "alt")[0] == "New"


def test_concurrent_edit_is_preserved(make_file):
    source = make_file("a.csv", THREE_ROW_CSV)
    with pytest.raises(CutlineError, match="has been changed"), create_filled_table(source) as table:
        for target in find_empty_targets(table, source):
            write_captions(table, [target])
        output_path = make_file("out.csv", "Mine")
    assert output_path.read_text() == "Mine"


def test_concurrent_writer_is_rejected(make_file):
    source = make_file("a.csv", THREE_ROW_CSV)
    with (
        create_filled_table(source),
        pytest.raises(CutlineError, match="another run"),
        create_filled_table(source, overwrite=True),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "column", "output_path", "message"),
    [
        ("a.csv", "Alt text", "b.csv", "no column 'Alt text'.*'image', 'alt'"),
        ("a.csv", "image", "b.csv", "names the images"),
        ("a.csv", "alt", "a.csv", "the table itself"),
        ("a.csv", "alt", "b.xlsx", r"must end in \.csv"),
        ("a.json", "alt", "b.json", "`fill` takes"),
    ],
)
def test_invalid_source_column_or_output_is_rejected(make_file, name, column, output_path, message):
    source = make_file(name, THREE_ROW_CSV)
    table = FilledTable(source, column, source.with_name(output_path), DataOptions(), {}, True)
    with pytest.raises(CutlineError, match=message), table:
        pass
    assert source.read_text() == THREE_ROW_CSV and list(source.parent.iterdir()) == [source]


@pytest.mark.parametrize("name", ["own.csv", "own.jsonl", "own.xlsx"])
def test_filling_a_caption_file_updates_confidence(tmp_path, name):
    source, rows = tmp_path / name, [("image", "caption", "confidence"), *((f"{n}.jpg", "Old.", 0.25) for n in "abc")]
    if name.endswith("xlsx"):
        book = Workbook()
        for row in rows:
            book.active.append(row)
        book.save(source)
    elif name.endswith("csv"):
        source.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    else:
        source.write_text("".join(json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:]))
    for index, confidence in enumerate((0.5, 0.75)):  # The second run resumes the first.
        with create_filled_table(source, "caption") as table:
            table.write([(table.find_targets(read_dataset(source).samples)[index], Caption("", "New.", confidence, 0))])
    actual = [
        (*sample.texts, float(sample.fields["confidence"])) for sample in read_dataset(source.with_stem("out")).samples
    ]
    assert actual == [("New.", 0.5), ("New.", 0.75), ("Old.", 0.25)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "image,note,caption,confidence\na.jpg,x,,0.25\n", "0.7500"),
        ("a.csv", "confidence;caption;image\n0,25;;a.jpg\n", "0.7500"),
        ("a.csv", "image,caption,confidence\na.jpg,,25%\n", "0.7500"),
        ("a.jsonl", '{"caption": "", "confidence": 0.25, "image": "a.jpg"}', "0.75"),
        ("a.csv", "image,caption,confidence\na.jpg,,high\n", "high"),
        ("a.csv", "image,caption,confidence\na.jpg,,1\nb.jpg,,5\n", "1"),
    ],
)
def test_confidence_is_updated_in_any_column_order_unless_it_has_another_scale(make_file, name, content, expected):
    source = make_file(name, content)
    with create_filled_table(source, "caption") as table:
        table.write([(find_empty_targets(table, source)[0], Caption("", "New.", 0.75, 0))])
    assert read_dataset(source.with_stem("out")).samples[0].fields["confidence"] == expected


def test_the_report_counts_cells_and_not_images(make_file, tiny_smolvlm, capsys):
    make_file("a.jpg")
    source = make_file("a.csv", "image,alt\n" + "a.jpg,\n" * 1200 + "a.jpg,Mine\n")
    output_path = source.with_stem("out")
    assert main(["caption", str(source), "--model", str(tiny_smolvlm), "--fill", "alt", "--out", str(output_path)]) == 0
    reports = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Wrote")]
    assert reports == [f"Wrote 1,200 captions to {output_path}."] and all(read_column(output_path, "alt"))
    assert len(list(read_manifest(output_path.parent))) == 1


def test_a_shopify_image_has_the_fields_of_its_variant_in_another_row(make_file):
    header = "Handle,Title,Option1 Value,Image Src,Image Alt Text,Variant Image\n"
    source = make_file("a.csv", f"{header}mug,Mug,Red,a.jpg,,b.jpg\nmug,,Blue,b.jpg,,a.jpg\n")
    with create_filled_table(source, "Image Alt Text") as table:
        values = {t.sample.name: t.sample.fields["Option1 Value"] for t in find_empty_targets(table, source)}
    assert values == {"a.jpg": "Blue", "b.jpg": "Red"}
