"""Pretrained word vectors from GloVe, word2vec and fastText text files."""

import codecs
import gzip
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError

_VALIDATION_ROW_COUNT = 100
_MAX_LINE_BYTES = 1 << 20  # Enough for about 50,000 values.
_FORMAT_HINT = "Each line must be a word and its values, separated by spaces, as in GloVe's .txt and fastText's .vec."


def load_word_vectors(
    path: Path, words: Sequence[str], dimension_count: int
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the vectors, (words, dimensions), and whether each word was found, as written or else in lowercase.

    The rows that were found have mean 0 and mean square 1. The other rows are zero.
    """
    keys = [(word.encode(), word.lower().encode()) if word else () for word in words]
    requested_keys = {key for pair in keys for key in pair}
    vectors: dict[bytes, NDArray[np.float64]] = {}
    for line_number, key, values in _read_rows(path):
        if key in requested_keys and key not in vectors:  # Files are sorted by frequency, so the first duplicate wins.
            vectors[key] = _parse_vector(path, line_number, values)
    rows = [next((vectors[key] for key in pair if key in vectors), None) for pair in keys]
    is_found = np.array([row is not None for row in rows], np.bool_)
    if not is_found.any():
        raise CutlineError(f"{path} has none of the captions' words. Use vectors for the captions' language.")
    projected = _project_vectors(np.stack([row for row in rows if row is not None]), dimension_count)
    table = np.zeros((len(words), dimension_count), np.float32)
    table[is_found, : projected.shape[1]] = projected
    mean_square = np.square(table[is_found]).mean()
    if mean_square < 1e-12:
        raise CutlineError(f"{path} cannot distinguish the captions' words: it has only one of them, or equal vectors.")
    return table / np.sqrt(mean_square), is_found


def validate_vector_file(path: Path) -> None:
    """Raise an error if the first rows of the file are not word vectors."""
    for line_number, _, values in islice(_read_rows(path), _VALIDATION_ROW_COUNT):
        _parse_vector(path, line_number, values)


def _project_vectors(vectors: NDArray[np.float64], dimension_count: int) -> NDArray[np.float64]:
    """Center `vectors`, and reduce them by PCA to at most `dimension_count` dimensions."""
    vectors = vectors / (np.abs(vectors).max() or 1)
    centered: NDArray[np.float64] = vectors - vectors.mean(0)
    if centered.shape[1] <= dimension_count:
        return centered
    components = np.linalg.svd(centered, full_matrices=False)[2][:dimension_count]
    # The sign of a principal component is arbitrary, and differs between linear algebra libraries.
    signs = np.sign(components[np.arange(len(components)), np.abs(components).argmax(1)])
    return np.asarray(centered @ components.T * signs)


def _read_rows(path: Path) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each row's line number, key and unparsed values, as bytes: word2vec can truncate a key mid-character."""
    dimension_count, row_count = 0, 0
    for line_number, line in _read_lines(path):
        if not dimension_count:
            fields = line.split(b" ")
            if len(fields) == 2 and all(field.isdigit() for field in fields) and int(fields[1]):
                dimension_count = int(fields[1])
                continue
            dimension_count = next(
                (count for count, field in enumerate(fields[:0:-1]) if not _is_number(field)), len(fields) - 1
            )
        # A key can contain spaces (". . ." in GloVe 840B), but numbers after its first word mean too many values.
        extra_count = line.count(b" ") - dimension_count
        *key, values = line.split(b" ", max(extra_count, 0) + 1)
        if not dimension_count or extra_count < 0 or (extra_count and all(map(_is_number, key[1:]))):
            if not row_count and _is_binary(line):
                raise _create_binary_file_error(path, line_number)
            reason = (
                f"has {dimension_count + extra_count} values instead of {dimension_count}"
                if dimension_count
                else "is not a word vector"
            )
            raise CutlineError(f"{path}, line {line_number} {reason}. {_FORMAT_HINT}")
        row_count += 1
        yield line_number, b" ".join(key), values
    if not row_count:
        raise CutlineError(f"{path} contains no word vectors. {_FORMAT_HINT}")


def _read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    line_number = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while line := file.readline(_MAX_LINE_BYTES):
                line_number += 1
                if len(line) == _MAX_LINE_BYTES:
                    raise CutlineError(f"{path}, line {line_number} is over a megabyte long. {_FORMAT_HINT}")
                if line := line.removeprefix(codecs.BOM_UTF8 * (line_number == 1)).replace(b"\t", b" ").rstrip():
                    yield line_number, line
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        location = f" past line {line_number}" if line_number else ""
        raise CutlineError(
            f"{path} cannot be read{location} ({reason}). Check the path, or download the file again."
        ) from error


def _parse_vector(path: Path, line_number: int, values: bytes) -> NDArray[np.float64]:
    try:
        vector = np.array([float(value) for value in values.split(b" ")])
    except ValueError:
        if _is_binary(values):
            raise _create_binary_file_error(path, line_number) from None
        raise CutlineError(f"{path}, line {line_number} has a value that is not a number. {_FORMAT_HINT}") from None
    if not np.isfinite(vector).all():
        raise CutlineError(f"{path}, line {line_number} has a value that is not finite. Correct or remove that line.")
    return vector


def _is_number(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _is_binary(content: bytes) -> bool:
    text = content.decode(errors="replace")
    return "\ufffd" in text or min(text, default=" ") < " "


def _create_binary_file_error(path: Path, line_number: int) -> CutlineError:
    return CutlineError(
        f"{path}, line {line_number} is binary, not UTF-8 text. Unpack an archive; save a binary word2vec file "
        "as text, for example with gensim's save_word2vec_format(binary=False)."
    )
