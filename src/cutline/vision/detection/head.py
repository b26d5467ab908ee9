"""The head that the `detector` recipe trains to predict classes and refined boxes from a frozen detector's queries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cutline.errors import CutlineError
from cutline.metrics.average_precision import compute_iou
from cutline.runtime.model_directory import ModelDirectory
from cutline.runtime.session import Array

_SAME_CLASS_IOU, _ANY_CLASS_IOU = 0.5, 0.8  # IoU thresholds for non-maximum suppression.
_RECORD_DTYPE = np.dtype([("label", "<i4"), ("score", "<f4"), ("box", "<f4", 4)])


class DetectionHead(nn.Module):
    """Treats each object query as a proposal, as in Fast R-CNN (Girshick 2015), so it fits any query-based detector."""

    def __init__(self, class_names: Sequence[str], query_size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.class_names = tuple(class_names)
        self.norm = nn.LayerNorm(query_size, elementwise_affine=False)
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(query_size + 7, hidden_size), nn.ReLU())
        self.classes, self.moves = nn.Linear(hidden_size, len(class_names) + 1), nn.Linear(hidden_size, 4)
        nn.init.zeros_(self.moves.weight)
        nn.init.zeros_(self.moves.bias)
        self.classes.bias.data[-1] = 5.0  # Most queries belong to the no-object class.

    def forward(self, states: Tensor, scores: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return class logits (the last is no-object) and boxes, with edges offset by a fraction of the box size."""
        box_sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
        hidden = self.layers(torch.cat([self.norm(states), scores.logit(1e-4)[..., None], boxes, box_sizes.log()], -1))
        return self.classes(hidden).float(), boxes + 0.1 * self.moves(hidden).float() * box_sizes.tile(2)

    def prepare_inputs(self, queries: Array) -> list[Tensor]:
        device = self.classes.weight.device
        return [torch.from_numpy(queries[name].copy()).to(device).float() for name in ("state", "score", "box")]

    @torch.inference_mode()
    def predict_objects(self, queries: Array) -> Array:
        """Return one image's objects after non-maximum suppression, as records with `label`, `score` and `box`."""
        logits, boxes = self(*self.prepare_inputs(queries))
        scores, labels = logits.softmax(-1)[:, :-1].max(-1)
        records = np.empty(len(queries), _RECORD_DTYPE)
        records["label"], records["score"], records["box"] = (
            t.cpu().numpy() for t in (labels, scores, boxes.clamp(0, 1))
        )
        records = records[np.argsort(-records["score"], kind="stable")]
        iou_thresholds = np.where(records["label"] == records["label"][:, None], _SAME_CLASS_IOU, _ANY_CLASS_IOU)
        duplicates, keep_mask = (
            np.triu(compute_iou(records["box"], records["box"]) > iou_thresholds, 1),
            np.ones(len(records), bool),
        )
        for index, row in enumerate(duplicates):
            if keep_mask[index]:
                keep_mask &= ~row
        return records[keep_mask]


def load_detection_head(directory: Path) -> tuple[DetectionHead, dict[str, Any]]:
    """Return a tuned detector's head and the `detector` table of its recipe."""
    saved = ModelDirectory.open(directory)
    if saved.recipe["task"] != "detector":
        raise CutlineError(
            f"{directory} contains a {saved.recipe['task']} model. Use one trained with the recipe detector."
        )
    hidden_size, input_size = saved.weights["layers.1.weight"].shape
    with torch.random.fork_rng(devices=[]):
        head = DetectionHead(saved.recipe["classes"]["names"], input_size - 7, hidden_size)
    head.load_state_dict(saved.weights)
    return head.eval(), saved.recipe["detector"]
