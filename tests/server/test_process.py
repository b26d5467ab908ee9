"""Tests of the server and its training child as operating system processes."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from cutline import CutlineError
from cutline.cli import serve as command
from cutline.datasets.sample import Sample
from cutline.server.services.training import MIN_CAPTIONS, select_training_samples
from tests.serving import Client, wait_until

requires_posix = pytest.mark.skipif(os.name == "nt", reason="it sends POSIX signals")


@contextmanager
def spawn_server(*arguments):
    command_line = [sys.executable, "-m", "cutline", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True) as process:
        try:
            port, token_path = re.search(
                r"http://127\.0\.0\.1:(\d+)/#token=TOKEN .* from (.+)", process.stderr.readline()
            ).groups()
            with Client(None, int(port), Path(token_path).read_text()) as client:
                yield process, client
        finally:
            process.kill()


@requires_posix
def test_server_responds_while_the_model_loads_and_exits_on_sigint(trained_directory):
    with spawn_server("--model", trained_directory) as (process, client):
        with socket.create_connection(("127.0.0.1", client.port)) as connection:
            headers = f"Host: localhost\r\nAuthorization: {client.headers['Authorization']}\r\nContent-Length: 1"
            connection.sendall(f"POST /api/caption HTTP/1.1\r\n{headers}\r\n\r\nx".encode())
            assert client.request_json("/app/status")["tasks"]["drafting"]["label"] == "Loading the model"
            process.send_signal(signal.SIGINT)
            assert process.wait(5) in (0, 130)
        assert "Traceback" not in process.stderr.read()


@requires_posix
@pytest.mark.parametrize("is_terminal", [True, False])
def test_token_is_in_a_private_file_and_printed_only_to_a_terminal(is_terminal, trained_directory, monkeypatch, capsys):
    tokens = []

    def read_token_file(server, listeners):
        path = Path(os.environ["CUTLINE_HOME"], "tokens", str(listeners[0].getsockname()[1]))
        assert path.stat().st_mode & 0o777 == 0o600
        tokens.append((path, path.read_text()))

    monkeypatch.setattr("uvicorn.Server.run", read_token_file)
    monkeypatch.setattr("cutline.server.run.AppState.start", lambda app_state: None)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    command.serve(port=0, model=str(trained_directory))
    [(path, token)], output = tokens, capsys.readouterr().err
    assert (f"/#token={token} " in output, token in output) == (is_terminal, is_terminal)
    assert (str(path) in output, path.exists()) == (True, False)


@requires_posix
def test_training_process_exits_when_the_server_is_killed(squares_table, trained_directory, tiny_siglip):
    long_training_options = ["--recipe", "fast", "--set", f"encoder.model={tiny_siglip}", "training.epochs=100000"]
    with spawn_server(
        squares_table, "--model", trained_directory, "--matcher", tiny_siglip, *long_training_options
    ) as (process, client):
        wait_until(lambda: client.post("/app/training").is_success)
        wait_until(lambda: client.request_json("/app/status")["tasks"]["training"]["label"] == "Training")
        process.kill()
        # The training process inherits this pipe, so end of file means that it has exited too.
        wait_until(
            lambda: select.select([process.stderr], [], [], 1)[0] and not os.read(process.stderr.fileno(), 999), 15
        )


def test_training_requires_min_captions_and_can_be_cancelled(client, serve, squares_table):
    assert "10 accepted captions" in client.post("/app/training").json()["detail"]
    with serve(squares_table) as client:
        client.wait_for_tasks()
        assert [client.post("/app/training").status_code for _ in range(2)] == [200, 409]
        client.post("/app/training/cancel")
        wait_until(lambda: not client.request_json("/app/status")["tasks"]["training"]["label"], 15)
        assert client.request_json("/app/status")["tasks"]["training"]["notes"] == ["Cancelled."]
        assert client.request_json("/app/training")["rounds"] == []


def test_min_captions_leaves_two_validation_images():
    samples = [Sample(n, str(n), bytes([n]), ("A text.",) * (n < MIN_CAPTIONS)) for n in range(30)]
    assert Counter(sample.split for sample in select_training_samples(samples)) == {"train": MIN_CAPTIONS - 2, "val": 2}


def test_startup_errors_name_the_cause(tmp_path, monkeypatch, capsys):
    with pytest.raises(CutlineError, match="no such file or directory"):
        command.serve(str(tmp_path / "gone"))
    with pytest.raises(CutlineError, match="nothing to serve"):
        command.serve(str(tmp_path), port=0)
    assert "no images" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket, pytest.raises(CutlineError, match="another `port`"):
        command.serve(port=occupied_socket.getsockname()[1])
    monkeypatch.setitem(sys.modules, "cutline.server.run", None)
    with pytest.raises(CutlineError, match="needs the extra web"):
        command.serve()
