"""Runs training on the human captions in a child process, and reads each round's results."""

import json
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cutline.api.options import GenerationOptions
from cutline.datasets.sample import Sample
from cutline.datasets.splits import assign_splits
from cutline.errors import CutlineError
from cutline.media.images import BytesImage
from cutline.outputs.resume import encode_json_line, translate_os_errors
from cutline.progress import TaskStatus
from cutline.runtime.model_directory import read_manifest
from cutline.server.services.background import ConflictError, PriorityGate, report_task_error
from cutline.server.services.catalog import Catalog
from cutline.server.services.model_pool import ROUND_PREFIX, ModelPool, ModelReference, get_model_label
from cutline.text.languages import is_english

MIN_CAPTIONS = 10
_COMMAND = (sys.executable, "-P", "-m", "cutline.server.services.training_process")


@dataclass
class TrainingStatus(TaskStatus):
    run_id: str = ""
    """Distinguishes runs that end in the same way."""
    model_label: str | None = None
    """Set once the run has succeeded."""


class TrainingService:
    def __init__(
        self,
        catalog: Catalog,
        models: ModelPool,
        gate: PriorityGate,
        recipe: str,
        settings: Mapping[str, object],
        device: str | None,
        generation: GenerationOptions,
        on_trained: Callable[[str], None],
    ) -> None:
        """`generation` has the language and its translator. `on_trained` is called with the id of each new model."""
        assert models.directory
        self._catalog, self._models, self._gate, self._on_trained = catalog, models, gate, on_trained
        self._recipe, self._settings, self._device, self._directory = recipe, settings, device, models.directory
        self._generation, self.status = generation, TrainingStatus()
        self._run_lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_cancelled = False

    def start(self) -> None:
        """Start training. A cancelled run resumes if the captions have not changed."""
        count = sum(bool(entry.human_sample.texts) for entry in self._catalog.get_loaded_entries())
        if count < MIN_CAPTIONS:
            raise CutlineError(f"Training needs {MIN_CAPTIONS} accepted captions or more, and there are {count}.")
        if not self._run_lock.acquire(blocking=False):
            raise ConflictError("Training is already running.")
        self.status, self._is_cancelled = TrainingStatus("Preparing", run_id=secrets.token_hex(8)), False
        threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def read_round_summary(self, reference: ModelReference) -> dict[str, Any]:
        """Read the recipe, the training set size and the baseline comparison from the model's manifest."""
        with suppress(CutlineError, LookupError, TypeError):
            if manifest := read_manifest(Path(reference.source or "")):
                summary = {key: manifest.training.get(key) for key in ("recipe", "train_pictures", "comparison")}
                return summary | {"baseline_label": get_model_label(manifest.recipe["comparison"]["model"])}
        return {}

    def _run(self) -> None:
        try:
            with self._gate.prioritize(), translate_os_errors(self._directory):
                self._train(self._directory / "unfinished")
        except Exception as error:
            report_task_error(self.status, error)
        finally:
            final_status = self.status  # After the lock is released, `self.status` may belong to the next run.
            self._run_lock.release()
            final_status.begin("")

    def _train(self, work_directory: Path) -> None:
        for directory in (self._directory.parents[1], self._directory, work_directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A snapshot of the current captions, for served images only.
        table_path = work_directory / "reviewed-captions.jsonl"
        samples = select_training_samples([entry.human_sample for entry in self._catalog.entries])
        _write_table(table_path, samples)
        options: dict[str, object] = {"device": self._device}
        # A model that learns English captions stays English, and its drafts are translated.
        if not is_english(text for sample in samples[:1000] for text in sample.texts):
            options |= {"language": self._generation.language, "translator": self._generation.translator}
        base_settings = {"comparison.model": self._models.base.source} if self._models.base.source else {}
        settings = {**base_settings, **self._settings}
        arguments = {"data": table_path, "out": work_directory / "model", "recipe": self._recipe, "settings": settings}
        command = [*_COMMAND, json.dumps(arguments | {"options": options}, default=str)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as self._process:
            for line in self._process.stdout or ():
                if self._is_cancelled:
                    self._process.kill()
                elif line.endswith(b"\n"):
                    self.status = replace(self.status, **json.loads(line))
        if self._is_cancelled:
            self.status.notes.append("Cancelled.")
        elif self._process.returncode:
            raise CutlineError(
                self.status.error
                or f"Training exited with code {self._process.returncode}, possibly out of memory. See the terminal."
            )
        else:
            name = f"{ROUND_PREFIX}{max(self._models.list_rounds(), default=0) + 1}"
            (work_directory / "model").rename(self._directory / name)
            self._on_trained(name)
            self.status.model_label = self._models[name].label


def select_training_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the captioned samples, split as in `cutline train`. Samples without a split are used for training."""
    pairs = [
        (original, sample) for original, sample in zip(samples, assign_splits(samples), strict=True) if sample.texts
    ]
    if sum(sample.split == "val" for _, sample in pairs) < 2:  # Epoch selection and comparison need two images.
        pairs = [
            (original, replace(sample, split="val") if sample.split == "test" and not original.split else sample)
            for original, sample in pairs
        ]
    return [replace(sample, split=sample.split or "train") for _, sample in pairs]


def _write_table(path: Path, samples: Sequence[Sample]) -> None:
    with path.open("wb") as file:
        for index, sample in enumerate(samples):
            image_path = sample.image.path or path.with_name(f"picture-{index}")
            if isinstance(sample.image, BytesImage):
                image_path.write_bytes(sample.image.content)
            file.write(
                encode_json_line({"image": str(image_path.absolute()), "captions": sample.texts, "split": sample.split})
            )
