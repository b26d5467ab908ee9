"""Search finds images by their names, human captions, metadata and table rows."""

import json

import pytest
from bs4 import BeautifulSoup
from PIL import Image, ImageDraw

import cutline
from cutline import CutlineError
from cutline.annotations.corrections import CorrectionChange, store_corrections
from cutline.annotations.drafts import Draft, GeneratedText, insert_drafts
from cutline.annotations.field_values import store_field_correction
from cutline.cli.main import main
from cutline.datasets.read import read_dataset
from cutline.media.images import to_image_source
from cutline.media.metadata.xmp import XmpPacket
from cutline.models.dual_encoder.model import DualEncoder, SimilarityThresholds
from cutline.retrieval import collection, text_sources
from cutline.runtime.config import detect_runtime
from cutline.vision.ocr.networks import is_ocr_installed
from tests.searching import create_random_images


@pytest.fixture
def dual_encoder(tiny_siglip, monkeypatch):
    """No query matches an image's content, so the hits are those whose texts match."""
    monkeypatch.setattr(collection, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(DualEncoder, "thresholds", SimilarityThresholds(2, 3))
    return DualEncoder(tiny_siglip, detect_runtime())


def build_xmp(**properties):
    packet = XmpPacket()
    for name, text in properties.items():
        packet.put_values(name.replace("_", ":"), [text])
    return bytes(packet)


def find_matches(library, query):
    return {hit.image: hit.format_matches() for hit in library.search(query)}


def test_each_kind_of_text_is_found(dual_encoder, tmp_path):
    names = create_random_images(tmp_path, 6)
    (tmp_path / "Rome trip").mkdir()
    Image.open(tmp_path / names[0]).save(
        tmp_path / "Rome trip/DSC_7.jpg", xmp=build_xmp(dc_description="Uncle Bernard")
    )
    (tmp_path / names[1]).with_suffix(".TXT").write_text("A regatta\n")
    xmp = build_xmp(dc_title="Harbor", dc_subject="sailing", Iptc4xmpExt_PersonInImage="Mabel", dc_description="Dusk")
    (tmp_path / f"{names[1]}.xmp").write_bytes(xmp)
    (tmp_path / f"{names[2]}.xmp").write_text("damaged")
    (tmp_path / "stock.csv").write_text(f"image,series,sku\n{names[3]},GRUNDTAL,AB-12\n{names[4]},VASEN,AB-13\n")
    (tmp_path / "expenses.csv").write_text("id,item\n1,VASEN\n")
    library = cutline.Library(tmp_path, model=dual_encoder)
    for query, image, expected in [
        ("uncle bernard", "Rome trip/DSC_7.jpg", "caption: Uncle Bernard"),
        ("DSC_7.jpg", "Rome trip/DSC_7.jpg", "file name: Rome trip/DSC_7.jpg"),
        ("regatta", names[1], "caption: A regatta"),
        ("dusk", names[1], "caption: Dusk"),
        ("mabel sailing harbor", names[1], "people: Mabel; title: Harbor; keywords: sailing"),
        ("ab12", names[3], "sku: AB-12"),
        ("vasen", names[4], "series: VASEN"),
    ]:
        assert find_matches(library, query) == {image: expected}
    assert library.search("vasen").match == "clear" and not library.problems


def test_text_matches_outrank_any_similarity_and_phrases_filter(dual_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "_EXTRA_CANDIDATES", 0)
    monkeypatch.setattr(DualEncoder, "thresholds", SimilarityThresholds(-2, -1))
    create_random_images(tmp_path, 30)
    library = cutline.Library(tmp_path, model=dual_encoder)
    visual_hits = library.search("uncle bernard", top=30)
    best, *_, second_last, last = (hit.image for hit in visual_hits)
    (tmp_path / f"{last}.txt").write_text("Uncle Bernard")
    (tmp_path / f"{second_last}.txt").write_text("Bernard and an uncle")
    library.refresh()
    hits = library.search("uncle bernard", top=3)
    assert {hit.image for hit in hits[:2]} == {last, second_last} and hits[2] == visual_hits[0]
    assert [hit.image for hit in library.search('"uncle bernard"')] == [last]
    assert (hits := library.search('"aunt bernard"')) == [] and hits.match == "none"
    assert len(library.search('"aunt bernard"', nearest=True)) == 20 and best not in (last, second_last)


def test_drafts_do_not_count_and_corrections_do(dual_encoder, tmp_path):
    names = create_random_images(tmp_path, 3)
    sidecar, table = (tmp_path / names[0]).with_suffix(".txt"), tmp_path / "shop.csv"
    table.write_text(f"image,caption,alt\n{names[1]},An oak chair,A drafted stool\n")
    insert_drafts(
        [
            GeneratedText(read_dataset(tmp_path / names[0]).samples[0], "A drafted sofa", sidecar, Draft("s", 1, "")),
            GeneratedText(read_dataset(table).samples[0], "A drafted stool", table, Draft("s", 1, "")),
        ]
    )
    sidecar.write_text("A drafted sofa")
    library = cutline.Library(tmp_path, model=dual_encoder)
    assert find_matches(library, "drafted") == {} and list(find_matches(library, "oak")) == [names[1]]
    sidecar.write_text("A drafted sofa, edited")
    image = to_image_source(tmp_path / names[1])
    (correction,) = store_corrections([CorrectionChange(image, None, "An oak chair", "A birch chair")])
    library.refresh()
    assert list(find_matches(library, "drafted")) == [names[0]]
    assert find_matches(library, "oak") == {} and find_matches(library, "birch") == {names[1]: "caption: A birch chair"}
    store_corrections([CorrectionChange(image, correction, None, None)])
    library.refresh()
    assert find_matches(library, "birch") == {} and list(find_matches(library, "oak")) == [names[1]]


def test_a_corrected_field_replaces_the_value_in_the_table(dual_encoder, tmp_path):
    name, _ = create_random_images(tmp_path, 2)
    (tmp_path / "shop.csv").write_text(f"image,color\n{name},teal\n")
    store_field_correction(to_image_source(tmp_path / name), "color", 0, "navy", human_cell="teal", draft="blue")
    library = cutline.Library(tmp_path, model=dual_encoder)
    assert [find_matches(library, color) for color in ("navy", "teal", "blue")] == [{name: "color: navy"}, {}, {}]


def test_unchanged_files_are_not_read_again(dual_encoder, tmp_path, monkeypatch):
    names = create_random_images(tmp_path, 3)
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    cutline.search(tmp_path, model=dual_encoder)
    read_images, read_metadata = [], text_sources.read_metadata
    monkeypatch.setattr(text_sources, "read_metadata", lambda image: read_images.append(image) or read_metadata(image))
    monkeypatch.setattr(text_sources, "read_annotations", None)
    (tmp_path / names[0]).unlink()
    (tmp_path / f"{names[1]}.txt").write_text("A kite")
    assert [hit.image for hit in cutline.search(tmp_path, "kite", model=dual_encoder)] == [names[1]]
    assert [image.path.name for image in read_images] == [names[1]]


def test_outputs_say_what_matched(dual_encoder, tmp_path, capsys):
    name, _ = create_random_images(tmp_path, 2)
    (tmp_path / f"{name}.txt").write_text(caption := "<script>A kite</script>")
    arguments = ["search", str(tmp_path), "kite", "--model", dual_encoder.name]
    for options in (["--out", str(tmp_path / "hits.csv")], ["--out", str(tmp_path / "hits.html")], [], ["--json"]):
        assert main([*arguments, *options]) == 0
    line, json_output = capsys.readouterr().out.split("\n", 1)
    assert line.split("\t")[::2] == [name, f"caption: {caption}"]
    assert json.loads(json_output)[0]["matches"] == [{"field": "caption", "text": caption}]
    assert (tmp_path / "hits.csv").read_text().rstrip().endswith(f',"caption: {caption}",')
    page = BeautifulSoup((tmp_path / "hits.html").read_bytes(), "html.parser")
    assert caption in page.figcaption.text and not page.script
    assert not cutline.search(tmp_path, "caption", model=dual_encoder)  # hits.csv is not indexed.


@pytest.mark.skipif(not is_ocr_installed(), reason="the extra `ocr` is not installed")
def test_visible_text_is_found_from_the_first_ocr_run_on(dual_encoder, tmp_path):
    create_random_images(tmp_path, 1, seed=41)
    ImageDraw.Draw(sign := Image.new("RGB", (320, 96), "white")).text((20, 24), "Ferry tickets", "black", font_size=40)
    sign.save(tmp_path / "a.png")
    assert not cutline.search(tmp_path, "ferry", model=dual_encoder)
    assert cutline.search(tmp_path, model=dual_encoder, ocr=True).searched == 2
    (tmp_path / "a.png").rename(tmp_path / "b.png")
    library = cutline.Library(tmp_path, model=dual_encoder)
    assert find_matches(library, '"ferry tickets"') == {"b.png": "visible text: Ferry tickets"}


def test_a_caption_model_is_rejected(tmp_path):
    create_random_images(tmp_path, 1)
    with pytest.raises(CutlineError, match="`model` is a Model object, not a dual encoder"):
        cutline.search(tmp_path, "a kite", model=object.__new__(cutline.Model))
