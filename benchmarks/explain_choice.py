"""Compare attribution methods on Flickr8k's `val`.

    python benchmarks/explain_choice.py DATA_DIRECTORY [MODEL ...] [--pictures N] [--per-word-images N] [--occlusion]

The maps that need a pass for each word get one random phrase of each of the first `--per-word-images` images.
"""

import argparse
import random
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from boxed_phrases import format_mean_and_interval, load_annotated_images
from explain import get_footprints, load_attribution, occlude_tokens

from cutline.explaining.maps import build_resampling_matrix, compute_heatmap
from cutline.explaining.similarity import PatchEmbeddings
from cutline.explaining.words import find_word_spans
from cutline.models import decoder, transformer
from cutline.models.recurrent import RecurrentDecoder
from cutline.models.smolvlm import llama
from cutline.vision.features import FeatureBatch

HEAD_SELECTION_IMAGES = 150  # The comparison excludes the images on which SmolVLM-256M's heads were selected.


def compute_single_pass_weights(attribution, image, texts):
    """Return each method's (words, tokens) weights."""
    packed = attribution.pack_texts(texts)
    attentions = attribution.compute_attention(image, packed)
    mean = attentions.as_target.mean((0, 1))
    by_text = np.split(mean, np.cumsum([len(find_word_spans(text)) for text in texts])[:-1])
    method, default_weights = attribution.compute_default_weights(image, packed, attentions)
    weights_by_method = {
        "default": default_weights,
        "attention as target": mean,
        "attention as input": attentions.as_input.mean((0, 1)),
        "attention as target and input": mean + attentions.as_input.mean((0, 1)),
        "attention, last layer": attentions.as_target[-1].mean(0),
        "attention minus the other words'": np.concatenate([item - item.mean(0) for item in by_text]),
    }
    if method == "attention and word match":
        meanings = (packed.input_mask @ attribution.decoder.meanings[packed.tokens[0]]).cpu().numpy()
        weights_by_method["word match alone"] = (
            meanings @ PatchEmbeddings.from_tokens(image.tokens, attribution.encoder.backbone).embeddings.T
        )
    return weights_by_method


def compute_per_word_weights(attribution, image, text, word, occlusion):
    """Return each method's weights for one word."""
    packed, features, attentions, weights_by_method = (
        attribution.pack_texts([text]),
        FeatureBatch.from_features([image]),
        [],
        {},
    )
    tokens = features.tokens.float().requires_grad_()

    def record_attention(*arguments):
        attentions.append((result := decoder.apply_attention(*arguments))[1])
        return result

    def advance(*arguments, advance=RecurrentDecoder.advance):
        attentions.append((result := advance(*arguments))[1][2])
        return result

    with ExitStack() as stack, torch.enable_grad():
        for target in (
            (transformer, "apply_attention", record_attention),
            (llama, "apply_attention", record_attention),
            (RecurrentDecoder, "advance", advance),
        ):
            stack.enter_context(patch.object(*target))
        forced = attribution.run_teacher_forcing(features._replace(tokens=tokens), packed)
        if isinstance(attribution.decoder, transformer.TransformerDecoder):
            attentions, first_image_token = attentions[attribution.decoder.config.encoder_layers + 1 :: 2], 1
        else:
            first_image_token = len(getattr(attribution.decoder, "prefix_ids", ()))
        log_prob = packed.compute_word_log_probs(forced.logits)[0, word]
        gradient, *attention_gradients = torch.autograd.grad(log_prob, [tokens, *attentions], materialize_grads=True)
    weights_by_method["gradient times input"] = (gradient * (tokens - tokens.mean(1))).sum(-1)[0]
    gains = sum(
        (attention * item).float().relu().flatten(0, -2).sum(0)
        for attention, item in zip(attentions, attention_gradients, strict=True)
    )
    count = tokens.shape[1]
    weights_by_method["attention times gradient"] = (
        gains[first_image_token : first_image_token + count]
        if forced.maps is None
        else gains[first_image_token:] @ forced.maps[0]
    )
    if occlusion:
        logits = attribution.run_teacher_forcing(occlude_tokens(features, np.arange(count)[:, None]), packed).logits
        weights_by_method["occlusion"] = log_prob - packed.compute_word_log_probs(logits)[:, word]
    return {name: weights.cpu().numpy() for name, weights in weights_by_method.items()}


def compare_methods(name, images, arguments):
    attribution, encoded = load_attribution(name, images)
    hits, rng = defaultdict(list), random.Random(0)
    for image_index, (annotated, image) in enumerate(zip(images, encoded, strict=True)):
        weights_by_method, footprints = (
            compute_single_pass_weights(attribution, image, annotated.texts),
            get_footprints(image),
        )
        phrase_sets = {
            "all": (
                annotated.phrases,
                {
                    key: item[[phrase.packed_word_index for phrase in annotated.phrases]]
                    for key, item in weights_by_method.items()
                },
            )
        }
        if image_index < arguments.per_word_images:
            sampled_phrase = rng.choice(annotated.phrases)
            per_word_weights = compute_per_word_weights(
                attribution,
                image,
                annotated.texts[sampled_phrase.text_index],
                sampled_phrase.word_index,
                arguments.occlusion,
            )
            phrase_sets["one"] = (
                [sampled_phrase],
                {
                    key: [item]
                    for key, item in {
                        "default": weights_by_method["default"][sampled_phrase.packed_word_index],
                        **per_word_weights,
                    }.items()
                },
            )
        blur = build_resampling_matrix(len(footprints[0]), len(footprints[0]), smooth=True)
        for set_name, (phrases, candidates) in phrase_sets.items():
            hits[set_name, "center"].append([100 * phrase.contains(0.5, 0.5) for phrase in phrases])
            for key, weights in candidates.items():
                heatmaps = [compute_heatmap(item, footprints) for item in weights]
                for label, variants in (
                    (key, heatmaps),
                    (f"{key}, smoothed", [blur @ item @ blur.T for item in heatmaps]),
                ):
                    hits[set_name, label].append(
                        [100 * phrase.contains_peak(heatmap) for phrase, heatmap in zip(phrases, variants, strict=True)]
                    )
    for (_, key), values in hits.items():
        print(
            f"| {name or 'default'} | {key} | {sum(map(len, values)):,} | {format_mean_and_interval(values)} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=[None])
    parser.add_argument("--pictures", type=int, default=300)
    parser.add_argument("--per-word-images", type=int, default=300)
    parser.add_argument("--occlusion", action="store_true")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    images = load_annotated_images(arguments.data, "val", HEAD_SELECTION_IMAGES + arguments.pictures)[
        HEAD_SELECTION_IMAGES:
    ]
    print("| Model | Map | Phrases | Peak in a box, % |\n|---|---|---|---|")
    for name in arguments.models:
        compare_methods(name, images, arguments)


if __name__ == "__main__":
    main()
