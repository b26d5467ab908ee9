"""Time every feature against its peer, as a command, in Python and over HTTP, at three sizes.

    python benchmarks/speed.py DATA_DIRECTORY [FEATURE...]

A command is compared with the peer's whole script, and Python and HTTP with the peer's loaded model. The ratio is the
peer's time divided by Cutline's. Each round's images are uncached, except for `search`. A round that compiles an
encoder is reported separately. Short runs give the median of several. Memory is the peak of the process tree.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from peers import DEFAULT_CAPTION_MODEL, PROMPT
from processes import PEER_ENVIRONMENT, run_python
from timing.features import FEATURES, get_input_count, get_peer_settings
from timing.interfaces import TIMEOUT_SECONDS, HttpInterface, PythonInterface, run_cli_job
from timing.measurement import (
    OFFLINE,
    Measurement,
    measure_cutline,
    measure_peer,
    reset_caches,
    summarize_runs,
    try_measure,
)
from timing.table import Table

SIZES, INTERFACES = ("one", "usual", "ten"), ("command", "python", "http")
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
WARM_UP_IMAGES = 5  # Enough images for a full batch of an encoder.
WARM_BUDGET_FRACTION = 0.3  # The fraction of a command's time budget.


def measure_tuned_peer(peer, job, options):
    """Measure the peer as a whole script and with its model loaded."""
    job = job | get_peer_settings(peer, job, options)
    return measure_peer(peer, job, options.time_budget, WARM_BUDGET_FRACTION * options.time_budget)


def measure_pipeline_script(script, job, options):
    """A whole script for one image. With its defaults it takes long enough for one round."""
    is_tuned = script == "pipeline_tuned"
    dtype = [get_peer_settings("smolvlm", job, options)["dtype"]] if is_tuned else []
    arguments = (
        Path(__file__).parent / "peers" / f"{script}.py",
        DEFAULT_CAPTION_MODEL,
        job["images"][0],
        PROMPT,
        *dtype,
    )
    count = 3 if is_tuned and options.time_budget else 1
    rounds = [run_python(*arguments, timeout=TIMEOUT_SECONDS, **PEER_ENVIRONMENT, **OFFLINE) for _ in range(count)]
    return summarize_runs(job, [run._replace(output=[run.output.strip()]) for run in rounds])


def compare_feature(name, size, warm_interfaces, table, options):
    """Add the rows of one feature at one size."""
    feature, count = FEATURES[name], get_input_count(name, size, options)
    label = {1: "own caption"}.get(count, f"{count} words") if name == "explain" else f"{count:,}"
    if isinstance(job := try_measure(feature.create_job, options, count), Measurement):
        return table.add_result(name, label, "all", job)
    peers = {feature.peer_name: feature.peer}
    if name == "general" and options.llama_cpp:
        peers["llama.cpp"] = "llama:caption"
    peer_measurements = {title: try_measure(measure_tuned_peer, peer, job, options) for title, peer in peers.items()}

    for interface in options.interfaces:
        if interface == "http" and job["task"] not in HttpInterface.TASKS:
            table.add_result(name, label, interface, None)
            continue

        def report_first_run(measurement, cache_names, interface=interface):
            table.add_result(name, label, f"{interface}, first run, creating {', '.join(cache_names)}", measurement)

        is_warm = interface in warm_interfaces
        time_budget = options.time_budget * (WARM_BUDGET_FRACTION if is_warm else 1)
        measurement = try_measure(
            measure_cutline, warm_interfaces.get(interface, run_cli_job), job, time_budget, is_warm, report_first_run
        )
        for title, measurements in peer_measurements.items():
            table.add_result(
                name,
                label,
                interface,
                measurement,
                title,
                measurements if isinstance(measurements, Measurement) else measurements[is_warm],
            )
        if (name, size, interface) == ("general", "one", "command"):
            for title, script in (
                ("`pipeline`, defaults", "pipeline_default"),
                ("`pipeline`, one tile", "pipeline_tuned"),
            ):
                table.add_result(
                    name,
                    label,
                    interface,
                    measurement,
                    title,
                    try_measure(measure_pipeline_script, script, job, options),
                )


def time_feature(name, table, options):
    def create_warm_up_job():
        return reset_caches(FEATURES[name].create_job(options, WARM_UP_IMAGES))

    with PythonInterface(create_warm_up_job) as python_interface, HttpInterface(create_warm_up_job) as http_interface:
        for size in options.sizes:
            compare_feature(name, size, {"python": python_interface, "http": http_interface}, table, options)


def parse_arguments():
    def resolve_path(name):
        return Path(name).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=resolve_path, help="with flickr8k/ and coco/")
    add("features", nargs="*", help=f"any of {', '.join(FEATURES)}")
    add("--sizes", nargs="+", choices=SIZES)
    add("--interfaces", nargs="+", choices=INTERFACES)
    add("--avx2", action="store_true", help="cap both sides; by default general, fast and index, usual, without HTTP")
    add(
        "--work",
        type=resolve_path,
        help="a directory to keep compiled encoders, models, the peers' settings and the results in",
    )
    add(
        "--fast",
        type=resolve_path,
        help="a model in place of the one from train's largest run, which the peer's matches",
    )
    add("--adapted", type=resolve_path, help="a model in place of one trained here")
    add(
        "--llama-cpp",
        type=resolve_path,
        help="the directory of llama-server: a second peer for general; needs the package gguf",
    )
    add("--scale", type=float, default=1, help="multiplies the usual and tenfold sizes")
    add("--time-budget", type=float, default=10, help="seconds that one command's rounds may take together")
    options = parser.parse_intermixed_args()
    if unknown := set(options.features) - FEATURES.keys():
        parser.error(f"no such feature: {', '.join(unknown)}")
    if options.avx2 and options.llama_cpp:
        parser.error("llama.cpp ignores the cap of --avx2")
    options.features = options.features or (["general", "fast", "index"] if options.avx2 else list(FEATURES))
    options.sizes = sorted(options.sizes or (["usual"] if options.avx2 else SIZES), key=SIZES.index)
    options.interfaces = options.interfaces or INTERFACES[: 2 if options.avx2 else 3]
    return options


def main():
    options, start_time = parse_arguments(), time.perf_counter()
    with nullcontext(options.work) if options.work else tempfile.TemporaryDirectory() as directory:
        for name in ("inputs", "settings"):
            Path(directory, name).mkdir(parents=True, exist_ok=True)
        os.chdir(directory)
        os.environ.update(AVX2 if options.avx2 else {})
        os.environ["CUTLINE_CACHE"] = str(Path(directory, "cache" + "-avx2" * options.avx2))
        os.environ["CUTLINE_HOME"] = str(Path(directory, "home"))
        table = Table("results" + "-avx2" * options.avx2)
        for name in options.features:
            time_feature(name, table, options)
            print(f"{name} was done after {time.perf_counter() - start_time:.0f} s.", file=sys.stderr)
        table.write_line("")
        for file in sorted(Path("settings").glob("*.json")):
            if file.stem.endswith("-avx2") == options.avx2:
                table.write_line(f"- The peer `{file.stem}` ran with {file.read_text()}.")


if __name__ == "__main__":
    os.environ["CUTLINE_PRESET"] = "brief"  # benchmarks/presets.py measures the verified presets.
    main()
