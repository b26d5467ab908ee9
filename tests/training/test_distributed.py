"""Compares training in two processes under `torchrun` with training in a single process."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.test_offline import NAMESPACE_COMMAND
from tests.tiny_detectors import create_coco_instances, save_detector
from tests.tiny_language import save_language_model
from tests.training.torchrun_worker import run_training

RECIPES = ["fast", "every-phase", "hard-attention", "adapt", "distilled", "match", "adaribert", "detector", "language"]


def run_torchrun(*arguments):
    """Run in a loopback-only network namespace, because PyTorch listens on all interfaces and sends DNS queries."""
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    launcher = [*NAMESPACE_COMMAND, sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    return subprocess.run([*launcher, "--nproc-per-node=2", *arguments], capture_output=True, text=True, timeout=600)


def create_arguments(directory, siglip, smolvlm):
    """Covers dropout, varying caption lengths and counts, an odd batch size, and a last batch with one image."""
    table = tiny.create_collection(directory / "data")
    header, *rows = tiny.read_table(table)
    extra_rows = [
        (image, text + " It is plain." * (n % 3 + 1), split) for n, (image, text, split) in enumerate(rows[::2])
    ]
    tiny.write_table(table, [header, *rows, *extra_rows])
    for path in table.parent.glob("*.png"):  # Change the content hash, because other tests cache the same images.
        path.write_bytes(path.read_bytes() + b"distributed")
    (table.parent / "021.png").write_text("broken")
    short_settings = {"training.epochs": 2, "training.batch": 5}
    bert, encoder = save_language_model(directory / "bert", "bert"), {"encoder.model": siglip, "encoder.grid": 2}
    captioning = short_settings | {"comparison.pictures": 0, "decoding.max_tokens": 8}
    fast = captioning | encoder | {"decoder.width": 32, "decoder.layers": 1, "decoder.blending": 0.3}
    phases = {"training.alpha": 1, "regions.source": "clusters", "regions.count": 2, "training.epochs": 1}
    phases |= {"tuning.epochs": 1, "tuning.learning_rate": 0.003, "self_critical.epochs": 1}
    tuning = {"tuning.epochs": 1, "tuning.learning_rate": 0.003, "matching.tuning_batch": 7}
    detector = {"detector.model": save_detector("yolos", directory / "yolos"), "detector.hidden": 16}
    return {
        name: {"data": table, "recipe": name} | arguments
        for name, arguments in {
            "fast": {"set": fast},
            "every-phase": {"recipe": "fast", "set": fast | phases},
            "hard-attention": {"set": captioning | encoder | {"decoder.width": 32, "encoder.size": 0}},
            "adapt": {
                "set": captioning | {"base.model": smolvlm, "base.prompt": "A", "rescoring.use": []},
                "limit": 14,
            },
            "distilled": {"recipe": "fast", "set": fast, "limit": 12, "teacher": directory / "two" / "fast"},
            "match": {"set": short_settings | encoder | tuning},
            "adaribert": {"set": short_settings | encoder | {"bert.model": bert}},
            "detector": {"data": create_coco_instances(directory, 20), "set": short_settings | detector},
            "language": {"recipe": "language-model", "set": short_settings | {"base.model": bert}},
        }.items()
    }


class DistributedLaunch:
    def __init__(self, directory, arguments):
        self.directory, self.arguments = directory, arguments
        plan = {name: [self.get_arguments(name, f"two/{name}")] for name in arguments}
        plan["broken"] = [self.get_arguments("fast", "broken"), [1, 10]]
        plan["rejected"] = [self.get_arguments("fast", "two/adapt")]
        plan["interrupted"] = [self.get_arguments("fast", "interrupted"), [0, 10]]
        plan["resumed"] = [self.get_arguments("fast", "interrupted")]
        (directory / "plan.json").write_text(json.dumps(plan, default=str))
        self.process = run_torchrun(Path(__file__).with_name("torchrun_worker.py"), directory / "plan.json")
        assert self.process.returncode == 0, self.process.stderr
        self.main, self.worker = (json.loads((directory / f"report-{rank}.json").read_text()) for rank in range(2))

    def get_arguments(self, name, out):
        return self.arguments[name] | {"out": self.directory / out}


@pytest.fixture(scope="module")
def launch(tmp_path_factory, tiny_siglip, tiny_smolvlm):
    directory = tmp_path_factory.mktemp("distributed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_PRECISION", "fp32")
        yield DistributedLaunch(directory, create_arguments(directory, tiny_siglip, tiny_smolvlm))


def assert_same_curve(actual, expected):
    for actual_epoch, expected_epoch in zip(actual["epochs"], expected["epochs"], strict=True):
        assert actual_epoch["losses"] == pytest.approx(expected_epoch["losses"], rel=1e-4, abs=1e-6)
        assert actual_epoch["score"] == (expected_epoch["score"] and pytest.approx(expected_epoch["score"], rel=1e-3))


@pytest.mark.parametrize("name", RECIPES)
def test_two_processes_reproduce_the_single_process_loss_curve(launch, name):
    single, main, worker = (
        run_training(launch.get_arguments(name, f"one/{name}")),
        launch.main[name],
        launch.worker[name],
    )
    assert_same_curve(main, single)
    assert main["problems"] == worker["problems"] == single["problems"]
    assert main["validation"] == worker["validation"]
    if name in ("fast", "adapt"):
        assert max(report["counts"]["cross_entropy"] for report in (main, worker)) < (
            0.7 * single["counts"]["cross_entropy"]
        )


def test_each_image_is_encoded_once_and_only_the_main_process_writes_and_logs(launch):
    main, worker = launch.main["fast"], launch.worker["fast"]
    assert main["problems"] == ["021.png"]
    assert sorted(report["counts"]["encode_pixels"] for report in (main, worker)) == [19, 20]
    assert main["counts"]["save_checkpoint"] == 1 and "save_checkpoint" not in worker["counts"]
    assert launch.process.stderr.count("Resuming at step 9 in 2 processes") == 1


def test_error_in_one_process_is_raised_in_both(launch):
    assert launch.main["broken"]["error"] == f"Process 1: {launch.worker['broken']['error']}"
    assert launch.worker["rejected"]["error"] == f"Process 0: {launch.main['rejected']['error']}"
    assert "the disk is full" in launch.main["broken"]["error"] and "overwrite" in launch.main["rejected"]["error"]


def test_run_resumes_with_any_number_of_processes(launch):
    assert launch.main["resumed"]["epochs"] == launch.main["fast"]["epochs"]
    single = run_training(launch.get_arguments("fast", "broken"))
    assert_same_curve(single, launch.main["fast"])
    assert single["counts"]["_compute_losses"] == launch.main["resumed"]["counts"]["_compute_losses"] == 14 - 9


def test_command_prints_its_error_once(tmp_path):
    process = run_torchrun("-m", "cutline", "train", tmp_path / "absent.csv", "--out", tmp_path / "model")
    assert process.returncode and process.stderr.count("absent.csv: no such file") == 1
