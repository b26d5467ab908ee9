"""Dynamic batching of caption requests for uploaded images."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.api.options import GenerationOptions
from cutline.datasets.sample import Sample
from cutline.errors import use_parameter_formatter
from cutline.media.images import BytesImage, PictureError
from cutline.outputs.result import Caption
from cutline.progress import TaskStatus, capture_progress
from cutline.server.messages import format_request_parameter
from cutline.server.services.model_pool import ModelPool

if TYPE_CHECKING:
    from cutline.api.model import Model

_MAX_BATCH_SIZE = 32
_LINGER_FRACTION = 0.25  # Relative to the duration of the previous batch.
_MAX_LINGER_SECONDS = 0.1


@dataclass(eq=False)
class _CaptionRequest:
    content: bytes
    options: GenerationOptions
    annotations: Mapping[str, str]
    future: Future[Caption] = field(default_factory=Future)


class RequestBatcher:
    def __init__(self, models: ModelPool) -> None:
        self._models, self._pending, self._is_closed = models, list[_CaptionRequest](), False
        self._condition = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def __len__(self) -> int:
        return len(self._pending)

    def submit(
        self, content: bytes, options: GenerationOptions, annotations: Mapping[str, str] | None = None
    ) -> Future[Caption]:
        """Queue an image. Cancelling the future dequeues it; an unreadable image fails it with `PictureError`."""
        with self._condition:
            self._pending.append(request := _CaptionRequest(content, options, annotations or {}))
            self._condition.notify()
        request.future.add_done_callback(self._remove_request)
        return request.future

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()

    def _remove_request(self, future: Future[Caption]) -> None:
        with self._condition:
            self._pending = [request for request in self._pending if request.future is not future]

    @use_parameter_formatter(format_request_parameter)
    def _run(self) -> None:
        client_count, deadline = 1, 0.0
        while not self._is_closed:
            with self._condition:
                self._condition.wait_for(lambda: self._pending or self._is_closed)
                # Wait for the previous batch's clients to send again; otherwise a split batch would never re-merge.
                self._condition.wait_for(lambda: len(self._pending) >= client_count, deadline - time.monotonic())  # noqa: B023
                if not self._pending:
                    continue
                preset = self._pending[0].options.preset
            start_time = time.monotonic()
            client_count = min(_MAX_BATCH_SIZE, self._process_batch(preset))
            end_time = time.monotonic()
            deadline = end_time + min(_MAX_LINGER_SECONDS, _LINGER_FRACTION * (end_time - start_time))

    def _process_batch(self, preset: str | Path | None) -> int:
        """Process one batch for `preset`, and return the number of requests that were in it or are still pending."""
        batch, results = None, list[Caption | Exception]()
        try:
            with capture_progress(TaskStatus()), self._models.acquire_model(self._models.current, preset) as model:
                batch = self._take_batch(preset)  # Taken last: the queue may change while this waits for the model.
                results = self._caption_batch(model, batch) if batch else []
        except Exception as error:
            batch = self._take_batch(preset) if batch is None else batch
            results = [error] * len(batch)
        client_count = len(batch) + len(self._pending)
        for request, result in zip(batch, results, strict=True):
            request.future.set_exception(result) if isinstance(result, Exception) else request.future.set_result(result)
        return client_count

    def _take_batch(self, preset: str | Path | None) -> list[_CaptionRequest]:
        with self._condition:
            candidates = [request for request in self._pending if request.options.preset == preset]
            compatible = [request for request in candidates if request.options == candidates[0].options]
            batch = compatible[:_MAX_BATCH_SIZE]
            self._pending = [request for request in self._pending if request not in batch]
        return [request for request in batch if request.future.set_running_or_notify_cancel()]

    def _caption_batch(self, model: Model, batch: Sequence[_CaptionRequest]) -> list[Caption | Exception]:
        samples = [Sample("", "", BytesImage(request.content), annotations=request.annotations) for request in batch]
        rows = model.create_generator(batch[0].options).generate_captions(samples)
        return [PictureError(row.error) if row.error else row for row in rows]
