import os
import shutil
from collections import Counter

import pytest
import torch

from cutline.generation.beam_search import run_beam_search
from cutline.generation.config import DecodingConfig
from cutline.models.smolvlm.lora import LoraDecoder
from cutline.models.smolvlm.model import MultiPromptDecoder, SmolVLM, Suffix, load_llama
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.vision.features import FeatureBatch
from tests import tiny

pytest.importorskip("openvino")

from cutline.models.smolvlm import compiled
from cutline.runtime import decoder_cache

RUNTIME = RuntimeConfig("openvino", "cpu", "fp32", int8=True)
TOKENS = torch.tensor([[0, 40, 41, 42, 0, 50, 51], [0, 60, 0, 61, 62, 63, 64]])


@pytest.fixture(scope="module")
def narrow_repository(tiny_smolvlm):
    """Its layers are too narrow for int8, so only the KV cache is rounded."""
    return ModelRepository.resolve(str(tiny_smolvlm))


@pytest.fixture(scope="module")
def wide_repository(tmp_path_factory):
    """With one key head and an odd number of images, attention has a remainder for any even number of threads."""
    sizes = {"hidden_size": 512, "intermediate_size": 576, "num_key_value_heads": 1, "initializer_range": 0.04}
    return ModelRepository.resolve(str(tiny.save_smolvlm(tmp_path_factory.mktemp("wide"), sizes)))


def load_compiled(repository, adapters=None):
    return SmolVLM(repository, compiled.CompiledLlama(repository, RUNTIME, adapters or {}))


def load_eager(repository):
    return SmolVLM(repository, load_llama(repository, RUNTIME))


def create_features(model, image_count):
    tokens = torch.randn(image_count, 4, len(model.network.gain), generator=torch.Generator().manual_seed(0))
    return FeatureBatch(tokens, torch.ones(image_count, 4, dtype=torch.bool), tokens[:, 0], torch.zeros(image_count))


@torch.inference_mode()
def decode_steps(model):
    """Return the logits of a search with mixed prompts, a finished beam, reordered beams and a removed image."""
    suffixes = [[Suffix((30, 31)), Suffix((32, 33, 34), sees_image=False)]] * 2 + [[Suffix((35,)), Suffix((36, 37))]]
    state = MultiPromptDecoder(model.network, [5, 6], suffixes, model.eos_token_id).start(
        create_features(model, 3), 2, 4
    )
    logits = [state.step(None), state.step(torch.tensor([[40, 41], [42, 43], [44, 45]]))]
    state.reorder(torch.tensor([[1, 0], [0, 0], [1, 1]]))
    state.keep(torch.tensor([0, 2]))
    logits.append(state.step(torch.tensor([[46, 47], [48, model.eos_token_id]])))
    state.keep(torch.tensor([1]))
    logits.append(state.step(torch.tensor([[49, model.eos_token_id]])))
    return torch.cat([step.flatten(0, 1) for step in logits])


def compute_relative_error(actual, expected):
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def test_decoding_equals_pytorch(narrow_repository):
    actual, expected = (decode_steps(load(narrow_repository)) for load in (load_compiled, load_eager))
    assert compute_relative_error(actual, expected) < 0.005


def test_int8_decoding_is_close_to_pytorch_and_uses_the_fast_kernels(wide_repository):
    model = load_compiled(wide_repository)
    assert 0.005 < compute_relative_error(decode_steps(model), decode_steps(load_eager(wide_repository))) < 0.1
    nodes = [node.get_rt_info() for node in model.network._decoder.model.get_runtime_model().get_ops()]
    counts = Counter((node["layerType"].astype(str), node["runtimePrecision"].astype(str)) for node in nodes)
    assert counts["Convolution", "u8"] == 4 * 3 + 1
    assert counts["Concatenation", "f32"] == 0  # Attention is fused with the KV cache.


def test_a_reply_does_not_depend_on_its_batch(wide_repository):
    model, config = load_compiled(wide_repository), DecodingConfig(beam=3, max_tokens=30)
    decoder, features = model.create_decoder("A dog. " * 20), create_features(model, 4)
    expected = run_beam_search(decoder, features, config)
    for images in (slice(0, 1), slice(1, 4)):
        assert run_beam_search(decoder, features.select_images(images), config) == expected[images]


@torch.no_grad()
def test_teacher_forcing_with_merged_adapters_equals_pytorch(narrow_repository):
    torch.manual_seed(0)
    eager = LoraDecoder(load_eager(narrow_repository).create_decoder("A dog."), rank=2, layer_count=2)
    for weight in eager.parameters():
        weight.normal_(std=0.1)
    base, adapted = load_compiled(narrow_repository), load_compiled(narrow_repository, eager.state_dict())
    features = create_features(base, 2)
    expected, actual = (decoder(features, TOKENS, True) for decoder in (eager, adapted.create_decoder("A dog.")))
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(actual.attention, expected.attention, atol=1e-4, rtol=0)
    assert compute_relative_error(base.create_decoder("A dog.")(features, TOKENS).logits, expected.logits) > 0.05


def test_cache_is_reused_repaired_and_limited(narrow_repository, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    expected = decode_steps(load_compiled(narrow_repository))
    path = decoder_cache.get_decoder_path(narrow_repository, RUNTIME)
    assert "Compiling" in capsys.readouterr().err
    decoder_cache.preload_decoder(path)
    assert decode_steps(load_compiled(narrow_repository)).equal(expected) and not capsys.readouterr().err

    for age in (1, 2):
        os.utime(shutil.copy(path, path.with_name(f"age{age}")), (0, 1000 - age))
    monkeypatch.setattr(decoder_cache, "_MAX_CACHE_BYTES", 2.5 * path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-100])
    assert decode_steps(load_compiled(narrow_repository)).equal(expected)
    assert {entry.name for entry in path.parent.iterdir() if not entry.suffix} == {path.name, "age1"}
