"""Measures one side of a comparison: the median time, the peak memory and the output's quality."""

import os
import shutil
import statistics
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from processes import TimedRun, start_peer

import cutline
from timing.inputs import invalidate_cached_features
from timing.interfaces import TIMEOUT_SECONDS

MAX_ROUNDS = 5
WARM_EQUIVALENT_SECONDS = 15  # A peer's first run of this duration also counts as its warm run.
OFFLINE = {"HF_HUB_OFFLINE": "1"}  # Otherwise transformers asks the hub about each file.


@dataclass
class Measurement:
    seconds: float | None = None
    memory: float | None = None
    rounds: int = 0
    quality: str = ""
    encoding_seconds: float | None = None
    """The part of a peer's time that encodes the images."""
    error: str | None = None


def try_measure(measure, *arguments):
    """Return the result of `measure`, or a failed `Measurement` if it raises."""
    try:
        return measure(*arguments)
    except Exception as error:
        traceback.print_exc()
        return Measurement(error=(str(error).strip() or repr(error)).splitlines()[-1][:200])


def run_rounds(run, job, time_budget, warm=False):
    """Repeat `run(job)` while another round fits in `time_budget` seconds. A warm search runs every query."""
    queries, rounds = job.get("queries"), []
    while True:
        rounds.append(run(job | {"query": queries[len(rounds)]} if queries else job))
        projected_seconds = sum(timed_run.seconds for timed_run in rounds) + rounds[-1].seconds
        if (
            len(rounds) == len(queries)
            if queries and warm
            else len(rounds) == MAX_ROUNDS or projected_seconds > time_budget
        ):
            return rounds


def summarize_runs(job, rounds):
    seconds, memory = (
        statistics.median(timed_run.seconds for timed_run in rounds),
        max(timed_run.memory for timed_run in rounds),
    )
    return Measurement(seconds, memory, len(rounds), format_quality(job, [timed_run.output for timed_run in rounds]))


def format_quality(job, outputs):
    """Raises RuntimeError if `outputs` show that the job was not completed."""
    task, output = job["task"], outputs[0]
    if task in ("caption", "train") and isinstance(output, list):
        references = job["references"][-(job["validation"] or job["count"]) :]
        if len(output) != len(references) or (task == "caption" and not all(output)):
            raise RuntimeError(f"{sum(map(bool, output))} captions were returned for {len(references)} images.")
        if len(output) > 1:
            output = cutline.score(dict(enumerate(output)), dict(enumerate(references)), metrics="cider").cider
    if task in ("caption", "train", "evaluate", "score"):
        return f"CIDEr {output:.1f}" if (job.get("validation") or job["count"]) > 1 else ""
    if (task in ("search", "explain") and not output) or (task == "inspect" and output != job["count"]):
        raise RuntimeError(f"{task} gave {output}.")
    if task == "search" and len(outputs) == len(job["queries"]):
        is_correct = [hits[0] == job["images"][index % job["count"]].name for index, hits in enumerate(outputs)]
        return f"R@1 {100 * statistics.fmean(is_correct):.0f}"
    return ""


def reset_caches(job):
    """Invalidate everything that Cutline could reuse for `job`."""
    if job["task"] not in ("score", "search", "inspect"):
        invalidate_cached_features(job["images"])
    if job["task"] == "train":
        for directory in (job["out"], Path(os.environ["CUTLINE_CACHE"], "words")):
            shutil.rmtree(directory, ignore_errors=True)
    return job


def list_compiled_artifacts():
    """Return the files that are cached once per machine. Image features are in deeper directories."""
    paths = Path(os.environ["CUTLINE_CACHE"]).glob("*/*")
    return {path for path in paths if path.is_file() and path.parent.name not in ("words", "pins")}


def measure_cutline(interface, job, time_budget, warm, report_first_run):
    """A round that creates compiled artifacts is passed to `report_first_run` and repeated."""

    def run(job):
        before, timed_run = list_compiled_artifacts(), interface(reset_caches(job))
        if new_artifacts := list_compiled_artifacts() - before:
            report_first_run(
                Measurement(timed_run.seconds, timed_run.memory, 1),
                sorted({path.parent.name for path in new_artifacts}),
            )
            return interface(reset_caches(job))
        return timed_run

    if warm:
        interface.prepare(job)
    return summarize_runs(job, run_rounds(run, job, time_budget, warm))


def measure_peer(name, job, time_budget, warm_time_budget):
    """Measure the peer as a whole script, and warm in the first of those processes."""
    warm, encodings = [], []

    def run(process, job):
        process.set_timeout(TIMEOUT_SECONDS)
        result = process.run_job(job)
        encodings.append(result.get("encoding"))
        return TimedRun(result["output"], result["seconds"], process.memory)

    def run_script(job):
        with start_peer(name, **OFFLINE) as process:
            first_run = run(process, job)
            whole_run = first_run._replace(seconds=time.perf_counter() - process.start_time)
            if not warm:
                # A search has further queries, and the first scores wait for Java to start.
                is_long = first_run.seconds > WARM_EQUIVALENT_SECONDS and job["task"] not in ("search", "score")
                warm.extend(
                    [first_run] if is_long else run_rounds(lambda job: run(process, job), job, warm_time_budget, True)
                )
        return whole_run

    measurements = summarize_runs(job, run_rounds(run_script, job, time_budget)), summarize_runs(job, warm)
    for measurement in measurements:
        measurement.encoding_seconds = encodings[0] and min(encodings)
    return measurements
