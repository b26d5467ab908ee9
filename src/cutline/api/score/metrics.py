"""Select metrics by name, and compute those that need no model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from cutline.api.score.semantic import SEMANTIC_METRICS
from cutline.errors import CutlineError, format_parameter
from cutline.metrics.bleu import compute_bleu
from cutline.metrics.chair import CHAIR_METRICS
from cutline.metrics.cider import compute_cider
from cutline.metrics.corpus import Corpus, TextLimitError
from cutline.metrics.custom import compute_custom_metric, import_metric_class
from cutline.metrics.meteor.language import create_missing_extra_error, find_resource_directory
from cutline.metrics.meteor.score import compute_meteor
from cutline.metrics.rouge import compute_rouge_l
from cutline.metrics.statistics import MetricStatistics
from cutline.metrics.tokenizers import tokenize_characters
from cutline.storage.cache import get_cache_directory

BLEU_METRICS = ("bleu_1", "bleu_2", "bleu_3", "bleu_4")
STANDARD_METRICS = (*BLEU_METRICS, "meteor", "rouge_l", "cider")
_METRICS = (*STANDARD_METRICS, *SEMANTIC_METRICS, *CHAIR_METRICS, "length")
_ALIASES = {
    "bleu": BLEU_METRICS,
    "rouge": ("rouge_l",),
    "cider_d": ("cider",),
    "standard": STANDARD_METRICS,
    "chair": CHAIR_METRICS,
}


def parse_metric_names(metrics: str | Sequence[str] | None) -> list[str]:
    """Return the canonical names in `metrics`, raising an error for one that is unknown or not installed."""
    names: list[str] = []
    request = metrics if isinstance(metrics, str) else ",".join(metrics or ())
    for requested_name in filter(None, map(str.strip, request.split(","))):
        name = requested_name.lower().replace("-", "_")
        if ":" in requested_name:
            import_metric_class(requested_name)
            names.append(requested_name)
        elif name in (*_METRICS, *_ALIASES):
            names += _ALIASES.get(name, (name,))
        else:
            reason = "SPICE is not supported." if name == "spice" else f"There is no metric {requested_name!r}."
            raise CutlineError(f"{reason} Choose from {', '.join(_METRICS)}, or name a module:Class.")
    if "meteor" in names and find_resource_directory() is None:
        raise create_missing_extra_error()
    return list(dict.fromkeys(names))


def select_default_metrics(tokenizer_name: str, notes: list[str]) -> list[str]:
    """Return the standard metrics that are available, and append to `notes` why any is omitted."""
    if tokenizer_name in ("words", "characters"):
        notes.append("METEOR is omitted: it supports only English.")
    elif find_resource_directory() is None:
        notes.append(f"Omitted: {create_missing_extra_error()}")
    else:
        return list(STANDARD_METRICS)
    return [name for name in STANDARD_METRICS if name != "meteor"]


def compute_length(captions: Iterable[str], tokenizer_name: str) -> MetricStatistics:
    """Count the words between spaces, or the tokens of `characters`. PTB tokens would count "dog's" as two words."""
    texts = map(tokenize_characters, captions) if tokenizer_name == "characters" else captions
    word_counts = [sum(any(map(str.isalnum, word)) for word in text.split()) for text in texts]
    return replace(MetricStatistics.from_image_scores(word_counts), scale=1)


def compute_token_metrics(
    names: Sequence[str], ids: Sequence[int | str], corpus: Corpus, documents: Sequence[Sequence[str]]
) -> dict[str, MetricStatistics]:
    """Compute the metrics in `names` that need only tokens."""
    metrics: dict[str, MetricStatistics] = {}
    try:
        for name in names:
            if name in BLEU_METRICS and name not in metrics:
                metrics |= {
                    bleu_name: statistics
                    for bleu_name, statistics in zip(BLEU_METRICS, compute_bleu(corpus), strict=True)
                    if bleu_name in names
                }
            elif name == "meteor":
                metrics[name] = compute_meteor(corpus, get_cache_directory("meteor"))
            elif name == "rouge_l":
                metrics[name] = compute_rouge_l(corpus)
            elif name == "cider":
                metrics[name] = compute_cider(corpus, documents)
            elif ":" in name:
                metrics |= compute_custom_metric(name, ids, corpus)
    except TextLimitError as error:
        advice = f"Shorten the texts, or choose other {format_parameter('metrics')}."
        raise CutlineError(f"Image {ids[error.index]!r}: {error} {advice}") from None
    return metrics
