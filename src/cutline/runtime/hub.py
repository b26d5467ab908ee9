"""Pretrained model files from a directory or the Hugging Face Hub. Cached files are used without network access."""

import hashlib
import json
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from cutline.errors import CutlineError
from cutline.progress import log_info
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute
from cutline.storage.fingerprint import get_file_fingerprint
from cutline.storage.paths import parse_user_path

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS_FILENAME = "model.safetensors"
_PYTORCH_WEIGHTS_FILENAME = "pytorch_model.bin"
_SHARD_INDEX_FILENAME = "model.safetensors.index.json"
# The commits of the default models, so that results do not depend on the date of the download.
# Changing one changes the model's fingerprint: its drafts become stale and its interrupted runs do not resume.
DEFAULT_REVISIONS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "HuggingFaceTB/SmolVLM-500M-Instruct": "753c1752602b5e739af7a7fa6947a635051897a3",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "openai-community/gpt2": "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "timm/resnet50_clip.openai": "ec3d92cf63a5f9d591f0d611b736895966c73076",
}


@dataclass(frozen=True)
class ModelRepository:
    name: str
    """A hub id, or the absolute path of a directory."""
    revision: str
    """The hub commit, or a hash of the directory's weights."""
    allow_pytorch_weights: bool = False
    """Whether a model without safetensors may use `pytorch_model.bin`, from which only tensors are unpickled."""

    @classmethod
    def resolve(cls, name: str, revision: str | None = None, allow_pytorch_weights: bool = False) -> ModelRepository:
        """Pin `name` to `revision`, else to its entry in `DEFAULT_REVISIONS`, else to the cached or latest commit."""
        directory = parse_user_path(name)
        if not directory.is_dir():
            config_path = _download_file(name, revision or DEFAULT_REVISIONS.get(name), "config.json")
            return cls(name, config_path.parent.name, allow_pytorch_weights)
        paths = sorted(directory.glob("model-*.safetensors")) or list(directory.glob(WEIGHTS_FILENAME))
        if allow_pytorch_weights and not paths:
            paths = list(directory.glob(_PYTORCH_WEIGHTS_FILENAME))
        hashes = list(map(compute_file_hash, paths or [_require_file(directory, WEIGHTS_FILENAME)]))
        weights_hash = compute_cache_key(hashes) if hashes[1:] else hashes[0]
        if revision not in (None, weights_hash):
            raise CutlineError(f"The weights in {name} are not those that this model was trained on. Restore them.")
        return cls(str(directory.resolve()), weights_hash, allow_pytorch_weights)

    def fetch_file(self, filename: str) -> Path:
        directory = Path(self.name)
        return (
            _require_file(directory, filename)
            if directory.is_absolute()
            else _download_file(self.name, self.revision, filename)
        )

    def read_json(self, filename: str) -> Any:
        return json.loads(self.fetch_file(filename).read_bytes())

    def fetch_model(self) -> Path:
        """Return the directory with the config and the weights (one file or shards), downloading them if necessary."""
        directory = self.fetch_file("config.json").parent
        if not (directory / _SHARD_INDEX_FILENAME).exists():
            try:
                return self.fetch_file(WEIGHTS_FILENAME).parent
            except CutlineError as error:
                try:
                    self.fetch_file(_SHARD_INDEX_FILENAME)
                except CutlineError:
                    if self.allow_pytorch_weights:
                        return self.fetch_file(_PYTORCH_WEIGHTS_FILENAME).parent
                    raise error from None
        for shard in sorted(set(self.read_json(_SHARD_INDEX_FILENAME)["weight_map"].values())):
            self.fetch_file(shard)
        return directory

    def fetch_processor_files(self) -> Path:
        """Return the directory with the configs, vocabularies and chat templates, downloading them if necessary."""
        directory = self.fetch_file("config.json").parent
        for name in () if Path(self.name).is_absolute() else _list_repository_files(self.name, self.revision):
            if "/" not in name and name.endswith((".json", ".jinja", ".txt", ".model", ".spm")):
                self.fetch_file(name)
        return directory

    def load_weights(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose names start with `prefix`, with the prefix removed. No other tensor is read.

        Each has its own memory map, so that it stops counting as resident memory when it is freed.
        """
        from safetensors import safe_open

        tensors: dict[str, Tensor] = {}
        for path in sorted(self.fetch_model().glob("model-*.safetensors")) or [self.fetch_file(WEIGHTS_FILENAME)]:
            with safe_open(path, "pt") as validated_file, path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                for name in validated_file.keys():  # noqa: SIM118 (not a dict)
                    if name.startswith(prefix):
                        offset = file.tell() + header[name]["data_offsets"][0]
                        tensors[name.removeprefix(prefix)] = _map_tensor(file, offset, validated_file.get_tensor(name))
        return tensors

    def read_license(self) -> str:
        """Return the license that the model card states."""
        from huggingface_hub import metadata_load

        try:
            return str((metadata_load(self.fetch_file("README.md")) or {})["license"])
        except CutlineError, KeyError:
            return "not stated"


def is_downloaded(name: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(
        try_to_load_from_cache(name, WEIGHTS_FILENAME, revision=revision or DEFAULT_REVISIONS.get(name)), str
    )


def _map_tensor(file: BinaryIO, offset: int, like: Tensor) -> Tensor:
    """Map the tensor at `offset` copy-on-write. It has the dtype and the shape of `like`."""
    import torch

    if not like.numel():
        return like.clone()
    margin = offset % mmap.ALLOCATIONGRANULARITY
    options: dict[str, Any] = {"trackfd": False} if os.name == "posix" else {}  # macOS allows only 256 open files.
    mapping = mmap.mmap(file.fileno(), margin + like.nbytes, access=mmap.ACCESS_COPY, offset=offset - margin, **options)
    return torch.frombuffer(mapping, dtype=like.dtype, offset=margin).view(like.shape)


def _require_file(directory: Path, filename: str) -> Path:
    if not (directory / filename).is_file():
        raise CutlineError(f"{directory} is not a complete model directory: it has no {filename}.")
    return directory / filename


def _download_file(name: str, revision: str | None, filename: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(name, filename, revision=revision)
        if isinstance(cached_path, str):
            return Path(cached_path)
        if cached_path is not None:  # The cache records that the file does not exist.
            raise FileNotFoundError(filename)
        # One of these is requested first. Offline, this fails at once; a download would retry for 30 seconds.
        if filename in ("config.json", "README.md"):
            get_hf_file_metadata(hf_hub_url(name, filename, revision=revision))
        if filename in (WEIGHTS_FILENAME, _PYTORCH_WEIGHTS_FILENAME):
            log_info(f"Downloading {name}. This happens once.")
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # huggingface_hub raises its own errors, its HTTP library's and `OSError`.
        raise CutlineError(
            f"{name} is not a directory, and its {filename} could not be downloaded from huggingface.co "
            f"({type(error).__name__}). Check the name and the connection; a model is downloaded only once."
        ) from error


def _list_repository_files(name: str, revision: str) -> list[str]:
    """Return the repository's cached file list, fetching it if necessary. It is empty if offline and uncached."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download

    with suppress(Exception):
        return [entry.path for entry in get_cached_repo_tree(name, revision=revision)]
    with suppress(Exception):
        snapshot_download(name, revision=revision, allow_patterns="config.json")
        return [entry.path for entry in get_cached_repo_tree(name, revision=revision)]
    return []


def compute_file_hash(path: Path) -> str:
    def hash_file() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return get_or_compute(
        get_cache_directory("hashes") / compute_cache_key(str(path.resolve()), get_file_fingerprint(path)), hash_file
    ).hex()
