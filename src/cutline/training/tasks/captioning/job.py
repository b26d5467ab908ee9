"""Setup of caption model training: feature extraction, the vocabulary and decoder initialization."""

from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from tokenizers import Tokenizer

from cutline.errors import CutlineError
from cutline.generation.captioner import create_trained_captioner
from cutline.generation.config import DecodingConfig
from cutline.generation.rescoring.registry import validate_rescoring
from cutline.models.base import BaseCaptionDecoder
from cutline.models.config import PluginDecoderConfig, TransformerConfig
from cutline.models.decoder import Trainable
from cutline.models.registry import build_decoder
from cutline.models.transformer import TransformerDecoder
from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.executor import Executor
from cutline.runtime.hub import compute_file_hash
from cutline.storage.paths import parse_user_path
from cutline.text.paraphrases.augmentation import Paraphraser
from cutline.text.vocabulary import get_token_words, train_tokenizer
from cutline.text.word_encoder import embed_vocabulary
from cutline.text.word_vectors import load_word_vectors, validate_vector_file
from cutline.training.batching import PackedRow, pack_captions
from cutline.training.encoder_tuning import TrainableEncoder
from cutline.training.job import Example, TrainingJob
from cutline.training.tasks.captioning.recipe import CaptionRecipe, LoraRecipe
from cutline.training.tasks.captioning.task import CaptioningTask
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.regions import RegionEncoder
from cutline.vision.store import ImageFeatures

_MIN_RECOMMENDED_IMAGES = 80
_MAX_STATISTICS_ROWS = 1000


class BaseCaptionJob(TrainingJob):
    """Trains a caption model on an image encoder's cached features."""

    title = "Caption model"
    description = (
        "It captions images in the style of its training data. It can reproduce its training captions verbatim, "
        "so share it only with people who may read them."
    )
    usage = "cutline caption IMAGES --model THIS_DIRECTORY"

    def __init__(self, recipe: CaptionRecipe | LoraRecipe, encoder: RegionEncoder) -> None:
        super().__init__(recipe, encoder.grid_encoder.runtime)
        self.rescoring = validate_rescoring(recipe.rescoring, self.runtime)
        self.encoder, self.base = encoder, encoder.grid_encoder.backbone.repository

    def pin_features(self, examples: Sequence[Example]) -> AbstractContextManager[None]:
        return self.encoder.pin_features([example.key for example in examples])

    def precompute_features(self, examples: Sequence[Example], executor: Executor) -> Generator[object]:
        return self.encoder.encode((example.sample.image for example in examples), executor)

    def load_features(self, example: Example) -> ImageFeatures:
        return example.load_features(self.encoder)


class CaptionJob(BaseCaptionJob):
    recipe_class = CaptionRecipe
    recipe: CaptionRecipe

    def __init__(self, recipe: CaptionRecipe, runtime: RuntimeConfig) -> None:
        self._vectors_path = parse_user_path(recipe.vocabulary.vectors) if recipe.vocabulary.vectors else None
        if self._vectors_path:
            validate_vector_file(self._vectors_path)
        self._paraphraser = Paraphraser(recipe.paraphrases, runtime) if recipe.paraphrases.enabled else None
        super().__init__(recipe, RegionEncoder(ImageEncoder(recipe.encoder, runtime), recipe.regions))
        if isinstance(recipe.decoder, PluginDecoderConfig):  # Report a broken plug-in before encoding any image.
            feature_size = self.encoder.grid_encoder.backbone.hidden_size
            with torch.random.fork_rng(devices=[]):
                decoder = build_decoder(recipe.decoder, 8, self.encoder.max_tokens, feature_size)
            if self._vectors_path and not isinstance(decoder, BaseCaptionDecoder):
                raise CutlineError(f"vocabulary.vectors needs a BaseCaptionDecoder, and {recipe.decoder.kind} is not.")

    @property
    def fingerprint(self) -> object:
        paraphraser_revision = self._paraphraser and self._paraphraser.config.revision
        vectors_hash = self._vectors_path and compute_file_hash(self._vectors_path)
        return [self.base.revision, self.encoder.config.revision, paraphraser_revision, vectors_hash]

    def create_task(self, train: Sequence[Example], val: Sequence[Example]) -> CaptioningTask:
        if len(train) < _MIN_RECOMMENDED_IMAGES:
            log_info(
                "This recipe trains a decoder from scratch. "
                f"Expect poor captions with fewer than {_MIN_RECOMMENDED_IMAGES} training images."
            )
        recipe, backbone = self.recipe, self.encoder.grid_encoder.backbone
        original_texts = [text for example in train for text in example.sample.texts]
        image_texts = self.add_paraphrases(train)
        tokenizer = train_tokenizer(list(chain.from_iterable(image_texts)), recipe.vocabulary)
        image_captions = [[tokenizer.encode(text).ids for text in texts] for texts in image_texts]
        all_captions, max_length = list(chain.from_iterable(image_captions)), recipe.vocabulary.clip
        if truncated_count := sum(len(caption) >= max_length for caption in all_captions):
            log_info(f"{truncated_count:,} captions have {max_length} tokens or more, and are truncated for training.")
        decoder_config = recipe.decoder
        if not isinstance(decoder_config, PluginDecoderConfig):
            # Pseudo-labels would understate the caption diversity, because a teacher's candidates are few and similar.
            human_texts = [example.sample.texts for example in train if not example.is_pseudo_labeled]
            distinct_count = len(set(chain.from_iterable(human_texts)))
            decoder_config = decoder_config.resolve_defaults(len(human_texts), distinct_count)
        if isinstance(decoder_config, TransformerConfig) and not backbone.has_text_encoder:
            decoder_config = replace(decoder_config, word_matching=False)
        recipe = replace(
            recipe,
            encoder=self.encoder.grid_encoder.config,
            regions=self.encoder.config,
            paraphrases=self._paraphraser.config if self._paraphraser else recipe.paraphrases,
            decoder=decoder_config,
            rescoring=self.rescoring,
            training=recipe.training.resolve_defaults(len(train), len(original_texts)),
            decoding=infer_decoding_limits(recipe.decoding, all_captions, max_length),
        )
        rows = [
            row
            for example, captions in zip(train, image_captions, strict=True)
            for row in pack_captions(example, captions, max_length)
        ]
        encoder = TrainableEncoder(self.encoder.grid_encoder, recipe.tuning) if recipe.tuning.epochs else None
        captioner = create_trained_captioner(self._create_decoder(recipe, tokenizer, rows), tokenizer, recipe.decoding)
        return CaptioningTask(recipe, self.load_features, captioner, rows, val, encoder)

    def add_paraphrases(self, train: Sequence[Example]) -> list[Sequence[str]]:
        """Return each example's texts, followed by their paraphrases if the recipe enables them."""
        if not self._paraphraser:
            return [example.sample.texts for example in train]
        original_texts = [text for example in train for text in example.sample.texts]
        paraphrases = dict(zip(original_texts, self._paraphraser(original_texts), strict=True))
        return [[*e.sample.texts, *filter(None, (paraphrases[text] for text in e.sample.texts))] for e in train]

    def _create_decoder(self, recipe: CaptionRecipe, tokenizer: Tokenizer, rows: Sequence[PackedRow]) -> Trainable:
        tokens, backbone = np.concatenate([row.tokens[1:] for row in rows]), self.encoder.grid_encoder.backbone
        token_counts = np.bincount(tokens[tokens >= 0], minlength=tokenizer.get_vocab_size())
        decoder = build_decoder(recipe.decoder, len(token_counts), self.encoder.max_tokens, backbone.hidden_size)
        sampled_rows = rows[:: -(-len(rows) // _MAX_STATISTICS_ROWS)]
        features = FeatureBatch.from_features([self.load_features(row.example) for row in sampled_rows])
        if callable(prepare := getattr(decoder, "prepare", None)):
            prepare(features, torch.from_numpy(token_counts))
        if isinstance(decoder, TransformerDecoder) and decoder.config.word_matching:
            text_embeddings = embed_vocabulary(
                tokenizer, token_counts.nonzero()[0].tolist(), backbone.repository, backbone.hidden_size, self.runtime
            )
            decoder.init_word_matching(features, torch.from_numpy(text_embeddings))
        if self._vectors_path and isinstance(decoder, BaseCaptionDecoder):
            words = get_token_words(tokenizer)
            vectors, has_vector = load_word_vectors(self._vectors_path, words, decoder.words.shape[1])
            log_info(f"{self._vectors_path.name} has vectors for {has_vector.sum():,} of {len(has_vector):,} tokens.")
            decoder.init_word_embeddings(torch.from_numpy(vectors), torch.from_numpy(has_vector))
            decoder.words.requires_grad_(recipe.vocabulary.tune_vectors)
        return decoder.to(self.runtime.device)


def infer_decoding_limits[T: DecodingConfig](config: T, captions: list[list[int]], max_length: int) -> T:
    """Default `max_tokens` to the longest caption, and `no_repeat` to the smallest n-gram that at most 1% repeat."""
    subset = captions[:: max(1, len(captions) // 5000)]

    def has_repeat(caption: list[int], ngram_size: int) -> bool:
        ngrams = list(zip(*(caption[start:] for start in range(ngram_size)), strict=False))
        return len(set(ngrams)) < len(ngrams)

    ngram_size = next((n for n in range(3, 16) if sum(has_repeat(c, n) for c in subset) <= len(subset) / 100), 16)
    max_tokens = min(max_length, max(map(len, captions)) + 4)
    return replace(config, max_tokens=config.max_tokens or max_tokens, no_repeat=config.no_repeat or ngram_size)
