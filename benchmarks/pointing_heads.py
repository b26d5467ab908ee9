"""Select the pointing heads of a SmolVLM checkpoint on `val`, and print its entry for explaining/pointing.py.

    python benchmarks/pointing_heads.py DATA_DIRECTORY [MODEL]

A word's target cells are those in its phrase's boxes for Flickr8k, and those that are not blank for IKEA.
"""

import argparse
from math import isqrt
from pathlib import Path

import numpy as np
import torch
from boxed_phrases import load_annotated_images
from explain import load_attribution
from product_photos import load_product_images

from cutline.explaining.pointing import blur_cells, compute_log_attention

HEAD_COUNT, PRODUCT_IMAGE_COUNT, L2_PENALTY = 64, 28, 0.03
PRODUCT_LOSS_FRACTION = 0.75


def select_heads(log_attention, is_target, word_weights, head_count=HEAD_COUNT, l2_penalty=L2_PENALTY):
    """Return {head index: exponent} that maximizes the log of the weight on the target cells.

    `log_attention` is (heads, words, cells) and `is_target` is (words, cells). `word_weights` sum to 1.
    Each step adds the head with the largest gradient, and refits all exponents.
    """
    log_attention = log_attention - log_attention.mean(-1, keepdim=True)
    scales, indices, exponents = log_attention.std((1, 2)), [], torch.zeros(0)

    def compute_loss(logits):
        return (logits.logsumexp(-1) - logits.masked_fill(~is_target, -torch.inf).logsumexp(-1)) @ word_weights

    def fit_exponents(initial_exponents, selected_attention):
        parameters = initial_exponents.requires_grad_()
        optimizer = torch.optim.LBFGS([parameters], max_iter=15, line_search_fn="strong_wolfe")

        def compute_gradient():
            optimizer.zero_grad()
            loss = compute_loss(torch.tensordot(parameters, selected_attention, 1))
            (loss := loss + l2_penalty * parameters.square().sum()).backward()
            return loss

        optimizer.step(compute_gradient)
        return parameters.detach()

    for _ in range(head_count):
        logits = torch.tensordot(exponents, log_attention[indices], 1).requires_grad_()
        (gradient,) = torch.autograd.grad(compute_loss(logits), logits)
        gains = torch.tensordot(log_attention, gradient, 2).abs() / scales
        gains[indices] = -1
        indices.append(int(gains.argmax()))
        exponents = fit_exponents(torch.cat([exponents, torch.zeros(1)]), log_attention[indices])
    return dict(zip(indices, exponents.tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()
    photos = load_annotated_images(arguments.data, "val", is_full_size=True)
    products = load_product_images(arguments.data / "ikea", "val", PRODUCT_IMAGE_COUNT)
    attribution, encoded = load_attribution(arguments.model, products + photos)
    log_attentions, targets = [], []
    for item, features in zip(products + photos, encoded, strict=True):
        attention = attribution.compute_attention(features, attribution.pack_texts(item.texts))
        grid_size = isqrt(len(features.tokens))
        if item in products:
            word_indices = item.content_word_indices
            targets += [~item.find_blank_cells(grid_size)] * len(word_indices)
        else:
            word_indices = [phrase.packed_word_index for phrase in item.phrases]
            targets += [phrase.find_covered_cells(grid_size) for phrase in item.phrases]
        log_attentions.append(blur_cells(compute_log_attention(np.stack(attention[:2])[..., word_indices, :])))
    log_attention, is_target = torch.from_numpy(np.concatenate(log_attentions, -2)), torch.tensor(np.array(targets))
    has_target = is_target.any(1)
    is_product = (torch.arange(len(is_target)) < sum(len(item.content_word_indices) for item in products))[has_target]
    word_weights = torch.where(
        is_product, PRODUCT_LOSS_FRACTION / is_product.sum(), (1 - PRODUCT_LOSS_FRACTION) / (~is_product).sum()
    )
    exponents = select_heads(log_attention.flatten(0, 2)[:, has_target], is_target[has_target], word_weights)
    print(f"Revision {attribution.encoder.backbone.repository.revision}")
    for index, exponent in sorted(exponents.items()):
        print(f"{(*map(int, np.unravel_index(index, log_attention.shape[:3])), round(exponent, 2))},")


if __name__ == "__main__":
    main()
