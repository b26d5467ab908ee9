"""Self-critical sequence training on CIDEr (Rennie et al. 2017), with a leave-one-out baseline (Luo 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cutline.generation.beam_search import Hypothesis, LogitsProcessor, run_beam_search
from cutline.generation.captioner import Captioner
from cutline.generation.logits_processors import SuppressTokens
from cutline.metrics.cider import compute_cider
from cutline.metrics.corpus import Corpus
from cutline.metrics.tokenizers import TOKENIZERS, select_tokenizer
from cutline.models.decoder import Trainable
from cutline.text.truncation import DANGLING_WORDS
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.training.distributed import ProcessGroup
from cutline.vision.features import FeatureBatch

_MAX_IDF_DOCUMENTS = 500


@dataclass(frozen=True)
class SelfCriticalConfig:
    epochs: int = 0
    """Self-critical epochs, which follow all other epochs."""
    samples: int = 5
    """Captions sampled per image."""
    learning_rate: float = 1e-4

    def __post_init__(self) -> None:
        if not (0 <= self.epochs <= 1000 and 2 <= self.samples <= 32 and self.learning_rate > 0):
            raise ValueError("epochs must be from 0 to 1000, samples from 2 to 32, and learning_rate above 0")


class SelfCriticalObjective:
    def __init__(self, captioner: Captioner, config: SelfCriticalConfig, references: Sequence[Sequence[str]]) -> None:
        self._captioner, self._sample_count = captioner, config.samples
        self._tokenize = TOKENIZERS[select_tokenizer(references)]
        subset = references[:: -(-len(references) // _MAX_IDF_DOCUMENTS)]
        self._idf_documents = [list(map(self._tokenize_with_eos, texts)) for texts in subset]

    def compute_loss(
        self, features: FeatureBatch, references: Sequence[Sequence[str]], seeds: Sequence[int], group: ProcessGroup
    ) -> Tensor:
        """If the batch is sharded over `group`, the mean of the processes' results is the loss of the global batch."""
        decoder = cast(Trainable, self._captioner.decoder)
        decoder.eval()  # Without dropout, the samples come from the same policy that is differentiated.
        device = features.tokens.device
        config = replace(self._captioner.config, beam=self._sample_count, temperature=1.0)
        suppress_empty = SuppressTokens([decoder.end], first_step_only=True)
        processors: list[LogitsProcessor] = [*self._captioner.logits_processors, suppress_empty]
        # Autocast's cache is disabled because casts cached without gradients would be reused in the forward pass.
        with torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type), cache_enabled=False):
            image_samples = run_beam_search(decoder, features, config, processors, seeds)
        rewards = self.compute_rewards(image_samples, references)
        advantages = (rewards - rewards.mean(1, keepdims=True)) * self._sample_count / (self._sample_count - 1)
        rows: list[list[tuple[int, int, float]]] = [[] for _ in image_samples]  # (input, target, advantage) per token
        for row, samples, sample_advantages in zip(rows, image_samples, advantages.tolist(), strict=True):
            for sample, advantage in zip(samples, sample_advantages, strict=True):
                target_ids = sample.tokens + [decoder.end] * sample.is_finished
                row += ((*pair, advantage) for pair in zip([EOS_TOKEN_ID, *sample.tokens], target_ids, strict=False))
        inputs, targets, weights = pad_sequence(list(map(torch.tensor, rows)), True).to(device).unbind(-1)
        token_losses = F.cross_entropy(
            decoder(features, inputs.long()).logits.flatten(0, 1), targets.long().flatten(), reduction="none"
        )
        return (token_losses * weights.flatten()).sum() / group.all_reduce_mean(torch.tensor(sum(map(len, rows))))

    def compute_rewards(
        self, image_samples: Sequence[Sequence[Hypothesis]], references: Sequence[Sequence[str]]
    ) -> np.ndarray:
        """Return the rewards, (images, samples).

        Plain CIDEr rewards endings such as "with a", so EOS counts as a word. The reward is 0 for a truncated caption,
        and for one that ends in a dangling word unless a reference ends in the same word.
        """
        candidates, candidate_references, is_complete = [], [], []
        for samples, texts in zip(image_samples, references, strict=True):
            tokenized_references = list(map(self._tokenize_with_eos, texts))
            reference_endings = {_get_last_word(text) for text in tokenized_references}
            for sample in samples:
                candidates.append(self._tokenize_with_eos(self._captioner.tokenizer.decode(sample.tokens)))
                candidate_references.append(tokenized_references)
                ending = _get_last_word(candidates[-1])
                is_complete.append(sample.is_finished and (ending not in DANGLING_WORDS or ending in reference_endings))
        scores = compute_cider(Corpus(candidates, candidate_references), self._idf_documents).image_scores
        return np.reshape(scores * is_complete, (len(image_samples), -1))

    def _tokenize_with_eos(self, text: str) -> str:
        return f"{self._tokenize(text)} <end>".lstrip()


def _get_last_word(text_with_eos: str) -> str:
    return text_with_eos.split()[-2:][0]
