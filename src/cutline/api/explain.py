"""`explain`: attribution maps that show which image regions each word depends on."""

import os
from collections.abc import Callable
from dataclasses import replace
from math import exp
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from cutline.api.caption.generator import resolve_runtime
from cutline.api.model import Model
from cutline.backends.registry import MATCHING_TASKS, get_model_task
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.explaining.attention import CaptionAttribution
from cutline.explaining.explanation import Explanation, Word
from cutline.explaining.maps import compute_footprints
from cutline.explaining.outputs import SUFFIXES, write_explanation
from cutline.explaining.similarity import compute_word_match_weights
from cutline.explaining.words import Span, find_word_spans, locate_words
from cutline.media.failures import require_success
from cutline.media.images import (
    ImageSource,
    InMemoryImage,
    PictureError,
    is_in_memory_image,
    load_image,
    to_image_source,
)
from cutline.models.adaribert.model import AdariBertModel, CrossModalAttention
from cutline.models.dual_encoder.model import DualEncoder
from cutline.outputs.resume import check_new_output_path
from cutline.progress import escape_control_characters, log_info
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.session import Array
from cutline.storage.paths import parse_user_path
from cutline.text.vocabulary import MAX_CAPTION_TOKENS
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch
from cutline.vision.regions import RegionEncoder
from cutline.vision.store import ImageFeatures

MAX_CHARACTERS = 50_000
MAX_DUAL_ENCODER_WORDS = 256
_DISPLAY_SIZE = 1280  # In pixels, along the longer side.

type Explainable = Model | DualEncoder | AdariBertModel


class AttributionResult(NamedTuple):
    text: str
    method: str
    words: list[Word]
    boxes: Array
    coverage: Array | None = None
    cross_modal_attention: CrossModalAttention | None = None


def validate_text(text: object) -> str:
    if not isinstance(text, str):
        raise CutlineError(f"{format_parameter('text')} has the type {type(text).__name__}. Pass one string.")
    if len(text) > MAX_CHARACTERS:
        raise CutlineError(f"The text is longer than {MAX_CHARACTERS:,} characters. Shorten it.")
    text = " ".join(text.encode(errors="replace").decode().split())
    if not find_word_spans(text):
        raise CutlineError(
            f"The text {text[:40]!r} has no words to explain. Give some with {format_parameter('text')}."
        )
    return text


def _explain_captioner(
    model: Model, image: ImageSource, text: str | None, layer: int | None, head: int | None
) -> AttributionResult:
    encoder, captioner = model.backend.get_attribution_parts()
    features, attribution = _encode_image(encoder, image), CaptionAttribution(captioner, encoder.grid_encoder)
    if text is None:
        generator = replace(model.create_generator(), language=None)  # The maps need the decoder's own words.
        (result,) = generator.generate_captions([Sample("", "", image)])
        if result.error:
            raise PictureError(result.error)
        text = validate_text(result.caption)
    packed_text = attribution.pack_texts([text])
    if (token_count := packed_text.tokens.shape[1] - 1) >= MAX_CAPTION_TOKENS:
        raise CutlineError(
            f"The text has {token_count:,} tokens, over the limit of {MAX_CAPTION_TOKENS - 1}. Shorten it."
        )
    attention = attribution.compute_attention(features, packed_text)
    if layer is None and head is None:
        method, weights = attribution.compute_default_weights(features, packed_text, attention)
    else:
        method, weights = "attention", _select_attention(attention.as_target, layer, head)
    words = _create_words(text, find_word_spans(text), weights)
    entries = zip(words, attention.log_probs, attribution.get_in_vocabulary_flags(packed_text), strict=True)
    words = [replace(word, probability=exp(log_prob), known=is_known) for word, log_prob, is_known in entries]
    return AttributionResult(text, method, words, _get_boxes(features), features.cell_weights)


def _explain_dual_encoder(
    model: DualEncoder, image: ImageSource, text: str, layer: int | None, head: int | None
) -> AttributionResult:
    if layer is not None or head is not None:
        raise CutlineError(
            "A dual encoder has no attention from words to the image. "
            f"Omit {format_parameter('layer')} and {format_parameter('head')}."
        )
    if len(spans := find_word_spans(text)) > MAX_DUAL_ENCODER_WORDS:
        raise CutlineError(
            f"The text has {len(spans):,} words, over the limit of {MAX_DUAL_ENCODER_WORDS}. Shorten it."
        )
    features = _encode_image(model.embedder, image)
    weights = compute_word_match_weights(model, features.tokens, [text[start:end] for start, end in spans])
    return AttributionResult(text, "word match", _create_words(text, spans, weights), _get_boxes(features))


def _explain_adaribert(
    model: AdariBertModel, image: ImageSource, text: str, layer: int | None, head: int | None
) -> AttributionResult:
    attention = model.compute_attention(image, text)
    spans = locate_words(attention.words, text)
    if find_word_spans(text[(end := spans[-1][1]) :]):
        log_info(f"The model reads only the first {end:,} of the text's {len(text):,} characters.")
        text = text[:end]
    words = _create_words(text, spans, _select_attention(attention.to_patches, layer, head))
    return AttributionResult(text, "attention", words, attention.boxes, cross_modal_attention=attention)


def _select_attention(attention: Array, layer: int | None, head: int | None) -> Array:
    """Select or average layers and heads: (layers, heads, words, tokens) to (words, tokens)."""
    for name, index in (("layer", layer), ("head", head)):
        if index is not None and not 0 <= index < len(attention):
            advice = f"Choose {format_parameter(name)} from 0 to {len(attention) - 1}."
            raise CutlineError(f"This model has no {name} {index}. {advice}")
        attention = attention.mean(0) if index is None else attention[index]
    return attention


def _create_words(text: str, spans: list[Span], weights: Array) -> list[Word]:
    normalized_weights = weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)
    return [
        Word(text[start:end], start, end, word_weights)
        for (start, end), word_weights in zip(spans, normalized_weights, strict=True)
    ]


def _encode_image(encoder: ImageEncoder | RegionEncoder, image: ImageSource) -> ImageFeatures:
    (features,) = encoder.encode([image])
    return require_success(features)


def _get_boxes(features: ImageFeatures) -> Array:
    return FeatureBatch.from_features([features]).boxes[0].numpy()


def explain(
    image: str | Path | InMemoryImage,
    *,
    model: str | Path | Explainable | None = None,
    text: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    smooth: bool = True,
    trust_code: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
) -> Explanation:
    """Compute an attribution map over the image for each word of a text.

    Args:
        image: A path, an image file's bytes, a Pillow image, an array or a tensor.
        model: A caption model, a dual encoder or an ADARIBERT model, loaded or by name. By default SmolVLM.
        text: The text to explain. By default the model's own caption. Required for a dual encoder or ADARIBERT.
        layer: Show this layer's raw attention instead of the default attribution method. The first layer is 0.
        head: Show this head's raw attention. If only one of `layer` and `head` is given, the other is averaged.
        out: An interactive page (.html), a figure (.png) or the maps (.json).
        overwrite: Replace `out` if it exists.
        smooth: Blur the edges of the grid cells in the page and the figure.
        trust_code: Allow the model to import the plug-in classes that it names.
        device: cpu, cuda, cuda:N or mps. By default a GPU if there is one.
        batch_size: The number of words or texts that a dual encoder embeds in one forward pass.
    """
    if not (isinstance(image, str | os.PathLike) or is_in_memory_image(image)):
        raise CutlineError(
            f"`image` has the type {type(image).__name__}, but `explain` takes one image: a path, an image file's "
            "bytes, a Pillow image, an array or a tensor. Call it once for each image."
        )
    if out is not None:
        check_new_output_path(out := parse_user_path(out), SUFFIXES, overwrite, [image])
    if text is not None:
        text = validate_text(text)
    source = to_image_source(image if is_in_memory_image(image) else parse_user_path(image))
    try:
        display_image = load_image(source, _DISPLAY_SIZE)  # An unreadable image fails before the model loads.
        display_image.thumbnail((_DISPLAY_SIZE, _DISPLAY_SIZE))
        model = _load_model(model, resolve_runtime(model, device, batch_size), trust_code)
        explanation = compute_explanation(model, source, display_image.copy, text, layer, head, smooth)
    except PictureError as error:
        name = escape_control_characters(str(source.path)) if source.path else "The image"
        raise CutlineError(f"{name}: {error}.") from error
    if out is not None:
        write_explanation(explanation, out)
    return explanation


def compute_explanation(
    model: Explainable,
    image: ImageSource,
    load_display_image: Callable[[], Image],
    text: str | None,
    layer: int | None = None,
    head: int | None = None,
    smooth: bool = True,
) -> Explanation:
    """`text` must come from `validate_text`. An unreadable image raises `PictureError`."""
    if isinstance(model, Model):
        result = _explain_captioner(model, image, text, layer, head)
    elif text is None:
        raise CutlineError(
            f"{model.name} writes no captions. Give the words to look for with {format_parameter('text')}."
        )
    elif isinstance(model, DualEncoder):
        result = _explain_dual_encoder(model, image, text, layer, head)
    else:
        result = _explain_adaribert(model, image, text, layer, head)
    # The output may be shared, so it contains no directory paths.
    name, directory = image.path.name if image.path else "", parse_user_path(model.name)
    model_label = directory.resolve().name if directory.is_dir() else model.name
    footprints = compute_footprints(result.boxes, result.coverage)
    return Explanation(
        name,
        model_label,
        *result[:3],
        load_display_image,
        result.boxes,
        footprints,
        layer,
        head,
        smooth,
        result.cross_modal_attention,
    )


def _load_model(model: str | Path | Explainable | None, runtime: RuntimeConfig, trust_code: bool) -> Explainable:
    if isinstance(model, Model | DualEncoder | AdariBertModel):
        return model
    if model is None or (task := get_model_task(model)) not in MATCHING_TASKS:
        return Model.load(model, runtime, trust_code)
    return DualEncoder(model, runtime) if task == "match" else AdariBertModel(model, runtime)
