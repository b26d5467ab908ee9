"""`open_executor`: uses the program's Ray connection, joins a cluster, or starts a private Ray instance."""

import importlib
import logging
import os
import re
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cutline.errors import CutlineError, format_parameter
from cutline.extras import require_extra
from cutline.progress import escape_control_characters
from cutline.runtime.executor import IN_PROCESS, Executor

_CONNECT_TIMEOUT_SECONDS = 5
_HOME_VARIABLES = ("HOME", "USERPROFILE")


@contextmanager
def open_executor(ray: bool | str | None, device: str | None = None) -> Iterator[Executor]:
    """`ray` is True or a cluster's address, and `device` is the one that the user requested, if any."""
    if ray is None or ray is False:
        yield IN_PROCESS
        return
    with require_extra("ray"):
        importlib.import_module("ray.data")
    with ExitStack() as stack:
        from cutline.runtime.cluster.ray_executor import RayExecutor

        yield RayExecutor(_connect_ray(ray, stack), use_gpus=str(device) != "cpu")


def _connect_ray(address: bool | str, stack: ExitStack) -> dict[str, str]:
    """Connect to Ray. Return the environment variables that workers must set before they load a model."""
    import ray

    if ray.is_initialized():
        if address not in (True, "auto", current_address := ray.get_runtime_context().gcs_address):
            raise CutlineError(
                f"This program is already connected to Ray at {current_address}. Pass ray=True to use it."
            )
        return {}
    if threading.current_thread() is threading.main_thread():
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray replaces the handler.
    stack.enter_context(_override_environment(RAY_USAGE_STATS_ENABLED="0"))
    return _join_cluster(address, stack) if isinstance(address, str) else _start_local_ray(stack)


def _join_cluster(address: str, stack: ExitStack) -> dict[str, str]:
    import ray

    if address != "auto":
        _check_reachable(address)
    stack.callback(ray.shutdown)
    try:
        with _override_environment(RAY_gcs_server_port_wait_time_s="1"):  # The default takes minutes.
            _init_ray(address)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise CutlineError(
            f"The Ray cluster at {address} cannot be joined: {error}\n"
            "Run this command on one of its nodes, where `ray status` should work."
        ) from error
    return {}


def _check_reachable(address: str) -> None:
    if not (match := re.fullmatch(r"\[?([\w.:-]+)\]?:(\d{1,5})", address)):
        raise CutlineError(
            f"{format_parameter('ray')} must be the host:port of a cluster's head node, or auto, "
            f"not {escape_control_characters(address)!r}. "
            f"To use only this machine, pass {format_parameter('ray', True)} as the last argument."
        )
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise CutlineError(
            f"No Ray cluster responds at {address} ({error}). Check the address, or run `ray start --head`."
        ) from error


def _start_local_ray(stack: ExitStack) -> dict[str, str]:
    """Start a private Ray instance that contacts no other host and leaves no files behind."""
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    # This directory holds Unix sockets, whose paths are limited to about 100 characters.
    parent = os.environ.get("RAY_TMPDIR") or ("/tmp" if os.name == "posix" else None)
    directory = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="cutline", dir=parent, ignore_cleanup_errors=True)
    )
    # Without this file in its home directory, Ray queries the metadata services of three cloud providers.
    Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
    # With cluster mode disabled, Ray listens on loopback and does not look up its address by a route to 8.8.8.8.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Without RAY_AUTH_TOKEN, Ray would write a token to the user's home directory.
    token_loader = AuthenticationTokenLoader.instance()
    token_loader.reset_cache()
    stack.callback(token_loader.reset_cache)
    stack.enter_context(
        _override_environment(RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    )

    worker_environment = dict.fromkeys(_HOME_VARIABLES, str(Path.home()))  # Workers need the user's models and cache.
    stack.callback(ray.shutdown, wait_for_processes=True)
    stack.callback(shutil.rmtree, directory, ignore_errors=True)  # Runs first: Ctrl-C may interrupt the shutdown.
    # At Ray's default niceness, any other busy process starves the workers.
    with _override_environment(
        **dict.fromkeys(_HOME_VARIABLES, directory), PYTHONUSERBASE=site.getuserbase(), RAY_worker_niceness="0"
    ):
        try:
            # Without an explicit TPU count, Ray queries Google's metadata service.
            _init_ray(
                "local", num_cpus=_get_cpu_limit(), resources={"TPU": 0}, include_dashboard=False, _temp_dir=directory
            )
        except Exception as error:  # Ray has no specific exception type for a startup timeout.
            raise CutlineError(f"Ray did not start: {error}\nTry again, or omit {format_parameter('ray')}.") from error
    return worker_environment


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init` with stderr suppressed.

    Ray logs a harmless error for each actor pool unless `RAY_BACKEND_LOG_LEVEL` is set, and prints a notice if it is.
    """
    import ray

    with os.fdopen(os.dup(2)) as original_stderr, Path(os.devnull).open("w") as devnull:
        os.dup2(devnull.fileno(), 2)
        try:
            with _override_environment(RAY_BACKEND_LOG_LEVEL=os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        finally:
            os.dup2(original_stderr.fileno(), 2)


def _get_cpu_limit() -> int | None:
    """Ray respects a container's CPU quota, but not an affinity mask from `taskset` or a batch scheduler."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return None if cpu_count == os.cpu_count() else cpu_count


@contextmanager
def _override_environment(**values: str) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
