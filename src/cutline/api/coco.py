"""Drop-in replacements for the pycocoevalcap scorers.

As in pycocoevalcap, both arguments of `compute_score(gts, res)` map an id to a list of tokenized captions, and `res`
has one caption per id. The result is the corpus score and the image scores in the order of `gts`, not multiplied by
100.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from cutline.api.score.inputs import format_names
from cutline.errors import CutlineError
from cutline.metrics.bleu import compute_bleu
from cutline.metrics.cider import compute_cider
from cutline.metrics.corpus import MAX_NGRAM_ORDER, Corpus
from cutline.metrics.meteor.score import compute_meteor
from cutline.metrics.ptb import tokenize_ptb
from cutline.metrics.rouge import compute_rouge_l
from cutline.metrics.statistics import FloatArray, MetricStatistics
from cutline.storage.cache import get_cache_directory

type Captions = Mapping[Any, Sequence[str]]


class PTBTokenizer:
    def tokenize(self, captions: Mapping[Any, Sequence[Mapping[str, Any] | str]]) -> dict[Any, list[str]]:
        """Tokenize each caption, which is a string or COCO's `{"caption": text}`."""
        return {
            key: [tokenize_ptb(c if isinstance(c, str) else c["caption"]) for c in group]
            for key, group in captions.items()
        }


class Bleu:
    def __init__(self, n: int = MAX_NGRAM_ORDER) -> None:
        if not 1 <= n <= MAX_NGRAM_ORDER:
            raise CutlineError(f"The BLEU order `n` must be from 1 to {MAX_NGRAM_ORDER}, not {n}.")
        self._max_order = n

    def compute_score(self, gts: Captions, res: Captions, verbose: int = 0) -> tuple[list[float], list[list[float]]]:
        """`verbose` is accepted for compatibility and has no effect."""
        metrics = compute_bleu(_build_corpus(gts, res))[: self._max_order]
        return [statistics.corpus_score for statistics in metrics], [
            statistics.image_scores.tolist() for statistics in metrics
        ]

    def method(self) -> str:
        return "Bleu"


class Meteor:
    def compute_score(self, gts: Captions, res: Captions) -> tuple[float, FloatArray]:
        return _get_scores(compute_meteor(_build_corpus(gts, res), get_cache_directory("meteor")))

    def method(self) -> str:
        return "METEOR"


class Rouge:
    def compute_score(self, gts: Captions, res: Captions) -> tuple[float, FloatArray]:
        return _get_scores(compute_rouge_l(_build_corpus(gts, res)))

    def method(self) -> str:
        return "Rouge"


class Cider:
    def __init__(self, frequencies: Captions | None = None) -> None:
        """Take document frequencies from the references in `frequencies`, or else from those being scored."""
        self._documents = list((frequencies or {}).values())

    def compute_score(self, gts: Captions, res: Captions) -> tuple[float, FloatArray]:
        return _get_scores(compute_cider(_build_corpus(gts, res), self._documents))

    def method(self) -> str:
        return "CIDEr"


def _get_scores(statistics: MetricStatistics) -> tuple[float, FloatArray]:
    return statistics.corpus_score, statistics.image_scores


def _build_corpus(gts: Captions, res: Captions) -> Corpus:
    if not gts or gts.keys() != res.keys():
        unpaired_ids = sorted(map(str, gts.keys() ^ res.keys()))
        raise CutlineError(
            f"`gts` and `res` must have the same ids, at least one. Only in one of them: {format_names(unpaired_ids)}."
        )
    if invalid_ids := [str(key) for key in gts if isinstance(gts[key], str) or not gts[key] or len(res[key]) != 1]:
        raise CutlineError(
            f"Each id needs a list in `gts` and one candidate in `res`. Invalid ids: {format_names(invalid_ids)}."
        )
    return Corpus([res[key][0] for key in gts], list(gts.values()))
