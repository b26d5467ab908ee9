"""Rescorer settings, from a recipe's `[rescoring]` table or from `--rescore`."""

import difflib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from cutline.configs import parse_config
from cutline.errors import CutlineError, format_parameter
from cutline.generation.config import MAX_BEAM

SEARCH_TIME_RESCORERS = ("objects", "similar-objects")
RESCORER_NAMES = (*SEARCH_TIME_RESCORERS, "gpt2", "bert", "match", "consensus")
_MAX_WEIGHT = 100


@dataclass(frozen=True)
class RescorerConfig:
    weight: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= _MAX_WEIGHT:
            raise ValueError(f"weight must be from 0 to {_MAX_WEIGHT}")


@dataclass(frozen=True)
class ModelRescorerConfig(RescorerConfig):
    model: str = ""
    """A Hugging Face Hub id or a directory."""
    revision: str | None = None


@dataclass(frozen=True)
class ObjectsConfig(ModelRescorerConfig):
    weight: float = 0.5
    """Added to a caption's log-probability for each detected object that it mentions."""
    model: str = "facebook/detr-resnet-50"
    min_score: float = 0.7
    """Detections with a lower confidence are ignored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.min_score <= 1:
            raise ValueError("min_score must be from 0 to 1")


@dataclass(frozen=True)
class SimilarObjectsConfig(ModelRescorerConfig):
    """`model` is the word embedding model. The detector and its `min_score` come from `ObjectsConfig`."""

    weight: float = 0.5
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    distance: float = 0.35
    """The maximum cosine distance between a label and a word that counts as a mention of it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.distance < 1:
            raise ValueError("distance must be at least 0 and less than 1")


@dataclass(frozen=True)
class CausalLMConfig(ModelRescorerConfig):
    weight: float = 0.05
    model: str = "openai-community/gpt2"


@dataclass(frozen=True)
class MaskedLMConfig(ModelRescorerConfig):
    weight: float = 0.1
    model: str = "google-bert/bert-base-uncased"


@dataclass(frozen=True)
class MatchConfig(ModelRescorerConfig):
    weight: float = 20.0
    model: str = "google/siglip2-base-patch16-224"


@dataclass(frozen=True)
class ConsensusConfig(RescorerConfig):
    weight: float = 1.0


@dataclass(frozen=True)
class RescoringConfig:
    use: tuple[str, ...] = ()
    """Names from `RESCORER_NAMES`, or `module:Class`."""
    beam: int = 8
    """The minimum beam width when finished captions are rescored. An explicit `beam` option overrides it."""
    objects: ObjectsConfig = field(default_factory=ObjectsConfig)
    similar_objects: SimilarObjectsConfig = field(default_factory=SimilarObjectsConfig)
    gpt2: CausalLMConfig = field(default_factory=CausalLMConfig)
    bert: MaskedLMConfig = field(default_factory=MaskedLMConfig)
    match: MatchConfig = field(default_factory=MatchConfig)
    consensus: ConsensusConfig = field(default_factory=ConsensusConfig)
    options: dict[str, Any] = field(default_factory=dict)
    """The `weight` and keyword arguments of each plugin class, keyed by its class name."""

    def __post_init__(self) -> None:
        for name in self.use:
            if ":" not in name and name not in RESCORER_NAMES:
                (nearest,) = difflib.get_close_matches(name, RESCORER_NAMES, 1, 0)
                raise ValueError(
                    f"use: there is no rescorer {name!r}. The nearest is {nearest}. "
                    f"The rescorers are {', '.join(RESCORER_NAMES)}, and your own as module:Class"
                )
        if len(set(self.use)) < len(self.use):
            raise ValueError("use names a rescorer twice")
        if set(SEARCH_TIME_RESCORERS) <= set(self.use):
            raise ValueError("use: similar-objects does all that objects does, so choose one")
        if not 2 <= self.beam <= MAX_BEAM:
            raise ValueError(f"beam must be from 2 to {MAX_BEAM}")
        if not all(isinstance(table, dict) for table in self.options.values()):
            raise ValueError("options holds a table for each plugin class, such as options.Brief.weight")

    @property
    def plugin_names(self) -> tuple[str, ...]:
        """The `module:Class` names, which import external code."""
        return tuple(name for name in self.use if ":" in name)

    @property
    def n_best_rescorer_names(self) -> tuple[str, ...]:
        """The names of the rescorers that rerank finished captions."""
        return tuple(name for name in self.use if name not in SEARCH_TIME_RESCORERS)

    def apply_overrides(self, rescore: str | Sequence[str] | None) -> RescoringConfig:
        """Return a copy that uses the rescorers in `rescore`. An item is `name`, `name=weight` or `name.key=value`."""
        if rescore is None:
            return self
        items = [item.strip() for item in (rescore.split(",") if isinstance(rescore, str) else rescore)]
        if items in ([], ["none"]):
            return replace(self, use=())
        if "none" in items or "" in items:
            raise CutlineError(
                f"{format_parameter('rescore')} takes none alone, or a list of names: {', '.join(RESCORER_NAMES)}."
            )
        table, use = asdict(self), []
        for item in items:
            setting, equals, text = item.partition("=")
            module, colon, name_and_key = setting.rpartition(":")
            name, _, key = name_and_key.partition(".")
            use.append(module + colon + name)
            if key and not equals:
                raise CutlineError(f"{format_parameter('rescore', item)} has no value. Write {item}=VALUE.")
            if equals and (colon or name in RESCORER_NAMES):
                settings = table["options"].setdefault(name, {}) if colon else table[name.replace("-", "_")]
                if key == "model" and not colon and "revision" in settings:
                    settings["revision"] = None  # The revision belongs to the previous model.
                settings[key or "weight"] = text if key in ("model", "revision") else _parse_value(text)
        # `objects.*` items also configure the detector of `similar-objects`.
        if set(SEARCH_TIME_RESCORERS) <= set(use):
            use = [name for name in use if name != "objects"]
        return parse_config(RescoringConfig, table | {"use": list(dict.fromkeys(use))}, format_parameter("rescore"))


def _parse_value(text: str) -> Any:
    for parse in (json.loads, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
