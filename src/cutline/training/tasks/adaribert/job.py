"""The recipe `adaribert`: patch extraction and network initialization."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer

from cutline.models.adaribert.config import load_patch_encoder
from cutline.models.adaribert.model import AdariBertRunner
from cutline.models.adaribert.network import AdariBertNetwork, load_bert_weights, validate_bert
from cutline.models.adaribert.tokenization import WordTokenizer
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.hub import ModelRepository
from cutline.runtime.session import Array
from cutline.training.job import Example, TrainingJob
from cutline.training.sentence_filter import filter_sentences, get_filter_fingerprint
from cutline.training.tasks.adaribert.recipe import AdariBertRecipe
from cutline.training.tasks.adaribert.task import AdariBertTask

# Sample sizes for the feature statistics, the mean text state and the token frequencies.
_STATISTICS_IMAGES, _STATISTICS_TEXTS, _FREQUENCY_TEXTS = 256, 64, 5000


class AdariBertJob(TrainingJob):
    recipe_class = AdariBertRecipe
    title = "ADARIBERT"
    description = (
        "It encodes a text jointly with an image's patches, to score their alignment and to predict masked words. It "
        "can reproduce its training texts and contains features of some training images, so share it as you would them."
    )
    usage = 'cutline search DIRECTORY "some words" --rerank THIS_DIRECTORY'
    max_validation_images = 500
    recipe: AdariBertRecipe

    def __init__(self, recipe: AdariBertRecipe, runtime: RuntimeConfig) -> None:
        super().__init__(recipe, runtime)
        self.base = ModelRepository.resolve(recipe.bert.model, recipe.bert.revision)
        validate_bert(self.base, recipe.bert.joint_layers)
        self._patch_encoder, self._encoder_config = load_patch_encoder(recipe.encoder, recipe.patches, runtime)

    @property
    def fingerprint(self) -> object:
        sentence_filter = get_filter_fingerprint(self.recipe.sentence_filter, self.runtime)
        return self.base.revision, self._encoder_config.revision, self._patch_encoder.config.revision, *sentence_filter

    def pin_features(self, examples: Sequence[Example]) -> AbstractContextManager[None]:
        return self._patch_encoder.pin_features([example.key for example in examples])

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        return self._patch_encoder.encode((example.sample.image for example in examples), executor)

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> AdariBertTask:
        train = filter_sentences(train, self.recipe.sentence_filter, self.runtime)
        weights = load_bert_weights(self.base)
        max_tokens = min(self.recipe.bert.tokens, len(weights["positions"]))
        recipe = replace(
            self.recipe,
            bert=replace(self.recipe.bert, model=self.base.name, revision=self.base.revision, tokens=max_tokens),
            encoder=self._encoder_config,
            patches=self._patch_encoder.config,
            training=self.recipe.resolve_schedule(len(train)),
        )
        tokenizer = WordTokenizer(Tokenizer.from_file(str(self.base.fetch_file("tokenizer.json"))), max_tokens)
        network = AdariBertNetwork(weights, recipe.bert.joint_layers, self._patch_encoder, tokenizer.mask_token_id)
        self._init_weights(network, tokenizer, train, init_word_bias="word_bias" not in weights)
        runner = AdariBertRunner(network, tokenizer, self.runtime)
        return AdariBertTask(recipe, runner, set(weights), self._load_features, train, val)

    @torch.no_grad()
    def _init_weights(
        self, network: AdariBertNetwork, tokenizer: WordTokenizer, train: Sequence[Example], init_word_bias: bool
    ) -> None:
        """Initialize the new layers from BERT's scale and from a prefix of `train`, which is shuffled."""
        rows = torch.from_numpy(np.concatenate([self._load_features(e) for e in train[:_STATISTICS_IMAGES]])).float()
        std = rows.std(0, correction=0)
        network.feature_mean.copy_(rows.mean(0))
        network.feature_scale.copy_(std + 0.1 * std.mean() + 1e-6)  # Avoids amplifying nearly constant channels.
        norm_name = f"layers.{network.first_joint_layer - 1}.norm" if network.first_joint_layer else "norm"
        network.patch_norm.load_state_dict(network.get_submodule(norm_name).state_dict())
        network.picture_head.weight.mul_(0.1)
        texts = tokenizer.tokenize(list(dict.fromkeys(t for e in train for t in e.sample.texts))[:_FREQUENCY_TEXTS])
        encoded_texts = network.encode_texts([text.unmasked for text in texts[:_STATISTICS_TEXTS]])
        network.text_mean.copy_(network.pool_text_states(encoded_texts).mean(0))
        if init_word_bias:
            tokens = np.concatenate([text.tokens[text.word_indices >= 0] for text in texts])
            token_counts = np.bincount(tokens, minlength=len(network.words))
            network.word_bias.copy_(torch.from_numpy(np.log(token_counts + 0.01)))

    def _load_features(self, example: Example) -> Array:
        return example.load_features(self._patch_encoder).tokens
