import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cutline.retrieval.fusion import score_texts
from cutline.retrieval.query import TextQuery
from cutline.retrieval.terms import parse_terms
from cutline.retrieval.text_index import NAME_FIELD, ImageText, TextIndex
from cutline.storage.cache import get_cache_directory

TEXTS = {
    "bernard": ["Uncle Bernard\u2019s boat, Zürich"],
    "reversed": ["Bernard and his uncle"],
    "split": ["my uncle", "Bernard"],
    "operators": ["NEAR the door OR NOT: tokens"],
    "tokyo": ["東京の夜景"],
    "hindi": ["दिल्ली का किला"],
    "puppies": ["Two puppies with a box"],
    "ids": ["UncleFester2019/IMG_0042-3bed45a7c1.jpg"],
}
NAMES = list(TEXTS)


def sync_texts(index, texts):
    """Index one source for each image, and return the names that had to be read."""
    names, read_names = list(texts), []

    def read_sources(indices):
        for name in (names[row] for row in indices):
            read_names.append(name)
            yield [(name, [ImageText(NAME_FIELD if name == "ids" else "caption", text) for text in texts[name]])]

    index.sync_sources("file", [hash((name, *texts[name])) for name in names], read_sources)
    return read_names


def find_complete_matches(index, query):
    coverage = score_texts(index, TextQuery.parse(query, (), ()), NAMES).coverage
    return {NAMES[row] for row in np.flatnonzero(coverage == 1)}


@pytest.fixture(scope="module")
def text_index(private_cache):
    sync_texts(index := TextIndex("module"), TEXTS)
    return index


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("a photo of uncle BERNARD", {"bernard", "reversed", "split"}),
        ('"uncle bernard"', {"bernard"}),
        ("„Uncle Bernard“", {"bernard"}),
        ("zurich", {"bernard"}),
        ("Zu\u0308rich,boats", {"bernard"}),
        ("puppy boxes", {"puppies"}),
        ('"puppy"', set()),
        ("東京", {"tokyo"}),
        ("京東", set()),
        ("किला", {"hindi"}),
        ("काला", set()),
        ("fester 2019", {"ids"}),
        ("unclefester", {"ids"}),
        ("img0042", {"ids"}),
        ("bed", set()),
        ("NEAR(door tokens)", set()),
        ("tokens: door*", {"operators"}),
        ("boat OR puppies", set()),
        ("bern*", set()),
        ('"door, or not"', {"operators"}),
    ],
)
def test_matching(text_index, query, expected):
    assert find_complete_matches(text_index, query) == expected


@given(st.text(st.sampled_from("\"'*^:(){}+-\0\udc80¶ ANDa1") | st.characters(), min_size=1).filter(str.strip))
def test_any_text_is_found_by_itself_and_is_never_query_syntax(text):
    sync_texts(index := TextIndex("property"), {"bernard": [text], "tokyo": ["other"]})
    assert all(0 in index.find_images(term, NAMES) for term in parse_terms(text))
    assert not np.isnan(score_texts(index, TextQuery.parse(text, (), ()), NAMES).bonuses).any()


@pytest.mark.parametrize(
    ("query", "phrases", "negated"),
    [
        ('"doctors without borders", not tents', ("doctors without borders",), ("tents",)),
        ('a 24" x 36" frame', (), ()),
        ('a sign without "stop"', (), ('"stop"',)),
        ('She said "hello" to us. ' * 9, (), ()),
    ],
)
def test_quoted_phrases(query, phrases, negated):
    parsed = TextQuery.parse(query, (), ())
    assert (parsed.phrases, parsed.not_) == (phrases, negated)


def test_adjacent_words_outrank_scattered_ones(text_index):
    bonuses = score_texts(text_index, TextQuery("uncle bernard"), NAMES).bonuses
    assert bonuses[0] > bonuses[1] == bonuses[2] > bonuses[3:].max()


def test_a_long_text_is_shown_as_an_excerpt():
    sync_texts(index := TextIndex("excerpt"), {"page": ["lorem ipsum\n" * 200 + "invoice 4711 " + "dolor " * 200]})
    (match,) = index.find_matches("page", parse_terms("4711"))
    assert "invoice 4711" in match.text and len(match.text) < 125 and match.text[0] == match.text[-1] == "…"


def test_only_changed_sources_are_read_and_a_damaged_index_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    index = TextIndex("saved")
    assert sync_texts(index, TEXTS) == NAMES
    index.save()
    changed_texts = {name: texts for name, texts in TEXTS.items() if name != "split"} | {"bernard": ["Aunt Mabel"]}
    index = TextIndex("saved")
    assert sync_texts(index, changed_texts) == ["bernard"]
    assert find_complete_matches(index, "bernard") == {"reversed"}
    assert find_complete_matches(index, "mabel") == {"bernard"}
    (path,) = get_cache_directory("text-index").iterdir()
    path.write_bytes(path.read_bytes().replace(b"Bernard", b"Barnerd"))
    assert sync_texts(TextIndex("saved"), TEXTS) == NAMES
