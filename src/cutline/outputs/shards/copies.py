"""Copies a shard with its captions added. Every record and every existing value is kept, in order."""

import io
import json
import tarfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import batched, groupby
from pathlib import Path
from typing import Any

from cutline.datasets.shards.base import Shard
from cutline.datasets.shards.parquet import ParquetShard
from cutline.datasets.shards.webdataset import WebDatasetShard
from cutline.errors import CutlineError, format_parameter
from cutline.outputs.fields import OutputField

_PREFIX = "generated"
_BATCHES_PER_ROW_GROUP = 4
_CONFIDENCE = OutputField("confidence", float)

type RowLookup = Callable[[int], Mapping[str, Any] | None]
"""Returns `Caption.to_json()` for the record at a position, or None if the record has no new caption."""


def check_fill_column(shard: Shard, fill: str) -> None:
    """Raise `CutlineError` unless `fill` is a name that holds only text, so that a caption replaces no other data."""
    if isinstance(shard, ParquetShard):
        with shard.open_reader() as reader:
            types = [str(field.type) for field in reader.schema_arrow if field.name == fill]
        if set(types) - {"string", "large_string", "null"}:
            raise CutlineError(
                f"{shard.file}: {format_parameter('fill', fill)} needs a column of strings, not {types[0]}."
            )
    elif fill != fill.lower() or "/" in fill or fill.rpartition(".")[2] != "txt":
        raise CutlineError(f"For a WebDataset shard, {format_parameter('fill')} takes txt or NAME.txt, not {fill!r}.")


def copy_shard(shard: Shard, path: Path, get_row: RowLookup, fill: str | None, fields: Sequence[OutputField]) -> None:
    """With `fill`, write only the captions, under that name. Otherwise also write the confidence and `fields`."""
    fields = [] if fill else [_CONFIDENCE, *fields]
    if isinstance(shard, WebDatasetShard):
        _copy_archive(shard, path, get_row, fill or f"{_PREFIX}.txt", fields)
    elif isinstance(shard, ParquetShard):
        _copy_parquet(shard, path, get_row, fill or f"{_PREFIX}_caption", fields)


def _copy_archive(
    shard: WebDatasetShard, path: Path, get_row: RowLookup, caption_extension: str, fields: Sequence[OutputField]
) -> None:
    """A sample without a caption gets empty values, because loaders expect the same members in every sample."""
    mode: Any = "w" if shard.name.lower().endswith(".tar") else "w:gz"
    with tarfile.open(path, mode) as archive:
        for position, (key, members) in enumerate(groupby(shard.iter_members(), lambda member: member.key)):
            row = get_row(position) or {}
            contents, mtime = {caption_extension: row.get("caption", "")}, 0.0
            if fields:
                values = {field.name: row.get(field.name, field.value_type()) for field in fields}
                contents[f"{_PREFIX}.json"] = json.dumps(values)
            for _, extension, header, stream in members:
                if not (row and extension in contents):
                    contents.pop(extension, None)
                    archive.addfile(header, stream)
                mtime = header.mtime
            for extension, text in contents.items() if key else ():
                header, content = tarfile.TarInfo(f"{key}.{extension}"), text.encode(errors="replace")
                header.size, header.mtime = len(content), int(mtime)
                archive.addfile(header, io.BytesIO(content))
            archive.getmembers().clear()  # Otherwise the archive retains every header.


def _copy_parquet(
    shard: ParquetShard, path: Path, get_row: RowLookup, caption_column: str, fields: Sequence[OutputField]
) -> None:
    """The schema's metadata is kept, because it makes Hugging Face's datasets decode the image column."""
    import pyarrow  # type: ignore[import-untyped, import-not-found, unused-ignore]
    import pyarrow.parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]

    arrow_types = {str: pyarrow.string(), float: pyarrow.float64(), tuple: pyarrow.list_(pyarrow.string())}
    columns = {caption_column: ("caption", pyarrow.string())} | {
        f"{_PREFIX}_{field.name}": (field.name, arrow_types[field.value_type]) for field in fields if field.has_column
    }
    with ExitStack() as stack:
        writer, position = None, 0
        for batches in batched(shard.iter_batches(), _BATCHES_PER_ROW_GROUP, strict=False):
            table = pyarrow.Table.from_batches(batches)
            rows = list(map(get_row, range(position, position := position + len(table))))
            for column, (key, arrow_type) in columns.items():
                index = table.schema.get_field_index(column)
                old_values = table[column].to_pylist() if index >= 0 else [None] * len(rows)
                values = [row.get(key) if row else old for row, old in zip(rows, old_values, strict=True)]
                array = pyarrow.array(values, arrow_type)
                table = table.set_column(index, column, array) if index >= 0 else table.append_column(column, array)
            writer = writer or stack.enter_context(pyarrow.parquet.ParquetWriter(path, table.schema))
            writer.write_table(table)
