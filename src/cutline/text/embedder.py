"""Text embeddings from SigLIP's text encoder or a sentence embedding model. A compiled model does not import torch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import load, save
from tokenizers import Encoding, Tokenizer

from cutline.errors import CutlineError
from cutline.progress import track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import WEIGHTS_FILENAME, ModelRepository
from cutline.runtime.loading import load_session
from cutline.runtime.session import Array, InferenceSession, ModelSpec, is_quantizable_block_weight
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute
from cutline.text.tokenizer_subset import TokenizerSubsetBuilder

if TYPE_CHECKING:
    from torch import nn

_VERSION = 3  # Increment when the network definitions change.
_DEFAULT_BATCH_SIZE = 64
_MAX_SUBSET_CHARACTERS = 12_000  # Above this, loading the full tokenizer is faster.
# A compiled model has a fixed sequence length. Captions fit the first; the last is sentence-transformers' limit.
_SEQUENCE_LENGTHS = {"bert": (32, 256), "mpnet": (32, 128, 384)}
_CALIBRATION_TEXTS = (
    "a photo of a ladder.",
    "a photo of a child.",
    "a screenshot of an app.",
    "two cyclists wait at a red light in the rain",
    "an old woman in a yellow apron slices bread on a wooden table, next to a bowl of plums.",
    "a gray cat sleeps on a radiator under a window",
    'a poster with the text "summer sale: 30% off" above a drawing of a lighthouse',
    "navy wool cardigan with brass buttons and two patch pockets, back view.",
    "a bar chart of monthly rainfall in 2019",
    "snow-covered peaks rise behind a lake, and a small boat with a white sail crosses the dark water at dusk",
    "a crowd cheers as a goalkeeper dives for the ball.",
    "a black-and-white portrait of a bearded man",
)


class TextEmbedder:
    """Embeds texts. `query_mode` is for a few texts at a time: it starts faster and compiles for batch size 1.

    Token embeddings are read from the weights file on demand, because SigLIP 2's table is twice the size of the rest of
    its text encoder. `allows_int8` halves the time, and moves a similarity to an image by about 0.002.
    """

    def __init__(
        self,
        model: str,
        revision: str | None,
        runtime: RuntimeConfig,
        *,
        query_mode: bool = False,
        allows_int8: bool = False,
    ) -> None:
        self.files = ModelRepository.resolve(model, revision)
        self._runtime = replace(runtime, int8=runtime.int8 and allows_int8)
        config = self.files.read_json("config.json")
        if config.get("model_type") not in ("siglip", *_SEQUENCE_LENGTHS):
            raise CutlineError(
                f"{model} is a {config.get('model_type')} model. Text embedding needs SigLIP, BERT or MPNet."
            )
        self._is_siglip = config["model_type"] == "siglip"
        self._config = config.get("text_config", config)
        self._sequence_lengths = (
            (self._config.get("max_position_embeddings", 64),)
            if self._is_siglip
            else _SEQUENCE_LENGTHS[config["model_type"]]
        )
        self._tokenizer_file, self._query_mode = self.files.fetch_file("tokenizer.json"), query_mode
        self._character_count = 0
        self._embedding_weight_name = (
            f"{'text_model.embeddings.token_embedding' if self._is_siglip else 'embeddings.word_embeddings'}.weight"
        )
        self._sessions: dict[int, InferenceSession] = {}

    @cached_property
    def cache_key(self) -> str:
        """A hash of everything that affects the embeddings."""
        return compute_cache_key("text", self.files.revision, self._config, str(self._runtime), _VERSION)

    def embed(self, texts: Sequence[str], *, quiet: bool = False) -> NDArray[np.float32]:
        """Return unnormalized embeddings, (texts, dimensions). Texts are lowercased, and truncated if too long."""
        lowercase_texts = [text.lower() for text in texts]
        unique_texts = list(dict.fromkeys(lowercase_texts))
        embeddings: dict[str, NDArray[np.float32]] = {}
        progress_bar = (
            nullcontext(lambda count: None)
            if quiet or self._query_mode
            else track_progress("Embedding texts", len(unique_texts))
        )
        with progress_bar as advance:
            for batch in batched(unique_texts, self._runtime.batch_size or _DEFAULT_BATCH_SIZE, strict=False):
                by_length: dict[int, dict[str, NDArray[np.float32]]] = {}
                for text, token_embeddings in zip(batch, self.load_token_embeddings(list(batch)), strict=True):
                    by_length.setdefault(len(token_embeddings), {})[text] = token_embeddings
                for group in by_length.values():
                    inputs = list(group.values())
                    embeddings.update(zip(group, self._get_session(inputs[0].shape)(inputs)[0], strict=True))
                advance(len(batch))
        return np.array([embeddings[text] for text in lowercase_texts], dtype=np.float32)

    def unload(self) -> None:
        """See `InferenceSession.unload`."""
        for session in self._sessions.values():
            session.unload()

    def is_within_max_length(self, text: str) -> bool:
        return not self.tokenize_texts([text.lower()])[0].overflowing

    @cached_property
    def _subset_builder(self) -> TokenizerSubsetBuilder:
        return TokenizerSubsetBuilder(self._tokenizer_file)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._configure_length(Tokenizer.from_file(str(self._tokenizer_file)))

    def _configure_length(self, tokenizer: Tokenizer) -> Tokenizer:
        tokenizer.enable_truncation(self._sequence_lengths[-1])
        if self._is_siglip:
            tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": self._sequence_lengths[0]})
        else:
            tokenizer.no_padding()
        return tokenizer

    def tokenize_texts(self, texts: list[str]) -> list[Encoding]:
        self._character_count += sum(map(len, texts))
        # The int8 encoder runs beside a caption model, and loading SigLIP 2's full tokenizer takes 500 MB.
        uses_subset = self._query_mode or self._runtime.int8 or self._character_count <= _MAX_SUBSET_CHARACTERS
        subset = self._subset_builder.build_tokenizer(texts) if uses_subset else None
        return list((self._configure_length(subset) if subset else self._tokenizer).encode_batch(texts))

    def load_token_embeddings(self, texts: list[str]) -> list[NDArray[np.float32]]:
        """Return each text's token embeddings, zero-padded to the shortest supported sequence length."""
        token_ids = [encoding.ids for encoding in self.tokenize_texts(texts)]
        with safe_open(self.files.fetch_file(WEIGHTS_FILENAME), "np") as file:
            table = file.get_slice(self._embedding_weight_name)
            rows = {token_id: table[token_id : token_id + 1] for token_id in set().union(*token_ids)}
        padding = [
            next(length for length in self._sequence_lengths if length >= len(ids)) - len(ids) for ids in token_ids
        ]
        return [
            np.pad(np.concatenate([rows[token_id] for token_id in ids], dtype=np.float32), ((0, pad_length), (0, 0)))
            for ids, pad_length in zip(token_ids, padding, strict=True)
        ]

    def _get_session(self, shape: tuple[int, ...]) -> InferenceSession:
        if shape[0] not in self._sessions:
            key = compute_cache_key("text", self.files.revision, self._config, shape, _VERSION)
            name = f"the text encoder of {self.files.name}"
            batch_size = 1 if self._query_mode else max(1, 256 // shape[0])
            spec = ModelSpec(
                name,
                key,
                self.build_network,
                partial(self._load_examples, shape),
                is_quantizable_block_weight,
                batch_size,
            )
            self._sessions[shape[0]] = load_session(spec, self._runtime)
        return self._sessions[shape[0]]

    def _load_examples(self, shape: tuple[int, ...]) -> list[NDArray[np.float32]]:
        if self._runtime.int8:
            return self.load_token_embeddings(list(_CALIBRATION_TEXTS))
        return [np.ones(shape, np.float32)]

    def build_network(self) -> nn.Module:
        from cutline.text.networks import MeanPooledBert, MeanPooledMPNet, SiglipTextEncoder

        if self._is_siglip:
            return SiglipTextEncoder(self.files.load_weights("text_model."), self._config)
        if self._config["model_type"] == "mpnet":
            return MeanPooledMPNet(self.files.load_weights(""), self._config, self._sequence_lengths[-1])
        return MeanPooledBert(self.files.load_weights(""), self._config)


def embed_words(
    words: list[str],
    repository: ModelRepository,
    runtime: RuntimeConfig,
    embed: Callable[[TextEmbedder, list[str]], Array] = TextEmbedder.embed,
) -> Array:
    """Return the result of `embed` in half precision, and cache it."""

    def compute_entry() -> bytes:
        embedder = TextEmbedder(repository.name, repository.revision, runtime)
        return save({"vectors": embed(embedder, words).astype(np.float16)})

    key = compute_cache_key(words, repository.revision, str(runtime), getattr(embed, "__name__", ""), _VERSION)
    return load(bytes(get_or_compute(get_cache_directory("words") / key, compute_entry)))["vectors"]
