"""The recipe `fast` in plain transformers: a decoder of the same size, on SigLIP's frozen features."""

import math
import time
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from peers.batches import DEVICE, find_fastest_batch_size
from peers.coco import Scorer
from peers.siglip import GRID, Encoder

PAD, START, END = range(3)
HIDDEN_SIZE, FEATURE_SIZE, BEAM_SIZE, MAX_NEW_TOKENS = 256, 768, 5, 40


class Decoder(nn.Module):
    """MBart's decoder, which is Bart's with the norms first, and so stable at a high learning rate."""

    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer = tokenizer
        size = {"d_model": HIDDEN_SIZE, "decoder_layers": 3, "decoder_attention_heads": 4, "decoder_ffn_dim": 512}
        special = {"pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END, "forced_eos_token_id": None}
        config = transformers.MBartConfig(
            vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=256, **size, **special
        )
        self.text = transformers.MBartForCausalLM(config)
        self.project = nn.Linear(FEATURE_SIZE, HIDDEN_SIZE)
        self.positions = nn.Parameter(torch.zeros(1 + GRID**2, HIDDEN_SIZE))
        self.register_buffer("mean", torch.zeros(1 + GRID**2, FEATURE_SIZE))
        self.register_buffer("deviation", torch.ones(1 + GRID**2, FEATURE_SIZE))

    def project_features(self, features):
        return self.project((features.to(self.mean.dtype) - self.mean) / self.deviation) + self.positions

    def compute_loss(self, features, captions):
        """`captions` has a list of token tensors for each image."""
        tokens = pad_sequence([tokens for group in captions for tokens in group], True, PAD).to(DEVICE)
        memory = self.project_features(features).repeat_interleave(
            torch.tensor(list(map(len, captions)), device=DEVICE), 0
        )
        logits = self.text(tokens[:, :-1], encoder_hidden_states=memory, use_cache=False).logits
        targets = tokens[:, 1:].flatten()
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=PAD, label_smoothing=0.1)

    @torch.inference_mode()
    def generate_captions(self, features, batch_size):
        texts = []
        for batch in features.split(batch_size):
            tokens = self.text.generate(
                torch.full((len(batch), 1), START, device=DEVICE),
                encoder_hidden_states=self.project_features(batch),
                # For a decoder alone, `generate` would not allocate a cross-attention cache.
                cache=transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache()),
                num_beams=BEAM_SIZE,
                max_new_tokens=MAX_NEW_TOKENS,
                length_penalty=0.6,
                early_stopping=True,
            )
            texts += self.tokenizer.decode_batch(tokens.tolist())
        return [text.strip() for text in texts]


def train_decoder(features, texts, job):
    tokenizer = ByteLevelBPETokenizer(add_prefix_space=True)
    all_texts = [text for group in texts for text in group]
    tokenizer.train_from_iterator(all_texts, 3000, 2, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"])
    captions = [
        [torch.tensor([START, *encoding.ids, END]) for encoding in tokenizer.encode_batch(group)] for group in texts
    ]
    torch.manual_seed(0)
    model = Decoder(tokenizer).to(DEVICE).train()
    for rows in (slice(1), slice(1, None)):  # The pooled vector has a scale of its own.
        values = features[:, rows].flatten(0, 1).float()
        model.mean[rows], model.deviation[rows] = values.mean(0), values.std(0, correction=0) + 1e-3
    steps = job["epochs"] * math.ceil(len(texts) / job["train_batch_size"])
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.1, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(job["epochs"]):
        for rows in torch.randperm(len(texts)).split(job["train_batch_size"]):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["dtype"] == "bfloat16"):
                loss = model.compute_loss(features[rows], [captions[row] for row in rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()


def encode_images(encoder, job):
    start_time = time.perf_counter()
    return encoder.encode_tokens(job["images"], job["batch"]), time.perf_counter() - start_time


def load_decoder(job):
    model = Decoder(Tokenizer.from_file(f"{job['decoder']}/tokenizer.json"))
    model.load_state_dict(torch.load(f"{job['decoder']}/weights.pt", DEVICE))
    return model.to(DEVICE, getattr(torch, job["dtype"])).eval()


def train(job):
    """The last `validation` images are held out, and captioned once at the end."""
    encoder = Encoder(job["dtype"])

    def run(job):
        (features, encoding), count = encode_images(encoder, job), len(job["images"]) - job["validation"]
        model = train_decoder(features[:count], job["references"][:count], job)
        Path(job["decoder"]).mkdir(exist_ok=True)
        model.tokenizer.save(f"{job['decoder']}/tokenizer.json")
        torch.save(model.state_dict(), f"{job['decoder']}/weights.pt")
        return {"output": model.to(features.dtype).generate_captions(features[count:], 32), "encoding": encoding}

    return run


def caption(job):
    encoder, model = Encoder(job["dtype"]), load_decoder(job)

    def run(job):
        features, encoding = encode_images(encoder, job)
        return {"output": model.generate_captions(features, job["decode_batch_size"]), "encoding": encoding}

    return run


def evaluate(job):
    scorer, run_caption_job = Scorer(), caption(job)

    def run(job):
        result = run_caption_job(job)
        return result | {"output": scorer(result["output"], job["references"])["cider"]}

    return run


def tune(job):
    """Find the fastest batch size for beam search."""
    model, features = load_decoder(job), Encoder(job["dtype"]).encode_tokens(job["images"][:8], job["batch"])
    repeated_features = features.repeat(min(8, len(job["images"])), 1, 1)
    return lambda job: {
        "decode_batch_size": find_fastest_batch_size(model.generate_captions, repeated_features, (16, 32, 64))
    }
