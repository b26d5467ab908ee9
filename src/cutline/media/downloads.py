"""Concurrent download of images into the cache, with retries and conditional requests."""

import ipaddress
import json
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx2
from anyio.from_thread import start_blocking_portal

from cutline.errors import CutlineError
from cutline.media.images import PictureError, compute_content_key, is_video_name, open_header, try_compute_content_key
from cutline.media.remote.files import MAX_IMAGE_BYTES
from cutline.media.urls import get_url_path, is_http_url
from cutline.progress import log_info, track_progress
from cutline.storage.atomic import write_atomically
from cutline.storage.paths import redact_secrets

MAX_CONCURRENCY = 8
READ_TIMEOUT_SECONDS = 20.0
ATTEMPT_TIMEOUT_SECONDS = 120.0
"""The limit for one attempt, even if data keeps arriving. Also the longest Retry-After that is honored."""
RETRY_DELAYS_SECONDS = (0.5, 2.0, 5.0)
MAX_REDIRECTS = 10
MAX_CONSECUTIVE_FAILURES = 16
"""A host is skipped after this many consecutive images have exhausted their retries."""
_RETRYABLE_STATUS_CODES = (408, 425, 429, 500, 502, 503, 504)
_VIDEO_ERROR_MESSAGE = "videos are not downloaded; save the file and replace its URL with its path"


class _RetryableDownloadError(PictureError):
    """Another attempt may succeed."""


@dataclass(slots=True)
class _HostState:
    failure_count: int = 0
    retry_time: float = 0.0
    """The `time.monotonic` value before which no request is sent."""


class _Download(NamedTuple):
    content: bytes
    conditions: dict[str, str]
    """The headers for a conditional request (RFC 9110, 13.1)."""


class NetworkScope(IntEnum):
    """A redirect may not lead to a higher scope, or any web server could send requests into the user's network."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    LINK_LOCAL = 3


def get_network_scope(ip_address: str) -> NetworkScope:
    address = ipaddress.ip_address(ip_address)
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified:
        return NetworkScope.LOOPBACK
    if address.is_link_local and address.version == 4:  # In IPv6, every host on the local network has one.
        return NetworkScope.LINK_LOCAL
    return NetworkScope.PUBLIC if address.is_global else NetworkScope.PRIVATE


def check_redirect(source_addresses: Iterable[str], target_addresses: Iterable[str]) -> None:
    """Raise `PictureError` unless a host may redirect to another. Any of a host's IP addresses may be the one used."""
    source = min(map(get_network_scope, source_addresses), default=NetworkScope.PUBLIC)
    target = max(map(get_network_scope, target_addresses), default=NetworkScope.PUBLIC)
    if target > source:
        source_name, target_name = (scope.name.lower().replace("_", "-") for scope in (source, target))
        raise PictureError(f"refused a redirect from a {source_name} host to a {target_name} one")


async def _resolve_host(url: httpx2.URL) -> list[str]:
    """Return the host's IP addresses. The list is empty for a name that only a proxy can resolve."""
    with suppress(socket.gaierror):
        return [entry[4][0] for entry in await anyio.getaddrinfo(url.raw_host, None)]
    return []


def download_images(paths: Mapping[str, Path]) -> dict[str, str]:
    """Download each URL in `paths` unless its cached file is intact and current. Return the failure reasons by URL."""
    # The event loop runs in its own thread, because a notebook already runs one. Ctrl-C cancels its tasks.
    with track_progress("Downloading", len(paths)) as advance, start_blocking_portal() as portal:
        try:
            failures = portal.call(_download_all, paths, advance)
        except* OSError as errors:
            raise CutlineError(
                f"Downloads cannot be saved ({errors.exceptions[0]}). Free disk space, or change CUTLINE_CACHE."
            ) from errors
    if unverified := {url: failures.pop(url) for url in list(failures) if _read_conditions(paths[url]) is not None}:
        log_info(
            f"Using earlier downloads of {len(unverified):,} image{'s' * (len(unverified) > 1)} "
            f"that could not be checked for changes ({next(iter(unverified.values()))})."
        )
    return failures


async def _download_all(paths: Mapping[str, Path], advance: Callable[[int], None]) -> dict[str, str]:
    failure_reasons: dict[str, str] = {}
    hosts: defaultdict[str, _HostState] = defaultdict(_HostState)

    async def run_worker(queue: Iterator[str]) -> None:
        for url in queue:
            path, host = paths[url], hosts[url.split("/")[2].lower()]
            try:
                if result := await _download_with_retries(client, url, host, _read_conditions(path) or {}):
                    _save_download(result, path)
            except PictureError as error:
                failure_reasons[url] = redact_secrets(str(error))
            advance(1)

    headers = {"User-Agent": "cutline", "Accept-Encoding": "identity"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=READ_TIMEOUT_SECONDS) as client,
        anyio.create_task_group() as group,
    ):
        queue = iter(paths)
        for _ in range(MAX_CONCURRENCY):
            group.start_soon(run_worker, queue)
    return failure_reasons


async def _download_with_retries(
    client: httpx2.AsyncClient, url: str, host: _HostState, conditions: dict[str, str]
) -> _Download | None:
    """Return None if the server responds with 304 Not Modified."""
    for retry_delay in (0, *RETRY_DELAYS_SECONDS):
        await anyio.sleep(retry_delay)
        if host.failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise PictureError(f"the server failed {MAX_CONSECUTIVE_FAILURES} times in a row; try again later")
        while (wait_seconds := host.retry_time - time.monotonic()) > 0:
            await anyio.sleep(wait_seconds)
        try:
            with anyio.fail_after(ATTEMPT_TIMEOUT_SECONDS):
                return await _send_request(client, url, host, conditions)
        except TimeoutError, httpx2.TimeoutException:
            reason = "the request timed out"
        except (_RetryableDownloadError, httpx2.HTTPError, OSError) as error:
            reason = str(error) or "the connection failed"
        except (httpx2.InvalidURL, ValueError) as error:
            raise PictureError(f"not a valid URL: {error}") from error
    host.failure_count += 1
    raise PictureError(f"{reason}; tried {len(RETRY_DELAYS_SECONDS) + 1} times")


async def _send_request(
    client: httpx2.AsyncClient, url: str, host: _HostState, conditions: dict[str, str]
) -> _Download | None:
    has_video_suffix = is_video_name(get_url_path(url))
    if has_video_suffix and "?" not in url:  # A query may select a still image, as in `a.mp4?format=jpg`.
        raise PictureError(_VIDEO_ERROR_MESSAGE)
    request = client.build_request("GET", url, headers=conditions)
    previous_url = request.url
    # Redirects are followed manually, because the client would read a redirect's body without a size limit.
    for _ in range(MAX_REDIRECTS + 1):
        if not is_http_url(str(request.url)):
            raise PictureError(f"redirected to {request.url}, which is not http or https")
        if (request.url.port or 0) > 65535:
            raise ValueError(f"port {request.url.port} is out of range")
        if request.url.host != previous_url.host:
            check_redirect(await _resolve_host(previous_url), await _resolve_host(request.url))
        response = await client.send(request, stream=True)
        try:
            if response.status_code == 304 and conditions:
                host.failure_count = 0
                return None
            if response.next_request is None:
                _check_status(response, host)
                if has_video_suffix and not response.headers.get("Content-Type", "").lower().startswith("image/"):
                    raise PictureError(_VIDEO_ERROR_MESSAGE)
                is_direct = response.url == httpx2.URL(url)
                return _Download(await _read_body(response), _build_conditions(response.headers, is_direct))
            previous_url, request = request.url, response.next_request
        finally:
            await response.aclose()
    raise PictureError(f"more than {MAX_REDIRECTS} redirects")


def _check_status(response: httpx2.Response, host: _HostState) -> None:
    error_message = f"the server returned {response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}"
    if response.status_code in _RETRYABLE_STATUS_CODES:
        wait_seconds = parse_retry_after(response.headers.get("Retry-After", ""))
        if wait_seconds > ATTEMPT_TIMEOUT_SECONDS:
            host.failure_count += 1
            raise PictureError(f"{error_message}; run the command again in {wait_seconds / 60:.0f} minutes")
        host.retry_time = max(host.retry_time, time.monotonic() + wait_seconds)
        raise _RetryableDownloadError(error_message)
    host.failure_count = 0
    if response.status_code != 200:
        raise PictureError(error_message)


def parse_retry_after(retry_after: str) -> float:
    """The header holds seconds or a date (RFC 9110, 10.2.3)."""
    with suppress(ValueError, OverflowError):
        return (
            float(retry_after)
            if retry_after.isdigit()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return 0.0


async def _read_body(response: httpx2.Response) -> bytes:
    size_error = PictureError(f"over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    if int(response.headers.get("Content-Length", 0)) > MAX_IMAGE_BYTES:
        raise size_error
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > MAX_IMAGE_BYTES:
            raise size_error
    return bytes(content)


def _build_conditions(headers: httpx2.Headers, is_direct: bool) -> dict[str, str]:
    """Prefer the ETag. A date misses a second change within the same second, and a redirect to an older file."""
    if (etag := headers.get("ETag", "")) and etag.isascii():
        return {"If-None-Match": etag}
    date = headers.get("Last-Modified", "")
    return {"If-Modified-Since": date} if date and date.isascii() and is_direct and date != headers.get("Date") else {}


def _save_download(result: _Download, path: Path) -> None:
    """A login page or an error page must not be cached as the image."""
    content, conditions = result
    if not path.suffix or content[:64].lstrip().startswith(b"<"):  # Only the extension identifies a RAW file.
        with open_header(content):
            pass
    path.parent.mkdir(exist_ok=True)
    # An unchanged file is not rewritten, so that it keeps its fingerprint.
    if (key := compute_content_key(content)) != try_compute_content_key(path):
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    path.with_suffix(".sum").write_text(json.dumps({key: conditions}))


def _read_conditions(path: Path) -> dict[str, str] | None:
    """Return the conditions of the download at `path`, or None if that is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, PictureError):
        return dict(json.loads(path.with_suffix(".sum").read_bytes())[compute_content_key(path)])
    return None
