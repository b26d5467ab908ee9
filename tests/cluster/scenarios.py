"""Scenarios that test_ray.py runs in a loopback-only network namespace. Each prints its observations as JSON."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import ray
from PIL import Image

import cutline
from cutline.cli.main import main
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.config import RuntimeConfig

HEAD_ADDRESS = "127.0.0.2:6379"
RAY_START_COMMAND = [
    sys.executable,
    "-m",
    "ray.scripts.scripts",
    "start",
    "--block",
    "--num-cpus=1",
    "--object-store-memory=99000000",
]


def count_unroutable_packets():
    """Return the kernel's count of packets without a route, from all processes in the namespace."""
    names, values = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line[:3] == "Ip:"]
    return int(values[names.index("OutNoRoutes")])


def is_route_counter_working():
    initial_count = count_unroutable_packets()
    subprocess.run(["ip", "address", "flush", "dev", "lo"], check=True)
    with contextlib.suppress(OSError):
        socket.socket().connect(("127.0.0.1", 9))
    return count_unroutable_packets() > initial_count


def list_other_processes():
    """Return the other processes in this network namespace."""
    processes, namespace = [], Path("/proc/self/ns/net").readlink()
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and Path(f"/proc/{process.pid}/ns/net").readlink() == namespace:
                processes.append(process)
    return processes


def list_remaining_processes():
    return [
        process.name() for process in psutil.wait_procs(list_other_processes(), 15)[1] if process.status() != "zombie"
    ]


def get_error_message(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except cutline.CutlineError as error:
        return str(error)


def run_private_ray(data, model):
    """Run a command that starts a private Ray instance, and send SIGINT after the first caption."""
    command = [sys.executable, "-m", "cutline", "caption", data, "--model", model, "--beam", "64"]
    command += ["--rescore", "faults:StallingRescorer", "--ray"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        listening_addresses = {
            connection.laddr.ip for connection in psutil.net_connections() if connection.status == "LISTEN"
        }
        process.send_signal(2)
        start_time = time.monotonic()
        exit_code, seconds = process.wait(), time.monotonic() - start_time
        observations = {
            "first line": first_line,
            "listening": sorted(listening_addresses),
            "exit code": exit_code,
            "seconds": seconds,
        }
        observations |= {"remaining processes": list_remaining_processes(), "errors": process.stderr.read()}
    return observations | {"unroutable": count_unroutable_packets(), "counter works": is_route_counter_working()}


@contextlib.contextmanager
def start_two_nodes(hidden_directory, ray_directory):
    """The second node has its own cache and cannot read `hidden_directory`."""
    Path(ray_directory, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(RAY_AUTH_TOKEN="test" * 16, RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="none")
    shutil.copytree(Path(os.environ["CUTLINE_CACHE"], "towers"), Path(ray_directory, "cache/towers"))
    output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {
        "HOME": ray_directory,
        "RAY_TMPDIR": ray_directory,
        "RAY_worker_niceness": "0",
        "TEST_NODE": f"{ray_directory}/node-1",
    }
    mount_command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden_directory]
    head_command = [*RAY_START_COMMAND, "--head", "--node-ip-address=127.0.0.2", "--include-dashboard=false"]
    worker_command = [
        *mount_command,
        *RAY_START_COMMAND,
        f"--address={HEAD_ADDRESS}",
        "--node-ip-address=127.0.0.3",
        "--min-worker-port=20000",
    ]
    nodes = [subprocess.Popen(head_command, env=environment, **output_options)]
    try:
        environment |= {"CUTLINE_CACHE": f"{ray_directory}/cache", "TEST_NODE": f"{ray_directory}/node-2"}
        nodes.append(subprocess.Popen([*worker_command, "--max-worker-port=21000"], env=environment, **output_options))
        while sum(process.name() == "raylet" for process in list_other_processes()) < 2:
            assert all(node.poll() is None for node in nodes)
            time.sleep(0.3)
        yield
    finally:
        ray.shutdown()
        for process in list_other_processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def run_cluster(hidden_directory, data, model, search_model, archive, settings, ray_directory):
    observations, model = {}, cutline.load(model)
    rotated_image = Image.open(f"{data}/000.png")
    rotated_image.getexif()[0x0112] = 6
    sources = [data, rotated_image, Image.new("RGB", (0, 0)), f"{hidden_directory}/absent.png"]
    options = {"beam": 64, "template": "{stem}: {caption}", "rescore": "faults:CrashingRescorer"}

    def to_rows(captions):
        return [[row.image, row.caption, row.confidence, row.error, row.image_key] for row in captions]

    def run_search(directory, **options):
        return cutline.search(directory, "a dog", model=search_model, top=999, nearest=True, **options).to_json()

    def train_model(out, **options):
        return cutline.train(
            f"{hidden_directory}/table.csv", out, set=json.loads(settings), **options
        ).backend.fingerprint

    with start_two_nodes(hidden_directory, ray_directory):
        observations["captions"] = to_rows(
            model.caption(sources, out=f"{hidden_directory}/ray.jsonl", ray=HEAD_ADDRESS, **options)
        )
        observations["killed"], observations["still connected"] = (
            Path(ray_directory, "killed").exists(),
            ray.is_initialized(),
        )
        observations["shipped"] = sorted({path.name for path in Path(ray_directory).glob("cache/shipped/*/*")})
        observations["remote encodings"] = len(list(Path(ray_directory).glob("cache/pooled/*/*/*")))

        ray.init(HEAD_ADDRESS, log_to_driver=False)  # From here on, the program owns the connection.
        with mock.patch("cutline.vision.encoder.load_session", side_effect=AssertionError("encoded by the driver")):
            observations["indexed"] = main(["search", data, "--model", search_model, "--ray"])
            observations["url hits"] = run_search(f"zip://::{archive}", ray=True)
            observations["trained"] = train_model(f"{hidden_directory}/on-ray", ray=True)
        observations["hits"], observations["left running"] = run_search(data), ray.is_initialized()

        uncached_images = [Image.fromarray(np.full((8, 8, 3), shade, np.uint8)) for shade in range(20)]
        embedder = DualEncoder(search_model, RuntimeConfig("torch", "mps", "fp16")).embedder
        with open_executor(True) as executor:
            observations["other runtime"] = get_error_message(list, embedder.encode(uncached_images, executor))
        observations["other address"] = get_error_message(model.caption, data, ray="127.0.0.2:6380")

    os.environ["CUTLINE_CACHE"] = f"{ray_directory}/fresh"
    shutil.copytree(Path(ray_directory, "cache/towers"), Path(ray_directory, "fresh/towers"))
    observations["local captions"] = to_rows(
        cutline.caption(sources, model=model.name, out=f"{hidden_directory}/one.jsonl", **options)
    )
    observations["local trained"] = train_model(f"{hidden_directory}/local")
    return observations | {"local hits": run_search(data), "local url hits": run_search(f"zip://::{archive}")}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
