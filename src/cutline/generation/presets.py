"""`Preset`: a kind of caption, read from a TOML file. This module imports no torch."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from cutline.configs import parse_config
from cutline.errors import CutlineError, format_parameter
from cutline.generation.config import Prompt
from cutline.media.text_files import decode_text
from cutline.storage.paths import parse_user_path
from cutline.text.templates import get_field_names, render_template
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL, EncoderConfig

PRESET_NAMES = ("alt-text", "product", "detailed", "brief")
PRESET_VARIABLE = "CUTLINE_PRESET"
MIN_WORDS, MAX_WORDS = 3, 200
_VERSION = 1
_MAX_PROMPT_COUNT, _MAX_TILE_COUNT, _MAX_GUIDANCE = 32, 6, 3


@dataclass(frozen=True)
class PromptConfig:
    """A prompt that applies to an image if none of its fields is empty."""

    text: str = ""
    lead_in: str = ""
    """The forced beginning of the reply, which is not part of the caption."""
    start: str = ""
    """The forced beginning of the caption."""
    unless: tuple[str, ...] = ()
    """Fields that must be empty."""
    guidance: float = 1.0
    """The scale of classifier-free guidance. 1 turns it off."""

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise ValueError("text is required")
        if not 1 <= self.guidance <= _MAX_GUIDANCE:
            raise ValueError(f"guidance must be from 1 to {_MAX_GUIDANCE}, not {self.guidance}")

    def get_field_names(self) -> list[str]:
        return get_field_names(f"{self.text} {self.lead_in} {self.start}")

    def render(self, fields: Mapping[str, str]) -> Prompt | None:
        if any(map(fields.get, self.unless)) or not all(map(fields.get, self.get_field_names())):
            return None
        text, lead_in, start = (render_template(t, fields.__getitem__) for t in (self.text, self.lead_in, self.start))
        return Prompt(text, lead_in, start, self.guidance)


@dataclass(frozen=True)
class LabelConfig:
    """A field whose value is the label that matches the image best. The label "" leaves the field empty."""

    name: str = ""
    min_probability: float = 0.5
    values: dict[str, list[str]] = field(default_factory=dict)
    """For each label, descriptions of images that have it. They may name the fields of earlier labels."""
    exclusive: bool = False
    """Whether the labels that were not selected are avoided words."""

    def __post_init__(self) -> None:
        if not self.name or len(self.values) < 2 or not all(self.values.values()):
            raise ValueError("name and at least two values, each with a description, are required")

    def render(self, fields: Mapping[str, str]) -> LabelConfig | None:
        """Return None if a description names an empty field."""
        if not all(fields.get(name) for texts in self.values.values() for name in get_field_names(" ".join(texts))):
            return None
        values = {
            label: [render_template(text, fields.__getitem__) for text in texts] for label, texts in self.values.items()
        }
        return replace(self, values=values)


@dataclass(frozen=True)
class Preset:
    version: int = _VERSION
    model: str = DEFAULT_CAPTION_MODEL
    """The model to use if none is named."""
    verifier: str = EncoderConfig().model
    """The SigLIP model that checks the candidates. If empty, the first candidate is used unchecked."""
    max_words: int = 0
    """With 0, there is no limit."""
    paragraph: bool = False
    """Whether a caption joins several sentences."""
    max_tiles: int = 1
    """The number of tiles into which SmolVLM may split a long image."""
    prompts: tuple[PromptConfig, ...] = ()
    """For SmolVLM, which generates one candidate for each. Without any, a backend's own caption prompt is used."""
    instructions: tuple[PromptConfig, ...] = ()
    """For other instruction-following models, which receive the texts of all that apply as one prompt."""
    labels: tuple[LabelConfig, ...] = ()
    avoid: tuple[str, ...] = ()
    """Words that a caption may not contain. The clause that has one is removed."""
    template: str = "{caption}"

    def __post_init__(self) -> None:
        if self.version != _VERSION:
            raise ValueError(f"version {self.version} is not supported. Upgrade Cutline, or use version {_VERSION}")
        if self.max_words and not MIN_WORDS <= self.max_words <= MAX_WORDS:
            raise ValueError(f"max_words must be from {MIN_WORDS} to {MAX_WORDS}, not {self.max_words}")
        if self.paragraph and not self.max_words:
            raise ValueError("paragraph needs max_words")
        if not 1 <= self.max_tiles <= _MAX_TILE_COUNT:
            raise ValueError(f"max_tiles must be from 1 to {_MAX_TILE_COUNT}, not {self.max_tiles}")
        if len(self.prompts) > _MAX_PROMPT_COUNT:
            raise ValueError(f"prompts has {len(self.prompts)} entries, over the limit of {_MAX_PROMPT_COUNT}")
        if "caption" not in get_field_names(self.template):
            raise ValueError("template must contain {caption}")

    @property
    def uses_product_facts(self) -> bool:
        return not self.get_field_names().isdisjoint(("title", "color", "facts"))

    def get_avoided_phrases(self, fields: Mapping[str, str]) -> list[str]:
        """The facts of an image's row override an exclusive label. A title that the template adds is avoided too."""
        facts = join_product_facts(fields).casefold()
        title_words = fields.get("title", "").split()[:2] if "title" in get_field_names(self.template) else []
        other_labels = [
            label
            for config in self.labels
            if config.exclusive and (selected := fields.get(config.name))
            for label in config.values
            if label not in selected and label.casefold() not in facts
        ]
        return [*self.avoid, *other_labels, *[" ".join(title_words)] * (len(title_words) > 1)]

    def render_caption(self, caption: str, fields: Mapping[str, str]) -> str:
        """Apply the template. The title is omitted if `caption` has its part before the first comma."""
        name = fields.get("title", "").partition(",")[0]
        has_title = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", caption, re.IGNORECASE) if name else None
        values = {**fields, "caption": caption} | ({"title": ""} if has_title else {})
        return render_template(self.template, values.__getitem__)

    def get_field_names(self) -> set[str]:
        names = {name for prompt in (*self.prompts, *self.instructions) for name in prompt.get_field_names()}
        names |= {name for prompt in (*self.prompts, *self.instructions) for name in prompt.unless}
        return names | set(get_field_names(self.template)) - {"caption"}


type PresetName = str | Path | Preset | None


def join_product_facts(fields: Mapping[str, str]) -> str:
    """Return the text that is known to be true of an image: the facts and the title in its row."""
    return " ".join(fields.get(name, "") for name in ("facts", "title"))


def validate_max_words(max_words: int | None) -> None:
    if max_words is not None and not (isinstance(max_words, int) and MIN_WORDS <= max_words <= MAX_WORDS):
        raise CutlineError(
            f"{format_parameter('max_words')} must be from {MIN_WORDS} to {MAX_WORDS}, not {max_words!r}."
        )


def get_default_preset_name() -> str:
    return os.environ.get(PRESET_VARIABLE) or PRESET_NAMES[0]


def load_preset(name: PresetName) -> Preset:
    """Return a built-in preset or that of a TOML file. None selects `CUTLINE_PRESET`, or else `alt-text`."""
    if isinstance(name, Preset):
        return name
    if name is None:
        name = get_default_preset_name()
    if name in PRESET_NAMES:
        return parse_config(Preset, _read_built_in_table(name), f"The preset {name}")
    if not (isinstance(name, str | Path) and (path := parse_user_path(name)).is_file()):
        raise CutlineError(
            f"There is no preset {str(name)!r}. Give {format_parameter('preset')} a .toml file or one of: "
            f"{', '.join(PRESET_NAMES)}."
        )
    try:
        table = tomllib.loads(decode_text(path.read_bytes()))
    except tomllib.TOMLDecodeError as error:
        raise CutlineError(f"{path} is not valid TOML: {error}.") from error
    if (base := table.pop("base", None)) not in (None, *PRESET_NAMES):
        raise CutlineError(f"{path}: base must be one of {', '.join(PRESET_NAMES)}, not {base!r}.")
    return parse_config(Preset, (_read_built_in_table(base) if base else {}) | table, str(path))


@cache
def _read_built_in_table(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("cutline") / "presets" / f"{name}.toml").read_text(encoding="utf-8"))
