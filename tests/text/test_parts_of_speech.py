from cutline.text.parts_of_speech import tag_adjectives


def test_adjectives_and_participles_are_tagged_regardless_of_case():
    words = ["The", "Organic", "chair", "has", "been", "woven,", "", "and", "is", "softer", "now", "."]
    assert [word for word, is_adjective in zip(words, tag_adjectives(words), strict=True) if is_adjective] == [
        "Organic",
        "woven,",
        "softer",
    ]
    assert tag_adjectives([]) == []
