"""Install Cutline into `.venv` on first use, then run it.

python run.py caption examples    any cutline command
python run.py test                the tests; further arguments go to pytest
"""

import ast
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH_INDEX_URL = "https://download.pytorch.org/whl/cpu/torch/"
PROBE_TIMEOUT_SECONDS = 3
UV_VARIABLES_BY_PIP_OPTION = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE", "proxy": "ALL_PROXY"}


def is_reachable(url, timeout_seconds):
    """Whether a HEAD request succeeds in time. A socket timeout alone would not limit name resolution."""
    from urllib.request import Request, urlopen

    succeeded = threading.Event()

    def send_request():
        request = Request(url, method="HEAD", headers={"User-Agent": "cutline"})
        with suppress(Exception), urlopen(request, timeout=timeout_seconds):
            succeeded.set()

    thread = threading.Thread(target=send_request, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    return succeeded.is_set()


def build_uv_environment(pip_config):
    """The environment for uv, which reads no pip settings. `pip_config` is the output of `pip config list`."""
    pip_options = dict(line.split("=", 1) for line in pip_config.splitlines() if "=" in line)
    defaults = {"UV_SYSTEM_CERTS": "1"}
    for section in ("global", "install", ":env:"):  # In ascending precedence.
        for option, variable in UV_VARIABLES_BY_PIP_OPTION.items():
            if f"{section}.{option}" in pip_options:
                defaults[variable] = ast.literal_eval(pip_options[f"{section}.{option}"])
    if "UV_TORCH_BACKEND" not in os.environ and is_reachable(TORCH_INDEX_URL, PROBE_TIMEOUT_SECONDS):
        defaults["UV_TORCH_BACKEND"] = "auto"  # Without a GPU this selects the CPU build, and no CUDA is downloaded.
    environment = {**defaults, **os.environ}
    if environment.get("UV_TORCH_BACKEND") == "":
        del environment["UV_TORCH_BACKEND"]
    return environment


def run_step(*command, environment=None):
    """Whether the command succeeded. Standard output is reserved for Cutline's results."""
    return subprocess.call(command, cwd=ROOT, env=environment, stdout=sys.stderr) == 0


def read_output(*command):
    """The command's standard output, which is empty if it cannot start."""
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    return ""


def create_venv():
    """Keep an existing environment only if it was made from this Python installation."""
    query = "import os, sys; print(ascii(os.path.realpath(sys.base_prefix)), sys.implementation.cache_tag)"
    is_stale = (VENV / "pyvenv.cfg").exists() and (
        read_output(PYTHON, "-c", query) != read_output(sys.executable, "-c", query)
    )
    if is_stale:
        print(f"{VENV} belongs to another Python and is replaced.", file=sys.stderr, flush=True)
    return run_step(sys.executable, "-m", "venv", *(["--clear"] if is_stale else []), VENV)


def install_packages(requirement):
    """Try uv first. pip supports every pip setting, but cannot select a PyTorch build."""
    pip, arguments = (PYTHON, "-m", "pip"), ("install", "--quiet", "--editable", requirement)
    if run_step(*pip, "install", "--quiet", "uv>=0.14"):
        environment = build_uv_environment(read_output(*pip, "config", "list"))
        if run_step(PYTHON, "-m", "uv", "pip", *arguments, "--python", PYTHON, environment=environment):
            return True
    print("Installing with uv failed. Trying pip.", file=sys.stderr, flush=True)
    return run_step(*pip, *arguments)


def ensure_installed(extras):
    """Install once, and again whenever the requirements, the interpreter or the clone's location change."""
    stamp = VENV / f"installed{extras}"
    fingerprint = ascii((sys.base_prefix, sys.version, ROOT)).encode() + (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == fingerprint:
        return
    print(f"Installing Cutline into {VENV}. This can take a few minutes, once.", file=sys.stderr, flush=True)
    if not (create_venv() and install_packages(f".{extras}")):
        sys.exit("The installation failed; the lines above say why.")
    stamp.write_bytes(fingerprint)


def main():
    if sys.version_info < (3, 14):
        sys.exit(f"Cutline needs Python 3.14 or later, and {sys.executable} is {sys.version.split()[0]}.")
    testing = sys.argv[1:2] == ["test"]
    ensure_installed("[dev]" if testing else "[web]" if sys.argv[1:2] == ["serve"] else "")
    command = [PYTHON, "-m", "pytest", *sys.argv[2:]] if testing else [PYTHON, "-P", "-m", "cutline", *sys.argv[1:]]
    with subprocess.Popen(command, cwd=ROOT if testing else None) as process:
        while True:
            with suppress(KeyboardInterrupt):  # The child receives the signal too, and handles it.
                return process.wait()


if __name__ == "__main__":
    sys.exit(main())
