"""Converts an annotation file to samples by locating its images and joining the rows of each."""

from collections.abc import Iterator
from itertools import compress, count
from pathlib import Path

from cutline.datasets.options import DataOptions
from cutline.datasets.sample import Dataset, PackedImage, Sample, pack_image, unpack_image
from cutline.datasets.splits import SPLIT_NAMES
from cutline.datasets.tables.columns import ColumnRoles, infer_column_roles
from cutline.datasets.tables.layouts import read_table
from cutline.datasets.tables.lists import parse_list_literal
from cutline.datasets.tables.products import ProductIndex
from cutline.datasets.tables.references import (
    ImageReference,
    ResolvedReference,
    get_reference_fields,
    resolve_references,
)
from cutline.datasets.tables.shops import split_column_name
from cutline.datasets.tables.table import Table, normalize_column_name
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import ImageSource
from cutline.media.remote.files import File
from cutline.media.text_files import extract_texts, format_cell
from cutline.media.urls import is_http_url
from cutline.progress import log_info

_VARIANT_WORDS = frozenset(("sku", "size", "variant", "ean", "gtin", "barcode"))


def read_annotations(path: File, options: DataOptions, require_texts: bool) -> Dataset:
    table = read_table(path, options)
    if not table.rows:
        raise CutlineError(f"{path}: holds no rows")
    columns = infer_column_roles(table, options, require_texts)
    products, unresolved = ProductIndex(table, columns), []
    entries: dict[tuple[PackedImage, int | str | None], list[ImageReference]] = {}
    has_image = bytearray(len(table.rows))
    for entry in resolve_references(table, columns, options):
        references = entries.setdefault((pack_image(entry.image), entry.reference.id), [])
        if not (references or entry.is_found):
            unresolved.append(entry)
        references.append(entry.reference)
        has_image[entry.reference.row_index] = True
    problems = list(_find_rows_without_image(table, columns, products, has_image))
    failures = _download_missing_images(unresolved, options)
    unresolved_references = {entry.reference for entry in unresolved}
    builder = _SampleBuilder(table, columns, products, problems if require_texts else [])
    samples = []
    for key in list(entries):
        references = entries.pop(key)  # Frees memory as the samples are built.
        if (first := references[0]).name in failures and first in unresolved_references:
            location = f"{path.name}, row {table.rows[first.row_index][0]}"
            reason, hint = failures[first.name]
            problems.append(Problem("missing-picture", first.name, f"{reason} ({location}); {hint}"))
        samples.append(builder.build_sample(unpack_image(key[0]), references))
    return Dataset(tuple(samples), tuple(problems))


def _find_rows_without_image(
    table: Table, columns: ColumnRoles, products: ProductIndex, has_image: bytearray
) -> Iterator[Problem]:
    """Variant rows need no image, and in a shop export a product without one is only logged."""
    keys_with_image = {product.key for product in map(products.get_product, compress(count(), has_image)) if product}
    keys_without_image = set()
    for index, (number, row) in enumerate(table.rows):
        product = products.get_product(index)
        if has_image[index] or not any(row.values()) or (product and product.key in keys_with_image):
            continue
        if not columns.shop:
            yield Problem("no-picture", f"{table.path}, row {number}", f"column {columns.images[0]!r} is empty")
        elif product:
            keys_without_image.add(product.key)
    if product_count := len(keys_without_image):
        log_info(f"{table.path}: {product_count:,} of its products {'has' if product_count == 1 else 'have'} no image")


def _download_missing_images(unresolved: list[ResolvedReference], options: DataOptions) -> dict[str, tuple[str, str]]:
    """Download the URLs if `options.download` is set. Return a reason and a hint for each image still missing."""
    failures, paths = {}, {}
    for reference, image, _ in unresolved:
        if "://" not in reference.name:
            failures[reference.name] = "image not found", f"{format_parameter('images')} sets the image directory"
        elif not is_http_url(reference.name):
            failures[reference.name] = "image not found", "only http and https URLs can be downloaded"
        elif options.download and isinstance(image, Path):
            paths[reference.name] = image
        else:
            failures[reference.name] = "image not downloaded", f"{format_parameter('download')} fetches it"
    if paths:
        from cutline.media.downloads import download_images

        failures |= {name: ("download failed", reason) for name, reason in download_images(paths).items()}
    return failures


class _SampleBuilder:
    """Joins the rows that refer to one image."""

    def __init__(self, table: Table, columns: ColumnRoles, products: ProductIndex, problems: list[Problem]) -> None:
        self._table, self._columns, self._products, self._problems = table, columns, products, problems
        self._list_columns = columns.list_styles.keys() & columns.labels & set(columns.texts)
        self._variant_columns = [
            column for column in table.columns if _VARIANT_WORDS.intersection(split_column_name(column))
        ]

    def build_sample(self, image: ImageSource, references: list[ImageReference]) -> Sample:
        table, columns, first = self._table, self._columns, references[0]
        name = first.name or f"{table.path.name}#{table.rows[first.row_index][0]}"

        def report_problem(kind: str, index: int, message: str) -> None:
            self._problems.append(Problem(kind, name, f"{message} ({table.path.name}, row {table.rows[index][0]})"))

        texts: list[str] = []
        empty_row_indices, split, group = [], None, None
        fields: dict[str, str] = {}
        for reference in references:
            index, row = reference.row_index, get_reference_fields(reference, columns, self._products)
            cells = [row.get(column) for column in columns.texts]
            if "confidence" not in row:  # A generated caption is one text, even if the prompt asked for a list.
                cells = list(map(parse_list_literal, cells))
            row_texts = list(extract_texts(cells))
            texts += filter(None, row_texts)
            if len(columns.texts) == 1 and not all(row_texts):
                empty_row_indices.append(index)
            if None in map(row.get, self._list_columns):
                report_problem("unmatched-texts", index, "a cell has more texts than images, and is left out")
            group = group or self._get_group(index)
            if split_name := format_cell(row.get(columns.split or "")).strip():
                row_split = SPLIT_NAMES.get(split_name) or SPLIT_NAMES.get(normalize_column_name(split_name))
                if row_split is None:
                    report_problem(
                        "unknown-split", index, f"split {split_name!r} is not train, val or test, and is ignored"
                    )
                elif split not in (None, row_split):
                    report_problem(
                        "split-conflict", index, f"listed in both {split} and {row_split}; it stays in {split}"
                    )
                split = split or row_split
            for column, value in row.items():
                if not fields.get(column) and isinstance(value, str | int | float):
                    fields[column] = str(value)
        if self._is_variant_repetition(references):
            texts, empty_row_indices = list(dict.fromkeys(texts)), []
        for index in empty_row_indices if texts else ():  # An image without any text is reported once, as no-text.
            report_problem("empty-text", index, "an empty caption is left out")
        if fields == (first_row := table.rows[first.row_index][1]):
            fields = first_row  # Sharing the dict saves memory.
        sample_id = name if first.id is None else first.id
        return Sample(sample_id, name, image, tuple(texts), split, group, fields, table.path)

    def _get_group(self, index: int) -> str | None:
        column, product = self._columns.group, self._products.get_product(index)
        if column and (self._columns.shop or not product):
            rows = (self._table.rows[row][1] for row in (index, *(product.row_indices[:1] if product else ())))
            return next(filter(None, (format_cell(row.get(column)).strip() for row in rows)), None)
        return product.key if product else None

    def _is_variant_repetition(self, references: list[ImageReference]) -> bool:
        """Whether the rows repeat one image per variant. Otherwise equal captions are independent and all are kept."""
        if self._columns.shop or len(references) == 1:
            return bool(self._columns.shop)
        rows = [self._table.rows[reference.row_index][1] for reference in references]
        if any(row.get(column) != rows[0].get(column) for column in self._variant_columns for row in rows):
            return True
        return bool(self._products.get_product(references[0].row_index)) and not any(
            map(self._products.is_image_specific, self._columns.texts)
        )
