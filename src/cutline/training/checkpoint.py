"""Training checkpoints: tensors and trainer state in one atomically replaced safetensors file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cutline.errors import CutlineError, format_parameter
from cutline.storage.atomic import write_atomically

FORMAT_VERSION = 2
# The other fields of `TrainerState` and `EpochRecord` are stored under their own names.
_STORED_KEYS = {"run_fingerprint": "run", "requested_recipe": "asked", "images_fingerprint": "pictures"}


@dataclass(frozen=True)
class EpochRecord:
    number: int
    losses: dict[str, float]
    """Each named loss, averaged over the epoch's steps."""
    score: float | None
    """The validation score, or None if the epoch was not validated."""


@dataclass
class TrainerState:
    run_fingerprint: str
    """A hash of the data, the pretrained models and the seed."""
    requested_recipe: dict[str, Any] = field(default_factory=dict)
    """The recipe before its data-dependent defaults were resolved."""
    images_fingerprint: str = ""
    """A hash of the readable images and their splits."""
    step: int = 0
    epochs: list[EpochRecord] = field(default_factory=list)
    loss_sums: dict[str, float] = field(default_factory=dict)
    """Accumulated over the current epoch."""

    @property
    def best_epoch(self) -> EpochRecord:
        """Ties go to the later epoch, so that a tiny validation set cannot select an undertrained one."""
        return max((epoch for epoch in self.epochs if epoch.score is not None), key=lambda e: (e.score, e.number))


def save_checkpoint(path: Path, state: TrainerState, tensors: dict[str, Tensor]) -> None:
    stored = {_STORED_KEYS.get(name, name): value for name, value in asdict(state).items()}
    metadata = {"format": str(FORMAT_VERSION), "progress": json.dumps(stored)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, metadata))


def read_trainer_state(path: Path) -> TrainerState:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        if int(metadata["format"]) > FORMAT_VERSION:
            raise CutlineError(f"{path} was written by a later version of Cutline. Upgrade to resume it.")
        stored = json.loads(metadata["progress"])
        stored["epochs"] = [EpochRecord(**epoch) for epoch in stored["epochs"]]
        field_names = {key: name for name, key in _STORED_KEYS.items()}
        return TrainerState(**{field_names.get(key, key): value for key, value in stored.items()})
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CutlineError(
            f"{path} is damaged. To restart training, delete it or pass {format_parameter('overwrite', True)}."
        ) from error
