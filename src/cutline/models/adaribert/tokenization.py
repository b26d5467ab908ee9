"""BERT tokenization that maps each token to its word, for whole-word masking."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from cutline.errors import CutlineError
from cutline.runtime.session import Array
from cutline.text.parts_of_speech import tag_adjectives
from cutline.text.vocabulary import get_mask_token_id


class MaskedText(NamedTuple):
    tokens: Array  # (tokens,): the original token ids
    is_masked: Array  # (tokens,): true where the input is the mask token


@dataclass(frozen=True, eq=False)
class TokenizedText:
    tokens: Array  # (tokens,)
    word_indices: Array  # (tokens,): each token's word index, or -1 for special tokens
    words: list[str]
    """The words as they appear in the text. A punctuation mark counts as a word."""

    @cached_property
    def is_adjective(self) -> Array:
        return np.array(tag_adjectives(self.words), bool)

    def mask_words(self, is_word_masked: Array) -> MaskedText:
        """Mask every token of the words for which `is_word_masked` is true."""
        return MaskedText(self.tokens, np.append(is_word_masked, False)[self.word_indices])

    @property
    def unmasked(self) -> MaskedText:
        return self.mask_words(np.zeros(len(self.words), bool))


class WordTokenizer:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_tokens)
        tokenizer.encode_special_tokens = True  # A literal "[MASK]" in a text is encoded as plain text.
        if (mask_token_id := get_mask_token_id(tokenizer)) is None or tokenizer.encode("").special_tokens_mask != [
            1,
            1,
        ]:
            raise CutlineError("This tokenizer lacks a mask token, or start and end tokens. Name another bert.model.")
        self.mask_token_id = mask_token_id

    def tokenize(self, texts: Sequence[str]) -> list[TokenizedText]:
        texts, results = [text.encode(errors="replace").decode() for text in texts], []
        for text, encoding in zip(texts, self.tokenizer.encode_batch(texts), strict=True):
            spans: dict[int, tuple[int, int]] = {}
            for word_id, (start, end) in zip(encoding.word_ids, encoding.offsets, strict=True):
                if word_id is not None and text[start:end].strip():
                    spans[word_id] = spans.get(word_id, (start, end))[0], end
            index_by_word_id: dict[int | None, int] = {word_id: index for index, word_id in enumerate(spans)}
            word_indices = np.array([index_by_word_id.get(word_id, -1) for word_id in encoding.word_ids])
            results.append(
                TokenizedText(np.array(encoding.ids), word_indices, [text[a:b].strip() for a, b in spans.values()])
            )
        return results
