"""Tiny random language models of several architectures."""

from tests import tiny

WORDS = "a the red green blue yellow white black square on dog puppy . ,"
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_SIZES |= {"max_position_embeddings": 32, "initializer_range": 0.3}
_FAMILY_CONFIGS = {
    "distilbert": {"hidden_dim": 64},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "initializer_range": 0.1},
    "llama": {"num_key_value_heads": 2},
}


def save_language_model(directory, family, auto_class=None):
    import torch
    import transformers
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    is_masked, special_tokens = family not in ("gpt2", "llama"), ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate([*special_tokens, *WORDS.split()])}, "[UNK]")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special_tokens)
    if is_masked:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    token_config = {"vocab_size": tokenizer.get_vocab_size(), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **_SIZES | token_config | _FAMILY_CONFIGS.get(family, {}))
    torch.manual_seed(0)
    model_class = getattr(transformers, auto_class or f"AutoModelFor{'Masked' if is_masked else 'Causal'}LM")
    return tiny._save_model(tiny._perturb_biases(model_class.from_config(config)), tokenizer, directory)


def compute_reference_scores(directory, texts, is_masked):
    """Return each text's mean token log-probability, computed unbatched and unpadded in full precision."""
    import torch
    import transformers
    from tokenizers import Tokenizer

    model_class = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    network, scores = model_class.from_pretrained(directory).eval(), []
    tokenizer = Tokenizer.from_file(f"{directory}/tokenizer.json")
    with torch.inference_mode():
        for text in texts:
            ids = tokenizer.encode(text).ids
            if is_masked:
                log_probabilities = []
                for index in range(1, len(ids) - 1):
                    masked_ids = torch.tensor([[*ids[:index], tokenizer.token_to_id("[MASK]"), *ids[index + 1 :]]])
                    log_probabilities.append(network(masked_ids).logits[0, index].log_softmax(-1)[ids[index]].item())
                scores.append(sum(log_probabilities) / len(log_probabilities))
            else:
                input_ids = torch.tensor([[network.config.bos_token_id, *ids, network.config.eos_token_id]])
                scores.append(-network(input_ids, labels=input_ids).loss.item())
    return scores
