import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from cutline.errors import CutlineError
from cutline.runtime.blocks import SiglipBlock
from cutline.runtime.config import RuntimeConfig, detect_runtime
from cutline.runtime.loading import load_session, preload_session, unload_idle_sessions
from cutline.storage.cache import get_cache_directory
from cutline.vision.backbone import Backbone, EncoderConfig
from tests import tiny

FP32_RUNTIME = RuntimeConfig("torch", "cpu", "fp32")
requires_openvino = pytest.mark.skipif(
    detect_runtime().engine != "openvino", reason="this machine's engine is not OpenVINO"
)


def compute_min_cosine(a, b):
    return ((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).min()


@pytest.fixture
def spec(tiny_siglip):
    return Backbone(EncoderConfig(str(tiny_siglip), grid=2)).spec


@pytest.fixture
def pixels(spec):
    return [np.ascontiguousarray(example[:, ::-1]) for example in spec.load_examples()[:5]]


@pytest.mark.parametrize("precision", ["", "bf16", "fp16", "fp32"])
def test_every_runtime_matches_fp32_features(spec, pixels, precision, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", precision)
    for actual, expected in zip(
        load_session(spec, detect_runtime())(pixels), load_session(spec, FP32_RUNTIME)(pixels), strict=True
    ):
        assert actual.shape == expected.shape
        assert compute_min_cosine(actual, expected) > 0.995


def test_an_unknown_precision_is_rejected(monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "int4")
    with pytest.raises(CutlineError, match="int8, bf16, fp16, fp32"):
        detect_runtime()


@requires_openvino
@pytest.mark.parametrize("model_fixture", ["tiny_siglip", "tiny_smolvlm"])
def test_the_default_runtime_runs_the_encoder_blocks_in_int8(model_fixture, request):
    """Layers are selected by attribute name, so renaming one would disable int8 without an error."""
    spec = Backbone(EncoderConfig(str(request.getfixturevalue(model_fixture)), grid=2)).spec
    block_count = sum(isinstance(module, SiglipBlock) for module in spec.build_network().modules())
    assert block_count > 1
    graph = load_session(spec, detect_runtime())._select_variant(100).model.get_runtime_model()
    layer_types = [
        [node.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision")] for node in graph.get_ops()
    ]
    # Without VNNI, an int8 linear layer runs as a convolution.
    int8_layer_count = layer_types.count(["FullyConnected", "u8"]) + layer_types.count(["Convolution", "u8"])
    assert int8_layer_count == 1 + 4 * (block_count - 1)  # Of the first block, only qkv.


@requires_openvino
def test_outputs_do_not_depend_on_the_batch(spec, pixels):
    session = load_session(spec, detect_runtime())
    assert len(pixels) > spec.micro_batch_size  # Compares the throughput and low-latency variants.
    single_outputs, batched_outputs = [session([image]) for image in pixels], session(pixels)
    for index, output in enumerate(batched_outputs):
        np.testing.assert_array_equal(output, np.concatenate([outputs[index] for outputs in single_outputs]))


@requires_openvino
def test_compiled_model_is_cached_and_rebuilt_if_corrupt(spec, pixels, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    builds = []
    counting_spec = replace(spec, build_network=lambda: builds.append(1) or spec.build_network())
    expected = load_session(counting_spec, detect_runtime())(pixels)[0]
    np.testing.assert_array_equal(load_session(counting_spec, detect_runtime())(pixels)[0], expected)
    assert len(builds) == 1

    (path,) = (path for path in get_cache_directory("towers").iterdir() if path.suffix == f".{spec.micro_batch_size}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    np.testing.assert_array_equal(load_session(counting_spec, detect_runtime())(pixels)[0], expected)
    assert len(builds) == 2


@requires_openvino
def test_preloaded_session_is_reused_and_preloading_never_compiles(spec, pixels, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    builds, runtime = [], detect_runtime()
    counting_spec = replace(
        spec, build_network=lambda: builds.append(threading.current_thread()) or spec.build_network()
    )
    preload_session(counting_spec, runtime, low_latency=True)
    expected = load_session(counting_spec, runtime)(pixels[:1])[0]
    preload_session(counting_spec, runtime, low_latency=True)
    session = load_session(counting_spec, runtime)
    shutil.rmtree(tmp_path / "towers")
    np.testing.assert_array_equal(session(pixels[:1])[0], expected)
    assert builds == [threading.current_thread()]


@requires_openvino
def test_sessions_are_shared_and_load_a_second_variant_only_for_repeated_small_calls(spec, pixels):
    session = load_session(replace(spec), detect_runtime())
    assert load_session(spec, detect_runtime()) is session
    assert unload_idle_sessions(3600, 3600) == 0
    unload_idle_sessions(0, 0)
    loaded_variants = []
    for count in (1, spec.micro_batch_size + 1, 5, 1, 1, 5):
        session(pixels[:count])
        loaded_variants.append(sorted(session._variants))
    assert loaded_variants == [[True], [True], [False], [False], [False, True], [False, True]]


@requires_openvino
def test_a_single_large_input_replaces_the_throughput_variant_unless_it_ends_a_job(spec, pixels):
    session = load_session(replace(spec, micro_batch_size=1), detect_runtime())
    unload_idle_sessions(0, 0)
    wait_for_outputs = session.start_inference(pixels)
    session(pixels[:1])
    assert list(session._variants) == [False]
    expected = wait_for_outputs()[0][:1]
    del wait_for_outputs
    np.testing.assert_allclose(session(pixels[:1])[0], expected, atol=0.02)
    assert list(session._variants) == [True]


@requires_openvino
def test_a_session_survives_unloading_and_an_overwritten_cache_entry(spec, pixels, tmp_path, monkeypatch):
    tiny.copy_compiled_models(tmp_path)
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    session = load_session(spec, detect_runtime())
    wait_for_outputs = session.start_inference(pixels)
    assert unload_idle_sessions(3600, 0) and not session._variants
    np.testing.assert_array_equal(session(pixels)[0], expected := wait_for_outputs()[0])
    wait_for_outputs = session.start_inference(pixels)
    session.cache_path.with_suffix(f".{spec.micro_batch_size}").write_bytes(b"")
    np.testing.assert_array_equal(wait_for_outputs()[0], expected)
    session.unload()
    np.testing.assert_array_equal(session(pixels)[0], expected)
    assert not session.cache_path.with_suffix(f".{spec.micro_batch_size}").read_bytes()  # It was not read or rebuilt.


class IllConditionedNetwork(torch.nn.Module):
    """The output is a small difference of two large products, which amplifies quantization error."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(64, 64, bias=False), torch.nn.Linear(64, 64, bias=False)
        self.second.weight.data = self.first.weight.data + 1e-4 * torch.randn(64, 64)

    def forward(self, x):
        return (self.first(x) - self.second(x),)


@requires_openvino
def test_quantization_is_skipped_if_it_is_inaccurate(spec):
    rows = list(np.random.default_rng(0).standard_normal((4, 16, 64), np.float32))
    unstable_spec = replace(
        spec,
        key="ill-conditioned",
        build_network=IllConditionedNetwork,
        load_examples=lambda: rows,
        is_quantizable=lambda name: "first" in name,
        allows_float16_outputs=False,
    )
    actual = load_session(unstable_spec, RuntimeConfig("openvino", "cpu", "fp32", int8=True))(rows)[0]
    assert compute_min_cosine(actual, load_session(unstable_spec, FP32_RUNTIME)(rows)[0]) > 0.999


@requires_openvino
def test_int8_is_accurate_without_vnni(tiny_siglip, spec, pixels, tmp_path):
    np.save(tmp_path / "in.npy", pixels)
    script = f"""
import numpy as np
from cutline.runtime import config, loading, quantization
from cutline.vision.backbone import Backbone, EncoderConfig
assert str(config.detect_runtime()) == "openvino-cpu-int8-fp32" and quantization.detect_max_int8_weight() == 63
spec = Backbone(EncoderConfig({str(tiny_siglip)!r}, grid=2)).spec
np.save("out.npy", loading.load_session(spec, config.detect_runtime())(np.load("in.npy"))[0])
"""
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "floating point" not in process.stderr
    assert compute_min_cosine(np.load(tmp_path / "out.npy"), load_session(spec, FP32_RUNTIME)(pixels)[0]) > 0.995


@pytest.mark.skipif(sys.platform == "win32", reason="raises a POSIX signal")
def test_sigint_does_not_crash_after_another_thread_frees_a_session(tiny_siglip):
    script = f"""
import signal, threading
from PIL import Image
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.runtime.config import detect_runtime
encoders = [ImageEncoder(EncoderConfig({str(tiny_siglip)!r}, grid=2), detect_runtime())]
list(encoders[0].encode([Image.effect_noise((8, 8), 64)]))
(thread := threading.Thread(target=encoders.clear)).start()
thread.join()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "handled\n"


@pytest.mark.skipif(sys.platform != "linux" or detect_runtime().engine != "openvino", reason="needs Linux on x86-64")
def test_no_thread_is_pinned_to_a_core():
    """With a thread limit, as on a Ray worker, all processes would otherwise compete for the first cores."""
    script = """
import os
import numpy as np, openvino as ov, openvino.opset13 as ops
from cutline.runtime.config import get_openvino_core
from cutline.runtime.quantization import detect_max_int8_weight
(core := get_openvino_core()).set_property("CPU", {"INFERENCE_NUM_THREADS": 1})
detect_max_int8_weight()
x = ops.parameter([1500, 1500], np.float32)
properties = {"PERFORMANCE_HINT": "THROUGHPUT"}
request = core.compile_model(ov.Model([ops.matmul(x, x, False, True)], [x]), "CPU", properties).create_infer_request()
request.start_async([np.ones((1500, 1500), np.float32)])
masks = set()
while not request.wait_for(1):
    masks |= {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}
assert masks == {frozenset(os.sched_getaffinity(0))}, masks
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@requires_openvino
def test_rewritten_gelu_is_equal_to_the_tanh_form():
    from cutline.runtime.config import get_openvino_core
    from cutline.runtime.openvino_export import export_network, rewrite_gelu

    x, network = torch.cat([torch.linspace(-8, 8, 999), torch.tensor([-1e6, 1e6])]), torch.nn.GELU("tanh")
    rewrite_gelu(graph := export_network(network, [x], None))
    assert "Gelu" not in {node.get_type_name() for node in graph.get_ops()}
    actual = get_openvino_core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([x.numpy()])[0]
    np.testing.assert_allclose(actual, network(x), atol=1e-5)
