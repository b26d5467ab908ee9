"""The text embeddings of the vocabulary's phrases. They are part of the package, as computing them takes minutes."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from cutline.runtime.hub import DEFAULT_REVISIONS
from cutline.runtime.session import Array
from cutline.vision.backbone import EncoderConfig

EMBEDDINGS_PATH = Path(__file__).with_name("embeddings.safetensors")
MODEL_REVISION = DEFAULT_REVISIONS[EncoderConfig.model]
LOGIT_SCALE = 112
"""The factor from a cosine similarity to a logit that this model learned."""


def save_embeddings(path: Path, phrases: Sequence[str], embeddings: Array) -> None:
    """Store the unit `embeddings` of `phrases` as int8 offsets from their mean."""
    mean = embeddings.mean(0)
    scales = np.abs(embeddings - mean).max(1, keepdims=True) / 127
    codes: Array = np.round((embeddings - mean) / scales).astype(np.int8)
    tensors: dict[str, Array] = {"codes": codes, "scales": scales, "mean": mean}
    save_file(tensors, path, {"source": json.dumps([MODEL_REVISION, phrases])})


def load_embeddings(path: Path, phrases: Sequence[str]) -> Array:
    """Return (phrases, embedding_size) unit embeddings."""
    with safe_open(path, "np") as file:
        revision, stored_phrases = json.loads(file.metadata()["source"])
        rows = {phrase: row for row, phrase in enumerate(stored_phrases)}
        if revision != MODEL_REVISION or not rows.keys() >= set(phrases):
            raise ValueError(f"{path} is out of date. Run `python scripts/embed_concepts.py`.")
        embeddings: Array = file.get_tensor("codes") * file.get_tensor("scales") + file.get_tensor("mean")
    return embeddings[[rows[phrase] for phrase in phrases]]
