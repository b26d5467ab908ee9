"""Tiny random translation models with their real tokenizers, and a word-by-word stand-in for a trained one."""

import io
import json
import re

import pytest
import sentencepiece
import torch
import transformers

from cutline.text.translation import model as model_module

SIZES = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
GERMAN_WORDS = {"A": "Ein", "red": "rotes", "square": "Quadrat", "on": "auf", "white": "Weiß", "dog": "Hund"}


def _save_vocabulary(directory, special_tokens):
    directory.mkdir(parents=True, exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["A red dog. Ein Hund"]),
        model_writer=(content := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (directory / "pieces.spm").write_bytes(content.getvalue())
    tokens = [*special_tokens, "▁", *sorted(set("Areddog.EinHund"))]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(directory / "pieces.spm"), str(directory / "vocab.json")


def save_marian(directory, source="en", target="de", target_tokens=(), training_steps=0):
    """Like most OPUS-MT models, it has `pytorch_model.bin` and no safetensors. Training teaches it "Hund"."""
    pieces, vocabulary = _save_vocabulary(directory, ["</s>", "<pad>", "<unk>", *target_tokens])
    with pytest.warns(UserWarning, match="sacremoses"):
        tokenizer = transformers.MarianTokenizer(pieces, pieces, vocabulary, source_lang=source, target_lang=target)
    token_ids = {"eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1}
    torch.manual_seed(0)
    model = transformers.MarianMTModel(transformers.MarianConfig(vocab_size=len(tokenizer), **token_ids, **SIZES))
    batch, optimizer = (
        tokenizer(["A dog"], text_target=["Hund"], return_tensors="pt"),
        torch.optim.Adam(model.parameters(), 0.02),
    )
    for _ in range(training_steps):
        optimizer.zero_grad()
        model.eval()(**batch).loss.backward()
        optimizer.step()
    tokenizer.save_pretrained(directory)
    model.config.save_pretrained(directory)
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    return directory


def save_m2m(directory):
    pieces, vocabulary = _save_vocabulary(directory, ["<s>", "<pad>", "</s>", "<unk>"])
    tokenizer = transformers.M2M100Tokenizer(vocabulary, pieces)
    torch.manual_seed(0)
    model = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(vocab_size=256, **SIZES))
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return directory


def translate_words(text):
    return re.sub(r"\w+", lambda match: GERMAN_WORDS.get(match[0], match[0]), text)


def install_stub_model(monkeypatch, directory, translate=translate_words):
    """Replace the network with `translate`, and return a directory to pass as `translator`."""

    class StubModel:
        def __init__(self, *arguments):
            pass

        def translate_sentences(self, sentences, candidate_count=1):
            return [list(filter(None, [translate(sentence)])) for sentence in sentences]

    monkeypatch.setattr(model_module, "TranslationModel", StubModel)
    directory.mkdir(exist_ok=True)
    (directory / "model.safetensors").write_text(directory.name)
    return str(directory)
