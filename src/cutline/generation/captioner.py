"""`Captioner`: generates captions from image features with a decoder, its tokenizer and logits processors."""

from collections.abc import ItemsView, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from math import exp

from tokenizers import Tokenizer

from cutline.generation.beam_search import Hypothesis, LogitsProcessor, run_beam_search
from cutline.generation.config import Candidate, DecodingConfig
from cutline.generation.logits_processors import NoRepeatNGram, SuppressTokens
from cutline.models.decoder import Decoder
from cutline.runtime.memory import BatchSplitter
from cutline.text.truncation import trim_incomplete_phrase
from cutline.text.vocabulary import get_suppressed_token_ids
from cutline.vision.features import FeatureBatch
from cutline.vision.store import ImageFeatures


@dataclass(frozen=True)
class Captioner:
    decoder: Decoder
    tokenizer: Tokenizer
    config: DecodingConfig
    logits_processors: Sequence[LogitsProcessor] = ()
    max_sequences: int = 640
    """The maximum number of beams in a batch, summed over its images."""
    append_period: bool = False
    """Whether to append a period to a caption that was truncated to its last complete phrase."""

    @property
    def batch_size(self) -> int:
        return max(1, self.max_sequences // self.config.beam)

    def __call__(self, images: Iterable[ImageFeatures]) -> Iterator[tuple[str, float]]:
        """Yield each image's best caption and its confidence, in order, without rescoring."""
        splitter = BatchSplitter()
        for batch in batched(images, self.batch_size, strict=False):
            for (text, hypothesis), *_ in splitter.map_batch(self._run_search, batch):
                yield text, exp(hypothesis.log_probability)

    def generate_candidates(
        self, batch: Sequence[ImageFeatures], *extra_processors: LogitsProcessor
    ) -> list[list[Candidate]]:
        """Return each image's distinct captions, best first. `extra_processors` run after `logits_processors`."""
        return [
            [Candidate(text, hypothesis.log_probability, hypothesis.score) for text, hypothesis in n_best]
            for n_best in self._run_search(batch, *extra_processors)
        ]

    def _run_search(
        self, batch: Sequence[ImageFeatures], *extra_processors: LogitsProcessor
    ) -> list[ItemsView[str, Hypothesis]]:
        processors = list(self.logits_processors)
        processors += (
            SuppressTokens([self.decoder.end], first_step_only=True),
            NoRepeatNGram(self.config.no_repeat),
            *extra_processors,
        )
        seeds = [int(features.key, 16) for features in batch]
        results = run_beam_search(self.decoder, FeatureBatch.from_features(batch), self.config, processors, seeds)
        return [self._deduplicate(hypotheses).items() for hypotheses in results]

    def _deduplicate(self, hypotheses: Sequence[Hypothesis]) -> dict[str, Hypothesis]:
        """Map each distinct text to its hypothesis, best first.

        Empty, truncated and suppressed hypotheses are kept only if there is no other.
        """
        decoded = [(self._decode_text(hypothesis), hypothesis) for hypothesis in hypotheses]
        decoded = [pair for pair in decoded if pair[0]] or decoded
        hypothesis_by_text: dict[str, Hypothesis] = {}
        for text, hypothesis in decoded:
            if not hypothesis_by_text or (
                hypothesis.is_finished == decoded[0][1].is_finished and hypothesis.is_allowed
            ):
                hypothesis_by_text.setdefault(text, hypothesis)
        return hypothesis_by_text

    def _decode_text(self, hypothesis: Hypothesis) -> str:
        text = " ".join(self.tokenizer.decode(hypothesis.tokens).split())
        if hypothesis.is_finished:
            return text
        text = trim_incomplete_phrase(text)
        return f"{text}." if self.append_period and text[-1:].isalnum() else text


def create_trained_captioner(decoder: Decoder, tokenizer: Tokenizer, config: DecodingConfig) -> Captioner:
    """Create the captioner for a decoder whose vocabulary Cutline trained."""
    return Captioner(decoder, tokenizer, config, [SuppressTokens(get_suppressed_token_ids(tokenizer))])
