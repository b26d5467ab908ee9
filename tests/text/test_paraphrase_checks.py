"""The rule-based checks that complement sentence similarity."""

import pytest

from cutline.text.paraphrases.augmentation import ParaphraseConfig
from cutline.text.paraphrases.checks import classify_paraphrase

CASES = {
    "kept": [
        ("A dog runs on the grass .", "A dog is running on the grass."),
        ("Two grey dogs do n't swim", "Two gray dogs do not swim"),
        ("A boy rides his bike", "A boy rides a bicycle"),
        ("A lamp, 20 x 30 cm", "A lamp of 20 x 30 cm"),
        ("Two hats of the same size", "Two hats that are the same size"),
    ],
    "repeated": [("The dog 's inner tube .", "the dog's innertube"), ("A dog doesn't run", "A dog doesn't run!")],
    "meaning": [
        ("Two dogs run", "Three dogs are running"),
        ("A lamp, 20 x 30 cm", "A lamp of 30 x 20 cm"),
        ("A red car on a road", "A blue car on a road"),
        ("A red car on a road", "A car is on a road"),
        ("A dog isn't swimming", "A dog is swimming"),
        ("A boy in a coat", "A girl in a coat"),
        ("A man and a woman look at the sea", "A man is looking at the sea"),
        ("Two brown dogs run", "Two brown dog run"),
        ("Dog swimming in a lake", "Dogs swimming in a lake"),
        ("The dog has fetched a toy", "The dog is fetched by a toy"),
        ("A large bird lands", "A small bird lands"),
        ("A child walks along a path beside a field of wheat", "A child is walking"),
    ],
    "junk": [
        ("A dog runs", ""),
        ("A dog runs", "A dog runs with the same meaning"),
        ("A dog runs", "A dog 跑步 runs"),
        ("A dog runs", "A dog runs in the"),
        ("A dog runs", "A dog runs. It is fast."),
        ("A man gives thumbs up", "A man s up"),
        ("A dog anticipates a ball", "A dog is a ball"),
        ("The dogs run", "The dog dogs run"),
        ("A girl dives in", "A girl is dives in"),
        ("A dog on sand near rocks", "A dog on rocks near rocks"),
    ],
}


@pytest.mark.parametrize(("verdict", "pair"), [(verdict, pair) for verdict in CASES for pair in CASES[verdict]])
def test_paraphrase_is_classified(verdict, pair):
    assert classify_paraphrase(*pair, ParaphraseConfig.prompt) == verdict
