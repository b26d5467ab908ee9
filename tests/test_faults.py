"""After any fault, repeating a command gives the result of a fault-free run."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

import cutline
from tests import tiny
from tests.cli.test_commands import format_set_flags

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and resource limits")
FAULTS = ("kill_process", "kill_process", "kill_process", "fill_disk", "delete_cache", "corrupt_cache")


@pytest.fixture(scope="module")
def faults():
    return pytest.importorskip("tests.faults")


@pytest.fixture(scope="module")
def jobs(squares_table, tiny_settings, trained_directory, tiny_siglip):
    """Map each job name to its command and a function that reads its result from (directory, stdout)."""
    cutline.search(squares_table.parent, "red", model=tiny_siglip)  # Compiles the text encoder.
    train_command = [
        "train",
        "data/captions.csv",
        "--out",
        "model",
        *format_set_flags(tiny_settings | {"training.epochs": 3}),
    ]
    return {
        "caption": (
            ["caption", "data", "--model", trained_directory, "--beam", 64, "--out", "out.csv"],
            lambda directory, _: (directory / "out.csv").read_bytes(),
        ),
        "write": (
            ["caption", "data", "--model", trained_directory, "--beam", 64, "--write", "txt"],
            lambda directory, _: (
                {path.name: path.read_bytes() for path in (directory / "data").glob("*.txt")},
                [problem.kind for problem in inspect_problems(directory)],
            ),
        ),
        "train": (train_command, lambda directory, _: (directory / "model" / "model.safetensors").read_bytes()),
        "index": (
            ["search", "data", "red", "--model", tiny_siglip, "--nearest", "--top", 99, "--json"],
            lambda _, stdout: json.loads(stdout),
        ),
    }


def inspect_problems(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_HOME", str(directory / "home"))
        return cutline.inspect(directory / "data").problems


@pytest.fixture
def create_workspace(squares_table, jobs, tmp_path):
    """A function that creates a directory with the images and a cache that holds only the compiled encoders."""

    def create_directory(name):
        shutil.copytree(squares_table.parent, tmp_path / name / "data")
        tiny.copy_compiled_models(tmp_path / name / "cache")
        return tmp_path / name

    return create_directory


@pytest.mark.parametrize("job", ["caption", "write", "train", "index"])
def test_a_rerun_recovers_from_a_fault_at_a_random_file_operation(job, jobs, create_workspace, faults):
    (command, read_result), rng = jobs[job], random.Random(job)
    baseline = faults.FaultyRun(directory := create_workspace("whole"), command).wait()
    expected = read_result(directory, baseline.stdout)
    assert baseline.status == 0 and expected
    for index, fault in enumerate(FAULTS[: 4 if job == "write" else None]):
        directory, event_index = (
            create_workspace(str(index)),
            rng.randrange(baseline.event_count // 10, baseline.event_count * 9 // 10),
        )
        faulty_run = faults.FaultyRun(directory, command, getattr(faults, fault), event_index).wait()
        assert faulty_run.status in {"kill_process": [-signal.SIGKILL], "fill_disk": [0, 1, 2]}.get(fault, [0]), (
            fault,
            event_index,
        )
        rerun = faults.FaultyRun(directory, command).wait()
        assert rerun.status == 0 and read_result(directory, rerun.stdout) == expected, (fault, event_index)


def test_concurrent_commands_share_an_empty_cache(jobs, create_workspace, faults):
    serial_directory, concurrent_directory = create_workspace("alone"), create_workspace("together")
    shutil.rmtree(concurrent_directory / "cache")
    selected_jobs = [jobs[name] for name in ("caption", "train", "index")]
    runs = [faults.FaultyRun(concurrent_directory, command) for command, _ in selected_jobs]
    for run, (command, read_result) in zip(runs, selected_jobs, strict=True):
        assert run.wait().status == 0
        assert read_result(concurrent_directory, run.stdout) == read_result(
            serial_directory, faults.FaultyRun(serial_directory, command).wait().stdout
        )


def test_ctrl_c_ends_a_call_that_python_cannot_interrupt():
    native_call = "hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)"
    mock_app = f"lambda *_, **__: (print(flush=True), {native_call})"
    script = f"import hashlib, cutline.cli.main as main; main.app = {mock_app}; main.run_program()"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].startswith(b"Interrupted.") and process.returncode == 130
        finally:
            process.kill()
