"""The backends that run Cutline's own beam search: SmolVLM, and the caption models that `train` writes."""

from abc import abstractmethod
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from cutline.backends.base import BackendResult, BatchedBackend, CaptionRequest, GenerationConfig
from cutline.errors import CutlineError
from cutline.generation import smolvlm
from cutline.generation.beam_search import LogitsProcessor
from cutline.generation.captioner import Captioner, create_trained_captioner
from cutline.generation.config import DOUBTFUL_THRESHOLD, DecodingConfig
from cutline.generation.ood import OOD_WEIGHT_PREFIX, OutOfDistributionScorer
from cutline.generation.rescoring.config import RescoringConfig
from cutline.media.failures import require_success
from cutline.media.images import ImageSource, PictureError
from cutline.media.tiles import count_tiles, split_image
from cutline.models.config import DecoderConfig, PluginDecoderConfig, TransformerConfig, get_decoder_config_type
from cutline.models.registry import build_decoder
from cutline.models.smolvlm.llama import Llama
from cutline.models.smolvlm.lora import merge_lora_weights
from cutline.models.smolvlm.model import SmolVLM, load_llama
from cutline.models.transformer import TransformerDecoder
from cutline.plugins import check_plugins_trusted
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.memory import scale_batch_size
from cutline.runtime.model_directory import CAPTION_TASKS, MANIFEST_FILENAME, TUNED_ENCODER_PREFIX, ModelDirectory
from cutline.runtime.weight_packing import pack_linear_weights
from cutline.storage.paths import parse_user_path
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.regions import RegionEncoder, RegionsConfig
from cutline.vision.store import ImageFeatures


class NativeBackend(BatchedBackend[ImageFeatures]):
    """An image encoder whose features are cached, and a decoder that `run_beam_search` drives."""

    encoder: RegionEncoder
    ood_scorer: OutOfDistributionScorer | None = None

    @abstractmethod
    def create_captioner(self, prompt: str | None, decoding: DecodingConfig) -> Captioner:
        """Raise `CutlineError` if `prompt` is invalid."""

    def create_batch_captioner(self, prompts: Sequence[str | None], decoding: DecodingConfig) -> Captioner:
        """Return the captioner for one batch, whose images have these `prompts`."""
        return self.create_captioner(prompts[0], decoding)

    def resolve_decoding(self, prompt: str | None, decoding: DecodingConfig) -> DecodingConfig:
        return self.create_captioner(prompt, decoding).config

    def get_batch_size(self, prompt: str | None, decoding: DecodingConfig) -> int:
        return scale_batch_size(self.create_captioner(prompt, decoding).batch_size, self.runtime.device)

    def get_attribution_parts(self) -> tuple[RegionEncoder, Captioner]:
        return self.encoder, self.create_captioner(None, self.decoding)

    def preprocess(self, images: Iterable[ImageSource]) -> Generator[ImageFeatures | PictureError]:
        return self.encoder.encode(images)

    def generate_batch(
        self, requests: Sequence[CaptionRequest], inputs: Sequence[ImageFeatures], config: GenerationConfig
    ) -> list[BackendResult]:
        captioner = self.create_batch_captioner([request.prompt for request in requests], config.decoding)
        candidates = captioner.generate_candidates(inputs, *_create_logits_processors(requests, config))
        keys = [features.key for features in inputs]
        return list(map(BackendResult, keys, candidates, inputs, self.compute_familiarity(inputs)))

    def compute_familiarity(self, inputs: Sequence[ImageFeatures]) -> list[float]:
        if not self.ood_scorer:
            return [1.0] * len(inputs)
        return self.ood_scorer(torch.from_numpy(np.stack([features.pooled for features in inputs])))


class SmolVLMBackend(NativeBackend):
    decoding = smolvlm.DEFAULT_DECODING
    doubtful_threshold = DOUBTFUL_THRESHOLD
    supports_adapters = supports_prompt_sets = True
    mixes_prompts = True

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        super().__init__(name, runtime, trust_code)
        self.encoder = smolvlm.load_smolvlm_encoder(name, None, runtime)
        self._model = _load_language_model(self.encoder, {})
        self.fingerprint = self.encoder.grid_encoder.backbone.repository.revision
        self.search_tokenizer = self._model.tokenizer

    def create_captioner(self, prompt: str | None, decoding: DecodingConfig) -> Captioner:
        return smolvlm.create_smolvlm_captioner(self._model, prompt, decoding)

    def create_batch_captioner(self, prompts: Sequence[str | None], decoding: DecodingConfig) -> Captioner:
        captioner = self.create_captioner(prompts[0], decoding)
        if len(set(prompts)) == 1:
            return captioner
        return replace(captioner, decoder=smolvlm.create_batch_decoder(self._model, list(map(str, prompts))))

    def get_group_key(self, request: CaptionRequest, config: GenerationConfig) -> Hashable:
        if not request.prompt_set:
            return super().get_group_key(request, config)
        is_tiled = count_tiles(request.image, config.max_tiles) > 1
        return request if is_tiled else tuple(prompt.guidance for prompt in request.prompt_set)

    def generate_batch(
        self, requests: Sequence[CaptionRequest], inputs: Sequence[ImageFeatures], config: GenerationConfig
    ) -> list[BackendResult]:
        if not requests[0].prompt_set:
            return super().generate_batch(requests, inputs, config)
        images, features = [request.image for request in requests], FeatureBatch.from_features(inputs)
        if is_tiled := (tile_count := count_tiles(images[0], config.max_tiles)) > 1:
            tiles, is_vertical = split_image(images[0], tile_count, self.encoder.grid_encoder.backbone.image_size)
            tile_tokens = [torch.tensor(require_success(tile).tokens) for tile in self.encoder.encode(tiles)]
            tokens = self._model.join_tiles(tile_tokens, features.tokens[0], is_vertical)
            features = features._replace(tokens=tokens.expand(len(images), -1, -1))
        try:
            replies = smolvlm.generate_replies(
                self._model,
                features,
                [request.prompt_set for request in requests],
                config.decoding,
                config.single_sentence,
                [int(item.key, 16) for item in inputs],
                _create_logits_processors(requests, config),
                is_tiled,
            )
        except CutlineError as error:  # The values of an image's fields can make a prompt too long.
            raise PictureError(str(error)) from error
        return [BackendResult(item.key, candidates, item) for item, candidates in zip(inputs, replies, strict=True)]


@dataclass(frozen=True)
class _InferenceRecipe:
    """The tables of a recipe that captioning needs."""

    base: smolvlm.BaseModelConfig = field(default_factory=smolvlm.BaseModelConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    regions: RegionsConfig = field(default_factory=RegionsConfig)
    decoder: DecoderConfig = field(default_factory=TransformerConfig, metadata={"choose": get_decoder_config_type})
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    rescoring: RescoringConfig = field(default_factory=RescoringConfig)


class TrainedBackend(NativeBackend):
    """A model directory that holds a trained decoder, or LoRA adapters for SmolVLM."""

    has_own_style = True

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        super().__init__(name, runtime, trust_code)
        self._directory = parse_user_path(name)
        model_directory = ModelDirectory.open(self._directory)
        self._manifest_path = str(self._directory / MANIFEST_FILENAME)
        if (task := model_directory.recipe.get("task")) not in CAPTION_TASKS:
            raise CutlineError(f"{self._directory} holds a model for the task {task}, which writes no captions.")
        recipe = model_directory.parse_recipe(_InferenceRecipe, self._directory)
        plugins = [
            *recipe.rescoring.plugin_names,
            *[recipe.decoder.kind] * isinstance(recipe.decoder, PluginDecoderConfig),
        ]
        check_plugins_trusted(self._directory, plugins, trust_code)
        weights = {
            key: weight
            for key, weight in model_directory.weights.items()
            if not key.startswith((TUNED_ENCODER_PREFIX, OOD_WEIGHT_PREFIX))
        }
        self.encoder, self._captioner = (
            self._load_adapters(recipe, weights)
            if task == "adapt"
            else self._load_decoder(recipe, weights, model_directory)
        )
        self.apply_stored_settings(model_directory, recipe.decoding, recipe.rescoring)
        self.ood_scorer = OutOfDistributionScorer.from_weights(model_directory.weights)
        self.search_tokenizer = self._captioner.tokenizer

    def create_captioner(self, prompt: str | None, decoding: DecodingConfig) -> Captioner:
        if prompt is not None:
            raise CutlineError(
                f"{self._directory} generates captions in its trained style. "
                "Only a pretrained vision-language model, such as the default, takes a prompt."
            )
        return replace(self._captioner, config=decoding)

    def _load_adapters(
        self, recipe: _InferenceRecipe, weights: Mapping[str, Tensor]
    ) -> tuple[RegionEncoder, Captioner]:
        encoder = smolvlm.load_smolvlm_encoder(recipe.base.model, recipe.base.revision, self.runtime)
        model = _load_language_model(encoder, weights)
        return encoder, smolvlm.create_lora_captioner(model, model.create_decoder(recipe.base.prompt), recipe.decoding)

    def _load_decoder(
        self, recipe: _InferenceRecipe, weights: Mapping[str, Tensor], model_directory: ModelDirectory
    ) -> tuple[RegionEncoder, Captioner]:
        if not (tokenizer := model_directory.tokenizer):
            raise CutlineError(f"{self._manifest_path} names no tokenizer. Restore the file.")
        tuned_weights = {
            key.removeprefix(TUNED_ENCODER_PREFIX): weight
            for key, weight in model_directory.weights.items()
            if key.startswith(TUNED_ENCODER_PREFIX)
        }
        encoder = RegionEncoder(ImageEncoder(recipe.encoder, self.runtime, tuned_weights), recipe.regions)
        feature_size = encoder.grid_encoder.backbone.hidden_size
        decoder = build_decoder(recipe.decoder, tokenizer.get_vocab_size(), encoder.max_tokens, feature_size)
        try:
            decoder.load_state_dict(weights)
        except RuntimeError as error:
            message = f"The sizes in {self._manifest_path} are not those of its weights. Restore the file."
            raise CutlineError(message) from error
        decoder.to(self.runtime.device).eval()
        if isinstance(decoder, TransformerDecoder):
            decoder.untie_output_layer()
            pack_linear_weights(decoder, self.runtime)
        return encoder, create_trained_captioner(decoder, tokenizer, recipe.decoding)


def _create_logits_processors(requests: Sequence[CaptionRequest], config: GenerationConfig) -> list[LogitsProcessor]:
    return [config.objects.create_logits_processor([request.image for request in requests])] if config.objects else []


def _load_language_model(encoder: RegionEncoder, adapters: Mapping[str, Tensor]) -> SmolVLM:
    repository, runtime = encoder.grid_encoder.backbone.repository, encoder.grid_encoder.runtime
    if runtime.int8:
        from cutline.models.smolvlm.compiled import CompiledLlama  # OpenVINO is installed only on x86-64.

        return SmolVLM(repository, CompiledLlama(repository, runtime, adapters))

    def prepare_network(network: Llama) -> None:
        merge_lora_weights(network, adapters)
        pack_linear_weights(network, runtime)

    return SmolVLM(repository, load_llama(repository, runtime, prepare_network))
