import pytest

import cutline
from cutline import CutlineError
from cutline.generation.rescoring.base import Candidates
from cutline.generation.rescoring.fluency import FluencyRescorer
from cutline.runtime.config import detect_runtime
from cutline.runtime.model_directory import ModelDirectory
from cutline.text.language_model import LanguageModel
from cutline.text.language_model_files import LanguageModelFiles
from tests.tiny_language import save_language_model

TINY_SETTINGS = {"base.layers": 1, "training.epochs": 40, "training.learning_rate": 0.02}


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_fine_tuning_saves_only_the_last_layer_and_learns_the_caption_style(
    family, squares_table, trained_directory, tmp_path
):
    base_directory, output_directory = save_language_model(tmp_path / "base", family), tmp_path / "tuned"
    result = cutline.train(
        squares_table, output_directory, recipe="language-model", set={"base.model": base_directory, **TINY_SETTINGS}
    )
    scores = result.training["validation"]
    assert scores["perplexity"] < 3 < 10 < scores["untuned_perplexity"]
    weight_names = ModelDirectory.open(output_directory).weights
    assert any(".1." in name for name in weight_names)
    assert not any(".0." in name or "embeddings" in name or "wte" in name for name in weight_names)

    def score_fluency(directory):
        batch = [Candidates(None, None, ["A red square on white.", "A white on square red."], [0, 0])]
        model = LanguageModel(LanguageModelFiles.from_name(str(directory)), detect_runtime()).cast_weights()
        return FluencyRescorer(model).score(batch)[0]

    original_score, shuffled_score = score_fluency(output_directory)
    assert original_score > max(shuffled_score, score_fluency(base_directory)[0]) + 1
    (row,) = cutline.caption(
        squares_table.parent / "001.png", model=trained_directory, rescore=f"{family}.model={output_directory}"
    )
    assert row.caption == "A red square on white."

    save_language_model(base_directory, "llama")
    with pytest.raises(CutlineError, match="not those that this model was trained on"):
        score_fluency(output_directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"base.layers": 3}, "has 2 layers"), ({"base.masking": 1}, "between 0 and 1"), ({"training.batch": 0}, "batch")],
)
def test_invalid_settings_are_rejected(overrides, message, squares_table, tmp_path):
    settings = {"base.model": save_language_model(tmp_path / "base", "bert"), **overrides}
    with pytest.raises(CutlineError, match=message):
        cutline.train(squares_table, tmp_path / "tuned", recipe="language-model", set=settings)
    assert not (tmp_path / "tuned").exists()
