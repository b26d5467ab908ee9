"""Loading word vectors from text files."""

import gzip
import tracemalloc

import numpy as np
import pytest

from cutline.errors import CutlineError
from cutline.text.word_vectors import load_word_vectors, validate_vector_file

WORDS = ["dog", "café", "red", "2"]
VECTORS = np.random.default_rng(0).normal(size=(4, 3)).round(4)
LINES = [f"{word} {' '.join(map(str, vector))}" for word, vector in zip(WORDS, VECTORS, strict=True)]
GLOVE_TEXT = "\n".join(LINES) + "\n"


def write_file(directory, content, name="vectors.txt"):
    content = content if isinstance(content, bytes) else content.encode()
    (directory / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return directory / name


def standardize(vectors):
    centered = vectors - vectors.mean(0)
    return centered / np.sqrt(np.square(centered).mean())


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.vec.gz"])
@pytest.mark.parametrize(
    "content",
    [
        GLOVE_TEXT,
        GLOVE_TEXT.rstrip(),
        GLOVE_TEXT.replace(" ", "\t"),
        "4 3\n" + GLOVE_TEXT.replace("\n", " \n"),
        "\ufeff4 3\r\n" + GLOVE_TEXT.replace("\n", "\r\n") + "\r\n",
        "\ufeff" + GLOVE_TEXT,
        ". . . 1 2 3\ndog name@domain.com 1 2 3\nred\u00a0dog 1 2 3\n 1 2 3\n" + GLOVE_TEXT,
        GLOVE_TEXT + "dog 7 8 9\n",
        GLOVE_TEXT.encode() + b"caf\xc3 1 2 3\n",
    ],
)
def test_every_format_variant_gives_the_same_table(tmp_path, content, name):
    path = write_file(tmp_path, content, name)
    validate_vector_file(path)
    table, is_found = load_word_vectors(path, WORDS, 3)
    assert table.dtype == np.float32 and is_found.all()
    assert table == pytest.approx(standardize(VECTORS), abs=1e-5)


def test_an_exact_match_takes_precedence_over_lowercase(tmp_path):
    path = write_file(tmp_path, "bill 1 0\nBill 0 1\ndog 1 1\n 5 5\n")
    table, is_found = load_word_vectors(path, ["Bill", "bill", "Dog", "", "cat"], 2)
    assert is_found.tolist() == [True, True, True, False, False]
    assert table[:3] == pytest.approx(standardize(np.array([[0, 1], [1, 0], [1, 1]])), abs=1e-5)
    assert not table[3:].any()


def test_narrow_vectors_are_padded(tmp_path):
    table, _ = load_word_vectors(write_file(tmp_path, GLOVE_TEXT), WORDS, 12)
    assert table[:, :3] == pytest.approx(2 * standardize(VECTORS), abs=1e-5)
    assert not table[:, 3:].any()


def test_wide_vectors_keep_their_principal_component_with_a_fixed_sign(tmp_path):
    path = write_file(tmp_path, "a 0.1 -3 9\nb -0.1 -1 9\nc -0.1 1 9\nd 0.1 3 9\n")
    expected = standardize(np.array([[-3.0], [-1], [1], [3]]))
    assert load_word_vectors(path, list("abcd"), 1)[0] == pytest.approx(expected, abs=1e-5)
    assert load_word_vectors(path, list("dcba"), 1)[0] == pytest.approx(expected[::-1], abs=1e-5)


def test_pca_works_with_fewer_words_than_dimensions(tmp_path):
    path = write_file(tmp_path, "a 1 2 3 4 5 6\nb 6 5 4 3 2 0\n")
    table, _ = load_word_vectors(path, ["a", "b"], 4)
    assert np.abs(table) == pytest.approx(np.array([[2, 0, 0, 0]] * 2), abs=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog 1 2 3\ncat 1 2\n", "line 2 has 2 values instead of 3"),
        ("dog 1 2 3\ncat 1 2 3 4\n", "line 2 has 4 values instead of 3"),
        ("1 4\ndog 1 2 3\n", "line 2 has 3 values instead of 4"),
        ("cat 1 2 3\n\ndog 1 nan 3\n", "line 3 .* not finite"),
        ("cat 1 2 3\ndog 1 x 3\n", "line 2 .* not a number"),
        ("image,caption\n", "line 1 is not a word vector"),
        ("4 3\n", "no word vectors"),
        ("", "no word vectors"),
        pytest.param("x" * 2**21, "line 1 is over a megabyte", id="overlong line"),
        (GLOVE_TEXT.encode("utf-16"), "line 1 is binary"),
    ],
)
def test_an_invalid_file_is_rejected(tmp_path, content, message):
    path = write_file(tmp_path, content)
    for read in (validate_vector_file, lambda path: load_word_vectors(path, WORDS, 3)):
        with pytest.raises(CutlineError, match=message):
            read(path)


@pytest.mark.parametrize("size", [3, 300])
def test_binary_word2vec_is_detected(tmp_path, size):
    for seed in range(20):
        rows = np.random.default_rng(seed).normal(size=(2, size)).astype("<f4")
        path = write_file(tmp_path, b"2 %d\n</s> %b\ndog %b\n" % (size, rows[0].tobytes(), rows[1].tobytes()))
        with pytest.raises(CutlineError, match=r"line \d is binary"):
            validate_vector_file(path)


def test_missing_truncated_and_uninformative_files_are_rejected(tmp_path):
    with pytest.raises(CutlineError, match="cannot be read"):
        validate_vector_file(tmp_path / "absent.txt")
    truncated_path = write_file(tmp_path, GLOVE_TEXT, "cut.gz")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-12])
    with pytest.raises(CutlineError, match="cannot be read"):
        load_word_vectors(truncated_path, WORDS, 3)
    with pytest.raises(CutlineError, match="has none of"):
        load_word_vectors(write_file(tmp_path, GLOVE_TEXT), ["chien", ""], 3)
    with pytest.raises(CutlineError, match="only one of them"):
        load_word_vectors(write_file(tmp_path, GLOVE_TEXT), ["dog", "Dog", "chien"], 3)


def test_a_large_file_is_streamed_and_checked_only_at_its_start(tmp_path):
    rows = "".join(f"w{row} {'0.12345 ' * 100}\n" for row in range(10_000))
    path = write_file(tmp_path, f"{rows}dog {'1 ' * 100}\nbad {'nan ' * 100}\n")
    validate_vector_file(path)
    tracemalloc.start()
    _, is_found = load_word_vectors(path, ["w5", "dog"], 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert is_found.all() and peak < path.stat().st_size / 10
