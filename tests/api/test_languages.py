import random

import pytest

import cutline
from cutline.training.auto_recipe import choose_recipe
from tests import tiny

TRANSLATIONS = {
    "german": ("Ein {} Viereck auf {} Fläche.", ["rotes", "grünes", "blaues", "gelbes"], ["weißer", "schwarzer"]),
    "russian": ("{} квадрат на {} фоне.", ["Красный", "Зелёный", "Синий", "Жёлтый"], ["белом", "чёрном"]),
    "japanese": ("{1}背景に{0}四角がある。", ["赤い", "緑の", "青い", "黄色い"], ["白い", "黒い"]),
}
WORD_LISTS_BY_RECIPE = {
    "translator": [
        "ein brauner hund rennt mit einem ball durch das hohe gras zwei kinder spielen am strand roter stuhl aus eiche",
        "een bruine hond rent met bal door het hoge gras twee kinderen spelen op strand rode stoel van eiken hout",
        "un cane marrone corre con una palla in bocca erba alta due bambini giocano sulla spiaggia sedia rossa",
        "коричневая собака бежит с мячом по высокой траве двое детей играют на пляже красный стул из дуба",  # noqa: RUF001
    ],
    "adapt": [
        "brown dog runs ball tall grass two children play beach red chair oak frame white table lamp black shelf",
        "herbarium sheet of quercus with lobed leaves and acorns sepia brigantine moored at the quay walnut credenza",
    ],
}


@pytest.mark.parametrize("language", TRANSLATIONS)
def test_training_learns_exact_captions_in_other_languages(language, squares_table, tiny_settings, tmp_path):
    template, colors, backgrounds = TRANSLATIONS[language]
    lexicon = dict(zip([*tiny.COLORS, *tiny.BACKGROUNDS], colors + backgrounds, strict=True))
    header, *rows = tiny.read_table(squares_table)
    rows = [
        (squares_table.parent / name, template.format(lexicon[text.split()[1]], lexicon[text.split()[4][:-1]]), split)
        for name, text, split in rows
    ]
    assert choose_recipe([[text] for _, text, _ in rows], {}, 0)[0] == "fast"
    table = tiny.write_table(tmp_path / "captions.csv", [header, *rows])
    model = cutline.train(table, tmp_path / "model", set=tiny_settings)
    assert [row.caption for row in model.caption(table, split="test")] == [t for _, t, s in rows if s == "test"]
    assert cutline.evaluate(table, model=model).bleu_4 == pytest.approx(100)


@pytest.mark.parametrize(
    ("recipe", "words"), [(recipe, words) for recipe in WORD_LISTS_BY_RECIPE for words in WORD_LISTS_BY_RECIPE[recipe]]
)
def test_auto_chooses_the_recipe_for_free_form_captions_by_their_language(recipe, words):
    rng = random.Random(0)
    name, message = choose_recipe([[" ".join(rng.sample(words.split(), 5))] for _ in range(20)], {}, 0)
    assert name == recipe and "English" in message


def test_auto_chooses_fast_for_thousands_of_captions_in_another_language():
    rng, words = random.Random(0), [f"größe{first}{second}" for first in "abcdefghij" for second in range(100)]
    image_captions = [[" ".join(rng.sample(words, 5)) for _ in range(5)] for _ in range(501)]
    assert [choose_recipe(image_captions[:count], {}, 0)[0] for count in (500, 501)] == ["translator", "fast"]
