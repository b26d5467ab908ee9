"""Applies `prompt`, `template` and `max_chars`, with fields from the table, the path and the image's metadata."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, partial

from cutline.api.caption.image_fields import PATH_FIELDS, read_image_fields
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import find_cell, normalize_column_name
from cutline.errors import CutlineError, format_parameter
from cutline.media.metadata.fields import XMP_FIELDS
from cutline.outputs.result import Caption
from cutline.outputs.xmp_tags import select_new_keywords
from cutline.storage.cache import compute_cache_key
from cutline.text.templates import get_field_names, render_template
from cutline.text.truncation import truncate_text

_CAPTION_FIELD = "caption"
_MIN_CHARS = 10


@dataclass(frozen=True)
class CaptionTemplate:
    prompt: str | Mapping[str, str] | None = None
    """One prompt for all images, or a mapping from sample name to prompt."""
    template: str | None = None
    max_chars: int | None = None
    annotation_names: Sequence[str] = ()
    """The annotators' fields that a prompt or template may name."""
    appends_tags: bool = False
    """Whether the caption is followed by the image's tags, as the text sidecars of training sets have them."""

    def __post_init__(self) -> None:
        if self.max_chars is not None and self.max_chars < _MIN_CHARS:
            raise CutlineError(f"{format_parameter('max_chars')} must be at least {_MIN_CHARS}.")
        if self.template is not None and _CAPTION_FIELD not in get_field_names(self.template):
            example = '"{Title}: {caption}"'
            raise CutlineError(f"{format_parameter('template')} must say where the caption goes, as in {example}.")

    def with_prompt(self, prompt: str | Iterable[str | None] | None, samples: Sequence[Sample]) -> CaptionTemplate:
        """Return a validated copy with `prompt`: one string, or one entry for each of `samples`, in order."""
        if prompt is None or isinstance(prompt, str):
            template = replace(self, prompt=prompt)
        else:
            is_ordered = isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | Set)
            prompt = list(prompt) if is_ordered else []
            if not (is_ordered and all(isinstance(entry, str | None) for entry in prompt)):
                raise CutlineError(f"{format_parameter('prompt')} must be a string, or a list of one for each image.")
            if len(prompt) != len(samples):
                raise CutlineError(
                    f"{format_parameter('prompt')} has {len(prompt):,} entries, but the data has {len(samples):,} "
                    "images. Give one for each image; None asks for an ordinary caption."
                )
            template = replace(self, prompt={s.name: (p or "").strip() for s, p in zip(samples, prompt, strict=True)})
        template.validate_fields(samples)
        return template

    def get_prompts(self) -> list[str]:
        """Return the distinct prompts, before their fields are filled in."""
        if isinstance(self.prompt, Mapping):
            return list(dict.fromkeys(filter(None, self.prompt.values())))
        return [] if self.prompt is None else [self.prompt]

    def get_settings(self) -> dict[str, object]:
        """Stored outputs are keyed by these entries."""
        prompt = compute_cache_key(self.prompt) if isinstance(self.prompt, Mapping) else self.prompt
        return {"prompt": prompt, "template": self.template, "max_chars": self.max_chars}

    def find_annotation_names(self, texts: Iterable[str | None]) -> set[str]:
        """Return the annotators' fields that the prompts or templates `texts` may refer to."""
        names = {normalize_column_name(name) for text in texts for name in get_field_names(text or "")}
        return {name for name in self.annotation_names if normalize_column_name(name) in names}

    def validate_fields(self, samples: Sequence[Sample]) -> None:
        """Reject field names that are not table columns, image fields or the annotators' fields."""
        names = [name for prompt in self.get_prompts() for name in get_field_names(prompt)]
        names += [name for name in get_field_names(self.template or "") if name != _CAPTION_FIELD]
        if not names:
            return
        known_names = dict.fromkeys(
            [*(name for sample in samples for name in sample.fields), *self.annotation_names, *PATH_FIELDS, *XMP_FIELDS]
        )
        normalized_names = set(map(normalize_column_name, known_names))
        if unknown := [name for name in names if normalize_column_name(name) not in normalized_names]:
            raise CutlineError(
                f"There is no field {{{unknown[0]}}}. Double a literal brace, or choose from: {', '.join(known_names)}."
            )

    def render_prompt(self, sample: Sample) -> str | None:
        """An empty result requests an ordinary caption."""
        prompt = self.prompt[sample.name] if isinstance(self.prompt, Mapping) else self.prompt
        return prompt and render_template(prompt, create_field_lookup(sample))

    def format_caption(self, sample: Sample, row: Caption) -> Caption:
        """Apply the template to `row`. A caption that was accepted in review gets only the tags."""
        if not row.caption:
            return row
        named_fields = self.find_annotation_names([None if sample.accepted_caption else self.template])
        unnamed_values = {field: value for field, value in row.annotations.items() if field.name not in named_fields}
        tags = replace(row, annotations=unnamed_values).tags if self.appends_tags else ()
        if sample.accepted_caption:
            return replace(row, caption=_append_tags(row.caption, tags))
        sample = replace(sample, annotations=row.format_annotations())
        return replace(row, caption=self.render_caption(sample, row.caption, tags))

    def render_caption(self, sample: Sample, caption: str, tags: Sequence[str] = ()) -> str:
        """Truncate the caption first to meet `max_chars`, so that a trigger word or credit after it is kept."""
        get_field = create_field_lookup(sample)

        def render(text: str) -> str:
            if self.template:
                text = render_template(self.template, lambda name: text if name == _CAPTION_FIELD else get_field(name))
            return _append_tags(text, tags)

        rendered = render(caption)
        if self.max_chars is None or len(rendered) <= self.max_chars:
            return rendered
        max_caption_chars = self.max_chars - (len(rendered) - len(caption))
        if max_caption_chars >= _MIN_CHARS:
            caption = truncate_text(caption, max_caption_chars)
        return truncate_text(render(caption), self.max_chars)


def _append_tags(caption: str, tags: Sequence[str]) -> str:
    """Add the `tags` that are not yet among the comma-separated parts of `caption`."""
    new_tags = select_new_keywords(tags, caption.split(",")) if tags else ()
    return ", ".join([caption.removesuffix("."), *new_tags]) if new_tags else caption


def create_field_lookup(sample: Sample) -> Callable[[str], str]:
    """An annotator's field takes precedence if its name matches exactly, and a table column over the image's metadata.

    The metadata is read only for a field that neither has.
    """
    get_image_fields = cache(partial(read_image_fields, sample))

    def get_field(name: str) -> str:
        if name in sample.annotations:
            return sample.annotations[name]
        cell = find_cell(sample.fields, name)
        text = find_cell(get_image_fields(), name) if cell is None else cell
        return text or find_cell(sample.annotations, name) or ""

    return get_field
