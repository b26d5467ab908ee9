"""Selects the `InferenceSession` for a runtime. Each implementation's library is imported only when it is selected."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.session import InferenceSession, ModelSpec

if TYPE_CHECKING:
    from cutline.runtime.openvino_session import OpenVINOSession

_preloaded_sessions: dict[tuple[str, str], Future[OpenVINOSession]] = {}
_shared_sessions: WeakValueDictionary[object, OpenVINOSession] = WeakValueDictionary()
"""The sessions in use, so that search, verification and tagging load SigLIP only once."""
_sharing_lock = threading.Lock()


def preload_session(spec: ModelSpec, runtime: RuntimeConfig, low_latency: bool) -> None:
    """Load an already compiled session in a background thread, for the next call of `load_session`."""
    if runtime.engine == "openvino":
        from cutline.runtime.openvino_session import OpenVINOSession

        def preload(session: OpenVINOSession) -> OpenVINOSession:
            session.preload(low_latency=low_latency)
            return session

        thread_pool = ThreadPoolExecutor(1)
        _preloaded_sessions[spec.key, str(runtime)] = thread_pool.submit(preload, OpenVINOSession(spec, runtime))
        thread_pool.shutdown(wait=False)


def load_session(spec: ModelSpec, runtime: RuntimeConfig) -> InferenceSession:
    if runtime.engine == "openvino":
        from openvino.frontend import OpConversionFailure

        from cutline.runtime.openvino_session import OpenVINOSession

        try:
            future = _preloaded_sessions.pop((spec.key, str(runtime)), None)
            session = future.result() if future else OpenVINOSession(spec, runtime)
            with _sharing_lock:
                session = _shared_sessions.setdefault((session.cache_path, spec.micro_batch_size), session)
            session.compile()
            return session
        except OpConversionFailure:
            log_info(f"OpenVINO cannot compile {spec.name}, so PyTorch runs it, more slowly.")
    from cutline.runtime.torch_session import TorchSession

    return TorchSession(spec, runtime)


def unload_idle_sessions(latency_timeout_seconds: float, throughput_timeout_seconds: float) -> int:
    """Unload each OpenVINO session's variants that have not been used for so long, and return their number."""
    with _sharing_lock:
        sessions = list(_shared_sessions.values())
    timeouts = {True: latency_timeout_seconds, False: throughput_timeout_seconds}
    return sum(session.unload_variant(*item) for session in sessions for item in timeouts.items())
