"""Greedy sequence-to-sequence decoding, with logits adjusted against copying the source and changing its facts."""

import re
from collections.abc import Iterator, Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.activations import NewGELUActivation

from cutline.errors import CutlineError
from cutline.runtime.auto_models import load_auto_model
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.text.paraphrases.checks import FACT_WORDS, NUMBER_WORDS, split_words

MAX_TOKENS = 128
"""A longer text gets no paraphrase."""
_TOKENS_PER_BATCH = 8192
_MAX_EXTRA_TOKENS = 6  # By which a paraphrase may be longer than its source.
# Logit offsets, chosen by inspecting flan-t5's paraphrases of training captions.
_COPY_PENALTY, _SKIP_PENALTY, _COVERAGE_BONUS = 3.5, 3.0, 2.0


class ParaphraseGenerator:
    def __init__(self, repository: ModelRepository, prompt: str, runtime: RuntimeConfig) -> None:
        self._prompt = prompt
        self._tokenizer = Tokenizer.from_file(str(repository.fetch_file("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        network = load_auto_model(repository, "AutoModelForSeq2SeqLM")
        if network.missing_weights:
            raise CutlineError(
                f"{repository.name} lacks weights such as {network.missing_weights[0]}. Use another model."
            )
        for module in list(network.modules()):
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU("tanh")  # The same function as one fused operation.
        # Replace the model's generation settings, such as a summarizer's minimum length.
        names = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
        special_token_ids = {name: getattr(network.generation_config, name) for name in names}
        network.generation_config = GenerationConfig(**special_token_ids)
        # Never fp16, in which T5 overflows.
        self._network = network.to(runtime.device, torch.bfloat16 if runtime.dtype == "bf16" else torch.float32)
        self._eos_token_ids = torch.tensor(special_token_ids["eos_token_id"], device=runtime.device).flatten()
        self._token_classes = _TokenClasses(
            self._tokenizer, len(network.get_output_embeddings().weight), self._eos_token_ids
        )

    def __call__(self, texts: Sequence[str]) -> Iterator[dict[str, str]]:
        """Yield batches of {text: paraphrase}. The paraphrase is "" if the text is unsupported or has no EOS."""
        # Texts are grouped by length, so that batches need no padding.
        groups: dict[tuple[int, int], list[tuple[str, list[int], list[int]]]] = {}
        unsupported = {}
        for text in texts:
            normalized = re.sub(r" (?=([.,!?;:]|'s|n't)( |$))", "", " ".join(text.split()))
            source = self._tokenizer.encode(normalized).ids
            if (
                len(source) > MAX_TOKENS
                or not split_words(normalized)
                or split_words(self._tokenizer.decode(source)) != split_words(normalized)
            ):
                unsupported[text] = ""
            else:
                prompt = self._tokenizer.encode(self._prompt.replace("{text}", normalized)).ids
                groups.setdefault((len(prompt), len(source)), []).append((text, prompt, source))
        if unsupported:
            yield unsupported
        for (length, _), group in sorted(groups.items()):
            batch_size = max(1, _TOKENS_PER_BATCH // length)
            for start in range(0, len(group), batch_size):
                batch, prompts, sources = zip(*group[start : start + batch_size], strict=True)
                outputs = self._generate_batch(prompts, sources)
                yield {
                    text: output and _match_final_period(text, output)
                    for text, output in zip(batch, outputs, strict=True)
                }

    @torch.inference_mode()
    def _generate_batch(self, prompts: Sequence[list[int]], sources: Sequence[list[int]]) -> list[str]:
        inputs, source = (torch.tensor(rows, device=self._eos_token_ids.device) for rows in (prompts, sources))
        generated = self._network.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=source.shape[1] + _MAX_EXTRA_TOKENS,
            logits_processor=[
                lambda tokens, logits: _adjust_logits(logits, tokens[:, 1:], source, self._token_classes)
            ],
        )[:, 1:]
        finished = torch.isin(generated, self._eos_token_ids).any(1).tolist()
        return [
            text * is_finished
            for text, is_finished in zip(self._tokenizer.decode_batch(generated.tolist()), finished, strict=True)
        ]


class _TokenClasses:
    """Token classes, as boolean masks or ids over the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Tensor) -> None:
        # Each token is decoded twice, because a decoder drops the leading space of a text.
        doubled = tokenizer.decode_batch([[token_id, token_id] for token_id in range(vocab_size)])
        pieces = [text[len(text) // 2 :] for text in doubled]

        def build_mask(pattern: str) -> Tensor:
            return torch.tensor(
                [bool(re.fullmatch(pattern, piece, re.I)) for piece in pieces], device=eos_token_ids.device
            )

        self.starts_word, self.is_word, self.is_space = build_mask(" .*"), build_mask(r" \w+"), build_mask(" ")
        self.is_alphanumeric = build_mask(r" \w+|\w\w+")
        self.is_fact, self.is_number = (
            build_mask(f" ({'|'.join(FACT_WORDS)})"),
            build_mask(f" ({'|'.join(NUMBER_WORDS)})"),
        )
        self.suffix_ids = build_mask("(?-i:s|ing|ed)").nonzero()[:, 0]
        self.article_ids = build_mask("(?-i:a)").nonzero()[:, 0]  # T5 tokenizes "a" as a space and a letter.
        self.is_special = build_mask("")
        # Unconstrained subwords form invalid words, so a new word is one token with an optional suffix.
        self.is_suppressed = (~self.starts_word | self.is_fact) & ~build_mask("(?-i:s|ing|ed|a|[.,])")
        self.is_suppressed[eos_token_ids] = False


def _adjust_logits(logits: Tensor, generated: Tensor, source: Tensor, classes: _TokenClasses) -> Tensor:
    """Adjust `logits` (batch, vocab_size), given `generated` (batch, steps) and `source` (batch, length)."""
    step, length = generated.shape[1], source.shape[1]
    next_source_token = source[:, min(step, length - 1), None]  # (batch, 1): the next token of a verbatim copy.
    # The first word is forced, because small models otherwise drop articles and capitals.
    if classes.is_special[source[0, :step]].all():
        return logits.fill_(-torch.inf).scatter_(1, next_source_token, 0.0)
    source_logits, last_token = logits.gather(1, source), generated[:, -1:]
    logits.masked_fill_(classes.is_suppressed, -torch.inf)
    logits[:, classes.suffix_ids] = logits[:, classes.suffix_ids].masked_fill(~classes.is_word[last_token], -torch.inf)
    logits[:, classes.article_ids] = logits[:, classes.article_ids].masked_fill(
        ~classes.is_space[last_token], -torch.inf
    )

    is_unused = (source[:, :, None] == source[:, None]).sum(2) > (source[:, :, None] == generated[:, None]).sum(2)
    source_logits += _COVERAGE_BONUS * (is_unused & classes.is_alphanumeric[source])
    if step < length:
        # Until the output differs from the source, a new word is favored over copying or skipping a source word.
        is_copying = (generated == source[:, :step]).all(1, keepdim=True)
        can_diverge = (
            is_copying
            & classes.starts_word[next_source_token]
            & ~classes.is_fact[next_source_token]
            & ~classes.is_number[last_token]
        )
        source_logits -= (_COPY_PENALTY + _COVERAGE_BONUS) * can_diverge
        source_logits -= _SKIP_PENALTY * (is_copying & (source != next_source_token) & classes.is_alphanumeric[source])
    return logits.scatter_(1, source, source_logits)


def _match_final_period(source: str, paraphrase: str) -> str:
    """End `paraphrase` with a period only if `source` does."""
    return " ".join(paraphrase.split()).rstrip(" .,") + "." * source.rstrip().endswith(".")
