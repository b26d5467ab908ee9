import pytest
import torch

from cutline.errors import CutlineError
from cutline.runtime.hub import is_downloaded
from cutline.text.languages import Language, is_english, resolve_language
from cutline.text.translation import translator as translator_module
from cutline.text.translation.protected_spans import find_protected_spans
from tests.tiny_translators import install_stub_model, save_m2m, save_marian, translate_words


def load_translator(name, tag="de"):
    return translator_module.load_translator(name, resolve_language(tag), "cpu")


@pytest.mark.parametrize(
    ("tag", "expected_tag", "expected_name"),
    [("DE", "de", "German"), ("deu", "de", "German"), ("pt_br", "pt-BR", "Portuguese (Brazil)")],
)
def test_language_tags_are_normalized(tag, expected_tag, expected_name):
    assert (str(language := resolve_language(tag)), language.name) == (expected_tag, expected_name)


@pytest.mark.parametrize("tag", ["", "xx", "German", "und", "de-QQ", "de,fr", 'de"/>', "de@euro", "de.x", 7])
def test_unknown_language_is_rejected(tag):
    with pytest.raises(CutlineError, match="must be a language code"):
        resolve_language(tag)


def test_languages_match_by_script():
    assert Language.parse("zh-TW").matches(Language.parse("cmn_Hant"))
    assert not Language.parse("zh-TW").matches(Language.parse("zh"))
    assert is_english(["dog", "beach", "oak chair"]) and not is_english(["Hund", "Strand", "Stuhl", "Sofa"])


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("A blue Summer Breeze dress.", ["Summer Breeze dress", "Blue"], ["Summer Breeze"]),
        ("Red Wing boots. Red chair.", ["Red Wing boots", "Red chair"], ["Red Wing"]),
        ("A BILLY bookcase with an iPhone, a TV, a T-shirt and 2 A4 sheets.", [], ["BILLY", "iPhone", "A4"]),
        ('A sign says "Open. Come IN" in German.', [], ["Open. Come IN"]),
    ],
)
def test_names_codes_and_quotations_are_protected(text, fields, expected):
    assert [text[start:end] for start, end in find_protected_spans(text, fields)] == expected


@pytest.mark.parametrize("drops_placeholders", [False, True])
def test_names_survive_a_model_that_translates_or_drops_them(drops_placeholders, monkeypatch, tmp_path):
    def translate(text):
        assert ". " not in text.replace('"A red. A dog"', "")
        return translate_words(text.replace("Wing", "Flügel").replace("X1", "" if drops_placeholders else "X1"))

    translator = load_translator(install_stub_model(monkeypatch, tmp_path, translate))
    texts = ["A red Wing dog. A square.", 'A white "A red. A dog" square', ""]
    assert translator.translate_texts(texts, [["Wing"], [], []]) == [
        "Ein rotes Wing Hund. Ein Quadrat.",
        'Ein Weiß "A red. A dog" Quadrat',
        "",
    ]


def test_text_with_an_untranslatable_sentence_fails_as_a_whole(monkeypatch, tmp_path):
    translator = load_translator(install_stub_model(monkeypatch, tmp_path, lambda text: "Hund." * ("dog" in text)))
    assert translator.translate_texts(["A dog. A cat.", "A dog."]) == ["", "Hund."]


def record_generate_calls(translator, output_tokens):
    """A random network never ends its output, so its result is replaced with `output_tokens` after the first ones."""
    network, tokenizer, calls = translator.model.network, translator.model._tokenizer, []
    generate = network.generate

    def generate_and_record(**options):
        sequences = generate(**options)
        calls.append((options["input_ids"][0, 0].item(), sequences[0, 1].item()))
        prefix = sequences[:, : 2 if network.generation_config.forced_bos_token_id else 1]
        return torch.cat([prefix, torch.tensor([tokenizer.convert_tokens_to_ids(output_tokens)])], 1)

    network.generate = generate_and_record
    return tokenizer, calls


def test_marian_model_gets_its_target_token(tmp_path):
    directory = save_marian(tmp_path, target="zh", target_tokens=[">>cmn<<", ">>cmn_Hans<<", ">>cmn_Hant<<"])
    tokenizer, calls = record_generate_calls(translator := load_translator(directory, "zh-TW"), [*"▁Hund", "</s>"])
    assert translator.translate_texts(["A dog"]) == ["Hund"]
    assert calls[0][0] == tokenizer.convert_tokens_to_ids(">>cmn_Hant<<")
    assert translator.translate_texts(["dog " * 200]) == [""]


def test_m2m_model_is_forced_to_start_with_its_target_token(tmp_path):
    tokenizer, calls = record_generate_calls(
        translator := load_translator(save_m2m(tmp_path), "ja"), [*"▁Hund", "</s>"]
    )
    assert translator.translate_texts(["A dog"]) == ["Hund"]
    assert calls == [(tokenizer.get_lang_id("en"), tokenizer.get_lang_id("ja"))]


def test_translator_for_another_language_pair_is_rejected(tmp_path, tiny_resnet):
    with pytest.raises(CutlineError, match=r"does not translate into French \(fr\)\. It supports de\."):
        load_translator(save_marian(tmp_path / "en-de"), "fr")
    with pytest.raises(CutlineError, match="translates from French"):
        load_translator(save_marian(tmp_path / "fr-de", source="opus-mt-fr"))
    with pytest.raises(CutlineError, match="is a resnet model"):
        load_translator(tiny_resnet)


def test_pytorch_weights_cannot_contain_other_objects(tmp_path):
    torch.save({"weight": Language("de")}, save_marian(tmp_path) / "pytorch_model.bin")
    with pytest.raises(CutlineError, match="cannot be opened"):
        load_translator(tmp_path)


@pytest.mark.skipif(not is_downloaded("google-t5/t5-small", None), reason="google-t5/t5-small is not downloaded")
def test_t5_translates_into_german_and_keeps_names():
    translator = load_translator("google-t5/t5-small")
    (text,) = translator.translate_texts(["A woman wears a blue Summer Breeze dress."], [["Summer Breeze"]])
    assert "Eine Frau" in text and "Summer Breeze" in text
    with pytest.raises(CutlineError, match="It supports de, fr, ro"):
        load_translator("google-t5/t5-small", "ja")
