"""The writers of `caption`, which decide which images need a caption and which existing texts may be replaced."""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import compress, starmap
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.annotations.authorship import apply_correction
from cutline.annotations.corrections import find_corrections
from cutline.annotations.drafts import (
    ACCEPTED,
    Draft,
    GeneratedText,
    complete_manifests,
    copy_manifest_entries,
    find_drafts,
    insert_drafts,
)
from cutline.annotations.field_values import find_field_corrections, find_field_drafts, qualify_text
from cutline.annotations.image_keys import cache_image_keys, compute_pixel_key, find_changed_images
from cutline.api.caption.template import CaptionTemplate
from cutline.api.options import OutputOptions
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source
from cutline.datasets.sample import Sample
from cutline.datasets.tables.layouts import read_table
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import is_clip_name, is_image_name, try_compute_content_key
from cutline.media.remote.files import parse_user_file
from cutline.outputs.caption_file import CAPTION_FILE_SUFFIXES, CaptionFile
from cutline.outputs.destination import Destination, MultiFieldDestination, WriteTarget
from cutline.outputs.fields import OutputField
from cutline.outputs.fill.column import resolve_fill_column
from cutline.outputs.fill.field_column import FieldTarget
from cutline.outputs.photo_metadata import PhotoMetadata
from cutline.outputs.result import Caption
from cutline.outputs.resume import check_not_input, check_output_path
from cutline.outputs.webvtt import WebVttFile
from cutline.progress import log_info
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import is_url, parse_user_path

if TYPE_CHECKING:
    from cutline.datasets.sites.site import Site
    from cutline.outputs.alt_text import AltTexts
    from cutline.outputs.fill.table import FilledTable

WRITE_MODES = ("txt", "xmp", "embed", "lightroom")
NO_TEMPLATE = CaptionTemplate()


class CaptionWriter:
    """Writes to a caption file, if there is one. Each text is recorded as a draft before it is written."""

    def __init__(self, settings_digest: str, file: CaptionFile | None = None) -> None:
        self._settings_digest, self._file = settings_digest, file
        self._start_time = time.time()
        self.up_to_date_count = 0
        """The number of images that an earlier run captioned with the same settings."""
        self.human_captioned_samples: list[Sample] = []
        """The samples that are skipped because they have a human caption."""
        self.field_only_samples: list[Sample] = []
        """The samples that need no caption, but whose fields may have to be written."""
        self.problems: list[Problem] = []
        self.input_problems: list[Problem] = []
        """The inputs that could not be read, for a writer that reads them as a stream."""

    @property
    def kept_count(self) -> int:
        return len(self.human_captioned_samples)

    @property
    def diff(self) -> str:
        """The changes of a dry run, once the writer is closed."""
        return ""

    def iter_pending_samples(self, samples: Sequence[Sample]) -> Generator[list[Sample]]:
        """Yield the samples that need a caption, in windows. Each must be written before the next is requested."""
        pending_samples = self.get_pending_samples(samples)
        if self.up_to_date_count:
            log_info(f"{self.up_to_date_count:,} of these {len(samples):,} images are done already.")
        yield pending_samples

    def get_pending_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples that have no row yet, or whose row is a draft for an image that has changed."""
        if not (file := self._file):
            return list(samples)
        stored_samples = [
            replace(s, texts=texts, text_file=file.path) for s in samples if (texts := file.stored_captions.get(s.name))
        ]
        drafts = find_drafts(stored_samples)
        self._complete_manifests(stored_samples, drafts, [file.path] * len(stored_samples))
        file.discard({stored_samples[index].name for index in _find_stale_indices(stored_samples, drafts)})
        pending = [sample for sample in samples if sample.name not in file.stored_captions]
        self.up_to_date_count = len(samples) - len(pending)
        return pending

    def write(self, rows: Sequence[tuple[Sample, Caption]], template: CaptionTemplate = NO_TEMPLATE) -> list[Caption]:
        """Return the rows with `template` applied. A row without an `image_key` is human text and is not recorded."""
        rows = [(sample, template.format_caption(sample, row)) for sample, row in rows]
        formatted_rows = [row for _, row in rows]
        self._record_drafts(
            [
                self._create_generated_text(sample, row, row.caption, self._get_output_path(sample))
                for sample, row in rows
                if row.image_key
            ]
        )
        if self._file:
            self._record_field_drafts(
                (sample, row, field, field.encode_csv(value), self._file.path)
                for sample, row in rows
                for field, value in row.annotations.items()
                if field.has_column and not field.detail_of
            )
            self._file.write(formatted_rows)
        return formatted_rows

    def write_fields(self, rows: Sequence[tuple[Sample, Caption]]) -> None:
        """Write the fields of `rows` without their captions, if the destination can hold them separately."""

    def _get_output_path(self, sample: Sample) -> Path | None:
        return self._file.path if self._file else None

    def _record_field_drafts(
        self, cells: Iterable[tuple[Sample, Caption, OutputField, str, Path]], as_captions: bool = False
    ) -> None:
        get_image_key = cache(lambda image: key if isinstance(key := try_compute_content_key(image), str) else "")
        insert_drafts(
            [
                GeneratedText(
                    sample,
                    text if as_captions else qualify_text(field.name, text),
                    file,
                    Draft(self._settings_digest, 1.0, row.image_key or get_image_key(sample.image)),
                )
                for sample, row, field, text, file in cells
                if text and field not in row.human_fields
            ]
        )

    def _create_generated_text(self, sample: Sample, row: Caption, text: str, file: Path | None) -> GeneratedText:
        draft = Draft(ACCEPTED if sample.accepted_caption else self._settings_digest, row.confidence, row.image_key)
        return GeneratedText(sample, text, file, draft)

    def _record_drafts(self, texts: Sequence[GeneratedText]) -> None:
        insert_drafts(texts)
        cache_image_keys(((text.sample.image, text.draft.image_key) for text in texts if text.file), self._start_time)

    def _complete_manifests(
        self, samples: Sequence[Sample], drafts: Sequence[Mapping[str, Draft]], files: list[Path]
    ) -> None:
        complete_manifests(
            GeneratedText(replace(sample, texts=()), text, file, draft)
            for sample, sample_drafts, file in zip(samples, drafts, files, strict=True)
            for text, draft in sample_drafts.items()
        )


class _InPlaceWriter(CaptionWriter):
    """Writes to sidecars, embedded metadata or table cells, which may already hold text."""

    def __init__(
        self, settings_digest: str, destination: Destination, overwrite: bool, writes_xmp_fields: bool = False
    ) -> None:
        super().__init__(settings_digest)
        self._writes_xmp_fields = writes_xmp_fields
        self._destination, self._overwrite, self.problems = destination, overwrite, destination.problems
        self._writable_targets: dict[str, list[WriteTarget]] = {}
        self._targets: dict[str, list[WriteTarget]] = {}

    def get_pending_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        targets, pending, up_to_date_names = self._destination.find_targets(samples), dict[str, Sample](), set()
        existing_samples = list(map(_get_existing_sample, targets))
        corrections = find_corrections([sample.image for sample in existing_samples])
        all_drafts = find_drafts(existing_samples)
        self._complete_manifests(existing_samples, all_drafts, [target.file for target in targets])
        # Only these would be skipped, so only their images need to be compared.
        resumable_drafts = [
            d if {draft.settings for draft in d.values()} == {self._settings_digest} else {} for d in all_drafts
        ]
        stale_indices = set() if self._overwrite else _find_stale_indices(existing_samples, resumable_drafts)
        protected_names, current_draft_names = set(), set()
        for index, target in enumerate(targets):
            self._targets.setdefault(target.sample.name, []).append(target)
            drafts = all_drafts[index]
            corrected = apply_correction(existing_samples[index], drafts, corrections[index])
            name = corrected.name
            if corrected.accepted_caption:
                # A draft that was accepted unchanged is rewritten to remove its draft provenance.
                is_up_to_date = set(target.texts) == set(
                    self._destination.get_stored_variants(corrected.accepted_caption)
                )
                is_up_to_date = is_up_to_date and all(d.settings == ACCEPTED for d in drafts.values())
            else:
                is_up_to_date = not corrected.texts and bool(resumable_drafts[index]) and index not in stale_indices
            if is_up_to_date and target.is_complete and not self._overwrite:
                up_to_date_names.add(name)
                if not corrected.accepted_caption:
                    current_draft_names.add(name)
            elif self._overwrite or not set(corrected.texts) - {corrected.accepted_caption}:
                self._writable_targets.setdefault(name, []).append(target)
                pending.setdefault(name, replace(target.sample, accepted_caption=corrected.accepted_caption))
            else:
                protected_names.add(name)
                if corrected.drafts and isinstance(self._destination, MultiFieldDestination):
                    self._destination.replace_drafts(target, corrected.drafts, corrected.texts[0])
        self.up_to_date_count = len(up_to_date_names - pending.keys())
        skipped_samples = [targets[0].sample for name, targets in self._targets.items() if name not in pending]
        self.human_captioned_samples = [
            sample
            for sample in skipped_samples
            if sample.name in protected_names and sample.name not in up_to_date_names
        ]
        if self._writes_xmp_fields:
            # A current draft has its fields. Writing them again would restore keywords that a user deleted.
            field_corrections = find_field_corrections([sample.image for sample in skipped_samples])
            self.field_only_samples = [
                sample
                for sample, is_corrected in zip(skipped_samples, field_corrections, strict=True)
                if is_corrected or sample.name not in current_draft_names
            ]
        return list(pending.values())

    def write_fields(self, rows: Sequence[tuple[Sample, Caption]]) -> None:
        self._destination.write(
            [
                (target, replace(row, caption=""))
                for sample, row in rows
                if self._writes_xmp_fields and row.encode_xmp()
                for target in self._targets[sample.name]
            ]
        )

    def write(self, rows: Sequence[tuple[Sample, Caption]], template: CaptionTemplate = NO_TEMPLATE) -> list[Caption]:
        formatted_rows, writes = list(starmap(template.format_caption, rows)), []
        for (sample, row), formatted_row in zip(rows, formatted_rows, strict=True):
            for target in self._writable_targets[sample.name]:
                target_sample = replace(sample, fields=target.sample.fields)  # Table rows may share an image.
                caption = (
                    formatted_row
                    if target.sample.fields == sample.fields
                    else template.format_caption(target_sample, row)
                )
                if is_image_name(target.file.name):  # Embedding changes the content key.
                    caption = replace(caption, image_key=compute_pixel_key(sample.image))
                settings_digest = None if sample.accepted_caption else self._settings_digest
                writes.append((sample, target._replace(settings_digest=settings_digest), caption))
        self._record_drafts(
            [
                self._create_generated_text(sample, row, text, target.file)
                for sample, target, row in writes
                for text in self._destination.get_stored_variants(row.caption)
            ]
        )
        self._destination.write([(target, row) for _, target, row in writes])
        return formatted_rows


class _TableWriter(_InPlaceWriter):
    """Also fills the cells of fields that are empty, hold a draft, or hold a value that a correction replaced."""

    def __init__(self, settings_digest: str, table: FilledTable) -> None:
        super().__init__(settings_digest, table, overwrite=False)
        self._table = table
        self._field_targets: dict[str, list[tuple[FieldTarget, str | None]]] = {}
        """For a cell with a human value, the second item is the correction that may replace it."""

    def get_pending_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        pending = super().get_pending_samples(samples)
        targets = self._table.find_field_targets(samples)
        drafts = find_field_drafts([target.cell for target in targets])
        all_corrections = find_field_corrections([sample.image for sample in samples]) if targets else []
        corrections = dict(zip((sample.name for sample in samples), all_corrections, strict=False))
        for target, draft in zip(targets, drafts, strict=True):
            sample, name, text, _ = target.cell
            correction = corrections[sample.name].get(name)
            if draft or not text:
                self._field_targets.setdefault(sample.name, []).append((target, None))
            elif correction and correction.overrides(text):
                self._field_targets.setdefault(sample.name, []).append((target, correction.text))
            elif target.is_caption_column:
                raise CutlineError(
                    f"The column {name!r} holds the table's captions, so it cannot take the field of that name. "
                    f"Rename it, or name the column of the captions with {format_parameter('text_column')}."
                )
        field_only_names = self._field_targets.keys() - {sample.name for sample in pending}
        self.field_only_samples = [sample for sample in samples if sample.name in field_only_names]
        return pending

    def write(self, rows: Sequence[tuple[Sample, Caption]], template: CaptionTemplate = NO_TEMPLATE) -> list[Caption]:
        self.write_fields(rows)
        return super().write(rows, template)

    def write_fields(self, rows: Sequence[tuple[Sample, Caption]]) -> None:
        changes = self._table.prepare_fields(
            (target, row)
            for sample, row in rows
            for target, correction in self._field_targets.get(sample.name, ())
            if correction is None or row.annotations.get(target.field) == target.field.decode_cell(correction)
        )
        cells = [(target.cell.sample, row, target.field, text, target.file) for target, row, _, text, _ in changes]
        self._record_field_drafts(cells)
        if not self._table.fills_captions:  # If the copy has no other texts, its column `text` is read as captions.
            caption_cells = compress(cells, (change.target.is_caption_column for change in changes))
            self._record_field_drafts(caption_cells, as_captions=True)
        self._table.write_fields(changes)


class _DryRunWriter(_InPlaceWriter):
    """Records no draft, because no text is written."""

    def __init__(self, settings_digest: str, destination: AltTexts, overwrite: bool) -> None:
        super().__init__(settings_digest, destination, overwrite)
        self._alt_texts = destination

    @property
    def diff(self) -> str:
        return self._alt_texts.diff

    def _record_drafts(self, texts: Sequence[GeneratedText]) -> None:
        return

    def _complete_manifests(
        self, samples: Sequence[Sample], drafts: Sequence[Mapping[str, Draft]], files: list[Path]
    ) -> None:
        return


class CaptionOutput(OutputOptions):
    """Validates the output options and opens the output that they name."""

    @property
    def is_in_place(self) -> bool:
        """Whether the destination may already hold texts. Its writer then looks up the corrections itself."""
        return bool(self.write) or self.fill is not None

    @property
    def writes_cues(self) -> bool:
        return self.out is not None and self.fill is None and str(self.out).lower().endswith(".vtt")

    def validate(self) -> None:
        if not 0 <= self.min_confidence <= 1:
            raise CutlineError(f"{format_parameter('min_confidence')} must be from 0 to 1.")
        if self.write is not None and self.write not in (modes := (*WRITE_MODES, "alt")):
            raise CutlineError(f"{format_parameter('write')} takes {', '.join(modes)}, not {self.write!r}.")
        if self.dry_run and self.write != "alt":
            raise CutlineError(f"{format_parameter('dry_run')} works only with {format_parameter('write', 'alt')}.")
        if self.write and (self.out is not None or self.fill is not None):
            raise CutlineError(f"Choose either {format_parameter('write')} or {format_parameter('out')}.")

    def validate_sources(self, sources: Sequence[Source], options: DataOptions) -> None:
        """For sources that are not read as a stream of shards."""
        if self.fill is not None and not (
            self.out is not None and len(sources) == 1 and isinstance(sources[0], str | os.PathLike)
        ):
            raise CutlineError(
                f"{format_parameter('fill')} needs one table, and {format_parameter('out')} for its copy."
            )
        if self.fill is not None and is_url(sources[0]):
            raise CutlineError(
                f"{format_parameter('fill')} needs the table on a disk. Copy it there; "
                f"{format_parameter('images')} may still be a URL."
            )
        if self.write and sources and not any(isinstance(source, str | os.PathLike) for source in sources):
            raise CutlineError(
                f"{format_parameter('write')} needs image files, but the images were passed in memory. "
                f"Pass their paths, or use {format_parameter('out')}."
            )
        if self.writes_cues and not (
            len(sources) == 1 and isinstance(clip := sources[0], str | os.PathLike) and is_clip_name(os.fspath(clip))
        ):
            raise CutlineError(
                f"{format_parameter('out', str(self.out))} describes the scenes of one clip. Pass one video or GIF."
            )
        if self.out is not None:
            check_not_input(out := parse_user_path(self.out), sources)
            if self.fill is None:
                check_output_path(out, (*CAPTION_FILE_SUFFIXES, ".vtt"))
        if self.fill is not None and options.download and (table := parse_user_path(str(sources[0]))).is_file():
            resolve_fill_column(read_table(table, options), self.fill)  # Fail before the images are downloaded.

    def read_site(self, sources: Sequence[Source], options: DataOptions) -> Site:
        """Read the pages for `write="alt"`, and download the images whose alt text may be written."""
        from cutline.datasets.sites.site import download_site_images, read_site
        from cutline.outputs.alt_text import find_draft_uses

        site = read_site(sources, options.download)
        if not (site.page_count or site.problems):
            raise CutlineError(f"found no HTML or Markdown files in {', '.join(map(str, sources))}")
        remote_uses = [use for use in site.uses if use.download_url and use.element.alt != ""]
        if not self.overwrite:
            remote_uses = [*(use for use in remote_uses if not use.element.alt), *find_draft_uses(remote_uses)]
        return download_site_images(site, {str(use.download_url) for use in remote_uses}) if remote_uses else site

    def create_template(self, fields: Sequence[OutputField]) -> CaptionTemplate:
        names = [field.name for field in fields if field.has_column]
        return CaptionTemplate(None, self.template, self.max_chars, names, appends_tags=self.write == "txt")

    @contextmanager
    def open_writer(
        self,
        sources: Sequence[Source],
        options: DataOptions,
        settings: Mapping[str, object],
        name_settings: Mapping[str, object],
        fields: Sequence[OutputField] = (),
        caption_settings: Mapping[str, object] | None = None,
        site: Site | None = None,
    ) -> Iterator[CaptionWriter]:
        """`settings` determine the output. `name_settings` determine which image each name in a file refers to.

        `caption_settings` are those that determine the captions. A table's drafts stay current while they are equal.
        """
        settings_digest = compute_cache_key(settings)
        if site:
            from cutline.outputs.alt_text import AltTexts

            with AltTexts(site, self.dry_run) as alt_texts:
                yield (_DryRunWriter if self.dry_run else _InPlaceWriter)(settings_digest, alt_texts, self.overwrite)
        elif self.write:
            with _create_destination(self.write) as destination:
                writes_xmp_fields = isinstance(destination, PhotoMetadata) and any(f.xmp_property for f in fields)
                yield _InPlaceWriter(settings_digest, destination, self.overwrite, writes_xmp_fields)
        elif self.out is None:
            yield CaptionWriter(settings_digest)
        elif self.writes_cues:
            from cutline.api.caption.scenes import SceneWriter  # That module imports this one.

            # The locations in `name_settings` do not distinguish the clips of one directory, but their content does.
            clip_key = str(try_compute_content_key(parse_user_file(str(sources[0]))))
            settings = {**settings, **name_settings, "pictures": [clip_key]}
            with WebVttFile(parse_user_path(self.out), settings, self.overwrite) as cue_file:
                yield SceneWriter(cue_file)
        elif self.fill is None:
            with CaptionFile(parse_user_path(self.out), {**settings, **name_settings}, self.overwrite, fields) as file:
                yield CaptionWriter(settings_digest, file)
        else:
            from cutline.outputs.fill.table import FilledTable

            table, out = parse_user_path(str(sources[0])), parse_user_path(self.out)
            with FilledTable(table, self.fill, out, options, settings, self.overwrite, fields) as destination:
                copy_manifest_entries(table, out)
                # `self.overwrite` applies to the output file, not to the human captions in its cells.
                yield _TableWriter(compute_cache_key(caption_settings or settings), destination)


def _find_stale_indices(samples: Sequence[Sample], drafts: Sequence[Mapping[str, Draft]]) -> set[int]:
    """Find the samples whose texts are all drafts, at least one of them for an image that has changed since."""
    candidates = [
        (index, (sample.image, key))
        for index, (sample, sample_drafts) in enumerate(zip(samples, drafts, strict=True))
        if all(text in sample_drafts and sample_drafts[text].settings != ACCEPTED for text in sample.texts)
        for key in {draft.image_key for draft in sample_drafts.values()}
    ]
    return {index for index, _ in compress(candidates, find_changed_images([image for _, image in candidates]))}


def _get_existing_sample(target: WriteTarget) -> Sample:
    """Return the sample with the target's current texts. An unwritten table copy has those of its source."""
    file = target.text_file or (target.file if target.texts and target.file.exists() else target.sample.text_file)
    return replace(target.sample, texts=target.texts, text_file=file, accepted_caption=None)


def _create_destination(write_mode: str) -> Destination:
    from cutline.outputs.embed import EmbeddedMetadata, LightroomMetadata
    from cutline.outputs.file_destination import TextSidecars
    from cutline.outputs.sidecar import XmpSidecars

    factories: dict[str, Callable[[], Destination]]
    factories = {"txt": TextSidecars, "xmp": XmpSidecars, "embed": EmbeddedMetadata, "lightroom": LightroomMetadata}
    return factories[write_mode]()
