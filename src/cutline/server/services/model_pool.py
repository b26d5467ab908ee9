"""The server's caption models: those from the command line, and the training rounds on disk."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from cutline.annotations.database import get_home_directory
from cutline.api.options import GenerationOptions
from cutline.errors import CutlineError
from cutline.generation.presets import PRESET_NAMES, get_default_preset_name, load_preset
from cutline.media.images import ImageSource, to_image_source
from cutline.outputs.resume import translate_os_errors
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.model_directory import MANIFEST_FILENAME, get_trained_task
from cutline.runtime.threads import release_threads
from cutline.server.services.background import PriorityGate, UnavailableError
from cutline.server.services.catalog import NotFoundError
from cutline.storage.atomic import write_atomically
from cutline.storage.cache import compute_cache_key
from cutline.storage.fingerprint import get_file_fingerprint
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL

if TYPE_CHECKING:
    from cutline.api.model import Model

ROUND_PREFIX = "round-"
_SELECTION_FILENAME, _SELECTION_VERSION = "choice.json", 2
_MAX_LOADED_MODELS = 3


class ModelReference(NamedTuple):
    id: str
    """The only way for a client to refer to a model."""
    label: str
    source: str | None
    """The argument for `Model.load`. None selects the preset's model."""
    is_trained: bool
    """Whether Cutline trained the model, which then takes neither a preset nor a prompt."""
    version: str = ""
    """Distinguishes a training round from a deleted one that had the same id."""

    @property
    def is_training_round(self) -> bool:
        return self.id.startswith(ROUND_PREFIX)


class Selection(NamedTuple):
    """What the user selected in the page. It determines the drafts."""

    reference: ModelReference
    preset: str | None = None
    """The name of a built-in preset. None selects the server's."""
    prompt: str | None = None

    @property
    def replaces_exported_drafts(self) -> bool:
        return self.reference.is_training_round or (not self.reference.is_trained and bool(self.preset or self.prompt))


@dataclass
class _LoadedModel:
    model: Model
    warm_presets: set[str | Path | None] = field(default_factory=set)
    """The presets whose verifier is loaded."""
    last_use_time: float = 0.0


class ModelPool:
    def __init__(
        self,
        sources: Sequence[str | None],
        directory: Path | None,
        trust_code: bool,
        gate: PriorityGate,
        get_runtime: Callable[[], RuntimeConfig],
        options: GenerationOptions,
    ) -> None:
        """`sources[0]` writes drafts until another model is selected. `directory` holds the training rounds."""
        self._configured = [
            ModelReference(f"model-{n}", get_model_label(source), source, get_trained_task(source) is not None)
            for n, source in enumerate(sources, 1)
        ]
        self.base, self.directory, self._trust_code, self._gate = self._configured[0], directory, trust_code, gate
        self.preset_name = os.fspath(options.preset or get_default_preset_name())
        """The server's preset: a built-in name or a path."""
        self._preset = load_preset(self.preset_name)
        self.options = replace(options, preset=None)
        """The defaults of requests. The server's preset is given to `Model.load`, so a trained model ignores it."""
        self._loaded: dict[tuple[str, str], _LoadedModel] = {}
        self._lock, self._get_runtime = threading.Lock(), get_runtime
        self._selection_path = (directory or get_home_directory() / "models") / _SELECTION_FILENAME
        self.selection = Selection(self.base)
        with suppress(OSError, ValueError, LookupError, TypeError, NotFoundError):
            stored = json.loads(self._selection_path.read_bytes())
            if stored["format"] == _SELECTION_VERSION and stored["base_preset"] == self.preset_name:
                self.selection = Selection(self.base, stored["preset"], stored["prompt"])
            if stored["format"] in (1, _SELECTION_VERSION) and stored["base"] == self.base.source:
                self.selection = self.selection._replace(reference=self[stored["chosen"]])

    @property
    def current(self) -> ModelReference:
        return self.selection.reference

    def get_draft_options(self, selection: Selection) -> GenerationOptions:
        if selection.reference.is_trained:
            return self.options
        return replace(self.options, preset=selection.preset, prompt=selection.prompt)

    def get_preset_label(self, preset: str | Path | None) -> str:
        """Return the name of `preset`, or of the server's preset, without its directory."""
        return Path(preset or self.preset_name).name

    def list_presets(self) -> list[str | None]:
        """Return the values of `Selection.preset`."""
        return [None, *(name for name in PRESET_NAMES if name != self.preset_name)]

    def list_rounds(self) -> list[int]:
        suffixes = (
            path.parent.name.removeprefix(ROUND_PREFIX)
            for path in (self.directory.glob(f"{ROUND_PREFIX}*/{MANIFEST_FILENAME}") if self.directory else ())
        )
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())

    def list_models(self) -> list[ModelReference]:
        return [*self._configured, *map(self._get_round_reference, self.list_rounds())]

    def __getitem__(self, id: str) -> ModelReference:
        if reference := next((reference for reference in self.list_models() if reference.id == id), None):
            return reference
        raise NotFoundError("There is no such model on this server.")

    def save_selection(self, selection: Selection) -> None:
        stored = {"format": _SELECTION_VERSION, "base": self.base.source, "chosen": selection.reference.id}
        stored |= {"base_preset": self.preset_name, "preset": selection.preset, "prompt": selection.prompt}
        with translate_os_errors(self._selection_path):
            for directory in (get_home_directory(), self._selection_path.parent):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(self._selection_path) as temporary_path:
                temporary_path.write_text(json.dumps(stored))
        self.selection = selection

    @contextmanager
    def acquire_model(self, reference: ModelReference, preset: str | Path | None = None) -> Iterator[Model]:
        """Yield the model from an LRU cache, warmed up for `preset`. Only one thread uses the models at a time."""
        source = reference.source or (load_preset(preset) if preset else self._preset).model
        with self._lock:
            key = source, reference.version
            loaded = self._loaded.pop(key, None) or _LoadedModel(self._load_model(source))
            self._loaded = dict([*self._loaded.items(), (key, loaded)][-_MAX_LOADED_MODELS:])
            try:
                self._warm_up_preset(loaded, None if loaded.model.backend.has_own_style else preset)
                yield loaded.model
            finally:
                loaded.last_use_time = time.monotonic()
                release_threads()

    def unload_idle_models(self, timeout_seconds: float) -> int:
        """Drop the models that were last used more than `timeout_seconds` ago, and return their number."""
        with self._lock:
            deadline, loaded_count = time.monotonic() - timeout_seconds, len(self._loaded)
            self._loaded = {key: loaded for key, loaded in self._loaded.items() if loaded.last_use_time > deadline}
            return loaded_count - len(self._loaded)

    def _get_round_reference(self, number: int) -> ModelReference:
        path = Path(self.directory or "", f"{ROUND_PREFIX}{number}")
        version = compute_cache_key(get_file_fingerprint(path / MANIFEST_FILENAME))
        return ModelReference(path.name, f"Round {number}", str(path), True, version)

    def _load_model(self, source: str) -> Model:
        with self._guard_loading():
            from cutline.api.model import Model

            model = Model.load(source, self._get_runtime(), self._trust_code, self._preset, self.options.language)
            model.backend.warm_up(create_noise_image())
        return model

    def _warm_up_preset(self, loaded: _LoadedModel, preset: str | Path | None) -> None:
        if preset not in loaded.warm_presets:
            with self._guard_loading():
                # This also loads the rescorers and the translator.
                runner = loaded.model.create_generator(replace(self.options, preset=preset)).runner
                if runner and runner.verifier:
                    runner.verifier.warm_up(create_noise_image())
            loaded.warm_presets.add(preset)

    @contextmanager
    def _guard_loading(self) -> Iterator[None]:
        """Hold the load lock, and report a failure as the server's error and not as the request's."""
        with self._gate.model_load_lock:
            try:
                yield
            except CutlineError as error:
                raise UnavailableError(str(error)) from error


def create_noise_image() -> ImageSource:
    """Return a warm-up image that misses the feature cache, and so forces the image encoder to load."""
    return to_image_source(Image.frombytes("RGB", (8, 8), os.urandom(8 * 8 * 3)))


def get_model_label(source: str | None) -> str:
    if source is None or source == DEFAULT_CAPTION_MODEL:
        return "Default model"
    return Path(os.path.abspath(source)).name  # noqa: PTH100
