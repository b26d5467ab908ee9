"""The recipe `adapt`: LoRA fine-tuning of SmolVLM on a collection's captions. `peft.py` handles other models."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from cutline.backends.registry import resolve_model
from cutline.errors import CutlineError, format_parameter
from cutline.extras import require_extra
from cutline.generation.smolvlm import create_lora_captioner, load_smolvlm_encoder
from cutline.models.smolvlm.lora import LoraDecoder
from cutline.models.smolvlm.model import SmolVLM, load_llama
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.weight_packing import quantize_frozen_layers
from cutline.text.vocabulary import MAX_CAPTION_TOKENS, create_normalizer
from cutline.training.batching import pack_captions
from cutline.training.job import Example, TrainingJob
from cutline.training.tasks.captioning.job import BaseCaptionJob, infer_decoding_limits
from cutline.training.tasks.captioning.recipe import LoraRecipe
from cutline.training.tasks.captioning.task import CaptioningTask


class LoraJob(BaseCaptionJob):
    recipe_class = LoraRecipe
    max_validation_images = 200
    recipe: LoraRecipe

    @classmethod
    def from_recipe(cls, recipe: LoraRecipe, runtime: RuntimeConfig) -> TrainingJob:
        base = resolve_model(recipe.base.model, recipe.base.revision)
        if base.scheme == "transformers":
            with require_extra("peft"):
                from cutline.training.tasks.peft import PeftJob
            return PeftJob(recipe, base.name, runtime)
        if not base.import_backend().supports_adapters:
            raise CutlineError(
                f"base.model must be a pretrained local model, and {recipe.base.model} is not. "
                f"You can use it as a {format_parameter('teacher')} instead."
            )
        return cls(recipe, runtime)

    def __init__(self, recipe: LoraRecipe, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, load_smolvlm_encoder(recipe.base.model, recipe.base.revision, runtime))

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> CaptioningTask:
        recipe, runtime, normalize = self.recipe, self.runtime, create_normalizer().normalize_str
        # Gradients underflow in fp16.
        runtime = replace(runtime, dtype="fp32") if runtime.dtype == "fp16" else runtime
        # The output layer stays in floating point: int8 would round the gradients of improbable tokens to zero.
        network = load_llama(self.base, runtime, lambda network: quantize_frozen_layers(network.layers, runtime))
        model = SmolVLM(self.base, network)
        image_captions = [[model.encode(f" {normalize(text)}") for text in example.sample.texts] for example in train]
        all_captions = list(chain.from_iterable(image_captions))
        recipe = replace(
            recipe,
            base=replace(recipe.base, model=self.base.name, revision=self.base.revision),
            rescoring=self.rescoring,
            training=recipe.training.resolve_defaults(len(train), len(all_captions)),
            decoding=infer_decoding_limits(recipe.decoding, all_captions, MAX_CAPTION_TOKENS),
        )
        decoder = LoraDecoder(model.create_decoder(recipe.base.prompt), recipe.adapter.rank, recipe.adapter.layers)
        rows = [
            row
            for example, captions in zip(train, image_captions, strict=True)
            for row in pack_captions(example, captions, MAX_CAPTION_TOKENS)
        ]
        captioner = create_lora_captioner(model, decoder, recipe.decoding)
        return CaptioningTask(recipe, self.load_features, captioner, rows, val)
