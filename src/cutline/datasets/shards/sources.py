"""Finds the shards that sources name, by path, brace pattern or directory."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cutline.datasets.directories import METADATA_FILE_NAMES, is_ignored
from cutline.datasets.options import DataOptions
from cutline.datasets.shards.base import INDEX_NAME, SHARD_SUFFIXES, TAR_SUFFIXES, Shard, ShardError
from cutline.datasets.shards.parquet import ParquetShard
from cutline.datasets.shards.webdataset import WebDatasetShard
from cutline.errors import CutlineError
from cutline.media.images import is_media_name
from cutline.media.remote.files import parse_user_file
from cutline.storage.paths import is_url, parse_user_path, redact_secrets

MAX_PATTERN_SHARDS = 1_000_000


def expand_braces[T](source: T) -> list[T | str]:
    """Expand a shard pattern such as `{000..099}.tar` or `{train,val}.parquet`, unless a file has that name."""
    name = str(source) if isinstance(source, str | Path) else ""
    if "{" not in name or not name.lower().endswith(SHARD_SUFFIXES) or os.path.lexists(name):
        return [source]
    import bracex

    try:
        return [*bracex.expand(name.replace("\\", "\\\\"), limit=MAX_PATTERN_SHARDS)]
    except bracex.ExpansionLimitException:
        raise CutlineError(f"{redact_secrets(name)} names more than {MAX_PATTERN_SHARDS:,} shards.") from None


def expand_shard_directories[T](sources: Sequence[T]) -> list[T | Path]:
    """Replace each local directory that holds shards, and no image file, with its shards."""
    expanded_sources: list[T | Path] = []
    for source in sources:
        expanded_sources += _list_shards(source) or (source,)
    return expanded_sources


def _list_shards(source: object) -> list[Path]:
    if not isinstance(source, str | Path) or not source or is_url(source):
        return []
    paths, root = list[Path](), parse_user_path(source)
    for directory, directory_names, names in root.walk():
        if directory != root and INDEX_NAME in names:  # The output of a run must not become its input.
            directory_names.clear()
            continue
        directory_names[:] = (name for name in directory_names if not is_ignored(name))
        for name in (name for name in names if not is_ignored(name)):
            if is_media_name(name) or name in METADATA_FILE_NAMES or os.path.isdir(directory / name):  # noqa: PTH112
                return []
            paths += [directory / name] * name.lower().endswith(SHARD_SUFFIXES)
    # img2dataset writes a Parquet file of metadata beside each archive.
    return sorted([path for path in paths if path.suffix.lower() != ".parquet"] or paths)


def open_shards(sources: Sequence[object], options: DataOptions) -> list[Shard]:
    """Return the shards if every source is a shard or a directory of shards. Otherwise return an empty list."""
    names = [os.fspath(s) if isinstance(s, str | Path) else "" for s in expand_shard_directories(sources)]
    if not names or not all(name.lower().endswith(TAR_SUFFIXES if is_url(name) else SHARD_SUFFIXES) for name in names):
        return []
    if any("::" in name for name in names if is_url(name)):  # As in tar://::photos.tar, which is a directory.
        return []
    files = list(dict.fromkeys(map(parse_user_file, names)))
    try:
        if not all(file.is_file() for file in files):
            return []  # `read_dataset` names the missing file.
    except OSError:
        return []
    paths = [Path(os.path.abspath(file) if isinstance(file, Path) else str(file)) for file in files]  # noqa: PTH100
    shard_names = [path.as_posix() for path in paths]
    with suppress(ValueError):  # Paths on different drives have no common directory.
        root = os.path.commonpath([path.parent for path in paths])
        shard_names = [path.relative_to(root).as_posix() for path in paths]
    shards: list[Shard] = [
        (ParquetShard if file.suffix.lower() == ".parquet" else WebDatasetShard)(file, name, options)
        for file, name in zip(files, shard_names, strict=True)
    ]
    readable_count = 0
    for shard in shards:
        with suppress(ShardError):  # A damaged shard is reported when it is read.
            if isinstance(shard, ParquetShard) and not shard.columns:
                return []
            readable_count += 1
    return shards if readable_count else []
