"""Reads a Parquet file with a column of image bytes, as Hugging Face's datasets and img2dataset write it."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

from cutline.datasets.sample import Sample
from cutline.datasets.shards.base import Shard, ShardError
from cutline.datasets.tables.columns import ColumnRoles, infer_column_roles
from cutline.datasets.tables.references import get_image_bytes, get_image_name, normalize_id
from cutline.datasets.tables.table import Row, build_table
from cutline.errors import Problem
from cutline.extras import require_extra
from cutline.media.images import BytesImage
from cutline.media.text_files import format_cell

_BATCH_ROWS = 64
_READ_BUFFER_BYTES = 1024**2
_KEY_COLUMNS = ("__key__", "key")


class ParquetShard(Shard):
    @contextmanager
    def open_reader(self) -> Iterator[Any]:
        with require_extra("parquet"):
            import pyarrow.parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]
        # By default, pyarrow reads a whole row group, which may be the whole file.
        with (
            self.file.open("rb") as file,
            pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES) as reader,
        ):
            yield reader

    def iter_batches(self) -> Generator[Any]:
        """Yield Arrow record batches. Raises `ShardError`."""
        try:
            with self.open_reader() as reader:
                yield from reader.iter_batches(_BATCH_ROWS, use_threads=False)
        except (OSError, ValueError, NotImplementedError) as error:  # The base classes of pyarrow's errors
            raise ShardError(self.file, f"not a readable Parquet file ({error})") from error

    @cached_property
    def columns(self) -> ColumnRoles | None:
        """None if the file holds image names or lists of images, and is therefore an annotation file."""
        with closing(self.iter_batches()) as batches:
            rows: list[Row] = next((batch.to_pylist() for batch in batches), [])
        if not rows:
            raise ShardError(self.file, "holds no rows")
        if not any(get_image_bytes(cell) for row in rows for cell in row.values()):
            return None
        roles = infer_column_roles(build_table(self.file, list(enumerate(rows, 1))), self.options, require_texts=False)
        cells = [row[column] for row in rows for column in roles.images if row[column] is not None]
        return roles if len(roles.images) == 1 and cells and all(map(_holds_bytes, cells)) else None

    def iter_samples(self) -> Generator[Sample | Problem | None]:
        if not (columns := self.columns):
            raise ShardError(self.file, "has no column of image bytes")
        with closing(self.iter_batches()) as batches:
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield self._read_row(row, number, columns)

    def _read_row(self, row: Row, number: int, columns: ColumnRoles) -> Sample | Problem | None:
        cell, image_id = row[columns.images[0]], row.get(columns.id or "")
        key = next(filter(None, (format_cell(row.get(column)) for column in _KEY_COLUMNS)), None)
        name = get_image_name(cell, image_id).strip() or (f"{self.name}/{key}" if key else f"{self.name}#{number}")
        if not (content := get_image_bytes(cell)):
            if str(row.get("status")).startswith("failed"):  # img2dataset keeps a row for each failed download.
                return None
            return Problem("no-picture", f"{self.file}, row {number}", f"column {columns.images[0]!r} has no bytes")
        fields = {column: str(value) for column, value in row.items() if isinstance(value, str | int | float)}
        sample_id = normalize_id(image_id)
        return Sample(name if sample_id is None else sample_id, name, BytesImage(content), fields=fields)


def _holds_bytes(cell: Any) -> bool:
    return get_image_bytes(cell) is not None
