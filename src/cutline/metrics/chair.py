"""CHAIR (Rohrbach et al. 2018): objects that captions mention but their images lack, and object recall."""

import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Sequence, Set
from functools import cache
from importlib.resources import files
from itertools import product

import numpy as np

from cutline.datasets.labels import generate_plurals, parse_label_phrases, singularize_phrase
from cutline.metrics.statistics import MetricStatistics
from cutline.metrics.tokenizers import UNSPACED_CHARACTER

CHAIR_METRICS = ("chair_s", "chair_i", "object_recall")

# A hyphen separates words like a space. Other punctuation is a token, so that no phrase extends across it.
_TOKEN = re.compile(rf"(?:(?!{UNSPACED_CHARACTER.pattern})[^\W_])+|[^\s_-]")
# "orange" is the fruit if it ends a noun phrase or precedes a part of a fruit, and is not in a list of colors.
_COLORS = "black|blue|brown|gold|gr[ae]y|green|pink|purple|red|silver|tan|white|yellow"
_WORDS_AFTER_FRUIT = (
    "a|an|and|are|at|beside|by|cut|for|from|half|halves|has|in|inside|into|is|lies|lying|near|next|on|or|peels?|rests|"
    "resting|segments?|sits?|sitting|sliced|slices?|that|to|wedges?|which|while|with"
)
_ORANGE_AS_COLOR = re.compile(
    rf"\b(?:are|bright|colou?red|dark|in|is|light|neon|painted|wearing|(?:{_COLORS})(?: ,)?(?: and| or)?) orange\b"
    rf"|\borange(?=(?: ,)?(?: and| or)? (?:{_COLORS})\b| (?!(?:{_WORDS_AFTER_FRUIT})\b)\w)"
)


class ObjectMatcher:
    """Finds mentions of `categories`: by their names and, for a category named like a COCO class, by its synonyms."""

    def __init__(self, categories: Iterable[str]) -> None:
        names = {phrase: category for category in categories for phrase in parse_label_phrases(category)}
        custom_names = {name: category for name, category in names.items() if name not in get_coco_classes()}
        custom_names = {singularize_phrase(name): category for name, category in custom_names.items()} | custom_names
        custom_words = {word for name in custom_names for word in name.split()}
        # A phrase without a category hides its words: "hot dog" is no "dog". It must not hide a custom category, as
        # "dining table" would hide "table".
        phrases = {
            phrase: names.get(coco_class or "")
            for phrase, coco_class in _load_coco_phrases().items()
            if coco_class in names or custom_words.isdisjoint(phrase.split())
        }
        self._categories: dict[tuple[str, ...], str | None] = {}
        for table in (phrases, custom_names):
            plurals = {plural: category for phrase, category in table.items() for plural in generate_plurals(phrase)}
            self._categories |= {tuple(_tokenize(phrase)): category for phrase, category in (plurals | table).items()}
        self._lengths_by_first_token: dict[str, set[int]] = {}
        for tokens in filter(None, self._categories):
            self._lengths_by_first_token.setdefault(tokens[0], set()).add(len(tokens))

    def find_mentions(self, text: str) -> list[str]:
        """Return the category of each mention in `text`, in order. The longest phrase at a position is matched."""
        tokens = tuple(_ORANGE_AS_COLOR.sub(",", " ".join(_tokenize(text))).split())
        mentions, start = [], 0
        while start < len(tokens):
            ends = (start + length for length in self._lengths_by_first_token.get(tokens[start], ()))
            end = max((end for end in ends if tokens[start:end] in self._categories), default=start + 1)
            if category := self._categories.get(tokens[start:end]):
                mentions.append(category)
            start = end
        return mentions


def compute_chair(mentions: Sequence[Sequence[str]], objects: Sequence[Set[str]]) -> dict[str, MetricStatistics]:
    """Compute `CHAIR_METRICS` from the categories that each caption mentions and those that its image contains."""
    pairs = list(zip(mentions, objects, strict=True))
    absent_counts = np.array([sum(category not in present for category in named) for named, present in pairs])
    recalled_counts = [len(present & set(named)) for named, present in pairs]
    return {
        "chair_s": MetricStatistics.from_image_scores(absent_counts > 0),
        "chair_i": MetricStatistics.from_counts(absent_counts, list(map(len, mentions))),
        "object_recall": MetricStatistics.from_counts(recalled_counts, list(map(len, objects))),
    }


@cache
def get_coco_classes() -> Collection[str]:
    return frozenset(filter(None, _load_coco_phrases().values()))


@cache
def _load_coco_phrases() -> dict[str, str | None]:
    """Map each phrase of the synonym list to its COCO class, or to None if it mentions no object."""
    table = tomllib.loads(files("cutline.metrics").joinpath("coco_synonyms.toml").read_text(encoding="utf-8"))
    synonyms = {name: [name, *parse_label_phrases(entries)] for name, entries in table["classes"].items()}
    phrases: dict[str, str | None] = dict.fromkeys(parse_label_phrases(table["ignored"]))
    for rule in table["modifiers"]:
        nouns: dict[str, str | None] = dict.fromkeys(parse_label_phrases(rule["ignored_nouns"]))
        nouns |= {noun: name for name in parse_label_phrases(rule["classes"]) for noun in synonyms[name]}
        phrases |= {f"{word} {noun}": nouns[noun] for word, noun in product(parse_label_phrases(rule["words"]), nouns)}
    return phrases | {phrase: name for name, entries in synonyms.items() for phrase in entries}


def _tokenize(text: str) -> list[str]:
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))
