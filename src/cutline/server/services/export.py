"""Exports reviewed captions in the output formats of `caption`."""

import codecs
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from cutline.annotators.human_values import attach_annotations
from cutline.api.caption.writers import WRITE_MODES, CaptionOutput
from cutline.datasets.tables.columns import infer_column_roles
from cutline.datasets.tables.layouts import read_table
from cutline.errors import CutlineError, Problem
from cutline.media.images import PictureError, compute_content_key
from cutline.media.text_files import decode_with_encoding
from cutline.outputs.fields import OutputField
from cutline.outputs.fill.table import FILLABLE_SUFFIXES
from cutline.outputs.result import Caption
from cutline.server.services.catalog import Catalog, CatalogEntry

type ExportFormat = Literal["csv", "jsonl", "json", "table", "txt", "xmp", "embed"]


@dataclass(frozen=True)
class ExportResult:
    written_count: int
    annotated_count: int
    """Images whose fields were exported."""
    unchanged_count: int
    """Write targets that already had their caption."""
    kept_count: int
    """Write targets whose human caption was not overwritten."""
    problems: list[Problem]
    file: tuple[str, bytes] | None
    """The download's name and content; None for sidecars and embedded metadata."""


def list_fill_columns(catalog: Catalog) -> tuple[list[str], str | None]:
    """Return the columns that the format `table` can fill, and the default one, if any holds captions or alt texts."""
    if not (catalog.is_table and catalog.path.suffix.lower() in FILLABLE_SUFFIXES):
        return [], None
    table = read_table(catalog.path, catalog.options)
    roles = infer_column_roles(table, catalog.options, require_texts=False)
    if not (roles.texts or roles.shop):
        with suppress(CutlineError):
            roles = infer_column_roles(table, catalog.options, require_texts=True)
    caption_columns = [*roles.texts, *roles.labels, *(roles.shop.importable_labels if roles.shop else ())]
    columns = [column for column in dict.fromkeys([*table.columns, *caption_columns]) if column not in roles.images]
    return columns, next(iter(caption_columns), None)


def export_captions(
    catalog: Catalog,
    format: ExportFormat,
    column: str | None,
    include_drafts: bool,
    model_label: str,
    fields: Sequence[OutputField] = (),
) -> ExportResult:
    """Write the accepted captions and, with `include_drafts`, the unreviewed ones, which are recorded as drafts.

    csv, jsonl and json also contain the data's human captions. `table` is a copy of the table with `column` filled.
    An exported caption comes with all `fields`. Of other images, only corrected fields are written unless
    `include_drafts` is set.
    """
    if format == "table" and not (catalog.is_table and column):
        raise CutlineError("The format `table` requires a served table and a `column`.")
    is_caption_file = format not in ("table", *WRITE_MODES)
    states = {"accepted", *["written"] * is_caption_file, *["draft"] * include_drafts}
    holds_fields_alone = format not in ("json", "txt")
    entries = {
        entry.sample.name: entry
        for entry in catalog.get_loaded_entries()
        if entry.state in states
        or entry.is_restored
        or (holds_fields_alone and (entry.has_field_corrections or (include_drafts and entry.computed_fields)))
    }
    if not entries:
        raise CutlineError("There is nothing to export yet. Accept some captions, or include the drafts.")
    suffix = catalog.path.suffix if format == "table" else f".{format}"
    with tempfile.TemporaryDirectory() as directory:
        output_path, rows, problems = Path(directory, f"{catalog.path.stem}-captions{suffix}"), [], []
        output = (
            CaptionOutput(write=format)
            if format in WRITE_MODES
            else CaptionOutput(out=output_path, fill=None if is_caption_file else column)
        )
        settings, field_rows = {"reviewed with": model_label}, []

        def add_fields(row: Caption) -> Caption:
            entry = entries[row.image]
            if fields and entry.computed_fields is None:
                problems.append(Problem("unwritten-fields", row.image, "its fields have not been computed yet"))
            return attach_annotations(
                row,
                (entry.computed_fields or {}) if include_drafts or entry.state in states else {},
                entry.human_inputs,
            )

        with output.open_writer([catalog.path], catalog.options, settings, {}, fields) as writer:
            uncaptioned_samples = []
            for sample in writer.get_pending_samples([entry.human_sample for entry in entries.values()]):
                entry = entries[sample.name]
                if not (sample.accepted_caption or entry.state in states):
                    uncaptioned_samples.append(sample)  # A restored text is written only where its correction was.
                    continue
                try:
                    row = _build_caption(catalog, entry, sample.accepted_caption, is_caption_file)
                    rows.append((sample, add_fields(row)))
                except PictureError as error:
                    problems.append(Problem("unreadable-picture", sample.name, str(error)))
            for sample in (*uncaptioned_samples, *writer.field_only_samples):
                if (row := add_fields(Caption(sample.name, "", 0.0, sample.id))).annotations:
                    field_rows.append((sample, row))
            writer.write([*rows, *field_rows] if is_caption_file else rows, output.create_template(fields))
            writer.write_fields(field_rows)
        if is_caption_file and not (rows or field_rows):
            raise CutlineError(f"None of the images could be read. {problems[0]}")
        failed_names = {problem.where for problem in writer.problems}
        written_count = len({row.image for _, row in rows} - failed_names)
        annotated_count = len({row.image for _, row in (*rows, *field_rows) if row.annotations} - failed_names)
        file = None if format in WRITE_MODES else (output_path.name, _read_download(output_path))
    counts = written_count, annotated_count, writer.up_to_date_count, len(writer.human_captioned_samples)
    return ExportResult(*counts, [*problems, *writer.problems], file)


def _read_download(path: Path) -> bytes:
    """Excel reads a CSV file in the system's code page unless it starts with a byte-order mark."""
    content = path.read_bytes()
    if (
        path.suffix.lower() in (".csv", ".tsv")
        and not content.isascii()
        and decode_with_encoding(content)[1] == "utf-8"
    ):
        return codecs.BOM_UTF8 + content.removeprefix(codecs.BOM_UTF8)
    return content


def _build_caption(
    catalog: Catalog, entry: CatalogEntry, accepted_caption: str | None, is_caption_file: bool
) -> Caption:
    confidence = 1.0 if entry.confidence is None else entry.confidence
    caption = Caption(entry.sample.name, accepted_caption or entry.text, confidence, entry.sample.id)
    if is_caption_file and entry.human_sample.texts:  # Only drafts are recorded, so no image key is needed.
        return caption
    if entry.draft and entry.draft.caption == caption.caption:
        caption = replace(caption, language=entry.draft.language)
    image = catalog.get_image(entry)
    return replace(caption, image_key=entry.draft.image_key if entry.draft else compute_content_key(image))
