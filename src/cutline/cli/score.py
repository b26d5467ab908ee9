"""The command `score`."""

from dataclasses import asdict

import cutline
from cutline.cli.options import DATA, BatchSize, Data, Device, Json, Metrics, Objects, Overwrite, Report, print_json


def score(
    candidates: str,
    references: str,
    /,
    *,
    against: str | None = None,
    metrics: Metrics = None,
    objects: Objects = None,
    out: Report = None,
    overwrite: Overwrite = False,
    frequencies: str | None = None,
    training: str | None = None,
    tokeniser: str | None = None,
    device: Device = None,
    batch_size: BatchSize = None,
    json: Json = False,
    data_options: Data = DATA,
) -> int:
    """Score captions against references.

    Args:
        candidates: The captions to score, one per image.
        references: The human reference captions.
        against: Another system's captions, for a paired significance test.
        frequencies: The references from which CIDEr-D computes document frequencies.
        training: The training captions, for counting copied captions. By default the references' train split.
        tokeniser: ptb, words, characters or spaces. By default it is detected from the references.
    """
    scores = cutline.score(
        candidates,
        references,
        against=against,
        metrics=metrics,
        objects=objects,
        out=out,
        overwrite=overwrite,
        frequencies=frequencies,
        training=training,
        tokeniser=tokeniser,
        device=device,
        batch_size=batch_size,
        **asdict(data_options),
    )
    print_json(scores.to_json()) if json else print(scores)
    return 1 if scores.problems else 0
