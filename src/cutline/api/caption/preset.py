"""Applies a preset: builds each image's prompts, then cleans and verifies the replies and composes the caption."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from cutline.api.caption.template import create_field_lookup
from cutline.backends.base import BackendResult, CaptionBackend, CaptionRequest
from cutline.datasets.product_facts import read_product_facts
from cutline.datasets.sample import Sample
from cutline.generation.config import Candidate, DecodingConfig, Prompt
from cutline.generation.presets import Preset, PromptConfig, join_product_facts
from cutline.generation.verification import VERIFIER_VERSION, Subject, Verifier
from cutline.media.failures import batch_results, filter_successes
from cutline.media.images import ImageSource, PictureError
from cutline.media.remote.fetching import prefetch_batches
from cutline.runtime.session import Array
from cutline.storage.cache import compute_cache_key
from cutline.text.sentences import Sentence, find_phrase, format_sentence, limit_words, parse_sentences, truncate_words
from cutline.text.vocabulary import MAX_CAPTION_TOKENS
from cutline.vision.ocr.reader import TextReader

type Result = BackendResult | PictureError

_VERSION = 1
"""Increment it when the same replies are parsed or cleaned differently, which also affects unverified captions."""
_TOKENS_PER_WORD = 1.35
_MAX_FIELD_LENGTH = 400
_MAX_HEADLINE_WORDS = 12
_MIN_UNLOADING_BATCH_SIZE = 12  # Its KV cache needs as much memory as the verifier, whose reloading then costs 2%.
_WINDOW_SIZE = 32  # Per concurrent request. A window's labels are computed before its first request is sent.


class CaptionTask(NamedTuple):
    """What a worker needs to know about one sample."""

    prompt: str | None
    fields: Mapping[str, str] | None = None
    """The values of the preset's fields. None if the preset does not apply, as when the user gave a prompt."""
    visible_text: str | None = None


class _Item(NamedTuple):
    task: CaptionTask
    embedding: Array | PictureError | None


@dataclass(frozen=True)
class PresetRunner:
    preset: Preset
    backend: CaptionBackend
    verifier: Verifier | None
    uses_one_prompt: bool
    """Whether the candidates come from a beam search or from sampling, and not from several prompts."""
    _reader: TextReader = field(default_factory=TextReader)

    @property
    def settings(self) -> dict[str, Any]:
        verifier = self.verifier and (self.verifier.revision, VERIFIER_VERSION)
        preset = asdict(replace(self.preset, model="", verifier=""))
        return {"preset": compute_cache_key(preset, verifier, self.uses_one_prompt, _VERSION)}

    @property
    def uses_prompt_sets(self) -> bool:
        return self.backend.supports_prompt_sets and bool(self.preset.prompts)

    def resolve_decoding(self, decoding: DecodingConfig) -> DecodingConfig:
        """Return the settings for prompt sets."""
        max_tokens = min(MAX_CAPTION_TOKENS, ceil(_TOKENS_PER_WORD * self.preset.max_words) or MAX_CAPTION_TOKENS)
        return replace(decoding, max_tokens=max(max_tokens, 16), no_repeat=6 if self.preset.paragraph else 4)

    def create_task(self, sample: Sample) -> CaptionTask:
        """Read the fields in the driver's process, because a Ray worker cannot read the sidecars."""
        preset, fields = self.preset, read_preset_fields(self.preset, sample)
        instructions = _render_prompts(preset.instructions, fields) if self.backend.follows_instructions else ()
        prompt = " ".join(instruction.text for instruction in instructions) or None
        return CaptionTask(prompt, fields, sample.annotations.get("text"))

    def generate_results(
        self,
        items: Sequence[tuple[ImageSource, CaptionTask]],
        generate: Callable[[Sequence[CaptionRequest]], Generator[Result]],
        batch_size: int,
    ) -> Generator[Result]:
        """Pass requests for `items` to `generate`, and yield its results with the composed captions as candidates."""
        images, tasks = (image for image, _ in items), (task for _, task in items)
        window_size = batch_size * ceil(_WINDOW_SIZE * self.backend.concurrency / batch_size)
        # Prefetching spares a remote image one download for each model.
        for window in prefetch_batches(images, window_size) if self.verifier else [list(images)]:
            prepared = self._prepare_items(window, list(islice(tasks, len(window))))
            with closing(generate(list(map(self._create_request, window, prepared)))) as results:
                pending_count = len(window)
                self._unload_verifier(min(batch_size, pending_count))
                for batch in batch_results(zip(prepared, results, strict=True), batch_size if self.verifier else 1):
                    yield from self._compose_batch(batch)
                    pending_count -= len(batch)
                    self._unload_verifier(min(batch_size, pending_count))

    def _unload_verifier(self, next_batch_size: int) -> None:
        """Free the verifier's memory if the KV cache of the next batch needs it."""
        if self.verifier and self.uses_prompt_sets and next_batch_size >= _MIN_UNLOADING_BATCH_SIZE:
            self.verifier.unload()

    def _prepare_items(self, images: Sequence[ImageSource], tasks: Sequence[CaptionTask]) -> list[_Item]:
        """Embed the images that the preset applies to, and add the fields that depend on their content."""
        items = [_Item(task, None) for task in tasks]
        if not self.verifier:
            return items
        indices = [index for index, task in enumerate(tasks) if task.fields is not None]
        features = list(self.verifier.embed_images(images[index] for index in indices))
        embeddings = [item if isinstance(item, PictureError) else item.pooled for item in features]
        for index, embedding in zip(indices, embeddings, strict=True):
            task = tasks[index]
            if not isinstance(embedding, PictureError):
                fields = dict(task.fields or {})
                for config in self.preset.labels:
                    rendered = config.render(fields)
                    fields[config.name] = self.verifier.select_label(rendered, embedding) if rendered else ""
                if task.visible_text and "headline" in fields:
                    fields["headline"] = self._read_headline(images[index])
                task = task._replace(fields=fields)
            items[index] = _Item(task, embedding)
        return items

    def _read_headline(self, image: ImageSource) -> str:
        """Return the largest line of text that is short enough to quote. The OCR result is cached already."""
        lines = [line for lines in filter_successes(list(self._reader.read_lines([image]))) for line in lines]
        quotable = [line for line in lines if len(line.text.split()) <= _MAX_HEADLINE_WORDS and '"' not in line.text]
        # Heights are noisy, so the first of several similar ones is taken.
        max_height = max((line.height for line in quotable), default=0)
        return next((line.text for line in quotable if line.height >= 0.85 * max_height), "")

    def _create_request(self, image: ImageSource, item: _Item) -> CaptionRequest:
        if item.task.fields is None or not self.uses_prompt_sets:
            return CaptionRequest(image, item.task.prompt)
        prompts = _render_prompts(self.preset.prompts, item.task.fields)
        return CaptionRequest(image, None, prompts[:1] if self.uses_one_prompt else prompts)

    def _compose_batch(self, batch: Sequence[tuple[_Item, Result]]) -> Iterator[Result]:
        results, subjects = [result for _, result in batch], dict[int, Subject]()
        for index, ((task, embedding), result) in enumerate(batch):
            if task.fields is None or isinstance(result, PictureError) or not result.candidates:
                continue
            if isinstance(embedding, PictureError):
                results[index] = embedding
            elif not (replies := self._parse_replies(result.candidates, task.fields)):
                results[index] = replace(result, candidates=(), rejection_reason="the model's output has no words")
            elif embedding is None:
                captions = replies if self.preset.paragraph else [reply[:1] for reply in replies]
                results[index] = replace(result, candidates=self._create_candidates(captions, task.fields, result))
            else:
                facts = join_product_facts(task.fields)
                subjects[index] = Subject(embedding.astype(np.float32), replies, facts, task.visible_text)
        if self.verifier and subjects:
            paragraph_words = self.preset.max_words * self.preset.paragraph
            composed = self.verifier.compose_captions(list(subjects.values()), paragraph_words)
            for index, (captions, verdict) in zip(subjects, composed, strict=True):
                (task, _), result = batch[index]
                assert isinstance(result, BackendResult)
                candidates = self._create_candidates(captions, task.fields or {}, result)
                results[index] = replace(result, candidates=candidates, verdict=verdict)
        return iter(results)

    def _parse_replies(self, candidates: Sequence[Candidate], fields: Mapping[str, str]) -> list[list[Sentence]]:
        """Avoided words remain only if every sentence has one in its main clause."""
        template_word_count = len(self.preset.render_caption("", fields).split())
        max_words = self.preset.max_words and max(3, self.preset.max_words - template_word_count)
        avoided_phrases = self.preset.get_avoided_phrases(fields)

        def remove_avoided_words(sentence: Sentence) -> Sentence | None:
            index = find_phrase(sentence, avoided_phrases)
            return sentence if index is None else sentence.remove_clause(index)

        sentence_count = None if self.preset.paragraph else 1
        replies = [list(islice(parse_sentences(c.text, c.word_log_probs), sentence_count)) for c in candidates]
        cleaned = [list(filter(None, map(remove_avoided_words, reply))) for reply in replies]
        return [
            [limit_words(sentence, max_words) if max_words else sentence for sentence in reply]
            for reply in (cleaned if any(cleaned) else replies)
            if reply
        ]

    def _create_candidates(
        self, captions: Iterable[Sequence[Sentence]], fields: Mapping[str, str], result: BackendResult
    ) -> list[Candidate]:
        def format_caption(sentences: Sequence[Sentence]) -> str:
            first, *others = map(str, sentences)
            body = " ".join(map(format_sentence, (first, *others))).removesuffix(".") if others else first
            text = format_sentence(self.preset.render_caption(body, fields))
            return truncate_words(text, self.preset.max_words) if self.preset.max_words else text

        log_probability = result.candidates[0].log_probability
        return [Candidate(text, log_probability) for text in dict.fromkeys(map(format_caption, captions))]


def read_preset_fields(preset: Preset, sample: Sample) -> dict[str, str]:
    """Return the fields that `preset` names. Those that depend on the image's content are empty."""
    get_field = create_field_lookup(sample)
    cells = {**sample.annotations, **{name: cell for name, cell in sample.fields.items() if cell}}
    known = read_product_facts(cells) if preset.uses_product_facts else {}
    known |= {"max_words": str(preset.max_words or ""), "min_words": str(preset.max_words // 2 or "")}
    known |= {"context": sample.fields.get("context", ""), "headline": ""}
    known |= {label.name: "" for label in preset.labels}
    return {
        name: (known[name] if name in known else get_field(name))[:_MAX_FIELD_LENGTH]
        for name in preset.get_field_names()
    }


def _render_prompts(configs: Sequence[PromptConfig], fields: Mapping[str, str]) -> tuple[Prompt, ...]:
    return tuple(filter(None, (config.render(fields) for config in configs)))
