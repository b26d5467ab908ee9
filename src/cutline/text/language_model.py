"""Token log-probabilities from a causal or masked transformers language model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from cutline.errors import CutlineError
from cutline.runtime.auto_models import load_auto_model
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.session import Array
from cutline.runtime.torch_session import DTYPES
from cutline.text.language_model_files import LanguageModelFiles
from cutline.text.vocabulary import create_normalizer, get_mask_token_id

_MAX_TOKENS = 512
_TOKENS_PER_BATCH = {True: 1536, False: 8192}  # Keyed by whether the device is the CPU.
_BERT_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")


class PredictionExample(NamedTuple):
    """An input sequence, the positions to predict, and the label of each of those positions."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    labels: tuple[int, ...]


class LanguageModel:
    def __init__(self, files: LanguageModelFiles, runtime: RuntimeConfig) -> None:
        self.files, self.runtime = files, runtime
        self.is_masked = files.kind == "masked"
        self.network = network = load_auto_model(files.base, f"AutoModelFor{files.kind.title()}LM")
        if network.missing_weights:
            raise CutlineError(f"{files.base.name} has no {network.missing_weights[0]}, so it cannot predict words.")
        if network.load_state_dict(files.tuned_weights, strict=False).unexpected_keys:
            raise CutlineError(f"The weights in {files.repository.name} do not fit {files.base.name}. Train it again.")
        config = network.config
        config.use_cache = False
        self._tokenizer = Tokenizer.from_file(str(files.base.fetch_file("tokenizer.json")))
        self._tokenizer.no_padding()
        # RoBERTa reserves two positions, and a causal model's input starts with a BOS token.
        self._tokenizer.enable_truncation(min(getattr(config, "max_position_embeddings", _MAX_TOKENS), _MAX_TOKENS) - 2)
        self._tokenizer.encode_special_tokens = True  # A literal [MASK] in a caption is tokenized as text.
        self._normalizer = create_normalizer()  # Matches the output of trained caption models.
        self._special_ids = self._get_mask_token_ids() if self.is_masked else self._get_boundary_token_ids()

        # Positions are independent from `_pointwise_module` onward, so only the predicted ones are computed there.
        self._pointwise_module = head = network.get_output_embeddings()
        if self.is_masked and config.model_type in _BERT_MODEL_TYPES:
            self._pointwise_module = network.base_model.encoder.layer[-1].attention.output
        if not self.is_masked and not getattr(config, "final_logit_softcapping", None):
            # Softmax is shift-invariant, so center the logits. GPT-2's are near -100, where bf16 has steps of 0.5.
            head.weight = nn.Parameter(head.weight - head.weight.mean(0), requires_grad=False)
        network.to(self.runtime.device)

    def cast_weights(self, trainable_parameters: Sequence[nn.Parameter] = ()) -> LanguageModel:
        """Cast all weights to the runtime's dtype or, for training under autocast, only the frozen weight matrices."""
        if not trainable_parameters:
            self.network.to(DTYPES[self.runtime.dtype])
        elif self.runtime.dtype == "bf16":
            embedding_weights = [module.weight for module in self.network.modules() if isinstance(module, nn.Embedding)]
            excluded_ids = {id(parameter) for parameter in (*trainable_parameters, *embedding_weights)}
            for parameter in self.network.parameters():
                if parameter.ndim > 1 and id(parameter) not in excluded_ids:
                    parameter.data = parameter.data.bfloat16()
        return self

    def encode(self, texts: Sequence[str]) -> list[PredictionExample]:
        """Return one unmasked example per text, with every text token as a label. A causal model also predicts EOS."""
        texts = [self._normalizer.normalize_str(text) for text in texts]
        examples = []
        for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=self.is_masked):
            ids = tuple(encoding.ids)
            if self.is_masked:
                positions = tuple(index for index, added in enumerate(encoding.special_tokens_mask) if not added)
                examples.append(PredictionExample(ids, positions, tuple(ids[index] for index in positions)))
            else:
                examples.append(
                    PredictionExample(
                        (self._special_ids[0], *ids), tuple(range(len(ids) + 1)), (*ids, self._special_ids[1])
                    )
                )
        return examples

    def mask_positions(self, example: PredictionExample, positions: Sequence[int]) -> PredictionExample:
        """Return `example` with `positions` masked and labeled. This is for masked models only."""
        tokens = tuple(
            self._special_ids[0] if index in positions else token for index, token in enumerate(example.tokens)
        )
        return PredictionExample(
            tokens, tuple(sorted(positions)), tuple(example.tokens[index] for index in sorted(positions))
        )

    def build_scoring_examples(self, example: PredictionExample) -> list[PredictionExample]:
        """Return examples whose log-probabilities sum to the text's (pseudo-)log-likelihood (Salazar et al. 2020)."""
        return (
            [self.mask_positions(example, [position]) for position in example.positions]
            if self.is_masked
            else [example]
        )

    @torch.inference_mode()
    def compute_log_probs(self, examples: Sequence[PredictionExample]) -> Array:
        """Return the summed log-probability of each example's labels."""
        log_probs: dict[PredictionExample, float] = {}
        for batch in self._iter_batches(examples):
            losses = self.compute_token_losses(batch).cpu().split([len(example.labels) for example in batch])
            log_probs |= {example: -float(loss.sum()) for example, loss in zip(batch, losses, strict=True)}
        sums = np.array([log_probs[example] for example in examples])
        if not np.isfinite(sums).all():
            raise CutlineError(f"{self.files.base.name} overflowed on {self.runtime}. Set CUTLINE_PRECISION=fp32.")
        return sums

    def compute_token_losses(self, examples: Sequence[PredictionExample]) -> Tensor:
        """Return the negative log-probability of each label, (labels,), from one forward pass."""
        lengths = np.array([len(example.tokens) for example in examples])
        attention_mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(attention_mask.shape, getattr(self.network.config, "pad_token_id", None) or 0)
        tokens[attention_mask] = [token for example in examples for token in example.tokens]
        device = self.runtime.device
        flat_positions = [
            row * attention_mask.shape[1] + position
            for row, example in enumerate(examples)
            for position in example.positions
        ]
        indices = torch.tensor(flat_positions, dtype=torch.long, device=device)
        labels = indices.new_tensor([label for example in examples for label in example.labels])

        def select_positions(module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
            return tuple(tensor.flatten(0, 1)[None, indices] for tensor in inputs)  # (1, labels, hidden_size)

        with self._pointwise_module.register_forward_pre_hook(select_positions):
            logits = self.network(
                input_ids=torch.from_numpy(tokens).to(device),
                attention_mask=torch.from_numpy(attention_mask).long().to(device),
            ).logits.flatten(0, 1)
        if len(logits) != len(indices):  # MobileBERT reads its head's weights without calling it.
            logits = logits[indices]
        return F.cross_entropy(logits.float(), labels, reduction="none")

    def _iter_batches(self, examples: Sequence[PredictionExample]) -> Iterator[list[PredictionExample]]:
        """Yield the distinct examples in batches of similar length."""
        sorted_examples = sorted(dict.fromkeys(examples), key=lambda example: -len(example.tokens))
        start = 0
        while start < len(sorted_examples):
            batch_size = max(
                1, _TOKENS_PER_BATCH[self.runtime.device_type == "cpu"] // max(1, len(sorted_examples[start].tokens))
            )
            yield sorted_examples[start : start + batch_size]
            start += batch_size

    def _get_mask_token_ids(self) -> tuple[int, ...]:
        if (mask_token_id := get_mask_token_id(self._tokenizer)) is None:
            raise CutlineError(f"{self.files.base.name} has neither [MASK] nor <mask> as a token. Use another model.")
        return (mask_token_id,)

    def _get_boundary_token_ids(self) -> tuple[int, ...]:
        bos_token_id, eos_token_id = (getattr(self.network.config, f"{name}_token_id", None) for name in ("bos", "eos"))
        if eos_token_id is None:
            raise CutlineError(f"{self.files.base.name} has no EOS token. Use another model.")
        eos_token_id = eos_token_id[0] if isinstance(eos_token_id, list) else eos_token_id
        return eos_token_id if bos_token_id is None else bos_token_id, eos_token_id
