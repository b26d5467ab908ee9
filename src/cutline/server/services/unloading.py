"""Frees the models that the server has not used for a while. The next use loads them again."""

import gc
import sys
import threading
from collections.abc import Callable

from cutline.runtime.loading import unload_idle_sessions
from cutline.runtime.process_memory import trim_heap
from cutline.server.services.model_pool import ModelPool

IDLE_TIMEOUT_SECONDS = 300.0
_RECENT_USE_SECONDS = 10.0
_POLL_SECONDS = 2.0


class ModelUnloader:
    def __init__(self, models: ModelPool, get_task_run_count: Callable[[], int | None]) -> None:
        """`get_task_run_count` returns the number of runs of all background tasks, or None while one is running."""
        self._models, self._get_task_run_count, self._task_run_count = models, get_task_run_count, 0
        self._is_closed = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def unload_models(self) -> None:
        """Encoders are unloaded as soon as background tasks have run batches, except those that requests are using."""
        run_count = self._get_task_run_count()
        tasks_just_finished = run_count not in (None, self._task_run_count)
        self._task_run_count = run_count or self._task_run_count
        unloaded_count = unload_idle_sessions(IDLE_TIMEOUT_SECONDS, 0 if tasks_just_finished else IDLE_TIMEOUT_SECONDS)
        if tasks_just_finished and unloaded_count:
            unload_idle_sessions(_RECENT_USE_SECONDS, 0)
        unloaded_count += self._models.unload_idle_models(IDLE_TIMEOUT_SECONDS)
        if unloaded_count:
            gc.collect()  # A model has reference cycles.
            if empty_cuda_cache := getattr(sys.modules.get("torch.cuda"), "empty_cache", None):
                empty_cuda_cache()
        if unloaded_count or tasks_just_finished:
            trim_heap()

    def close(self) -> None:
        self._is_closed.set()

    def _run(self) -> None:
        while not self._is_closed.wait(_POLL_SECONDS):
            self.unload_models()
