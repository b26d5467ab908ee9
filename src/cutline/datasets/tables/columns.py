"""Infers which columns of a table hold the image, captions, id, split and group."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.lists import ListStyle, detect_list_separator, split_image_cell
from cutline.datasets.tables.shops import ShopSchema, detect_shop, find_columns, split_column_name
from cutline.datasets.tables.table import Table, normalize_column_name
from cutline.errors import CutlineError, format_parameter
from cutline.media.text_files import format_cell
from cutline.media.urls import is_image_name_or_url
from cutline.progress import log_info

_ID_NAMES = ("imageid", "imgid", "cocoid")
_IMAGE_NAMES = (
    *("image", "filename", "file", "imagepath", "imagefile", "imagename", "imagefilename", "filepath", "path"),
    *("img", "picture", "photo", "images", "imagesrc", "imageurl", "url"),
)
_CAPTION_NAMES = ("caption", "captions")
_TEXT_NAMES = (
    *("text", "texts", "description", "descriptions", "title", "alt", "alttext", "imagealttext"),
    *("sentence", "sentences", "comment"),
)
_LABEL_WORDS = frozenset(("alt", "alts", "alttext", "label", "labels"))
_SPLIT_COLUMN_NAMES = ("split", "subset", "partition")
KEY_COLUMN_NAMES = frozenset((*_ID_NAMES, *_IMAGE_NAMES, "id"))
KNOWN_COLUMN_NAMES = KEY_COLUMN_NAMES | {*_CAPTION_NAMES, *_TEXT_NAMES, *_SPLIT_COLUMN_NAMES}


class NoCaptionColumnError(CutlineError):
    """No column of a table could hold captions."""


@dataclass(frozen=True, slots=True)
class ColumnRoles:
    images: list[str]
    labels: dict[str, str]
    """Maps each alt text column to the image column that it describes."""
    list_styles: dict[str, ListStyle]
    """The list syntax of each column whose cells are lists."""
    texts: list[str]
    id: str | None
    split: str | None
    group: str | None
    shop: ShopSchema | None


def infer_column_roles(table: Table, options: DataOptions, require_texts: bool) -> ColumnRoles:
    shop = detect_shop(table)
    image_column = resolve_column(table, options.image_column, format_parameter("image_column"))
    image_columns = [image_column] if image_column else shop.images if shop else [_infer_image_column(table)]
    group_column = resolve_column(table, options.group_column, format_parameter("group_column")) or table.group_column
    text_column = resolve_column(table, options.text_column, format_parameter("text_column"))
    id_column, split_column = (
        next(iter(find_columns(table, *names)), None) for names in (_ID_NAMES, _SPLIT_COLUMN_NAMES)
    )
    if shop:
        # `image_column` may name a column of local copies, to which the shop's labels then apply.
        substitutes = {} if image_columns[0] in shop.images else {shop.images[0]: image_columns[0]}
        labels = {label: substitutes.get(column, column) for label, column in shop.labels.items()}
        list_styles, style = dict.fromkeys(shop.list_columns, shop.list_style), shop.list_style
        text_columns = [text_column] if text_column else _infer_shop_text_columns(table, shop, require_texts)
    else:
        labels = {
            column: image_columns[0] for column in table.columns if _LABEL_WORDS.intersection(split_column_name(column))
        }
        list_styles, style = {}, ListStyle()
        excluded_columns = {*image_columns, id_column, split_column}
        text_columns = [text_column] if text_column else _infer_text_columns(table, excluded_columns, require_texts)
    for label, column in labels.items():
        if (
            label not in list_styles
            and (separator := detect_list_separator(row.get(column) for _, row in table.rows)) is not None
        ):
            list_styles[label] = replace(style, separator=separator)
    return ColumnRoles(image_columns, labels, list_styles, text_columns, id_column, split_column, group_column, shop)


def _sample_values(table: Table, column: str) -> list[Any]:
    """The first 50 non-empty cells of `column`."""
    return list(islice((row[column] for _, row in table.rows if row.get(column) not in (None, "", [])), 50))


def _create_column_error(table: Table, role: str, candidates: list[str], option: str) -> CutlineError:
    if candidates:
        reason = f"the {role} could be in column {' or '.join(map(repr, candidates))}"
    else:
        reason = f"found no {role} in the columns {', '.join(map(repr, table.columns))}"
    error_type = NoCaptionColumnError if role == "captions" and not candidates else CutlineError
    return error_type(f"{table.path}: {reason}. Choose one with {option}.")


def resolve_column(table: Table, name: str | None, option: str) -> str | None:
    if name is None or name in table.columns:
        return name
    if len(matches := find_columns(table, normalize_column_name(name))) != 1:
        raise _create_column_error(table, f"column {name!r}", matches, option)
    return matches[0]


def _infer_image_column(table: Table) -> str:
    def score_value(value: Any) -> int:
        """3 for image bytes, 2 for a file name, 1 for a URL, and otherwise 0."""
        value = split_image_cell(value)[0]
        value = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
        if isinstance(value, str) and is_image_name_or_url(value.strip()):
            return 1 if "://" in value else 2
        return 3 * isinstance(value, bytes)

    scores = {column: max(map(score_value, _sample_values(table, column)), default=0) for column in table.columns}
    conventional_columns = find_columns(table, *_IMAGE_NAMES)
    best_score = max(scores.values(), default=0)
    candidates = [column for column in table.columns if scores[column] == best_score > 0]
    if not candidates:  # Names without an extension
        candidates = conventional_columns + find_columns(table, *_ID_NAMES, "id")
        candidates = [column for column in candidates if _sample_values(table, column)][:1]
    if len(candidates) > 1:
        candidates = [column for column in candidates if column in conventional_columns] or candidates
        candidates = candidates[:1] + [
            column for column in candidates if _sample_values(table, column) != _sample_values(table, candidates[0])
        ]
    if len(candidates) != 1:
        raise _create_column_error(table, "images", candidates, format_parameter("image_column"))
    return candidates[0]


def _infer_shop_text_columns(table: Table, shop: ShopSchema, require_texts: bool) -> list[str]:
    """Prefer per-image texts, and fall back to the product's description."""
    candidates = [
        find_columns(table, *_CAPTION_NAMES),
        list(shop.labels),
        *([column] for column in shop.texts if require_texts),
    ]
    for columns in candidates:
        # A gallery without labels is exported as a string of commas.
        if any(format_cell(row.get(column)).strip(', "') for column in columns for _, row in table.rows):
            if require_texts:
                source = f"{shop.name}'s {', '.join(map(repr, columns))}"
                log_info(
                    f"{table.path}: taking the captions from {source}; "
                    f"{format_parameter('text_column')} chooses another"
                )
            return columns
    return []


def _infer_text_columns(table: Table, excluded_columns: set[str | None], require_texts: bool) -> list[str]:
    def has_prose(column: str) -> bool:
        texts = (value.strip() for value in _sample_values(table, column) if isinstance(value, str))
        return any((" " in text or not text.isascii()) and any(map(str.isalpha, text)) for text in texts)

    # Numbered columns, such as caption_1 to caption_5, form one group.
    column_groups: dict[str, list[str]] = {}
    for column in table.columns:
        if column not in excluded_columns:
            column_groups.setdefault(normalize_column_name(column).rstrip("0123456789") or column, []).append(column)
    candidates = [group for name, group in column_groups.items() if name in _CAPTION_NAMES]
    candidates = candidates or [group for name, group in column_groups.items() if name in _TEXT_NAMES]
    if not candidates and require_texts:
        candidates = [group for group in column_groups.values() if any(map(has_prose, group))]
        if len(candidates) == 1:
            log_info(
                f"{table.path}: taking the captions from column {candidates[0][0]!r}; "
                f"{format_parameter('text_column')} chooses another"
            )
    non_empty = [group for group in candidates if any(_sample_values(table, column) for column in group)]
    candidates = non_empty or candidates[:1]
    if len(candidates) != 1 and require_texts:
        raise _create_column_error(
            table, "captions", [group[0] for group in candidates], format_parameter("text_column")
        )
    return candidates[0] if len(candidates) == 1 else []
