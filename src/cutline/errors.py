"""User-facing errors, which stop a command, and problems, which are reported while it continues."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_uses_flags = False  # Not a ContextVar: it must also apply in the threads that a command starts.
_parameter_formatter: ContextVar[Callable[[str, object], str] | None] = ContextVar("parameter_formatter", default=None)


class CutlineError(Exception):
    """A fatal error. The message states the cause, its location and the remedy."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One input that was skipped or is suspect. The other inputs are still processed."""

    kind: str
    """A stable machine-readable identifier, such as `missing-picture`."""
    where: str
    """The image's name, or the file and row."""
    message: str

    @property
    def is_failure(self) -> bool:
        """Whether an input is missing or unreadable or an output could not be written, as opposed to a warning."""
        is_missing = self.kind in ("missing-picture", "no-picture", "no-alt")
        return is_missing or self.kind.startswith(("unreadable", "unwritten"))

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


def format_parameter(name: str, value: object = None) -> str:
    """Format the parameter `name`, with an optional `value`, in the syntax of the current interface.

    In Python that is `max_chars`, `write='xmp'` or `overwrite=True`. Under `use_flag_names` it is --max-chars, --write
    xmp or --overwrite. Call it when the message is created, never at import time.
    """
    if formatter := _parameter_formatter.get():
        return formatter(name, value)
    if not _uses_flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = "--" + name.removesuffix("_").replace("_", "-")
    if isinstance(value, Mapping):
        value = " ".join(f"{key}={str(item).lower() if type(item) is bool else item}" for key, item in value.items())
    return flag if value is None or value is True else f"{flag} {value}"


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Within the block, `format_parameter` returns command-line flags in all threads."""
    global _uses_flags
    previous, _uses_flags = _uses_flags, True
    try:
        yield
    finally:
        _uses_flags = previous


@contextmanager
def use_parameter_formatter(formatter: Callable[[str, object], str]) -> Iterator[None]:
    """Within the block, `format_parameter` calls `formatter`, in the current context only."""
    token = _parameter_formatter.set(formatter)
    try:
        yield
    finally:
        _parameter_formatter.reset(token)
