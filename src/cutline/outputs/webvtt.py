"""Resumable WebVTT files with one cue for each scene of a clip."""

import html
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from cutline.outputs.resume import (
    RunRecord,
    check_output_path,
    encode_json_line,
    parse_complete_jsonl,
    translate_os_errors,
    truncate_for_append,
)
from cutline.storage.atomic import write_atomically


class Cue(NamedTuple):
    """Times are in seconds."""

    start: float
    end: float
    text: str


class WebVttFile:
    """Cues are logged in the file's `RunRecord`, and the file is rewritten from them in time order.

    `__enter__` raises `CutlineError` if the file was edited or has other settings, unless `overwrite` is set.
    """

    def __init__(self, path: Path, settings: Mapping[str, object], overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self.cues: list[Cue] = []
        self._record = RunRecord(path, settings)
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        check_output_path(self.path, (".vtt",))
        self._lock = self._record.acquire_lock(self._overwrite, self._resume)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def write(self, cues: list[Cue]) -> None:
        if not cues:
            return
        with translate_os_errors(self.path):
            if not self.cues:  # The file is emptied first, so a crash cannot leave old cues with new settings.
                self._record.file.write_bytes(b"")
                self._record.write_settings()
            with self._record.path.open("ab") as log:
                # `parse_complete_jsonl` expects a row to end in a number.
                log.writelines(encode_json_line({"text": cue.text} | cue._asdict()) for cue in cues)
            self.cues += cues
            self._publish()

    def _publish(self) -> None:
        with write_atomically(self._record.file, keep_attributes=True) as temporary_path:
            temporary_path.write_bytes(_encode_cues(self.cues))

    def _resume(self) -> None:
        """After a crash, the file may lack the last cues of the log."""
        log, content = self._record.path.read_bytes(), self._record.file.read_bytes()
        try:
            rows, end = parse_complete_jsonl(log)
            self.cues = [Cue(**row) for row in list(rows)[1:]]
        except ValueError, TypeError:
            raise self._record.create_modified_error() from None
        published_count = content.count(b" --> ")
        if content != _encode_cues(self.cues[:published_count]):
            raise self._record.create_modified_error()
        truncate_for_append(self._record.path, log, end)
        if published_count < len(self.cues):
            self._publish()


def _encode_cues(cues: Iterable[Cue]) -> bytes:
    """Text is escaped and put on one line, because a blank line or an arrow would end its cue."""
    blocks = (
        f"\n{format_timestamp(start)} --> {format_timestamp(end)}\n{html.escape(' '.join(text.split()), quote=False)}\n"
        for start, end, text in sorted(cues)
    )
    return "".join(["WEBVTT\n", *blocks]).encode(errors="replace")


def format_timestamp(seconds: float) -> str:
    """Return HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
