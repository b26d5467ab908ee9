"""A trained model's card in Markdown, and its loss and validation curves in SVG."""

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from cutline.configs import flatten_config
from cutline.models.adaribert.config import TASK as ADARIBERT_TASK
from cutline.runtime.model_directory import CURVES_FILENAME
from cutline.training.checkpoint import EpochRecord
from cutline.training.job import TrainingJob

_PANEL_WIDTH, _PANEL_HEIGHT, _MARGIN = 380, 260, 50


def render_model_card(job: TrainingJob, recipe: Mapping[str, Any], record: Mapping[str, Any]) -> str:
    validation = record["validation"]
    intervals = {name: f"{low:.1f} to {high:.1f}" for name, (low, high) in validation.get("intervals", {}).items()}
    scores = {name: value for name, value in validation.items() if type(value) is float}
    score_rows = "\n".join(f"| {name} | {value:.1f} | {intervals.get(name, '')} |" for name, value in scores.items())
    component_names = [recipe.get("decoder", {}).get("kind", ""), *recipe.get("rescoring", {}).get("use", ())]
    has_plugin = any(":" in name for name in component_names)
    base_status = "fine-tuned and included" if recipe["task"] == ADARIBERT_TASK else "not included"
    pseudo_labels = ""
    if "teacher" in record:
        pseudo_labels = f"; {record['taught_pictures']:,} more, model-labelled by {_format_code(record['teacher'])}"
    signature = f"\nSignature: `{validation['signature']}`\n" if "signature" in validation else ""
    epoch_selection = "The validation images also selected the epoch."
    if sum(epoch["score"] is not None for epoch in record["epochs"]) == 1:
        epoch_selection = "Only the last epoch was scored, so the validation images did not select it."
    settings = "\n".join(f"    {key} = {json.dumps(v)}" for key, v in flatten_config(recipe) if v is not None)
    return f"""\
---
library_name: cutline
---

# {job.title}

Trained by Cutline {record["cutline"]}. {job.description}

    {job.usage}{" --trust-code" * has_plugin}

| | |
|---|---|
| Data | {_format_code(", ".join(record["data"]))} |
| Images | {record["train_pictures"]:,} for training, with {record["train_captions"]:,} captions; \
{record["val_pictures"]:,} for validation{pseudo_labels} |
| Recipe | {_format_code(record["recipe"])}, seed {record["seed"]} |
| Best epoch | {record["best_epoch"]} of {len(record["epochs"])} |
| Base model, {base_status} | {_format_code(job.base.name)} at `{job.base.revision}` |
| License of the base model | {_format_code(record["base_licence"])} |
| Runtime | `{record["kernel"]}` |

## Validation scores

{epoch_selection} For publication, report scores on the test split.

| Metric | Score | 95% interval |
|---|---|---|
{score_rows}
{signature}
![Loss and validation score by epoch]({CURVES_FILENAME})

## Recipe

{settings}
"""


def _format_code(text: str) -> str:
    """Format user text as a code span that cannot break out of its table cell."""
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def render_curves(epochs: Sequence[EpochRecord], best_epoch: int, score_name: str) -> str:
    curves: dict[str, dict[int, float]] = {}
    for epoch in epochs:
        for name, loss in epoch.losses.items():
            curves.setdefault(f"Training loss: {name}", {})[epoch.number] = loss
    curves[f"Validation {score_name}"] = {epoch.number: epoch.score for epoch in epochs if epoch.score is not None}
    panels = "".join(
        f'<g transform="translate({i * _PANEL_WIDTH})">{_render_panel(title, values, len(epochs), best_epoch)}</g>\n'
        for i, (title, values) in enumerate(curves.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{len(curves) * _PANEL_WIDTH}" height="{_PANEL_HEIGHT}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="white"/>\n{panels}</svg>\n'
    )


def _render_panel(title: str, values: dict[int, float], epoch_count: int, best_epoch: int) -> str:
    left, right, top, bottom = _MARGIN, _PANEL_WIDTH - 20, 40, _PANEL_HEIGHT - _MARGIN
    low, high = min(values.values()), max(values.values())

    def scale_x(epoch: int) -> float:
        return round(left + (right - left) * epoch / epoch_count, 1)

    def scale_y(value: float) -> float:
        return round(bottom - (bottom - top) * (value - low) / ((high - low) or 1), 1)

    def render_text(content: object, x: float, y: float, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(str(content))}</text>'

    points = " ".join(f"{scale_x(epoch)},{scale_y(value)}" for epoch, value in values.items())
    elements = [
        render_text(title, (left + right) / 2, 22),
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#888"/>',
        f'<polyline points="{points}" fill="none" stroke="#1f6feb" stroke-width="2"/>',
        f'<circle cx="{scale_x(best_epoch)}" cy="{scale_y(values[best_epoch])}" r="4" fill="#d1242f"/>'
        if best_epoch in values
        else "",
        *(render_text(f"{y:.4g}", left - 6, scale_y(y) + 4, "end") for y in sorted({low, (low + high) / 2, high})),
        *(render_text(epoch, scale_x(epoch), bottom + 16) for epoch in sorted({0, epoch_count // 2, epoch_count})),
        render_text(f"Epoch (the dot marks the best, {best_epoch})", (left + right) / 2, bottom + 36),
    ]
    return "".join(elements)
