"""Error messages for HTTP clients, who can use neither command-line flags nor the server's file paths."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# The export dialog's wording for the parameters of `caption` that it sets.
_PARAMETER_LABELS = {
    ("fill", None): "“Column to fill”",
    ("out", None): "a download",
    ("write", None): "“Write into the directory”",
    ("write", "xmp"): "“XMP sidecars”",
}
# By pydantic's error type. The other placeholders are keys of the error's `ctx`.
_VALIDATION_TEMPLATES = {
    "too_long": "{field} takes at most {max_length:,} values.",
    "too_short": "{field} must not be empty.",
    "string_too_long": "{field} is limited to {max_length:,} characters.",
    "string_too_short": "{field} must not be empty.",
    "less_than_equal": "{field} must be at most {le:,}.",
    "greater_than_equal": "{field} must be at least {ge:,}.",
    "missing": "{field} is required.",
    "extra_forbidden": "{field} is not a parameter of this request.",
    "json_invalid": "The request body is not valid JSON.",
}


def format_request_parameter(name: str, value: object) -> str:
    """The implementation of `format_parameter` during an HTTP request."""
    return _PARAMETER_LABELS.get((name, value if isinstance(value, str) else None), f"“{name.removesuffix('_')}”")


def format_server_option(name: str, value: object) -> str:
    """The implementation of `format_parameter` in background tasks, which only the options of `serve` affect."""
    option = f"the server option “{name.removesuffix('_').replace('_', '-')}”"
    if isinstance(value, Mapping):
        value = " ".join(f"{key}={str(item).lower() if type(item) is bool else item}" for key, item in value.items())
    return option if value is None or value is True else f"{option} with {value}"


def format_validation_error(error: Mapping[str, Any]) -> str:
    """Return a sentence for one entry of `RequestValidationError.errors()`."""
    field = next((f"“{part}”" for part in error["loc"][1:] if isinstance(part, str)), "The request")
    if template := _VALIDATION_TEMPLATES.get(error["type"]):
        return template.format(field=field, **error.get("ctx", {}))
    return f"{field}: {error['msg']}.".replace(": Input should", " must", 1)


class PathRedactor:
    """Makes each path in a message relative to the innermost of `directories` that contains it."""

    def __init__(self, directories: Iterable[Path]) -> None:
        paths = {resolve(path) for path in directories for resolve in (os.path.abspath, os.path.realpath)}
        prefixes = sorted((path + os.sep for path in paths if not path.endswith(os.sep)), key=len, reverse=True)
        self._pattern = re.compile(rf"(?<![\w./\\-])(?:{'|'.join(map(re.escape, prefixes))})")

    def __call__(self, message: str) -> str:
        return self._pattern.sub("", message)
