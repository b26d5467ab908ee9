"""`CompiledLlama`: decodes in one OpenVINO call per step, where PyTorch would run a thousand small operators."""

import hashlib
import weakref
from collections.abc import Mapping
from functools import partial
from itertools import batched
from math import ceil, gcd

import numpy as np
import openvino as ov
import safetensors.torch
import torch
from torch import Tensor

from cutline.models.decoder import BeamMask, apply_attention
from cutline.models.smolvlm.graph import build_graph
from cutline.models.smolvlm.llama import ActiveRows, BaseLlama
from cutline.models.smolvlm.lora import merge_lora_weights
from cutline.models.smolvlm.model import load_text_model, read_llama
from cutline.progress import log_info
from cutline.runtime.config import RuntimeConfig, check_not_forked
from cutline.runtime.decoder_cache import get_decoder_path, load_decoder
from cutline.runtime.hub import ModelRepository
from cutline.runtime.openvino_export import isolate_torch_state
from cutline.runtime.threads import release_threads

_MAX_RETAINED_SLOTS = 256  # Of a finished batch's KV cache. Releasing it costs as much as one step.


class _RequestCache(BeamMask):
    """The infer request holds the keys and values."""

    def __init__(
        self, request: ov.InferRequest, image_count: int, beam_size: int, max_steps: int, prefix_length: int
    ) -> None:
        super().__init__(torch.empty(0), image_count, beam_size, max_steps, prefix_length)
        self.request = request
        self.batch_indices = torch.arange(image_count)
        """The index that each image had in the last call of the request."""

    def keep(self, images: Tensor) -> None:
        super().keep(images)
        self.batch_indices = self.batch_indices[images]


class CompiledLlama(BaseLlama[_RequestCache]):
    def __init__(self, repository: ModelRepository, runtime: RuntimeConfig, adapters: Mapping[str, Tensor]) -> None:
        super().__init__(*load_text_model(repository))
        self.float()
        adapter_hash = hashlib.sha256(safetensors.torch.save(dict(adapters))).hexdigest() if adapters else ""
        path = get_decoder_path(repository, runtime, adapter_hash)
        self._decoder = load_decoder(path, partial(_convert_network, repository, adapters))
        self._thread_count = self._decoder.model.get_property("INFERENCE_NUM_THREADS")

    def force_tokens(
        self, x: Tensor, positions: Tensor, mask: Tensor, start: int, attentions: list[Tensor] | None
    ) -> Tensor:
        image_count, length, _ = x.shape
        rows = ActiveRows.from_mask(torch.ones(image_count, length, dtype=torch.bool))
        outputs = torch.arange(image_count * length).view(image_count, length)[:, start:].flatten()
        cache, recorded_count = self.create_cache(image_count, 1, 0, length), image_count * (attentions is not None)
        *recorded, logits = self._run_graph(rows.gather(x), positions, cache, mask, rows, outputs, recorded_count)
        if attentions is not None:  # The fused attention does not return its weights.
            for queries, shared_keys in batched(recorded, 2, strict=True):
                keys = shared_keys.repeat_interleave(self.head_count // self.kv_head_count, 1)
                attentions.append(apply_attention(queries, keys, keys, mask)[1])
        return logits.view(image_count, length - start, -1)

    def create_cache(self, image_count: int, beam_size: int, max_steps: int, prefix_length: int) -> _RequestCache:
        check_not_forked()
        request = self._decoder.model.create_infer_request()
        if image_count * prefix_length > _MAX_RETAINED_SLOTS:
            weakref.finalize(request, self._decoder.release_cache).atexit = False
        return _RequestCache(request, image_count, beam_size, max_steps, prefix_length)

    def compute_logits(
        self,
        x: Tensor,
        positions: Tensor,
        cache: _RequestCache,
        mask: Tensor,
        rows: ActiveRows,
        outputs: Tensor | None = None,
    ) -> Tensor:
        outputs = torch.arange(len(x)) if outputs is None else outputs
        return self._run_graph(x, positions, cache, mask, rows, outputs, 0)[-1]

    def _run_graph(
        self,
        x: Tensor,
        positions: Tensor,
        cache: _RequestCache,
        mask: Tensor,
        rows: ActiveRows,
        outputs: Tensor,
        recorded_count: int,
    ) -> list[Tensor]:
        """Return each layer's queries and keys for the first `recorded_count` images, and the logits."""
        # Fused attention divides all slots of all heads evenly among its threads. A head that two threads share is
        # rounded differently, so the last image is repeated until there is none. The linear layers skip the copies.
        multiple = self._thread_count // gcd(self._thread_count, self.kv_head_count)
        images = torch.arange(multiple * ceil(len(mask) / multiple)).clamp_(max=len(mask) - 1)
        assert rows.sources is not None
        layer_inputs = x.T[None, :, None], *self.compute_rotation(positions[images]), rows.indices, rows.sources[images]
        attention_inputs = torch.where(mask[images], 0.0, -torch.inf), cache.batch_indices[images].int()
        inputs = *layer_inputs, *attention_inputs, outputs, torch.arange(recorded_count)
        cache.batch_indices = torch.arange(len(mask))
        release_threads()  # Otherwise PyTorch's threads spin on the cores that OpenVINO needs.
        return list(map(torch.from_numpy, self._decoder.infer(cache.request, list(map(np.asarray, inputs)))))


def _convert_network(repository: ModelRepository, adapters: Mapping[str, Tensor]) -> ov.Model:
    name = f"{repository.name} with this adapter" if adapters else repository.name
    log_info(f"Compiling the language model of {name} for this machine. This happens once.")
    with isolate_torch_state():
        merge_lora_weights(network := read_llama(repository), adapters)
        return build_graph(network)
