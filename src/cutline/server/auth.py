"""Authentication: the server's token, and the middleware that requires it and rejects requests from other sites.

The token is never a cookie: a browser sends a cookie to every port of a host, and so to other accounts' servers.
"""

import hmac
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cutline.annotations.database import get_home_directory
from cutline.errors import CutlineError

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "media-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",  # Other sites cannot embed an image or probe for its existence.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_PAGE_PATHS = ("/", "/docs")


def resolve_token() -> str:
    """The value of `CUTLINE_TOKEN`, or else a random token that is valid until the server stops."""
    token = os.environ.get("CUTLINE_TOKEN") or secrets.token_hex(16)
    if not re.fullmatch(r"[\w.~-]{16,}", token, re.ASCII):
        raise CutlineError("CUTLINE_TOKEN must be 16 or more letters, digits, dots, dashes or underscores.")
    return token


@contextmanager
def write_token_file(token: str, port: int) -> Iterator[Path]:
    """Yield the path of a file that holds `token`, is readable only by its owner, and is deleted after the block."""
    path = get_home_directory() / "tokens" / str(port)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # On Windows, this mode sets an owner-only ACL.
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    try:
        path.write_text(token, encoding="ascii")
        yield path
    finally:
        path.unlink(missing_ok=True)


def sign_path(path: str, token: str) -> str:
    """Return a URL that allows GET requests for `path` alone while `token` is valid. It does not reveal the token."""
    return f"{path}?signature={hmac.digest(token.encode(), path.encode(errors='replace'), 'sha256').hex()}"


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        rejection = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return an error response, or None if the request is allowed."""
        headers, host = request.headers, request.headers.get("host", "").lower()
        path, is_get = request.scope["path"], request.method == "GET"
        is_page = is_get and path in _PAGE_PATHS
        is_same_origin = headers.get("origin", f"http://{host}").lower() in (f"http://{host}", f"https://{host}")
        is_same_site = headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        if not (is_same_origin and (is_same_site or (is_page and headers.get("sec-fetch-dest") == "document"))):
            return _build_error_response(403, "Cross-origin requests are not allowed.")
        # Static files hold no user data, and the page must load before it can read the token from the URL fragment.
        if is_page or (is_get and (path == "/openapi.json" or path.startswith("/static/"))):
            return None
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), self._token.encode()):
            return None
        url = f"{path}?{request.scope['query_string'].decode('latin-1')}"
        if is_get and url.isascii() and hmac.compare_digest(url, sign_path(path, self._token)):
            return None
        message = "Open the address that `cutline serve` printed, or send its token as `Authorization: Bearer TOKEN`."
        return _build_error_response(401, message, {"WWW-Authenticate": "Bearer"})


def _build_error_response(status_code: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": message}, status_code, headers)
