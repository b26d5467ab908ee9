"""The list of annotators, and their combined output."""

import pkgutil
from collections.abc import Generator, Mapping, Sequence, Set
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.annotators.base import AnnotationOptions, Annotator
from cutline.annotators.human_values import HumanInputs, attach_annotations, find_human_inputs
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import normalize_column_name
from cutline.errors import CutlineError
from cutline.media.failures import map_each_success, zip_results
from cutline.media.images import PictureError
from cutline.outputs.fields import KEYWORDS, Annotations, FieldValue
from cutline.outputs.result import RESERVED_KEYS, Caption
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.text.languages import ENGLISH, is_english, resolve_language
from cutline.text.translation.translator import load_translator

if TYPE_CHECKING:
    from cutline.annotators.translation import KeywordTranslator

ANNOTATORS = {
    "keywords": "cutline.annotators.keywords:KeywordAnnotator",
    "auto_keywords": "cutline.annotators.auto_keywords:AutoKeywordAnnotator",
    "attributes": "cutline.annotators.attributes:AttributeAnnotator",
    "ocr": "cutline.annotators.ocr:OcrAnnotator",
}
"""The class of each annotator, in the order of the output columns. The key names it in an output's stored settings."""

_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16, 512


class AnnotatorSet:
    """The annotators that `options` enable."""

    def __init__(
        self,
        options: AnnotationOptions,
        model: str | None,
        runtime: RuntimeConfig,
        language: str | None = None,
        translator: str | Path | None = None,
    ) -> None:
        self._annotators: dict[str, Annotator] = {
            name: annotator
            for name, class_path in ANNOTATORS.items()
            if (annotator := pkgutil.resolve_name(class_path).from_options(options, model, runtime))
        }
        self.fields = [field for annotator in self._annotators.values() for field in annotator.fields]
        self._keyword_translator = self._load_keyword_translator(options, language, translator, runtime)
        self._human_inputs: Mapping[str, HumanInputs] = {}
        used_names = set(map(normalize_column_name, RESERVED_KEYS))
        for field in self.fields:
            if (name := normalize_column_name(field.name)) in used_names:
                raise CutlineError(f"The output already has a field named {field.name!r}. Choose another name.")
            used_names.add(name)

    @property
    def settings(self) -> dict[str, str | None]:
        return self.select_settings({field.name for field in self.fields})

    def select_settings(self, field_names: Set[str]) -> dict[str, str | None]:
        """Return the settings of these fields' annotators. Only `keywords` is always present, as in old outputs."""
        settings: dict[str, str | None] = {"keywords": None} | {
            name: annotator.fingerprint
            for name, annotator in self._annotators.items()
            if any(field.name in field_names for field in annotator.fields)
        }
        if self._keyword_translator and KEYWORDS.name in field_names:
            settings["keyword_translator"] = self._keyword_translator.fingerprint
        return settings

    def fit(
        self, samples: Sequence[Sample], executor: Executor, reads_all_columns: bool = False
    ) -> Mapping[str, HumanInputs]:
        """Pass the human values among `samples` to the annotators, and return them. This may change `settings`."""
        inputs = self._human_inputs = find_human_inputs(samples, self.fields, reads_all_columns) if self.fields else {}
        examples = {
            field.name: [
                (sample, field.decode_cell(text))
                for sample in samples
                if (human_input := inputs.get(sample.name, {}).get(field)) and (text := human_input.text)
            ]
            for field in self.fields
            if field.is_supervised
        }
        for annotator in self._annotators.values():
            annotator.fit(examples, executor)
        return inputs

    def annotate(self, samples: Sequence[Sample], executor: Executor) -> Generator[Annotations | PictureError]:
        """Yield for each sample, in order, the computed values of all fields or the first annotator's error.

        The annotators take turns on chunks of growing size. Each then finds the previous one's features in the store,
        and the first results come early. Ray workers run one job at a time, so they get a single chunk.
        """
        start, chunk_size = 0, len(samples) if executor.is_distributed else _MIN_CHUNK_SIZE
        while chunk := samples[start : start + chunk_size]:
            stages = []
            for annotator in self._annotators.values():
                with closing(annotator.annotate(chunk, executor)) as stream:
                    stages.append(list(stream))
            rows = list(map_each_success(self._merge_values, zip_results(*stages)))
            yield from self._keyword_translator.translate_rows(rows) if self._keyword_translator else rows
            start, chunk_size = start + chunk_size, min(2 * chunk_size, _MAX_CHUNK_SIZE)

    def attach(self, row: Caption, computed: Annotations | PictureError) -> Caption:
        """Return `row` with its fields, in which the human values that `fit` found replace the `computed` ones."""
        if isinstance(computed, PictureError):
            return Caption(row.image, "", 0.0, row.id, row.error or str(computed))
        return attach_annotations(row, computed, self._human_inputs.get(row.image, {}))

    def _load_keyword_translator(
        self, options: AnnotationOptions, tag: str | None, translator: str | Path | None, runtime: RuntimeConfig
    ) -> KeywordTranslator | None:
        """A list of keywords that is not in English is assumed to be in the requested language."""
        if not (language := resolve_language(tag, translator)) or language.code == ENGLISH.code:
            return None
        words: list[str] = next((a.words for a in self._annotators.values() if hasattr(a, "words")), [])
        kept_words = [] if is_english(words) else words
        if KEYWORDS not in self.fields or (kept_words and not options.auto_keywords):
            return None
        from cutline.annotators.translation import KeywordTranslator

        return KeywordTranslator(load_translator(translator, language, runtime.device), runtime, kept_words)

    def _merge_values(self, rows: Sequence[Sequence[FieldValue]]) -> Annotations:
        return dict(zip(self.fields, chain.from_iterable(rows), strict=True))
