"""`run.py`: when it creates the environment, and how it configures the installer."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import run


class IndexHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.path == "/torch/" else 403)
        self.end_headers()


@pytest.fixture(autouse=True)
def index_url(monkeypatch):
    """A loopback server in place of PyTorch's index."""
    monkeypatch.setenv("no_proxy", "*")
    for variable in ("UV_TORCH_BACKEND", *run.UV_VARIABLES_BY_PIP_OPTION.values()):
        monkeypatch.delenv(variable, raising=False)
    with HTTPServer(("127.0.0.1", 0), IndexHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(run, "TORCH_INDEX_URL", f"{url}/torch/")
        yield url
        server.shutdown()


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("first")
    monkeypatch.setattr(run, "PYTHON", tmp_path / run.PYTHON.relative_to(run.ROOT))
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.setattr(run, "VENV", tmp_path / ".venv")
    return tmp_path


@pytest.mark.parametrize(("requested", "expected"), [(None, "auto"), ("cu126", "cu126"), ("", None)])
def test_uv_selects_the_pytorch_build_unless_the_user_does(monkeypatch, requested, expected):
    if requested is not None:
        monkeypatch.setenv("UV_TORCH_BACKEND", requested)
    assert run.build_uv_environment("").get("UV_TORCH_BACKEND") == expected


def test_the_default_build_is_installed_if_the_index_is_unreachable(index_url, monkeypatch):
    monkeypatch.setattr(run, "PROBE_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as unresponsive:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{listener.getsockname()[1]}/" for listener in (closed, unresponsive)]
        for url in (*urls, f"{index_url}/forbidden/"):
            monkeypatch.setattr(run, "TORCH_INDEX_URL", url)
            assert "UV_TORCH_BACKEND" not in run.build_uv_environment("")


def test_uv_gets_the_index_and_certificate_that_pip_would_use(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    environment = run.build_uv_environment(
        ":env:.index-url='https://example.org/simple?key=1'\nglobal.index-url='https://example.com/simple'\n"
        "global.cert='C:\\\\certs\\\\root.pem'\ninstall.proxy='http://127.0.0.1:2'\n"
    )
    assert environment["UV_DEFAULT_INDEX"] == "https://example.org/simple?key=1"
    assert environment["SSL_CERT_FILE"] == r"C:\certs\root.pem"
    assert environment["ALL_PROXY"] == "http://127.0.0.1:1"


@pytest.mark.parametrize(("failing_module", "installers"), [(None, ["uv"]), ("uv", ["uv", "pip"])])
def test_pip_installs_only_if_uv_fails(clone, monkeypatch, failing_module, installers):
    commands = []

    def record_step(*command, environment=None):
        commands.append(command)
        return command[2] != failing_module

    monkeypatch.setattr(run, "run_step", record_step)
    assert run.install_packages(".[web]")
    assert [command[2] for command in commands if ".[web]" in command] == installers


def test_the_installation_is_repeated_only_after_a_failure_or_a_change(clone, monkeypatch):
    run.VENV.mkdir()
    outcomes = [False, True, True]
    monkeypatch.setattr(run, "create_venv", lambda: True)
    monkeypatch.setattr(run, "install_packages", lambda requirement: outcomes.pop(0))
    with pytest.raises(SystemExit, match="installation failed"):
        run.ensure_installed("")
    for _ in range(2):
        run.ensure_installed("")
    assert outcomes == [True]
    (clone / "pyproject.toml").write_text("second")
    run.ensure_installed("")
    assert not outcomes


@pytest.mark.skipif(os.name == "nt", reason="replaces the interpreter with a shell script")
def test_an_environment_is_replaced_only_if_it_belongs_to_another_python(clone, monkeypatch):
    monkeypatch.setattr(run, "run_step", lambda *command: subprocess.call([*command, "--without-pip"]) == 0)
    assert run.create_venv()
    (package := run.VENV / "package").touch()
    assert run.create_venv()
    assert package.exists()

    run.PYTHON.unlink()
    run.PYTHON.write_text("#!/bin/sh\necho /another/python cpython-313\n")
    run.PYTHON.chmod(0o755)
    assert run.create_venv()
    assert not package.exists()
    assert run.read_output(run.PYTHON, "-c", "import sys; print(sys.version)").strip() == sys.version
