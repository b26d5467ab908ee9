"""The model directory format: `cutline.json`, safetensors and a tokenizer. Opening one executes none of its content."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tokenizers import Tokenizer

from cutline.configs import parse_config
from cutline.errors import CutlineError
from cutline.storage.atomic import write_atomically
from cutline.storage.paths import parse_user_path

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 2
MANIFEST_FILENAME = "cutline.json"
WEIGHTS_FILENAME = "model.safetensors"
TOKENIZER_FILENAME = "tokenizer.json"
IMAGE_SPLITS_FILENAME = "pictures.json"
MODEL_CARD_FILENAME, CURVES_FILENAME, CHECKPOINT_FILENAME = "README.md", "curves.svg", "checkpoint.safetensors"
MODEL_FILENAMES = (
    MANIFEST_FILENAME,
    WEIGHTS_FILENAME,
    TOKENIZER_FILENAME,
    IMAGE_SPLITS_FILENAME,
    MODEL_CARD_FILENAME,
    CURVES_FILENAME,
)
TUNED_ENCODER_PREFIX = "tuned_encoder/"
"""The name prefix of the weights that override the pretrained encoder's."""
CAPTION_TASKS = ("caption", "adapt", "translator")
"""The tasks whose models generate captions."""


def _load_torch_tensors(content: bytes) -> dict[str, Tensor]:
    import safetensors.torch

    return safetensors.torch.load(content)


@dataclass(frozen=True)
class ModelDirectory:
    recipe: dict[str, Any]
    """All settings, with data-dependent defaults resolved and the encoder's revision pinned."""
    training: dict[str, Any]
    """The record of the run: data, seed, epochs and scores."""
    weights: dict[str, Tensor]
    tokenizer: Tokenizer | None
    """None if the base model's tokenizer is used."""
    image_splits: dict[str, str]
    """The split of each image that the run used, by content key."""
    fingerprint: str = ""
    """A hash of the weights, set by `open`."""

    def parse_recipe[T](self, config_class: type[T], directory: Path) -> T:
        """Parse the tables that are fields of `config_class`. A table may be absent only if its field has a default."""
        tables = {
            field.name: self.recipe.get(field.name)
            for field in fields(cast(Any, config_class))
            if field.name in self.recipe or field.default_factory is MISSING
        }
        return parse_config(config_class, tables, str(directory / MANIFEST_FILENAME))

    def save(self, directory: Path, card: str, curves: str) -> None:
        """Write the manifest last, so that its hashes detect a partly written or partly copied directory."""
        import safetensors.torch

        weights = {name: tensor.detach().contiguous() for name, tensor in self.weights.items()}
        contents = {
            WEIGHTS_FILENAME: safetensors.torch.save(weights),
            IMAGE_SPLITS_FILENAME: json.dumps(self.image_splits).encode(),
        }
        if self.tokenizer:
            contents[TOKENIZER_FILENAME] = self.tokenizer.to_str().encode()
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
        manifest = {"format": FORMAT_VERSION, "recipe": self.recipe, "training": self.training, "sha256": hashes}
        contents |= {MODEL_CARD_FILENAME: card.encode(errors="replace"), CURVES_FILENAME: curves.encode()}
        for name, content in {**contents, MANIFEST_FILENAME: json.dumps(manifest, indent=2).encode()}.items():
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        if not self.tokenizer:
            (directory / TOKENIZER_FILENAME).unlink(missing_ok=True)  # Left by a previous model.

    @classmethod
    def open(cls, directory: Path, load: Callable[[bytes], dict[str, Any]] = _load_torch_tensors) -> ModelDirectory:
        """With `safetensors.numpy.load` as `load`, the weights are arrays and torch is not imported."""
        with _translate_read_errors(directory):
            if not (manifest := read_manifest(directory)):
                raise ValueError(f"it has no {MANIFEST_FILENAME}")
            names = [WEIGHTS_FILENAME, IMAGE_SPLITS_FILENAME, *({TOKENIZER_FILENAME} & set(manifest.sha256))]
            contents = {name: (directory / name).read_bytes() for name in names}
            for name, content in contents.items():
                if hashlib.sha256(content).hexdigest() != manifest.sha256[name]:
                    raise ValueError(f"{name} is not the file that was saved")
            return cls(
                manifest.recipe,
                manifest.training,
                load(contents[WEIGHTS_FILENAME]),
                Tokenizer.from_str(contents[TOKENIZER_FILENAME].decode()) if TOKENIZER_FILENAME in contents else None,
                json.loads(contents[IMAGE_SPLITS_FILENAME]),
                manifest.sha256[WEIGHTS_FILENAME],
            )


class Manifest(NamedTuple):
    """The content of `cutline.json`, migrated to the current format."""

    task: str
    recipe: dict[str, Any]
    training: dict[str, Any]
    sha256: dict[str, str]


def read_manifest(directory: Path) -> Manifest | None:
    """Return None if `directory` has no manifest. Raise `CutlineError` if it is damaged or of a later format."""
    if not (directory / MANIFEST_FILENAME).exists():
        return None
    with _translate_read_errors(directory):
        content = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        if content["format"] > FORMAT_VERSION:
            raise CutlineError(f"{directory} was written by a later version of Cutline. Upgrade to open it.")
        recipe = dict(content["recipe"])
        if content["format"] == 1:  # Its decoders all have the weights for word matching, as zeros if unused.
            recipe["task"] = "caption"
            recipe["decoder"]["word_matching"] = True
        return Manifest(str(recipe["task"]), recipe, dict(content["training"]), dict(content["sha256"]))


@contextmanager
def _translate_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CutlineError(f"The model in {directory} is damaged ({error}). Copy or train it again.") from error


def get_trained_task(model: object) -> str | None:
    """Return the recipe's task if `model` is a directory that `train` wrote, otherwise None."""
    with suppress(CutlineError):
        if isinstance(model, str | os.PathLike) and (manifest := read_manifest(parse_user_path(model))):
            return manifest.task
    return None


def check_pretrained_name(name: str) -> None:
    """Raise `CutlineError` unless `name` could be a transformers model directory or a hub id."""
    directory = parse_user_path(name)
    if (directory / CHECKPOINT_FILENAME).exists():
        raise CutlineError(f"The training in {name} has not finished. Run the same train command again to finish it.")
    if directory.is_dir() and not (directory / "config.json").exists():
        raise CutlineError(f"{name} is not a model directory: it has neither {MANIFEST_FILENAME} nor config.json.")
    if not directory.is_dir() and (name.count("/") != 1 or directory.is_absolute() or name.startswith(".")):
        raise CutlineError(f"There is no model directory {name}. A model on the hub is named as owner/model.")
