"""The rescorers `objects` and `similar-objects`: a bonus during the search for mentioning detected objects.

Each object earns the bonus once, however many tokens its name has.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cutline.datasets.labels import generate_plurals, parse_label_phrases
from cutline.generation.rescoring.config import ObjectsConfig, SimilarObjectsConfig
from cutline.media.failures import require_success
from cutline.media.images import ImageSource
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.text.embedder import TextEmbedder, embed_words
from cutline.text.truncation import DANGLING_WORDS
from cutline.vision.detector import Detector

type TokenIds = tuple[int, ...]


class _MatchState(NamedTuple):
    """The state of name matching after a caption prefix."""

    mentioned: frozenset[int]
    name_prefix: TokenIds
    """The longest suffix of the caption that is a prefix of an object name."""


class _MentionTracker:
    """Tracks mentions of one image's objects.

    A caption's bonus is 1 per mentioned object, plus the completed fraction of a name that is in progress.
    """

    def __init__(self, object_names: Sequence[Collection[TokenIds]], is_continuation: Array) -> None:
        self._is_continuation = is_continuation
        # Maps a name prefix to the completed fraction of each object's name.
        self._progress: dict[TokenIds, dict[int, float]] = {}
        self._next_tokens: dict[TokenIds, set[int]] = {}
        for object_index, names in enumerate(object_names):
            for name in names:
                for length in range(1, len(name) + 1):
                    progress = self._progress.setdefault(name[:length], {})
                    progress[object_index] = max(progress.get(object_index, 0.0), length / len(name))
                    self._next_tokens.setdefault(name[: length - 1], set()).add(name[length - 1])
        self._states: dict[TokenIds, _MatchState] = {(): _MatchState(frozenset(), ())}
        self._deltas: dict[_MatchState, tuple[float, float, Array, Array]] = {}

    def compute_deltas(self, caption: TokenIds) -> tuple[float, float, Array, Array]:
        """Return the change in bonus for each possible next token.

        The values are: the change for a token that continues a word, the change for a token that starts one, the ids of
        the tokens that start or extend a name, and the changes for those tokens.
        """
        if caption not in self._states:
            self._states[caption] = self._advance_state(self._states[caption[:-1]], caption[-1])
        if (state := self._states[caption]) not in self._deltas:
            bonus, name_prefix = self._compute_bonus(state), state.name_prefix
            name_tokens = list(
                set().union(*(self._next_tokens.get(name_prefix[start:], ()) for start in range(len(name_prefix) + 1)))
            )
            name_deltas = np.array(
                [self._compute_bonus(self._advance_state(state, token)) - bonus for token in name_tokens], np.float32
            )
            default_deltas = len(state.mentioned) - bonus, len(self._complete_mentions(state)) - bonus
            self._deltas[state] = (*default_deltas, np.array(name_tokens, np.int64), name_deltas)
        return self._deltas[state]

    def _advance_state(self, state: _MatchState, token: int) -> _MatchState:
        tokens = (*state.name_prefix, token)
        name_prefix = next((tokens[start:] for start in range(len(tokens)) if tokens[start:] in self._progress), ())
        return _MatchState(
            state.mentioned if self._is_continuation[token] else self._complete_mentions(state), name_prefix
        )

    def _complete_mentions(self, state: _MatchState) -> frozenset[int]:
        """Return the objects mentioned if the word ends here. Waiting for that keeps "carpet" from matching "car".

        One name counts for at most one object.
        """
        completed = [index for index, fraction in self._get_partial_matches(state).items() if fraction == 1]
        return state.mentioned.union(completed[:1])

    def _compute_bonus(self, state: _MatchState) -> float:
        return len(state.mentioned) + max(self._get_partial_matches(state).values(), default=0.0)

    def _get_partial_matches(self, state: _MatchState) -> dict[int, float]:
        return {
            index: fraction
            for index, fraction in self._progress.get(state.name_prefix, {}).items()
            if index not in state.mentioned
        }


class ObjectMentionBonus:
    """The logits processor for one search.

    A partial bonus keeps a multi-token name in the beam, and is subtracted if the name is not completed.
    """

    def __init__(
        self, names_by_image: Sequence[Sequence[Collection[TokenIds]]], is_continuation: Array, weight: float
    ) -> None:
        """`names_by_image` holds each object's names. `is_continuation` marks the tokens that continue a word."""
        self._names_by_image, self._is_continuation, self._weight = names_by_image, is_continuation, weight
        self._trackers: list[_MentionTracker] = []

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        vocab_size = log_probs.shape[-1]
        if not tokens.shape[-1]:  # A model may have more outputs than its tokenizer has tokens.
            padding = max(0, vocab_size - len(self._is_continuation))
            self._is_continuation = np.pad(self._is_continuation, (0, padding))[:vocab_size]
            self._trackers = [_MentionTracker(names, self._is_continuation) for names in self._names_by_image]
        tracked_beams = zip(self._trackers, tokens.tolist(), strict=True)
        beam_deltas = [
            tracker.compute_deltas(tuple(caption)) for tracker, captions in tracked_beams for caption in captions
        ]
        continuation_deltas, boundary_deltas, name_tokens, name_deltas = zip(*beam_deltas, strict=True)
        default_deltas = np.array([continuation_deltas, boundary_deltas], np.float32)[..., None]
        deltas = np.where(self._is_continuation, default_deltas[0], default_deltas[1])  # (images * beams, vocab_size)
        beam_indices = np.repeat(np.arange(len(beam_deltas)), list(map(len, name_tokens)))
        deltas[beam_indices, np.concatenate(name_tokens)] = np.concatenate(name_deltas)
        log_probs.add_(torch.from_numpy(deltas).to(log_probs.device).view_as(log_probs), alpha=self._weight)

    def keep(self, images: Tensor) -> None:
        self._trackers = [self._trackers[image] for image in images.tolist()]


_WORD_START_MARKERS = ("▁", "Ġ")  # In Cutline's vocabularies and in byte-level BPE, respectively.


class ObjectRescorer:
    def __init__(
        self, tokenizer: Tokenizer, config: ObjectsConfig, similar: SimilarObjectsConfig | None, runtime: RuntimeConfig
    ) -> None:
        self._tokenizer, self._weight = tokenizer, (similar or config).weight
        self._detector = Detector(
            config.model,
            config.revision,
            threshold=config.min_score,
            device=runtime.device,
            batch_size=runtime.batch_size,
        )
        token_ids = range(tokenizer.get_vocab_size())
        is_word_start = [str(tokenizer.id_to_token(token_id)).startswith(_WORD_START_MARKERS) for token_id in token_ids]
        pieces = [piece.strip() for piece in tokenizer.decode_batch([[token_id] for token_id in token_ids])]
        self._is_continuation = np.array([piece[:1].isalnum() for piece in pieces]) & ~np.array(is_word_start)
        words = {
            piece.lower() for piece, is_start in zip(pieces, is_word_start, strict=True) if is_start and piece.isalpha()
        }
        self._similar_words = (
            _SimilarWordIndex(sorted(words - set(DANGLING_WORDS)), similar, runtime) if similar else None
        )
        self._names_by_label: dict[str, set[TokenIds]] = {}

    def create_logits_processor(self, images: Sequence[ImageSource]) -> ObjectMentionBonus:
        detections = map(require_success, list(self._detector.detect(images)))
        names_by_image = [
            [self._tokenize_label(label) for label in dict.fromkeys(detection.labels)] for detection in detections
        ]
        return ObjectMentionBonus(names_by_image, self._is_continuation, self._weight)

    def _tokenize_label(self, label: str) -> set[TokenIds]:
        if label not in self._names_by_label:
            phrases = parse_label_phrases(label)
            phrases += self._similar_words.find_similar(phrases) if self._similar_words and phrases else []
            forms = {form for phrase in phrases for form in (phrase, *generate_plurals(phrase))}
            cased_forms = {case(form) for form in forms for case in (str.lower, str.capitalize, str.title, str.upper)}
            names = {text: self._tokenizer.encode(f" {text}", add_special_tokens=False).ids for text in cased_forms}
            # A word-level vocabulary encodes missing words as the unknown token, which must not earn a bonus.
            self._names_by_label[label] = {
                tuple(ids) for text, ids in names.items() if self._tokenizer.decode(ids).strip() == text
            }
        return self._names_by_label[label]


class _SimilarWordIndex:
    """Finds the single-token words within `config.distance` (cosine distance) of a label."""

    def __init__(self, words: list[str], config: SimilarObjectsConfig, runtime: RuntimeConfig) -> None:
        self._words, self._max_distance = words, config.distance
        self._embedder = TextEmbedder(config.model, config.revision, runtime)
        self._embeddings = l2_normalize(
            embed_words(words, ModelRepository.resolve(config.model, config.revision), runtime)
        )

    def find_similar(self, phrases: list[str]) -> list[str]:
        if not self._words:
            return []
        cosines = self._embeddings @ l2_normalize(self._embedder.embed(phrases)).T  # (words, phrases)
        return [self._words[index] for index in np.flatnonzero(1 - cosines.max(1) <= self._max_distance)]
