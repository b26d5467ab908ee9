"""Loading of recipes: TOML files that name a task and configure its components."""

import pkgutil
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cutline.configs import parse_config
from cutline.errors import CutlineError, format_parameter
from cutline.models.config import get_decoder_config_type
from cutline.runtime.config import RuntimeConfig
from cutline.training.job import TrainingJob

_RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"
_JOB_CLASSES = {
    "caption": "cutline.training.tasks.captioning.job:CaptionJob",
    "adapt": "cutline.training.tasks.lora:LoraJob",
    "adaribert": "cutline.training.tasks.adaribert.job:AdariBertJob",
    "detector": "cutline.training.tasks.detection:DetectorJob",
    "language-model": "cutline.training.tasks.language_model:LanguageModelJob",
    "match": "cutline.training.tasks.dual_encoder.job:DualEncoderJob",
    "translator": "cutline.training.tasks.translator:TranslatorJob",
}


def load_job(name: str | Path, settings: Mapping[str, object], runtime: RuntimeConfig) -> TrainingJob:
    job_class, recipe = load_recipe(name, settings)
    return job_class.from_recipe(recipe, runtime)


def load_recipe(name: str | Path, settings: Mapping[str, object]) -> tuple[type[TrainingJob], Any]:
    """Load a built-in recipe or a TOML file, and override it with `settings` such as `{"decoder.layers": 2}`."""
    table = _read_recipe_table(name)
    if str(task := table.get("task", "caption")) not in _JOB_CLASSES:
        raise CutlineError(f"{name}: task must be one of {', '.join(_JOB_CLASSES)}, not {task!r}.")
    if settings.get("task", task) != task:
        raise CutlineError(
            f"{format_parameter('set')} cannot change the task. Choose another {format_parameter('recipe')}."
        )
    job_class: type[TrainingJob] = pkgutil.resolve_name(_JOB_CLASSES[task])
    parse_config(job_class.recipe_class, table, str(name))  # Attributes the file's own errors to the file.
    if "decoder.kind" in settings and "decoder" in table:
        with suppress(ValueError):  # `parse_config` reports an unknown kind below.
            requested_type = get_decoder_config_type({"kind": settings["decoder.kind"]})
            if requested_type is not get_decoder_config_type(table["decoder"]):
                del table["decoder"]  # Sizes such as the layer count do not transfer between decoder families.
    for key, value in settings.items():
        table = _set_nested_value(table, key.split("."), value)
    return job_class, parse_config(job_class.recipe_class, table, format_parameter("set"))


def _read_recipe_table(name: str | Path) -> dict[str, Any]:
    path = Path(name) if Path(name).suffix.lower() == ".toml" else _RECIPE_DIRECTORY / f"{name}.toml"
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        names = ", ".join(sorted(["auto", *(file.stem for file in _RECIPE_DIRECTORY.glob("*.toml"))]))
        raise CutlineError(f"There is no recipe {name}. Pass a .toml file or one of: {names}.") from error
    except ValueError as error:
        raise CutlineError(f"{name} is not valid TOML in UTF-8: {error}") from error


def _set_nested_value(table: Any, keys: list[str], value: object) -> Any:
    """Return a copy of `table` with `value` at the path `keys`."""
    if not keys:
        return str(value) if isinstance(value, Path) else value
    parent = table if isinstance(table, dict) else {}
    return {**parent, keys[0]: _set_nested_value(parent.get(keys[0]), keys[1:], value)}
