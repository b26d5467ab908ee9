"""`caption --auto-keywords`: the vocabulary, its scores, and the keywords of real photos."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cutline.annotators import auto_keywords
from cutline.annotators.base import AnnotationOptions
from cutline.annotators.registry import AnnotatorSet
from cutline.datasets.sample import Sample
from cutline.media.images import PictureError
from cutline.metrics.chair import get_coco_classes
from cutline.outputs.fields import KEYWORDS
from cutline.runtime.config import detect_runtime
from cutline.runtime.executor import IN_PROCESS
from cutline.vision.concepts import scoring
from cutline.vision.concepts.embeddings import EMBEDDINGS_PATH, load_embeddings, save_embeddings
from cutline.vision.concepts.vocabulary import load_vocabulary, parse_vocabulary
from cutline.vision.detector import Detections

EXAMPLES = Path(__file__).parents[2] / "examples"
CONCEPTS = parse_vocabulary("""
[object]
-wall
dog: pug, beagle
couch/sofa, TV=television, umbrella
[scene]
beach, kitchen
""")
PHRASES = [phrase for concept in CONCEPTS for phrase in concept.phrases]


def embed(**similarities):
    """Return a unit vector with these similarities to the phrases, each of which is one axis."""
    vector = np.array([similarities.get(phrase, 0.0) for phrase in PHRASES])
    return np.append(vector, np.sqrt(1 - vector @ vector))


@pytest.fixture
def select(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "EMBEDDINGS_PATH", tmp_path / "embeddings.safetensors")
    save_embeddings(scoring.EMBEDDINGS_PATH, PHRASES, np.eye(len(PHRASES), len(PHRASES) + 1, dtype=np.float32))
    scorer = scoring.ConceptScorer(CONCEPTS, None)

    def select_keywords(pooled, cells=(), detected_classes=()):
        scores = scorer.score_embeddings(pooled, np.array([*cells, embed(wall=0.1), embed(wall=0.1)]))
        return auto_keywords.select_keywords(CONCEPTS, scores, detected_classes)

    return select_keywords


def test_kinds_and_synonyms_add_up_and_only_a_certain_kind_is_listed(select):
    assert select(embed(pug=0.12, beagle=0.12)) == ["dog"]
    assert select(embed(pug=0.12, beagle=0.1)) == ["dog", "pug"]
    assert select(embed(couch=0.12, sofa=0.12, umbrella=0.12)) == ["couch"]


def test_a_scene_must_match_well_and_not_merely_best(select):
    assert select(embed(wall=0.1, beach=0.08)) == []
    assert select(embed(wall=0.1, beach=0.12), [embed(wall=0.1, kitchen=0.2)] * 2) == ["beach"]


def test_a_small_object_needs_two_cells_or_one_cell_and_a_detection(select):
    wall, cell = embed(wall=0.1), embed(television=0.1)
    assert select(wall, [cell, cell]) == ["TV"]
    assert select(wall, [cell]) == []
    assert select(wall, [cell], ["tv", "umbrella"]) == ["TV"]


def test_the_vocabulary_has_distinct_keywords_current_embeddings_and_the_detectors_classes():
    concepts = load_vocabulary()
    names = [concept.name for concept in concepts if not concept.is_background]
    assert len({name.casefold() for name in names}) == len(names) > 2000
    assert {auto_keywords.CONCEPTS_BY_DETECTOR_CLASS.get(name, name) for name in get_coco_classes()} <= set(names)
    embeddings = load_embeddings(EMBEDDINGS_PATH, [phrase for concept in concepts for phrase in concept.phrases])
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=0.01)
    with pytest.raises(ValueError, match="out of date"):
        load_embeddings(EMBEDDINGS_PATH, ["an unknown phrase"])


def test_the_default_model_names_the_subject_after_the_listed_keywords(tmp_path, monkeypatch):
    class UmbrellaDetector:
        key = "umbrella"

        def detect(self, images):
            return (Detections(("umbrella",), np.ones(1), np.ones((1, 4))) for _ in images)

    class ListAnnotator(auto_keywords.KeywordAnnotator):
        def __init__(self, words, model, runtime):
            self.words, self.fingerprint = words, "list"

        def annotate(self, samples, executor):
            return ([tuple(self.words)] for _ in samples)

    monkeypatch.setattr(auto_keywords, "Detector", lambda **options: UmbrellaDetector())
    monkeypatch.setattr(auto_keywords, "KeywordAnnotator", ListAnnotator)
    annotators = AnnotatorSet(AnnotationOptions(auto_keywords=True, keywords=["Cup"]), None, detect_runtime())
    images = [
        EXAMPLES / "cat.jpg",
        EXAMPLES / "coffee.jpg",
        Image.new("RGB", (64, 64), "blue"),
        tmp_path / "absent.jpg",
    ]
    *rows, error = annotators.annotate([Sample(i, str(i), image) for i, image in enumerate(images)], IN_PROCESS)
    cat, coffee, blank = (row[KEYWORDS] for row in rows)
    assert cat[:2] == ("Cup", "cat") and "coffee" in coffee and not {"cup", "umbrella", "cat"} & set(coffee)
    assert blank == ("Cup",) and isinstance(error, PictureError)
