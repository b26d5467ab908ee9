"""Drafts in sidecars and in images, two to a directory, with the record that holds the hash of their settings."""

import os
import shutil
from pathlib import Path

import pytest

import cutline

OPTIONS = {
    "txt": {"model": "model"},
    "xmp": {"model": "model", "template": "Square: {caption}", "max_chars": 60, "beam": 2},
    "embed": {"model": "base", "prompt": "A dog", "temperature": 0.7, "seed": 3, "max_chars": 40},
}


@pytest.mark.parametrize("write", OPTIONS)
def test_stored_drafts_are_replaced_only_when_the_options_change(extract_sample, write):
    if write == "embed" and not shutil.which("exiftool"):
        pytest.skip("needs exiftool")
    extract_sample("adapt-2")
    extract_sample("drafts-1")
    for path in Path(write).iterdir():
        os.utime(path, (2_100_000_000,) * 2)  # Later than the drafts' timestamps, whatever the system clock says.

    results = cutline.caption(write, write=write, **OPTIONS[write])
    assert (results.earlier, results.kept, results.done) == (2, 0, 0)
    results = cutline.caption(write, write=write, **OPTIONS[write] | {"template": "New: {caption}"})
    assert (results.earlier, results.kept, results.done) == (0, 0, 2)
