from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cutline
from cutline import CutlineError
from cutline.api.caption.template import CaptionTemplate
from cutline.datasets.sample import Sample
from cutline.text.truncation import truncate_text
from tests import tiny

SAMPLE = Sample(
    1, "a", Path("oslo/a.jpg"), fields={"Title": "Oak\nchair", "Note": "", "Odd": "{Title}", "caption": "x"}
)
LONG_CAPTION = "A brown dog runs through the grass with a ball, chased by a child."


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{title}: {caption}", "Oak chair: A dog."),
        ("{Note}: {caption}", "A dog."),
        ("{Note}. {caption}", "A dog."),
        ("{Title}, {Note}, {caption}", "Oak chair, A dog."),
        ("{caption} ({Note})", "A dog."),
        ("{caption} - {Note}, {City}", "A dog."),
        ("{folder}/{stem} {{1}} {Odd} {caption}", "oslo/a {1} {Title} A dog."),
    ],
)
def test_fields_are_rendered_and_empty_fields_are_removed_with_their_separators(template, expected):
    assert CaptionTemplate(template=template).render_caption(SAMPLE, "A dog.") == expected


@pytest.mark.parametrize(
    ("max_chars", "expected"),
    [
        (66, LONG_CAPTION),
        (50, "A brown dog runs through the grass with a ball."),
        (46, "A brown dog runs through the grass with a ball"),
        (45, "A brown dog runs through the grass."),
        (14, "A brown dog."),
    ],
)
def test_a_long_caption_ends_at_a_phrase(max_chars, expected):
    assert truncate_text(LONG_CAPTION, max_chars) == expected


def test_max_chars_truncates_the_caption_and_keeps_the_suffix():
    assert (
        CaptionTemplate(None, "{caption} #oslo", 45).render_caption(SAMPLE, LONG_CAPTION)
        == "A brown dog runs through the grass. #oslo"
    )


@given(st.text(min_size=1), st.integers(10, 40))
def test_no_text_exceeds_the_limit(caption, max_chars):
    assert len(CaptionTemplate(None, "{Title}: {caption}", max_chars).render_caption(SAMPLE, caption)) <= max_chars


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{split}"}, "where the caption goes"),
        ({"template": "{Titel} {caption}"}, "no field {Titel}.*image, caption, split"),
        ({"prompt": "{caption.__class__}"}, "no field"),
        ({"max_chars": 0}, "at least 10"),
        ({"write": "txt", "out": "a.csv"}, "either"),
        ({"fill": "caption"}, "`out`"),
    ],
)
def test_invalid_options_are_rejected_before_the_model_loads(squares_table, options, message):
    with pytest.raises(CutlineError, match=message):
        cutline.caption(squares_table, model="./absent", **options)


def test_images_with_different_prompts_share_a_batch(tiny_smolvlm, squares_table, tmp_path, monkeypatch):
    monkeypatch.setattr("cutline.generation.smolvlm.MAX_CAPTION_TOKENS", 5)
    model, names = cutline.load(tiny_smolvlm), ["dog", "Two cats", "dog", "long " * 9000]
    images = [squares_table.parent / f"00{number}.png" for number in (1, 2, 3, 4)]
    table = tiny.write_table(tmp_path / "t.csv", [("image", "Name"), *zip(images, names, strict=True)])
    batch_sizes, generate_batch = [], model.backend.generate_batch
    model.backend.generate_batch = lambda batch, *rest: batch_sizes.append(len(batch)) or generate_batch(batch, *rest)
    *batched, too_long = model.caption(table, prompt='{"a": 1} {Name}')
    assert batch_sizes == [3]
    single = [model.caption(p, prompt=f'{{"a": 1}} {name}')[0] for p, name in zip(images[:3], names, strict=False)]
    assert [row.caption for row in batched] == [row.caption for row in single]
    assert model.caption(images[1], prompt='{"a": 1} dog')[0].caption != batched[1].caption
    assert "longer than" in too_long.error


def test_a_prompt_that_renders_as_empty_requests_an_ordinary_caption(tiny_smolvlm, squares_table, tmp_path):
    model, image = cutline.load(tiny_smolvlm), squares_table.parent / "001.png"
    table = tiny.write_table(tmp_path / "t.csv", [("image", "Question"), (image, "")])
    assert model.caption(table, prompt="{Question}")[0].caption == model.caption(image)[0].caption
