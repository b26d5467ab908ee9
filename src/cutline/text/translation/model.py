"""A sequence-to-sequence model that translates English sentences: Marian (OPUS-MT), M2M-100 or T5."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cutline.errors import CutlineError, format_parameter
from cutline.runtime.adapters import merge_adapters
from cutline.runtime.auto_models import load_auto_model, load_tokenizer
from cutline.runtime.hub import ModelRepository
from cutline.runtime.memory import BatchSplitter
from cutline.text.languages import ENGLISH, Language

_BEAM_SIZE, _BATCH_SIZE = 4, 16
_MAX_SOURCE_TOKENS = 400
_T5_TASK_PREFIX = "translation_en_to_"
_SPECIAL_TOKEN_SETTINGS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "bad_words_ids")


class TranslationModel:
    def __init__(
        self, repository: ModelRepository, language: Language, device: str, adapters: Mapping[str, Tensor]
    ) -> None:
        """Raise `CutlineError`, before any weights are downloaded, if the model does not support `language`."""
        from transformers import GenerationConfig

        self._name, self._language = repository.name, language
        config = repository.read_json("config.json")
        if (model_type := config.get("model_type")) not in ("marian", "m2m_100", "t5"):
            raise CutlineError(
                f"{self._name} is a {model_type} model. "
                f"{format_parameter('translator')} must be an OPUS-MT (Marian), M2M-100 or T5 model."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Tokenization never calls it.
            self._tokenizer = load_tokenizer(repository)
        self._prefix, forced_token_id = self._select_target(model_type, config)
        network = load_auto_model(repository, "AutoModelForSeq2SeqLM")  # In fp32, because T5 overflows in fp16.
        if network.missing_weights:
            raise CutlineError(f"{self._name} lacks weights that translation needs: {network.missing_weights[0]}.")
        settings = {name: getattr(network.generation_config, name) for name in _SPECIAL_TOKEN_SETTINGS}
        network.generation_config = GenerationConfig(**settings, forced_bos_token_id=forced_token_id)
        merge_adapters(network, adapters)
        self.network = network.to(device)

    def translate_sentences(self, sentences: Sequence[str], candidate_count: int = 1) -> list[list[str]]:
        """Return each sentence's translations, best first. There is none if it is too long or the model loops."""
        token_ids = self._tokenizer([self._prefix + text for text in sentences])["input_ids"] if sentences else []
        indices = [index for index, ids in enumerate(token_ids) if len(ids) <= _MAX_SOURCE_TOKENS]
        indices.sort(key=lambda index: len(token_ids[index]))
        translations, splitter = dict[int, list[str]](), BatchSplitter()
        for batch in batched(indices, _BATCH_SIZE):
            translate_batch = partial(self._translate_batch, candidate_count=candidate_count)
            translations.update(
                zip(batch, splitter.map_batch(translate_batch, [token_ids[i] for i in batch]), strict=True)
            )
        return [translations.get(index, []) for index in range(len(sentences))]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the tokens that the model would generate for each of `texts`."""
        return list(self._tokenizer(text_target=texts, truncation=True, max_length=_MAX_SOURCE_TOKENS)["input_ids"])

    def compute_logits(
        self, sources: Sequence[str], target_groups: Sequence[Sequence[list[int]]], padding_value: int
    ) -> tuple[Tensor, Tensor]:
        """Teacher forcing, with one group of targets per source. Return the logits and the padded targets."""
        device, config = self.network.device, self.network.generation_config
        texts, options = [self._prefix + text for text in sources], {"max_length": _MAX_SOURCE_TOKENS}
        inputs = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt", **options).to(device)
        rows = [index for index, group in enumerate(target_groups) for _ in group]
        targets = [torch.tensor(target, device=device) for group in target_groups for target in group]
        padded_targets = pad_sequence(targets, batch_first=True, padding_value=padding_value)  # (targets, length)
        logits: Tensor = self.network(
            encoder_outputs=(self.network.get_encoder()(**inputs).last_hidden_state[rows],),
            attention_mask=inputs["attention_mask"][rows],
            decoder_input_ids=F.pad(padded_targets[:, :-1].clamp(min=0), (1, 0), value=config.decoder_start_token_id),
            use_cache=False,
        ).logits
        return logits, padded_targets

    @torch.inference_mode()
    def _translate_batch(self, token_ids: Sequence[list[int]], candidate_count: int) -> list[list[str]]:
        inputs = self._tokenizer.pad({"input_ids": list(token_ids)}, return_tensors="pt").to(self.network.device)
        sequences = self.network.generate(
            **inputs,
            num_beams=max(_BEAM_SIZE, candidate_count),
            num_return_sequences=candidate_count,
            max_new_tokens=min(2 * inputs["input_ids"].shape[1] + 16, 500),  # Marian has 512 positions.
        )[:, 1:].tolist()  # The first token starts the decoder. M2M-100 uses its end token for that.
        texts = [self._decode_tokens(tokens) if self._tokenizer.eos_token_id in tokens else "" for tokens in sequences]
        return [list(filter(None, candidates)) for candidates in batched(texts, candidate_count)]

    def _decode_tokens(self, tokens: list[int]) -> str:
        if self.network.generation_config.forced_bos_token_id is not None:
            tokens = tokens[1:]
        return " ".join(self._tokenizer.decode(tokens, skip_special_tokens=True).split())

    def _select_target(self, model_type: str, config: dict[str, Any]) -> tuple[str, int | None]:
        """Return the prefix of each source text, and the token that each translation must start with."""
        tokenizer = self._tokenizer
        if model_type == "t5":
            tasks = config.get("task_specific_params") or {}
            tags = [name.removeprefix(_T5_TASK_PREFIX) for name in tasks if name.startswith(_T5_TASK_PREFIX)]
            return tasks[_T5_TASK_PREFIX + self._select_tag(tags)]["prefix"], None
        if model_type == "m2m_100":
            token_ids = getattr(tokenizer, "lang_code_to_id", {})
            tokenizer.src_lang, tokenizer.tgt_lang = "en", self._select_tag(token_ids)
            return "", token_ids[tokenizer.tgt_lang]
        # The converter writes the last part of the model's name as the target, and all other parts as the source.
        source = Language.parse((tokenizer.source_lang or "").rpartition("-")[2])
        if source and source.code != ENGLISH.code:
            raise CutlineError(f"{self._name} translates from {source.name}. Use a model that translates from English.")
        if tags := [token[2:-2] for token in tokenizer.supported_language_codes]:
            return f">>{self._select_tag(tags)}<< ", None
        if Language.parse(tokenizer.target_lang or ""):
            self._select_tag([tokenizer.target_lang])
        return "", None

    def _select_tag(self, tags: Iterable[str]) -> str:
        """Return the model's own tag for the target language. One with the same region or a script is preferred."""
        languages = {tag: language for tag in tags if (language := Language.parse(tag))}
        if matches := [tag for tag, language in languages.items() if language.matches(self._language)]:
            return min(
                matches, key=lambda tag: (languages[tag].region != self._language.region, not languages[tag].script)
            )
        supported = ", ".join(sorted(set(map(str, languages.values())))) or "no language"
        raise CutlineError(
            f"{self._name} does not translate into {self._language.name} ({self._language}). It supports {supported}. "
            f"Choose another {format_parameter('language')} or {format_parameter('translator')}."
        )
