"""Tests with real Ray instances, each in a loopback-only network namespace: a private one and a two-node cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cutline
from tests import tiny

NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
IMAGE_COUNT = 200


def run_scenario(*arguments, **variables):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    # Libraries disable telemetry under CI and pytest, which would hide it from these tests.
    environment = {k: v for k, v in os.environ.items() if k != "CI" and not re.search("PYTEST|TELEMETRY|^RAY_", k)}
    command = [*NAMESPACE_COMMAND, sys.executable, "scenarios.py", *arguments]
    options = {"cwd": Path(__file__).parent, "env": environment | variables, "timeout": 900}
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def create_noise_images(directory, count, seed):
    directory.mkdir()
    for index, pixels in enumerate(np.random.default_rng(seed).integers(0, 256, (count, 2, 3, 3), np.uint8)):
        Image.fromarray(pixels).resize((48, 32)).save(directory / f"{index:03}.png")
    return directory


@pytest.fixture(scope="module")
def hidden_directory(tmp_path_factory):
    """A directory that the second node cannot read."""
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def image_directory(hidden_directory):
    directory = create_noise_images(hidden_directory / "images", IMAGE_COUNT, 0)
    for index in range(5, IMAGE_COUNT, 10):  # One per task, so that both nodes get some.
        (directory / f"{index:03}.png").write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def observations(hidden_directory, image_directory, trained_directory, tiny_siglip, tiny_settings, tmp_path_factory):
    model, search_model = (
        shutil.copytree(directory, hidden_directory / directory.name) for directory in (trained_directory, tiny_siglip)
    )
    shared_directory = tmp_path_factory.mktemp("shared")
    archive = shutil.make_archive(
        shared_directory / "more", "zip", create_noise_images(shared_directory / "more", 40, 1)
    )
    cutline.search(
        create_noise_images(shared_directory / "first", 3, 2), "a dog", model=search_model
    )  # Precompiles the encoder.
    rows = (
        f"{path},An image {path.stem[-1]}.\n"
        for path in sorted(create_noise_images(hidden_directory / "new", 24, 3).iterdir())
    )
    (hidden_directory / "table.csv").write_text("image,caption\n" + "".join(rows))
    settings = json.dumps(tiny_settings | {"training.epochs": 1})
    tiny.copy_compiled_models(cache_directory := tmp_path_factory.mktemp("driver-cache"))
    arguments = hidden_directory, image_directory, model, search_model, archive, settings
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:  # A short path, for Ray's Unix sockets.
        return run_scenario("run_cluster", *arguments, ray_directory, CUTLINE_CACHE=str(cache_directory))


def test_captions_match_a_local_run_after_a_worker_is_killed(observations, hidden_directory):
    assert observations["killed"] and len({row[1].partition(":")[2] for row in observations["captions"]}) > 2
    assert observations["captions"] == observations["local captions"]
    assert (hidden_directory / "ray.jsonl").read_bytes() == (hidden_directory / "one.jsonl").read_bytes()
    assert sum(row[3] is not None for row in observations["captions"]) == IMAGE_COUNT // 10 + 2


def test_model_and_images_are_transferred_without_a_shared_file_system(observations):
    assert "cutline.json" in observations["shipped"] and observations["remote encodings"] > 0


def test_index_matches_a_local_run(observations):
    assert observations["indexed"] == 1 and len(observations["hits"]) == IMAGE_COUNT - IMAGE_COUNT // 10
    assert observations["hits"] == observations["local hits"]


def test_features_from_workers_train_the_same_weights(observations):
    assert observations["trained"] == observations["local trained"]


def test_workers_read_urls_themselves(observations):
    assert len(observations["url hits"]) == 40 and observations["url hits"] == observations["local url hits"]


def test_features_from_another_runtime_are_rejected(observations):
    assert re.match(r"On the Ray node .* must come from torch-mps-fp16", observations["other runtime"])


def test_only_a_connection_that_the_program_opened_stays_open(observations):
    assert observations["left running"] and not observations["still connected"]
    assert "already connected to Ray at" in observations["other address"]


def test_private_ray_stays_on_loopback_and_exits_on_sigint(image_directory, trained_directory, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        observations = run_scenario(
            "run_private_ray", image_directory, trained_directory, HOME=str(tmp_path), RAY_TMPDIR=ray_directory
        )
        assert not [path for path in Path(ray_directory).rglob("*") if path.is_file()]
    assert observations["first line"].startswith("000.png\tA ")
    assert (observations["unroutable"], observations["counter works"]) == (0, True)
    assert {address.removeprefix("::ffff:") for address in observations["listening"]} == {"127.0.0.1"}
    assert not list(tmp_path.iterdir())
    assert (observations["exit code"], observations["remaining processes"]) == (130, []) and observations["seconds"] < 5
    assert re.fullmatch(r"(Captioning: .*\n)*Interrupted\. .*\n", observations["errors"])
