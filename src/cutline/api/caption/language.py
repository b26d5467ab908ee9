"""The option `language`: a multilingual backend is asked in that language, and English captions are translated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from cutline.backends.base import CaptionBackend
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.outputs.result import Caption
from cutline.text.languages import ENGLISH, Language, is_english, resolve_language
from cutline.text.translation.translator import Translator, load_translator

UNDETERMINED_LANGUAGE = "und"
"""The `language` in the training record of a model whose captions are not English, if `train` was given no code."""
_MAX_TRANSLATED_ALTERNATIVES = 2


@runtime_checkable
class MultilingualBackend(Protocol):
    """An optional capability of a `CaptionBackend`."""

    @property
    def is_multilingual(self) -> bool: ...

    @property
    def default_prompt(self) -> str: ...


@dataclass(frozen=True)
class CaptionLanguage:
    language: Language
    translator: Translator | None = None
    default_prompt: str | None = None
    """Set if the backend is asked to reply in `language`."""

    @classmethod
    def from_options(cls, tag: str | None, translator: str | Path | None, backend: CaptionBackend) -> Self | None:
        """Return None if the captions stay as they are. A `translator` also applies to a multilingual backend."""
        language = resolve_language(tag, translator)
        if backend.translator and (not language or language.matches(backend.translator.language)):
            return cls(language or backend.translator.language, backend.translator)
        if not language:
            return None
        validate_model_language(backend.name, backend.training, tag)
        if language.code == ENGLISH.code or _get_output_language(backend.training) != ENGLISH:
            return cls(language)
        if translator is None and isinstance(backend, MultilingualBackend) and backend.is_multilingual:
            return cls(language, default_prompt=backend.default_prompt)
        return cls(language, load_translator(translator, language, backend.runtime.device))

    @property
    def settings(self) -> dict[str, str | None]:
        return {"language": str(self.language), "translator": self.translator.fingerprint if self.translator else None}

    def localize_prompt(self, prompt: str | None) -> str | None:
        if self.default_prompt is None:
            return prompt
        instruction = f"Write your reply in {self.language.name}. Keep names and quoted text as they are."
        return f"{prompt or self.default_prompt}\n{instruction}"

    def localize_captions(self, batch: Sequence[tuple[Sample, str | None, Caption]]) -> list[Caption]:
        """Translate each sample's caption if necessary, and set its `language`. Its prompt may contain names.

        Without a translator, the fixed caption of a blank image stays in English.
        """
        rows = [row for *_, row in batch]
        if not self.translator:
            return [
                row if row.error or row.doubt == "blank" else replace(row, language=str(self.language)) for row in rows
            ]
        groups = [[row.caption, *row.alternatives[:_MAX_TRANSLATED_ALTERNATIVES]] for row in rows]
        field_values = [
            [*sample.fields.values(), *sample.annotations.values(), prompt or ""]
            for (sample, prompt, _), group in zip(batch, groups, strict=True)
            for _ in group
        ]
        translations = iter(self.translator.translate_texts([text for group in groups for text in group], field_values))
        return [
            self._replace_texts(row, list(islice(translations, len(group))))
            for row, group in zip(rows, groups, strict=True)
        ]

    def _replace_texts(self, row: Caption, translations: Sequence[str]) -> Caption:
        if row.error:
            return row
        if not translations[0]:
            error = f"its caption could not be translated into {self.language.name}: {row.caption}"
            return Caption(row.image, "", 0.0, row.id, error, image_key=row.image_key)
        caption, *alternatives = dict.fromkeys(filter(None, translations))
        return replace(row, caption=caption, alternatives=tuple(alternatives), language=str(self.language))


def validate_model_language(name: str, training: Mapping[str, Any], tag: str | None) -> None:
    """Raise `CutlineError` if the model `name`, whose training record is `training`, cannot give captions in `tag`."""
    if not (language := resolve_language(tag)) or (source := _get_output_language(training)) == ENGLISH:
        return
    if source and not source.matches(language):
        raise CutlineError(
            f"{name} was trained on captions in {source.name}, and only English can be translated. "
            f"Pass {format_parameter('language', str(source))}, or use another {format_parameter('model')}."
        )
    if not source and language.code == ENGLISH.code:
        raise CutlineError(f"{name} was trained on captions that are not in English.")


def _get_output_language(training: Mapping[str, Any]) -> Language | None:
    """Return None for an undetermined language other than English. Models of 0.1.0 record only a few references."""
    if tag := training.get("language"):
        language = Language.parse(tag)
        return ENGLISH if language and language.code == ENGLISH.code else language
    examples = (training.get("comparison") or {}).get("examples", ())
    return ENGLISH if is_english(example["reference"] for example in examples) else None
