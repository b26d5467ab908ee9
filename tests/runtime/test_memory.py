import pytest
import torch

import cutline
from cutline import CutlineError
from cutline.models.smolvlm.model import PromptedDecoder
from cutline.runtime import config
from cutline.runtime.memory import BatchSplitter, scale_batch_size
from cutline.training.tasks.captioning import task
from cutline.training.tasks.captioning.job import BaseCaptionJob
from cutline.vision.siglip import SmolVLMVisionModel


@pytest.mark.parametrize(
    ("device", "free_gigabytes", "expected_size"),
    [("cpu", 80, 32), ("mps", 80, 32), ("cuda", 0.2, 32), ("cuda:1", 6, 128), ("cuda", 7.6, 256), ("cuda", 80, 512)],
)
def test_the_batch_size_grows_with_free_and_cached_gpu_memory(monkeypatch, device, free_gigabytes, expected_size):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free_gigabytes * 2**30), 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * 2**29)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2**30)
    assert scale_batch_size(32, device) == expected_size


def test_a_halved_batch_size_applies_to_later_batches():
    splitter, batch_sizes = BatchSplitter(), []

    def process(batch):
        batch_sizes.append(len(batch))
        for index, item in enumerate(batch):
            if index == 3:
                raise RuntimeError("MPS backend out of memory")
            yield -item

    assert splitter.map_batch(process, range(10)) == [-item for item in range(10)]
    assert splitter.map_batch(process, range(4)) == [0, -1, -2, -3]
    assert batch_sizes == [10, 5, 3, 3, 3, 1, 3, 1]


@pytest.mark.parametrize(
    ("message", "expected_type", "expected_message"),
    [
        ("CUDA out of memory.", CutlineError, "at batch size 1.*device='cpu'"),
        ("bad shape", RuntimeError, "^bad shape$"),
    ],
)
def test_an_error_that_halving_cannot_fix_is_raised(message, expected_type, expected_message):
    def process(_):
        raise RuntimeError(message)

    with pytest.raises(expected_type, match=expected_message):
        BatchSplitter().map_batch(process, range(4))


def test_captions_are_unchanged_if_encoder_and_decoder_run_out_of_memory(
    tiny_smolvlm, squares_table, tmp_path, monkeypatch, capsys
):
    def limit_batch_size(owner, method_name, get_size, max_size):
        method = getattr(owner, method_name)

        def call_method(self, batch, *arguments):
            if get_size(batch) > max_size:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return method(self, batch, *arguments)

        monkeypatch.setattr(owner, method_name, call_method)

    def generate_captions(cache_name):
        monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / cache_name))
        images = sorted(squares_table.parent.glob("*.png"))[:6]
        return [(row.caption, row.error) for row in cutline.caption(images, model=tiny_smolvlm, device="cpu")]

    monkeypatch.setattr(config, "_detect_openvino_dtype", lambda: None)
    expected_captions = generate_captions("first")
    limit_batch_size(SmolVLMVisionModel, "forward", len, 2)
    limit_batch_size(PromptedDecoder, "start", lambda features: len(features.tokens), 3)
    assert generate_captions("second") == expected_captions
    assert len(set(expected_captions)) > 1
    assert capsys.readouterr().err.count("out of memory") == 3


def test_training_keeps_features_on_the_device_if_they_fit(squares_table, tiny_settings, tmp_path, monkeypatch):
    load_features, loaded_keys = BaseCaptionJob.load_features, []

    def record_load(self, example):
        loaded_keys.append(example.key)
        return load_features(self, example)

    def train_model(free_bytes):
        loaded_keys.clear()
        monkeypatch.setattr(task, "get_free_memory", lambda _: free_bytes)
        settings = tiny_settings | {"training.epochs": 3}
        model = cutline.train(squares_table, tmp_path / str(free_bytes), set=settings, device="cpu")
        return [epoch["losses"] for epoch in model.training["epochs"]], len(loaded_keys)

    monkeypatch.setattr(BaseCaptionJob, "load_features", record_load)
    monkeypatch.setattr(task, "_TRANSFER_CHUNK_SIZE", 5)
    expected_losses, streaming_load_count = train_model(free_bytes=1000)
    losses, resident_load_count = train_model(free_bytes=2**30)
    assert losses == expected_losses
    assert streaming_load_count - resident_load_count == 2 * 32  # The 32 training images are loaded in 1 of 3 epochs.
