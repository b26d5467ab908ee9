"""Samples of the stored formats, as releases wrote them. Add an archive for a new version; never rewrite an old one."""

import json
import zipfile
from pathlib import Path

import pytest

# The working directory in which the samples were written, with CUTLINE_HOME in its subdirectory `home`.
ORIGINAL_DIRECTORY = b"/tmp/sample"


@pytest.fixture
def extract_sample(tmp_path, monkeypatch):
    """A function that extracts an archive, or one directory of it, into the working directory.

    Absolute paths in JSON files are rewritten, so that the sample appears to have been written there.
    """

    def extract_archive(name, directory=""):
        with zipfile.ZipFile(Path(__file__).with_name(f"{name}.zip")) as archive:
            for member in (member for member in archive.namelist() if member.startswith(directory)):
                path = Path(archive.extract(member, tmp_path))
                if path.suffix in (".json", ".cutline"):
                    escaped_directory = json.dumps(str(tmp_path))[1:-1].encode()
                    path.write_bytes(path.read_bytes().replace(ORIGINAL_DIRECTORY, escaped_directory))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")  # The only precision that every processor has.
    return extract_archive
