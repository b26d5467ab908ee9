"""A tiny ADARIBERT trained on the colored squares."""

from pathlib import Path

from tests import tiny
from tests.tiny_language import save_language_model

TINY_SETTINGS = {
    "training.epochs": 60,
    "training.batch": 16,
    "training.learning_rate": 0.003,
    "training.new_learning_rate": 0.01,
}
TINY_SETTINGS["masking.adjectives"] = 0.3


def create_adaribert_settings(directory: Path) -> dict[str, object]:
    """Settings for the recipe `adaribert`, with a 2x2 grid. Saves a two-layer BERT and a SigLIP in `directory`."""
    bert, encoder = save_language_model(directory / "bert", "bert"), tiny.save_siglip(directory / "siglip")
    return {"bert.model": str(bert), "encoder.model": str(encoder), "encoder.grid": 2, **TINY_SETTINGS}


def train_adaribert(directory: Path) -> Path:
    """Train on `directory / "squares" / "captions.csv"` and return the model directory."""
    import cutline

    squares_table = tiny.create_collection(directory / "squares")
    cutline.train(squares_table, directory / "model", recipe="adaribert", set=create_adaribert_settings(directory))
    return directory / "model"
