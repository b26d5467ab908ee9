from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from cutline.models.adaribert.model import AdariBertRunner
from cutline.models.adaribert.network import AdariBertNetwork, load_bert_weights
from cutline.models.adaribert.tokenization import WordTokenizer
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.hub import ModelRepository
from tests.tiny_language import save_language_model

TEXTS = ["a red square on white .", "dog", "the green puppy , the blue dog on a black square"]
IMAGES = list(np.random.default_rng(0).normal(size=(3, 4, 6)).astype(np.float16))


def create_runner(directory, joint_layers=0, is_ordered=True):
    tokenizer = WordTokenizer(Tokenizer.from_file(str(directory / "tokenizer.json")), 30)
    patch_encoder = SimpleNamespace(patch_count=4, hidden_size=6, is_ordered=is_ordered)
    network = AdariBertNetwork(
        load_bert_weights(ModelRepository.resolve(str(directory))), joint_layers, patch_encoder, tokenizer.mask_token_id
    )
    if is_ordered:
        torch.nn.init.normal_(network.patch_positions)
    return AdariBertRunner(network.requires_grad_(False), tokenizer, RuntimeConfig("torch", "cpu", "fp32"))


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("bert"), "bert")


def mask_words(runner, text, *words):
    (tokenized,) = runner.tokenizer.tokenize([text])
    return tokenized.mask_words(np.isin(tokenized.words, words))


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta"])
def test_text_only_output_equals_pretrained_model(model_type, tmp_path):
    runner = create_runner(save_language_model(tmp_path, model_type), joint_layers=1)
    reference, network = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).eval(), runner.network
    texts = runner.tokenizer.tokenize(TEXTS)
    pooled_states = network.pool_text_states(network.encode_texts([text.unmasked for text in texts]))
    for text, mean in zip(texts, pooled_states, strict=True):
        output = reference(torch.tensor(text.tokens[None]), output_hidden_states=True)
        states = output.hidden_states[-1][0].detach()
        torch.testing.assert_close(mean, states.mean(0), atol=1e-4, rtol=0)
        torch.testing.assert_close(network.compute_word_logits(states), output.logits[0], atol=1e-4, rtol=0)


def test_joint_output_equals_bert_on_concatenated_sequence(bert_directory):
    runner = create_runner(bert_directory)
    reference = transformers.BertModel.from_pretrained(bert_directory, attn_implementation="eager").eval()
    network, texts, reference_attention = runner.network, runner.tokenizer.tokenize(TEXTS), []
    reference.requires_grad_(False)
    for layer in reference.encoder.layer:
        layer.attention.self.register_forward_hook(
            lambda module, inputs, outputs: reference_attention.append(outputs[1][0])
        )

    def compute_states(image, text, depth=2):
        x = torch.cat(
            [
                network.embed_patches(network.standardize_features([image])),
                reference.embeddings(torch.tensor(text.tokens[None])),
            ],
            1,
        )
        for layer in reference.encoder.layer[:depth]:
            x = layer(x)
        return x[0]

    logits = [[network.alignment_head(compute_states(image, text)[4]).item() for text in texts] for image in IMAGES]
    assert runner.compute_pair_features(IMAGES, texts)[..., 0] == pytest.approx(np.array(logits), abs=1e-4)
    assert runner.compute_attention(IMAGES[-1], texts[-1]) == pytest.approx(
        np.stack(reference_attention[-2:]), abs=1e-4
    )
    mean = compute_states(IMAGES[1], runner.tokenizer.tokenize([""])[0], depth=1)[:4].mean(0)
    assert runner.embed_images(IMAGES)[1] == pytest.approx((mean / mean.norm()).numpy(), abs=1e-4)


def test_batched_mask_predictions_equal_single_predictions(bert_directory):
    runner = create_runner(bert_directory, joint_layers=1)
    texts = [mask_words(runner, text, "red", "dog", "square") for text in TEXTS]
    for image, text, batched in zip(IMAGES, texts, runner.predict_masked_tokens(IMAGES, texts), strict=True):
        assert len(batched) == text.is_masked.sum()
        assert batched == pytest.approx(next(runner.predict_masked_tokens([image], [text])), abs=1e-4)


@pytest.mark.parametrize("joint_layers", [0, 1])
def test_image_only_attention_depends_on_image_and_not_on_words(bert_directory, joint_layers):
    runner = create_runner(bert_directory, joint_layers)
    network = runner.network
    texts = [mask_words(runner, text, "red") for text in ("a red dog", "the red square on", "a red")]

    def compute_states(image_only):
        text_batch = network.encode_texts(texts, image_only)
        pairs = network.build_pairs(
            network.embed_patches(network.standardize_features(IMAGES)),
            text_batch,
            torch.tensor([0, 0, 1]),
            torch.arange(3),
        )
        return network.run_joint_layers(pairs, torch.nn.functional.pad(text_batch.is_masked, (4, 0)), image_only)

    first, other_words, other_image = compute_states(True)
    assert (first - other_words).abs().max() < 1e-4 < 0.01 < (first - other_image).abs().max()
    first, other_words, _ = compute_states(False)
    assert (first - other_words).abs().max() > 0.01


@pytest.mark.parametrize("is_ordered", [True, False])
def test_only_ordered_patches_have_position_embeddings(bert_directory, is_ordered):
    runner = create_runner(bert_directory, is_ordered=is_ordered)
    original, reversed_order = runner.embed_images([IMAGES[0], IMAGES[0][::-1]])
    assert np.allclose(original, reversed_order, atol=1e-5) != is_ordered


def test_whole_words_are_masked_and_literal_mask_token_is_plain_text():
    pieces = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "curv", "##ace", "##ous", "chair", "[", "]", "mask"]
    tokenizer = Tokenizer(models.WordPiece({piece: token_id for token_id, piece in enumerate(pieces)}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(pieces[:4])
    text, long_text = WordTokenizer(tokenizer, 10).tokenize(["Curvaceous  chair [MASK]", "\ud800 " + "chair " * 50])
    assert text.words == ["Curvaceous", "chair", "[", "MASK", "]"]
    assert 3 not in text.tokens
    assert text.tokens[text.mask_words(text.is_adjective).is_masked].tolist() == [4, 5, 6]
    assert len(long_text.tokens) == 10
