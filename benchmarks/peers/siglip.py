"""SigLIP by transformers: images' features, and a search that is one NumPy product."""

from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from torch.nn import functional as F

from peers import ENCODER
from peers.batches import DEVICE, find_fastest_batch_size, find_fastest_dtype, map_batches

GRID = 7


class Encoder:
    def __init__(self, dtype):
        self.processor = transformers.AutoImageProcessor.from_pretrained(ENCODER)
        self.model = transformers.SiglipVisionModel.from_pretrained(ENCODER, dtype=dtype, attn_implementation="sdpa")
        self.model.to(DEVICE)

    def encode_vectors(self, paths, batch_size):
        """(images, width), of unit length."""
        return self._encode(paths, batch_size, lambda output: F.normalize(output.pooler_output.float()))

    def encode_tokens(self, paths, batch_size):
        """(images, 1 + cells, width): the pooled vector, then the grid at the size that `fast` averages it to."""

        def select_features(output):
            grid = output.last_hidden_state.mT.unflatten(2, (2 * GRID, 2 * GRID))
            return torch.cat([output.pooler_output[:, None], F.avg_pool2d(grid, 2).flatten(2).mT], 1)

        return self._encode(paths, batch_size, select_features)

    def _encode(self, paths, batch_size, select_features):
        def prepare(images):
            return self.processor(images, return_tensors="pt").to(DEVICE, self.model.dtype)

        return torch.stack(
            map_batches(prepare, lambda inputs: select_features(self.model(**inputs)), paths, batch_size)
        )


def index(job):
    encoder = Encoder(job["dtype"])

    def run(job):
        vectors = encoder.encode_vectors(job["images"], job["batch"]).cpu().numpy()
        np.savez(job["vectors"], vectors=vectors, names=[Path(path).name for path in job["images"]])
        return {"output": len(vectors)}

    return run


def search(job):
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))  # Loads faster than AutoTokenizer.
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id("<pad>"), length=64)
    tokenizer.enable_truncation(64)
    model = transformers.SiglipTextModel.from_pretrained(ENCODER, dtype=job["dtype"], attn_implementation="sdpa")
    model, stored = model.to(DEVICE), dict(np.load(job["vectors"]))

    @torch.inference_mode()
    def run(job):
        tokens = torch.tensor([tokenizer.encode(job["query"].lower()).ids], device=DEVICE)
        scores = stored["vectors"] @ model(tokens).pooler_output[0].float().cpu().numpy()
        return {"output": stored["names"][np.argsort(-scores)[:20]].tolist()}

    return run


def tune(job):
    encoder = Encoder(dtype := find_fastest_dtype())
    return lambda job: {
        "dtype": dtype,
        "batch": find_fastest_batch_size(encoder.encode_vectors, job["images"][:32], (4, 8, 16, 32)),
    }
