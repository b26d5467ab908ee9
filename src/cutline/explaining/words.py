"""Splits a text into words, and aligns the words with a model's tokens."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers
from torch import Tensor

from cutline.text.vocabulary import EOS_TOKEN_ID

type Span = tuple[int, int]

# In scripts that are written without spaces, each character counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ALPHANUMERIC_RUN = rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}\p{{M}}\u200c\u200d])+"
_WORD = rf"(?:{_UNSPACED}|\p{{So}})\p{{M}}*|{_ALPHANUMERIC_RUN}(?:(?:[-'\u2019]|(?<=\d)[.,](?=\d)){_ALPHANUMERIC_RUN})*"


def find_word_spans(text: str) -> list[Span]:
    """Return the start and end offset of each word. Punctuation is excluded."""
    splitter = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return [span for _, span in splitter.pre_tokenize_str(text)]


def locate_words(words: Sequence[str], text: str) -> list[Span]:
    """Return the spans of `words`, which must occur in `text` verbatim and in order."""
    spans, end = [], 0
    for word in words:
        start = text.index(word, end)
        spans.append((start, end := start + len(word)))
    return spans


class PackedTexts(NamedTuple):
    """The texts of one image, packed into one row of decoder input."""

    tokens: Tensor  # (1, positions)
    input_mask: Tensor  # (words, positions): 1 where the input token belongs to the word

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: Tokenizer, prefix: str = "") -> PackedTexts:
        """`prefix` is the text that the model generates before its first word."""
        encodings = [tokenizer.encode(prefix + text, add_special_tokens=False) for text in texts]
        tokens = torch.tensor([[token for encoding in encodings for token in (EOS_TOKEN_ID, *encoding.ids)]])
        masks = []
        text_offsets = accumulate((len(encoding.ids) + 1 for encoding in encodings), initial=1)
        for text, encoding, text_offset in zip(texts, encodings, text_offsets, strict=False):
            starts, ends = torch.tensor(encoding.offsets).view(-1, 2).T - len(prefix)
            # The preceding space belongs to the word, even if it is a separate token.
            padded_spans = [(start - (f" {text}"[start] == " "), end) for start, end in find_word_spans(text)]
            spans = torch.tensor(padded_spans).view(-1, 2, 1)
            mask = torch.zeros(len(spans), tokens.shape[1])
            mask[:, text_offset : text_offset + len(starts)] = (starts < spans[:, 1]) & (ends > spans[:, 0])
            masks.append(mask)
        return cls(tokens, torch.cat(masks))

    @property
    def target_mask(self) -> Tensor:
        """(words, positions): 1 where the target token belongs to the word."""
        return self.input_mask.roll(-1, 1)

    def compute_word_log_probs(self, logits: Tensor) -> Tensor:
        """Return the log-probability of each word, as (images, words)."""
        targets = self.tokens.roll(-1, 1).expand(len(logits), -1)[..., None]
        return logits.float().log_softmax(-1).gather(-1, targets)[..., 0] @ self.target_mask.T

    def to(self, device: str) -> PackedTexts:
        return PackedTexts(self.tokens.to(device), self.input_mask.to(device))
