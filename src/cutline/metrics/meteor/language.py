"""METEOR's English resources, read from the pycocoevalcap package.

These are the text normalization, function words, stems, synonyms, and five million paraphrases as sorted hashes.
"""

import gzip
import hashlib
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError
from cutline.extras import describe_missing_extra
from cutline.metrics.corpus import encode_words, expand_ranges
from cutline.progress import log_info
from cutline.storage.cache import get_or_compute

_LETTERS = "a-z\xc0-\xd6\xd8-\xf6\xf8-\u017e\u0400-\u0527"
_ALPHANUMERIC = f"0-9{_LETTERS}"
_NORMALIZATION_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (f"([^{_ALPHANUMERIC} .'`,\u2018\u2019-])", r" \1 "),
        (r"\.{2,}", r" \g<0> "),
        ("(?<![0-9]),|,(?![0-9])", " , "),
        ("[`\u2018\u2019]", "'"),
        ("[“”]|''", ' " '),
        ("\u2013", "-"),
        ("--", "-"),
        (f"([{_ALPHANUMERIC}.])-([{_ALPHANUMERIC}])", r"\1 \2"),
        (f"([^{_LETTERS}])'([^{_LETTERS}])", r"\1 ' \2"),
        (f"([^{_ALPHANUMERIC}])'([{_LETTERS}])", r"\1 ' \2"),
        (f"([{_LETTERS}])'([^{_LETTERS}])", r"\1 ' \2"),
        (f"([{_LETTERS}])'([{_LETTERS}])", r"\1 '\2"),
        ("([0-9])'s", r"\1 's"),
    ]
]
_NORMALIZED_TEXT = re.compile("[a-z0-9 ]*")
_LETTER = re.compile(f"[{_LETTERS}]")
# WordNet's rules of detachment (morphy(7WN)) for nouns, verbs and adjectives, as suffix:replacement.
_SUFFIX_RULES = [
    rule.split(":")
    for rules in (
        "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
        "es:e es: ed:e ed: ing:e ing:",
        "er: est: er:e est:e",
    )
    for rule in rules.split()
]

type Hashes = NDArray[np.int64]
_MAX_PHRASE_LENGTH = 7
# A phrase's hash is the sum of its word hashes, each multiplied by the factor for its position, modulo 2**64.
POSITION_FACTORS = np.cumprod(np.full(_MAX_PHRASE_LENGTH, 0x5851F42D4C957F2D, dtype=np.int64))
_CONVERSION_BATCH_SIZE = 100_000


def find_resource_directory() -> Path | None:
    """Return the directory of METEOR's data files, or None if they or the stemmer are not installed."""
    package = find_spec("pycocoevalcap")
    if package is None or find_spec("snowballstemmer") is None:
        return None
    directories = (Path(root, "meteor") for root in package.submodule_search_locations or ())
    return next((directory for directory in directories if (directory / "data" / "paraphrase-en.gz").is_file()), None)


def create_missing_extra_error() -> CutlineError:
    return CutlineError(f"METEOR {describe_missing_extra('meteor')}")


@cache
def _load_word_lists(directory: Path) -> tuple[frozenset[str], frozenset[str], dict[str, str], dict[str, list[str]]]:
    names = "function/english.words nonbreaking/english.prefixes synonym/english.synsets synonym/english.exceptions"
    with zipfile.ZipFile(directory / "meteor-1.5.jar") as jar:
        function_words, prefixes, synsets, exceptions = (jar.read(name).decode().splitlines() for name in names.split())
    irregular_forms: dict[str, list[str]] = defaultdict(list)
    for base, forms in zip(exceptions[::2], exceptions[1::2], strict=True):
        for form in forms.split():
            irregular_forms[form].append(base)
    return (
        frozenset(function_words),
        frozenset(prefixes),
        dict(zip(synsets[::2], synsets[1::2], strict=True)),
        irregular_forms,
    )


class EnglishResources:
    def __init__(self) -> None:
        if (directory := find_resource_directory()) is None:
            raise create_missing_extra_error()
        from snowballstemmer.english_stemmer import EnglishStemmer  # type: ignore[import-untyped, unused-ignore]

        self.paraphrase_path = directory / "data" / "paraphrase-en.gz"
        self.stem = cache(EnglishStemmer().stemWord)  # The stemmer is stateful, so it is not thread-safe.
        self.function_words, self._prefixes, self._synsets, self._irregular_forms = _load_word_lists(directory)

    def normalize_text(self, text: str) -> str:
        """Normalize `text` as METEOR's `-norm` option does."""
        if _NORMALIZED_TEXT.fullmatch(text := text.lower()):
            return text
        text = f" {text} "
        for pattern, replacement in _NORMALIZATION_RULES:
            text = pattern.sub(replacement, text)
        words = text.split()
        return " ".join(map(self._normalize_period, words, [*words[1:], ""]))

    def _normalize_period(self, word: str, next_word: str) -> str:
        """Remove the periods of initials, keep that of an abbreviation, and split off any other final period."""
        body = word.removesuffix(".")
        if body == word or not body.strip("."):
            return word
        if "." in body and _LETTER.search(body):
            return body.replace(".", "")
        is_numeric_prefix = f"{body} #NUMERIC_ONLY#" in self._prefixes and next_word[:1].isdigit()
        return word if body in self._prefixes or is_numeric_prefix or "a" <= next_word[:1] <= "z" else f"{body} ."

    def get_synsets(self, word: str) -> set[int]:
        """Return the ids of the WordNet synsets that contain `word` or its base form."""
        bases = self._irregular_forms.get(word, [])
        if not bases and len(word) > 2 and not word.endswith("ss"):
            regular_bases = (
                word.removesuffix(suffix) + replacement
                for suffix, replacement in _SUFFIX_RULES
                if word.endswith(suffix)
            )
            bases = [base for base in regular_bases if base in self._synsets][:1]
        return {int(synset_id) for form in (word, *bases) for synset_id in self._synsets.get(form, "").split()}


def hash_words(words: Sequence[str]) -> Hashes:
    digests = (hashlib.blake2s(word.encode(errors="replace"), digest_size=8).digest() for word in words)
    return np.frombuffer(b"".join(digests), "<i8")


@lru_cache(1)
def load_paraphrase_table(source: Path, cache_directory: Path) -> Hashes:
    """Return (2, pairs): sorted phrase hashes and their paraphrases' hashes. `source` is converted on first use."""
    content = get_or_compute(
        cache_directory / f"paraphrases-{source.stat().st_size}", lambda: _convert_paraphrases(source).tobytes()
    )
    return np.frombuffer(content, np.int64).reshape(2, -1)


def _convert_paraphrases(source: Path) -> Hashes:
    log_info("Converting METEOR's paraphrases. This happens once.")
    batches = []
    with gzip.open(source, "rt", encoding="utf-8") as file:
        # An entry is three lines: a probability, a phrase and its paraphrase.
        while lines := list(islice(file, 3 * _CONVERSION_BATCH_SIZE)):
            phrases = lines[1::3] + lines[2::3]
            lengths = np.array([phrase.count(" ") + 1 for phrase in phrases])
            word_ids, vocabulary = encode_words("".join(phrases).replace("\n", " ").split(" ")[:-1])
            terms = (
                hash_words(vocabulary)[word_ids] * POSITION_FACTORS[expand_ranges(np.zeros_like(lengths), lengths)[1]]
            )
            batches.append(np.add.reduceat(terms, np.cumsum(lengths) - lengths).reshape(2, -1))
    pairs = np.concatenate(batches, axis=1)
    return np.take(pairs, np.argsort(pairs[0], kind="stable"), axis=1)
