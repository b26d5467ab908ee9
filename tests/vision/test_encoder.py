import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import SiglipVisionModel

from cutline.media.images import PictureError
from cutline.runtime.config import detect_runtime
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch


@pytest.fixture
def images(squares_table, tmp_path):
    return [tmp_path / shutil.copy(path, tmp_path) for path in sorted(squares_table.parent.glob("*.png"))[:5]]


@pytest.fixture
def encoder(tiny_siglip, tmp_path, monkeypatch):
    """An encoder with an empty cache. `batch_sizes` records the size of each inference call."""
    encoder = ImageEncoder(EncoderConfig(str(tiny_siglip), grid=2), detect_runtime())
    start_inference, encoder.batch_sizes = encoder._session.start_inference, []
    encoder._session.start_inference = lambda pixels: encoder.batch_sizes.append(len(pixels)) or start_inference(pixels)
    encoder.store.tokens._directory, encoder.store._pooled._directory = (
        tmp_path / "store/tokens",
        tmp_path / "store/pooled",
    )
    return encoder


def test_features_match_transformers(tiny_siglip, images, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    actual = FeatureBatch.from_features(
        list(ImageEncoder(EncoderConfig(str(tiny_siglip), grid=2), detect_runtime()).encode(images))
    )
    pixels = np.stack([Image.open(path).resize((32, 32), Image.Resampling.BILINEAR) for path in images]) / 255
    pixels = torch.tensor((pixels - [0.5, 0.4, 0.6]) / [0.5, 0.4, 0.3]).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        reference = SiglipVisionModel.from_pretrained(tiny_siglip)(pixels)
    expected_tokens = reference.last_hidden_state.view(5, 2, 2, 2, 2, -1).mean((2, 4)).flatten(1, 2)
    np.testing.assert_allclose(actual.tokens, expected_tokens, atol=5e-3)
    np.testing.assert_allclose(actual.pooled, reference.pooler_output, atol=5e-3)
    assert actual.boxes[0, 1].tolist() == [0.5, 0, 1, 0.5]


def test_identical_files_are_encoded_once(encoder, images, tmp_path):
    duplicate = tmp_path / shutil.copy(images[0], tmp_path / "duplicate.png")
    first = list(encoder.encode([*images, duplicate]))
    second = list(encoder.encode([duplicate, *images[1:]]))
    assert sum(encoder.batch_sizes) == 5
    for before, after in zip(first, second, strict=False):
        np.testing.assert_array_equal(before.tokens, after.tokens)


def test_an_unreadable_image_does_not_affect_other_results(encoder, images, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    expected = [next(encoder.encode([image])).key for image in images[:2]]
    results = list(encoder.encode([tmp_path / "bad.png", images[0], images[3], tmp_path / "gone.png", images[1]]))
    assert [isinstance(result, PictureError) for result in results] == [True, False, False, True, False]
    assert [results[1].key, results[4].key] == expected
    np.testing.assert_array_equal(results[2].tokens, next(encoder.encode([images[3].read_bytes()])).tokens)


def test_an_interrupted_run_caches_the_features_that_it_yielded(encoder, images):
    stream = encoder.encode(images)
    keys = [next(stream).key, next(stream).key]
    stream.close()
    assert all(encoder.store.get(key) for key in keys)


def test_corrupt_cache_entries_are_recomputed(encoder, images, tmp_path):
    first = list(encoder.encode(images))
    corrupted, truncated, *_ = (path for path in (tmp_path / "store" / "tokens").glob("*/*"))
    corrupted.write_bytes(corrupted.read_bytes()[:-1] + bytes([corrupted.read_bytes()[-1] ^ 1]))
    truncated.write_bytes(b"")
    for before, after in zip(first, encoder.encode(images), strict=True):
        np.testing.assert_array_equal(before.tokens, after.tokens)
    assert sum(encoder.batch_sizes) == 7


def test_a_file_modified_during_encoding_is_not_cached_under_its_old_key(encoder, images):
    start_inference = encoder._session.start_inference
    encoder._session.start_inference = lambda pixels: (
        images[0].write_bytes(images[1].read_bytes() + b" ") and start_inference(pixels)
    )
    (result,) = encoder.encode(images[:1])
    assert encoder.store.get(result.key) is None


def test_runtimes_and_configs_do_not_share_cached_features(tiny_siglip, images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUTLINE_PRECISION", "fp16")
    config = EncoderConfig(str(tiny_siglip), grid=2)
    (result,) = ImageEncoder(config, detect_runtime()).encode(images[:1])
    assert ImageEncoder(config, detect_runtime()).store.has(result.key)
    assert not ImageEncoder(EncoderConfig(str(tiny_siglip), grid=4), detect_runtime()).store.has(result.key)
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    assert not ImageEncoder(config, detect_runtime()).store.has(result.key)


@pytest.mark.skipif(detect_runtime().engine != "openvino", reason="this machine's engine is not OpenVINO")
def test_a_compiled_encoder_does_not_import_torch(encoder, tiny_siglip):
    script = f"""
import sys
from PIL import Image
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.runtime.config import detect_runtime
config = EncoderConfig({str(tiny_siglip)!r}, grid=2)
(result,) = ImageEncoder(config, detect_runtime()).encode([Image.new("RGB", (9, 9), "teal")])
print(result.tokens.shape, sorted({{"torch", "transformers", "openvino"}} & sys.modules.keys()))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "(4, 64) ['openvino']"
