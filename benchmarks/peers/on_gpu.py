"""Batched transformers on a CUDA GPU: half precision, SDPA, and a `DataLoader` worker on every core."""

import os
from itertools import batched

import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from peers import PROMPT, bart
from peers.siglip import GRID

CHUNK_SIZE = 32  # Images per worker task. With whole batches, the first would arrive late.
SINGLE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}


class PixelDataset(Dataset):
    def __init__(self, image_processor):
        self.image_processor = image_processor

    def __getitem__(self, paths):
        pixels = self.image_processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        return pixels["pixel_values"].flatten(0, -4).half()


class PixelLoader:
    """Its workers persist between calls, as Cutline's decoder processes do."""

    def __init__(self, image_processor):
        self.chunks = []
        options = {"num_workers": os.cpu_count(), "persistent_workers": True, "pin_memory": True}
        self.loader = DataLoader(PixelDataset(image_processor), None, sampler=self.chunks, **options)

    def load_batches(self, paths, batch_size):
        self.chunks[:] = batched(paths, CHUNK_SIZE, strict=False)
        for chunks in batched(self.loader, batch_size // CHUNK_SIZE, strict=False):
            yield torch.cat([chunk.cuda(non_blocking=True) for chunk in chunks])


class SiglipPeer:
    def __init__(self, directory):
        self.directory = directory
        self.loader = PixelLoader(transformers.AutoImageProcessor.from_pretrained(directory))
        self.model = self.load_model()

    def load_model(self):
        options = {"dtype": torch.float16, "attn_implementation": "sdpa"}
        return transformers.SiglipVisionModel.from_pretrained(self.directory, **options).cuda()

    @torch.inference_mode()
    def embed_images(self, paths, batch_size):
        embeddings = [self.model(pixels).pooler_output for pixels in self.loader.load_batches(paths, batch_size)]
        return F.normalize(torch.cat(embeddings).float()).cpu().numpy()

    def train_decoder(self, paths, texts, train_count, epochs, batch_size):
        """Load the encoder, train on the first `train_count` images, and caption the others once."""
        model, batches = self.load_model(), []
        with torch.no_grad():
            for output in map(model, self.loader.load_batches(paths, 256)):
                grid = output.last_hidden_state.mT.unflatten(2, (2 * GRID, 2 * GRID))
                batches.append(torch.cat([output.pooler_output[:, None], F.avg_pool2d(grid, 2).flatten(2).mT], 1))
        features, job = torch.cat(batches), {"epochs": epochs, "train_batch_size": batch_size, "dtype": "bfloat16"}
        decoder = bart.train_decoder(features[:train_count], texts[:train_count], job)
        return decoder.half().generate_captions(features[train_count:], 512)


class SmolVLMPeer:
    """It encodes each image once. Given pixels, `generate` would encode it once for each beam."""

    def __init__(self, directory, beam_size, token_count):
        self.directory = directory
        processor = transformers.AutoProcessor.from_pretrained(directory, **SINGLE_TILE)
        self.tokenizer, self.loader = processor.tokenizer, PixelLoader(processor.image_processor)
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
        prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=[prompt], images=[[Image.new("RGB", (512, 512))]], return_tensors="pt")
        self.prompt_ids = inputs["input_ids"].cuda()
        self.options = {"num_beams": beam_size, "min_new_tokens": token_count, "max_new_tokens": token_count}
        self.model = self.load_model()

    def load_model(self):
        options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
        return transformers.AutoModelForImageTextToText.from_pretrained(self.directory, **options).cuda()

    @torch.no_grad()
    def embed_prompts(self, model, pixels):
        features = model.model.connector(model.model.vision_model(pixels.to(model.dtype)).last_hidden_state)
        token_ids = self.prompt_ids.expand(len(pixels), -1)
        is_image_token = token_ids[..., None] == model.config.image_token_id
        return model.get_input_embeddings()(token_ids).masked_scatter(is_image_token, features)

    @torch.inference_mode()
    def generate_captions(self, model, prompts):
        mask = prompts.new_ones(prompts.shape[:2], dtype=torch.long)
        tokens = model.generate(inputs_embeds=prompts, attention_mask=mask, do_sample=False, **self.options)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def caption_images(self, paths, batch_size):
        batches = (self.embed_prompts(self.model, pixels) for pixels in self.loader.load_batches(paths, batch_size))
        return [caption for prompts in batches for caption in self.generate_captions(self.model, prompts)]

    def train_adapters(self, paths, texts, train_count, epochs, batch_size):
        """Load the model, train LoRA adapters on the first `train_count` images, and caption the others once."""
        import peft

        model = self.load_model()
        prompts = torch.cat([self.embed_prompts(model, pixels) for pixels in self.loader.load_batches(paths, 64)])
        config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=r".*text_model.*_proj")
        adapted_model = peft.get_peft_model(model, config).train()
        token_ids = self.tokenizer([f" {text}<end_of_utterance>" for (text,) in texts], add_special_tokens=False)
        captions = list(map(torch.tensor, token_ids["input_ids"]))
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, 1e-3, fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(train_count).split(batch_size):
                targets = pad_sequence([captions[row] for row in rows], True, -100).cuda()
                inputs = torch.cat([prompts[rows], model.get_input_embeddings()(targets[:, :-1].clamp(min=0))], 1)
                with torch.autocast("cuda", torch.bfloat16):
                    logits = model(inputs_embeds=inputs, logits_to_keep=targets.shape[1], use_cache=False).logits
                    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return self.generate_captions(adapted_model.merge_and_unload().eval(), prompts[train_count:])
