"""Output path validation, and the record that lets a later run resume an output file."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cutline.errors import CutlineError, format_parameter
from cutline.storage.atomic import acquire_write_lock, write_atomically
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import is_url, parse_user_path

_FORMAT_VERSION = 2
"""Version 1 stored the settings in `_LOCATION_KEYS` as they are; version 2 stores them as `_hash_locations` does."""
_LOCATION_KEYS = ("pictures", "images")
_SETTING_DESCRIPTIONS = {
    "model": "the model",
    "pictures": "the source of the images",
    "table": "the content of the table",
}
_OPTION_NAMES = (
    *("beam", "fill", "group_column", "image_column", "images", "keywords", "max_chars", "min_confidence"),
    *("prompt", "rescore", "seed", "temperature", "template"),
)
# A prefix of a generated row. Any other text at the end of a file may be a user's edit.
_TRUNCATED_JSON = re.compile(rb"\{.*(?<![\d\]]\})|\0*")


class RunRecord:
    """A hidden file next to an output. Its first line stores the settings, and writers may append further lines.

    Attributes:
        file: The output's path, with symlinks resolved.
        path: The record's path.
    """

    def __init__(self, output: Path, settings: Mapping[str, object], file: Path | None = None) -> None:
        """`file` holds the state of an `output` that is not one resumable file."""
        self._output = output
        self._settings: dict[str, Any] = json.loads(json.dumps(dict(settings), default=str))
        self.file = Path(os.path.realpath(file or output))
        self.path = self.file.parent / f".{self.file.name}.cutline"

    def acquire_lock(self, overwrite: bool, resume: Callable[[], None]) -> ExitStack:
        """Lock the output until the returned stack is closed, and call `resume` if a previous run wrote it."""
        error_message = f"{self._output}: another run is writing it; wait, or choose another file"
        with translate_os_errors(self._output), ExitStack() as stack:
            stack.enter_context(acquire_write_lock(self.path.with_suffix(".lock"), error_message))
            if not overwrite and self._should_resume():
                resume()
            return stack.pop_all()

    def _should_resume(self) -> bool:
        """Whether a non-empty output exists. Raises `CutlineError` if it was not written with these settings."""
        if not (self.file.exists() and self.file.stat().st_size):
            return False
        try:
            with self.path.open("rb") as file:
                record = json.loads(file.readline())
            if record["format"] not in (1, _FORMAT_VERSION):
                raise self._create_resume_error("was written by another version of Cutline")
            stored = dict(record["settings"])
            current = self._settings if record["format"] == 1 else self._hash_locations()
        except FileNotFoundError, ValueError, KeyError, TypeError:
            raise self._create_resume_error("exists, and there is no record that Cutline wrote it") from None
        if keys := sorted(key for key in stored.keys() | current.keys() if stored.get(key) != current.get(key)):
            # The model determines other defaults, which the user did not change.
            changed = _SETTING_DESCRIPTIONS["model"] if "model" in keys else ", ".join(map(_describe_setting, keys))
            raise self._create_resume_error(f"was written with other settings (what has changed: {changed})")
        return True

    def write_settings(self) -> None:
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(
                encode_json_line({"format": _FORMAT_VERSION, "settings": self._hash_locations()})
            )

    def _hash_locations(self) -> dict[str, Any]:
        """The settings, with each location made relative to the output and hashed.

        The record then discloses no path or URL, and stays valid when the output is copied along with the images.
        """

        def hash_location(location: str) -> str:
            if os.path.isabs(location):  # noqa: PTH117
                with suppress(ValueError):  # On Windows, no relative path leads to another drive.
                    location = Path(os.path.relpath(location, self.file.parent)).as_posix()
            return compute_cache_key(location)

        return self._settings | {
            key: sorted(map(hash_location, [value] if isinstance(value, str) else value))
            for key in _LOCATION_KEYS
            if (value := self._settings.get(key))
        }

    def create_modified_error(self, cause: str = "") -> CutlineError:
        details = f" ({cause})" if cause else ""
        return self._create_resume_error(f"has been changed since Cutline wrote it, and cannot be resumed{details}")

    def _create_resume_error(self, reason: str) -> CutlineError:
        return CutlineError(
            f"{self._output} {reason}. "
            f"Choose another file, or pass {format_parameter('overwrite', True)} to replace it."
        )


def _describe_setting(key: str) -> str:
    key = "rescore" if key == "rescoring" else key
    return format_parameter(key) if key in _OPTION_NAMES else _SETTING_DESCRIPTIONS.get(key, key.replace("_", " "))


def check_output_path(path: Path, suffixes: tuple[str, ...]) -> None:
    """Raise `CutlineError` if `path` cannot be written, so that a command fails before doing any work."""
    if re.fullmatch(r"[\w+.:-]+\w:", path.parts[0] if path.parts else "") and not path.parent.is_dir():
        raise CutlineError("The output cannot be a URL. Write to a local file, and copy it afterwards.")
    if path.suffix.lower() not in suffixes:
        raise CutlineError(f"{path}: the name must end in {' or '.join(suffixes)}")
    with translate_os_errors(path):
        if not path.parent.is_dir():
            raise CutlineError(f"{path}: there is no directory {path.parent}; create it first")
        if path.exists():
            path.open("r+b").close()


def check_new_output_path(
    path: Path, suffixes: tuple[str, ...], overwrite: bool, inputs: Iterable[object] = ()
) -> None:
    """Like `check_output_path`, for a file that is not resumable. An input is rejected even with `overwrite`."""
    check_output_path(path, suffixes)
    check_not_input(path, inputs)
    if path.exists() and not overwrite:
        raise CutlineError(
            f"{path} exists. Choose another file, or pass {format_parameter('overwrite', True)} to replace it."
        )


def check_not_input(path: Path, inputs: Iterable[object]) -> None:
    files = (parse_user_path(source) for source in inputs if isinstance(source, str | Path) and not is_url(source))
    if path.exists() and any(file.exists() and file.samefile(path) for file in files):
        raise CutlineError(f"{path} is one of the inputs. Choose another file.")


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CutlineError(f"{path}: cannot be written ({error.strerror or error})") from error


def encode_json_line(value: object) -> bytes:
    # A file name that is not valid Unicode holds lone surrogates, and their backslash form is valid JSON.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def parse_complete_jsonl(content: bytes) -> tuple[Iterator[Any], int]:
    """Return the complete rows and their end offset. An unterminated last line is complete if it is valid JSON."""
    end, last_line = len(content), content[content.rfind(b"\n") + 1 :]
    try:
        json.loads(last_line)
    except ValueError:
        if not _TRUNCATED_JSON.fullmatch(last_line.strip()):
            raise
        end -= len(last_line)
    return (json.loads(line) for line in io.BytesIO(content[:end]) if line.strip()), end


def truncate_for_append(path: Path, content: bytes, end: int) -> None:
    """Truncate `path`, which contains `content`, at offset `end`, and ensure that it ends with a newline."""
    if end < len(content):
        os.truncate(path, end)
    if end and not content.endswith(b"\n", 0, end):
        with path.open("ab") as file:
            file.write(b"\n")
