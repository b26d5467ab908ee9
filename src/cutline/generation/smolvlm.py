"""Generation with SmolVLM: its own caption prompt, prompt sets, and the constraints that end a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf

import torch
from torch import Tensor

from cutline.generation.beam_search import Hypothesis, LogitsProcessor, run_beam_search
from cutline.generation.captioner import Captioner
from cutline.generation.config import Candidate, DecodingConfig, Prompt
from cutline.generation.guidance import GuidedDecoder
from cutline.generation.logits_processors import NoRepeatNGram, RestrictFirstToken, SuppressBigrams, SuppressTokens
from cutline.models.decoder import Decoder
from cutline.models.smolvlm.model import MultiPromptDecoder, SmolVLM, Suffix
from cutline.runtime.config import RuntimeConfig
from cutline.text.truncation import trim_incomplete_phrase
from cutline.text.vocabulary import MAX_CAPTION_TOKENS
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL, EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.regions import RegionEncoder, RegionsConfig

DEFAULT_PROMPT = "Provide a one-sentence caption for the provided image."
DEFAULT_DECODING = DecodingConfig(beam=3, length_penalty=0.7, max_tokens=40, no_repeat=4)

# Unconstrained, SmolVLM-256M begins four of five captions with "In this image".
_FIRST_WORDS = "A An Two Three Four Five Six Several Some Many People Children Men Women"
# A period after these does not end the sentence.
_ABBREVIATIONS = "St Mt Mr Mrs Ms Dr Jr No vs"
_MAX_SEQUENCES = 96


@dataclass(frozen=True)
class BaseModelConfig:
    """The base model of a LoRA adapter."""

    model: str = DEFAULT_CAPTION_MODEL
    revision: str | None = None
    prompt: str = DEFAULT_PROMPT


@dataclass(frozen=True)
class SingleSentenceConstraint:
    """Forces a caption to end exactly at the end of its first sentence."""

    terminator_ids: Sequence[int]
    abbreviation_ids: Sequence[int]
    eos_token_id: int
    requires_terminator: bool = True

    @classmethod
    def from_model(cls, model: SmolVLM, requires_terminator: bool = True) -> SingleSentenceConstraint:
        initials_and_digits = " ".join("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")
        return cls(
            _get_token_ids(model, '. ." ". ). .) !" ?" ! ?', ""),
            _get_token_ids(model, f"{_ABBREVIATIONS} {initials_and_digits}", "", "Ġ"),
            model.eos_token_id,
            requires_terminator,
        )

    def __call__(self, tokens: Tensor, log_probs: Tensor) -> None:
        if not tokens.shape[-1]:
            return
        is_terminator = torch.isin(tokens[..., -1], tokens.new_tensor(self.terminator_ids))
        is_sentence_end = is_terminator & ~torch.isin(
            tokens[..., -2:][..., 0], tokens.new_tensor(self.abbreviation_ids)
        )
        log_probs[is_sentence_end] = -inf
        log_probs[..., self.eos_token_id].masked_fill_(is_sentence_end, 0)
        if self.requires_terminator:
            log_probs[..., self.eos_token_id].masked_fill_(~is_terminator, -inf)


def load_smolvlm_encoder(name: str, revision: str | None, runtime: RuntimeConfig) -> RegionEncoder:
    return RegionEncoder(ImageEncoder(EncoderConfig(name, revision), runtime), RegionsConfig())


def create_lora_captioner(model: SmolVLM, decoder: Decoder, config: DecodingConfig) -> Captioner:
    """LoRA adapters learn how their captions begin and end, so no sentence constraint is applied."""
    return Captioner(decoder, model.tokenizer, config, [SuppressTokens(model.suppressed_token_ids)], _MAX_SEQUENCES)


def create_smolvlm_captioner(model: SmolVLM, prompt: str | None, config: DecodingConfig) -> Captioner:
    suppress_control_tokens = SuppressTokens(model.suppressed_token_ids)
    if prompt is not None:  # The answer may be a word, a list or a paragraph.
        config = replace(config, max_tokens=MAX_CAPTION_TOKENS, no_repeat=8)
        return Captioner(
            model.create_decoder(prompt), model.tokenizer, config, [suppress_control_tokens], _MAX_SEQUENCES // 2
        )

    logits_processors: list[LogitsProcessor] = [
        suppress_control_tokens,
        # Ġ is a space and Ċ a line break.
        SuppressTokens(_get_token_ids(model, "image images", "Ġ") + _get_token_ids(model, "Ċ ĊĊ", "")),
        SuppressBigrams(_get_token_ids(model, "the this", "Ġ"), _get_token_ids(model, "picture photo photograph", "Ġ")),
        RestrictFirstToken(_get_token_ids(model, _FIRST_WORDS, "Ġ")),
        SingleSentenceConstraint.from_model(model),
    ]
    return Captioner(
        model.create_decoder(DEFAULT_PROMPT),
        model.tokenizer,
        config,
        logits_processors,
        _MAX_SEQUENCES,
        append_period=True,
    )


def create_batch_decoder(model: SmolVLM, prompts: Sequence[str]) -> Decoder:
    """Return the decoder for one batch, with one of `prompts` for each image."""
    decoders = list(map(model.create_decoder, prompts))
    suffixes = [[Suffix(tuple(decoder.suffix_ids))] for decoder in decoders]
    return MultiPromptDecoder(model.network, decoders[0].prefix_ids, suffixes, model.eos_token_id)


def generate_replies(
    model: SmolVLM,
    features: FeatureBatch,
    prompt_sets: Sequence[Sequence[Prompt]],
    config: DecodingConfig,
    single_sentence: bool,
    seeds: Sequence[int],
    extra_processors: Sequence[LogitsProcessor] = (),
    is_tiled: bool = False,
) -> list[list[Candidate]]:
    """Return each image's replies: the greedy reply to each of its prompts, or the n-best list of its only prompt.

    All sets have the same guidance scales. With `is_tiled`, the tokens of `features` come from `SmolVLM.join_tiles`.
    """
    if is_independent := len(prompt_sets[0]) > 1:
        config = replace(config, beam=len(prompt_sets[0]), temperature=0)
    beam_prompts = prompt_sets if is_independent else [[prompt] * config.beam for (prompt,) in prompt_sets]
    decoder = _create_prompt_set_decoder(model, beam_prompts, is_tiled)
    processors: list[LogitsProcessor] = [
        SuppressTokens(model.suppressed_token_ids + _get_token_ids(model, "Ċ ĊĊ" * single_sentence, "")),
        NoRepeatNGram(config.no_repeat),
        *[SingleSentenceConstraint.from_model(model, requires_terminator=False)] * single_sentence,
        *extra_processors,
    ]
    results = run_beam_search(decoder, features, config, processors, seeds, is_independent)
    return [
        [
            _create_candidate(model, prompts[hypothesis.origin * is_independent].start, hypothesis)
            for hypothesis in (sorted(hypotheses, key=lambda item: item.origin) if is_independent else hypotheses)
        ]
        for prompts, hypotheses in zip(prompt_sets, results, strict=True)
    ]


def _create_prompt_set_decoder(model: SmolVLM, beam_prompts: Sequence[Sequence[Prompt]], is_tiled: bool) -> Decoder:
    """`beam_prompts` has the prompt of each beam of each image."""

    @cache
    def encode_prompt(prompt: Prompt) -> tuple[int, ...]:
        forced_text = "".join(f" {text}" for text in (prompt.lead_in, prompt.start) if text)
        return (*model.create_decoder(prompt.text).suffix_ids, *model.encode(forced_text))

    suffixes = [
        [Suffix(encode_prompt(prompt)) for prompt in prompts]
        + [Suffix(encode_prompt(prompt), sees_image=False) for prompt in prompts if prompt.guidance != 1]
        for prompts in beam_prompts
    ]
    prefix_ids, scales = model.create_decoder("").prefix_ids, [prompt.guidance for prompt in beam_prompts[0]]
    decoder = MultiPromptDecoder(
        model.network, prefix_ids[:-1] if is_tiled else prefix_ids, suffixes, model.eos_token_id
    )
    return GuidedDecoder(decoder, scales) if max(scales) > 1 else decoder


def _create_candidate(model: SmolVLM, start: str, hypothesis: Hypothesis) -> Candidate:
    """The words of `start` were not generated, so they count as certain."""
    text, word_log_probs = start, [0.0] * len(start.split())
    for length, log_prob in enumerate(hypothesis.token_log_probs[: len(hypothesis.tokens)], 1):
        text = start + model.tokenizer.decode(hypothesis.tokens[:length])
        word_log_probs += [0.0] * (len(text.split()) - len(word_log_probs))
        if word_log_probs and re.search(r"\w", model.tokenizer.decode(hypothesis.tokens[length - 1 : length])):
            word_log_probs[-1] += log_prob
    words = (text if hypothesis.is_finished else trim_incomplete_phrase(text)).split()
    return Candidate(" ".join(words), hypothesis.log_probability, hypothesis.score, tuple(word_log_probs[: len(words)]))


def _get_token_ids(model: SmolVLM, words: str, *prefixes: str) -> list[int]:
    token_ids = (model.tokenizer.token_to_id(prefix + word) for word in words.split() for prefix in prefixes)
    return [token for token in token_ids if token is not None]
