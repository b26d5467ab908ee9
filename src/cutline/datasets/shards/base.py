"""`Shard`: a file of samples that is read once, from start to end, in constant memory."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass

from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, Problem
from cutline.media.remote.files import File

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
SHARD_SUFFIXES = (*TAR_SUFFIXES, ".parquet")
INDEX_NAME = ".cutline-shards"
"""The file that marks a directory as the output of a run over shards."""


class ShardError(CutlineError):
    """The rest of a shard cannot be read."""

    def __init__(self, file: File, reason: object) -> None:
        self.problem = Problem("unreadable-shard", str(file), str(getattr(reason, "strerror", None) or reason))
        super().__init__(str(self.problem))


@dataclass(frozen=True)
class Shard(ABC):
    file: File
    name: str
    """The path relative to the directory that contains all shards of the run."""
    options: DataOptions

    @abstractmethod
    def iter_samples(self) -> Generator[Sample | Problem | None]:
        """Yield one item per record: its sample, the reason that it has none, or None if it is not meant to have one.

        A sample's `fields` are the record's texts and numbers. Raises `ShardError`.
        """
