"""A substitute for GloVe: a sentence-similarity model's embedding of each word, in GloVe's text format."""

from collections.abc import Iterable
from pathlib import Path

from cutline.runtime.config import detect_runtime
from cutline.storage.atomic import write_atomically
from cutline.text.embedder import TextEmbedder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def write_vectors(words: Iterable[str], path: Path) -> None:
    unique_words = [word for word in dict.fromkeys(words) if word.split() == [word]]
    vectors = TextEmbedder(MODEL, None, detect_runtime()).embed(unique_words)
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        for word, vector in zip(unique_words, vectors.tolist(), strict=True):
            print(word, *(f"{value:.5f}" for value in vector), file=file)
