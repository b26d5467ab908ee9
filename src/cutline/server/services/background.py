"""Background tasks, which pause while HTTP requests are pending."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutline.errors import CutlineError, use_parameter_formatter
from cutline.progress import TaskStatus, capture_progress, log_info
from cutline.server.messages import format_server_option

_IDLE_DELAY_SECONDS = 0.3  # One request is usually followed by another.
_POLL_SECONDS = 0.1
_MAX_PAUSE_SECONDS, _TIME_SLICE_SECONDS = 4.0, 1.0  # Under constant load, a task still runs a fifth of the time.


class UnavailableError(CutlineError):
    """The request is valid, but a resource that it needs is not ready or failed to load."""


class ConflictError(CutlineError):
    """The request is valid, but conflicts with what another request has started or stored."""


class PriorityGate:
    def __init__(self) -> None:
        self.is_paused = False
        self.model_load_lock = threading.Lock()
        """Held while a model loads: two threads cannot import PyTorch and transformers at the same time."""
        self._lock, self._pending_count, self._last_request_time = threading.Lock(), 0, 0.0

    @contextmanager
    def prioritize(self) -> Iterator[None]:
        """Pause background tasks during the block."""
        with self._lock:
            self._pending_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._pending_count, self._last_request_time = self._pending_count - 1, time.monotonic()

    @property
    def is_open(self) -> bool:
        return (
            not (self.is_paused or self._pending_count)
            and time.monotonic() - self._last_request_time > _IDLE_DELAY_SECONDS
        )


def report_task_error(status: TaskStatus, error: Exception) -> None:
    """Store `error` in `status` for the page, and log it."""
    status.error = str(error) or repr(error)
    log_info(f"Error: {error}" if isinstance(error, CutlineError | OSError) else traceback.format_exc())


class _TaskInterrupted(Exception):
    pass


class BackgroundTask:
    """Runs `function` in its own thread. Each call to `start` restarts it from the beginning."""

    def __init__(self, label: str, function: Callable[[], None], gate: PriorityGate) -> None:
        self.status = TaskStatus()
        self._label, self._function, self._gate = label, function, gate
        self._is_requested, self._is_closed, self._lock = False, False, threading.Lock()
        self._thread: threading.Thread | None = None
        self._slice_deadline = 0.0
        self.run_count = 0

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        with self._lock:
            self._is_requested = True
            if not (self._thread or self._is_closed):
                self.status.begin(self._label)
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def yield_to_requests(self) -> None:
        """Called by `function` between steps. Blocks while requests are pending; raises if restarted or closed."""
        start_time = time.monotonic()
        while not (self._is_requested or self._is_closed):
            if (now := time.monotonic()) - start_time > _MAX_PAUSE_SECONDS:
                self._slice_deadline = now + _TIME_SLICE_SECONDS
            if self._gate.is_open or (now < self._slice_deadline and not self._gate.is_paused):
                return
            time.sleep(_POLL_SECONDS)
        raise _TaskInterrupted

    def wait(self, timeout_seconds: float | None = None) -> None:
        if thread := self._thread:
            thread.join(timeout_seconds)

    def close(self) -> None:
        self._is_closed = True

    def _run(self) -> None:
        while self._begin_next_run():
            try:
                with capture_progress(self.status), use_parameter_formatter(format_server_option):
                    self._function()
            except _TaskInterrupted:
                pass
            except Exception as error:  # The server keeps running, and the page shows the error.
                report_task_error(self.status, error)

    def _begin_next_run(self) -> bool:
        with self._lock:
            if not self._is_requested or self._is_closed:
                self._thread = None
                self.status.begin("")
                return False
            self._is_requested, self.status.error, self.status.notes = False, None, []
            self.status.begin(self._label)
            self.run_count += 1
            return True
