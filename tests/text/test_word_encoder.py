import numpy as np
import torch

from cutline.runtime.config import detect_runtime
from cutline.runtime.hub import ModelRepository
from cutline.text import word_encoder
from cutline.text.embedder import TextEmbedder
from cutline.text.vocabulary import VocabularyConfig, get_token_words, train_tokenizer

TEXTS = ["A red square on white.", "Two green cats sleep beside a yellow lighthouse at dusk in winter."]


def test_vocabulary_embeddings_equal_the_text_encoders_if_every_position_is_computed(tiny_siglip, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    tokenizer, runtime = train_tokenizer(TEXTS, VocabularyConfig(kind="words", min_count=1)), detect_runtime()
    words, repository = get_token_words(tokenizer), ModelRepository.resolve(str(tiny_siglip))
    embeddings = word_encoder.embed_vocabulary(tokenizer, range(len(words)), repository, 64, runtime)
    is_word = np.array(list(map(bool, words)))
    expected = TextEmbedder(str(tiny_siglip), None, runtime).embed(list(filter(None, words)))
    np.testing.assert_allclose(embeddings[is_word], expected, atol=0.005)
    assert not embeddings[~is_word].any()


@torch.inference_mode()
def test_interpolation_recovers_the_positions_that_are_not_computed(tiny_siglip, monkeypatch):
    monkeypatch.setattr(word_encoder, "_POSITION_COUNT", 3)
    network = TextEmbedder(str(tiny_siglip), None, detect_runtime()).build_network()
    network.positions[2:7] = network.positions[1]  # The padding then has two distinct states, and the word a third.
    torch.manual_seed(0)
    inputs = torch.zeros(40, 8, 64)
    inputs[:, 0], inputs[30:, 4] = torch.randn(40, 64), torch.randn(10, 64)  # The last words have a further token.
    encoder, expected = word_encoder.InterpolatingWordEncoder(network, inputs[:8]), network(inputs)[0]
    for rows in (slice(8, 30), slice(30, 40)):
        error = (encoder.encode(inputs[rows]) - expected[rows]).norm()
        assert error < 0.01 * (expected[rows] - expected[rows].mean(0)).norm()
