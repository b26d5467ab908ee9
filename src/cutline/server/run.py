"""Binds the socket and runs the server until Ctrl-C."""

import ipaddress
import logging
import socket
import sys
from contextlib import ExitStack, closing

import uvicorn

from cutline.errors import CutlineError, format_parameter
from cutline.progress import log_info
from cutline.retrieval.query import MAX_QUERY_CHARACTERS
from cutline.server.app import create_app
from cutline.server.auth import resolve_token, write_token_file
from cutline.server.services.state import AppState, ServerConfig

_INITIAL_LOAD_TIMEOUT_SECONDS = 1.0  # Unreadable data nearly always fails within this time.
_MAX_CONNECTIONS = 1000
# A percent-encoded character takes up to 12 bytes of the request line. The rest is for the headers.
_MAX_REQUEST_HEAD_BYTES = 12 * MAX_QUERY_CHARACTERS + 2**16


def run_server(config: ServerConfig, host: str, port: int) -> None:
    sys.setswitchinterval(0.001)  # A request acquires the GIL many times, even while a thread imports PyTorch.
    token = resolve_token()
    with ExitStack() as stack:
        app_state = stack.enter_context(closing(AppState(config)))
        listener = stack.enter_context(create_listener(host, port))
        address, port = listener.getsockname()[:2]
        token_path = stack.enter_context(write_token_file(token, port))
        app_state.start()
        if collection := app_state.optional_collection:
            collection.load_task.wait(_INITIAL_LOAD_TIMEOUT_SECONDS)
            if collection.load_task.status.error:
                raise CutlineError("There is nothing to serve.")
        hostname = socket.gethostname() if address in ("0.0.0.0", "::") else address
        url = f"http://{f'[{hostname}]' if ':' in hostname else hostname}:{port}/"
        # A browser does not send the fragment, so the token reaches no proxy's log.
        if sys.stderr.isatty():
            log_info(f"Cutline is at {url}#token={token}  Ctrl-C stops it.")
            log_info(f"Scripts can read the token from {token_path}")
        else:
            log_info(f"Cutline is at {url}#token=TOKEN  The token is not logged: read TOKEN from {token_path}")
        if not ipaddress.ip_address(address).is_loopback:
            log_info("Anyone with the token can read and edit the collection, and the connection is not encrypted.")
        server = create_server(app_state, token)
        # Ctrl-C cancels pending requests; do not log their tracebacks.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
        server.run([listener])


def create_server(app_state: AppState, token: str) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(app_state, token),
        loop="asyncio",
        http="h11",  # httptools, the default if it is installed, limits a URL to 64 KiB.
        h11_max_incomplete_event_size=_MAX_REQUEST_HEAD_BYTES,
        ws="none",
        lifespan="off",
        log_level="warning",
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=0,
    )
    return uvicorn.Server(config)


def create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        advice = f"Choose another {format_parameter('port')} or {format_parameter('host')}."
        raise CutlineError(f"Cannot listen on {host}, port {port} ({reason}). {advice}") from error
    # Connections inherit this option. Without it, each response body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
