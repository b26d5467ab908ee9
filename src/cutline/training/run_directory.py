"""Locking of a run's output directory, and the rules for resuming or overwriting its content."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from cutline.configs import flatten_config, parse_config
from cutline.errors import CutlineError, format_parameter
from cutline.outputs.resume import translate_os_errors
from cutline.runtime.model_directory import CHECKPOINT_FILENAME, MANIFEST_FILENAME, MODEL_FILENAMES, ModelDirectory
from cutline.storage.atomic import acquire_write_lock
from cutline.storage.cache import compute_cache_key
from cutline.training.checkpoint import TrainerState, read_trainer_state
from cutline.training.distributed import get_current_group

# These settings do not affect the weights, and their defaults differ between releases.
_BASELINE_KEY, _RESCORING_PREFIX = "comparison.model", "rescoring."


@contextmanager
def lock_run_directory(
    directory: Path, initial_state: TrainerState, recipe_class: type, overwrite: bool
) -> Iterator[TrainerState | None]:
    """Lock `directory` against other runs. Yield the state to train from, or None if this run has finished."""
    group = get_current_group()
    with _lock_directory(directory) if group.is_main_process else nullcontext():
        state = _resolve_state(directory, initial_state, recipe_class, overwrite) if group.is_main_process else None
        state = group.all_gather(state)[0]
        if not directory.is_dir():
            raise CutlineError(f"{directory} is not on this machine. Choose a directory that all processes share.")
        yield state


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if needed, and remove a newly created one that is still empty on exit."""
    is_new = not directory.exists()
    error_message = f"Another run is training into {directory}. Wait for it, or choose another directory."
    with translate_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    try:
        with acquire_write_lock(directory / ".training.lock", error_message):
            yield
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def _resolve_state(
    directory: Path, initial_state: TrainerState, recipe_class: type, overwrite: bool
) -> TrainerState | None:
    hint = f"Choose another directory, or pass {format_parameter('overwrite', True)} to replace it."

    def describe_mismatch(run_fingerprint: str, recipe: Mapping[str, Any], *ignored_prefixes: str) -> str:
        """Describe how a stored run differs from this run. The result is empty if they match."""
        if not recipe:
            return "an earlier version of Cutline"
        if recipe.get("task") != initial_state.requested_recipe["task"]:
            return "another recipe"
        # Parsing supplies the defaults of settings that were added after the run was stored.
        stored_settings = dict(flatten_config(asdict(parse_config(recipe_class, recipe, str(directory)))))
        requested_settings = dict(flatten_config(initial_state.requested_recipe))
        changed_settings = [
            f"{key}={json.dumps(value)}"
            for key, value in stored_settings.items()
            if not key.startswith((_BASELINE_KEY, *ignored_prefixes))
            and compute_cache_key(requested_settings.get(key)) != compute_cache_key(value)
        ]
        if changed_settings:
            return f"other settings ({', '.join(changed_settings[:4])})"
        is_same_run = run_fingerprint == initial_state.run_fingerprint
        return "" if is_same_run else "other data, other pretrained weights or another seed"

    def describe_model_mismatch() -> str:
        if not (directory / MANIFEST_FILENAME).exists():
            return ""
        record = ModelDirectory.open(directory).training
        return describe_mismatch(record.get("run", ""), record.get("asked", {}))

    if (directory / CHECKPOINT_FILENAME).exists():
        try:
            state = read_trainer_state(directory / CHECKPOINT_FILENAME)
            mismatch = describe_mismatch(state.run_fingerprint, state.requested_recipe, _RESCORING_PREFIX)
            if not mismatch and (overwrite or not describe_model_mismatch()):
                return replace(state, requested_recipe=initial_state.requested_recipe)
        except CutlineError:
            if not overwrite:
                raise
        if not overwrite:
            detail = f"with {mismatch}" if mismatch else "that replaces a model"
            raise CutlineError(f"{directory} contains an unfinished run {detail}. {hint}")
    elif (directory / MANIFEST_FILENAME).exists():
        if not overwrite:
            if mismatch := describe_model_mismatch():
                raise CutlineError(f"{directory} contains a model trained with {mismatch}. {hint}")
            return None
    elif conflicts := [name for name in MODEL_FILENAMES if (directory / name).exists()]:
        raise CutlineError(
            f"{directory} is not a Cutline model, and its {conflicts[0]} would be lost. Choose another directory."
        )
    elif not overwrite and any(not entry.name.startswith(".") for entry in directory.iterdir()):
        raise CutlineError(
            f"{directory} is not empty. "
            f"Choose another directory, or pass {format_parameter('overwrite', True)} to add the model to it."
        )
    return initial_state
