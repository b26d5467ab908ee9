"""Checkpoints of interrupted runs on `squares`, over the tiny networks of two other archives."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open

from cutline.cli.main import main

SETTINGS = {
    "fast": "encoder.model=siglip encoder.grid=2 decoder.width=16 decoder.hidden=16 decoder.layers=1 "
    "training.epochs=60 training.learning_rate=0.01 comparison.pictures=0",
    "adapt": "base.model=base adapter.rank=2 adapter.layers=1 training.epochs=3 comparison.pictures=0",
    "match": "encoder.model=siglip training.epochs=6",
}


@pytest.mark.parametrize(("recipe", "epoch_count"), [("fast", 60), ("adapt", 3), ("match", 6)])
def test_a_stored_checkpoint_resumes(extract_sample, capsys, recipe, epoch_count):
    extract_sample("adapt-2", "base/")
    extract_sample("match-2", "siglip/")
    extract_sample("checkpoints-2")
    with safe_open(f"{recipe}/checkpoint.safetensors", "np") as checkpoint:
        stored_state = json.loads(checkpoint.metadata()["progress"])
    stored_epochs = stored_state["epochs"]

    arguments = ["squares/captions.csv", "--recipe", recipe, "--out", recipe, "--set", *SETTINGS[recipe].split()]
    exit_status, messages = main(["train", *arguments]), capsys.readouterr().err

    assert exit_status == 0, messages
    assert f"Resuming at step {stored_state['step']}" in messages
    epochs = json.loads(Path(recipe, "cutline.json").read_bytes())["training"]["epochs"]
    assert len(stored_epochs) < len(epochs) == epoch_count
    assert epochs[: len(stored_epochs)] == stored_epochs
    assert epochs[len(stored_epochs)]["losses"] == pytest.approx(stored_epochs[-1]["losses"], rel=0.1)
    assert not Path(recipe, "checkpoint.safetensors").exists()
