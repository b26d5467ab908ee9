"""`check_decoder`: conformance checks for a decoder, run on synthetic features."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from cutline.configs import parse_config
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.generation.beam_search import run_beam_search
from cutline.generation.captioner import create_trained_captioner
from cutline.generation.config import DecodingConfig
from cutline.media.images import BytesImage
from cutline.models.config import TransformerConfig
from cutline.models.decoder import Trainable
from cutline.models.registry import build_decoder
from cutline.progress import TaskStatus, capture_progress, log_info
from cutline.runtime.config import RuntimeConfig
from cutline.text.vocabulary import EOS_TOKEN_ID, VocabularyConfig, train_tokenizer
from cutline.training.batching import pack_captions
from cutline.training.checkpoint import TrainerState, read_trainer_state
from cutline.training.job import Example
from cutline.training.loop import fit
from cutline.training.tasks.captioning.recipe import CaptionRecipe
from cutline.training.tasks.captioning.task import CaptioningTask
from cutline.vision.features import FeatureBatch
from cutline.vision.store import ImageFeatures

_VOCAB_SIZE, _GRID_CELLS, _FEATURE_SIZE, _MAX_TOKENS = 4, 4, 16, 6
_TOLERANCE = 1e-3
_CLASSES = list(itertools.product(("red", "green", "blue", "black"), ("cup", "folding chair")))
_RUNTIME = RuntimeConfig("torch", "cpu", "fp32")


def check_decoder(decoder: str | Mapping[str, Any], *, epochs: int = 60, learning_rate: float = 0.01) -> None:
    """Raise a `CutlineError` that names the first check which the decoder fails.

    Args:
        decoder: `module:Class`, or a recipe's whole `[decoder]` table.
        epochs: The number of epochs, of four steps each, in which the decoder must learn eight captions.
        learning_rate: The learning rate for that training run.
    """
    recipe_table = {
        "decoder": {"kind": decoder} if isinstance(decoder, str) else dict(decoder),
        "training": {"epochs": epochs, "batch": 8, "learning_rate": learning_rate, "weight_decay": 0, "tailoring": 0},
        "decoding": {"beam": 2, "max_tokens": _MAX_TOKENS, "no_repeat": 3},
    }
    recipe = parse_config(CaptionRecipe, recipe_table, "check_decoder")
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as directory, capture_progress(TaskStatus()):
        with torch.no_grad():
            _check_decoding(recipe)
        _check_training(recipe, Path(directory, "checkpoint"))
    log_info("The decoder passes every check.")


def _require(condition: object, check_name: str) -> None:
    if not condition:
        raise CutlineError(f"The decoder fails a check: {check_name}.")


def _is_close(actual: Any, expected: Any) -> bool:
    return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, _TOLERANCE, _TOLERANCE)


def _create_decoder(recipe: CaptionRecipe, vocab_size: int) -> Trainable:
    torch.manual_seed(0)
    return build_decoder(recipe.decoder, vocab_size, _GRID_CELLS, _FEATURE_SIZE)


def _check_decoding(recipe: CaptionRecipe) -> None:
    decoder, rng = _create_decoder(recipe, _VOCAB_SIZE).eval(), np.random.default_rng(0)
    for weight in decoder.parameters():  # A zero-initialized layer would hide errors.
        weight.add_(torch.randn_like(weight), alpha=weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    needs_full_grid = isinstance(recipe.decoder, TransformerConfig) and recipe.decoder.channels
    images = []
    for token_count in [_GRID_CELLS if needs_full_grid else 1 + index % _GRID_CELLS for index in range(8)]:
        tokens = rng.standard_normal((token_count, _FEATURE_SIZE), np.float32)
        boxes = rng.random((token_count, 4), np.float32)
        images.append(ImageFeatures("", tokens, tokens.mean(0), boxes))
    feature_batch = FeatureBatch.from_features(images)
    config = DecodingConfig(beam=3, length_penalty=0, max_tokens=_MAX_TOKENS)

    def compute_logits(image: ImageFeatures, tokens: list[int]) -> torch.Tensor:
        return decoder.forward(FeatureBatch.from_features([image]), torch.tensor([tokens])).logits[0]

    def compute_log_prob(image: ImageFeatures, tokens: list[int]) -> float:
        return float(compute_logits(image, [EOS_TOKEN_ID, *tokens]).log_softmax(-1)[range(len(tokens)), tokens].sum())

    def suppress_eos(tokens: torch.Tensor, log_probs: torch.Tensor) -> None:
        log_probs[..., EOS_TOKEN_ID] = -torch.inf

    first, second = [EOS_TOKEN_ID, 1, 2], [EOS_TOKEN_ID, 3, 1, 1]
    separate = torch.cat([compute_logits(images[3], tokens) for tokens in (first, second)])
    _require(_is_close(compute_logits(images[3], first + second), separate), "packed captions equal separate ones")
    for processors in ([], [suppress_eos]):
        single_results = [
            run_beam_search(decoder, FeatureBatch.from_features([image]), config, processors)[0] for image in images
        ]
        for image, hypotheses in zip(images, single_results, strict=True):
            expected = [compute_log_prob(image, beam.tokens + [EOS_TOKEN_ID] * beam.is_finished) for beam in hypotheses]
            _require(_is_close([beam.score for beam in hypotheses], expected), "cached equals uncached")
        batch_results = run_beam_search(decoder, feature_batch, config, processors)
        for batched, single in zip(batch_results, single_results, strict=True):
            _require(_is_close([b.score for b in batched], [b.score for b in single]), "batched equals single")
    state = decoder.start(feature_batch, 1, 2)
    first_tokens = state.step(None).argmax(-1).clamp(min=1)
    state.keep(torch.tensor([2, 5]))
    for row, index in zip(state.step(first_tokens[[2, 5]]), (2, 5), strict=True):
        expected_row = compute_logits(images[index], [EOS_TOKEN_ID, int(first_tokens[index])])[1]
        _require(_is_close(row[0], expected_row), "keep drops the other images")
    for image, (beam,) in zip(images, run_beam_search(decoder, feature_batch, replace(config, beam=1)), strict=True):
        greedy_tokens: list[int] = []
        while (
            len(greedy_tokens) < _MAX_TOKENS
            and (token := int(compute_logits(image, [EOS_TOKEN_ID, *greedy_tokens])[-1].argmax())) != EOS_TOKEN_ID
        ):
            greedy_tokens.append(token)
        _require(beam.tokens == greedy_tokens, "beam 1 equals greedy")
    all_sequences = [
        [*words, EOS_TOKEN_ID]
        for length in range(3)
        for words in itertools.product(range(1, _VOCAB_SIZE), repeat=length)
    ]
    wide_results = run_beam_search(decoder, feature_batch, replace(config, beam=64, max_tokens=3))
    for image, hypotheses in zip(images, wide_results, strict=True):
        expected = sorted((compute_log_prob(image, tokens) for tokens in all_sequences), reverse=True)
        _require(_is_close([b.score for b in hypotheses if b.is_finished], expected), "a wide beam is exhaustive")


class _SimulatedInterrupt(Exception):
    pass


def _check_training(recipe: CaptionRecipe, checkpoint_path: Path) -> None:
    rng, texts = np.random.default_rng(0), [f"A {color} {noun}." for color, noun in _CLASSES] * 5
    features = np.tile(rng.standard_normal((len(_CLASSES), _GRID_CELLS, _FEATURE_SIZE), np.float32), (5, 1, 1))
    features += 0.1 * rng.standard_normal(features.shape, np.float32)
    image = BytesImage(b"")
    examples = [Example(Sample(index, str(index), image, (text,)), f"{index:x}") for index, text in enumerate(texts)]
    val_examples, train_examples = examples[: len(_CLASSES)], examples[len(_CLASSES) :]
    tokenizer = train_tokenizer(texts, VocabularyConfig(kind="words"))
    rows = [
        row
        for e in train_examples
        for row in pack_captions(e, [tokenizer.encode(e.sample.texts[0]).ids], _MAX_TOKENS + 1)
    ]

    def create_task(recipe: CaptionRecipe, order: Any = None) -> CaptioningTask:
        def get_features(example: Example) -> ImageFeatures:
            tokens = (features if order is None else features[order])[int(example.key, 16)]
            return ImageFeatures(example.key, tokens, tokens.mean(0) * _GRID_CELLS**0.5)

        decoder = _create_decoder(recipe, tokenizer.get_vocab_size())
        captioner = create_trained_captioner(decoder, tokenizer, recipe.decoding)
        task = CaptioningTask(recipe, get_features, captioner, rows, val_examples)
        task.phases = [replace(phase, max_validations=1) for phase in task.phases]
        return task

    def train_and_count_correct(task: CaptioningTask) -> int:
        fit(task, 0, _RUNTIME, checkpoint_path, TrainerState(""))
        return sum(caption == text for (caption, _), text in zip(task.generate_captions(None), texts, strict=False))

    short_recipe = replace(recipe, training=replace(recipe.training, epochs=2))
    train_and_count_correct(uninterrupted := create_task(short_recipe))
    interrupted, resumed = create_task(short_recipe), create_task(short_recipe)
    interrupted.phases = [
        replace(phase, compute_losses=_interrupt_at_step(phase.compute_losses, 6)) for phase in interrupted.phases
    ]
    try:
        fit(interrupted, 0, _RUNTIME, checkpoint_path, TrainerState(""), checkpoint_every_step=True)
    except _SimulatedInterrupt:
        fit(resumed, 0, _RUNTIME, checkpoint_path, read_trainer_state(checkpoint_path))
    pairs = zip(uninterrupted.network.state_dict().values(), resumed.network.state_dict().values(), strict=True)
    _require(all(itertools.starmap(torch.equal, pairs)), "resumed equals uninterrupted")
    _require(train_and_count_correct(create_task(recipe)) == len(val_examples), "it learns a small generated set")
    shuffled_order = [*range(len(val_examples)), *(len(val_examples) + rng.permutation(len(train_examples)))]
    _require(
        train_and_count_correct(create_task(recipe, shuffled_order)) <= len(val_examples) // 2,
        "it fails on that set when the images are shuffled",
    )


def _interrupt_at_step(compute_losses: Callable[[Any], Any], step: int) -> Callable[[Any], Any]:
    step_counter = itertools.count(1)

    def compute_losses_or_interrupt(batch: Any) -> Any:
        if next(step_counter) == step:
            raise _SimulatedInterrupt
        return compute_losses(batch)

    return compute_losses_or_interrupt
