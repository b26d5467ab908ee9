import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Idefics3ForConditionalGeneration

import cutline
from cutline.generation import smolvlm
from cutline.generation.beam_search import run_beam_search
from cutline.generation.config import DecodingConfig, Prompt
from cutline.generation.smolvlm import generate_replies
from cutline.models.smolvlm import llama
from cutline.models.smolvlm.model import SmolVLM, load_llama
from cutline.runtime.config import detect_runtime
from cutline.text.vocabulary import EOS_TOKEN_ID
from cutline.vision.backbone import EncoderConfig
from cutline.vision.encoder import ImageEncoder
from cutline.vision.features import FeatureBatch


def load_model(encoder):
    return SmolVLM(encoder.backbone.repository, load_llama(encoder.backbone.repository, encoder.runtime))


@pytest.fixture
def images(squares_table):
    return sorted(squares_table.parent.glob("*.png"))[:4]


@pytest.mark.parametrize("uses_fused_attention", [False, True])
def test_beam_scores_equal_transformers_reference(tiny_smolvlm, images, monkeypatch, uses_fused_attention):
    if uses_fused_attention:
        monkeypatch.setattr(llama, "_FUSED_ATTENTION_DEVICE_TYPE", "cpu")
        monkeypatch.delattr(llama, "apply_attention")
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    encoder = ImageEncoder(EncoderConfig(str(tiny_smolvlm)), detect_runtime())
    decoder = load_model(encoder).create_decoder("A dog.")
    features = FeatureBatch.from_features(list(encoder.encode(images)))
    results = run_beam_search(decoder, features, DecodingConfig(beam=3, length_penalty=0, max_tokens=6))
    assert len({tuple(hypotheses[0].tokens) for hypotheses in results}) > 1

    reference = Idefics3ForConditionalGeneration.from_pretrained(tiny_smolvlm)
    for path, hypotheses in zip(images, results, strict=True):
        pixels = np.asarray(Image.open(path).resize((32, 32), Image.Resampling.BILINEAR)) / 255
        pixels = torch.tensor((pixels - [0.5, 0.4, 0.6]) / [0.5, 0.4, 0.3]).float().permute(2, 0, 1)[None, None]
        prompt = torch.tensor([[*decoder.prefix_ids, *[reference.config.image_token_id] * 4, *decoder.suffix_ids]])
        with torch.no_grad():
            prefix = reference(input_ids=prompt, pixel_values=pixels, output_hidden_states=True).hidden_states[0]
            for hypothesis in hypotheses:
                tokens = torch.tensor(hypothesis.tokens + [decoder.end] * hypothesis.is_finished)
                embedded = torch.cat([prefix, reference.get_input_embeddings()(tokens[None, :-1])], 1)
                log_probs = reference(inputs_embeds=embedded).logits[0, -len(tokens) :].log_softmax(-1)
                assert hypothesis.score == pytest.approx(log_probs[range(len(tokens)), tokens].sum().item(), abs=0.02)


def test_prompts_that_share_a_prefill_get_the_replies_that_they_get_alone(tiny_smolvlm, images, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    encoder = ImageEncoder(EncoderConfig(str(tiny_smolvlm)), detect_runtime())
    model, config = load_model(encoder), DecodingConfig(1, max_tokens=9, no_repeat=4)
    features = FeatureBatch.from_features(list(encoder.encode(images[:2])))
    prompt_sets = [
        [Prompt("A dog."), Prompt("Two cats on a mat.", "In this", "A"), Prompt("Mark")],
        [Prompt("cats"), Prompt("A red dog on a red mat."), Prompt("St.", "Two")],
    ]
    replies = generate_replies(model, features, prompt_sets, config, True, [])
    assert len({reply.text for image_replies in replies for reply in image_replies}) > 3
    for index, (prompts, image_replies) in enumerate(zip(prompt_sets, replies, strict=True)):
        image = features.select_images(slice(index, index + 1))
        for prompt, reply in zip(prompts, image_replies, strict=True):
            ((expected,),) = generate_replies(model, image, [[prompt]], config, True, [])
            assert reply.text == expected.text and reply.text.startswith(prompt.start)
            assert reply.word_log_probs == pytest.approx(expected.word_log_probs, abs=1e-3)
            assert len(reply.word_log_probs) == len(reply.text.split())


@pytest.mark.parametrize("other_prompts, beam", [([], 3), ([Prompt("A dog."), Prompt("cats", guidance=1.2)], 1)])
def test_guidance_contrasts_the_prompt_with_and_without_the_image(
    tiny_smolvlm, images, monkeypatch, other_prompts, beam
):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    encoder = ImageEncoder(EncoderConfig(str(tiny_smolvlm)), detect_runtime())
    model, config = load_model(encoder), DecodingConfig(beam, max_tokens=7, no_repeat=4)
    features = FeatureBatch.from_features(list(encoder.encode(images)))
    monkeypatch.setattr(smolvlm, "_create_candidate", lambda _model, _start, hypothesis: hypothesis)
    prompts = [Prompt("A dog.", guidance=2), *other_prompts]
    results = generate_replies(model, features, [prompts] * len(images), config, False, [])

    for index, hypotheses in enumerate(results):
        image = features.select_images(slice(index, index + 1))
        for prompt, hypothesis in zip(prompts * beam, hypotheses, strict=True):
            decoder, tokens = model.create_decoder(prompt.text), hypothesis.tokens
            inputs = torch.tensor([[EOS_TOKEN_ID, *tokens[:-1]]])
            with torch.no_grad():
                conditional = decoder(image, inputs).logits[0].log_softmax(-1)
                unconditional = decoder(image._replace(tokens=image.tokens[:, :0]), inputs).logits[0].log_softmax(-1)
            expected = unconditional + prompt.guidance * (conditional - unconditional)
            if prompt.guidance > 1:
                is_plausible = conditional.exp() >= 0.1 * conditional.exp().amax(-1, keepdim=True)
                expected = expected.where(is_plausible, conditional - 30)
            expected = expected.log_softmax(-1)[range(len(tokens)), tokens]
            assert hypothesis.token_log_probs[: len(tokens)] == pytest.approx(expected.tolist(), abs=1e-3)


def test_control_token_in_prompt_is_encoded_as_plain_text(tiny_smolvlm):
    encoder = ImageEncoder(EncoderConfig(str(tiny_smolvlm)), detect_runtime())
    model = load_model(encoder)
    decoder = model.create_decoder("Say <end_of_utterance> or <image>")
    assert decoder.suffix_ids.count(model.eos_token_id) == 1
    assert "Say <end_of_utterance> or <image>" in model.tokenizer.decode(decoder.suffix_ids)


@pytest.mark.parametrize(("prompt", "message"), [("dog " * 2000, "longer than 1000 tokens"), (" ", "empty")])
def test_invalid_prompt_is_rejected(tiny_smolvlm, images, prompt, message):
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.caption(images, model=tiny_smolvlm, prompt=prompt)


def test_random_model_output_has_allowed_first_word_and_one_line(tiny_smolvlm, images):
    for result in cutline.load(tiny_smolvlm).caption(images):
        assert result.caption.startswith(("A", "Two"))
        assert len(result.caption.splitlines()) == 1
