"""Translation of the field `keywords`."""

from collections.abc import Sequence
from functools import cached_property

from cutline.media.failures import filter_successes
from cutline.media.images import PictureError
from cutline.models.dual_encoder.model import DualEncoder
from cutline.outputs.fields import KEYWORDS, Annotations, list_items
from cutline.runtime.config import RuntimeConfig
from cutline.text.translation.protected_spans import find_protected_spans
from cutline.text.translation.translator import Translator

_FIRST_CHOICE_MARGIN = 0.015  # A singular and its plural differ by less.


class KeywordTranslator:
    """A keyword has no context, so a translator often prefers a sense that no image shows, such as a committee's chair.

    SigLIP 2 is multilingual and was trained on image captions. It selects the candidate nearest to the keyword.
    """

    def __init__(self, translator: Translator, runtime: RuntimeConfig, kept_words: Sequence[str] = ()) -> None:
        """`kept_words` are already in the target language."""
        self._translator, self._runtime, self._translations = translator, runtime, {word: word for word in kept_words}
        self.fingerprint = f"{translator.language}/{translator.fingerprint}"

    def translate_rows(self, rows: Sequence[Annotations | PictureError]) -> list[Annotations | PictureError]:
        """A keyword that cannot be translated is kept."""
        keywords = dict.fromkeys(word for row in filter_successes(rows) for word in list_items(row[KEYWORDS]))
        pending = [keyword for keyword in keywords if keyword not in self._translations]
        for keyword, candidates in zip(pending, self._translator.list_keyword_translations(pending), strict=True):
            self._translations[keyword] = self._select_candidate(keyword, candidates)
        return [row if isinstance(row, PictureError) else self._replace_keywords(row) for row in rows]

    def _replace_keywords(self, row: Annotations) -> Annotations:
        return {**row, KEYWORDS: tuple(dict.fromkeys(self._translations[word] for word in list_items(row[KEYWORDS])))}

    def _select_candidate(self, keyword: str, candidates: list[str]) -> str:
        names = [keyword[start:end] for start, end in find_protected_spans(keyword)]
        # A copy of an English word would always be nearest, so it counts only as the translator's first choice.
        english_words = set(keyword.casefold().split()).difference(" ".join(candidates[:1] + names).casefold().split())
        candidates = [
            text
            for text in candidates
            if all(name in text for name in names) and english_words.isdisjoint(text.casefold().split())
        ]
        if len(candidates) < 2:
            return next(iter(candidates), keyword)
        embeddings = self._model.embedder.embed_texts([keyword, *candidates])
        similarities = embeddings[1:] @ embeddings[0]
        similarities[0] += _FIRST_CHOICE_MARGIN
        return candidates[int(similarities.argmax())]

    @cached_property
    def _model(self) -> DualEncoder:
        return DualEncoder(None, self._runtime)
