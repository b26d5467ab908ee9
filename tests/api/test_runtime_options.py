"""`device` and `batch_size` reach every model that a public function runs."""

import json

import pytest

import cutline
from cutline import CutlineError
from cutline.api.score import semantic
from cutline.backends.native import NativeBackend
from cutline.cli.main import main
from cutline.runtime import config
from cutline.vision.encoder import ImageEncoder

OPTIONS = {"device": "cpu", "batch_size": 3}


@pytest.fixture(autouse=True)
def encoder_batch_sizes(tmp_path, monkeypatch):
    """Any model that ignores `device` selects the GPU that this fixture pretends to have."""
    monkeypatch.setattr(config, "_detect_accelerator", lambda: "mps")
    monkeypatch.setattr(config, "_detect_openvino_dtype", lambda: None)  # Compiling would take longer than the test.
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    batch_sizes, encode_pixels = [], ImageEncoder.encode_pixels
    monkeypatch.setattr(
        ImageEncoder,
        "encode_pixels",
        lambda self, pixels: batch_sizes.append(len(pixels)) or encode_pixels(self, pixels),
    )
    return batch_sizes


def test_train_uses_the_batch_size_for_steps_and_encoding(
    squares_table, tiny_settings, tiny_smolvlm, tmp_path, encoder_batch_sizes
):
    settings = tiny_settings | {"training.epochs": 1, "comparison.pictures": 2, "comparison.model": str(tiny_smolvlm)}
    model = cutline.train(squares_table, tmp_path / "model", set=settings, **OPTIONS)
    assert json.loads((tmp_path / "model" / "cutline.json").read_text())["recipe"]["training"]["batch"] == 3
    assert model.training["kernel"] == "torch-cpu-fp32" and "general" in model.training["comparison"]["scores"]
    assert max(encoder_batch_sizes) == 3


def test_train_rejects_two_different_batch_sizes(squares_table, tmp_path):
    with pytest.raises(CutlineError, match=r"batch_size.* and training\.batch differ"):
        cutline.train(squares_table, tmp_path / "model", set={"training.batch": 4}, **OPTIONS)


def test_captions_do_not_depend_on_the_batch_size(
    trained_directory, squares_table, tiny_siglip, encoder_batch_sizes, monkeypatch
):
    decoder_batch_sizes, generate_batch = [], NativeBackend.generate_batch

    def record_batch(self, images, *arguments):
        decoder_batch_sizes.append(len(images))
        return generate_batch(self, images, *arguments)

    monkeypatch.setattr(NativeBackend, "generate_batch", record_batch)
    model, options = (
        cutline.load(trained_directory, **OPTIONS),
        {"split": "test", "rescore": f"match.model={tiny_siglip}"},
    )
    expected = [row.caption for row in model.caption(squares_table, **options)]
    assert [row.caption for row in model.caption(squares_table, batch_size=5, **options)] == expected
    assert decoder_batch_sizes == [3, 3, 2, 5, 3] and max(encoder_batch_sizes) == 3


def test_a_loaded_model_stays_on_its_device(trained_directory, squares_table):
    with pytest.raises(CutlineError, match="is loaded on cpu"):
        cutline.load(trained_directory, device="cpu").caption(squares_table, device="mps")


@pytest.mark.parametrize("function_name", ["caption", "evaluate", "search", "score"])
def test_a_function_encodes_in_batches_on_the_cpu(
    function_name, trained_directory, squares_table, tiny_siglip, encoder_batch_sizes, monkeypatch
):
    monkeypatch.setattr(semantic, "DUAL_ENCODER_MODEL", str(tiny_siglip))
    arguments, options = {
        "caption": ([squares_table], {"model": trained_directory, "split": "test"}),
        "evaluate": ([squares_table], {"model": trained_directory, "metrics": "siglip_score"}),
        "search": ([squares_table.parent, "red"], {"model": tiny_siglip}),
        "score": ([squares_table, squares_table], {"metrics": "siglip_score"}),
    }[function_name]
    getattr(cutline, function_name)(*arguments, **options, **OPTIONS)
    assert max(encoder_batch_sizes) == 3


def test_explain_runs_on_the_cpu(tiny_siglip, squares_table):
    assert cutline.explain(squares_table.parent / "001.png", model=tiny_siglip, text="red", **OPTIONS).text == "red"


@pytest.mark.parametrize("command", ["caption", "train", "evaluate", "score", "search", "explain", "serve"])
@pytest.mark.parametrize(("flag", "value"), [("--device", "cuda"), ("--batch-size", "0")])
def test_a_command_rejects_an_invalid_value(command, flag, value, squares_table, tmp_path, capsys):
    arguments = {
        "train": [squares_table, "--out", tmp_path / "model"],
        "score": [squares_table, squares_table],
        "search": [squares_table.parent],
        "explain": [squares_table.parent / "001.png", "--json"],
    }.get(command, [squares_table])
    assert main([command, *map(str, arguments), flag, value]) == 2
    assert {"--device": "--device cuda is not available", "--batch-size": "--batch-size must be"}[flag] in (
        capsys.readouterr().err
    )
