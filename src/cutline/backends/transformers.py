"""The backend for any other image-to-text model of transformers, through its own processor and its own `generate`."""

from collections.abc import Generator, Iterable, Sequence
from itertools import batched
from typing import Any

import torch
from PIL import Image

from cutline.backends.base import BackendResult, BatchedBackend, CaptionRequest, GenerationConfig
from cutline.backends.decoded_images import DecodedImage, decode_images
from cutline.errors import CutlineError
from cutline.generation.config import DOUBTFUL_THRESHOLD, Candidate, DecodingConfig
from cutline.generation.smolvlm import DEFAULT_PROMPT
from cutline.media.images import ImageSource, PictureError
from cutline.models.smolvlm.model import MAX_PROMPT_TOKENS
from cutline.runtime.auto_models import load_auto_model, load_processor
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.memory import is_out_of_memory
from cutline.runtime.model_directory import check_pretrained_name
from cutline.runtime.torch_session import DTYPES
from cutline.text.truncation import trim_incomplete_phrase
from cutline.text.vocabulary import MAX_CAPTION_TOKENS
from cutline.vision.backbone import SMOLVLM_MODEL_TYPES

_DEFAULT_MAX_TOKENS = 96
# The caption prompt of each model type that has no chat template. Other such types caption without a prompt.
_TASK_PROMPTS = {"florence2": "<CAPTION>", "paligemma": "caption en", "kosmos-2": "An image of"}
# Prefixes of the model types whose language models are multilingual. The captions of all others are translated.
_MULTILINGUAL_TYPES = ("aya_vision", "cohere2", "gemma3", "gemma4", "llama4", "mistral3", "qwen")


class TransformersBackend(BatchedBackend[DecodedImage]):
    doubtful_threshold = DOUBTFUL_THRESHOLD
    default_prompt = DEFAULT_PROMPT

    def __init__(
        self, name: str, runtime: RuntimeConfig, trust_code: bool = False, revision: str | None = None
    ) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        super().__init__(name, runtime, trust_code)
        check_pretrained_name(name)
        self.repository = repository = ModelRepository.resolve(name, revision)
        self.fingerprint = f"transformers:{repository.revision}"
        self.model_type = repository.read_json("config.json").get("model_type")
        if self.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            raise CutlineError(
                f"{repository.name} is a {self.model_type} model, which transformers does not caption with."
            )
        self.processor, self.tokenizer = load_processor(repository)
        use_bf16 = runtime.device_type == "cuda" and runtime.dtype == "fp16" and torch.cuda.is_bf16_supported(False)
        dtype = torch.bfloat16 if use_bf16 else DTYPES[runtime.dtype]  # Several of these models overflow in fp16.
        self.network = load_auto_model(repository, "AutoModelForImageTextToText", dtype=dtype).to(runtime.device)
        if self.network.missing_weights:
            raise CutlineError(
                f"{repository.name} lacks weights that captioning needs: {self.network.missing_weights[0]}."
            )
        self.has_chat_template = bool(getattr(self.processor, "chat_template", None))
        self.follows_instructions = self.mixes_prompts = self.has_chat_template
        if self.model_type in SMOLVLM_MODEL_TYPES:  # Its processor would upscale every image to 17 tiles.
            self.processor.image_processor.do_image_splitting = False
        self.decoding = DecodingConfig(beam=1 if self.has_chat_template else 3, length_penalty=1.0)

    @property
    def is_multilingual(self) -> bool:
        return self.follows_instructions and str(self.model_type).startswith(_MULTILINGUAL_TYPES)

    def resolve_decoding(self, prompt: str | None, decoding: DecodingConfig) -> DecodingConfig:
        if prompt and (len(prompt) > 20 * MAX_PROMPT_TOKENS or len(self.tokenizer.encode(prompt)) > MAX_PROMPT_TOKENS):
            raise CutlineError(f"The prompt is longer than {MAX_PROMPT_TOKENS} tokens. Shorten it.")
        return decoding

    def get_batch_size(self, prompt: str | None, decoding: DecodingConfig) -> int:
        sequence_count = 12 if self.runtime.device == "cpu" else 24
        return 1 if decoding.temperature else max(1, sequence_count // max(3, decoding.beam))

    def preprocess(self, images: Iterable[ImageSource]) -> Generator[DecodedImage | PictureError]:
        return decode_images(images)

    def generate_batch(
        self, requests: Sequence[CaptionRequest], inputs: Sequence[DecodedImage], config: GenerationConfig
    ) -> list[BackendResult]:
        # Sampling runs on one image at a time, so that a caption does not depend on its batch.
        pairs = zip(inputs, (request.prompt for request in requests), strict=True)
        batches = batched(pairs, 1 if config.decoding.temperature else len(inputs), strict=True)
        try:
            return [result for batch in batches for result in self._run_network(batch, config.decoding)]
        except (ValueError, TypeError, RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise PictureError(f"{self.name} failed on it: {str(error).strip().partition('\n')[0]}") from error

    def escape_special_tokens(self, text: str) -> str:
        """A field or a caption that spells a special token must stay text."""
        for special_token in self.tokenizer.all_special_tokens:
            text = text.replace(special_token, f"{special_token[0]} {special_token[1:]}")
        return text

    def render_chat(self, prompt: str | None, reply: str | None = None) -> str:
        """Apply the chat template. Without `reply`, the text ends where the model's reply begins."""
        text = self.escape_special_tokens(prompt or DEFAULT_PROMPT)
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        if reply is not None:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=reply is None))

    def create_inputs(self, images: Sequence[Image.Image], *prompts: str | None) -> Any:
        """`prompts` has one entry for each image. Without a chat template, they must be equal."""
        if self.has_chat_template:
            texts = list(map(self.render_chat, prompts))
            has_bos = bool(self.tokenizer.bos_token) and texts[0].startswith(self.tokenizer.bos_token)
            options = {"padding": True, "padding_side": "left", "add_special_tokens": not has_bos}
            inputs = self.processor(images=[[image] for image in images], text=texts, return_tensors="pt", **options)
        elif task_prompt := prompts[0] or _TASK_PROMPTS.get(self.model_type):
            inputs = self.processor(images=list(images), text=[task_prompt] * len(images), return_tensors="pt")
        else:
            inputs = self.processor(images=list(images), return_tensors="pt")
        return inputs.to(self.network.device, self.network.dtype)

    @torch.no_grad()  # Training cannot use the buffers that a model caches in inference mode.
    def _run_network(
        self, pairs: Sequence[tuple[DecodedImage, str | None]], decoding: DecodingConfig
    ) -> list[BackendResult]:
        batch, prompts = zip(*pairs, strict=True)
        options: dict[str, Any] = {"num_beams": decoding.beam, "num_return_sequences": decoding.beam}
        options |= {"do_sample": True, "temperature": decoding.temperature} if decoding.temperature else {}
        options.setdefault("do_sample", False)
        if decoding.no_repeat:  # Only adapters set it, with a length penalty. Other models keep their own settings.
            options |= {"no_repeat_ngram_size": decoding.no_repeat, "length_penalty": decoding.length_penalty}
        options["max_new_tokens"] = decoding.max_tokens or (MAX_CAPTION_TOKENS if prompts[0] else _DEFAULT_MAX_TOKENS)
        inputs = self.create_inputs([decoded.image for decoded in batch], *prompts)
        with torch.random.fork_rng():
            torch.manual_seed((int(batch[0].key[:15], 16) + decoding.seed) % 2**63)
            output = self.network.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
        # (sequences, steps): the row of each step's logits that a sequence came from, or -1 after its end.
        rows = output.get("beam_indices")
        rows = torch.arange(len(batch))[:, None].expand(-1, len(output.logits)) if rows is None else rows
        sequences = zip(output.sequences[:, -rows.shape[1] :].tolist(), rows.tolist(), strict=True)
        return [
            BackendResult(decoded.key, self._decode_candidates(n_best, output.logits))
            for decoded, n_best in zip(batch, batched(sequences, decoding.beam, strict=True), strict=True)
        ]

    def _decode_candidates(
        self, n_best: Iterable[tuple[list[int], list[int]]], logits: Sequence[torch.Tensor]
    ) -> list[Candidate]:
        """A text runs from its first ordinary token to the next special token, which counts as its end."""
        special_ids, candidates = set(self.tokenizer.all_special_ids), dict[str, Candidate]()
        for tokens, rows in n_best:
            is_special = [token in special_ids or row < 0 for token, row in zip(tokens, rows, strict=True)]
            if all(is_special):
                continue
            start = is_special.index(False)
            end = next((step for step in range(start, len(tokens)) if is_special[step]), None)
            steps = [step for step in range(start, len(tokens) if end is None else end + 1) if rows[step] >= 0]
            total = sum(float(logits[step][rows[step]].float().log_softmax(-1)[tokens[step]]) for step in steps)
            text = " ".join(self.tokenizer.decode(tokens[start:end], skip_special_tokens=True).split())
            if text := trim_incomplete_phrase(text) if end is None else text:
                candidates.setdefault(text, Candidate(text, total / len(steps), total / len(steps)))
        return list(candidates.values())
