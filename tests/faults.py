"""Fault injection: runs a command in a subprocess and triggers a fault at its nth file operation."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

_FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.truncate", "os.utime", "sqlite3.connect"}
_CONTEXT = multiprocessing.get_context("forkserver")  # The fork server imports the slow modules once.
_CONTEXT.set_forkserver_preload(
    ["cutline.api.train.run", "cutline.api.caption.run", "cutline.cli.main", "torch._dynamo", __name__]
)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    """Limit file sizes to 150 bytes. A write that crosses the limit is truncated."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))


def delete_cache():
    shutil.rmtree(os.environ["CUTLINE_CACHE"], ignore_errors=True)


def corrupt_cache():
    for path in filter(Path.is_file, Path(os.environ["CUTLINE_CACHE"]).rglob("*")):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"\xff" * (path.stat().st_size // 4))


class FaultyRun:
    """A command whose files, cache and database are all in `directory`. It calls `fault` at `event_index`."""

    def __init__(self, directory, arguments, fault=None, event_index=-1):
        self._receiver, sender = _CONTEXT.Pipe(False)
        self._process = _CONTEXT.Process(
            target=_run_command, args=(directory, list(map(str, arguments)), fault, event_index, sender)
        )
        self._process.start()
        sender.close()

    def wait(self):
        """Wait for the process, and set `status`, `stdout` and `event_count` (the number of file operations)."""
        try:
            self.status, self.stdout, self.event_count = self._receiver.recv()
        except EOFError:
            self.status = self.stdout = self.event_count = None
        self._process.join()
        self.status = self._process.exitcode or self.status
        return self


def _run_command(directory, arguments, fault, event_index, sender):
    import io

    from cutline.cli.main import main
    from cutline.training import loop

    os.environ.update(CUTLINE_CACHE=str(directory / "cache"), CUTLINE_HOME=str(directory / "home"))
    os.chdir(directory)
    loop.CHECKPOINT_INTERVAL_SECONDS, event_counter = 0, itertools.count()
    sys.stdout, sys.stderr = io.StringIO(), sys.stderr if fault is None else io.StringIO()

    def audit_hook(event, event_arguments):
        is_file_event = (
            event in _FILE_EVENTS
            and isinstance(event_arguments[0], str | Path)
            and Path(event_arguments[0]).absolute().is_relative_to(directory)
        )
        if is_file_event and next(event_counter) == event_index:
            fault()

    sys.addaudithook(audit_hook)
    status = main(arguments)
    sender.send((status, sys.stdout.getvalue(), next(event_counter)))
