"""The command `caption`."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import cutline
from cutline.cli.options import (
    DATA,
    DECODING,
    FIELDS,
    MODEL_SERVER,
    OUTPUT,
    BatchSize,
    Data,
    Decoding,
    Device,
    Fields,
    Json,
    ModelName,
    ModelServer,
    Output,
    Ray,
    TrustCode,
    parse_ray_option,
    print_json,
)
from cutline.progress import escape_control_characters, log_info

if TYPE_CHECKING:
    from cutline.outputs.result import Caption


def caption(
    data: list[str],
    /,
    *,
    model: ModelName = None,
    split: str | None = None,
    trust_code: TrustCode = False,
    json: Json = False,
    ray: Ray = None,
    device: Device = None,
    batch_size: BatchSize = None,
    output: Output = OUTPUT,
    fields: Fields = FIELDS,
    decoding: Decoding = DECODING,
    model_server: ModelServer = MODEL_SERVER,
    data_options: Data = DATA,
) -> int:
    """Caption images.

    Args:
        data: Images, directories, annotation files, shards and, with --write alt, pages.
        split: Caption only this split: train, val or test.
    """
    doubt_summary, out, write = _DoubtSummary(), output.out, output.write

    def handle_caption(row: Caption) -> None:
        if row.caption:  # If `fill` names a field, the rows have none.
            doubt_summary.add(row)
        if not (json or out or write):
            _print_caption(row)

    if ray is None:
        from cutline.api.preload import preload_networks

        preload_networks(model, data, device, decoding.preset)
    results = cutline.caption(
        data,
        model=model,
        split=split,
        trust_code=trust_code,
        each=handle_caption,
        keep=json,
        ray=parse_ray_option(ray),
        device=device,
        batch_size=batch_size,
        **asdict(output),
        **asdict(fields),
        **asdict(decoding),
        **asdict(model_server),
        **asdict(data_options),
    )
    if json:
        print_json([row.to_json() for row in results if row.error is None])
    elif results.diff:
        print(results.diff, end="")
    if output.dry_run:
        log_info(f"Would write {results.done:,} caption{'s' * (results.done != 1)}.")
    elif write or (out and results.done and output.fill is None):  # A filled table reports its own count of cells.
        log_info(f"Wrote {results.done:,} caption{'s' * (results.done != 1)}{f' to {out}' if out else ''}.")
    if results.kept:
        log_info(f"Kept the human captions of {results.kept:,} image{'s' * (results.kept > 1)}.")
    _log_held_back(results.held_back, results.done)
    doubt_summary.log()
    if not results.problems:
        return 0
    return 1 if results.done or results.held_back or results.earlier or results.kept else 2


class _DoubtSummary:
    """Running counts of flagged captions, so that the captions need not stay in memory."""

    def __init__(self) -> None:
        self._counts: Counter[str | None] = Counter()
        self._least_confident: list[Caption] = []

    def add(self, row: Caption) -> None:
        self._counts[row.doubt] += 1
        if row.doubt:
            self._least_confident = heapq.nsmallest(5, [*self._least_confident, row], key=lambda row: row.confidence)

    def log(self) -> None:
        if counts := self._counts:
            names = ", ".join(
                escape_control_characters(row.image + (f' ("{row.doubtful_phrase}")' if row.doubtful_phrase else ""))
                for row in self._least_confident
            )
            examples = f" Least confident: {names}" * bool(self._least_confident)
            blank = f", {counts['blank']:,} blank" * bool(counts["blank"])
            summary = f"{counts['doubtful']:,} doubtful, {counts['unfamiliar']:,} unfamiliar{blank}"
            log_info(f"Of {counts.total():,}: {summary}.{examples}")


def _log_held_back(held_back: Sequence[Caption], done_count: int) -> None:
    for row in held_back:
        confidence = math.floor(row.confidence * 100) / 100  # Rounding up could reach --min-confidence.
        log_info(f"Held back {escape_control_characters(row.image)}: confidence {confidence:.2f}")
    if held_back:
        log_info(f"Held back {len(held_back):,} of {len(held_back) + done_count:,}.")


def _print_caption(row: Caption) -> None:
    cells = map(escape_control_characters, row.encode_cells().values())
    print(escape_control_characters(row.image), row.caption, *cells, sep="\t", flush=True)
