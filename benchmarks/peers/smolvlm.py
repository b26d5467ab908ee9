"""SmolVLM by transformers, on one tile: captions, with or without an adapter merged in, and their attention."""

import json
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from peers import DEFAULT_CAPTION_MODEL, PROMPT
from peers.batches import DEVICE, find_fastest_batch_size, find_fastest_dtype, map_batches

# Cutline's adapters act on fused linear layers.
LAYERS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


class SmolVLM:
    def __init__(self, dtype, merged=None):
        tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
        self.processor = transformers.AutoProcessor.from_pretrained(DEFAULT_CAPTION_MODEL, **tile)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            merged or DEFAULT_CAPTION_MODEL, dtype=dtype, attn_implementation="sdpa"
        ).to(DEVICE)
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
        self.prompt = self.processor.apply_chat_template([message], add_generation_prompt=True)
        self.prefix = "" if merged else " A"  # Without it, the default model's CIDEr is halved.
        self.eos_token_ids = self.processor.tokenizer.convert_tokens_to_ids(["<end_of_utterance>", "."])

    def prepare_inputs(self, images, answer=None):
        texts = [self.prompt + (answer or self.prefix)] * len(images)
        inputs = self.processor(text=texts, images=[[image] for image in images], return_tensors="pt")
        return inputs.to(DEVICE, self.model.dtype)

    def generate(self, inputs, **options):
        """Greedily, up to the first full stop."""
        return self.model.generate(
            **inputs, max_new_tokens=40, do_sample=False, eos_token_id=self.eos_token_ids, **options
        )

    def generate_captions(self, paths, batch_size):
        def run(inputs):
            tokens = self.generate(inputs)[:, inputs["input_ids"].shape[1] :]
            return [
                (self.prefix + text).strip() for text in self.processor.batch_decode(tokens, skip_special_tokens=True)
            ]

        return map_batches(self.prepare_inputs, run, paths, batch_size)

    @torch.inference_mode()
    def explain(self, job):
        """Each token's mean attention to the image, from the pass that writes the caption or reads the text."""
        inputs = self.prepare_inputs([Image.open(job["images"][0]).convert("RGB")], job["text"] and f" {job['text']}")
        image_positions = (inputs["input_ids"][0] == self.model.config.image_token_id).nonzero()[:, 0]
        if job["text"]:
            count = len(self.processor.tokenizer(f" {job['text']}", add_special_tokens=False)["input_ids"])
            layers = self.model(**inputs, output_attentions=True, logits_to_keep=count + 1).attentions
            rows = torch.cat(layers)[:, :, -count - 1 : -1, image_positions]  # (layers, heads, tokens, cells)
        else:
            steps = self.generate(inputs, output_attentions=True, return_dict_in_generate=True).attentions
            rows = torch.stack([torch.cat([layer[:, :, -1, image_positions] for layer in step]) for step in steps], 2)
        return {"output": rows.float().mean((0, 1)).tolist()}


def caption(job):
    model = SmolVLM(job["dtype"], job.get("merged"))
    return lambda job: {"output": model.generate_captions(job["images"], job["batch"])}


def explain(job):
    model = SmolVLM(job["dtype"])
    model.model.set_attn_implementation({"text_config": "eager", "vision_config": "sdpa"})
    return model.explain


def tune(job):
    model = SmolVLM(dtype := find_fastest_dtype())
    return lambda job: {
        "dtype": dtype,
        "batch": find_fastest_batch_size(model.generate_captions, job["images"][:16], (4, 8, 16)),
    }


def merge(job):
    return partial(_merge_adapter, transformers.AutoModelForImageTextToText.from_pretrained(DEFAULT_CAPTION_MODEL))


@torch.no_grad()
def _merge_adapter(model, job):
    if json.loads(Path(job["model"], "cutline.json").read_text())["recipe"]["base"]["prompt"] != PROMPT:
        raise ValueError("The adapter was trained with a different prompt.")
    adapters = load_file(Path(job["model"], "model.safetensors"))
    for key in {name.split(".")[1] for name in adapters if name.startswith("adapters.")}:
        index, fused_name = key.split("-")
        weights = [model.model.text_model.layers[int(index)].get_submodule(name).weight for name in LAYERS[fused_name]]
        delta = adapters[f"adapters.{key}.up"].float() @ adapters[f"adapters.{key}.down"].float()
        for weight, part in zip(weights, delta.split([len(weight) for weight in weights]), strict=True):
            weight.copy_(weight.float() + part)
    model.save_pretrained(job["merged"])
    return {}
