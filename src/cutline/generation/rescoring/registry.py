"""Validates a `RescoringConfig`, and loads the rescorers that it names."""

import inspect
from dataclasses import asdict, replace
from typing import Any

from tokenizers import Tokenizer

from cutline.configs import parse_config
from cutline.errors import CutlineError
from cutline.generation.rescoring.base import Rescorer
from cutline.generation.rescoring.config import RescorerConfig, RescoringConfig
from cutline.generation.rescoring.consensus import ConsensusRescorer
from cutline.generation.rescoring.fluency import FluencyRescorer
from cutline.generation.rescoring.match import MatchRescorer
from cutline.generation.rescoring.objects import ObjectRescorer
from cutline.generation.rescoring.selection import RescorerEnsemble
from cutline.plugins import import_plugin_class
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.text.language_model import LanguageModel
from cutline.text.language_model_files import LanguageModelFiles
from cutline.vision.detector import Detector

_LANGUAGE_MODEL_KINDS = {"gpt2": "causal", "bert": "masked"}
_SUPPORTED_MODEL_TYPES = {"match": ("siglip",), "similar_objects": ("bert", "siglip")}


def validate_rescoring(config: RescoringConfig, runtime: RuntimeConfig) -> RescoringConfig:
    """Raise `CutlineError` if a rescorer cannot be loaded. Return `config` with its models' revisions pinned."""
    for name in config.plugin_names:
        _resolve_plugin(config, name)
    pinned: dict[str, Any] = {}
    for key in _get_active_tables(config):
        if hasattr(table := getattr(config, key), "model"):
            repository = _resolve_repository(key, table.model, table.revision, runtime)
            pinned[key] = replace(table, model=repository.name, revision=repository.revision)
    return replace(config, **pinned)


def load_rescorers(config: RescoringConfig, tokenizer: Tokenizer | None, runtime: RuntimeConfig) -> RescorerEnsemble:
    """`tokenizer` is the caption model's. A rescorer with weight 0 is not loaded."""
    config, objects = validate_rescoring(config, runtime), None
    similar = config.similar_objects if "similar-objects" in config.use else None
    if tokenizer and "objects" in _get_active_tables(config) and (similar or config.objects).weight:
        objects = ObjectRescorer(tokenizer, config.objects, similar, runtime)
    weights = {
        name: (_resolve_plugin(config, name)[1] if name in config.plugin_names else getattr(config, name)).weight
        for name in sorted(
            config.n_best_rescorer_names, key=lambda name: (name in _LANGUAGE_MODEL_KINDS, name == "bert", name)
        )
    }
    settings = {key: asdict(getattr(config, key)) for key in _get_active_tables(config)}
    settings |= {name: config.options.get(_get_class_name(name), {}) for name in config.plugin_names}
    rescorers = [(_load_rescorer(config, name, runtime), weight) for name, weight in weights.items() if weight]
    return RescorerEnsemble(objects, rescorers, settings)


def _get_active_tables(config: RescoringConfig) -> list[str]:
    """Return the names of the fields of `config` that configure an enabled rescorer."""
    keys = [name.replace("-", "_") for name in config.use if name not in config.plugin_names]
    return ["objects", *keys] if "similar_objects" in keys else keys


def _resolve_repository(key: str, model: str, revision: str | None, runtime: RuntimeConfig) -> ModelRepository:
    if not model.strip():
        raise CutlineError(f"The rescorer {key} has an empty model. Name one, or leave the setting out.")
    if key == "objects":
        return Detector(model, revision, device=runtime.device).repository
    if key in _LANGUAGE_MODEL_KINDS:
        model_files = LanguageModelFiles.from_name(model, revision)
        if model_files.kind != _LANGUAGE_MODEL_KINDS[key]:
            (other_key,) = set(_LANGUAGE_MODEL_KINDS) - {key}
            raise CutlineError(
                f"{model} is a {model_files.kind} language model. Name it as {other_key}.model, not {key}.model."
            )
        return model_files.repository
    repository = ModelRepository.resolve(model, revision)
    if (model_type := repository.read_json("config.json").get("model_type")) not in _SUPPORTED_MODEL_TYPES[key]:
        raise CutlineError(
            f"{model} is a {model_type} model. {key}.model must be a {' or '.join(_SUPPORTED_MODEL_TYPES[key])} model."
        )
    return repository


def _load_rescorer(config: RescoringConfig, name: str, runtime: RuntimeConfig) -> Rescorer:
    if name in config.plugin_names:
        plugin_class, _, options = _resolve_plugin(config, name)
        plugin: Rescorer = plugin_class(**options)
        return plugin
    if name == "consensus":
        return ConsensusRescorer()
    table = getattr(config, name)
    if name == "match":
        return MatchRescorer(ModelRepository(table.model, table.revision), runtime)
    return FluencyRescorer(
        LanguageModel(LanguageModelFiles.from_name(table.model, table.revision), runtime).cast_weights()
    )


def _resolve_plugin(config: RescoringConfig, name: str) -> tuple[Any, RescorerConfig, dict[str, Any]]:
    plugin_class = import_plugin_class(name, "rescorer", "score")
    options = dict(config.options.get(_get_class_name(name), {}))
    rescorer_config = parse_config(RescorerConfig, {"weight": options.pop("weight", 1.0)}, f"The rescorer {name}")
    try:
        inspect.signature(plugin_class).bind(**options)
    except TypeError as error:
        raise CutlineError(f"The rescorer {name} cannot be constructed with its options: {error}.") from error
    return plugin_class, rescorer_config, options


def _get_class_name(name: str) -> str:
    return name.rpartition(":")[2]
