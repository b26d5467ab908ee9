"""The result types of `score`, and their output as CSV, JSON, JSON Lines or an HTML report."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from cutline.datasets.sample import Sample
from cutline.datasets.tables.spreadsheets import format_csv_line
from cutline.errors import Problem
from cutline.media.images import ImageInput, ImageSource, PictureError, load_image
from cutline.outputs.resume import encode_json_line, translate_os_errors
from cutline.storage.atomic import write_atomically
from cutline.storage.paths import parse_user_path

OUTPUT_SUFFIXES = (".html", ".json", ".jsonl", ".csv")
_IMAGES_PER_SECTION = 20
_THUMBNAIL_SIZE = 320
_RANKING_METRICS = ("meaning", "cider", "chair_i")
_ERROR_RATE_METRICS = ("chair_s", "chair_i")


@dataclass(frozen=True, slots=True)
class Comparison:
    """A paired comparison with another system on one metric, over the images that both systems captioned."""

    score: float
    """The other system's score."""
    difference: float
    """The candidates' score minus the other system's."""
    interval: tuple[float, float]
    """The 95% confidence interval of the difference."""
    p: float


@dataclass(frozen=True, slots=True)
class ScoredImage:
    id: int | str
    image: str
    caption: str
    references: tuple[str, ...]
    scores: Mapping[str, float]
    similarities: list[list[float]] | None = None
    """The pairwise cosine similarities of the caption and its references, if the sentence model was used."""
    objects: Mapping[str, list[str]] | None = None
    """The `correct`, `hallucinated` and `omitted` categories, if a CHAIR metric was computed."""


class _MetricAttribute:
    """A descriptor that returns the score with the attribute's name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, scores: Scores | None, owner: type) -> float | None:
        return None if scores is None else scores.values.get(self.name)


@dataclass(frozen=True, repr=False)
class Scores:
    """Scores multiplied by 100 as in papers, except `length`. A metric that was not computed is None."""

    values: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    """The 95% bootstrap interval of each score."""
    signature: str
    """Scores are comparable if their signatures are equal."""
    pictures: tuple[ScoredImage, ...]
    diversity: Mapping[str, float]
    against: Mapping[str, Comparison] | None
    missing: tuple[str, ...]
    """The images of the scored splits that have references but no candidate."""
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]

    bleu_1, bleu_2, bleu_3, bleu_4 = _MetricAttribute(), _MetricAttribute(), _MetricAttribute(), _MetricAttribute()
    meteor, rouge_l, cider = _MetricAttribute(), _MetricAttribute(), _MetricAttribute()
    siglip_score, ref_siglip_score, sentence_similarity, meaning = (
        _MetricAttribute(),
        _MetricAttribute(),
        _MetricAttribute(),
        _MetricAttribute(),
    )
    chair_s, chair_i, object_recall = _MetricAttribute(), _MetricAttribute(), _MetricAttribute()
    self_retrieval, length = _MetricAttribute(), _MetricAttribute()

    @property
    def images(self) -> int:
        return len(self.pictures)

    def to_json(self) -> dict[str, Any]:
        """Return everything except the per-image scores."""
        result = {
            **self.values,
            "images": self.images,
            "signature": self.signature,
            "intervals": {name: list(bounds) for name, bounds in self.intervals.items()},
            "diversity": dict(self.diversity),
            "missing": list(self.missing),
            "problems": [asdict(problem) for problem in self.problems],
            "notes": list(self.notes),
        }
        if self.against is not None:
            result["against"] = {
                name: {**asdict(comparison), "interval": list(comparison.interval)}
                for name, comparison in self.against.items()
            }
        return result

    def format_table(self) -> list[list[str]]:
        """Return a header row and one row per metric."""
        rows = [["metric", "score", "95% interval", *(["other", "difference", "p"] if self.against else [])]]
        for name, value in self.values.items():
            bounds = self.intervals.get(name)
            rows.append([name, f"{value:.2f}", f"{bounds[0]:.2f} to {bounds[1]:.2f}" if bounds else ""])
            if self.against:
                comparison = self.against.get(name)
                rows[-1] += (
                    [f"{comparison.score:.2f}", f"{comparison.difference:+.2f}", f"{comparison.p:.3f}"]
                    if comparison
                    else [""] * 3
                )
        return rows

    def format_summary(self) -> str:
        """Describe the image count and the diversity statistics."""
        copied = self.diversity.get("copied")
        return (
            f"{self.images:,} image{'s' * (self.images != 1)}; {self.diversity['distinct']:.1f}% distinct captions;"
            f" a vocabulary of {self.diversity['vocabulary']:,}"
        ) + ("" if copied is None else f"; {copied:.1f}% copied from the training set")

    def __repr__(self) -> str:
        rows = self.format_table()
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        return "\n".join([*lines, self.format_summary(), self.signature])


def write_scores(scores: Scores, samples: Sequence[Sample], out: str | Path) -> None:
    """Write the format that the suffix of `out` selects. `samples` provide the thumbnails of an HTML report."""
    path = parse_user_path(out)
    suffix = path.suffix.lower()
    if suffix == ".html":
        content = _render_report(scores, {sample.name: sample.image for sample in samples}).encode(errors="replace")
    elif suffix == ".csv":
        lines = [format_csv_line(["image", "caption", *scores.values])]
        lines += [
            ",".join([format_csv_line([scored.image, scored.caption]), *map(repr, scored.scores.values())])
            for scored in scores.pictures
        ]
        content = "".join(f"{line}\r\n" for line in lines).encode(errors="surrogateescape")
    else:
        rows = [
            {key: value for key, value in asdict(scored).items() if key != "scores" and value is not None}
            | dict(scored.scores)
            for scored in scores.pictures
        ]
        content = b"".join(
            map(encode_json_line, rows if suffix == ".jsonl" else [scores.to_json() | {"pictures": rows}])
        )
    with translate_os_errors(path), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _render_report(scores: Scores, images: Mapping[str, ImageSource]) -> str:
    from jinja2 import Environment, StrictUndefined

    names = [name for name in scores.values if name != "length"]  # No length is better than another.
    metric = next((name for name in (*_RANKING_METRICS, *reversed(names)) if name in names), "")
    ranked = sorted(
        scores.pictures, key=lambda scored: scored.scores.get(metric, 0), reverse=metric in _ERROR_RATE_METRICS
    )
    worst = ranked[: min(_IMAGES_PER_SECTION, (len(ranked) + 1) // 2)]
    best = ranked[len(worst) :][::-1][:_IMAGES_PER_SECTION]
    sections = {
        title: [(scored, encode_thumbnail(images[scored.image])) for scored in section]
        for title, section in (
            (("Worst", worst), ("Best", best)) if metric else (("First", ranked[:_IMAGES_PER_SECTION]),)
        )
    }
    template = files("cutline.api.score").joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(scores=scores, metric=metric, sections=sections)


def encode_thumbnail(source: ImageInput) -> str | None:
    """Return a base64 JPEG thumbnail, or None if the image cannot be opened."""
    try:
        image = load_image(source, _THUMBNAIL_SIZE)
    except PictureError:
        return None
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
