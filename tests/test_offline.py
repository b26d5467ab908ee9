"""The default preset and the real default models, in a network namespace that has only loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cutline.cli.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"
# One loopback address is left without a route, to simulate an external host.
NETWORK_SETUP = 'ip link set lo up && ip route add throw 127.0.0.2 table local && exec "$@"'
NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK_SETUP, "-"]
# The kernel counts unroutable packets from any library. The script's last step verifies that counter.
SCRIPT = """
import contextlib, json, socket, sys
from cutline.cli.main import main
from tests.serving import start_server

def run_command(command):
    if command[0] != "serve":
        return main(command)
    with start_server(command[1]) as client:
        server_addresses.append(("127.0.0.1", client.port))
        client.wait_for_tasks().request_json("/api/search?q=cat")
        return client.post("/api/caption", content=open(command[1] + "/cat.jpg", "rb").read()).is_error

def record_address(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        addresses.append(arguments[1] if event == "socket.connect" else arguments[:2])

def count_unroutable_packets():
    names, values = [line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:")]
    return int(values[names.index("OutNoRoutes")])

addresses, server_addresses = [], []
sys.addaudithook(record_address)
result = {"statuses": [run_command(command) for command in json.loads(sys.argv[1])]}
packet_count = count_unroutable_packets()
result["attempts"] = sum(address not in server_addresses for address in addresses) + packet_count
with contextlib.suppress(OSError):
    socket.socket().connect(("127.0.0.2", 9))
print(json.dumps(result | {"counted": count_unroutable_packets() > packet_count}))
"""


@pytest.fixture(autouse=True)
def require_network_namespace():
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")


@pytest.fixture(autouse=True)
def use_default_preset(monkeypatch):
    monkeypatch.delenv("CUTLINE_PRESET")


def run_isolated(commands, **variables):
    # Libraries that report usage disable their telemetry under CI and pytest.
    environment = {
        name: value for name, value in os.environ.items() if name != "CI" and not re.search("PYTEST|TELEMETRY", name)
    }
    command = [*NAMESPACE_COMMAND, sys.executable, "-c", SCRIPT, json.dumps(commands)]
    process = subprocess.run(command, cwd=EXAMPLES.parent, env=environment | variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1]), process.stderr


def test_no_command_attempts_a_connection_once_its_models_are_cached(squares_table, tmp_path):
    def build_commands(directory):
        directory.mkdir()
        table, model, cat_path = str(squares_table), str(directory / "model"), str(EXAMPLES / "cat.jpg")
        return [
            ["caption", cat_path],
            ["train", table, "--out", model, "--limit", "6", "--set", "training.epochs=1", "comparison.pictures=0"],
            ["evaluate", table, "--model", model, "--limit", "2", "--metrics", "cider"],
            ["score", table, table, "--metrics", "bleu_4"],
            ["inspect", table],
            ["search", str(EXAMPLES), "a cat"],
            ["explain", cat_path, "--model", model, "--out", str(directory / "cat.html")],
        ]

    (image_directory := tmp_path / "images").mkdir()  # The server drafts a caption for each of its images.
    shutil.copy(EXAMPLES / "cat.jpg", image_directory)
    assert not any(map(main, build_commands(tmp_path / "online")))
    result, stderr = run_isolated([*build_commands(tmp_path / "offline"), ["serve", str(image_directory)]])
    assert result == {"statuses": [0] * 8, "attempts": 0, "counted": True}, stderr


def test_a_failed_model_download_gives_one_error_message(tmp_path):
    empty_hub_cache = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path))
    result, stderr = run_isolated([["caption", str(EXAMPLES)]], HF_ENDPOINT="http://127.0.0.2:9", **empty_hub_cache)
    assert result["statuses"] == [2]
    assert re.fullmatch(r"Error: \S+ is not a directory, and .* could not be downloaded .*\n", stderr)
