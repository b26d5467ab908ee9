"""Paraphrasing: caching with a fake generator, decoding with tiny random models, and the default model."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from cutline.configs import parse_config
from cutline.errors import CutlineError
from cutline.runtime.config import detect_runtime
from cutline.runtime.hub import ModelRepository
from cutline.text.paraphrases import augmentation, generation
from cutline.text.paraphrases.augmentation import ParaphraseConfig, Paraphraser
from cutline.text.paraphrases.checks import is_copy
from tests import tiny

PARAPHRASES = {
    "A dog runs.": "A dog is running.",
    "A cat sits.": "a cat sits",
    "A red hat.": "A blue hat.",
    "A dog swims.": "A seal swims.",
    "A café opens.": "A café is opening.",
}
TEXTS, EXPECTED = list(PARAPHRASES), ["A dog is running.", None, None, None, "A café is opening."]


def save_tiny_model(directory, kind):
    torch.manual_seed(0)
    tokenizer = tiny._train_tokenizer(["<pad>", "</s>", "<s>"])
    template = "$A </s>" if kind == "t5" else "<s> $A </s>"
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("</s>", 1), ("<s>", 2)])
    shared_config = {"vocab_size": tokenizer.get_vocab_size(), "d_model": 16, "pad_token_id": 0, "eos_token_id": 1}
    if kind == "t5":
        config = transformers.T5Config(**shared_config, d_ff=16, num_layers=1, decoder_start_token_id=0)
    else:
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
        config = transformers.BartConfig(**shared_config, **sizes, bos_token_id=2, decoder_start_token_id=1)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.generation_config.update(min_length=56, num_beams=4)  # Typical settings of a summarizer.
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_siglip):
    return ParaphraseConfig(
        model=str(save_tiny_model(tmp_path_factory.mktemp("t5"), "t5")), similarity_model=str(tiny_siglip)
    )


@pytest.fixture
def generated_texts(monkeypatch, tmp_path):
    """The texts that reach a fake generator, which yields their entries of `PARAPHRASES`, one per batch."""
    texts = []

    def generate(batch):
        for text in batch:
            if text == "Stop.":
                raise KeyboardInterrupt
            texts.append(text)
            yield {text: PARAPHRASES[text]}

    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    monkeypatch.setattr(generation, "ParaphraseGenerator", lambda files, prompt, runtime: generate)
    embed_texts = lambda self, batch: np.array([[3.0, 4 * ("seal" in text)] for text in batch])  # noqa: E731
    monkeypatch.setattr(augmentation.TextEmbedder, "embed", embed_texts)
    return texts


def test_only_valid_paraphrases_are_kept_and_each_is_generated_once(config, generated_texts, capsys):
    paraphraser = Paraphraser(config, detect_runtime())
    assert paraphraser([]) == []
    assert paraphraser(TEXTS[:2] * 2) == EXPECTED[:2] * 2
    assert paraphraser(TEXTS) == EXPECTED
    assert "2 kept of 5; 1 repeated their source, 2 changed its meaning" in capsys.readouterr().err
    assert Paraphraser(paraphraser.config, detect_runtime())(TEXTS[::-2]) == EXPECTED[::-2]
    assert sorted(generated_texts) == sorted(TEXTS)


def test_the_prompt_is_in_the_cache_key_and_the_threshold_is_not(config, generated_texts):
    Paraphraser(config, detect_runtime())(TEXTS)
    assert Paraphraser(replace(config, min_similarity=0.59), detect_runtime())(["A dog swims."]) == ["A seal swims."]
    assert len(generated_texts) == 5
    Paraphraser(replace(config, prompt="Reword: {text}"), detect_runtime())(TEXTS)
    assert len(generated_texts) == 10


def test_an_interrupted_run_resumes(config, generated_texts):
    with pytest.raises(KeyboardInterrupt):
        Paraphraser(config, detect_runtime())([*TEXTS, "Stop."])
    generated_texts.clear()
    assert Paraphraser(config, detect_runtime())(TEXTS) == EXPECTED and not generated_texts


def test_a_corrupt_shard_is_a_cache_miss(config, generated_texts, tmp_path):
    Paraphraser(config, detect_runtime())(TEXTS)
    for path in tmp_path.glob("paraphrases/*/*.shard"):
        path.write_bytes(path.read_bytes().replace(b"running", b"sitting"))
    generated_texts.clear()
    for _ in range(2):
        assert Paraphraser(config, detect_runtime())(TEXTS) == EXPECTED and generated_texts == ["A dog runs."]


def test_writers_share_the_cache_and_a_reader_loads_no_model(config, generated_texts):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(Paraphraser(config, detect_runtime()), [TEXTS[:4], TEXTS[1:]])) == [
            EXPECTED[:4],
            EXPECTED[1:],
        ]
    code = (
        "import sys; from cutline.text.paraphrases.augmentation import *;"
        "from cutline.runtime.config import RuntimeConfig;"
        f"assert Paraphraser({config!r}, {detect_runtime()!r})({TEXTS!r}) == {EXPECTED!r};"
        "assert not {'torch', 'transformers', 'openvino'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("kind", ["GPT2Config", "BertConfig", "WhisperConfig", "DetrConfig"])
def test_an_unsupported_model_type_is_rejected(config, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps(getattr(transformers, kind)().to_dict(), default=str))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CutlineError, match="sequence-to-sequence model of text"):
        Paraphraser(replace(config, model=str(tmp_path)), detect_runtime())


def test_the_revision_is_pinned_and_settings_are_checked(config):
    assert Paraphraser(config, detect_runtime()).config.revision == ModelRepository.resolve(config.model).revision
    for settings in ({"prompt": "Paraphrase:"}, {"min_similarity": 85}):
        with pytest.raises(CutlineError, match=next(iter(settings))):
            parse_config(ParaphraseConfig, settings, "recipe")


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_batched_decoding_equals_single_decoding(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    generator = generation.ParaphraseGenerator(
        ModelRepository.resolve(str(save_tiny_model(tmp_path, kind))), "{text}", detect_runtime()
    )
    # Without an EOS bias, a random network never finishes a text.
    generator._network.get_output_embeddings().register_forward_hook(
        lambda module, inputs, logits: logits / logits.std(-1, keepdim=True) / 9 + (torch.arange(logits.shape[-1]) == 1)
    )
    texts = [" Two cats on a mat.", " A dog on a mat.", " In this image", "", "dog " * 200]
    batched = {text: paraphrase for batch in generator(texts) for text, paraphrase in batch.items()}
    assert batched == {text: next(generator([text]))[text] for text in texts}
    assert [batched[text][:1] for text in texts] == ["T", "A", "I", "", ""]


def test_the_default_model_paraphrases_and_skips_text_it_cannot_encode():
    texts = [
        "A white dog jumps into the water .",
        "Two little boys riding their bikes in the street",
        "一只狗在草地上跑",
    ]
    dog, boys, chinese = Paraphraser(ParaphraseConfig(), detect_runtime())(texts)
    assert dog.startswith("A white dog") and dog.endswith("water.") and not is_copy(texts[0], dog)
    assert boys.startswith("Two") and boys.endswith("street") and not is_copy(texts[1], boys)
    assert chinese is None
