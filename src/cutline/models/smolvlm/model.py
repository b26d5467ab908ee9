"""SmolVLM's language model as a caption decoder, conditioned on image tokens and a prompt."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from cutline.errors import CutlineError
from cutline.models.decoder import BeamMask, Forced, Packing
from cutline.models.smolvlm.llama import ALL_ROWS, ActiveRows, BaseLlama, Llama
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from cutline.runtime.torch_session import DTYPES
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.vision.features import FeatureBatch

MAX_PROMPT_TOKENS = 1000
_PREFIX, _IMAGE, _PADDING = -1, -2, -3  # The owners of the slots that belong to no suffix.


class Suffix(NamedTuple):
    """The tokens of a prompt that follow the image tokens."""

    token_ids: tuple[int, ...]
    sees_image: bool = True
    """If false, the suffix directly follows the prefix."""


@dataclass(frozen=True)
class PromptedDecoder:
    network: BaseLlama[Any]
    prefix_ids: list[int]
    """The chat template's tokens before the image tokens."""
    suffix_ids: list[int]
    end: int

    def embed_prompt(self, features: FeatureBatch) -> Tensor:
        network, image_count = self.network, len(features.tokens)
        prefix, suffix = (
            network.embed(tokens).expand(image_count, -1, -1) for tokens in (self.prefix_ids, self.suffix_ids)
        )
        return torch.cat([prefix, features.tokens.to(prefix), suffix], 1)

    def __call__(self, features: FeatureBatch, tokens: Tensor, attention: bool = False) -> Forced:
        """Teacher forcing. An image's captions share one prompt, whose last token is the first input of each."""
        network, prompt = self.network, self.embed_prompt(features)
        shared_length, position = prompt.shape[1] - 1, Packing.of(tokens).position
        word_embeddings = network.embed(tokens.where(tokens != EOS_TOKEN_ID, self.suffix_ids[-1]))
        index = torch.arange(shared_length + tokens.shape[1], device=tokens.device)
        positions = torch.cat([index[:shared_length].expand(len(tokens), -1), shared_length + position], 1)
        caption_start = index - F.pad(position, (shared_length, 0))
        mask = (index <= index[:, None]) & ((index < shared_length) | (index >= caption_start[..., None]))
        attentions: list[Tensor] | None = [] if attention else None
        inputs = torch.cat([prompt[:, :-1], word_embeddings], 1)
        logits = network.force_tokens(inputs, positions[:, None], mask[:, None], shared_length, attentions)
        if attentions is None:
            return Forced(logits)
        image_slice = slice(len(self.prefix_ids), len(self.prefix_ids) + features.mask.shape[1])
        image_attention = torch.stack([weights[:, :, shared_length:, image_slice] for weights in attentions], 1)
        return Forced(logits, image_attention, features.mask.to(tokens.device))

    def start(self, features: FeatureBatch, beams: int, steps: int) -> _State:
        suffixes = [[Suffix(tuple(self.suffix_ids))]] * len(features.tokens)
        return MultiPromptDecoder(self.network, self.prefix_ids, suffixes, self.end).start(features, beams, steps)


@dataclass(frozen=True)
class MultiPromptDecoder:
    """Decodes one batch in which each image has its own prompts, which share the prefill of the image's tokens."""

    network: BaseLlama[Any]
    prefix_ids: list[int]
    suffixes: Sequence[Sequence[Suffix]]
    """For each image, one per beam or one for all its beams. Equal suffixes of an image are prefilled once."""
    end: int

    def start(self, features: FeatureBatch, beams: int, steps: int) -> _State:
        network, (image_count, image_length, _) = self.network, features.tokens.shape
        prefix_length, device = len(self.prefix_ids), network.gain.device
        shared_length, distinct = prefix_length + image_length, [list(dict.fromkeys(row)) for row in self.suffixes]

        def pack_rows(get_values: Callable[[int, Suffix], Iterable[int]], padding: int) -> Tensor:
            rows = [torch.tensor([value for item in enumerate(row) for value in get_values(*item)]) for row in distinct]
            return pad_sequence(rows, batch_first=True, padding_value=padding).to(device)

        def get_positions(_: int, suffix: Suffix) -> range:
            start = shared_length if suffix.sees_image else prefix_length
            return range(start, start + len(suffix.token_ids))

        # A row is the prefix, the image and its suffixes, in this order. All are (images, slots).
        suffix_tokens = pack_rows(lambda _, suffix: suffix.token_ids, self.end)
        suffix_owners = pack_rows(lambda index, suffix: [index] * len(suffix.token_ids), _PADDING)
        owners = F.pad(F.pad(suffix_owners, (image_length, 0), value=_IMAGE), (prefix_length, 0), value=_PREFIX)
        slots = torch.arange(owners.shape[1], device=device)
        positions = torch.cat([slots[:shared_length].expand(image_count, -1), pack_rows(get_positions, 0)], 1)
        sees_image = pack_rows(lambda _, suffix: [suffix.sees_image] * len(suffix.token_ids), False)
        sees_image = F.pad(sees_image, (shared_length, 0)) | (owners == _IMAGE)
        prefix = network.embed(self.prefix_ids).expand(image_count, -1, -1)
        inputs = torch.cat([prefix, features.tokens.to(prefix), network.embed(suffix_tokens)], 1)

        key_owners = owners[:, None]
        mask = (key_owners == _PREFIX) | (key_owners == owners[..., None])  # (images, slots, slots)
        mask = ((mask | ((key_owners == _IMAGE) & sees_image[..., None])) & (slots <= slots[:, None]))[:, None]
        beam_owners = [list(map(row.index, suffixes)) for row, suffixes in zip(distinct, self.suffixes, strict=True)]
        last_slots = ((key_owners == owners.new_tensor(beam_owners)[..., None]) * slots).amax(-1)  # (images, suffixes)
        cache = network.create_cache(image_count, beams, steps, len(slots))
        cache.restrict_prefix(mask[:, 0].take_along_dim(last_slots[..., None], 1))

        def prefill(chunk: slice, chunk_cache: BeamMask) -> Tensor:
            # What does not depend on the image is computed only for the first image, if the others have its suffixes.
            is_repeated = torch.tensor([row == distinct[chunk][0] for row in distinct[chunk]], device=device)
            is_repeated[0] = False
            is_copy = is_repeated[:, None] & ~sees_image[chunk]
            rows = ActiveRows.from_mask(~is_copy) if inputs.is_cpu else ALL_ROWS
            x, sources = rows.gather(inputs[chunk]), rows.sources
            sources = torch.arange(is_copy.numel(), device=device).view_as(is_copy) if sources is None else sources
            outputs = sources.gather(1, last_slots[chunk])
            logits = network.compute_logits(
                x, positions[chunk, None], chunk_cache, mask[chunk], rows, outputs.flatten()
            )
            return logits.view(*outputs.shape, -1)

        chunks = network.split_prefill(cache, image_count, len(slots))
        first_logits = torch.cat([prefill(*chunk) for chunk in chunks]).expand(-1, beams, -1)
        next_positions = (positions.gather(1, last_slots) + 1).expand(-1, beams)
        return _State(network, cache, first_logits, next_positions, self.end)


def load_llama(
    repository: ModelRepository, runtime: RuntimeConfig, transform: Callable[[Llama], None] | None = None
) -> Llama:
    """`transform` changes the network before its weights are converted, so that replaced ones are not copied."""
    network = read_llama(repository)
    if transform:
        transform(network)
    return network.to(runtime.device, DTYPES[runtime.dtype])


def read_llama(repository: ModelRepository) -> Llama:
    """Return the network with its weights in their stored dtype."""
    weights, config = load_text_model(repository)
    return Llama(weights, repository.load_weights("lm_head.").get("weight"), config)


def load_text_model(repository: ModelRepository) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the language model's memory-mapped weights, without its output layer, and its config."""
    return repository.load_weights("model.text_model."), repository.read_json("config.json")["text_config"]


class SmolVLM:
    def __init__(self, repository: ModelRepository, network: BaseLlama[Any]) -> None:
        self.network = network
        self.tokenizer = Tokenizer.from_file(str(repository.fetch_file("tokenizer.json")))
        self.tokenizer.encode_special_tokens = True  # A control token's text in a prompt is encoded as plain text.
        self._control_ids = {token.content: index for index, token in self.tokenizer.get_added_tokens_decoder().items()}
        if not {"<|im_start|>", "<global-img>", "<end_of_utterance>"} <= self._control_ids.keys():
            raise CutlineError(
                f"{repository.name} does not use SmolVLM's chat format, which is the only one that Cutline supports."
            )
        self.eos_token_id = self._control_ids["<end_of_utterance>"]
        self.suppressed_token_ids = [index for index in self._control_ids.values() if index != self.eos_token_id]

    def create_decoder(self, prompt: str) -> PromptedDecoder:
        """Build one user turn in SmolVLM's chat format, with the whole image as a single tile."""
        if len(prompt) > 20 * MAX_PROMPT_TOKENS or len(prompt_ids := self.encode(prompt)) > MAX_PROMPT_TOKENS:
            raise CutlineError(f"The prompt is longer than {MAX_PROMPT_TOKENS} tokens. Shorten it.")
        control_ids, image_delimiter = self._control_ids, self._control_ids["<fake_token_around_image>"]
        prefix_ids = [control_ids["<|im_start|>"], *self.encode("User:"), image_delimiter, control_ids["<global-img>"]]
        return PromptedDecoder(
            self.network,
            prefix_ids,
            [image_delimiter, *prompt_ids, self.eos_token_id, *self.encode("\nAssistant:")],
            self.eos_token_id,
        )

    def join_tiles(self, tiles: Sequence[Tensor], whole: Tensor, is_vertical: bool) -> Tensor:
        """Lay out the tokens of one row or column of tiles, then of the whole image, as SmolVLM's processor does.

        The result follows the image delimiter, so it replaces the last of a decoder's `prefix_ids`.
        """
        delimiter, network = self._control_ids["<fake_token_around_image>"], self.network
        parts, separator_ids = list[Tensor](), list[int]()
        for number, tile in enumerate(tiles, 1):
            tag = f"<row_{number}_col_1>" if is_vertical else f"<row_1_col_{number}>"
            parts += [network.embed([*separator_ids, self._control_ids[tag]]), tile.to(network.gain)]
            separator_ids = [*self.encode("\n" * is_vertical), delimiter]
        closing_ids = [*self.encode("\n\n"), delimiter, self._control_ids["<global-img>"]]
        return torch.cat([*parts, network.embed(closing_ids), whole.to(network.gain)])

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


@dataclass
class _State:
    network: BaseLlama[Any]
    cache: BeamMask
    first_logits: Tensor
    positions: Tensor
    """The (images, beams) positions of the next tokens."""
    eos_token_id: int

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            return self.first_logits
        positions, self.positions = self.positions[:, None], self.positions + 1
        # A finished beam's logits are not used. On a GPU, a varying shape would cost more than computing them.
        rows = ActiveRows.from_mask(tokens != self.eos_token_id) if tokens.is_cpu else ALL_ROWS
        inputs = self.network.embed(rows.gather(tokens))
        return rows.scatter(self.network.compute_logits(inputs, positions, self.cache, self.cache.advance(), rows))

    def reorder(self, parents: Tensor) -> None:
        self.cache.reorder(parents)
        self.positions = self.positions.gather(1, parents)

    def keep(self, images: Tensor) -> None:
        self.cache.keep(images)
        self.positions = self.positions[images]
