"""Train a cased subword (BPE) or word-level tokenizer on a collection's captions."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

EOS_TOKEN_ID = 0
"""The token that ends every caption. It is also the BOS token."""
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_UNKNOWN_TOKEN = "<unknown>"
MAX_CAPTION_TOKENS = 256


@dataclass(frozen=True)
class VocabularyConfig:
    kind: Literal["subwords", "words"] = "subwords"
    size: int = 3000
    """The maximum vocabulary size. It is exceeded if the captions have more distinct characters than this."""
    min_count: int = 2
    """The minimum frequency of a subword or word in the vocabulary."""
    clip: int = MAX_CAPTION_TOKENS
    """Training captions are truncated to this many tokens."""
    vectors: str | None = None
    """A GloVe or word2vec text file that initializes the word embeddings."""
    tune_vectors: bool = True

    def __post_init__(self) -> None:
        if min(self.size, self.min_count) < 1:
            raise ValueError("size and min_count must be at least 1")
        if not 2 <= self.clip <= MAX_CAPTION_TOKENS:
            raise ValueError(f"clip must be from 2 to {MAX_CAPTION_TOKENS}")
        if not (self.vectors or self.tune_vectors):
            raise ValueError("tune_vectors=false needs a file in vocabulary.vectors")


def get_suppressed_token_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the byte fallback and unknown tokens, which a model reads but never generates."""
    return [
        token_id for name in (*_BYTE_TOKENS, _UNKNOWN_TOKEN) if (token_id := tokenizer.token_to_id(name)) is not None
    ]


def get_mask_token_id(tokenizer: Tokenizer) -> int | None:
    """Return the id of a pretrained tokenizer's [MASK] or <mask> token."""
    added_tokens = tokenizer.get_added_tokens_decoder().items()
    return next((token_id for token_id, token in added_tokens if token.content.strip("[]<>").lower() == "mask"), None)


def get_token_words(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each token that starts a word, and "" for every other token."""
    pieces = (str(tokenizer.id_to_token(token_id)) for token_id in range(tokenizer.get_vocab_size()))
    words = ((piece, piece.removeprefix("▁")) for piece in pieces)
    # Caseless scripts often have no spaces, so any of their tokens can start a word.
    return [
        word if word[:1].isalpha() and (piece != word or word.lower() == word.upper()) else "" for piece, word in words
    ]


def create_normalizer() -> normalizers.Normalizer:
    return normalizers.Sequence(
        [
            normalizers.NFC(),
            normalizers.Replace(Regex(r"\s+"), " "),
            normalizers.Strip(),
            # Research datasets are pretokenized ("the dog 's ball ."), which generated captions should not imitate.
            normalizers.Replace(Regex(r" (?=([.,]|'s|n't)( |$))"), ""),
        ]
    )


def train_tokenizer(texts: Sequence[str], config: VocabularyConfig) -> Tokenizer:
    model: Any
    trainer: Any
    if config.kind == "words":
        model, trainer, reserved_tokens = (
            models.WordLevel(unk_token=_UNKNOWN_TOKEN),
            trainers.WordLevelTrainer,
            [_UNKNOWN_TOKEN],
        )
    else:
        model, trainer, reserved_tokens = models.BPE(byte_fallback=True), trainers.BpeTrainer, _BYTE_TOKENS
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = create_normalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Split(Regex(r"▁?[\p{P}<>]"), "isolated")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    limits = {"vocab_size": config.size, "min_frequency": config.min_count}
    tokenizer.train_from_iterator(
        texts, trainer(**limits, special_tokens=["<end>", *reserved_tokens], show_progress=False)
    )
    # Added tokens would be matched in a caption that contains their text, such as "<end>".
    return Tokenizer.from_str(json.dumps({**json.loads(tokenizer.to_str()), "added_tokens": []}))
