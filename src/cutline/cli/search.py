"""The command `search`."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

import cutline
from cutline.cli.options import BatchSize, Device, Json, Overwrite, Ray, Repeatable, parse_ray_option, print_json
from cutline.progress import escape_control_characters, log_info


def search(
    directory: str,
    query: str | None = None,
    /,
    *,
    like: Repeatable = (),
    more: Repeatable = (),
    not_: Annotated[Repeatable, Parameter(name="--not")] = (),
    top: int = 20,
    nearest: bool = False,
    duplicates: bool = False,
    model: str | None = None,
    rerank: str | None = None,
    ocr: bool = False,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
    ray: Ray = None,
    device: Device = None,
    batch_size: BatchSize = None,
) -> int:
    """Find images in a directory by text or by example.

    Args:
        directory: A path or a URL. It is indexed as needed and never written to. Without a query it is only indexed.
        query: Words or sentences, matched with the images' content and with their names, captions and metadata.
            A phrase in double quotes must occur in those texts.
        like: An example image. Repeatable.
        more: A quality to rank higher, such as minimal. Repeatable.
        not_: A quality or object to rank lower. Repeatable.
        top: The number of results.
        nearest: Return the nearest images even if none matches.
        duplicates: Group copies, resized or recompressed versions and crops, instead of searching. Nothing is deleted.
        model: A model directory from the recipe match, or a SigLIP model by directory or hub id. By default SigLIP 2.
        rerank: A model directory from the recipe adaribert, which reranks at least the top 100 results.
        ocr: Read the text that is visible in the images. This and later searches find it.
        out: A contact sheet (.html), or the result list (.json, .jsonl, .csv).
    """
    result = cutline.search(
        directory,
        query,
        like=like,
        more=more,
        not_=not_,
        top=top,
        nearest=nearest,
        duplicates=duplicates,
        model=model,
        rerank=rerank,
        ocr=ocr,
        out=out,
        overwrite=overwrite,
        ray=parse_ray_option(ray),
        device=device,
        batch_size=batch_size,
    )
    if json:
        print_json(result.to_json())
    elif not out:
        for line in _format_hits(result) if isinstance(result, cutline.Hits) else _format_groups(result):
            print(line)
    if not isinstance(result, cutline.Hits):
        log_info(result.summarize())
    elif query is None and not like:
        log_info(f"{result.searched:,} images are indexed. Add a query or --like to search them.")
    elif result.match == "none":
        advice = "These are only the nearest." if nearest else "--nearest shows the nearest anyway."
        log_info(f"None of the {result.searched:,} images matches. {advice}")
    elif result.match == "weak":
        log_info("Even the best match is weak. That is normal for a quality, but an object may be absent.")
    if out:
        log_info(f"Wrote {out}.")
    return 1 if result.problems else 0


def _format_hits(hits: cutline.Hits) -> Iterator[str]:
    for hit in hits:
        columns = hit.image, f"{hit.score:.4f}", hit.format_timestamp(), hit.format_matches()
        yield "\t".join(map(escape_control_characters, filter(None, columns)))


def _format_groups(groups: list[list[str]]) -> Iterator[str]:
    """One name on each line, and an empty line between groups."""
    for index, group in enumerate(groups):
        yield "\n" * (index > 0) + "\n".join(map(escape_control_characters, group))
