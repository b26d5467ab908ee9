"""`adapt` for models that run through transformers."""

import pytest
import torch
from PIL import Image

import cutline
from cutline.backends.transformers import TransformersBackend
from cutline.runtime.adapters import merge_adapters
from cutline.runtime.config import detect_runtime
from cutline.training.tasks.captioning.recipe import LoraConfig
from cutline.training.tasks.peft import CaptionScorer, _inject_adapters
from tests.tiny_transformers import build_blip, build_florence, build_git, build_llava, build_vit_gpt2, save_model


@pytest.fixture(autouse=True)
def use_fp32(monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")


@pytest.mark.parametrize("build_model", [build_blip, build_git, build_vit_gpt2, build_llava, build_florence])
@torch.no_grad()
def test_teacher_forcing_with_adapters_equals_generate_with_merged_weights(build_model, squares_table, tmp_path):
    name = str(save_model(build_model, tmp_path))
    unmerged, merged = (TransformersBackend(name, detect_runtime("cpu")) for _ in range(2))
    scorer = CaptionScorer(unmerged, None)
    inputs = merged.create_inputs([Image.open(squares_table.parent / "001.png")], None)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    base_logits = merged.network.generate(**inputs, **options).logits
    adapters = _inject_adapters(unmerged.network, LoraConfig(rank=2, layers=1))
    for weight in adapters.values():
        weight.normal_(std=0.2)
    merge_adapters(merged.network, adapters)
    output = merged.network.generate(**inputs, **options)
    assert not torch.allclose(output.logits[0], base_logits[0], atol=1e-2)
    logits = scorer.compute_logits(inputs, output.sequences[0, -4:])
    torch.testing.assert_close(logits, torch.cat(output.logits), atol=2e-3, rtol=2e-3)
    assert scorer.encode_caption("A </s> dog").index(2) == len(scorer.encode_caption("A </s> dog")) - 1


def test_adapt_trains_a_model_directory_that_reproduces_its_validation_score(squares_table, tmp_path):
    base = save_model(build_llava, tmp_path / "llava")
    settings = {"base.model": str(base), "training.epochs": 3, "training.learning_rate": 0.01}
    settings |= {"decoding.beam": 1, "decoding.max_tokens": 6, "comparison.pictures": 0, "rescoring.use": []}
    model = cutline.train(squares_table, tmp_path / "model", recipe="adapt", limit=12, set=settings)
    losses = [epoch["losses"]["words"] for epoch in model.training["epochs"]]
    assert losses[-1] < 0.8 * losses[0]
    rows = [
        row
        for row in model.caption(squares_table, split="val") + model.caption(squares_table, split="train")
        if model.backend.image_splits.get(row.image_key) == "val"
    ]
    confidences = torch.tensor([row.confidence for row in rows])
    assert confidences.quantile(0.2).item() == pytest.approx(model.training["doubtful_below"], rel=1e-3)
    with pytest.raises(cutline.CutlineError, match="takes no prompt"):
        model.caption(squares_table, prompt="Why?")
    with pytest.raises(cutline.CutlineError, match="neither self_critical"):
        cutline.train(squares_table, tmp_path / "other", recipe="adapt", set=settings | {"self_critical.epochs": 1})
