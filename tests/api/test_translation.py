"""The option `language` in `caption`, `evaluate`, `serve` and `train`, with a word-by-word translator."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import cutline
from cutline import CutlineError
from cutline.annotators.base import AnnotationOptions
from cutline.annotators.registry import ANNOTATORS
from cutline.annotators.translation import KeywordTranslator
from cutline.api.options import GenerationOptions
from cutline.api.train.examples import Teacher, create_examples
from cutline.cli.main import main
from cutline.datasets.read import read_dataset
from cutline.media.metadata.xmp import DESCRIPTION, XmpPacket
from cutline.outputs.fields import KEYWORDS
from cutline.training.recipe import load_job
from tests import tiny
from tests.chat_server import start_chat_server
from tests.serving import start_server
from tests.stub_annotators import WordAnnotator, register_stubs, save_color_images
from tests.tiny_translators import install_stub_model, translate_words


@pytest.fixture
def translator(tmp_path, monkeypatch):
    return install_stub_model(monkeypatch, tmp_path / "translator")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    register_stubs(monkeypatch)
    return save_color_images(tmp_path / "photos")


def test_captions_and_keywords_are_translated_but_names_and_templates_are_not(photos, translator):
    table = tiny.write_table(photos / "table.csv", [("image", "Title"), ("red.jpg", "Plan A")])
    options = {"prompt": "A red {Title} square.", "template": "red {Title}: {caption}", "model": "stub:any"}
    (row,) = cutline.caption(table, language="DE", translator=translator, **options)
    assert (row.caption, row.language) == ("red Plan A: Ein rotes Plan A Quadrat.", "de")
    assert row.keywords == ("Quadrat", "rotes paint")


@pytest.mark.parametrize(("auto_keywords", "expected"), [(False, ("square", "dog")), (True, ("Quadrat", "dog"))])
def test_a_keyword_list_in_another_language_is_not_translated(auto_keywords, expected, photos, translator, monkeypatch):
    monkeypatch.delitem(ANNOTATORS, "auto_keywords")
    monkeypatch.setattr(WordAnnotator, "words", ["dog", "ljud", "kök"], raising=False)  # Swedish
    monkeypatch.setattr(WordAnnotator, "get_values", lambda self, color: (("square", "dog"), "", []))
    options = {"language": "sv", "translator": translator, "auto_keywords": auto_keywords}
    assert cutline.caption(photos / "red.jpg", model="stub:any", **options)[0].keywords == expected


def test_a_draft_is_current_only_in_its_language(photos, translator):
    def read_description():
        packet = XmpPacket((photos / "red.jpg.xmp").read_bytes())
        return packet.get_values(DESCRIPTION)[0], packet.get_translations(DESCRIPTION)

    command = ["caption", str(photos), "--model", "stub:any", "--write", "xmp"]
    assert main([*command, "--language", "de", "--translator", translator]) == 0
    assert read_description() == ("Ein Quadrat.", {"de": "Ein Quadrat."})
    assert cutline.caption(photos, model="stub:any", write="xmp", language="de", translator=translator).earlier == 3
    assert main(command) == 0
    assert read_description() == ("A square.", {})


def test_a_caption_that_cannot_be_translated_fails(photos, monkeypatch, tmp_path):
    translator = install_stub_model(monkeypatch, tmp_path / "translator", lambda text: "")
    (row,) = cutline.caption(photos / "red.jpg", model="stub:any", language="de", translator=translator)
    assert not row.caption and "could not be translated into German" in row.error
    with pytest.raises(CutlineError, match="`translator` needs `language`"):
        cutline.caption(photos, model="stub:any", translator=translator)


def test_a_server_model_is_asked_in_the_language_unless_a_translator_is_named(squares_table, translator):
    with start_chat_server() as server:
        model, image = cutline.load("openai:vision", base_url=server.url), squares_table.parent / "001.png"
        assert model.caption(image, language="pt_BR", prompt="Describe it.")[0].language == "pt-BR"
        assert server.requests[0].prompt.startswith("Describe it.\nWrite your reply in Portuguese (Brazil).")
        model.caption(image, language="de", translator=translator, prompt="Describe it.")
        assert server.requests[-1].prompt == "Describe it."


def test_keyword_candidates_are_selected_by_meaning():
    candidates = {"chair": ["Vorsitz", "chair", "Stuhl"], "BILLY shelf": ["Regal"], "laptop": ["Laptop", "Rechner"]}
    vectors = {"chair": [1, 0], "Stuhl": [0.8, 0.6], "laptop": [0, 1], "Laptop": [0, 1]}
    translator = SimpleNamespace(
        language="de", fingerprint="", list_keyword_translations=lambda k: map(candidates.get, k)
    )
    keyword_translator = KeywordTranslator(translator, None)
    embedder = SimpleNamespace(embed_texts=lambda texts: np.array([vectors.get(text, [0, 0]) for text in texts], float))
    keyword_translator._model = SimpleNamespace(embedder=embedder)
    (row,) = keyword_translator.translate_rows([{KEYWORDS: tuple(candidates)}])
    assert row[KEYWORDS] == ("Stuhl", "BILLY shelf", "Laptop")


def test_the_server_drafts_in_its_language_and_a_request_may_choose_another(photos, translator, monkeypatch):
    monkeypatch.setattr("cutline.server.services.search.SearchService._update_index", lambda self: None)
    options = {"generation": GenerationOptions(language="de", translator=translator)}
    with start_server(photos, model="stub:any", annotation=AnnotationOptions(keywords=["x"]), **options) as client:
        assert client.wait_for_tasks().get_rows()["red.jpg"]["text"] == "Ein Quadrat."

        def post_image(**query):
            return client.post("/api/caption", params=query, content=(photos / "red.jpg").read_bytes())

        rows = post_image().json(), post_image(language="en").json()
        assert [(row["caption"], row["keywords"][0]) for row in rows] == [
            ("Ein Quadrat.", "Quadrat"),
            ("A square.", "square"),
        ]
        assert post_image(language="xx").status_code == 400
        assert post_image(translator=translator).status_code in (400, 422)


@pytest.mark.parametrize("scores", [(50, 60), (60, 50)])
def test_a_teacher_is_rescored_only_if_that_raises_its_validation_score(
    scores, squares_table, trained_directory, tiny_settings, monkeypatch
):
    monkeypatch.setattr("cutline.api.train.examples.compute_corpus_cider", Mock(side_effect=scores))
    teacher = Teacher(model := cutline.load(trained_directory), GenerationOptions())
    examples = create_examples(read_dataset(squares_table).samples, {})
    teacher.select_rescoring(load_job("fast", tiny_settings, model.runtime), examples)
    assert bool(teacher._generator.rescorers) == (scores[1] > scores[0])


def test_a_language_mismatch_fails_before_the_backend_is_loaded(
    squares_table, trained_directory, tmp_path, monkeypatch, capsys
):
    model = shutil.copytree(trained_directory, tmp_path / "german")
    manifest = json.loads((model / "cutline.json").read_text())
    manifest["training"]["language"] = "de"
    (model / "cutline.json").write_text(json.dumps(manifest))
    monkeypatch.setattr("cutline.backends.registry.ResolvedModel.load_backend", load_backend := Mock())
    monkeypatch.setattr("cutline.api.preload.preload_session", Mock())
    for command in (["caption"], ["caption", "--split", "val"], ["evaluate"]):
        assert main([*command, str(squares_table), "--model", str(model), "--language", "fr"])
        assert "trained on captions in German" in capsys.readouterr().err
    assert not load_backend.called


def test_a_teachers_captions_are_translated_and_a_students_are_not(
    squares_table, trained_directory, tiny_settings, translator, tmp_path
):
    header, *rows = tiny.read_table(squares_table)
    directory = shutil.copytree(squares_table.parent, tmp_path / "data")
    table = tiny.write_table(directory / "de.csv", [header, *((n, translate_words(t), s) for n, t, s in rows)])
    options = {"language": "de", "translator": translator}
    assert cutline.evaluate(table, model=trained_directory, metrics="bleu_4", **options).bleu_4 == pytest.approx(100)

    options |= {"limit": 8, "set": tiny_settings | {"training.epochs": 1}}
    student = cutline.train(table, tmp_path / "student", teacher=trained_directory, **options)
    assert "square" not in str(student.backend.search_tokenizer.get_vocab())
    assert student.caption(directory / "001.png", language="de-AT")[0].language == "de-AT"  # Loads no translator.
    with pytest.raises(CutlineError, match="trained on captions in German"):
        student.caption(directory / "001.png", language="fr")
