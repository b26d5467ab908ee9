"""`Translator`: English texts to another language, sentence by sentence, with their names unchanged."""

import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cutline.errors import CutlineError, format_parameter
from cutline.runtime.hub import ModelRepository
from cutline.text.languages import ENGLISH, Language
from cutline.text.translation.protected_spans import Span, find_protected_spans

if TYPE_CHECKING:
    from torch import Tensor

# OPUS-MT has a small model for each of these languages. Its Japanese model was trained on the Bible alone.
DEFAULT_TRANSLATORS = {
    **{
        code: f"Helsinki-NLP/opus-mt-en-{code}"
        for code in "af ar bg ca cs cy da de el es et eu fi fr ga he hu id it mt nl ro ru sk sv uk vi zh".split()  # noqa: SIM905
    },
    **{code: f"Helsinki-NLP/opus-mt-tc-big-en-{code}" for code in ("pt", "tr")},
}
FALLBACK_TRANSLATOR = "facebook/m2m100_418M"
_VERSION = 1
_KEYWORD_CANDIDATE_COUNT = 10
_MAX_CACHED_SENTENCES = 50_000
_SENTENCE_BOUNDARY = re.compile(r"""(?:(?<=\w{3}[.!?])|(?<=[.!?]["”)]))\s+(?=["“]?[A-Z])""")
_UNSPACED_LANGUAGES = ("ja", "zh")


class _Sentence(NamedTuple):
    text: str
    spans: list[Span]
    """The protected spans."""

    @property
    def names(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    @property
    def segments(self) -> list[str]:
        """The texts before, between and after `spans`."""
        offsets = [0, *(offset for span in self.spans for offset in span), len(self.text)]
        return [self.text[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True)]


class Translator:
    def __init__(
        self, repository: ModelRepository, language: Language, device: str, adapters: Mapping[str, Tensor] | None = None
    ) -> None:
        from cutline.text.translation.model import TranslationModel

        self.repository, self.language = repository, language
        self.model = TranslationModel(repository, language, device, adapters or {})
        self.fingerprint = f"{repository.revision}/{_VERSION}"
        self._cache, self._lock = dict[str, str](), threading.Lock()

    def translate_texts(self, texts: Sequence[str], field_values: Sequence[Iterable[str]] = ()) -> list[str]:
        """`field_values[i]` holds the names that `texts[i]` may contain. A text that fails has an empty translation."""
        groups = list(map(_split_sentences, texts, field_values or [()] * len(texts), strict=True))
        with self._lock:
            translations = iter(self._translate_sentences([sentence for group in groups for sentence in group]))
        separator = "" if self.language.code in _UNSPACED_LANGUAGES else " "
        translated_groups = [list(islice(translations, len(group))) for group in groups]
        return [separator.join(group) if all(group) else "" for group in translated_groups]

    def list_keyword_translations(self, keywords: Sequence[str]) -> list[list[str]]:
        """Return several candidates for each keyword, best first, because a word without context is ambiguous."""
        with self._lock:
            n_best_lists = self.model.translate_sentences(keywords, _KEYWORD_CANDIDATE_COUNT)
        return [list(dict.fromkeys(filter(None, (text.strip(" -.,:。") for text in texts)))) for texts in n_best_lists]

    def clear_cache(self) -> None:
        self._cache.clear()

    def _translate_sentences(self, sentences: Sequence[_Sentence]) -> list[str]:
        """Each strategy handles the sentences for which the earlier, more fluent ones lost a name."""
        translations = [""] * len(sentences)
        for strategy in (self._translate_unmasked, self._translate_masked, self._translate_segments):
            indices = [index for index, translation in enumerate(translations) if not translation]
            for index, translation in zip(indices, strategy([sentences[index] for index in indices]), strict=True):
                translations[index] = translation
        return translations

    def _translate_unmasked(self, sentences: Sequence[_Sentence]) -> list[str]:
        translations = self._translate_cached([sentence.text for sentence in sentences])
        return [
            translation if all(_count_word(name, translation) >= _count_word(name, s.text) for name in s.names) else ""
            for s, translation in zip(sentences, translations, strict=True)
        ]

    def _translate_masked(self, sentences: Sequence[_Sentence]) -> list[str]:
        """Replace the names with placeholders that models copy, because they look like product codes."""
        names_by_placeholder = [
            dict(zip((p for n in count(1) if (p := f"X{n}") not in s.text), s.names, strict=False)) for s in sentences
        ]
        masked_texts = [
            _interleave(sentence.segments, list(names))
            for sentence, names in zip(sentences, names_by_placeholder, strict=True)
        ]
        return list(map(_restore_names, self._translate_cached(masked_texts), names_by_placeholder, strict=True))

    def _translate_segments(self, sentences: Sequence[_Sentence]) -> list[str]:
        """Translate the text around the names in separate pieces, which keeps the English word order."""
        results = []
        for sentence in sentences:
            pieces = [piece for segment in sentence.segments for piece in re.findall(r"\w(?:.*\w)?", segment)]
            translations = dict(zip(pieces, self._translate_cached(pieces), strict=True))
            segments = [
                re.sub(r"\w(?:.*\w)?", lambda match: translations[match[0]].rstrip(".。"), segment)  # noqa: B023
                for segment in sentence.segments
            ]
            results.append(_interleave(segments, sentence.names) if all(translations.values()) else "")
        return results

    def _translate_cached(self, texts: Sequence[str]) -> list[str]:
        if len(self._cache) > _MAX_CACHED_SENTENCES:
            self.clear_cache()
        pending = list(dict.fromkeys(text for text in texts if text not in self._cache))
        self._cache.update(zip(pending, map("".join, self.model.translate_sentences(pending)), strict=True))
        return [self._cache[text] for text in texts]


@dataclass(frozen=True)
class TranslatorConfig:
    language: str = ""
    model: str = ""
    """A hub id or a directory. Empty selects the default model for `language`."""
    revision: str | None = None

    def load_translator(self, device: str, adapters: Mapping[str, Tensor] | None = None) -> Translator:
        """Return a new instance, which the caller may modify."""
        if not (language := Language.parse(self.language)) or language.code == ENGLISH.code:
            raise CutlineError(
                f"The recipe translator needs captions in a language other than English. "
                f"Pass its code as {format_parameter('language')}."
            )
        return Translator(_resolve_repository(self.model or None, language, self.revision), language, device, adapters)


_create_translator = lru_cache(2)(Translator)


def load_translator(name: str | Path | None, language: Language, device: str) -> Translator:
    """`name` is a hub id or a directory. None selects the default model for `language`. Recent ones stay loaded."""
    return _create_translator(_resolve_repository(name, language), language, device)


def _resolve_repository(name: str | Path | None, language: Language, revision: str | None = None) -> ModelRepository:
    model_name = DEFAULT_TRANSLATORS.get(language.code, FALLBACK_TRANSLATOR) if name is None else os.fspath(name)
    try:
        return ModelRepository.resolve(model_name, revision, allow_pytorch_weights=True)
    except CutlineError as error:
        raise CutlineError(
            f"The translator into {language.name} cannot be loaded: {error} "
            f"{format_parameter('translator')} selects another model."
        ) from error


def _split_sentences(text: str, field_values: Iterable[str]) -> list[_Sentence]:
    """The models were trained on single sentences, and omit parts of longer texts."""
    text = " ".join(text.split())
    spans, sentences, start = find_protected_spans(text, field_values), list[_Sentence](), 0
    boundaries = [m.start() for m in _SENTENCE_BOUNDARY.finditer(text) if not any(a < m.start() < b for a, b in spans)]
    for end in [*boundaries, len(text)] if text else ():
        sentences.append(_Sentence(text[start:end], [(a - start, b - start) for a, b in spans if start <= a < end]))
        start = end + 1
    return sentences


def _count_word(word: str, text: str) -> int:
    """Only ASCII letters and digits continue a word, because Chinese and Japanese put no space after a name."""
    return len(re.findall(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", text))


def _restore_names(translation: str, names_by_placeholder: dict[str, str]) -> str:
    if any(_count_word(placeholder, translation) != 1 for placeholder in names_by_placeholder):
        return ""
    return re.sub(r"X[0-9]+", lambda match: names_by_placeholder.get(match[0], match[0]), translation)


def _interleave(segments: Sequence[str], names: Sequence[str]) -> str:
    return "".join(segment + name for segment, name in zip(segments, [*names, ""], strict=True))
