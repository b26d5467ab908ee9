import numpy as np
import pytest

from cutline import CutlineError
from cutline.generation.rescoring.base import Candidates
from cutline.generation.rescoring.fluency import FluencyRescorer
from cutline.runtime.config import detect_runtime
from cutline.text.language_model import LanguageModel
from cutline.text.language_model_files import LanguageModelFiles
from tests.tiny_language import WORDS, compute_reference_scores, save_language_model


def load_model(name):
    return LanguageModel(LanguageModelFiles.from_name(str(name)), detect_runtime()).cast_weights()


def create_batch(*groups):
    return [Candidates(None, None, texts, [0.0] * len(texts)) for texts in groups]


def generate_sentences(rng, count):
    return [" ".join(rng.choice(WORDS.split()[:-2], rng.integers(1, 12))) for _ in range(count)]


@pytest.fixture
def fp32_precision(monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "mobilebert", "gpt2", "llama"])
def test_batched_scores_equal_reference_scores(model_type, fp32_precision, tmp_path):
    model = load_model(save_language_model(tmp_path, model_type))
    texts = generate_sentences(np.random.default_rng(0), 7)
    first, second = FluencyRescorer(model).score(create_batch(texts[:3], [*texts[3:], texts[0]]))
    assert first + second == pytest.approx(
        compute_reference_scores(tmp_path, [*texts, texts[0]], model.is_masked), abs=1e-4
    )
    assert np.std(first + second) > 0.01


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
@pytest.mark.parametrize("weight", [0.05, 1.0])
def test_pruning_scores_fewer_terms_and_selects_same_captions(
    model_type, weight, fp32_precision, tmp_path, monkeypatch
):
    model, rng, scored_examples = load_model(save_language_model(tmp_path, model_type)), np.random.default_rng(1), []
    batch = create_batch(*(generate_sentences(rng, 6) for _ in range(30)))
    totals = 3 * weight * rng.normal(size=(30, 6))
    compute_losses = model.compute_token_losses
    monkeypatch.setattr(
        model, "compute_token_losses", lambda examples: scored_examples.extend(examples) or compute_losses(examples)
    )
    expected = (totals + weight * np.array(FluencyRescorer(model).score(batch))).argmax(1)
    unpruned_count = len(scored_examples)
    assert (
        FluencyRescorer(model).select_best(batch, totals.tolist(), weight)
        == expected.tolist()
        != totals.argmax(1).tolist()
    )
    assert len(scored_examples) - unpruned_count < 0.8 * unpruned_count


def test_special_token_long_and_empty_texts_are_handled(fp32_precision, tmp_path):
    model = load_model(save_language_model(tmp_path, "bert"))
    assert 3 not in model.encode(["a [MASK] dog"])[0].tokens
    assert model.encode(["a dog ."]) == model.encode(["a  dog."])
    ((long_score, empty_score),) = FluencyRescorer(model).score(create_batch(["a red dog " * 500, " "]))
    assert empty_score == -np.inf < long_score < 0


def test_model_without_language_modeling_head_is_rejected(tmp_path):
    with pytest.raises(CutlineError, match="does not predict words"):
        load_model(save_language_model(tmp_path, "bert", "AutoModel"))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_default_models_prefer_grammatical_text_and_match_reference_scores(name):
    model, texts = load_model(name), ["A dog runs on the beach.", "A dog run on beach the."]
    (scores,) = FluencyRescorer(model).score(create_batch(texts))
    assert scores == pytest.approx(
        compute_reference_scores(model.files.base.fetch_model(), texts, model.is_masked), abs=0.1
    )
    assert scores[0] > scores[1] + 1
