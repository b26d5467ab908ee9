import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Idefics3ForConditionalGeneration

import cutline
from cutline import CutlineError
from cutline.cli.main import main
from cutline.explaining.attention import CaptionAttribution
from cutline.explaining.figure import render_figure
from cutline.explaining.pointing import POINTING_HEADS
from cutline.explaining.similarity import PatchEmbeddings
from cutline.models.adaribert.model import AdariBertModel
from cutline.models.dual_encoder.embedder import l2_normalize
from cutline.runtime import config
from cutline.runtime.config import detect_runtime
from cutline.runtime.hub import DEFAULT_REVISIONS, ModelRepository
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL
from tests import tiny, tiny_transformers
from tests.tiny_adaribert import create_adaribert_settings

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TEXT = "A red square on white."
WORDS = ["A", "red", "square", "on", "white"]


@pytest.fixture(scope="module", autouse=True)
def disable_compilation():
    """Compiling the encoders would take most of the time, and changes nothing here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "_detect_openvino_dtype", lambda: None)
        patch.setattr(config, "_detect_accelerator", lambda: None)
        yield


@pytest.fixture(scope="module")
def train_model(squares_table, tiny_siglip, tmp_path_factory):
    def train_model(recipe, changes=()):
        settings = {"encoder.model": str(tiny_siglip), "encoder.grid": 4, "decoder.width": 32, "training.epochs": 1}
        settings |= {"comparison.pictures": 0, **dict(changes)}
        return cutline.train(squares_table, tmp_path_factory.mktemp("model"), recipe=recipe, set=settings)

    return train_model


@pytest.fixture(scope="module")
def fast_model(train_model):
    return train_model("fast", {"training.epochs": 8, "training.learning_rate": 0.01, "decoder.layers": 2})


@pytest.fixture
def image_path(squares_table):
    return squares_table.parent / "001.png"


def stack_weights(explanation):
    return np.array([word.weights for word in explanation.words])


def test_without_a_text_the_models_own_caption_is_explained(fast_model, image_path):
    explanation = cutline.explain(image_path, model=fast_model)
    assert (
        explanation.text == fast_model.caption(image_path)[0].caption
        and explanation.method == "attention and word match"
    )
    assert stack_weights(explanation).sum(1) == pytest.approx(1, abs=1e-4)
    assert explanation.image == "001.png" and explanation.model == Path(fast_model.name).name


@pytest.mark.parametrize("is_cnn", [True, False])
def test_a_transformers_attention_is_weighted_by_the_token_norm_only_for_a_cnn(
    train_model, tiny_resnet, image_path, is_cnn
):
    encoder = {"encoder.model": str(tiny_resnet), "encoder.size": 64} if is_cnn else {"decoder.word_matching": False}
    model = train_model("transformer-by-pixel", encoder | {"decoder.layers": 1, "decoder.encoder_layers": 0})
    expected = stack_weights(cutline.explain(image_path, model=model, text=TEXT, layer=0))
    if is_cnn:
        (features,) = model.backend.get_attribution_parts()[0].encode([image_path])
        expected *= np.linalg.norm(features.tokens.astype(np.float32), axis=1)
    explanation = cutline.explain(image_path, model=model, text=TEXT)
    assert explanation.method == ("attention times norm" if is_cnn else "attention")
    assert stack_weights(explanation) == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "changes", "tokens"),
    [
        ("show-attend-tell", {}, 16),
        ("transformer-by-pixel", {"decoder.layers": 1}, 16),
        ("transformer-by-channel", {"decoder.layers": 1, "decoder.channels": 5}, 16),
        ("low-resource", {"regions.count": 2, "paraphrases.enabled": False, "rescoring.use": []}, 18),
    ],
)
def test_cells_channels_and_regions_all_map_onto_the_image(train_model, image_path, recipe, changes, tokens):
    explanation = cutline.explain(image_path, model=train_model(recipe, changes), text="A red zebra.")
    assert stack_weights(explanation).shape == (3, tokens) and stack_weights(explanation).std(1).all()
    assert all(explanation.map(word).max() == 1 for word in explanation.words)
    assert [word.known for word in explanation.words] == [True, True, False]


def test_models_without_spatial_attention_raise_an_error(train_model, image_path, tmp_path):
    with pytest.raises(CutlineError, match="no spatial attention"):
        cutline.explain(image_path, model=train_model("show-and-tell"), text=TEXT, out=tmp_path / "out.png")
    assert not (tmp_path / "out.png").exists()
    with pytest.raises(CutlineError, match="has no map"):
        cutline.explain(image_path, model=tiny_transformers.save_model(tiny_transformers.build_blip, tmp_path / "blip"))


def test_smolvlm_attention_and_probabilities_match_transformers(tiny_smolvlm, image_path):
    model = cutline.load(tiny_smolvlm)
    explanation = cutline.explain(image_path, model=model, text="A zebra", layer=1, head=2)
    encoder, captioner = model.backend.get_attribution_parts()
    (features,) = encoder.encode([image_path])
    decoder, (first, *zebra) = captioner.decoder, captioner.tokenizer.encode(" A zebra").ids
    reference_model = Idefics3ForConditionalGeneration.from_pretrained(tiny_smolvlm, attn_implementation="eager")
    with torch.no_grad():
        tokens = torch.tensor([*decoder.prefix_ids, *[0] * 4, *decoder.suffix_ids, first, *zebra[:-1]])
        embedded, image_positions = (
            reference_model.get_input_embeddings()(tokens),
            slice(len(decoder.prefix_ids), len(decoder.prefix_ids) + 4),
        )
        embedded[image_positions] = torch.tensor(features.tokens)
        result = reference_model(inputs_embeds=embedded[None], output_attentions=True)
    attention = result.attentions[1][0, 2, -len(zebra) :, image_positions].mean(0)
    log_prob = result.logits[0, -len(zebra) :].log_softmax(-1)[range(len(zebra)), zebra].sum()
    assert len(zebra) > 1
    assert explanation.words[1].weights == pytest.approx((attention / attention.sum()).numpy(), abs=1e-3)
    assert np.log(explanation.words[1].probability) == pytest.approx(log_prob.item(), abs=0.01)


def test_packed_texts_get_the_maps_of_separate_ones(fast_model, tiny_smolvlm, image_path):
    for model in (fast_model, cutline.load(tiny_smolvlm)):
        encoder, captioner = model.backend.get_attribution_parts()
        attribution, texts = CaptionAttribution(captioner, encoder.grid_encoder), [TEXT, "A dog on black."]
        (features,), row = model.backend.encoder.encode([image_path]), attribution.pack_texts(texts)
        packed = attribution.compute_default_weights(features, row, attribution.compute_attention(features, row))[1]
        separate = np.concatenate(
            [stack_weights(cutline.explain(image_path, model=model, text=text)) for text in texts]
        )
        assert packed / packed.sum(1, keepdims=True) == pytest.approx(separate, abs=1e-4)


def test_pointing_heads_belong_to_a_revision_and_not_to_a_shape(tiny_smolvlm, image_path, monkeypatch):
    model = cutline.load(tiny_smolvlm)
    monkeypatch.setitem(POINTING_HEADS, "another revision", [(0, 0, 0, 1)])
    assert cutline.explain(image_path, model=model, text=TEXT).method == "attention"
    monkeypatch.setitem(POINTING_HEADS, model.backend.fingerprint, [(0, 1, 2, 1), (0, 0, 3, -1)])
    explanation, *factors = (
        cutline.explain(image_path, model=model, text=TEXT, **head)
        for head in ({}, {"layer": 1, "head": 2}, {"layer": 0, "head": 3})
    )
    ratio = (stack_weights(factors[0]) + 0.002) / (stack_weights(factors[1]) + 0.002)  # With the attention floor.
    assert explanation.method == "pointing heads"
    assert stack_weights(explanation) == pytest.approx(ratio / ratio.sum(1, keepdims=True), abs=0.01)


def test_every_pinned_smolvlm_has_pointing_heads():
    pinned_revisions = [revision for name, revision in DEFAULT_REVISIONS.items() if "SmolVLM" in name]
    assert DEFAULT_REVISIONS[DEFAULT_CAPTION_MODEL] in pinned_revisions
    assert all(map(POINTING_HEADS.get, pinned_revisions))


def test_an_adapter_is_explained_with_its_weights_and_its_base_models_heads(
    squares_table, tiny_smolvlm, image_path, tmp_path, monkeypatch
):
    monkeypatch.setitem(POINTING_HEADS, ModelRepository.resolve(str(tiny_smolvlm)).revision, [(1, 1, 2, 1)])
    settings = {"base.model": str(tiny_smolvlm), "training.epochs": 1, "comparison.pictures": 0, "rescoring.use": []}
    adapted = cutline.train(squares_table, tmp_path / "adapter", recipe="adapt", set=settings)
    before, after = (cutline.explain(image_path, model=model, text=TEXT) for model in (tiny_smolvlm, adapted))
    assert np.prod([word.probability for word in after.words]) > np.prod([word.probability for word in before.words])
    assert stack_weights(after).shape == (5, 4) and after.method == "pointing heads"


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_exif_orientation_is_applied_before_explaining(fast_model, tmp_path, orientation):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)).resize((90, 40))
    transposition = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 7: Image.Transpose.TRANSVERSE}[
        orientation
    ]
    (exif := Image.Exif())[0x0112] = orientation
    upright.transpose(transposition).save(tmp_path / "rotated.png", exif=exif)
    expected = cutline.explain(upright, model=fast_model, text=TEXT)
    actual = cutline.explain(tmp_path / "rotated.png", model=fast_model, text=TEXT, out=tmp_path / "figure.png")
    assert stack_weights(actual) == pytest.approx(stack_weights(expected), abs=1e-3)
    assert abs(np.asarray(Image.open(tmp_path / "figure.png"), float) - render_figure(expected)).mean() < 0.1


def test_a_dual_encoder_map_is_independent_of_the_surrounding_words(tiny_siglip, image_path):
    one, other = (cutline.explain(image_path, model=tiny_siglip, text=text) for text in ("red dog", "dog"))
    assert one.method == "word match" and one.words[1].weights == pytest.approx(other.words[0].weights, abs=1e-3)
    assert abs(one.words[0].weights - one.words[1].weights).max() > 0.01
    for options, message in (({}, "`text`"), ({"text": "a", "head": 0}, "`head`"), ({"text": "a " * 300}, "Shorten")):
        with pytest.raises(CutlineError, match=message):
            cutline.explain(image_path, model=tiny_siglip, **options)


def test_pooling_one_token_equals_pooling_an_image_of_its_copies(fast_model):
    backbone = fast_model.backend.encoder.grid_encoder.backbone
    tokens = np.random.default_rng(0).normal(size=(3, backbone.hidden_size)).astype(np.float32)
    expected = backbone.build_network().pool(torch.from_numpy(tokens[1]).expand(1, 16, -1)).detach().numpy()
    assert PatchEmbeddings.from_tokens(tokens, backbone).embeddings[1] == pytest.approx(
        l2_normalize(expected)[0], abs=1e-5
    )


def test_adaribert_explains_a_selected_head_and_reports_truncation(squares_table, image_path, tmp_path, capsys):
    settings = create_adaribert_settings(tmp_path) | {"training.epochs": 1, "bert.tokens": 16}
    cutline.train(squares_table, tmp_path / "model", recipe="adaribert", set=settings)
    explanation = cutline.explain(image_path, model=tmp_path / "model", text=f"{TEXT} " * 9, layer=1, head=0)
    attention = AdariBertModel(tmp_path / "model", detect_runtime()).compute_attention(image_path, f"{TEXT} " * 9)
    assert "reads only the first" in capsys.readouterr().err and explanation.text.endswith(attention.words[-1])
    expected = attention.to_patches[1, 0]
    assert stack_weights(explanation) == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-5)
    assert [word["adjective"] for word in explanation.to_json()["words"]] == attention.is_adjective


def test_the_command_writes_and_prints_the_same_json(fast_model, image_path, tmp_path, capsys):
    arguments = ["explain", str(image_path), "--model", fast_model.name, "--text", TEXT, "--no-smooth"]
    assert main([*arguments, "--out", str(tmp_path / "maps.json"), "--json"]) == 0
    printed_json = json.loads(capsys.readouterr().out)
    assert printed_json == json.loads((tmp_path / "maps.json").read_bytes()) and printed_json["smooth"] is False
    assert [printed_json["text"][word["start"] : word["end"]] for word in printed_json["words"]] == WORDS
    assert main(arguments) == 2 and "--out" in capsys.readouterr().err


def test_bad_input_is_rejected_and_nothing_is_replaced(fast_model, image_path, tmp_path):
    existing_file, before = tiny.write_table(tmp_path / "kept.html", [["mine"]]), image_path.read_bytes()
    for image, options, message in [
        (image_path, {"text": " ... "}, "no words"),
        (image_path, {"text": "red " * 256}, "256 tokens"),
        (image_path, {"text": "x" * 50_001}, "50,000 characters"),
        (image_path, {"text": TEXT, "layer": 2}, "`layer` from 0 to 1"),
        (image_path, {"text": TEXT, "head": -1}, "`head` from 0 to 3"),
        (image_path, {"out": existing_file}, "exists"),
        (image_path, {"out": image_path, "overwrite": True}, "one of the inputs"),
        (image_path, {"out": tmp_path / "a.gif"}, "must end in"),
        ([image_path], {}, "`image` has the type list, but `explain` takes one image"),
        (np.zeros((2, 8, 8, 3), np.uint8), {}, "takes one image"),
        (image_path, {"text": [TEXT]}, "`text` has the type list"),
        ("~absent.jpg", {}, "absent.jpg: no such file"),
        (b"text", {"out": existing_file, "overwrite": True}, "not an image"),
    ]:
        with pytest.raises(CutlineError, match=message):
            cutline.explain(image, model=fast_model, **options)
    assert tiny.read_table(existing_file) == [["mine"]] and image_path.read_bytes() == before
    assert len(cutline.explain(image_path, model=fast_model, text="red " * 255).words) == 255


@pytest.mark.parametrize("model", [None, "google/siglip2-base-patch16-224"])
def test_the_default_models_localize_two_objects_and_ignore_a_blank_backdrop(model):
    combined_image = Image.new("RGB", (800, 400))
    for left, name in ((0, "cat.jpg"), (400, "coffee.jpg")):
        combined_image.paste(Image.open(EXAMPLES_DIRECTORY / name).resize((400, 400)), (left, 0))
    explanation = cutline.explain(combined_image, model=model, text="A cup and a cat")
    center_x = {word.text: explanation.boxes[word.weights.argmax()][[0, 2]].mean() for word in explanation.words}
    assert center_x["cat"] < 0.5 < center_x["cup"]
    product_photo = Image.new("RGB", (800, 800), "white")
    product_photo.paste(Image.open(EXAMPLES_DIRECTORY / "coffee.jpg").resize((400, 400)), (0, 400))
    explanation = cutline.explain(product_photo, model=model, text="Cup")
    _, top, right, _ = explanation.boxes[explanation.words[0].weights.argmax()]
    assert right <= 0.5 <= top
