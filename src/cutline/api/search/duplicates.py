"""The result of `search(duplicates=True)`, and its output as a list or a self-contained HTML contact sheet."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cutline.api.search.results import MAX_CONTACT_SHEET_IMAGES, render_template, write_result
from cutline.datasets.tables.spreadsheets import format_csv_line
from cutline.errors import Problem
from cutline.media.remote.files import File
from cutline.retrieval.duplicates import Duplicate
from cutline.retrieval.text_sources import GROUP_COLUMNS


class Duplicates(list[list[str]]):
    """Groups of image names, largest first. A group starts with its uncropped version that has the most pixels."""

    searched: int = 0
    """The number of images that were compared."""
    problems: tuple[Problem, ...] = ()
    """Every image and directory that could not be read."""

    def summarize(self) -> str:
        if not self:
            return f"There are no duplicates among the {self.searched:,} images."
        groups = f"{len(self):,} group{'s' * (len(self) > 1)}"
        return f"{sum(map(len, self)):,} of the {self.searched:,} images form {groups} of duplicates."

    def to_json(self) -> list[list[str]]:
        return list(self)


def write_duplicates(result: Duplicates, groups: Sequence[Sequence[Duplicate]], directory: File, path: Path) -> None:
    lines = (f"{number},{format_csv_line([name])}" for number, group in enumerate(result, 1) for name in group)
    write_result(
        path,
        result.to_json(),
        [format_csv_line(GROUP_COLUMNS), *lines],
        lambda: _render_contact_sheet(result, groups, directory),
    )


def _render_contact_sheet(result: Duplicates, groups: Sequence[Sequence[Duplicate]], directory: File) -> str:
    """Images beyond `MAX_CONTACT_SHEET_IMAGES` are listed without a thumbnail."""
    from cutline.api.score.results import encode_thumbnail

    names = [name for group in result for name in group][:MAX_CONTACT_SHEET_IMAGES]
    with ThreadPoolExecutor(2) as pool:
        thumbnails = dict(zip(names, pool.map(encode_thumbnail, [directory / name for name in names]), strict=True))
    return render_template("duplicates.html", result=result, groups=groups, thumbnails=thumbnails)
