"""Part-of-speech tagging of English adjectives, nouns and verbs."""

from collections.abc import Sequence
from string import punctuation

# Past participles are included, because the tagger labels "woven" and "curved" as verbs.
_ADJECTIVE_TAGS = ("JJ", "JJR", "JJS", "VBN")
_AUXILIARIES = ("been", "had", "done")
_TAG_CORRECTIONS = {"t-shirt": "NN", "top": "NN"}  # The tagger labels these as adjectives.


def tag_adjectives(words: Sequence[str]) -> list[bool]:
    return [tag in _ADJECTIVE_TAGS and word not in _AUXILIARIES for word, tag in _tag_words(words)]


def tag_nouns(words: Sequence[str]) -> list[bool]:
    return [tag.startswith("NN") for _, tag in _tag_words(words)]


def tag_verbs(words: Sequence[str]) -> list[bool]:
    return [tag.startswith("VB") for _, tag in _tag_words(words)]


def _tag_words(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return each word with its Penn Treebank tag, by TextBlob's `PatternTagger`. Case and punctuation are ignored."""
    from textblob.en import parser  # type: ignore[import-untyped]

    # The tagger labels any unknown capitalized word as a proper noun.
    tagged_words = parser.find_tags([word.lower().strip(punctuation) for word in words])
    return [(word, _TAG_CORRECTIONS.get(word, tag)) for word, tag in tagged_words]
