"""SmolVLM in llama.cpp's format: a language model and a projector, in each quantization type."""

import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from peers import DEFAULT_CAPTION_MODEL
from peers.llama import TYPES


def convert_language_model(writer, config, directory, tensors):
    text = config["text_config"]
    heads = {"q_proj": text["num_attention_heads"], "k_proj": text["num_key_value_heads"]}
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    write_vocabulary(writer, json.loads((directory / "tokenizer.json").read_bytes()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, text["num_hidden_layers"])
    for name, values in tensors.items():
        if name.startswith(("model.text_model.", "lm_head.")):
            if count := heads.get(name.split(".")[-2]):  # llama.cpp applies RoPE to adjacent pairs.
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            yield names.get_name(name.replace("text_model.", ""), (".weight",)), values


def write_vocabulary(writer, tokenizer):
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_add_bos_token(False)


def convert_projector(writer, config, directory, tensors):
    """With any `preproc_image_size`, llama.cpp sees at least two tiles. docs/performance.md says how to get one."""
    vision, preprocessor_config = (
        config["vision_config"],
        json.loads((directory / "preprocessor_config.json").read_bytes()),
    )
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(preprocessor_config["image_mean"])
    writer.add_vision_image_std(preprocessor_config["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, values in tensors.items():
        if name.startswith(("model.vision_model.", "model.connector.")):
            yield names.get_name(name, (".weight", ".bias")), values


def convert(job):
    directory = Path(snapshot_download(DEFAULT_CAPTION_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    config = json.loads((directory / "config.json").read_bytes())
    tensors = {name: values.float().numpy() for name, values in load_file(directory / "model.safetensors").items()}

    def run(job):
        (temporary_directory := Path(f"{job['gguf']}-unfinished")).mkdir(exist_ok=True)
        for name in TYPES:
            quantization_type = gguf.GGMLQuantizationType[name]
            for prefix, convert_part, architecture in (
                ("language", convert_language_model, "llama"),
                ("projector", convert_projector, "clip"),
            ):
                writer = gguf.GGUFWriter(temporary_directory / f"{prefix}-{name}.gguf", architecture)
                for key, values in convert_part(writer, config, directory, tensors):
                    if values.ndim == 2 and "position" not in key:
                        writer.add_tensor(key, gguf.quantize(values, quantization_type), raw_dtype=quantization_type)
                    else:
                        writer.add_tensor(key, values.astype(np.float16) if values.ndim == 4 else values)
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
                writer.close()
        temporary_directory.rename(job["gguf"])
        return {}

    return run
