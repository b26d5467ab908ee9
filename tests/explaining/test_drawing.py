import numpy as np
import pytest
from PIL import features

from cutline.explaining import figure
from cutline.explaining.maps import compute_footprints, compute_heatmap
from cutline.explaining.words import PackedTexts, find_word_spans
from cutline.text.vocabulary import VocabularyConfig, train_tokenizer
from cutline.vision.geometry import boxes_to_cell_weights, masks_to_cell_weights
from tests.explaining.synthetic import CELL_BOXES, create_explanation


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A well-made dog's 3.5 kg ball, (red).", ["A", "well-made", "dog's", "3.5", "kg", "ball", "red"]),
        ("犬が走る。🐕 कुत्ता كلب", ["犬", "が", "走", "る", "🐕", "कुत्ता", "كلب"]),
        ("... !", []),
    ],
)
def test_word_spans_cover_whole_words_and_exclude_punctuation(text, words):
    assert [text[start:end] for start, end in find_word_spans(text)] == words


def test_word_masks_select_tokens_of_each_word():
    tokenizer = train_tokenizer(["a dog runs, a dog digs."] * 2, VocabularyConfig())
    packed = PackedTexts.from_texts(["a dog, surging", "dogs 犬."], tokenizer)
    for mask, tokens in ((packed.input_mask, packed.tokens[0]), (packed.target_mask, packed.tokens[0].roll(-1))):
        decoded_words = [tokenizer.decode(tokens[word_mask > 0].tolist()).strip() for word_mask in mask]
        assert decoded_words == ["a", "dog", "surging", "dogs", "犬"]
    assert packed.input_mask[2].sum() > 1


def test_heatmap_preserves_box_edges_and_mask_shape():
    boxes = np.concatenate([CELL_BOXES, [[0.125, 0.5, 0.375, 0.625]]])
    heatmap = compute_heatmap(np.eye(17)[16], compute_footprints(boxes, boxes_to_cell_weights(boxes, 4)))
    assert heatmap.shape == (32, 32) and heatmap[16:20, 4:12].min() == 1 and heatmap.sum() == 4 * 8

    ring = np.ones((1, 4, 4), bool)
    ring[0, 1:3, 1:3] = False
    assert (
        compute_heatmap(np.ones(1), compute_footprints(np.array([[0.0, 0, 1, 1]]), masks_to_cell_weights(ring, 4)))
        == ring[0]
    ).all()


@pytest.mark.parametrize("size", [(320, 80), (80, 320)])
@pytest.mark.parametrize("smooth", [False, True])
def test_highlight_is_centered_on_word_cell_at_any_aspect_ratio(size, smooth):
    explanation = create_explanation("dog", [2 * 4 + 1], size)
    heatmap = explanation.map(explanation.words[0])
    blue = np.asarray(figure.highlight_region(explanation.display_image, heatmap, smooth))[..., 2]
    rows, columns = np.nonzero(blue > 245)
    assert (columns.mean() / size[0], rows.mean() / size[1]) == pytest.approx((1.5 / 4, 2.5 / 4), abs=0.01)
    assert blue[0, -1] < 100 and (len(np.unique(blue)) > 10) == smooth


@pytest.mark.parametrize("size", [(1280, 1), (1, 1280), (1, 1)])
def test_extreme_aspect_ratio_gives_bounded_figure(size):
    assert max(figure.render_figure(create_explanation("a " + "long" * 100, [0, 5], size)).size) < 1200


def test_word_without_font_is_numbered_and_logged(monkeypatch, capsys):
    monkeypatch.setattr(figure, "_FONT_FILES", ())
    assert figure.find_font("dog", 20) and not figure.find_font("dog犬", 20)
    figures = [
        np.asarray(figure.render_figure(create_explanation(text, [0, 0]))) for text in ("dog 犬", "dog 猫", "dog cat")
    ]
    assert (figures[0] == figures[1]).all() and (figures[0] != figures[2]).any()
    assert capsys.readouterr().err.count("word 2 is") == 2


def test_complex_script_has_no_font_without_text_shaping(monkeypatch):
    monkeypatch.setattr(figure, "_has_glyph", lambda font, character: True)
    monkeypatch.setattr(features, "check", lambda name: False)
    assert figure.find_font("пёс", 20) and not figure.find_font("كلب", 20)
