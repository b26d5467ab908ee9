import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from cutline.generation.beam_search import run_beam_search
from cutline.generation.config import DecodingConfig
from cutline.generation.logits_processors import NoRepeatNGram, RestrictFirstToken, SuppressTokens
from cutline.generation.smolvlm import SingleSentenceConstraint
from cutline.models.config import TransformerConfig
from cutline.models.transformer import TransformerDecoder
from cutline.vision.features import FeatureBatch
from cutline.vision.store import ImageFeatures

VOCAB_SIZE = 4
CONFIG = DecodingConfig(beam=3, length_penalty=0.7, max_tokens=8)
IMAGES = [
    ImageFeatures("", rng.standard_normal((4, 8), np.float32), rng.standard_normal(8, np.float32))
    for rng in map(np.random.default_rng, range(12))
]
FULL_BATCH, SINGLE_BATCH = FeatureBatch.from_features(IMAGES), FeatureBatch.from_features(IMAGES[:1])


@pytest.fixture(scope="module")
def decoder():
    """A random decoder whose captions vary in length, so that images leave the batch at different steps."""
    torch.manual_seed(5)
    decoder = TransformerDecoder(TransformerConfig(width=16, layers=2, heads=2, hidden=16), VOCAB_SIZE, 4, 8)
    for name, tensor in (*decoder.named_parameters(), ("meanings", decoder.meanings)):
        if tensor.ndim > 1 and name != "words":
            tensor.data.normal_(std=0.5)
    decoder.words.data *= 2
    return decoder.eval().requires_grad_(False)


def compute_uncached_log_probs(decoder, image, tokens):
    """Return the next-token log-probabilities after each prefix of `tokens`, from one teacher-forced pass."""
    return decoder(FeatureBatch.from_features([image]), torch.tensor([[0, *tokens]])).logits[0].log_softmax(-1)


def compute_reference_score(decoder, image, tokens, length_penalty=CONFIG.length_penalty):
    return (
        compute_uncached_log_probs(decoder, image, tokens)[range(len(tokens)), tokens].sum().item()
        / len(tokens) ** length_penalty
    )


def test_cached_scores_equal_uncached_scores(decoder):
    results = run_beam_search(decoder, FULL_BATCH, CONFIG)
    assert len({len(hypothesis.tokens) for hypotheses in results for hypothesis in hypotheses}) > 3
    for image, hypotheses in zip(IMAGES, results, strict=True):
        for hypothesis in hypotheses:
            tokens = hypothesis.tokens + [0] * hypothesis.is_finished
            assert hypothesis.score == pytest.approx(compute_reference_score(decoder, image, tokens), abs=1e-4)
            assert np.exp(hypothesis.log_probability) == pytest.approx(
                np.exp(compute_reference_score(decoder, image, tokens, 1)), abs=1e-4
            )


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_batched_equals_single(decoder, temperature):
    config = replace(CONFIG, temperature=temperature)
    batched = run_beam_search(decoder, FULL_BATCH, config, seeds=range(12))
    single = [
        run_beam_search(decoder, FeatureBatch.from_features([image]), config, seeds=[seed])[0]
        for seed, image in enumerate(IMAGES)
    ]
    assert [hypotheses[0].tokens for hypotheses in batched] == [hypotheses[0].tokens for hypotheses in single]


def test_wide_beam_equals_exhaustive_search(decoder):
    all_sequences = [
        list(tokens) for length in range(3) for tokens in itertools.product(range(1, VOCAB_SIZE), repeat=length)
    ]
    for image, hypotheses in zip(
        IMAGES, run_beam_search(decoder, FULL_BATCH, replace(CONFIG, beam=64, max_tokens=3)), strict=True
    ):
        ranked = sorted(all_sequences, key=lambda tokens: -compute_reference_score(decoder, image, [*tokens, 0]))
        assert [hypothesis.tokens for hypothesis in hypotheses if hypothesis.is_finished] == ranked


def test_samples_follow_temperature_scaled_distribution(decoder):
    config = DecodingConfig(beam=1, temperature=2.0, max_tokens=1)
    results = run_beam_search(decoder, FeatureBatch.from_features(IMAGES[:1] * 2000), config, seeds=range(2000))
    counts = Counter([*hypotheses[0].tokens, 0][0] for hypotheses in results)
    expected = (compute_uncached_log_probs(decoder, IMAGES[0], [])[0] / 2).softmax(-1)
    assert [counts[word] / 2000 for word in range(VOCAB_SIZE)] == pytest.approx(expected.tolist(), abs=0.03)


def test_no_repeat_ngram_prevents_repeated_bigrams(decoder):
    def detect_repeats(logits_processors):
        results = run_beam_search(decoder, FULL_BATCH, CONFIG, [SuppressTokens([0]), *logits_processors])
        return [len(set(itertools.pairwise(hypotheses[0].tokens))) < 7 for hypotheses in results]

    assert any(detect_repeats([]))
    assert not any(detect_repeats([NoRepeatNGram(2)]))


def test_search_returns_hypothesis_when_all_tokens_are_suppressed(decoder):
    (hypotheses,) = run_beam_search(decoder, SINGLE_BATCH, CONFIG, [SuppressTokens(range(VOCAB_SIZE))])
    assert -np.inf < hypotheses[0].log_probability <= 0


def test_sentence_constraint_limits_first_token_and_ends_at_first_terminator():
    constraint = SingleSentenceConstraint(terminator_ids=[4], abbreviation_ids=[3], eos_token_id=0)

    def get_allowed_tokens(*tokens):
        log_probs = torch.full((1, 1, 5), -1.0)
        for processor in (RestrictFirstToken([1, 2]), constraint):
            processor(torch.tensor([[tokens]], dtype=torch.long), log_probs)
        return log_probs[0, 0].isfinite().nonzero()[:, 0].tolist()

    assert get_allowed_tokens() == [1, 2]
    assert get_allowed_tokens(1, 2) == [1, 2, 3, 4]
    assert get_allowed_tokens(1, 2, 4) == [0]
    assert get_allowed_tokens(1, 3, 4) == [0, 1, 2, 3, 4]
