"""Reading order, by recursive cuts along empty space. Columns are read one after another, and tables row by row."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

# Distances are in line heights.
_MIN_GUTTER_WIDTH = 0.5
_SECTION_GAP = 2.0
_ROW_TOLERANCE = 0.5
_ALIGNMENT_TOLERANCE = 0.25
_MIN_ALIGNED_FRACTION = 0.75
_MIN_PROSE_ASPECT_RATIO = 7  # About 18 characters.
_MIN_PROSE_FRACTION = 1 / 3
_MAX_DEPTH = 16

type Interval = tuple[float, float]


class LineBox(NamedTuple):
    """A line on the deskewed page."""

    line_index: int
    left: float
    right: float
    y: float
    """The center."""
    height: float


def sort_into_rows(boxes: Sequence[LineBox], depth: int = 0) -> Iterator[list[LineBox]]:
    """Yield the rows in reading order, each from left to right."""
    for section in _split_sections(boxes):
        columns = _split_columns(section)
        if len(columns) == 1 or depth == _MAX_DEPTH:
            yield from _group_rows(section)
        else:
            for column in columns:
                yield from sort_into_rows(column, depth + 1)


def _group_rows(boxes: Sequence[LineBox]) -> list[list[LineBox]]:
    rows: list[list[LineBox]] = []
    for box in sorted(boxes, key=lambda box: box.y):
        if rows and box.y - rows[-1][0].y < _ROW_TOLERANCE * min(box.height, rows[-1][0].height):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row, key=lambda box: box.left) for row in rows]


def _split_bands(boxes: Sequence[LineBox]) -> Iterator[tuple[list[LineBox], float]]:
    """Cut at every horizontal gap. Yield each band with the gap above it. A box has margins, which are ignored."""
    band: list[LineBox] = []
    bottom, gap = -float("inf"), 0.0
    for box in sorted(boxes, key=lambda box: box.y - box.height / 3):
        if band and (top := box.y - box.height / 3) > bottom:
            yield band, gap
            band, gap = [], top - bottom
        band.append(box)
        bottom = max(bottom, box.y + box.height / 3)
    if band:
        yield band, gap


def _split_sections(boxes: Sequence[LineBox]) -> list[list[LineBox]]:
    """Join consecutive bands for as long as a gutter runs through all of them."""
    sections: list[list[LineBox]] = []
    intervals: list[Interval] = []
    for band, gap in _split_bands(boxes):
        line_height = median(box.height for box in band)
        band_intervals = _merge_intervals([(box.left, box.right) for box in band], line_height)
        merged = _merge_intervals(intervals + band_intervals, line_height)
        min_count, max_count = sorted([len(intervals), len(band_intervals)])
        if gap >= _SECTION_GAP * line_height:  # Only the same columns continue after a large gap.
            is_continuation = len(merged) == min_count == max_count
        else:  # A single line must lie in one column. A heading in a gutter, or a chat's next message, does not.
            is_continuation = min_count > 1 or len(merged) == max_count
        if sections and len(merged) > 1 and is_continuation:
            sections[-1] += band
            intervals = merged
        else:
            sections.append(band)
            intervals = band_intervals
    return sections


def _merge_intervals(intervals: Sequence[Interval], line_height: float) -> list[Interval]:
    merged: list[Interval] = []
    for left, right in sorted(intervals):
        if merged and left - merged[-1][1] < _MIN_GUTTER_WIDTH * line_height:
            merged[-1] = merged[-1][0], max(merged[-1][1], right)
        else:
            merged.append((left, right))
    return merged


def _split_columns(boxes: Sequence[LineBox]) -> list[list[LineBox]]:
    """Cut at every gutter, except between the columns of a table."""
    intervals = _merge_intervals([(box.left, box.right) for box in boxes], median(box.height for box in boxes))
    right_edges = [right for _, right in intervals]
    strips: list[list[LineBox]] = [[] for _ in intervals]
    for box in boxes:
        strips[bisect_left(right_edges, box.right)].append(box)
    columns = [list(strips[0])]
    for left_strip, right_strip in pairwise(strips):
        if not _is_table(left_strip, right_strip):
            columns.append([])
        columns[-1] += right_strip
    return columns


def _is_table(left: Sequence[LineBox], right: Sequence[LineBox]) -> bool:
    """Whether two strips have common rows, unless both are prose, whose lines are often aligned too."""
    if _is_prose(left) and _is_prose(right):
        return False
    shorter, longer = sorted([left, right], key=len)
    centers = sorted(box.y for box in longer)
    aligned_count = sum(
        bisect_left(centers, box.y - _ALIGNMENT_TOLERANCE * box.height)
        < bisect_left(centers, box.y + _ALIGNMENT_TOLERANCE * box.height)
        for box in shorter
    )
    return aligned_count >= _MIN_ALIGNED_FRACTION * len(shorter)


def _is_prose(boxes: Sequence[LineBox]) -> bool:
    long_count = sum(box.right - box.left >= _MIN_PROSE_ASPECT_RATIO * box.height for box in boxes)
    return long_count >= _MIN_PROSE_FRACTION * len(boxes)
