"""The address of an OpenAI-compatible server, and the API key that may be sent to it."""

import ipaddress
import os
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from cutline.errors import CutlineError, format_parameter

MODEL_PREFIX = "openai:"
API_KEY_VARIABLE = "CUTLINE_API_KEY"
DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 4, 256
_EXAMPLE_URL = "http://localhost:11434/v1"


class ModelServerError(CutlineError):
    """No request to the server can succeed, whatever its image."""


@dataclass(frozen=True)
class Endpoint:
    base_url: str
    concurrency: int

    @property
    def is_loopback(self) -> bool:
        hostname = urlsplit(self.base_url).hostname or ""
        try:
            return ipaddress.ip_address(hostname).is_loopback
        except ValueError:
            return hostname == "localhost"

    def read_api_key(self) -> str:
        """Return the key, or an empty string. `OPENAI_API_KEY` is often set globally, so no third party receives it."""
        variable = API_KEY_VARIABLE
        if variable not in os.environ and (self.is_loopback or self.base_url.startswith("https://api.openai.com/")):
            variable = "OPENAI_API_KEY"
        api_key = os.environ.get(variable, "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise CutlineError(f"{variable} contains a character that is not printable ASCII. Set it to the key alone.")
        return api_key


def resolve_endpoint(models: Iterable[object], base_url: str | None, concurrency: int | None) -> Endpoint | None:
    """Validate `base_url` and `concurrency`. Return None if none of `models` is a name that needs a server."""
    url_parameter, concurrency_parameter = format_parameter("base_url"), format_parameter("concurrency")
    model = next((name for name in models if isinstance(name, str) and name.startswith(MODEL_PREFIX)), None)
    if model is None:
        if base_url is None and concurrency is None:
            return None
        raise CutlineError(f"{url_parameter} and {concurrency_parameter} apply only to loading a model openai:NAME.")
    if not model.removeprefix(MODEL_PREFIX).strip():
        raise CutlineError("The model name is empty. Write openai:NAME, with the name that the server uses.")
    if base_url is None:
        raise CutlineError(f"{model} needs {url_parameter}, such as {_EXAMPLE_URL}. There is no default address.")
    if concurrency is not None and not (type(concurrency) is int and 1 <= concurrency <= MAX_CONCURRENCY):
        raise CutlineError(
            f"{concurrency_parameter} must be an integer from 1 to {MAX_CONCURRENCY}, not {concurrency!r}."
        )
    return Endpoint(_normalize_base_url(base_url), concurrency or DEFAULT_CONCURRENCY)


def _normalize_base_url(base_url: str) -> str:
    """The error messages omit `base_url`, because it may contain a credential."""
    parameter = format_parameter("base_url")
    try:
        url = urlsplit(base_url.strip())
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError
    except ValueError:
        raise CutlineError(f"{parameter} must be an http or https URL, such as {_EXAMPLE_URL}.") from None
    if "@" in base_url or url.query or url.fragment:
        raise CutlineError(f"{parameter} must not contain a login, query or fragment. Put a key in {API_KEY_VARIABLE}.")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{url.scheme}://{url.netloc.lower()}{path}"
