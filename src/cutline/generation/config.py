"""Decoding settings, and the candidate captions that decoding returns."""

from dataclasses import dataclass
from typing import NamedTuple

from cutline.text.vocabulary import MAX_CAPTION_TOKENS

MAX_BEAM = 64
DOUBTFUL_THRESHOLD = 0.43
"""For pretrained models: the 20th percentile of SmolVLM's confidence on Flickr8k's validation images."""
UNKNOWN_CONFIDENCE = 0.5
"""The confidence of a candidate that has no log-probability."""


class Prompt(NamedTuple):
    """A prompt together with the forced beginning of its reply."""

    text: str
    lead_in: str = ""
    """The first words of the reply, which are not part of the caption."""
    start: str = ""
    """The words after `lead_in`, with which the caption begins."""
    guidance: float = 1.0
    """The scale of classifier-free guidance. 1 turns it off."""


class Candidate(NamedTuple):
    text: str
    log_probability: float | None = None
    """The mean per token, before logits processors. None if the backend does not report it."""
    score: float = 0.0
    """The backend's ranking score, to which rescorers add theirs."""
    word_log_probs: tuple[float, ...] = ()
    """For each item of `text.split()`, the sum over its tokens. Empty if the backend does not report them."""


class Verdict(NamedTuple):
    """A verifier's judgment of a caption."""

    confidence: float
    is_doubtful: bool
    weakest_phrase: str | None


@dataclass(frozen=True)
class DecodingConfig:
    beam: int = 5
    """The beam width. When sampling, the number of samples from which the best is selected."""
    temperature: float = 0.0
    """A value above zero selects sampling instead of beam search."""
    length_penalty: float = 0.6
    """A caption's log-probability is divided by its length to this power."""
    max_tokens: int = 0
    """The maximum caption length. With 0, training infers it from the captions."""
    no_repeat: int = 0
    """The size of the n-grams that may not repeat in a caption. With 0, training infers it from the captions."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= MAX_BEAM:
            raise ValueError(f"beam must be from 1 to {MAX_BEAM}, not {self.beam}")
        if not (self.temperature == 0 or 0.001 <= self.temperature <= 100):
            raise ValueError(f"temperature must be 0, or from 0.001 to 100, not {self.temperature}")
        if not 0 <= self.max_tokens <= MAX_CAPTION_TOKENS:
            raise ValueError(f"max_tokens must be from 0 to {MAX_CAPTION_TOKENS}, not {self.max_tokens}")
        if not 0 <= self.length_penalty <= 5:
            raise ValueError(f"length_penalty must be from 0 to 5, not {self.length_penalty}")
        if min(self.no_repeat, self.seed) < 0:
            raise ValueError("no_repeat and seed must not be negative")
