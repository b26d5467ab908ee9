"""AdariBert's losses: masked language modeling, masked patch modeling, alignment and contrast."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cutline.models.adaribert.network import AdariBertNetwork
from cutline.models.adaribert.tokenization import MaskedText, TokenizedText
from cutline.runtime.session import Array
from cutline.training.tasks.adaribert.pairs import sample_negatives
from cutline.training.tasks.adaribert.recipe import AdariBertRecipe, MaskingConfig

CONTRASTIVE_LOGIT_SCALE = 12.0
_TASK_COUNT = 3


def sample_word_mask(text: TokenizedText, config: MaskingConfig, rng: np.random.Generator) -> MaskedText:
    probabilities = np.where(text.is_adjective, config.adjectives, config.other_words)
    return text.mask_words(rng.random(len(text.words)) < probabilities)


def compute_task_weights(losses: Mapping[str, float], adaptive: bool) -> dict[str, float]:
    """Return weights that sum to 1 and are proportional to 1 / (3 - signal²), as in FashionBERT (Gao et al. 2020).

    The signal is tanh(loss), because the raw loss would make a weight infinite at √3 and negative above it.
    """
    weights = {name: 1 / (_TASK_COUNT - adaptive * math.tanh(loss) ** 2) for name, loss in losses.items()}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def compute_adaribert_losses(
    network: AdariBertNetwork,
    recipe: AdariBertRecipe,
    patch_features: Sequence[Array],
    texts: Sequence[TokenizedText],
    is_related: Array,
    image_only: bool,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Image i is paired with text i. `is_related`, (images, texts), marks the pairs that must not be negatives."""
    features = network.standardize_features(patch_features)  # (images, patches, feature_size)
    masked_texts = [sample_word_mask(text, recipe.masking, rng) for text in texts]
    device, batch_size = features.device, len(patch_features)
    patch_mask = torch.from_numpy(rng.random(features.shape[:2]) < recipe.masking.patches).to(device)
    encoded_texts = network.encode_texts(masked_texts, image_only)
    patch_embeddings = network.embed_patches(features.masked_fill(patch_mask[..., None], 0))
    # In an image-only step nothing attends to the text, so there is no alignment loss and no negatives.
    negatives = np.empty((2, 0), int) if image_only else np.stack(sample_negatives(is_related, rng))
    pairs = torch.from_numpy(np.hstack([np.tile(np.arange(batch_size), (2, 1)), negatives])).to(device)  # (2, pairs)
    joint_inputs = network.build_pairs(patch_embeddings, encoded_texts, *pairs)

    # Outputs are needed at the masked positions of the positive pairs, and at [CLS], which follows the patches.
    output_mask = torch.zeros_like(joint_inputs.layout.mask)
    output_mask[:batch_size] = torch.cat([patch_mask, encoded_texts.is_masked], 1)
    output_mask[:, network.patch_count] = True
    states, positions = network.run_joint_layers(joint_inputs, output_mask, image_only), output_mask.nonzero()[:, 1]
    losses = {}
    if encoded_texts.is_masked.any():
        labels = torch.from_numpy(np.concatenate([text.tokens[text.is_masked] for text in masked_texts])).to(device)
        losses["words"] = F.cross_entropy(network.compute_word_logits(states[positions > network.patch_count]), labels)
    if patch_mask.any():
        log_probs = network.patch_head(states[positions < network.patch_count]).float().log_softmax(1)
        losses["patches"] = F.kl_div(log_probs, features[patch_mask].softmax(1), reduction="batchmean")
    if not image_only:
        logits = network.alignment_head(states[positions == network.patch_count])[:, 0].float()
        losses["alignment"] = F.binary_cross_entropy_with_logits(logits, (pairs[0] == pairs[1]).float())
    weights = compute_task_weights({name: loss.item() for name, loss in losses.items()}, recipe.tasks.adaptive)
    losses = {name: weights[name] * loss for name, loss in losses.items()}
    if recipe.tasks.contrast and not image_only:
        cosines = network.compute_cosines(features, network.pool_text_states(encoded_texts))
        losses["contrast"] = _compute_contrastive_loss(cosines, torch.from_numpy(is_related).to(device))
    return losses


def _compute_contrastive_loss(cosines: Tensor, is_related: Tensor) -> Tensor:
    labels = torch.arange(len(cosines), device=cosines.device)
    logits = CONTRASTIVE_LOGIT_SCALE * cosines.masked_fill(is_related & (labels != labels[:, None]), -math.inf)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
