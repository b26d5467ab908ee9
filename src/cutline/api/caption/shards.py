"""`caption` over shards: reads them in windows of bounded size, and writes a caption file or new shards."""

import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, cast

from cutline.annotations.authorship import apply_corrections
from cutline.api.caption.template import CaptionTemplate
from cutline.api.caption.writers import NO_TEMPLATE, CaptionWriter
from cutline.api.options import OutputOptions
from cutline.datasets.directories import rename_sample
from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.shards.base import INDEX_NAME, SHARD_SUFFIXES, Shard, ShardError
from cutline.datasets.shards.parquet import ParquetShard
from cutline.datasets.shards.sources import open_shards
from cutline.datasets.tables.table import find_cell
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import BytesImage, EncodedImage, FileImage
from cutline.outputs.caption_file import CAPTION_FILE_SUFFIXES
from cutline.outputs.fields import OutputField
from cutline.outputs.result import Caption
from cutline.outputs.resume import RunRecord, check_not_input, check_output_path, translate_os_errors
from cutline.outputs.shards.caption_file import IndexedCaptionFile
from cutline.outputs.shards.copies import check_fill_column, copy_shard
from cutline.outputs.shards.index import ShardIndex, get_shard_fingerprint, open_shard_index
from cutline.progress import escape_control_characters, log_info
from cutline.storage.atomic import write_atomically
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.storage.paths import parse_user_path

WINDOW_LIMITS = 512, 64 * 1024**2
"""The number of samples and of image bytes that are held in memory."""
DISTRIBUTED_WINDOW_LIMITS = 32_768, 8 * 1024**3
"""Ray's workers load the model for each window, so it is larger, and its images are in temporary files."""
_PREVIEW_SAMPLES = 64


@dataclass(frozen=True, slots=True)
class _SpooledImage(EncodedImage):
    """A temporary file, which Ray can transfer. It is not the image's `file`: it has no name and no sidecars."""

    temporary_path: Path

    def open_stream(self) -> BinaryIO:
        return FileImage(self.temporary_path).open_stream()

    def get_size(self) -> int | None:
        return FileImage(self.temporary_path).get_size()


class ShardStream:
    """The shards of a run and its output.

    Attributes:
        preview: The first samples, against which the field names of a template are checked.
    """

    def __init__(self, shards: Sequence[Shard], output: OutputOptions) -> None:
        self.shards, self._output = shards, output
        self._out = None if output.out is None else parse_user_path(output.out)
        self.preview = Dataset(())
        for shard in shards:
            with suppress(ShardError), closing(shard.iter_samples()) as items:
                samples = (item for item in items if isinstance(item, Sample))
                self.preview = Dataset(tuple(replace(s, texts=()) for s in islice(samples, _PREVIEW_SAMPLES)))
            if self.preview.samples:
                break

    @classmethod
    def open(cls, sources: Sequence[object], options: DataOptions, output: OutputOptions) -> ShardStream | None:
        """Return None unless all `sources` are shards. Raises `CutlineError` if `output` does not suit them."""
        if output.write == "alt" or not (shards := open_shards(sources, options)):
            return None
        if output.write:
            raise CutlineError(
                f"{format_parameter('write')} needs image files, but these images are in shards. "
                f"Pass a directory as {format_parameter('out')} to write new shards with the captions."
            )
        stream = cls(shards, output)
        stream._validate_output()
        if stream._out and not stream.writes_shards and not output.overwrite:
            # A Parquet file that was read as an annotation file may have other image names, and resumes as one.
            is_indexed = stream._index_path.exists() or not _has_content(stream._out)
            if not is_indexed and all(isinstance(shard, ParquetShard) for shard in shards):
                return None
        return stream

    def has_examples(self, fields: Sequence[OutputField]) -> bool:
        """Whether an annotator would learn from a column, for which it needs all samples at once."""
        names = [field.name for field in fields if field.is_supervised]
        return any(find_cell(sample.fields, name) is not None for name in names for sample in self.preview.samples)

    @property
    def writes_shards(self) -> bool:
        return self._out is not None and self._out.suffix.lower() not in CAPTION_FILE_SUFFIXES

    @property
    def _is_directory(self) -> bool:
        return self._out is not None and self.writes_shards and not self._out.name.lower().endswith(SHARD_SUFFIXES)

    @property
    def _index_path(self) -> Path:
        out = cast(Path, self._out)
        return out / INDEX_NAME if self._is_directory else out.with_name(f".{out.name}{INDEX_NAME}")

    def get_copy_path(self, shard: Shard) -> Path:
        out = cast(Path, self._out)
        return out / shard.name if self._is_directory else out

    def _validate_output(self) -> None:
        out, fill, first = self._out, self._output.fill, self.shards[0]
        if fill is not None and not self.writes_shards:
            raise CutlineError(
                f"With shards, {format_parameter('fill')} needs a directory as {format_parameter('out')}."
            )
        if not out:
            return
        if not self.writes_shards:
            check_output_path(out, CAPTION_FILE_SUFFIXES)
        elif not self._is_directory:
            if len(self.shards) > 1:
                raise CutlineError(f"{out}: pass a directory as {format_parameter('out')} for several shards.")
            check_output_path(out, (Path(first.name).suffix.lower(),))
        elif not (out.is_dir() or not (out.exists() or out.suffix)) and not str(self._output.out).endswith(("/", "\\")):
            raise CutlineError(f"{out}: the name must end in {', '.join(CAPTION_FILE_SUFFIXES)} or, for a directory, /")
        for shard in self.shards if self.writes_shards else ():
            check_not_input(self.get_copy_path(shard), [shard.file])
            if fill is not None:
                check_fill_column(shard, fill)

    @contextmanager
    def open_writer(
        self,
        settings: Mapping[str, object],
        name_settings: Mapping[str, object],
        fields: Sequence[OutputField],
        is_distributed: bool,
    ) -> Iterator[ShardWriter]:
        """As `CaptionOutput.open_writer`."""
        out, overwrite, fill, file = self._out, self._output.overwrite, self._output.fill, None
        if fill is not None and fields:
            raise CutlineError(f"With shards, {format_parameter('fill')} writes only captions. Omit it to add fields.")
        with ExitStack() as stack:
            if out and self.writes_shards:
                # The directory accepts any further shards, so their location is not among its settings.
                output_settings = {**settings, **name_settings, "pictures": None, "fill": fill}
                index = self._open_copies(stack, output_settings)
            else:
                index = stack.enter_context(open_shard_index(self._index_path if out else None))
                index.use_temporary_captions()
                if out:
                    file = IndexedCaptionFile(out, {**settings, **name_settings}, overwrite, fields)
                    stack.enter_context(file.resume_into(index))
                    if overwrite or not _has_content(out):
                        index.clear()
                for shard in self.shards:
                    index.add_shard(shard)
            yield ShardWriter(compute_cache_key(settings), file, self, index, fill, fields, is_distributed)

    def _open_copies(self, stack: ExitStack, settings: Mapping[str, object]) -> ShardIndex:
        overwrite, record = self._output.overwrite, RunRecord(cast(Path, self._out), settings, self._index_path)
        with translate_os_errors(self._index_path.parent):
            self._index_path.parent.mkdir(exist_ok=True)
            stack.enter_context(record.acquire_lock(overwrite, lambda: None))
            if overwrite or not _has_content(self._index_path):
                self._index_path.unlink(missing_ok=True)
                record.write_settings()
        index = stack.enter_context(open_shard_index(self._index_path))
        for shard in self.shards:
            if index.add_shard(shard) and not overwrite and (path := self.get_copy_path(shard)).exists():
                raise CutlineError(
                    f"{path} exists, and there is no record that Cutline wrote it. "
                    f"Choose another output, or pass {format_parameter('overwrite', True)} to replace it."
                )
        index.add_captions(())
        return index


class ShardWriter(CaptionWriter):
    """Keeps its state in a `ShardIndex`, so memory does not grow with the number of samples."""

    def __init__(
        self,
        settings_digest: str,
        file: IndexedCaptionFile | None,
        stream: ShardStream,
        index: ShardIndex,
        fill: str | None,
        fields: Sequence[OutputField],
        is_distributed: bool,
    ) -> None:
        super().__init__(settings_digest, file)
        self._stream, self._index, self._fill, self._fields = stream, index, fill, fields
        self._is_distributed = is_distributed
        self._read_shards: list[tuple[Shard, str | None]] = []
        """The shards that await their last window, each with its fingerprint unless a record was unreadable."""
        self._copy_paths: dict[str, Path] = {}
        self._kept_count = self._written_count = 0

    @property
    def kept_count(self) -> int:
        return self._kept_count

    def iter_pending_samples(self, samples: Sequence[Sample]) -> Generator[list[Sample]]:
        """`samples`, the preview, is not used."""
        max_count, max_bytes = DISTRIBUTED_WINDOW_LIMITS if self._is_distributed else WINDOW_LIMITS
        with closing(self._iter_uncaptioned_samples()) as items:
            is_exhausted = False
            while not is_exhausted:
                with ExitStack() as stack:
                    window, byte_count, spool_directory = dict[str, Sample](), 0, None
                    for shard, sample in items:
                        if sample.name in window:  # The same image in another row
                            continue
                        content = cast(BytesImage, sample.image).content
                        if self._is_distributed:
                            spool_directory = spool_directory or _create_spool_directory(stack)
                            sample = replace(sample, image=_spool_image(spool_directory, len(window), content))
                        if self._stream.writes_shards:
                            self._copy_paths[sample.name] = self._stream.get_copy_path(shard)
                        window[sample.name], byte_count = sample, byte_count + len(content)
                        if len(window) >= max_count or byte_count >= max_bytes:
                            break
                    else:
                        is_exhausted = True
                    if pending_samples := apply_corrections(list(window.values())):
                        yield pending_samples
                    pending_samples.clear()  # The caller's reference would keep two windows in memory.
                    self._copy_paths.clear()
                self._finish_shards()
        if self.up_to_date_count:
            log_info(f"{self.up_to_date_count:,} images were done already.")
        if self._fill is not None and (count := self._written_count):
            log_info(f"Filled {self._fill!r} in {count:,} sample{'s' * (count != 1)}.")

    def _iter_uncaptioned_samples(self) -> Generator[tuple[Shard, Sample]]:
        for number, shard in enumerate(shards := self._stream.shards, 1):
            fingerprint: str | None = get_shard_fingerprint(shard)
            has_output = not self._stream.writes_shards or self._stream.get_copy_path(shard).exists()
            if has_output and (count := self._index.get_finished_count(shard, cast(str, fingerprint))) is not None:
                self.up_to_date_count += count
                continue
            if len(shards) > 1:
                log_info(f"Shard {number:,} of {len(shards):,}: {escape_control_characters(shard.name)}")
            self._index.set_processed(shard, None)
            try:
                has_images = False
                for position, item in enumerate(shard.iter_samples()):
                    has_images = has_images or item is not None
                    if isinstance(item, Problem):
                        self.input_problems.append(item)
                        fingerprint = None
                    elif item and (sample := self._register_sample(shard, position, item)):
                        yield shard, sample
                if not has_images:
                    raise ShardError(shard.file, "holds no images")
            except ShardError as error:
                self.input_problems.append(error.problem)
            else:
                self._read_shards.append((shard, fingerprint))

    def _register_sample(self, shard: Shard, position: int, sample: Sample) -> Sample | None:
        """Return `sample` under its unique name if it needs a caption."""
        if self._fill is not None and sample.fields.get(self._fill, "").strip():
            self._index.remove_sample(shard, position)  # The text may have been added since an earlier run.
            self._kept_count += 1
            return None
        name = self._index.add_sample(shard, position, sample.name, sample.image.compute_content_key())
        if self._index.has_caption(name):
            self.up_to_date_count += 1
            return None
        return replace(rename_sample(sample, name), texts=(), text_file=None)

    def _finish_shards(self) -> None:
        for shard, fingerprint in self._read_shards:
            if self._stream.writes_shards:
                path, get_row = self._stream.get_copy_path(shard), partial(self._index.get_caption, shard)
                with translate_os_errors(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with write_atomically(path) as temporary_path:
                        copy_shard(shard, temporary_path, get_row, self._fill, self._fields)
                log_info(f"Wrote {escape_control_characters(str(path))}.")
            self._index.set_processed(shard, fingerprint)
        self._read_shards.clear()

    def _get_output_path(self, sample: Sample) -> Path | None:
        return self._copy_paths.get(sample.name) or super()._get_output_path(sample)

    def write(self, rows: Sequence[tuple[Sample, Caption]], template: CaptionTemplate = NO_TEMPLATE) -> list[Caption]:
        captions, stores_rows = super().write(rows, template), self._stream.writes_shards
        self._index.add_captions((row.image, row.to_json() if stores_rows else None) for row in captions)
        self._written_count += len(captions)
        return captions


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _create_spool_directory(stack: ExitStack) -> Path:
    """It is in the cache because the system's temporary directory may be in memory."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=get_cache_directory("spool"))))


def _spool_image(directory: Path, number: int, content: bytes) -> _SpooledImage:
    with translate_os_errors(path := directory / str(number)):
        path.write_bytes(content)
    return _SpooledImage(path)
