from itertools import product

import pytest
import torch

import cutline
from cutline.configs import parse_config
from cutline.errors import CutlineError
from cutline.models import recurrent, stepwise
from cutline.models.base import BaseCaptionDecoder
from cutline.models.config import get_decoder_config_type
from cutline.models.decoder import BeamKVCache, Forced, Packing
from cutline.models.recurrent import RecurrentDecoder
from cutline.models.registry import build_decoder
from cutline.training.tasks.captioning.losses import compute_coverage_loss
from cutline.vision.features import FeatureBatch

REGULARIZATION = {"feature_dropout": 0.1, "cell_dropout": 0.25, "word_dropout": 0.1, "blending": 0.1}
RECURRENT = {"width": 32, "embedding": 32, "attention_width": 8, "dropout": 0.1, "gist": False, **REGULARIZATION}
TRANSFORMER = {"kind": "transformer", "width": 32, "hidden": 32, "layers": 2, "heads": 2, **REGULARIZATION}
ENCODER_DECODER = {**TRANSFORMER, "encoder_layers": 1, "word_matching": False, "gist": False}
DECODERS = {
    "fast": TRANSFORMER,
    "by-pixel": {**ENCODER_DECODER, "positions": "sinusoidal"},
    "by-channel": {**ENCODER_DECODER, "positions": "none", "channels": 6},
    "channel-embeddings": {**ENCODER_DECODER, "channels": 6, "channel_embeddings": True, "null_token": False},
    **{kind: {**RECURRENT, "kind": kind, "attention": "none", "layers": 2} for kind in ("lstm", "gru", "rnn")},
    "soft": {**RECURRENT, "kind": "lstm", "attention": "soft"},
    "hard": {**RECURRENT, "kind": "lstm", "attention": "hard"},
}


def create_decoder(table):
    torch.manual_seed(0)
    return build_decoder(parse_config(get_decoder_config_type(table), table, "test"), 5, 4, 8)


def create_features(count=2):
    torch.manual_seed(1)
    mask = torch.ones(count, 4, dtype=torch.bool)
    return FeatureBatch(torch.randn(count, 4, 8), mask, torch.randn(count, 8), torch.rand(count, 4, 4))


@pytest.mark.parametrize("name", DECODERS)
def test_builtin_decoder_passes_checks(name):
    cutline.check_decoder(DECODERS[name])


def augment_ignoring_mask(self, features, min_tokens=1, augment_features=BaseCaptionDecoder.augment_features):
    return augment_features(self, features._replace(mask=torch.ones_like(features.mask)), min_tokens)


def zero_features_in_training(self, values):
    return values * (not self.training)


def embed_with_unsaved_state(self, tokens, embed=BaseCaptionDecoder.embed):
    self.call_count = getattr(self, "call_count", 0) + self.training  # Not saved in checkpoints.
    return embed(self, tokens) + 0.01 * self.call_count


@pytest.mark.parametrize(
    ("name", "owner", "method", "fault", "check"),
    [
        ("soft", stepwise._State, "reorder", lambda *_: None, "cached equals uncached"),
        ("fast", BeamKVCache, "reorder", lambda *_: None, "cached equals uncached"),
        ("soft", BaseCaptionDecoder, "augment_features", augment_ignoring_mask, "batched equals single"),
        ("soft", BaseCaptionDecoder, "embed", embed_with_unsaved_state, "resumed equals uninterrupted"),
        ("soft", BaseCaptionDecoder, "standardize_features", zero_features_in_training, "it learns"),
    ],
)
def test_checks_detect_injected_fault(monkeypatch, name, owner, method, fault, check):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(CutlineError, match=check):
        cutline.check_decoder(DECODERS[name])


def test_packing_distinguishes_captions_from_padding():
    packing = Packing.of(torch.tensor([[0, 1, 2, 0, 3, 0, 0]]))
    assert [tensor[0].int().tolist() for tensor in packing] == [
        [1, 2, 0, 3, 0, 0, 0],
        [1, 1, 1, 1, 1, 0, 0],
        [0, 0, 0, 1, 1, 0, 0],
        [0, 1, 2, 0, 1, 0, 0],
    ]


def test_coverage_loss_is_per_caption_over_all_heads_and_ignores_padding():
    torch.manual_seed(0)
    attention = torch.rand(1, 2, 3, 7, 5)
    output = Forced(torch.empty(0), attention, torch.tensor([[True, True, True, True, False]]))
    expected = torch.stack([(1 - attention[..., words, :4].sum(3)) ** 2 for words in (slice(0, 3), slice(3, 5))])
    torch.testing.assert_close(compute_coverage_loss(output, torch.tensor([[0, 1, 2, 0, 3, 0, 0]])), expected.mean())


def test_channel_attention_is_weighted_sum_of_channel_maps():
    decoder, features = create_decoder(DECODERS["by-channel"]).eval(), create_features(1)
    output = decoder(features, torch.tensor([[0, 1]]), attention=True)
    maps = decoder.read_tokens(features.tokens[0]).relu()  # (cells, channels)
    assert output.attention.shape == (1, 2, 2, 2, 6)
    torch.testing.assert_close(output.image_attention[0, 1, 0, 1], maps @ output.attention[0, 1, 0, 1])


@pytest.mark.parametrize("channel_embeddings", [False, True])
def test_decoder_distinguishes_channels_only_with_channel_embeddings(channel_embeddings):
    decoder = create_decoder(DECODERS["by-channel"] | {"channel_embeddings": channel_embeddings}).eval()
    features, tokens = create_features(), torch.tensor([[0, 1]] * 2)
    logits = decoder(features, tokens).logits
    for weight in decoder.read_tokens.parameters():
        weight.data = weight.flip(0)  # Reverses the order of the channels.
    assert torch.allclose(decoder(features, tokens).logits, logits, atol=1e-4) != channel_embeddings


@pytest.mark.parametrize("null_token", [False, True])
def test_image_tokens_get_all_attention_only_without_the_null_token(null_token):
    decoder = create_decoder(DECODERS["by-pixel"] | {"null_token": null_token}).eval()
    attention = decoder(create_features(1), torch.tensor([[0, 1]]), attention=True).attention
    assert torch.allclose(attention.sum(-1), torch.ones(1)) != null_token


def test_token_scale_multiplies_the_tokens_and_not_the_positions():
    scaled, unscaled = (create_decoder(DECODERS["by-pixel"] | {"token_scale": scale}).eval() for scale in (4, 1))
    features, tokens = create_features(), torch.tensor([[0, 1]] * 2)
    expected_logits = scaled(features, tokens).logits
    assert not torch.allclose(unscaled(features, tokens).logits, expected_logits, atol=1e-4)
    for weight in unscaled.read_tokens.parameters():
        weight.data *= 4
    torch.testing.assert_close(unscaled(features, tokens).logits, expected_logits)


def test_decoder_is_permutation_invariant_only_without_positions():
    features, tokens = create_features(), torch.tensor([[0, 1]] * 2)
    reversed_features = features._replace(tokens=features.tokens.flip(1))
    for positions, is_invariant in (("sinusoidal", False), ("none", True)):
        decoder = create_decoder({**ENCODER_DECODER, "positions": positions}).eval()
        for weight in decoder.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        assert (
            torch.allclose(decoder(features, tokens).logits, decoder(reversed_features, tokens).logits, atol=1e-4)
            == is_invariant
        )


def test_hard_attention_samples_only_in_training():
    table = {**DECODERS["hard"], **dict.fromkeys([*REGULARIZATION, "dropout"], 0), "sampling": 1}
    decoder, features, tokens = create_decoder(table), create_features(), torch.tensor([[0, 1, 2]] * 2)
    first, second = decoder(features, tokens), decoder(features, tokens)
    assert not torch.equal(first.logits, second.logits) and set(first.losses) == {"reinforce", "entropy"}
    decoder.eval()
    assert torch.equal(decoder(features, tokens).logits, decoder(features, tokens).logits)
    assert not decoder(features, tokens).losses


def test_reinforce_loss_alone_trains_attention():
    """Only the first image token determines the word, and sampling passes no gradient to the attention weights."""
    table = {**DECODERS["hard"], **dict.fromkeys([*REGULARIZATION, "dropout"], 0), "sampling": 1, "reinforce": 1}
    decoder = create_decoder(table)
    assert isinstance(decoder, RecurrentDecoder)
    optimizer = torch.optim.Adam(decoder.parameters(), 0.01)
    for _ in range(80):
        words, tokens = torch.randint(1, 5, (64,)), torch.zeros(64, 4, 8)
        tokens[:, 0] = torch.nn.functional.one_hot(words, 8) + torch.eye(8)[7]
        features = FeatureBatch(tokens, torch.ones(64, 4, dtype=torch.bool), torch.zeros(64, 8), torch.zeros(64, 4, 4))
        output = decoder(features, torch.stack([words * 0, words], 1), attention=True)
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(output.logits[:, 0], words) + sum(output.losses.values())).backward()
        optimizer.step()
    assert output.attention[:, 0, 0, 0, 0].mean() > 0.8


@pytest.mark.parametrize(("discount", "is_unbiased"), [(1, True), (0, False)])
def test_mean_reinforce_gradient_equals_gradient_of_exact_expectation(monkeypatch, discount, is_unbiased):
    """Enumerates every choice of two image tokens for two captions, of three and two steps."""
    table = {**DECODERS["hard"], **dict.fromkeys([*REGULARIZATION, "dropout", "entropy"], 0)}
    decoder = create_decoder(table | {"sampling": 1, "reinforce": 1, "discount": discount})
    features = FeatureBatch(*(tensor[:, :2] if tensor.shape[1] == 4 else tensor for tensor in create_features(1)))
    tokens = torch.tensor([[0, 1, 2, 0, 3]])
    packing, expected_loss, surrogate_loss, total_probability = Packing.of(tokens), 0, 0, 0
    for choice in product(range(2), repeat=5):
        steps = iter(torch.tensor([choice[:3], (*choice[3:], 0)]).T)  # (steps, captions)
        monkeypatch.setattr(recurrent, "_sample_index", lambda _, steps=steps: next(steps).view(1, 2, 1))
        decoder.baseline[:] = -torch.arange(1, 6) / 2
        output = decoder(features, tokens, attention=True)
        probability = output.attention[0, 0, 0, range(5), choice].prod()
        word_loss = torch.nn.functional.cross_entropy(output.logits[0], packing.targets[0])
        expected_loss += probability * word_loss
        surrogate_loss += probability.detach() * (word_loss + sum(output.losses.values()))
        total_probability += probability.item()
    exact, estimated = (
        torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(decoder.parameters()), retain_graph=True))
        for loss in (expected_loss, surrogate_loss)
    )
    assert total_probability == pytest.approx(1)
    assert torch.allclose(estimated, exact, atol=1e-6) == is_unbiased
