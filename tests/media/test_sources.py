"""Every kind of image source, and the inputs that become one."""

import io
import os
import pickle
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.media.decoding.loading import load_pixels
from cutline.media.images import ImageSource, compute_content_key, load_image, to_image_source
from cutline.media.remote.files import parse_user_file

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def read_pixels(data):
    return [np.asarray(load_image(sample.image)) for sample in read_dataset(data, require_texts=False).samples]


def test_a_file_an_archive_member_and_bytes_have_one_key_and_size_and_survive_pickling(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.png")
    member = parse_user_file(f"zip://a.png::{tmp_path / 'a.zip'}")
    sources = [to_image_source(image) for image in (path, member, path.read_bytes())]
    assert {(compute_content_key(source), source.get_size()) for source in sources} == {
        (compute_content_key(path), path.stat().st_size)
    }
    assert [(source.path, source.file) for source in sources] == [(path, path), (None, member), (None, None)]
    for source in sources:
        assert np.array_equal(load_image(pickle.loads(pickle.dumps(source.to_portable()))), PIXELS)


def test_the_fingerprint_changes_with_the_file(make_file):
    source = to_image_source(path := make_file("a.png"))
    before = source.get_fingerprint()
    assert before == source.get_fingerprint()
    os.utime(path, (1, 1))
    assert source.get_fingerprint() not in (before, None)
    path.unlink()
    assert source.get_fingerprint() is None


def test_a_source_subclass_needs_only_open_and_compute_content_key():
    class Frame(ImageSource):
        is_encoded = False

        def open(self):
            return nullcontext(Image.fromarray(PIXELS))

        def compute_content_key(self):
            return "0" * 32

    (pixels,) = load_pixels([Frame()], 8, Image.Resampling.NEAREST, keep_aspect_ratio=True)
    assert np.array_equal(pixels, PIXELS) and compute_content_key(Frame()) == "0" * 32


@pytest.mark.parametrize(
    "array",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        PIXELS.transpose(2, 0, 1),
        np.dstack([PIXELS / 255, np.ones((6, 8))]),
    ],
)
def test_an_array_is_one_image(array):
    assert np.array_equal(read_pixels(array), [PIXELS])
    assert compute_content_key(array) == compute_content_key(Image.fromarray(PIXELS))


@pytest.mark.parametrize("array", [PIXELS[..., 0], PIXELS[..., :1], PIXELS[..., 0] / 255])
def test_a_grayscale_array_is_one_image(array):
    assert np.array_equal(read_pixels(array), [PIXELS[..., [0, 0, 0]]])


def test_tensors_are_read_in_either_layout_and_a_batch_as_several_images():
    import torch

    tensor = torch.from_numpy(PIXELS)
    channels_first = (tensor.permute(2, 0, 1) / 255).requires_grad_()
    assert np.array_equal(read_pixels([tensor, channels_first]), [PIXELS] * 2)
    assert np.array_equal(read_pixels(torch.stack([channels_first] * 3)), [PIXELS] * 3)
    assert np.array_equal(read_pixels([channels_first[None], PIXELS[None]]), [PIXELS] * 2)
    assert np.abs(read_pixels(channels_first.bfloat16())[0].astype(int) - PIXELS).max() <= 1


def test_bytes_are_one_image_and_an_array_of_paths_is_several(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    assert np.array_equal(read_pixels(path.read_bytes()), [PIXELS])
    assert np.array_equal(read_pixels(np.array([str(path)] * 2)), [PIXELS] * 2)


def test_a_binary_stream_or_buffer_is_one_image(tmp_path):
    Image.fromarray(PIXELS).save(stream := io.BytesIO(), "PNG")
    (path := tmp_path / "a.png").write_bytes(content := stream.getvalue())
    with path.open("rb") as file:
        for source in (stream, file, bytearray(content), memoryview(content)):
            assert np.array_equal(read_pixels(source), [PIXELS])
    with pytest.raises(CutlineError, match="is closed"):
        read_dataset(file)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((8, 8, 7)), r"shape \(8, 8, 7\)"), (np.full((2, 2), "a"), "dtype"), (PIXELS / 128 - 1, "normalization")],
)
def test_an_array_that_is_not_an_image_is_rejected(array, message):
    with pytest.raises(CutlineError, match=message):
        read_dataset(array)
