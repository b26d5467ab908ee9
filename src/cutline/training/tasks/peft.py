"""The recipe `adapt` for a model that runs through transformers: LoRA fine-tuning with PEFT."""

import re
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched
from math import exp
from typing import Any

import numpy as np
import peft
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cutline.backends.base import CaptionRequest, GenerationConfig
from cutline.backends.decoded_images import decode_images
from cutline.backends.peft import BASE_MODEL_PREFIX, get_training_prompt
from cutline.backends.transformers import TransformersBackend
from cutline.errors import CutlineError
from cutline.generation.rescoring.config import SEARCH_TIME_RESCORERS
from cutline.generation.rescoring.registry import validate_rescoring
from cutline.media.images import PictureError
from cutline.metrics.cider import compute_corpus_cider
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.text.vocabulary import MAX_CAPTION_TOKENS, create_normalizer
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import SINGLE_PROCESS, ProcessGroup, get_current_group
from cutline.training.job import Example, TrainingJob, TrainingResult, ValidationPredictions
from cutline.training.loop import Phase
from cutline.training.tasks.captioning.job import BaseCaptionJob, infer_decoding_limits
from cutline.training.tasks.captioning.losses import cross_entropy
from cutline.training.tasks.captioning.recipe import LoraConfig, LoraRecipe
from cutline.training.tasks.captioning.task import get_max_validations
from cutline.training.tasks.lora import LoraJob

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
# Image encoders, their connectors, and the encoder of an encoder-decoder model. Experts are not linear modules.
_FROZEN_MODULE = re.compile(r"vision|visual|image|audio|projector|connector|qformer|^encoder\.|router|\.gate$")
_REPLY_MARKER = "CAPTION-MARKER"

type _EncodedExample = tuple[Example, list[list[int]]]
"""An example with the target tokens of each of its captions."""


class PeftJob(TrainingJob):
    recipe_class, max_validation_images = LoraRecipe, LoraJob.max_validation_images
    title, description, usage = BaseCaptionJob.title, BaseCaptionJob.description, BaseCaptionJob.usage
    recipe: LoraRecipe

    def __init__(self, recipe: LoraRecipe, base_name: str, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, runtime)
        if recipe.self_critical.epochs or set(recipe.rescoring.use) & set(SEARCH_TIME_RESCORERS):
            raise CutlineError(
                f"{base_name} runs through its own generate, so it supports neither self_critical.epochs nor the "
                f"rescorers {' and '.join(SEARCH_TIME_RESCORERS)}."
            )
        self._rescoring = validate_rescoring(recipe.rescoring, runtime)
        self._backend = TransformersBackend(base_name, runtime, revision=recipe.base.revision)
        self._backend.resolve_decoding(get_training_prompt(recipe.base), recipe.decoding)
        self.base = self._backend.repository

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        """Nothing is cached. Decoding only finds the unreadable images."""
        return decode_images(example.sample.image for example in examples)

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> PeftTask:
        recipe, scorer = self.recipe, CaptionScorer(self._backend, get_training_prompt(self.recipe.base))
        examples = [(example, list(map(scorer.encode_caption, example.sample.texts))) for example in train]
        captions = [caption for _, image_captions in examples for caption in image_captions]
        recipe = replace(
            recipe,
            base=replace(recipe.base, model=BASE_MODEL_PREFIX + self.base.name, revision=self.base.revision),
            rescoring=self._rescoring,
            training=recipe.training.resolve_defaults(len(train), len(captions)),
            decoding=infer_decoding_limits(recipe.decoding, captions, MAX_CAPTION_TOKENS),
        )
        return PeftTask(recipe, scorer, examples, val)


class CaptionScorer:
    """Teacher forcing for any image-to-text model, in the format that its `generate` method uses."""

    def __init__(self, backend: TransformersBackend, prompt: str | None) -> None:
        self.backend, self.prompt, self._normalize = backend, prompt, create_normalizer().normalize_str
        network, tokenizer = backend.network, backend.tokenizer
        # BLIP ends a caption with its separator token.
        eos_token_ids = getattr(network.config.get_text_config(), "sep_token_id", None)
        eos_token_ids = eos_token_ids or network.generation_config.eos_token_id or tokenizer.eos_token_id
        eos_token_ids = eos_token_ids if isinstance(eos_token_ids, list) else [eos_token_ids]
        self._reply_prefix, self._start_tokens = "", None
        if backend.has_chat_template:
            before, _, after = backend.render_chat(prompt, _REPLY_MARKER).partition(_REPLY_MARKER)
            self._reply_prefix = " " * before.endswith(" ") * (not backend.render_chat(prompt).endswith(" "))
            template_ids = tokenizer.encode(after, add_special_tokens=False)
            eos_token_ids = [token for token in template_ids if token in eos_token_ids] or eos_token_ids
        else:  # Only `generate` knows the tokens that precede the caption. They do not depend on the image.
            inputs = backend.create_inputs([Image.new("RGB", (64, 64))], prompt)
            token_count = 2 if network.generation_config.forced_bos_token_id is not None else 1
            sequences = network.generate(**inputs, num_beams=1, max_new_tokens=token_count)
            self._start_tokens = sequences[:, :-1]
        self._eos_token_id = eos_token_ids[0]

    def encode_caption(self, text: str) -> list[int]:
        """A truncated caption has no end token, so that the model does not learn to stop there."""
        text = self._reply_prefix + self.backend.escape_special_tokens(self._normalize(text))
        tokens: list[int] = self.backend.tokenizer.encode(text, add_special_tokens=False)
        return [*tokens, self._eos_token_id][:MAX_CAPTION_TOKENS]

    def compute_logits(self, image_inputs: Any, targets: Tensor) -> Tensor:
        """Return (length, vocab_size) for `targets` (length,). `image_inputs` are from `create_inputs`."""
        inputs, network = dict(image_inputs), self.backend.network
        start_tokens = inputs["input_ids"] if self._start_tokens is None else self._start_tokens
        tokens = torch.cat([start_tokens, targets[None, :-1]], 1)
        if network.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens
        else:
            for name, values in inputs.items():  # Per-token inputs continue with their value for the prompt's text.
                if name.endswith(("_mask", "_type_ids")) and not name.startswith("pixel"):
                    values = values[:, : start_tokens.shape[1]]
                    padding = values[:, -1:].repeat_interleave(len(targets) - 1, 1)
                    if name == "token_type_ids" and self.backend.model_type == "paligemma":
                        padding = torch.ones_like(padding)  # Type 0 would let a token attend to later ones.
                    inputs[name] = torch.cat([values, padding], 1)
            inputs.pop("labels", None)
            inputs = {"attention_mask": torch.ones_like(tokens), **inputs, "input_ids": tokens}
        logits: Tensor = network(**inputs, use_cache=False).logits
        return logits[0, -len(targets) :]


class PeftTask:
    score_name = "CIDEr"

    def __init__(
        self, recipe: LoraRecipe, scorer: CaptionScorer, train: Sequence[_EncodedExample], val: Sequence[Example]
    ) -> None:
        self._recipe, self._scorer, self._backend, self._val = recipe, scorer, scorer.backend, val
        if self._backend.network.dtype == torch.float16:  # Gradients underflow in fp16.
            self._backend.network.float()
        self._adapters = _inject_adapters(self._backend.network, recipe.adapter)
        self._mean_token_count = sum(len(caption) for _, captions in train for caption in captions) / len(train)
        self._last_predictions: list[tuple[str, float]] = []
        self.network, schedule = nn.ParameterList(self._adapters.values()), recipe.training
        self.phases = [
            Phase(
                schedule,
                [(list(self.network), schedule.learning_rate)],
                partial(_create_batches, train, schedule.batch),
                self._accumulate_gradients,
                self._validate,
                get_max_validations(len(val), is_lora=True),
            )
        ]

    def build_result(self, state: TrainerState) -> TrainingResult:
        can_reuse = self._last_predictions and state.best_epoch == state.epochs[-1]
        texts, confidences = zip(*(self._last_predictions if can_reuse else self._generate_captions()), strict=True)
        return TrainingResult(
            self._recipe, dict(self._adapters), {}, None, ValidationPredictions(texts, confidences, ())
        )

    def _accumulate_gradients(self, batch: Sequence[_EncodedExample]) -> dict[str, Tensor]:
        """Backpropagate each caption alone, so that memory does not depend on the batch size. The loss is detached."""
        schedule, device = self._recipe.training, self._backend.network.device
        shard, total_loss = get_current_group().get_shard(len(batch)), torch.zeros((), device=device)
        with closing(decode_images(example.sample.image for example, _ in batch[shard.rows])) as images:
            for (example, captions), decoded in zip(batch[shard.rows], images, strict=True):
                if isinstance(decoded, PictureError) or decoded.key != example.key:
                    raise example.create_changed_error()
                inputs = self._backend.create_inputs([decoded.image], self._scorer.prompt)
                for targets in (torch.tensor(caption, device=device) for caption in captions):
                    logits = self._scorer.compute_logits(inputs, targets)
                    loss = cross_entropy(logits, targets, schedule.label_smoothing, schedule.tailoring)
                    loss = loss * shard.loss_weight / (schedule.batch * self._mean_token_count)
                    with torch.autocast(device.type, enabled=False):
                        loss.backward()
                    total_loss += loss.detach()
        return {"words": total_loss}

    def _validate(self) -> float:
        self._last_predictions = self._generate_captions(get_current_group())
        return compute_corpus_cider([text for text, _ in self._last_predictions], [e.sample.texts for e in self._val])

    def _generate_captions(self, group: ProcessGroup = SINGLE_PROCESS) -> list[tuple[str, float]]:
        prompt, decoding = self._scorer.prompt, self._recipe.decoding
        config = GenerationConfig(decoding, self._backend.get_batch_size(prompt, decoding))

        def caption_shard(examples: Sequence[Example]) -> Generator[tuple[str, float]]:
            requests = [CaptionRequest(example.sample.image, prompt) for example in examples]
            for example, result in zip(examples, self._backend.generate(requests, config), strict=True):
                if isinstance(result, PictureError):
                    raise CutlineError(f"The validation image {example.sample.name} cannot be captioned: {result}")
                best = next(iter(result.candidates), None)
                yield (best.text, exp(best.log_probability or 0)) if best else ("", 0.0)

        return list(group.map_sharded(self._val, caption_shard))


def _create_batches(
    examples: Sequence[_EncodedExample], batch_size: int, rng: np.random.Generator
) -> list[Sequence[_EncodedExample]]:
    return list(batched((examples[index] for index in rng.permutation(len(examples))), batch_size))


def _inject_adapters(network: Any, config: LoraConfig) -> dict[str, nn.Parameter]:
    """Add adapters to the linear modules of the language model's layers, and return their fp32 weights by key."""
    layer_indices = {
        name: int(match[1])
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and (match := _LAYER_INDEX.search(name))
        and not _FROZEN_MODULE.search(name)
    }
    if not layer_indices:
        raise CutlineError(f"base.model has no language model layers that adapters fit: {type(network).__name__}.")
    first_index = max(layer_indices.values()) + 1 - config.layers if config.layers else 0
    names = [name for name, index in layer_indices.items() if index >= first_index]
    lora_config = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.rank,  # A scale of 1, which `PeftBackend` assumes.
        target_modules="|".join(map(re.escape, names)),
        fan_in_fan_out=isinstance(network.get_submodule(names[0]), Conv1D),
    )
    peft.inject_adapter_in_model(lora_config, network)
    adapters = {name.replace(".default.", "."): w for name, w in network.named_parameters() if w.requires_grad}
    for weight in adapters.values():
        weight.data = weight.data.float()
    return adapters
