"""Class labels as English text: the phrases in a label, and their plural and singular forms."""

import re

_IRREGULAR_PLURALS = {
    "child": "children",
    "foot": "feet",
    "goose": "geese",
    "leaf": "leaves",
    "man": "men",
    "mouse": "mice",
    "ox": "oxen",
    "person": "people",
    "tooth": "teeth",
    "woman": "women",
}
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in _IRREGULAR_PLURALS.items()}
_PLURAL_SUFFIX_RULES = (("man", "men"), ("fe?", "ves"), ("(?<=[^aeiou])y", "ies"), ("(?<=[sxzho])", "es"), ("", "s"))
_INVARIANT_NOUN = re.compile(r".*(?:ss|us|glasses)|pants|trousers|jeans|shorts|trunks|clothes|goggles|stairs|woods")


def parse_label_phrases(label: str) -> list[str]:
    """Return the plain phrases in a class label such as "sky-other-merged", "hair_drier" or "sofa, couch"."""
    cleaned = re.sub(r"-(other|merged|stuff)\b|\(.*?\)|^n/a$", "", label.lower())
    return [phrase for part in re.split("[,;]", cleaned) if (phrase := " ".join(part.replace("_", " ").split()))]


def generate_plurals(phrase: str) -> list[str]:
    """Apply every English plural rule. Forms that are not words are harmless, because no caption contains them."""
    prefix, space, noun = phrase.rpartition(" ")
    regular_plurals = [re.sub(f"{suffix}$", plural, noun, count=1) for suffix, plural in _PLURAL_SUFFIX_RULES]
    return [
        prefix + space + word
        for word in dict.fromkeys([_IRREGULAR_PLURALS.get(noun, noun), *regular_plurals])
        if word != noun
    ]


def singularize_phrase(phrase: str) -> str:
    """Return `phrase` with its last word in the singular."""
    prefix, space, noun = phrase.rpartition(" ")
    if noun in _IRREGULAR_SINGULARS or _INVARIANT_NOUN.fullmatch(noun):
        return prefix + space + _IRREGULAR_SINGULARS.get(noun, noun)
    return re.sub(r"(?:(?<=ch|sh|ss)e|(?<=x)e)?s$", "", re.sub(r"(?<=\w\w)ies$", "y", phrase)) or phrase
