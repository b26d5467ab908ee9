"""Parses `vocabulary.txt`, whose header describes its syntax."""

from functools import cache
from importlib import resources
from typing import NamedTuple


class Concept(NamedTuple):
    name: str
    facet: str
    """`object`, `scene`, `condition`, `activity` or `medium`."""
    phrases: tuple[str, ...]
    """The texts that the model compares with an image: the name or its disambiguation, then the near-synonyms."""
    parent: str | None = None
    """The name of the more general concept, in the same facet."""
    is_background: bool = False
    """Whether the concept only absorbs evidence, and is never a keyword."""


def parse_vocabulary(text: str) -> list[Concept]:
    """Return the concepts in order of first appearance."""
    concepts: dict[tuple[str, str], Concept] = {}
    facet = ""

    def add_concept(entry: str, parent: str | None) -> str:
        term, *synonyms = entry.strip().removeprefix("-").split("/")
        name, _, phrase = term.partition("=")
        concept = Concept(name, facet, (phrase or name, *synonyms), parent, entry.strip().startswith("-"))
        return concepts.setdefault((facet, name), concept).name

    for line in text.splitlines():
        if line.startswith("["):
            facet = line.strip("[]")
        elif line and not line.startswith("#"):
            head, _, entries = line.rpartition(":")
            parent = add_concept(head, None) if head else None
            for entry in entries.split(","):
                add_concept(entry, parent)
    return list(concepts.values())


@cache
def load_vocabulary() -> list[Concept]:
    return parse_vocabulary((resources.files(__package__) / "vocabulary.txt").read_text("utf-8"))
