"""Tiny random image-to-text models of other architectures, each with its real processor."""

import torch
import transformers

from tests.tiny import TRANSFORMER_CONFIG, VISION_CONFIG, _train_tokenizer

TEXT_CONFIG = {**TRANSFORMER_CONFIG, "initializer_range": 0.5}
CHAT_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %} Answer:"
RESIZE_CONFIG = {"size": {"height": 32, "width": 32}}
CROP_CONFIG = {"size": {"shortest_edge": 32}, "crop_size": 32}


def _build_tokenizer(**extra_tokens):
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_train_tokenizer([*special_tokens.values(), *extra_tokens.values()]),
        **special_tokens,
        extra_special_tokens=extra_tokens,
    )


def _get_token_ids(tokenizer):
    return {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def build_blip():
    tokenizer = _build_tokenizer()
    text_config = {**TEXT_CONFIG, **_get_token_ids(tokenizer), "sep_token_id": 2, "encoder_hidden_size": 64}
    config = transformers.BlipConfig(text_config=text_config, vision_config={**VISION_CONFIG, "initializer_range": 0.1})
    image_processor = transformers.BlipImageProcessorPil(**RESIZE_CONFIG)
    return transformers.BlipForConditionalGeneration(config), [transformers.BlipProcessor(image_processor, tokenizer)]


def build_git():
    tokenizer = _build_tokenizer()
    config = transformers.GitConfig(vision_config=VISION_CONFIG, **TEXT_CONFIG, **_get_token_ids(tokenizer))
    image_processor = transformers.CLIPImageProcessorPil(**CROP_CONFIG)
    return transformers.GitForCausalLM(config), [transformers.GitProcessor(image_processor, tokenizer)]


def build_vit_gpt2():
    tokenizer = _build_tokenizer()
    gpt2 = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, initializer_range=0.5, **_get_token_ids(tokenizer))
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VISION_CONFIG), gpt2
    )
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=1, pad_token_id=0, eos_token_id=2)
    return model, [transformers.ViTImageProcessorPil(**RESIZE_CONFIG), tokenizer]


def build_llava():
    tokenizer = _build_tokenizer(image_token="<image>")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION_CONFIG),
        text_config=transformers.LlamaConfig(**TEXT_CONFIG, **_get_token_ids(tokenizer)),
        image_token_index=3,
    )
    image_processor = transformers.CLIPImageProcessorPil(**CROP_CONFIG)
    processor = transformers.LlavaProcessor(
        image_processor, tokenizer, 8, "default", CHAT_TEMPLATE, num_additional_image_tokens=1
    )
    return transformers.LlavaForConditionalGeneration(config), [processor]


def build_florence():
    tokenizer = _build_tokenizer(image_token="<image>")
    sizes = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    text_config = transformers.BartConfig(**sizes, **_get_token_ids(tokenizer), init_std=0.5)
    vision_config = {"embed_dim": [8, 16, 32, 64], "depths": [1] * 4, "num_heads": [1] * 4, "num_groups": [1] * 4}
    config = transformers.Florence2Config(
        text_config=text_config, vision_config={**vision_config, "projection_dim": 64}, image_token_id=3
    )
    image_processor = transformers.CLIPImageProcessorPil(size={"height": 64, "width": 64}, do_center_crop=False)
    image_processor.image_seq_length = 5
    return transformers.Florence2ForConditionalGeneration(config), [
        transformers.Florence2Processor(image_processor, tokenizer)
    ]


def save_model(build_model, directory):
    torch.manual_seed(0)
    model, processors = build_model()
    for part in (model, *processors):
        part.save_pretrained(directory)
    return directory
