"""The method of `alt-text` in transformers: three greedy replies, one with guidance, and SigLIP's choice among them.

Each image is encoded once, and all replies of a batch share one `generate` call. Unlike Cutline, it checks no nouns.
"""

import math

import torch
import transformers
from torch.nn import functional as F

from peers import ENCODER, PROMPT
from peers.batches import DEVICE, map_batches
from peers.smolvlm import SmolVLM

PROMPTS = (PROMPT, "Write alt text for this image.", PROMPT)  # The last one is guided.
GUIDANCE_SCALE, MIN_RELATIVE_PROBABILITY, MAX_NEW_TOKENS = 1.4, 0.1, 30


def apply_guidance(_, logits):
    """Each image has a row for each prompt, then one without the image. The last two rows get the guided scores."""
    log_probs = logits.log_softmax(-1).unflatten(0, (-1, len(PROMPTS) + 1))
    conditional, unconditional = log_probs[:, -2], log_probs[:, -1]
    is_implausible = conditional < conditional.amax(-1, keepdim=True) + math.log(MIN_RELATIVE_PROBABILITY)
    log_probs[:, -2:] = unconditional.lerp(conditional, GUIDANCE_SCALE).masked_fill(is_implausible, -math.inf)[:, None]
    return log_probs.flatten(0, 1)


class VerifiedCaptioner:
    def __init__(self, dtype, model_name):
        self.smolvlm = SmolVLM(dtype, model_name)
        self.siglip = transformers.SiglipModel.from_pretrained(ENCODER, dtype=dtype, attn_implementation="sdpa")
        self.siglip, self.siglip_processor = self.siglip.to(DEVICE), transformers.AutoProcessor.from_pretrained(ENCODER)

    def generate_captions(self, paths, batch_size):
        return map_batches(self._prepare_inputs, self._generate_batch, paths, batch_size)

    def _prepare_inputs(self, images):
        processor = self.smolvlm.processor

        def apply_template(*content):
            return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

        texts = [apply_template({"type": "image"}, {"type": "text", "text": prompt}) for prompt in PROMPTS]
        rows = [processor(text=text, images=images[:1])["input_ids"][0] for text in texts]
        rows.append([token for token in rows[-1] if token != self.smolvlm.model.config.image_token_id])
        tokens = processor.tokenizer.pad({"input_ids": rows * len(images)}, padding_side="left", return_tensors="pt")
        siglip_pixels = self.siglip_processor(images=images, return_tensors="pt")["pixel_values"]
        return tokens.to(DEVICE), self.smolvlm.prepare_inputs(images), siglip_pixels.to(DEVICE, self.siglip.dtype)

    def _generate_batch(self, inputs):
        (tokens, image_inputs, siglip_pixels), model = inputs, self.smolvlm.model
        features = model.get_image_features(image_inputs["pixel_values"], image_inputs["pixel_attention_mask"])
        embeddings = model.get_input_embeddings()(tokens["input_ids"])
        is_image_token = tokens["input_ids"] == model.config.image_token_id
        embeddings[is_image_token] = torch.cat([item for item in features.pooler_output for _ in PROMPTS])
        outputs = model.generate(
            inputs_embeds=embeddings,
            attention_mask=tokens["attention_mask"],
            max_new_tokens=MAX_NEW_TOKENS,
            do_sample=False,
            eos_token_id=self.smolvlm.eos_token_ids,
            logits_processor=[apply_guidance],
        )
        replies = [
            list(dict.fromkeys(self.smolvlm.processor.batch_decode(rows[:-1], skip_special_tokens=True)))
            for rows in outputs.split(len(PROMPTS) + 1)
        ]
        return self._select_replies(replies, siglip_pixels)

    def _select_replies(self, replies, pixels):
        texts = [text.strip().lower() for image_replies in replies for text in image_replies]
        tokens = self.siglip_processor(text=texts, padding="max_length", max_length=64, return_tensors="pt")
        text_embeddings = F.normalize(self.siglip.get_text_features(tokens["input_ids"].to(DEVICE)).pooler_output)
        image_embeddings = self.siglip.get_image_features(pixels).pooler_output
        groups = zip(replies, text_embeddings.split(list(map(len, replies))), image_embeddings, strict=True)
        return [image_replies[(embeddings @ image).argmax()].strip() for image_replies, embeddings, image in groups]
