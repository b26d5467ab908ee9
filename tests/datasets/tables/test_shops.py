"""Reading shop exports and other product tables."""

import json

import pytest

from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.datasets.splits import assign_splits
from cutline.datasets.tables.lists import split_image_cell
from cutline.datasets.tables.markup import strip_html

OLD_SHOPIFY_HEADER = "Handle,Title,Body (HTML),Option1 Value,Image Src,Image Position,Image Alt Text,Variant Image"
NEW_SHOPIFY_HEADER = (
    "URL handle,Title,Description,Option1 value,Product image URL,Image position,Image alt text,Variant image URL"
)
SHOPIFY = """
mug,Mug,"<p>Stone&shy;ware &amp; oak</p><ul><li>Tall<li>Matt</ul>",Blue,red.jpg,1,A red mug,blue.jpg
mug,,,Red,blue.jpg,2,,red.jpg
mug,,,Green,,,,
mug,,,,box.jpg,3,,
card,Gift card,,Ten,,,,
"""
WOOCOMMERCE = r"""ID,Type,SKU,Name,Short description,Images,Parent
7,variable,tee,Tee &amp; bag,Soft.\nWashes well.,"a.jpg, b\,c.jpg, d.jpg",
8,variation,tee-s,Tee - S,,a.jpg,tee
9,variation,,Tee - L,,e.jpg,id:7
10,simple,,Cap,,f.jpg,
"""
MAGENTO = """sku,store_view_code,name,description,base_image,base_image_label,small_image,small_image_label,\
additional_images,additional_image_labels,configurable_variations
bag-s,,Bag S,,/b/a/a.jpg,"Front, closed",no_selection,,,,
bag,,Bag,<p>Roomy</p>,/b/a/a.jpg,"Front, closed",/b/a/b.jpg,,"/b/a/b.jpg,/b/a/c.jpg,/b/a/d.jpg",",Strap",\
"sku=bag-s,size=S"
bag,de,Tasche,,/b/a/a.jpg,Vorne,,,,,
hat,,Hat,,,,,,"/h/a/e.jpg,/h/a/f.jpg","Brim, wide,Top",
"""


def get_texts(dataset):
    return {sample.name: sample.texts for sample in dataset.samples}


@pytest.mark.parametrize("header", [OLD_SHOPIFY_HEADER, NEW_SHOPIFY_HEADER])
def test_shopify_continuation_rows_inherit_product_fields_but_not_alt_text(make_file, header):
    for name in ("red.jpg", "blue.jpg", "box.jpg"):
        make_file(name)
    path, names = make_file("a.csv", header + SHOPIFY), header.split(",")
    dataset = read_dataset(path)
    assert get_texts(dataset) == {"red.jpg": ("A red mug",), "blue.jpg": (), "box.jpg": ()}
    assert not any(problem.is_failure for problem in dataset.problems)
    assert [(s.group, s.fields["Title"], s.fields[names[3]], s.fields[names[6]]) for s in dataset.samples] == [
        ("mug", "Mug", "Red", "A red mug"),
        ("mug", "Mug", "Blue", ""),
        ("mug", "Mug", "", ""),
    ]
    description_dataset = read_dataset(path, DataOptions(text_column=names[2]))
    assert set(get_texts(description_dataset).values()) == {("Stone\xadware & oak Tall Matt",)}
    assert description_dataset.samples[2].fields[names[2]] == "Stone\xadware & oak Tall Matt"


def test_a_product_stays_in_one_split(make_file):
    rows = [f"p{p},{f'Thing {p}' * (n == 0)},{make_file(f'{p}-{n}.jpg').name}" for p in range(12) for n in range(3)]
    samples = assign_splits(read_dataset(make_file("a.csv", "\n".join(["Handle,Title,Image Src", *rows]))).samples)
    assert {sample.split for sample in samples} == {"train", "val", "test"}
    assert len({(sample.group, sample.split) for sample in samples}) == 12


def test_woocommerce_galleries_are_split_and_variations_inherit(make_file):
    dataset = read_dataset(make_file("a.csv", WOOCOMMERCE))
    description = ("Soft.\nWashes well.",)
    assert get_texts(dataset) == {
        "a.jpg": description,
        "b,c.jpg": description,
        "d.jpg": description,
        "e.jpg": description,
        "f.jpg": (),
    }
    assert [sample.group for sample in dataset.samples] == [*["tee"] * 4, "id:10"]
    assert [sample.fields["Name"] for sample in dataset.samples[2:]] == ["Tee & bag", "Tee - L", "Cap"]


def test_magento_labels_are_matched_to_images(make_file):
    images = [make_file(f"pub/media/catalog/product/b/a/{name}.jpg") for name in "abcd"]
    dataset = read_dataset(make_file("a.csv", MAGENTO))
    assert [sample.image.path for sample in dataset.samples[:4]] == images
    assert list(get_texts(dataset).values()) == [("Front, closed",), (), ("Strap",), (), (), ()]
    assert [sample.group for sample in dataset.samples] == [*["bag"] * 4, "hat", "hat"]
    assert [p.where for p in dataset.problems if p.kind == "unmatched-texts"] == ["/h/a/e.jpg", "/h/a/f.jpg"]


def test_extra_empty_label_makes_the_cell_ambiguous(make_file):
    dataset = read_dataset(
        make_file("a.csv", 'sku,additional_images,additional_image_labels\nbag,"a.jpg,b.jpg,c.jpg","Red, large,,"')
    )
    assert get_texts(dataset) == {"a.jpg": (), "b.jpg": (), "c.jpg": ()}
    assert sum(problem.kind == "unmatched-texts" for problem in dataset.problems) == 3


def test_blank_cells_inherit_within_group_column(make_file):
    rows = ["a.jpg,1,Chair,Front,train", "b.jpg,1,,,", "c.jpg,,,,", ",1,,,", "d.jpg,2,Desk,,val", "e.jpg,,Lamp,,val"]
    path = make_file("a.csv", "\n".join(["image,item,title,alt,split", *rows]))
    dataset = read_dataset(path, DataOptions(text_column="title", group_column="item"))
    assert [(s.texts, s.group, s.split, s.fields["alt"]) for s in dataset.samples] == [
        (("Chair",), "1", "train", "Front"),
        (("Chair",), "1", "train", ""),
        (("Chair",), "1", "train", ""),
        (("Desk",), "2", "val", ""),
        (("Lamp",), None, "val", ""),
    ]
    assert "no-picture" not in {problem.kind for problem in dataset.problems}
    assert read_dataset(path, DataOptions(text_column="title")).samples[1].texts == ()


def test_texts_that_differ_within_groups_are_not_inherited(make_file):
    rows = ["a.jpg,1,Front", "b.jpg,1,Back", "c.jpg,2,Top", "d.jpg,2,Side", "e.jpg,3,Lid", "f.jpg,3,"]
    path = make_file("a.csv", "\n".join(["image,item,description", *rows]))
    assert get_texts(read_dataset(path, DataOptions(group_column="item")))["f.jpg"] == ()


@pytest.mark.parametrize(("column", "count"), [("size", 1), ("number", 2)])
def test_repeated_text_is_deduplicated_only_across_variants(make_file, column, count):
    path = make_file("a.csv", f"image,{column},text\na.jpg,1,A shoe\na.jpg,2,A shoe\n")
    assert get_texts(read_dataset(path)) == {"a.jpg": ("A shoe",) * count}


@pytest.mark.parametrize("rows", ['images,alt\na.jpg|b.jpg,"Red, tall|Blue"', None])
def test_alt_text_list_is_matched_to_image_list(make_file, rows):
    json_line = json.dumps({"images": ["a.jpg", "b.jpg"], "alt": ["Red, tall", "Blue"]})
    path = make_file("a.csv", rows) if rows else make_file("a.jsonl", json_line)
    assert get_texts(read_dataset(path)) == {"a.jpg": ("Red, tall",), "b.jpg": ("Blue",)}


@pytest.mark.parametrize(
    ("cell", "count"),
    [
        ("a.jpg; b.PNG;", 2),
        ("a.jpg\r\nb.jpg", 2),
        ("http://h/a.jpg?v=1, http://h/b http://h/c.jpg", 3),
        ("dog, wet.jpg, cat, dry.jpg", 2),
        ("dog, wet.jpg", 1),
        ("http://h/w_300,h_200/a.jpg?crop=1,2", 1),
        ("a.jpg, the first", 1),
    ],
)
def test_image_cell_is_split_only_between_complete_names(cell, count):
    assert len(split_image_cell(cell)) == count


@pytest.mark.parametrize("text", ["a < b", "a <b and c> d", "the <title> tag", "x<p and y>q", "R&amp;D", "I <3 it"])
def test_an_ordinary_caption_is_not_html(text):
    assert strip_html(text) == text


def test_strip_html_keeps_only_visible_text():
    html = '<style>p {}</style><![if x]><h1>Oak</h1>so<b>li</b>d<br>a &lt; b<img src="x"><!-- no --><script>1</script>'
    assert strip_html(html) == "Oak solid a < b"
