"""The command `evaluate`."""

from dataclasses import asdict

import cutline
from cutline.cli.options import (
    DATA,
    DECODING,
    MODEL_SERVER,
    BatchSize,
    Data,
    Decoding,
    Device,
    Json,
    Metrics,
    ModelName,
    ModelServer,
    Objects,
    Overwrite,
    Ray,
    Report,
    TrustCode,
    parse_ray_option,
    print_json,
)


def evaluate(
    data: list[str],
    /,
    *,
    model: ModelName = None,
    task: str | None = None,
    split: str = "test",
    limit: int | None = None,
    metrics: Metrics = None,
    objects: Objects = None,
    out: Report = None,
    overwrite: Overwrite = False,
    ray: Ray = None,
    device: Device = None,
    batch_size: BatchSize = None,
    trust_code: TrustCode = False,
    json: Json = False,
    decoding: Decoding = DECODING,
    model_server: ModelServer = MODEL_SERVER,
    data_options: Data = DATA,
) -> int:
    """Score a model on one split of a dataset.

    Args:
        data: An annotation file, or a directory of images with their captions.
        task: caption, or match to score retrieval. By default the model's own task.
        split: train, val, test or all.
        limit: Score a fixed random sample of this many images.
    """
    scores = cutline.evaluate(
        data,
        model=model,
        task=task,
        split=split,
        limit=limit,
        metrics=metrics,
        objects=objects,
        out=out,
        overwrite=overwrite,
        ray=parse_ray_option(ray),
        device=device,
        batch_size=batch_size,
        trust_code=trust_code,
        **asdict(decoding),
        **asdict(model_server),
        **asdict(data_options),
    )
    print_json(scores.to_json()) if json else print(scores)
    return 1 if scores.problems else 0
