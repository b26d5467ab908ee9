"""A persistent exiftool process. File names and texts are passed as data, never interpreted as options."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cutline.errors import CutlineError, format_parameter
from cutline.media.metadata.xmp import NAMESPACES

TIMEOUT_SECONDS = 300
# exiftool writes only the tags that it has a definition for.
_CONFIG = """
%Image::ExifTool::UserDefined = (
    'Image::ExifTool::XMP::Main' => {
        cutline => { SubDirectory => { TagTable => 'Image::ExifTool::UserDefined::cutline' } },
    },
);
%Image::ExifTool::UserDefined::cutline = (
    GROUPS => { 0 => 'XMP', 1 => 'XMP-cutline', 2 => 'Image' },
    NAMESPACE => { cutline => 'URI' },
    WRITABLE => 'string',
    Provenance => { },
    VisibleText => { },
    ReplacedDescriptions => { List => 'Bag' },
);
1;
""".replace("URI", NAMESPACES["cutline"])
# exiftool polls its stdin forever after EOF, and no handler runs on SIGKILL. This process reads paths until EOF, which
# comes however Cutline exits. It then deletes the last path and the working directory, and tells exiftool to exit.
_CLEANUP_SCRIPT = """
import contextlib, json, os, shutil, sys
path = ""
for line in sys.stdin:
    path = json.loads(line)
with contextlib.suppress(OSError):
    os.unlink(path)
with contextlib.suppress(OSError):
    os.write(1, b"\\n-stay_open\\nFalse\\n")
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class ExifTool:
    """Methods raise `OSError` with exiftool's message for a file that it cannot process."""

    def __init__(self) -> None:
        if not (program := shutil.which("exiftool")):
            raise CutlineError(
                "Embedding captions needs the program exiftool. Install it (apt install libimage-exiftool-perl, "
                f"brew install exiftool, or from exiftool.org), or use {format_parameter('write', 'xmp')}."
            )
        self._program = Path(program).absolute()
        self._process: subprocess.Popen[bytes] | None = None
        self._directory = Path(tempfile.mkdtemp(prefix="cutline-"))
        self._cleanup_process: subprocess.Popen[bytes] | None = None
        (self._directory / "config").write_text(_CONFIG, encoding="utf-8")

    def read_tags(self, file: Path, tags: Iterable[str]) -> dict[str, list[str]]:
        """Return the values of the `tags` that `file` has, keyed by `group:name`."""
        output, errors = self._run_command(["-json", "-G1", "-a", *(f"-{tag}" for tag in tags)], file)
        result = json.loads(output.decode(errors="replace") or "[{}]", parse_int=str, parse_float=str)[0]
        if not result or "ExifTool:Error" in result:
            raise OSError(f"exiftool: {result.get('ExifTool:Error', errors)}")
        return {tag: list(map(str, value if isinstance(value, list) else [value])) for tag, value in result.items()}

    @contextmanager
    def create_modified_copy(self, file: Path, suffix: str, changes: Sequence[tuple[str, str]]) -> Iterator[Path]:
        """Yield a temporary copy of `file` with `changes` such as `("XMP:Subject+=", "dog")` applied.

        `suffix` is the extension of the file's actual format. exiftool refuses to write a file with another format's
        extension.
        """
        # Character references preserve line breaks and outer whitespace in exiftool's argument file.
        arguments = [f"-{change}" + re.sub(r"[\s&<]", lambda c: f"&#{ord(c[0])};", value) for change, value in changes]
        copy, renamed_source = self._directory / "copy", self._directory / f"source{suffix}"
        try:
            if file.suffix.lower() != suffix:
                file = shutil.copyfile(file, renamed_source)
            _, errors = self._run_command(["-escapeHTML", *arguments, "-out", copy.name], file)
            if not copy.exists():
                raise OSError(f"exiftool: {errors}")
            yield copy
        finally:
            copy.unlink(missing_ok=True)
            renamed_source.unlink(missing_ok=True)

    def delete_on_kill(self, path: Path) -> None:
        """Delete `path` if this process is killed before the next call. exiftool must be running."""
        assert self._cleanup_process and self._cleanup_process.stdin
        self._cleanup_process.stdin.write(json.dumps(str(path)).encode() + b"\n")

    def close(self) -> None:
        self._stop_process()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _run_command(self, arguments: list[str], file: Path) -> tuple[bytes, str]:
        name, error_log = os.fsencode(file.absolute()), self._directory / "errors"
        if b"\n" in name or b"\r" in name:  # Arguments are line-delimited, and exiftool's escapes corrupt `$` and `@`.
            link = self._directory / ("link" + re.sub(r"\s", "", file.suffix))
            link.unlink(missing_ok=True)
            link.symlink_to(file.absolute())
            name = link.name.encode()
        lines = [*map(str.encode, ("-charset", "filename=utf8", *arguments)), name, b"-execute\n"]
        error_log.write_bytes(b"")
        process = self._process = self._process or self._start_process(error_log)
        assert process.stdin and process.stdout
        watchdog, output = threading.Timer(TIMEOUT_SECONDS, process.kill), b""
        watchdog.start()
        try:
            process.stdin.write(b"\n".join(lines))
            process.stdin.flush()
            while (line := process.stdout.readline()).rstrip() != b"{ready}":
                if not line:
                    raise OSError(f"exiftool exited, or timed out after {TIMEOUT_SECONDS} seconds")
                output += line
        except BaseException:
            self._stop_process()  # A late response would be attributed to the next file.
            raise
        finally:
            watchdog.cancel()
        error_output = error_log.read_bytes().removesuffix(b"\n").removesuffix(b"\r").removesuffix(b" - " + name)
        return output, error_output.decode(errors="replace").rpartition("Error: ")[2].strip()

    def _start_process(self, error_log: Path) -> subprocess.Popen[bytes]:
        command = [str(self._program), "-config", "config", "-stay_open", "True", "-@", "-"]
        with error_log.open("ab") as errors:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, cwd=self._directory
            )
        self._cleanup_process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, str(self._directory)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=process.stdin,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to the process group must not reach it.
        )
        return process

    def _stop_process(self) -> None:
        if cleanup_process := self._cleanup_process:
            self._cleanup_process = None
            cleanup_process.kill()
            cleanup_process.communicate()
        if process := self._process:
            self._process = None
            with suppress(OSError, ValueError, subprocess.TimeoutExpired):
                process.communicate(b"-stay_open\nFalse\n", timeout=2)
            process.kill()
            process.wait()
