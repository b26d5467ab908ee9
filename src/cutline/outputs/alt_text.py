"""The destination of `write="alt"`: the alt text of the images in HTML and Markdown files."""

import difflib
import io
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, cast

from cutline.annotations.drafts import find_drafts
from cutline.datasets.sample import Sample
from cutline.datasets.sites.page import Page
from cutline.datasets.sites.site import ImageUse, Site
from cutline.errors import Problem
from cutline.media.metadata.xmp import sanitize_xml_text
from cutline.outputs.destination import WriteTarget
from cutline.outputs.file_destination import WriteError, check_writable, report_write_errors, rewrite_atomically
from cutline.outputs.result import Caption
from cutline.storage.fingerprint import get_file_fingerprint

_FLUSH_INTERVAL_SECONDS = 10


def find_draft_uses(uses: Sequence[ImageUse]) -> Iterator[ImageUse]:
    """Yield the elements whose alt text is an unedited draft."""
    uses = [use for use in uses if use.element.alt]
    samples = [replace(use.sample, texts=(use.element.alt or "",), text_file=use.page_path) for use in uses]
    return (use for use, drafts in zip(uses, find_drafts(samples), strict=True) if drafts)


class AltTexts:
    """A `Destination` with one target per image element. Edits are buffered, so a gallery is not parsed per batch.

    Attributes:
        diff: With `dry_run`, the unified diff of the edits, which is complete on exit. No file is modified.
    """

    def __init__(self, site: Site, dry_run: bool) -> None:
        self.problems: list[Problem] = []
        self.diff = ""
        self._site, self._dry_run, self._flush_time = site, dry_run, time.monotonic()
        self._edits: defaultdict[Path, list[tuple[ImageUse, str]]] = defaultdict(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush_edits()

    def find_targets(self, samples: Sequence[Sample]) -> list[WriteTarget]:
        samples_by_name, targets = {sample.name: sample for sample in samples}, []
        for use in self._site.uses:
            if (sample := samples_by_name.get(use.sample.name)) and (alt := use.element.alt) != "":
                with report_write_errors(self.problems, sample.name):
                    if alt is None and not self._dry_run:  # Fail before captioning.
                        check_writable([use.page_path])
                    targets.append(WriteTarget(sample, use.page_path, (alt,) if alt else (), use))
        return targets

    def get_stored_variants(self, caption: str) -> tuple[str, ...]:
        line = " ".join(sanitize_xml_text(caption).split())
        return (line,) if line else ()

    def write(self, captions: Sequence[tuple[WriteTarget, Caption]]) -> None:
        for target, caption in captions:
            use = cast(ImageUse, target.location)
            is_spacer = caption.doubt == "blank" and use.element.may_be_spacer and use.element.alt is None
            for text in ("",) if is_spacer else self.get_stored_variants(caption.caption):
                self._edits[target.file].append((use, text))
        if not self._dry_run and time.monotonic() - self._flush_time >= _FLUSH_INTERVAL_SECONDS:
            self._flush_edits()

    def _flush_edits(self) -> None:
        diffs = []
        for path in sorted(self._edits):
            edits, page_problems = self._edits.pop(path), list[Problem]()
            with report_write_errors(page_problems, str(path)):
                diffs.append(self._edit_page(path, edits))
            self.problems += (
                Problem(problem.kind, name, str(problem))
                for problem in page_problems
                for name in dict.fromkeys(use.sample.name for use, _ in edits)
            )
        self.diff, self._flush_time = "".join(diffs), time.monotonic()

    def _edit_page(self, path: Path, edits: Sequence[tuple[ImageUse, str]]) -> str:
        """Parse the page again, so that changes saved during the run are kept. Return the diff of a dry run."""
        fingerprint, page, texts = get_file_fingerprint(path), Page(path), {}
        for use, text in edits:
            elements = page.images[use.element_index : use.element_index + 1]
            if [(element.urls, element.alt) for element in elements] != [(use.element.urls, use.element.alt)]:
                message = f"{use.location} was changed during the run and was not overwritten"
                self.problems.append(Problem("unwritten-changed", use.sample.name, message))
            elif text != use.element.alt:
                texts[use.element_index] = text
        content = page.encode_text(new_text := page.replace_alt_texts(texts))
        if self._dry_run:
            return "".join(_iter_diff_lines(path, page.text, new_text))
        if texts:
            check_writable([path])
            with rewrite_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
                if get_file_fingerprint(path) != fingerprint:
                    raise WriteError("changed", "was changed during the run and was not overwritten")
        return ""


def _iter_diff_lines(path: Path, old_text: str, new_text: str) -> Iterator[str]:
    old_lines, new_lines = (list(io.StringIO(text, newline="\n")) for text in (old_text, new_text))
    for line in difflib.unified_diff(old_lines, new_lines, path.as_posix(), path.as_posix()):
        line = line.encode(errors="backslashreplace").decode()
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
