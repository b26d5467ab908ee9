"""Search results, and their output as a list or a self-contained HTML contact sheet."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from cutline.datasets.tables.spreadsheets import format_csv_line
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.clips.frames import select_frame
from cutline.media.images import ImageSource, to_image_source
from cutline.media.remote.files import File
from cutline.outputs.resume import check_new_output_path, encode_json_line, translate_os_errors
from cutline.outputs.webvtt import format_timestamp
from cutline.retrieval.query import MatchLevel, TextQuery
from cutline.retrieval.text_index import TextMatch
from cutline.retrieval.text_sources import HIT_COLUMNS
from cutline.storage.atomic import write_atomically

SUFFIXES = (".html", ".json", ".jsonl", ".csv")
MAX_CONTACT_SHEET_IMAGES = 2000


@dataclass(frozen=True, slots=True)
class Hit:
    """One image that `search` returned."""

    image: str
    """The path relative to the directory."""
    score: float
    """Higher is more similar. Scores are comparable within one search only."""
    path: File
    """A `Path`, unless the directory is a URL."""
    matches: tuple[TextMatch, ...] = ()
    """The image's texts that contain words of the query. Empty if it was found by its content alone."""
    timestamp: float | None = None
    """For a clip, the time in seconds of the frame that matches best."""

    def format_timestamp(self) -> str:
        return "" if self.timestamp is None else f"at {format_timestamp(self.timestamp)}"

    def format_matches(self) -> str:
        return "; ".join(map(str, self.matches))

    def to_json(self) -> dict[str, object]:
        row: dict[str, object] = {"image": self.image, "score": round(self.score, 4)}
        if self.timestamp is not None:
            row["timestamp"] = self.timestamp
        if self.matches:
            row["matches"] = list(map(asdict, self.matches))
        return row


class Hits(list[Hit]):
    """Best first. Empty if nothing matches, unless `nearest` was set."""

    match: MatchLevel = "none"
    """The match level of the best image: `none`, `weak` or `clear`."""
    searched: int = 0
    """The number of images that were searched."""
    problems: tuple[Problem, ...] = ()
    """Every image and directory that could not be read."""

    def to_json(self) -> list[dict[str, object]]:
        return [hit.to_json() for hit in self]


def validate_output_path(path: Path, overwrite: bool, top: int) -> None:
    check_new_output_path(path, SUFFIXES, overwrite)
    if path.suffix.lower() == ".html" and top > MAX_CONTACT_SHEET_IMAGES:
        raise CutlineError(
            f"A contact sheet holds at most {MAX_CONTACT_SHEET_IMAGES:,} images. "
            f"Lower {format_parameter('top')}, or write a .csv."
        )


def write_hits(hits: Hits, text_query: TextQuery, examples: Sequence[ImageSource], path: Path) -> None:
    csv_lines = [format_csv_line(HIT_COLUMNS), *map(_format_csv_row, hits)]
    write_result(path, hits.to_json(), csv_lines, lambda: _render_contact_sheet(hits, text_query, examples))


def write_result(path: Path, items: Sequence[object], csv_lines: Sequence[str], render_html: Callable[[], str]) -> None:
    """Write the format that the suffix of `path` names. `items` are the elements of the JSON list."""
    suffix = path.suffix.lower()
    if suffix == ".html":
        content = render_html().encode(errors="replace")
    elif suffix == ".csv":
        content = "".join(f"{line}\r\n" for line in csv_lines).encode(errors="surrogateescape")
    else:
        content = b"".join(map(encode_json_line, items if suffix == ".jsonl" else [items]))
    with translate_os_errors(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def render_template(name: str, **variables: object) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("cutline.api.search", "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name).render(variables)


def _format_csv_row(hit: Hit) -> str:
    timestamp = "" if hit.timestamp is None else hit.timestamp
    return f"{format_csv_line([hit.image])},{hit.score:.4f},{format_csv_line([hit.format_matches()])},{timestamp}"


def _render_contact_sheet(hits: Hits, text_query: TextQuery, examples: Sequence[ImageSource]) -> str:
    from cutline.api.score.results import encode_thumbnail

    with ThreadPoolExecutor(2) as pool:
        example_thumbnails = list(pool.map(encode_thumbnail, examples))
        thumbnails = list(
            pool.map(encode_thumbnail, [select_frame(to_image_source(hit.path), hit.timestamp) for hit in hits])
        )
    return render_template(
        "contact_sheet.html", result=hits, query=text_query, examples=example_thumbnails, thumbnails=thumbnails
    )
