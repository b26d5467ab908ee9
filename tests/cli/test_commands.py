import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

from cutline.cli.main import main

CUTLINE_COMMAND = [sys.executable, "-m", "cutline"]


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments):
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_cli


def format_set_flags(settings):
    return ["--set", *(f"{key}={value}" for key, value in settings.items())]


@pytest.mark.parametrize("command", [[], ["caption"], ["train"]])
def test_help_imports_no_deep_learning_library(command):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *CUTLINE_COMMAND[1:], *command, "--help"],
        capture_output=True,
        encoding="utf-8",
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "Usage: cutline" in process.stdout
    assert "cyclopts" in imported_modules and not {"torch", "transformers", "openvino"} & imported_modules


def test_inspect_train_evaluate_caption_and_score_work_end_to_end(run_cli, squares_table, tiny_settings, tmp_path):
    model, captions = tmp_path / "model", tmp_path / "captions.csv"
    status, out, _ = run_cli("inspect", squares_table, "--json")
    assert (status, json.loads(out)["splits"]) == (0, {"train": 32, "val": 8, "test": 8})
    status, out, _ = run_cli(
        "train", squares_table, "--out", model, "--recipe", "fast", *format_set_flags(tiny_settings), "--json"
    )
    assert (status, json.loads(out)["train_pictures"]) == (0, 32)
    status, out, _ = run_cli("evaluate", squares_table, "--model", model, "--metrics", "bleu_4,cider", "--json")
    assert (status, json.loads(out)["bleu_4"], json.loads(out)["images"]) == (0, pytest.approx(100), 8)
    assert run_cli("caption", squares_table, "--split", "test", "--model", model, "--out", captions)[:2] == (0, "")
    status, out, _ = run_cli("score", captions, squares_table, "--metrics", "rouge_l", "--json")
    assert (status, json.loads(out)["rouge_l"]) == (0, pytest.approx(100))


def test_exit_status_distinguishes_success_partial_failure_and_failure(
    run_cli, trained_directory, squares_table, tmp_path
):
    shutil.copy(squares_table.parent / "001.png", tmp_path / "gut ä.png")
    assert run_cli("caption", tmp_path, "--model", trained_directory)[:2] == (0, "gut ä.png\tA red square on white.\n")
    (tmp_path / "bad.jpg").write_bytes(b"")
    status, out, error = run_cli("caption", tmp_path, "--model", trained_directory, "--json")
    assert status == 1 and "bad.jpg" in error
    assert [list(row) for row in json.loads(out)] == [["image", "caption", "confidence"]]
    assert run_cli("caption", tmp_path / "bad.jpg", "--model", trained_directory)[0] == 2
    assert (run_cli("inspect", tmp_path / "gut ä.png")[0], run_cli("inspect", tmp_path)[0]) == (0, 1)


def test_two_images_are_enough_to_train(run_cli, squares_table, tiny_settings, tmp_path):
    status, out, _ = run_cli(
        "train",
        squares_table,
        "--out",
        tmp_path,
        "--limit",
        2,
        *format_set_flags(tiny_settings | {"training.epochs": 2}),
    )
    assert status == 0 and "Validation on 1 of the images" in out


@pytest.mark.parametrize(
    "arguments",
    [["caption"], ["caption", "nowhere"], ["caption", ".", "--beam", "x"], ["train", ".", "--out", "m", "--set", "x"]],
)
def test_invalid_arguments_print_an_error_without_a_traceback(run_cli, arguments):
    status, out, error = run_cli(*arguments)
    assert (status, out) == (2, "")
    assert "Error" in error and "Traceback" not in error


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_training_without_a_traceback(squares_table, tiny_settings, tmp_path):
    command = [
        *CUTLINE_COMMAND,
        "train",
        squares_table,
        "--out",
        tmp_path / "model",
        *format_set_flags(tiny_settings | {"training.epochs": 9000}),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Training") for line in process.stderr)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "Interrupted. Run the same command to finish.\n"
    # Python ends by the signal itself, which a shell shows as 130, if it came while an import ran `exec`.
    assert process.returncode in (130, -signal.SIGINT)


def test_ctrl_c_during_class_creation_is_reported_as_an_interrupt(run_cli, monkeypatch):
    class Interrupted:
        def __set_name__(self, owner, name):
            raise KeyboardInterrupt

    monkeypatch.setattr("cutline.cli.main.app", lambda *_, **__: type("Imported", (), {"field": Interrupted()}))
    assert run_cli("caption", ".") == (130, "", "Interrupted. Run the same command to finish.\n")


@pytest.mark.parametrize("setup", ["import triton", "import sys, triton; del sys.modules['triton']"])
def test_no_leak_report_is_printed_at_exit(setup):
    pytest.importorskip("triton")
    script = f"{setup}; from cutline.cli.main import run_program; run_program()"
    process = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
