"""Validation scores of a trained caption model, and its comparison with untrained baselines."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutline.api.model import Model
from cutline.api.options import GenerationOptions
from cutline.api.score.run import score
from cutline.datasets.sample import Dataset
from cutline.errors import CutlineError, format_parameter
from cutline.progress import escape_control_characters, log_info
from cutline.runtime.config import RuntimeConfig
from cutline.training.job import Example, ValidationPredictions
from cutline.training.tasks.captioning.recipe import ComparisonConfig

_CARD_METRICS = ("bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l", "cider")
# The keys are stored in the training record.
_SYSTEM_LABELS = {"trained": "this model", "general": "default model", "neighbour": "nearest neighbor"}
_EXAMPLE_LABELS = {"reference": "reference", "trained": "this model", "general": "default model"}
_LOW_CONFIDENCE_QUANTILE = 0.2
_EXAMPLE_COUNT = 3


def evaluate_predictions(
    predictions: ValidationPredictions,
    val: Sequence[Example],
    config: ComparisonConfig,
    runtime: RuntimeConfig,
    options: GenerationOptions,
) -> dict[str, Any]:
    """Return the evaluation fields of the training record. `options` apply to the untrained model."""
    references = {index: example.sample.texts for index, example in enumerate(val)}
    if len(val) < 2:
        log_info("One validation image is too few for CIDEr, confidence intervals and the baseline comparison.")
    metrics = [name for name in _CARD_METRICS if name != "cider" or len(val) > 1]
    scores = score(dict(enumerate(predictions.captions)), references, metrics=metrics)
    intervals = dict(scores.intervals) if len(val) > 1 else {}
    should_compare = config.pictures and len(val) > 1
    confidences = predictions.confidences
    return {
        "validation": {**scores.values, "intervals": intervals, "signature": scores.signature},
        **({"doubtful_below": float(np.quantile(confidences, _LOW_CONFIDENCE_QUANTILE))} if confidences else {}),
        "comparison": _compare_with_baselines(predictions, val, config, runtime, options) if should_compare else None,
    }


def _compare_with_baselines(
    predictions: ValidationPredictions,
    val: Sequence[Example],
    config: ComparisonConfig,
    runtime: RuntimeConfig,
    options: GenerationOptions,
) -> dict[str, Any]:
    samples = [example.sample for example in val[: config.pictures]]  # `val` is already shuffled.
    systems = {"trained": predictions.captions}
    if predictions.neighbor_captions:
        systems["neighbour"] = predictions.neighbor_captions
    try:
        baseline = Model.load(config.model, runtime, preset="brief")  # Its own prompt, without verification
        results = baseline.create_generator(options).generate_captions(samples)
        systems["general"] = [result.caption for result in results]
    except (CutlineError, OSError) as error:  # The trained model must still be saved.
        log_info(f"The default model is omitted from the comparison. {error}")
    references, frequencies = dict(enumerate(s.texts for s in samples)), Dataset(tuple(e.sample for e in val))
    system_scores = {
        name: score(
            dict(zip(references, captions, strict=False)), references, metrics="bleu_4,cider", frequencies=frequencies
        )
        for name, captions in systems.items()
    }
    examples = [
        {"reference": sample.texts[0], **{name: captions[index] for name, captions in systems.items()}}
        for index, sample in enumerate(samples[:_EXAMPLE_COUNT])
    ]
    return {
        "pictures": len(samples),
        "scores": {name: dict(scores.values) for name, scores in system_scores.items()},
        "examples": examples,
    }


def format_comparison(comparison: Mapping[str, Any]) -> str:
    scores = {name: comparison["scores"][name] for name in _SYSTEM_LABELS if name in comparison["scores"]}
    lines = [f"On {comparison['pictures']} held-out images".ljust(26) + " BLEU-4  CIDEr"]
    lines += [f"  {_SYSTEM_LABELS[name]:<24}{row['bleu_4']:7.1f}{row['cider']:7.1f}" for name, row in scores.items()]
    for example in comparison["examples"]:
        captions = {label: example[name] for name, label in _EXAMPLE_LABELS.items() if name in example}
        lines += ["", *(f"  {label:<15}{escape_control_characters(text)}" for label, text in captions.items())]
    best_baseline = max(scores.keys() - {"trained"}, key=lambda name: (scores[name]["cider"], name), default=None)
    if best_baseline and scores[best_baseline]["cider"] >= scores["trained"]["cider"]:
        warning = f"On these images, the trained model scored no higher than the {_SYSTEM_LABELS[best_baseline]}."
        lines += ["", f"{warning} Try more captions or another {format_parameter('recipe')}."]
    return "\n".join(lines)
