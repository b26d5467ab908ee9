"""Logging and progress. Both go to standard error, or to the `TaskStatus` of a server's background task."""

import logging
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
logger = logging.getLogger("cutline")
_LOG_INTERVAL_SECONDS = 15
_MAX_CAPTURED_MESSAGES = 200


@dataclass
class TaskStatus:
    """The progress of a task, for another thread to read. The field names are keys in the server's JSON responses."""

    label: str = ""
    """Empty when the task is idle."""
    done: int = 0
    total: int = 0
    notes: list[str] = field(default_factory=list)
    error: str | None = None

    def begin(self, label: str, total: int = 0, done: int = 0) -> None:
        self.label, self.total, self.done = label, total, done

    def advance(self, count: int) -> None:
        self.done += count


_current_status: ContextVar[TaskStatus | None] = ContextVar("task_status", default=None)


@contextmanager
def capture_progress(status: TaskStatus) -> Iterator[None]:
    """Within the block, this thread's log messages and progress go to `status`."""
    token = _current_status.set(status)
    try:
        yield
    finally:
        _current_status.reset(token)


def escape_control_characters(text: str) -> str:
    """Make `text` safe to print on one line of a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def log_info(message: str) -> None:
    logger.info(message, stacklevel=2)


def log_warning(message: str) -> None:
    """For an input that was skipped or is suspect, or an output that was not written."""
    logger.warning(message, stacklevel=2)


class _ConsoleHandler(logging.Handler):
    """Prints to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


def _capture_record(record: logging.LogRecord) -> bool:
    """A filter that diverts the record to the current `TaskStatus`, if there is one."""
    if status := _current_status.get():
        status.notes = [*status.notes, record.getMessage()][-_MAX_CAPTURED_MESSAGES:]
    return status is None


def _is_unconfigured(record: logging.LogRecord) -> bool:
    return len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers)


# Like `logging.lastResort`, this handler yields to any that the program configures. Unlike it, it prints INFO records.
(_default_handler := _ConsoleHandler()).addFilter(_is_unconfigured)
logger.addHandler(_default_handler)
logger.addFilter(_capture_record)
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Within the block, messages go to standard error only, even if an imported library adds a root handler."""
    previous = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous


class TimeEstimator:
    """Estimates the remaining time from the rate over the second half of the elapsed time.

    This discounts a fast start, such as cache hits. The items of a batch finish together, so the rate is measured
    between the ends of batches. Rich's estimator is unsuitable because it uses only the last 30 seconds.
    """

    def __init__(self, total: int, done: int, now: float) -> None:
        self._total, self._start_time, self._sample_time = total, now, now
        self.latest = now, done
        """The time of the last `advance`, and the count of items done."""
        self._samples = deque([self.latest])

    def advance(self, count: int, now: float) -> None:
        if now - self._sample_time >= 0.5:  # `latest` ended a batch.
            self._samples.append(self.latest)
            self._sample_time = now
        self.latest = now, self.latest[1] + count
        while len(self._samples) > 1 and self._samples[1][0] <= (self._start_time + now) / 2:
            self._samples.popleft()

    def estimate_seconds(self, now: float) -> float | None:
        """Return None before the first item is done, and after the estimated time has passed."""
        (first_time, first_count), (last_time, last_count) = self._samples[0], self.latest
        if last_count <= first_count:
            return None
        seconds = (self._total - last_count) * (last_time - first_time) / (last_count - first_count) - (now - last_time)
        return seconds if seconds > 0 else None

    def __str__(self) -> str:
        seconds = self.estimate_seconds(time.monotonic())
        return "time left unknown" if seconds is None else f"about {timedelta(seconds=int(seconds) + 1)} left"


@contextmanager
def track_progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar. If standard error is not a terminal, log periodically instead."""
    if status := _current_status.get():
        outer_state = status.label, status.total, status.done
        status.begin(label, total, done)
        try:
            yield status.advance
        finally:
            status.begin(*outer_state)
        return
    estimator = TimeEstimator(total, done, time.monotonic())
    has_bar = console.is_terminal and logger.isEnabledFor(logging.INFO)
    with (_show_progress_bar if has_bar else _log_progress)(label, total, estimator) as advance:
        yield advance


@contextmanager
def _show_progress_bar(label: str, total: int, estimator: TimeEstimator) -> Iterator[Callable[[int], None]]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    bar = Progress(
        TextColumn(label, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[estimator]}"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(label, total=total, completed=estimator.latest[1], estimator=estimator)

    def advance(count: int) -> None:
        estimator.advance(count, time.monotonic())
        bar.advance(task, count)

    with bar:
        yield advance


@contextmanager
def _log_progress(label: str, total: int, estimator: TimeEstimator) -> Iterator[Callable[[int], None]]:
    finished = threading.Event()

    def log_periodically() -> None:  # From a thread, because one batch can take minutes.
        while not finished.wait(_LOG_INTERVAL_SECONDS):
            log_info(f"{label}: {estimator.latest[1]}/{total}, {estimator}")

    threading.Thread(target=log_periodically, daemon=True).start()
    try:
        yield lambda count: estimator.advance(count, time.monotonic())
    finally:
        finished.set()
