"""Semantic metrics: their formulas, and end-to-end comparisons with transformers on tiny random models."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertModel, MPNetConfig, MPNetModel, SiglipConfig, SiglipModel

from cutline.api.score import semantic as semantic_scoring
from cutline.api.score.run import score
from cutline.errors import CutlineError
from cutline.metrics import semantic
from cutline.runtime.config import detect_runtime
from cutline.text.embedder import TextEmbedder

WORDS = ["<pad>", "<end>", "?", "a", "red", "blue", "square", "wall"]
MODEL_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
REFERENCES = {"red.png": ["a red square", "red wall"], "blue.png": ["a blue square"]}
CAPTIONS = {"red.png": "A red wall", "blue.png": "blue"}


def encode_text(text, length):
    return [*[WORDS.index(word) for word in text.lower().split()][: length - 1], 1]


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    torch.manual_seed(0)
    text_config = MODEL_SIZES | {
        "vocab_size": len(WORDS),
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    siglip = SiglipModel(SiglipConfig(text_config=text_config, vision_config=MODEL_SIZES | {"image_size": 32})).eval()
    bert = BertModel(BertConfig(**text_config, initializer_range=0.2)).eval()
    mpnet = MPNetModel(MPNetConfig(**text_config, initializer_range=0.2)).eval()
    tokenizer = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
    preprocessor_config = {"resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("CUTLINE_PRECISION", "fp32")
        for constant, network in (("DUAL_ENCODER_MODEL", siglip), ("SENTENCE_MODEL", bert), ("RETRIEVAL_MODEL", mpnet)):
            network.save_pretrained(directory := tmp_path_factory.mktemp("model"))
            tokenizer.save(str(directory / "tokenizer.json"))
            (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
            patch.setattr(semantic_scoring, constant, str(directory))
        yield siglip, bert, mpnet


@pytest.fixture
def image_directory(tmp_path):
    for color in ("red", "blue"):
        Image.new("RGB", (32, 32), color).save(tmp_path / f"{color}.png")
    return tmp_path


def test_formulas_give_known_values():
    candidates, references = np.array([[2.0, 0], [0, 1]]), [np.array([[3.0, 0], [0, 1]]), np.array([[0, -1.0]])]
    siglip_scores = semantic.compute_siglip_score(np.array([[0.6, 0.8], [0, -1]]), candidates)
    similarity = semantic.compute_sentence_similarity(candidates, references)
    assert siglip_scores == pytest.approx([2.5 * 0.75, 0])
    assert similarity == pytest.approx([0.5**0.5, -1])
    assert semantic.compute_ref_siglip_score(siglip_scores, candidates, references) == pytest.approx(
        [2 / (1 / 1.875 + 1), 0]
    )
    assert semantic.compute_meaning_score(siglip_scores, similarity) == pytest.approx([(1.875 + 0.5**0.5) / 2, -0.5])


def test_sentence_embeddings_match_transformers_at_any_length(networks):
    texts = ["a RED wall", "blue square " * 20, "", "a wall " * 200, "a red wall"]
    expected = [networks[1](torch.tensor([encode_text(text, 256)])).last_hidden_state[0].mean(0) for text in texts]
    actual = TextEmbedder(semantic_scoring.SENTENCE_MODEL, None, detect_runtime()).embed(texts)
    np.testing.assert_allclose(actual, torch.stack(expected).numpy(), atol=1e-4)


def test_mpnet_embeddings_match_transformers_at_any_length(networks):
    texts = ["a RED wall", "blue square a " * 9, "a wall red " * 200]
    # The id 1 ends a text in this vocabulary, but it is MPNet's padding id, so the embedder masks it.
    expected = []
    for text in texts:
        ids = torch.tensor([encode_text(text, 384)[:-1]])
        expected.append(networks[2](ids).last_hidden_state[0].mean(0))
    actual = TextEmbedder(semantic_scoring.RETRIEVAL_MODEL, None, detect_runtime()).embed(texts)
    np.testing.assert_allclose(actual, torch.stack(expected).numpy(), atol=2e-5)


def test_self_retrieval_counts_ties_as_misses_and_compares_systems_among_all_images(networks):
    references = {"1": ["a red square"], "2": ["blue wall", "a wall"], "3": ["a wall", "Blue wall"], "4": ["blue"]}
    captions = {"1": "A red square", "2": "blue wall", "3": "a wall", "4": "a red square"}
    scores = score(captions, references, against={"1": "blue", "4": "blue"}, metrics="self_retrieval")
    assert [scored.scores["self_retrieval"] for scored in scores.pictures] == [100, 0, 0, 0]
    assert (scores.self_retrieval, scores.against["self_retrieval"].score) == (25, 50)
    # Image 2 is the only paired image, but image 3 still ties with it.
    assert (
        score(captions, references, against={"2": "a wall"}, metrics="self_retrieval").against["self_retrieval"].score
        == 0
    )


def test_self_retrieval_in_batches_equals_the_full_matrix_in_less_memory(monkeypatch):
    monkeypatch.setattr(semantic, "_MAX_SIMILARITY_COUNT", 70_000)
    rng, image_count = np.random.default_rng(0), 1500
    references = rng.normal(size=(image_count, 1, 8))
    candidates = references[:, 0] + 0.3 * rng.normal(size=(image_count, 8))
    cosines = candidates @ (references[:, 0] / np.linalg.norm(references, axis=2)).T
    tracemalloc.start()
    actual = semantic.compute_self_retrieval(candidates, references, list(range(image_count)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual.tolist() == (cosines.argmax(axis=1) == np.arange(image_count)).tolist()
    assert 0.2 < actual.mean() < 0.95 and peak_bytes < image_count**2


def test_siglip_score_matches_the_cosine_from_transformers(networks, image_directory):
    ids = torch.tensor([(encode_text(text, 64) + [0] * 64)[:64] for text in CAPTIONS.values()])
    pixel_values = torch.tensor([[1.0, -1, -1], [-1, -1, 1]])[..., None, None].expand(2, 3, 32, 32)
    output = networks[0](input_ids=ids, pixel_values=pixel_values)
    expected = 250 * ((output.text_embeds * output.image_embeds).sum(1) + 0.15).clamp(min=0)
    scores = score(CAPTIONS, REFERENCES, metrics="siglip_score", images=image_directory)
    assert expected.any()
    assert [scored.scores["siglip_score"] for scored in scores.pictures] == pytest.approx(expected.tolist(), abs=0.1)


def test_semantic_metrics_have_intervals_and_comparisons_and_score_an_empty_caption_zero(networks, image_directory):
    names, out = semantic_scoring.SEMANTIC_METRICS, image_directory / "report.html"
    captions = {"red.png": "", "blue.png": "A blue square"}
    scores = score(captions, REFERENCES, against=CAPTIONS, metrics=names, images=image_directory, out=out)
    assert tuple(scores.intervals) == tuple(scores.against) == names
    assert scores.pictures[0].scores == dict.fromkeys(names, 0)
    assert scores.pictures[1].similarities == [[1, 1], [1, 1]]
    assert scores.sentence_similarity == pytest.approx(50)
    assert scores.meaning == pytest.approx((scores.siglip_score + 50) / 2)
    assert all(f"|{part}:" in scores.signature for part in ("kernel", "matcher", "sentences", "retrieval"))
    assert out.read_text(encoding="utf-8").count(">similarity<") == 2


def test_an_unreadable_image_is_reported_and_the_rest_are_scored(networks, image_directory):
    (image_directory / "red.png").write_text("not an image")
    scores = score(CAPTIONS, REFERENCES, metrics="meaning", images=image_directory)
    assert [(problem.kind, problem.where) for problem in scores.problems] == [("unreadable-picture", "red.png")]
    assert [scored.image for scored in scores.pictures] == ["blue.png"]
    with pytest.raises(CutlineError, match="`images`"):
        score(CAPTIONS, REFERENCES, metrics="meaning")
    assert score(CAPTIONS, REFERENCES, metrics="sentence_similarity").images == 2
