"""The recipe `auto`, which chooses among `adapt`, `fast`, `student` and `translator` from the training captions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

from cutline.errors import CutlineError
from cutline.metrics.tokenizers import tokenize_characters
from cutline.text.languages import is_english
from cutline.training.recipe import load_recipe

_MIN_BIGRAM_OVERLAP = 0.75  # From this overlap on, the captions are formulaic enough for `fast`.
_MAX_LORA_IMAGES = 2500  # With more images, `adapt` takes over 15 minutes.
_MAX_TRANSLATOR_CAPTIONS = 2500  # In German, `fast` scores below `translator` with 425 captions and above with 5,000.
# On two cores with bf16: fixed overhead, encoding per image, and training per image and epoch. The last value of
# `adapt` was measured with SmolVLM-256M, and is scaled to the default's language model.
_COST_SECONDS = {"adapt": (30, 0.2, 0.28), "fast": (30, 0.03, 0.005), "translator": (30, 0.8, 0.1)}
_COST_SECONDS["student"] = _COST_SECONDS["fast"]
_AVX2_SLOWDOWN = 3


def choose_recipe(
    image_captions: Sequence[Sequence[str]], settings: Mapping[str, object], pseudo_label_count: int
) -> tuple[str, str]:
    """Return a recipe name, and a message with the reason and the estimated training time."""
    if not image_captions:
        return "fast", "No image has a caption to train on."
    recipes = _load_compatible_recipes(settings)
    name, reason = _choose_from_captions(image_captions, pseudo_label_count, "encoder.model" in settings)
    if name not in recipes:
        name, reason = next(iter(recipes)), "only this recipe has the given settings"
    image_count = len(image_captions) + pseudo_label_count
    caption_count = sum(map(len, image_captions)) + pseudo_label_count
    epoch_count = recipes[name].training.resolve_defaults(image_count, caption_count).epochs
    overhead, encoding_cost, epoch_cost = _COST_SECONDS[name]
    minutes = (overhead + image_count * (encoding_cost + epoch_cost * epoch_count)) / 60
    duration = f"about {max(1, round(minutes))} to {round(_AVX2_SLOWDOWN * minutes)} minutes"
    suffix = ", plus the teacher's captioning time" if pseudo_label_count else ""
    return name, f"Recipe {name}, because {reason}. Expect {duration} on two cores{suffix}."


def _load_compatible_recipes(settings: Mapping[str, object]) -> dict[str, Any]:
    recipes, errors = {}, {}
    for name in ("fast", "student", "adapt", "translator"):
        try:
            recipes[name] = load_recipe(name, settings)[1]
        except CutlineError as error:
            errors[name] = error
    if not recipes:
        raise errors["adapt" if any(key.startswith(("base", "adapter")) for key in settings) else "fast"]
    return recipes


def _choose_from_captions(
    image_captions: Sequence[Sequence[str]], pseudo_label_count: int, has_custom_encoder: bool
) -> tuple[str, str]:
    if pseudo_label_count:
        # The rescoring of `student` needs SigLIP, and helps only with words that it knows.
        if (
            not has_custom_encoder
            and is_english(chain.from_iterable(image_captions))
            and _compute_bigram_overlap(image_captions) < _MIN_BIGRAM_OVERLAP
        ):
            return "student", "a teacher supplies additional free-form captions in English"
        return "fast", "a teacher supplies additional captions"
    if len(image_captions) > _MAX_LORA_IMAGES:
        return "fast", f"{len(image_captions):,} images are enough to train a decoder from scratch"
    overlap = _compute_bigram_overlap(image_captions)
    summary = f"{overlap:.0%} of the captions' word pairs also occur in other images' captions"
    if overlap >= _MIN_BIGRAM_OVERLAP:
        return "fast", f"{summary}, so a decoder can be trained from scratch"
    if not is_english(chain.from_iterable(image_captions)):
        if (caption_count := sum(map(len, image_captions))) > _MAX_TRANSLATOR_CAPTIONS:
            return "fast", f"{caption_count:,} captions are enough to train a decoder from scratch"
        return "translator", f"only {summary}, and they are not in English, the default model's language"
    return "adapt", f"only {summary}, so the default model's knowledge of English is needed"


def _compute_bigram_overlap(image_captions: Sequence[Sequence[str]]) -> float:
    """Return the fraction of word bigrams that also occur in a caption of another image."""
    tokenized = [[tokenize_characters(caption).split() for caption in captions] for captions in image_captions]
    image_bigrams = [[pair for words in captions for pair in pairwise(["", *words, ""])] for captions in tokenized]
    image_counts = Counter(pair for bigrams in image_bigrams for pair in set(bigrams))
    return sum(image_counts[pair] > 1 for bigrams in image_bigrams for pair in bigrams) / sum(map(len, image_bigrams))
