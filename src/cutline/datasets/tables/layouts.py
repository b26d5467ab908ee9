"""Reads an annotation file as a `Table`: JSON, COCO, Karpathy, Flickr, ADARI, Parquet and spreadsheets."""

import json
import re
from dataclasses import replace
from typing import Any

from cutline.datasets.options import DataOptions
from cutline.datasets.tables.shops import find_columns
from cutline.datasets.tables.spreadsheets import read_csv, read_xlsx
from cutline.datasets.tables.table import Row, Table, build_table
from cutline.errors import CutlineError
from cutline.extras import require_extra
from cutline.media.remote.files import MAX_FILE_BYTES, File, get_file_size, list_directory
from cutline.media.text_files import decode_text
from cutline.progress import log_info

_ADARI_GROUP_COLUMN = "article"
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers")
ANNOTATION_SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".tab", ".txt", ".token", ".xlsx", ".parquet"),
    *_UNSUPPORTED_SUFFIXES,
)
_TOKEN_LINE = re.compile(r"([^\t\n]{1,1024}?)(?:#[a-z]+)?#\d+ *(?:\t|$)(.*)")
_SPACED_TOKEN_LINE = re.compile(r"([^\s,;|]{1,1024}?)(?:#[a-z]+)?#\d+ +(.*)")  # Flickr8k-CN: a.jpg#zhc#0 caption
_ASSISTANT_ROLES = ("gpt", "assistant")
FLICKR_SPLIT_FILE = re.compile(r"(?:flickr_?\d+k\.)?(train|dev|val|test)(?:images)?\.txt", re.IGNORECASE)


def read_table(path: File, options: DataOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise CutlineError(f"{path}: save this spreadsheet as .xlsx or .csv")
    if get_file_size(path) > MAX_FILE_BYTES:
        raise CutlineError(f"{path}: over the limit of {MAX_FILE_BYTES >> 30} GiB for one file; divide it into several")
    if suffix == ".xlsx":
        return read_xlsx(path, options)
    if suffix == ".parquet":
        return _add_chat_captions(_read_parquet(path))
    text = decode_text(path.read_bytes(), path)
    if "\0" in text:
        raise CutlineError(f"{path}: not a text file that can be read; save it as UTF-8")
    if suffix == ".json":
        return (
            _add_chat_captions(_build_json_table(path, _parse_json(path, text)))
            if text.strip()
            else Table(path, [], [])
        )
    if suffix in (".jsonl", ".ndjson"):
        return _add_chat_captions(
            build_table(path, [(n, _parse_json(path, line, n)) for n, line in _enumerate_lines(text)])
        )
    if _match_token_line(text.lstrip()):
        return _parse_flickr_tokens(path, text)
    return read_csv(path, text, options)


def _match_token_line(line: str) -> re.Match[str] | None:
    return _TOKEN_LINE.match(line) or _SPACED_TOKEN_LINE.match(line)


def _add_chat_captions(table: Table) -> Table:
    """In LLaVA's `conversations` and OpenAI's `messages`, the assistant's first reply is the caption."""
    column = next(iter(find_columns(table, "conversations", "messages")), None)
    if column is None or find_columns(table, "caption", "captions"):
        return table
    replies = [_get_first_reply(row.get(column)) for _, row in table.rows]
    if not any(replies):
        return table
    rows = [(number, row | {"caption": reply}) for (number, row), reply in zip(table.rows, replies, strict=True)]
    return replace(table, columns=[*table.columns, "caption"], rows=rows)


def _get_first_reply(messages: Any) -> Any:
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"from": role, "value": content} | {"role": role, "content": content} if role in _ASSISTANT_ROLES:
                return content
    return None


def _enumerate_lines(text: str) -> list[tuple[int, str]]:
    """`str.splitlines` would also split at Unicode separators, which a caption may contain."""
    return [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]


def _parse_json(path: File, text: str, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = "; a file with one object a line must end in .jsonl" if error.msg == "Extra data" else ""
        where = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise CutlineError(f"{where}: not valid JSON ({error.msg}){hint}") from error
    except (ValueError, RecursionError) as error:
        raise CutlineError(f"{path}: not valid JSON ({error})") from error


def _build_json_table(path: File, data: Any) -> Table:
    directories: tuple[str, ...] = ()
    match data:
        case str() if data.lstrip().startswith(("[", "{")):  # ADARI's files were encoded twice.
            return _build_json_table(path, _parse_json(path, data))
        case [{"text": _, "images": _, "text-tags": _}, *_]:
            return _parse_adari(path, data)
        case list():
            rows = data
        case {"images": [{"sentences": _}, *_] as images}:
            rows = [_convert_karpathy_entry(image) for _, image in build_table(path, list(enumerate(images, 1))).rows]
            directories = tuple(sorted({str(image["filepath"]) for image in images if image.get("filepath")}))
        case {"images": [{"id": _}, *_] as images}:
            rows = _convert_coco(path, images, data.get("annotations") or [])
            name = path.stem.rpartition("_")[2]  # annotations/captions_val2017.json describes val2017/
            directories = (name, f"../{name}", f"../images/{name}")
        case {"annotations": list(rows)} | {"images": list(rows)} | {"data": list(rows)}:
            pass
        case dict():
            rows = [
                {"image": name, **(value if isinstance(value, dict) else {"caption": value})}
                for name, value in data.items()
            ]
        case _:
            raise CutlineError(f"{path}: expected a list of rows, or COCO's, Karpathy's or ADARI's layout")
    return build_table(path, list(enumerate(rows, 1)), directories)


def _convert_karpathy_entry(image: Row) -> Row:
    mapped_fields = {"image_id": image.get("cocoid", image.get("imgid")), "caption": image.get("sentences")}
    return {
        key: value for key, value in image.items() if key not in ("sentences", "sentids", "filepath")
    } | mapped_fields


def _convert_coco(path: File, images: list[Any], annotations: Any) -> list[Row]:
    rows: dict[str, Row] = {}
    excluded_count = 0
    try:
        for image in images:
            row = {"image_id": image["id"], **image}
            if rows.setdefault(str(image["id"]), row) != row:
                raise CutlineError(f"{path}: two entries of 'images' have the id {image['id']!r}; give each its own")
        for annotation in annotations:
            if annotation.get("is_rejected") or annotation.get("is_precanned"):  # VizWiz's spam and stock sentence
                excluded_count += 1
            elif "caption" in annotation:
                # Without an entry in 'images', the caption is kept and its image is reported as missing.
                key = annotation["image_id"]
                row = rows.setdefault(str(key), {"image_id": key})
                row.setdefault("caption", []).append(annotation["caption"])
    except (KeyError, TypeError, AttributeError) as error:
        raise CutlineError(
            f"{path}: in COCO's layout each of 'images' has an 'id' and each of 'annotations' an 'image_id' ({error!r})"
        ) from error
    if excluded_count:
        log_info(f"{path}: annotations marked is_rejected or is_precanned are left out ({excluded_count:,})")
    return list(rows.values())


def _parse_flickr_tokens(path: File, text: str) -> Table:
    splits: dict[str, str] = {}
    for sibling in sorted(list_directory(path.parent)):
        if split_match := FLICKR_SPLIT_FILE.fullmatch(sibling):
            # Flickr8k lists file names, and Flickr30k the same without the extension.
            members = decode_text(path.with_name(sibling).read_bytes()).split()
            splits |= {name.removesuffix(".jpg"): split_match[1] for name in members}
    rows = []
    for number, line in _enumerate_lines(text):
        if not (token_match := _match_token_line(line)):
            raise CutlineError(f"{path}, line {number}: expected a name such as image.jpg#0, a tab and a caption")
        name = token_match[1].strip()
        rows.append(
            (number, {"image": name, "caption": token_match[2], "split": splits.get(name.removesuffix(".jpg"))})
        )
    names = ("Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images")
    return build_table(path, rows, tuple(prefix + name for prefix in ("", "../") for name in names))


def _read_parquet(path: File) -> Table:
    with require_extra("parquet"):
        import pyarrow.parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]
    try:
        with path.open("rb") as file:
            rows = [row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256) for row in batch.to_pylist()]
    except pyarrow.ArrowException as error:
        raise CutlineError(f"{path}: not a readable Parquet file ({error})") from error
    return build_table(path, list(enumerate(rows, 1)))


def _parse_adari(path: File, articles: list[Any]) -> Table:
    """ADARI (Ladron de Guevara et al. 2020): one row per image, with its article's text and number."""
    for number, article in enumerate(articles, 1):
        if not (isinstance(article, dict) and all(_is_string_list(article.get(key)) for key in ("text", "images"))):
            raise CutlineError(f"{path}, article {number}: in ADARI's layout 'text' and 'images' are lists of strings")
    rows: list[tuple[int, Row]] = []
    for number, (article, group) in enumerate(zip(articles, _group_articles(articles), strict=True), 1):
        fields = {key: value for key, value in article.items() if not isinstance(value, list)}
        text = " ".join(filter(None, map(_terminate_sentence, article["text"])))
        for name in dict.fromkeys(article["images"]):
            rows.append((number, {**fields, "image": name, "caption": text, _ADARI_GROUP_COLUMN: group}))
    return replace(build_table(path, rows), group_column=_ADARI_GROUP_COLUMN)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _terminate_sentence(quotation: str) -> str:
    """ADARI's quotations are excerpts, so most end with a comma or without punctuation."""
    text = quotation.strip().rstrip(",;: ")
    return text + "." if text and text[-1] not in ".!?" else text


def _group_articles(articles: list[Row]) -> list[str]:
    """Return a group key per article, merging (by union-find) articles that share an image and hence their texts.

    The key is an image name, because article numbers recur in other files and titles may be missing.
    """
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for article in articles:
        roots = set(map(find_root, article["images"]))
        parents |= dict.fromkeys(roots, min(roots, default=""))
    return [find_root(min(article["images"], default="")) for article in articles]
