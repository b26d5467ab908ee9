import time

import pytest

from cutline.server.services import background
from cutline.server.services.background import BackgroundTask, PriorityGate


@pytest.mark.parametrize("is_paused", [False, True])
def test_pending_requests_delay_a_task_and_only_a_pause_blocks_it(monkeypatch, is_paused):
    monkeypatch.setattr(background, "_MAX_PAUSE_SECONDS", 0.2)
    gate, end_times = PriorityGate(), []
    gate.is_paused = is_paused
    task = BackgroundTask("Work", lambda: (task.yield_to_requests(), end_times.append(time.monotonic())), gate)
    with gate.prioritize():
        start_time = time.monotonic()
        task.start()
        task.wait(0.8 if is_paused else 30)
        task.close()
    assert [end_time - start_time > 0.2 for end_time in end_times] == ([] if is_paused else [True])
