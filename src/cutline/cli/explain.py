"""The command `explain`."""

from typing import Annotated

from cyclopts import Parameter

import cutline
from cutline.cli.options import BatchSize, Device, Json, Overwrite, TrustCode, print_json
from cutline.errors import CutlineError
from cutline.progress import escape_control_characters, log_info


def explain(
    image: str,
    /,
    *,
    out: str | None = None,
    text: str | None = None,
    model: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    smooth: Annotated[bool, Parameter(negative="--no-smooth")] = True,
    overwrite: Overwrite = False,
    trust_code: TrustCode = False,
    device: Device = None,
    batch_size: BatchSize = None,
    json: Json = False,
) -> int:
    """Show which image regions each word depends on.

    Args:
        image: One image.
        out: An interactive page (.html), a figure (.png) or the attribution maps (.json).
        text: The text to explain. By default the model's own caption.
        model: A caption model, a dual encoder or an ADARIBERT model. By default SmolVLM.
        layer: Show this layer's raw attention instead of the default attribution method. The first layer is 0.
        head: Show this head's raw attention. If only one of --layer and --head is given, the other is averaged.
        smooth: Blur the edges of the grid cells.
    """
    if out is None and not json:
        raise CutlineError("Name a file with --out, ending in .html, .png or .json, or pass --json.")
    from cutline.api.preload import preload_networks

    preload_networks(model, [image], device)
    explanation = cutline.explain(
        image,
        model=model,
        text=text,
        layer=layer,
        head=head,
        out=out,
        overwrite=overwrite,
        smooth=smooth,
        trust_code=trust_code,
        device=device,
        batch_size=batch_size,
    )
    if json:
        print_json(explanation.to_json())
    else:
        print(escape_control_characters(explanation.text))
    if unknown_words := [escape_control_characters(word.text) for word in explanation.words if not word.known]:
        log_info(f"The model's vocabulary lacks {', '.join(unknown_words)}, so their maps are not meaningful.")
    if out:
        log_info(f"Wrote {out}.")
    return 0
