"""Runs subprocesses and measures their time and peak memory."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

WORKER = Path(__file__).with_name("worker.py")
# glibc then keeps large blocks instead of paging them in afresh, which helps transformers most. Only peers get it.
PEER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31)}
PEER_ENVIRONMENT["GOMP_SPINCOUNT"] = "300000"  # The default, which importing Cutline lowers.


class TimedRun(NamedTuple):
    output: Any
    seconds: float
    memory: float
    """In GB."""


class Process(AbstractContextManager):
    """A Python subprocess. The resident memory of its process tree is sampled every 0.1 s."""

    def __init__(self, *arguments, **environment):
        known_pids = set(psutil.pids())
        self.memory, self.deadline, self.start_time = 0.0, math.inf, time.perf_counter()
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log, "text": True}
        self.child = subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | environment, **streams)
        self._root = psutil.Process(self.child.pid)
        threading.Thread(target=self._monitor, args=[known_pids], daemon=True).start()

    def __exit__(self, *_):
        with suppress(OSError, subprocess.TimeoutExpired):
            self.child.stdin.close()
            self.child.wait(5)
        self._kill()
        self.child.wait()

    def set_timeout(self, seconds):
        """Kill the process after `seconds`, unless this is called again."""
        self.deadline = time.perf_counter() + seconds

    def read_log(self):
        self._log.seek(0)
        return self._log.read()

    def create_error(self):
        has_timed_out = time.perf_counter() > self.deadline
        return RuntimeError(
            f"{self.read_log()[-3000:]}{'The process timed out.' * has_timed_out}".strip()
            or "The process exited without output."
        )

    def run_job(self, job):
        """Send `job` to `worker.py` and return its result."""
        with suppress(BrokenPipeError):
            print(json.dumps(job, default=str), file=self.child.stdin, flush=True)
        if not (line := self.child.stdout.readline()):
            raise self.create_error()
        return json.loads(line)

    def _monitor(self, known_pids):
        """Look up the parent of new processes only: doing so for all would cost 2% of a core."""
        children = {}
        while self._root.is_running():
            running, child_memory = set(psutil.pids()), []
            for pid in sorted(running - known_pids):
                with suppress(psutil.Error):
                    if (process := psutil.Process(pid)).ppid() in (self._root.pid, *children):
                        children[pid] = process
            known_pids, children = running, {pid: child for pid, child in children.items() if pid in running}
            for child in children.values():
                with suppress(psutil.Error):
                    child_memory.append(child.memory_info())
            with suppress(psutil.Error):
                root_memory = self._root.memory_info()
                # Until it has loaded its program, a new child shows its parent's memory.
                self.memory = max(
                    self.memory,
                    (root_memory.rss + sum(info.rss for info in child_memory if info.vms != root_memory.vms)) / 1e9,
                )
            if time.perf_counter() > self.deadline:
                self._kill()
            time.sleep(0.1)

    def _kill(self):
        with suppress(psutil.Error):
            for process in (self._root, *self._root.children(recursive=True)):
                process.kill()


def run_python(*arguments, timeout=math.inf, **environment):
    """Run Python to completion. The result's `output` is its stdout."""
    with Process(*arguments, **environment) as process:
        process.set_timeout(timeout)
        stdout = process.child.stdout.read()
        if process.child.wait():
            raise process.create_error()
        return TimedRun(stdout, time.perf_counter() - process.start_time, process.memory)


def run_command(*arguments, **options):
    """Run a Cutline command. The result's `output` is its parsed JSON."""
    stdout, *measurements = run_python("-m", "cutline", *arguments, "--json", **options)
    return TimedRun(json.loads(stdout), *measurements)


def start_peer(name, **environment):
    """Start a worker for a function of `peers`, such as `siglip:index`."""
    return Process(WORKER, f"peers.{name}", **PEER_ENVIRONMENT, **environment)


def run_peer_job(name, job, timeout=math.inf):
    """Run one job in a new peer process and return its result."""
    with start_peer(name) as process:
        process.set_timeout(timeout)
        return process.run_job(job)
