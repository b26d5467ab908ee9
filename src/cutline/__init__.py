"""Caption images and learn a collection's vocabulary."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cutline.errors import CutlineError, Problem

# These libraries report usage unless told not to before their first import.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
# By default OpenMP threads spin 100 times longer, which is very slow when other processes compete for cores.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# httpx2 passes its connect timeout to the selector, which raises OverflowError from 2**31 ms (24.8 days) on.
# huggingface_hub reads these variables on its first import, and the first overrides any timeout that a caller passes.
_MAX_HUB_TIMEOUT_SECONDS = 24 * 24 * 60 * 60
os.environ.update(
    (name, str(_MAX_HUB_TIMEOUT_SECONDS))
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
    if os.environ.get(name, "").isdecimal() and int(os.environ[name]) > _MAX_HUB_TIMEOUT_SECONDS
)

if TYPE_CHECKING:
    from cutline.api.caption.run import Captions, caption
    from cutline.api.check_decoder import check_decoder
    from cutline.api.evaluate.retrieval import MatchScores
    from cutline.api.evaluate.run import evaluate
    from cutline.api.explain import explain
    from cutline.api.inspect import Report, inspect
    from cutline.api.model import Model, load
    from cutline.api.score.results import Scores
    from cutline.api.score.run import score
    from cutline.api.search.duplicates import Duplicates
    from cutline.api.search.library import Library, search
    from cutline.api.search.results import Hit, Hits
    from cutline.api.train.run import Trained, train
    from cutline.explaining.explanation import Explanation
    from cutline.outputs.result import Caption

__version__ = "0.2.0.dev0"
__all__ = ["Caption", "Captions", "CutlineError", "Explanation", "Hit", "Hits", "Library", "MatchScores", "Model"]
__all__ += ["Problem", "Report", "Scores", "Trained", "caption", "check_decoder", "evaluate", "explain", "inspect"]
__all__ += ["Duplicates", "load", "score", "search", "train"]
_MODULES = {
    "Caption": "outputs.result",
    "Captions": "api.caption.run",
    "Duplicates": "api.search.duplicates",
    "Explanation": "explaining.explanation",
    "Hit": "api.search.results",
    "Hits": "api.search.results",
    "Library": "api.search.library",
    "MatchScores": "api.evaluate.retrieval",
    "Model": "api.model",
    "Report": "api.inspect",
    "Scores": "api.score.results",
    "Trained": "api.train.run",
    "caption": "api.caption.run",
    "check_decoder": "api.check_decoder",
    "evaluate": "api.evaluate.run",
    "explain": "api.explain",
    "inspect": "api.inspect",
    "load": "api.model",
    "score": "api.score.run",
    "search": "api.search.library",
    "train": "api.train.run",
}


def __getattr__(name: str) -> Any:
    """Import public names lazily, so that commands without a model do not import torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'cutline' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cutline.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
