"""Caption losses: label-smoothed cross-entropy with TaiLr weights, and attention coverage."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.models.decoder import Forced, Packing
from cutline.training.distributed import SINGLE_PROCESS, ProcessGroup

IGNORE_INDEX = -100
_MIN_TOKEN_WEIGHT = 0.2
_CPU_CHUNK_ELEMENTS = 300_000  # Fits in a core's cache.


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float, tailoring: float) -> Tensor:
    """Sum the loss over the rows of `logits`, (rows, vocab_size), whose target is not `IGNORE_INDEX`.

    A target with probability p has the detached weight p / (tailoring + (1 - tailoring) p), as in TaiLr (Ji et al.
    2023). This favors wording that annotators agree on over outliers.
    """
    loss: Tensor = _ChunkedCrossEntropy.apply(logits, targets, smoothing, tailoring)
    return loss


class _ChunkedCrossEntropy(torch.autograd.Function):
    """`F.cross_entropy` makes six fp32 copies of the logits, which on a CPU costs as much as the whole decoder."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, smoothing: float, tailoring: float) -> Tensor:
        chunk_size = max(1, _CPU_CHUNK_ELEMENTS // logits.shape[1]) if logits.is_cpu else len(logits)
        gradient, losses = torch.empty_like(logits), []
        mask = (targets != IGNORE_INDEX)[:, None]
        chunks = (tensor.split(chunk_size) for tensor in (logits, targets.clamp(min=0)[:, None], gradient))
        for chunk_logits, chunk_targets, chunk_gradient in zip(*chunks, strict=True):
            log_probs = chunk_logits.float().log_softmax(1)
            target_log_probs = log_probs.gather(1, chunk_targets)
            inverse_odds = torch.expm1(-target_log_probs.clamp(min=-50))  # (1 - p) / p
            weight = (1 - smoothing) / (1 + tailoring * inverse_odds).clamp(max=1 / _MIN_TOKEN_WEIGHT)
            losses.append(-weight * target_log_probs - smoothing * log_probs.mean(1, keepdim=True))
            softmax_term = log_probs.exp_().mul_(weight + smoothing).sub_(smoothing / logits.shape[1])
            chunk_gradient.copy_(softmax_term.scatter_add_(1, chunk_targets, -weight))
        context.save_for_backward(gradient, mask)
        return (torch.cat(losses) * mask).sum()

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        gradient, mask = context.saved_tensors
        return gradient.mul_((grad_output * mask).to(gradient.dtype)), None, None, None


def compute_coverage_loss(output: Forced, tokens: Tensor, group: ProcessGroup = SINGLE_PROCESS) -> Tensor:
    """The alpha loss (Xu et al. 2015, equation 14): the attention on each image token should sum to 1 per caption.

    It is the mean over captions, layers, heads and image tokens, excluding padding. If the batch is sharded over
    `group`, the mean of the processes' results is the loss of the global batch.
    """
    if output.attention is None or output.attended is None:
        raise CutlineError("This decoder returns no attention weights. Set training.alpha=0.")
    packing = Packing.of(tokens)
    caption_mask = (F.one_hot(packing.caption) * packing.mask[..., None]).mT  # (images, captions, positions)
    # (images, layers, heads, captions, tokens)
    coverage = caption_mask[:, None, None].to(output.attention) @ output.attention
    mask = caption_mask.any(-1)[..., None] & output.attended[:, None]  # (images, captions, tokens)
    return ((1 - coverage.float()).square().mean((1, 2)) * mask).sum() / group.all_reduce_mean(mask.sum())
