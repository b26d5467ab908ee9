"""Measure the default maps against Flickr30k Entities' boxes, and by occluding the tokens with the highest weights.

    python benchmarks/explain.py DATA_DIRECTORY [MODEL ...] [--matcher] [--split test] [--pictures N] [--hide N]
                                 [--full-size] [--products ikea|apparel]

`--hide` limits occlusion to N random phrases per image. `--products` measures instead how often a content word's
strongest cell is blank backdrop.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from boxed_phrases import format_mean_and_interval, load_annotated_images
from product_photos import load_product_images

import cutline
from cutline.backends.registry import get_model_task
from cutline.explaining.attention import CaptionAttribution
from cutline.explaining.maps import compute_footprints, compute_heatmap
from cutline.explaining.similarity import compute_word_match_weights, load_pooling_head
from cutline.explaining.words import find_word_spans
from cutline.models.adaribert.model import AdariBertModel
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.config import detect_runtime
from cutline.vision.features import FeatureBatch
from cutline.vision.store import ImageFeatures

OCCLUDED_FRACTION = 0.2


def load_attribution(name, images):
    model = cutline.load(name)
    encoder, captioner = model.backend.get_attribution_parts()
    return CaptionAttribution(captioner, encoder.grid_encoder), encoder.encode(item.image for item in images)


def get_footprints(image):
    return compute_footprints(FeatureBatch.from_features([image]).boxes[0].numpy(), image.cell_weights)


def occlude_tokens(features, token_indices):
    """Return one copy of the image per row of `token_indices`, with those tokens set to the mean of the others."""
    copies = features.select_images(torch.zeros(len(token_indices), dtype=torch.long))
    is_occluded = torch.zeros_like(copies.mask).scatter_(1, torch.as_tensor(token_indices), True)[..., None]
    tokens = copies.tokens.float()
    return copies._replace(
        tokens=torch.where(is_occluded, (tokens * ~is_occluded).sum(1, True) / (~is_occluded).sum(1, True), tokens)
    )


def explain_captioner(name, images):
    """Yield each image's features, its phrases' weights, and a function for the drop in log-probability."""
    attribution, encoded = load_attribution(name, images)
    for annotated, image in zip(images, encoded, strict=True):
        packed = attribution.pack_texts(annotated.texts)
        attention = attribution.compute_attention(image, packed)

        def compute_drops(phrase, copies, annotated=annotated, attention=attention):
            text = attribution.pack_texts([annotated.texts[phrase.text_index]])
            end = int(text.input_mask[phrase.word_index].nonzero().max()) + 1  # Later tokens change nothing.
            text = type(text)(text.tokens[:, :end], text.input_mask[:, :end])
            occluded_log_probs = text.compute_word_log_probs(attribution.run_teacher_forcing(copies, text).logits)[
                :, phrase.word_index
            ]
            return attention.log_probs[phrase.packed_word_index] - occluded_log_probs.cpu().numpy()

        yield (
            image,
            attribution.compute_default_weights(image, packed, attention)[1][
                [phrase.packed_word_index for phrase in annotated.phrases]
            ],
            compute_drops,
        )


def explain_dual_encoder(name, images):
    """Like `explain_captioner`, but the drop is in 100 times the word's cosine similarity to the image."""
    dual_encoder = DualEncoder(name, detect_runtime())
    pooling_head, adapter = load_pooling_head(dual_encoder.embedder.backbone), dual_encoder.adapter
    word_lists = [[text[start:end] for text in item.texts for start, end in find_word_spans(text)] for item in images]
    # Fill the text cache in full batches.
    dual_encoder.embedder.embed_texts(
        [
            words[phrase.packed_word_index]
            for words, item in zip(word_lists, images, strict=True)
            for phrase in item.phrases
        ]
    )
    encoded = dual_encoder.embedder.encode(item.image for item in images)
    for annotated, words, image in zip(images, word_lists, encoded, strict=True):

        def compute_drops(phrase, copies, words=words, image=image):
            pooled = pooling_head.pool(torch.cat([torch.tensor(image.tokens[None]), copies.tokens])).numpy()
            cosines = (
                100
                * adapter.compute_scores(pooled, dual_encoder.embedder.embed_texts([words[phrase.packed_word_index]]))[
                    :, 0
                ]
            )
            return cosines[0] - cosines[1:]

        yield (
            image,
            compute_word_match_weights(
                dual_encoder, image.tokens, [words[phrase.packed_word_index] for phrase in annotated.phrases]
            ),
            compute_drops,
        )


def explain_adaribert(name, images):
    """Like `explain_captioner`, but the drop is in the log-odds that the phrase's text belongs to the image."""
    model = AdariBertModel(name, detect_runtime())
    for annotated in images:
        key, tokens, boxes = model.encode_image(annotated.image)
        explanations = [cutline.explain(annotated.image, model=model, text=text) for text in annotated.texts]
        weights = []
        for phrase in annotated.phrases:  # BERT's words include punctuation, so they are matched by offset.
            _, end = find_word_spans(annotated.texts[phrase.text_index])[phrase.word_index]
            weights.append([word.weights for word in explanations[phrase.text_index].words if word.start < end][-1])

        def compute_drops(phrase, copies, annotated=annotated, tokens=tokens):
            scores = model.score_pairs([tokens, *copies.tokens.half().numpy()], [annotated.texts[phrase.text_index]])
            return scores[0, 0] - scores[1:, 0]

        yield ImageFeatures(key, tokens, tokens.mean(0), np.array(boxes)), np.array(weights), compute_drops


def print_metrics(name, images, results, max_occluded_phrases):
    metrics, rng = defaultdict(list), random.Random(0)
    for annotated, (image, weights, compute_drops) in zip(images, results, strict=True):
        footprints, features, phrases = get_footprints(image), FeatureBatch.from_features([image]), annotated.phrases
        heatmaps = [compute_heatmap(item, footprints) for item in weights]
        peak = np.array([100 * phrase.contains_peak(item) for phrase, item in zip(phrases, heatmaps, strict=True)])
        center = np.array([100 * phrase.contains(0.5, 0.5) for phrase in phrases])
        # Control: another phrase's map measures the effect of finding the foreground regardless of the word.
        control_hits = [100 * phrase.contains_peak(rng.choice(heatmaps)) for phrase in phrases]
        count, drops = round(OCCLUDED_FRACTION * weights.shape[1]), []
        for index in rng.sample(range(len(phrases)), min(max_occluded_phrases, len(phrases))):
            token_indices = np.array([weights[index].argsort()[-count:], rng.sample(range(weights.shape[1]), count)])
            drops.append(compute_drops(phrases[index], occlude_tokens(features, token_indices)))
        top_drops, random_drops = np.array(drops).T
        rates = {
            "peak": peak,
            "center": center,
            "peak minus center": peak - center,
            "a random phrase's peak": control_hits,
        }
        rates["peak where the center misses"] = peak[center == 0]
        for key, values in rates.items():
            metrics[f"{key}, %", 1].append(values)
        for key, values in {
            "top": top_drops,
            "random": random_drops,
            "top minus random": top_drops - random_drops,
        }.items():
            metrics[f"loss by hiding, {key}", 3].append(values)
    for (key, digits), values in metrics.items():
        print(
            f"| {name or 'default'} | {key} | {sum(map(len, values)):,} | {format_mean_and_interval(values, digits)} |"
        )


def print_blank_rates(name, products, task):
    model_class, rates = {"match": DualEncoder, "adaribert": AdariBertModel}.get(task), defaultdict(list)
    model = model_class(name, detect_runtime()) if model_class else cutline.load(name)
    for product in products:
        if task == "match":  # It embeds each word alone, so a second text with the same words adds nothing.
            product = product._replace(texts=product.texts[:1])
        explanations = [cutline.explain(product.image, model=model, text=text) for text in product.texts]
        heatmaps = [
            explanation.map([word for word in explanation.words if word.start < end][-1])
            for explanation in explanations
            for _, end in find_word_spans(explanation.text)
        ]
        is_blank = 100 * product.find_blank_cells(len(heatmaps[0]))
        peaks = [heatmaps[index].argmax() for index in product.content_word_indices]
        rates["strongest cell"].append(is_blank[peaks])
        rates["random cell"].append([is_blank.mean()] * len(peaks))
    for key, values in rates.items():
        word_count = sum(map(len, values))
        print(f"| {name or 'default'} | {key} is blank, % | {word_count:,} | {format_mean_and_interval(values)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=[None])
    parser.add_argument("--matcher", action="store_true")
    parser.add_argument("--split", default="test")
    parser.add_argument("--pictures", type=int)
    parser.add_argument("--hide", type=int, default=1000)
    parser.add_argument("--full-size", action="store_true")
    parser.add_argument("--products")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    print("| Model | Measure | Phrases | Mean (95% interval) |\n|---|---|---|---|")
    tasks = {name: "match" if arguments.matcher else get_model_task(name) for name in arguments.models}
    if arguments.products:
        products = load_product_images(arguments.data / arguments.products, arguments.split, arguments.pictures)
        for name, task in tasks.items():
            print_blank_rates(name, products, task)
        return
    images = load_annotated_images(arguments.data, arguments.split, arguments.pictures, arguments.full_size)
    for name, task in tasks.items():
        explain_images = {"match": explain_dual_encoder, "adaribert": explain_adaribert}.get(task, explain_captioner)
        print_metrics(name, images, explain_images(name, images), arguments.hide)


if __name__ == "__main__":
    main()
