import subprocess
import sys

import pytest
from rich.console import Console

from cutline import progress as progress_module
from cutline.progress import TaskStatus, TimeEstimator, capture_progress, log_info, track_progress
from tests.serving import wait_until


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("pass", ["100% done", "skipped"]),
        ("logging.getLogger('cutline').setLevel(logging.WARNING)", ["skipped"]),
        ("logging.getLogger('cutline').setLevel(logging.ERROR)", []),
        ("logging.getLogger('cutline').addHandler(logging.NullHandler())", []),
        ("logging.basicConfig()", ["INFO:cutline:100% done", "WARNING:cutline:skipped"]),
    ],
)
def test_messages_reach_stderr_once_unless_logging_is_configured_otherwise(setup, expected):
    code = f"import logging; {setup}; import cutline.progress as p; p.log_info('100% done'); p.log_warning('skipped')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines() == expected


def test_capture_progress_redirects_messages_to_the_task_status(capsys):
    with capture_progress(status := TaskStatus()):
        log_info("captured")
    log_info("printed")
    assert (status.notes, capsys.readouterr().err) == (["captured"], "printed\n")


@pytest.mark.parametrize("cached_count", [0, 5000])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_estimate_is_right_for_slow_batches_and_after_cache_hits(batch_size, cached_count):
    seconds_per_item, item_count = 2.0, 320
    estimator = TimeEstimator(cached_count + item_count, 0, now=0)
    assert estimator.estimate_seconds(10) is None
    estimator.advance(cached_count, 0.01)
    for done in range(batch_size, item_count, batch_size):
        now = done * seconds_per_item
        for index in range(batch_size):
            estimator.advance(1, now + index * 1e-4)
        assert estimator.estimate_seconds(now + 1) == pytest.approx((item_count - done) * seconds_per_item - 1, abs=4)
    assert estimator.estimate_seconds(10 * item_count * seconds_per_item) is None


def test_progress_is_logged_while_a_batch_runs(monkeypatch):
    messages = []
    monkeypatch.setattr(progress_module, "_LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress_module, "log_info", messages.append)
    with track_progress("Captioning", 10**9) as advance:
        wait_until(lambda: "Captioning: 0/1000000000, time left unknown" in messages)
        advance(1)
        wait_until(lambda: messages[-1].startswith("Captioning: 1/1000000000, about "))


def test_the_bar_shows_the_count_and_the_estimate(monkeypatch, capsys):
    monkeypatch.setattr(progress_module, "console", Console(stderr=True, force_terminal=True, width=200, _environ={}))
    with track_progress("Captioning", 10**9) as advance:
        advance(7)
    output = capsys.readouterr().err
    assert "7/1000000000" in output and "about " in output
