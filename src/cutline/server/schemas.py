"""Request and response schemas. FastAPI generates the OpenAPI description from them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from starlette.responses import JSONResponse

from cutline.annotators.human_values import HumanInput
from cutline.generation.presets import MAX_WORDS, MIN_WORDS
from cutline.outputs.fields import find_confidence_field
from cutline.retrieval.text_index import TextMatch
from cutline.server.services.catalog import CatalogEntry

BoundedText = Annotated[str, StringConstraints(max_length=2000)]
BuiltInPreset = Literal["alt-text", "product", "detailed", "brief"]
"""A request cannot name a preset file."""
Metric = Literal[
    "bleu_1",
    "bleu_2",
    "bleu_3",
    "bleu_4",
    "meteor",
    "rouge_l",
    "cider",
    "chair",
    "chair_s",
    "chair_i",
    "object_recall",
    "length",
]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class CaptionOptions(StrictModel):
    """The fields of `GenerationOptions` that a request may set, with this server's limits."""

    preset: BuiltInPreset | None = None
    """The kind of caption. By default the server's `--preset`. A trained model refuses it."""
    max_words: int | None = Field(None, ge=MIN_WORDS, le=MAX_WORDS)
    """The maximum number of words. By default the server's `--max-words`, or else the preset's."""
    prompt: BoundedText | None = None
    """A prompt for the VLM, in place of the default caption prompt."""
    beam: int | None = Field(None, ge=1, le=16)
    """The beam size; 1 is greedy decoding."""
    language: str | None = Field(None, max_length=20)
    """The language of the caption and keywords, as a code such as de. By default the server's `--language`."""


class CaptionRequestOptions(CaptionOptions):
    """Adds the fields of `AnnotationOptions`. One that is omitted has the value that the server was started with."""

    auto_keywords: bool | None = None
    """Add `keywords` from the built-in vocabulary."""
    ocr: bool | None = None
    """Add `text` and `text_boxes`: the visible text."""
    keywords: list[Annotated[str, StringConstraints(max_length=200)]] | None = Field(None, max_length=200)
    """A candidate for `keywords`. Can be repeated."""
    attribute: list[Annotated[str, StringConstraints(max_length=300)]] | None = Field(None, max_length=8)
    """NAME=A,B,C adds the field NAME, with one of these values or none, and `NAME_confidence`. Can be repeated."""


class CaptionResponse(BaseModel):
    """One entry of `cutline caption --json`, plus the doubt and the alternatives. Fields are further keys."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    image: str
    """Empty, since an upload has no name."""
    caption: str
    confidence: float
    """From 0 to 1."""
    doubt: str | None
    """`doubtful` if the confidence is low for this model; `unfamiliar` if the image is unlike its training data."""
    doubtful_phrase: str | None
    """The phrase of a doubtful caption that has the least evidence, in English. Only verification sets it."""
    alternatives: list[str]
    """The other candidates, best first."""


class SearchOptions(StrictModel):
    q: str | None = None
    """The query text. A phrase in double quotes must occur in an image's name, captions or metadata."""
    like: list[str] = Field([], max_length=16)
    """The id of an image to use as the query. Can be repeated."""
    more: list[str] = Field([], max_length=16)
    """An attribute to move the query towards. Can be repeated."""
    not_: list[str] = Field([], alias="not", max_length=16)
    """An attribute to move the query away from. Can be repeated."""
    top: int = Field(20, ge=1, le=1000)
    """The maximum number of hits."""
    nearest: bool = False
    """Return the nearest images even if none matches."""


class SearchHit(StrictModel):
    id: str
    """The image's id, for `like` in search and `picture` in explain."""
    image: str
    """The image's name."""
    score: float
    """The similarity; higher is better. Scores are comparable only within one search."""
    matches: tuple[TextMatch, ...]
    """The image's texts that contain words of the query, each with its field."""
    timestamp: float | None
    """For a clip, the time in seconds of the frame that matches best."""


class SearchResponse(StrictModel):
    hits: list[SearchHit]
    """Best first."""
    match: Literal["none", "weak", "clear"]
    """How well the best hit matches the query."""
    searched: int
    """The number of images indexed so far."""


class ScoreRequest(StrictModel):
    candidates: dict[str, BoundedText]
    """A caption for each id."""
    references: dict[str, BoundedText | Annotated[list[BoundedText], Field(max_length=100)]]
    """The human captions for each id."""
    against: dict[str, BoundedText] | None = None
    """Another system's captions, for a paired test."""
    metrics: list[Metric] | None = None
    """By default BLEU, METEOR, ROUGE-L and CIDEr-D, and CHAIR if `objects` is set."""
    objects: dict[str, list[Annotated[str, StringConstraints(max_length=100)]]] | None = None
    """The categories of the objects in each image, by id, for `chair`."""


class ExplainOptions(StrictModel):
    text: BoundedText | None = None
    """The text to explain. By default, the model's own caption."""
    picture: str | None = None
    """The id of an image in the collection, in place of a request body."""
    model: str | None = None
    """`matcher` selects the search model, and `adaribert` the ADARIBERT model. By default, the caption model."""
    viewer: bool = False
    """Add the field `picture`: the upright image as a `data:` URL."""


class AsciiJSONResponse(JSONResponse):
    """Escapes non-ASCII characters, so that file names with lone surrogates can be encoded."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def serialize_entry(entry: CatalogEntry, **extra_fields: object) -> dict[str, object]:
    """Return the row that the web app displays for `entry`."""
    draft = entry.active_draft if entry.state == "draft" else None
    return {
        "id": entry.id,
        "name": entry.name,
        "title": entry.title,
        "fingerprint": entry.fingerprint[:8],
        "is_video": entry.sample.image.is_video,
        "state": entry.state,
        "text": entry.text,
        "revision": entry.revision,
        "confidence": entry.confidence,
        "doubt": draft and draft.doubt,
        "doubtful_phrase": draft and draft.doubtful_phrase,
        "alternatives": entry.alternatives,
        "has_draft": entry.draft is not None,
        "other_texts": entry.human_sample.texts[1:],
        "error": entry.error,
        "fields": None if entry.computed_fields is None else list(_serialize_fields(entry)),
        **extra_fields,
    }


def _serialize_fields(entry: CatalogEntry) -> Iterator[dict[str, object]]:
    values = entry.field_row.annotations
    for field in entry.computed_fields or ():
        if not field.detail_of:
            human_input = entry.human_inputs.get(field, HumanInput())
            confidence_field = find_confidence_field(values, field)
            yield {
                "name": field.name,
                "kind": "list" if field.value_type is tuple else "choice" if field.is_supervised else "text",
                "text": field.encode_csv(values[field]),
                "state": "corrected" if human_input.is_corrected else "written" if human_input.cell else "draft",
                "confidence": confidence_field and confidence_field.encode_json(values[confidence_field]),
                "revision": human_input.correction.revision if human_input.correction else 0,
            }
