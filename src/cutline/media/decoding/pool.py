"""The pool of decoder processes. Idle ones are reused, because startup takes longer than decoding a photo."""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from cutline.errors import CutlineError
from cutline.media.images import BytesImage, ImageSource, PictureError

WORKER_COUNT = min(8, max(2, (os.cpu_count() or 1) // 2))
DECODE_TIMEOUT_SECONDS = 60.0
LARGE_IMAGE_PIXELS = 50_000_000
_POLL_SECONDS = 0.1
_IDLE_TIMEOUT_SECONDS = 120
# multiprocessing would either fork a multithreaded process or re-run the user's script.
_WORKER_COMMAND = (sys.executable, "-P", "-m", "cutline.media.decoding.worker")
_idle_workers: dict[int, deque[DecoderProcess]] = {}  # By PID: a forked child lacks their threads.


class ResizeOptions(NamedTuple):
    """The arguments of `resize_image`."""

    size: int
    resample: int
    keep_aspect_ratio: bool = False
    max_long_side: int | None = None


@contextmanager
def acquire_worker() -> Iterator[DecoderProcess]:
    """Yield an idle worker, or a new one. A worker that is still busy when the block ends is killed."""
    idle_workers = _idle_workers.setdefault(os.getpid(), deque())
    try:
        while not (decoder := idle_workers.pop()).is_idle:
            decoder.close()
    except IndexError:
        decoder = DecoderProcess()
    try:
        yield decoder
    finally:
        idle_workers.append(decoder) if decoder.is_idle else decoder.close()


class DecoderProcess:
    """A worker process, started lazily and restarted after it exits, and the thread that sends it requests."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[tuple[object, ...] | None] = SimpleQueue()
        self._responses: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._forward_requests, daemon=True)
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed, self._pending_count = False, 0

    @property
    def is_idle(self) -> bool:
        """Whether the process is running and has no pending request."""
        return not self._pending_count and self._process is not None and self._process.poll() is None

    def submit_resize(self, source: ImageSource, options: ResizeOptions, max_pixels: int | None = None) -> None:
        self._submit_request("resize", source.to_portable(), *options, max_pixels or LARGE_IMAGE_PIXELS)

    def submit_check(self, images: Iterable[ImageSource]) -> None:
        """The response has one boolean per image, true if it decodes. In-memory images are not sent and yield false."""
        sources = [source.to_portable() if source.is_encoded else BytesImage(b"") for source in images]
        self._submit_request("check", sources, LARGE_IMAGE_PIXELS)

    def submit_call(self, function: Callable[..., object], *arguments: object) -> None:
        """`function` must be importable, and must return its errors instead of raising them."""
        self._submit_request("call", function, *arguments)

    def _submit_request(self, *request: object) -> None:
        self._pending_count += 1
        self._requests.put(request)
        if self._thread.ident is None:
            self._thread.start()

    def receive_result(self) -> Any:
        """Return the response to the oldest request, or an `PictureError` if the process crashed or timed out."""
        # Counting short waits lets Ctrl-C through on Windows, and a system suspend does not cause a timeout.
        for _ in range(round(DECODE_TIMEOUT_SECONDS / _POLL_SECONDS)):
            with suppress(Empty):
                return self._get_response(_POLL_SECONDS)
        self._kill_process()
        self._get_response(None)
        return PictureError(f"decoding timed out after {DECODE_TIMEOUT_SECONDS:g} seconds")

    def _get_response(self, timeout: float | None) -> Any:
        response = self._responses.get(timeout=timeout)
        if isinstance(response, CutlineError):
            raise response
        self._pending_count -= 1
        return response

    def close(self) -> None:
        self._is_closed = True
        self._requests.put(None)
        self._kill_process()

    def _kill_process(self) -> None:
        if self._process:
            self._process.kill()

    def _forward_requests(self) -> None:
        while not self._is_closed and (request := self._requests.get()):
            is_ready = False
            with suppress(Exception), self._start_process() as process:  # The process died or sent invalid data.
                assert process.stdin and process.stdout
                is_ready = pickle.load(process.stdout) is None
                while request and not self._is_closed:
                    process.stdin.write(pickle.dumps(request))
                    process.stdin.flush()
                    self._responses.put(pickle.load(process.stdout))
                    try:
                        request = self._requests.get(timeout=_IDLE_TIMEOUT_SECONDS)
                    except Empty:
                        break
                continue
            if not is_ready:
                self._responses.put(CutlineError(f"cannot start the image decoder; try: {' '.join(_WORKER_COMMAND)}"))
                return
            self._responses.put(PictureError("crashed the decoder"))

    def _start_process(self) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(
            _WORKER_COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        return self._process
