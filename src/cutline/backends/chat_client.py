"""HTTP requests to an OpenAI-compatible server: connection settings, retries and the classification of failures."""

import asyncio
import json
import random
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import msgspec

from cutline.backends.chat_reply import ChatCompletion
from cutline.errors import format_parameter
from cutline.media.downloads import parse_retry_after
from cutline.media.images import PictureError
from cutline.progress import escape_control_characters
from cutline.runtime.endpoint import API_KEY_VARIABLE, Endpoint, ModelServerError
from cutline.storage.paths import redact_secrets

RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
REQUEST_TIMEOUT_SECONDS = 300.0
_CONNECTION_TIMEOUT_SECONDS = 30.0
_QUIET_RETRY_SECONDS, _MAX_RETRY_AFTER_SECONDS = 1.0, 120.0
_RETRYABLE_CLIENT_ERRORS = (408, 409, 429)
_JITTER = random.Random()
# The messages of llama.cpp, Ollama, LM Studio, vLLM and hosted services for a text-only model
_NO_VISION = re.compile(
    r"image input is not supported|required for image input|not support images|support image input"
    r"|not a multimodal model|image_url is only supported",
    re.IGNORECASE,
)


class RejectedParameterError(PictureError):
    """The server's error message names the optional request parameter `parameter`."""

    def __init__(self, message: str, parameter: str) -> None:
        super().__init__(message)
        self.parameter = parameter


class _Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class ChatClient:
    """The connections of one event loop. httpx2 needs too much CPU time per request to keep a fast server busy."""

    def __init__(self, endpoint: Endpoint, model: str, warn: Callable[[str], None]) -> None:
        self._url, self._model, self._api_key = endpoint.base_url, model, endpoint.read_api_key()
        self._proxy, self._warn = _find_proxy(endpoint), warn

    async def __aenter__(self) -> Self:
        headers = {"User-Agent": "cutline", "Accept": "application/json", "Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(
            # This context trusts the same certificates as image and model downloads.
            connector=aiohttp.TCPConnector(limit=0, ssl=httpx2.create_ssl_context()),
            headers=headers | ({"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            proxy=self._proxy,
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def list_models(self) -> list[str]:
        """Return the server's model names, if it lists them. An unreachable server fails at once, without retries."""
        try:
            response = await self._send_request("GET", "models", None, _CONNECTION_TIMEOUT_SECONDS)
        except ConnectionError as error:
            raise ModelServerError(
                f"Cannot connect to {self._url} ({error}). Start the server, or correct {format_parameter('base_url')}."
            ) from None
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return [self._sanitize_text(model["id"]) for model in json.loads(response.content)["data"]]
        return []

    async def request_completion(self, prompt: str, image_url: str | None, **parameters: object) -> ChatCompletion:
        """Raise `ModelServerError` if no request can succeed, and `PictureError` if another one might."""
        content: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": image_url}}] if image_url else []
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": prompt}]}]
        body = msgspec.json.encode({"model": self._model, "messages": messages, **parameters})
        try:
            response = await self._post_with_retries(body)
        except ConnectionError as error:
            raise PictureError(f"the request failed: {error}") from None
        if response.status >= 300:
            raise await self._classify_error(response, parameters)
        try:
            return msgspec.json.decode(response.content, type=ChatCompletion)
        except msgspec.DecodeError, UnicodeError:  # LM Studio responds to an unknown path with status 200.
            raise PictureError(f"the response is not a chat completion: {self._read_message(response)}") from None

    async def _post_with_retries(self, body: bytes) -> _Response:
        """Return the first response that a retry would not change, or else the last one."""
        for backoff_seconds in RETRY_DELAYS_SECONDS:
            retry_after = 0.0
            with suppress(ConnectionError):
                response = await self._send_request("POST", "chat/completions", body, REQUEST_TIMEOUT_SECONDS)
                retry_after = parse_retry_after(response.headers.get("Retry-After", ""))
                if retry_after > _MAX_RETRY_AFTER_SECONDS or not self._is_retryable(response):
                    return response
            if max(retry_after, backoff_seconds) > _QUIET_RETRY_SECONDS:
                self._warn(f"{self._url} is busy or failing, so requests are being retried.")
            # The jitter spreads the retries of concurrent requests.
            await asyncio.sleep(max(retry_after, backoff_seconds * _JITTER.uniform(0.75, 1)))
        return await self._send_request("POST", "chat/completions", body, REQUEST_TIMEOUT_SECONDS)

    async def _send_request(self, method: str, path: str, body: bytes | None, timeout_seconds: float) -> _Response:
        """Raise `ConnectionError` if no complete response arrives within `timeout_seconds`."""
        timeout = aiohttp.ClientTimeout(total=timeout_seconds, sock_connect=_CONNECTION_TIMEOUT_SECONDS)
        try:
            async with self._session.request(
                method, f"{self._url}/{path}", data=body, timeout=timeout, allow_redirects=False
            ) as response:
                return _Response(response.status, response.headers, await response.read())
        except aiohttp.ClientConnectorError as error:
            raise ConnectionError(self._sanitize_text(str(error.os_error))) from None
        except aiohttp.ClientPayloadError:
            raise ConnectionError("the response is incomplete") from None
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:  # IDNA rejects an invalid host name.
            raise ConnectionError(self._sanitize_text(redact_secrets(str(error))).rstrip(".") or "timed out") from None

    def _is_retryable(self, response: _Response) -> bool:
        """llama.cpp and Ollama report a text-only model with status 500."""
        if response.status >= 500:
            return not _NO_VISION.search(self._read_message(response))
        return response.status in _RETRYABLE_CLIENT_ERRORS

    async def _classify_error(self, response: _Response, parameters: Mapping[str, object]) -> Exception:
        status, message = response.status, self._read_message(response)
        url_parameter = format_parameter("base_url")
        if 300 <= status < 400:
            location = self._sanitize_text(response.headers.get("Location", "").partition("?")[0])
            return ModelServerError(
                f"{self._url} redirects to {location}, and redirects are not followed. Correct {url_parameter}."
            )
        if status == 401:  # The message may quote a part of the key.
            problem = "rejected the API key" if self._api_key else "requires an API key"
            return ModelServerError(f"{self._url} {problem} (status 401). Set {API_KEY_VARIABLE} to a valid key.")
        if _NO_VISION.search(message):
            return ModelServerError(
                f"{self._model} does not accept images. Use a vision model. Server message: {message}"
            )
        if status == 404:
            names = ", ".join((await self.list_models())[:20])
            advice = f"Its models are: {names}." if names else f"Check {url_parameter}, which usually ends in /v1."
            return ModelServerError(
                f"{self._url} does not serve the model {self._model} (status 404: {message}). {advice}"
            )
        if status in (402, 429):
            return ModelServerError(
                f"The rate limit or quota of {self._url} is exhausted (status {status}: {message}). "
                f"Run the command again later, or with a lower {format_parameter('concurrency')}."
            )
        description = f"the server returned status {status}: {message}"
        if status < 500 and (name := next((name for name in parameters if name in message), None)):
            return RejectedParameterError(description, name)
        return PictureError(description)

    def _read_message(self, response: _Response) -> str:
        message: Any = response.content.decode(errors="replace")
        with suppress(ValueError):
            message = json.loads(message)
        for key in ("error", "detail", "message"):
            message = message.get(key, message) if isinstance(message, dict) else message
        return self._sanitize_text(str(message))

    def _sanitize_text(self, text: str) -> str:
        """Return a server's text as one short line without the API key."""
        text = text.replace(self._api_key, "[API key]") if self._api_key else text
        return escape_control_characters(" ".join(text.split())[:300])


def _find_proxy(endpoint: Endpoint) -> str | None:
    """Return the environment's proxy for an https URL. A proxy could read an unencrypted request."""
    url = urlsplit(endpoint.base_url)
    if url.scheme != "https" or endpoint.is_loopback or proxy_bypass(url.netloc):
        return None
    proxies = getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
