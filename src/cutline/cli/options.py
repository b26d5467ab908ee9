"""Option types and parsers that several commands share."""

import json
import re
import tomllib
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Parameter

from cutline.annotators.base import AnnotationOptions
from cutline.api.options import EndpointOptions, GenerationOptions, OutputOptions
from cutline.datasets.options import DataOptions
from cutline.errors import CutlineError

ModelName = Annotated[
    str | None,
    Parameter(help="A model directory, a transformers directory or hub id, or openai:NAME. By default SmolVLM."),
]
Json = Annotated[bool, Parameter(help="Print the result as JSON on standard output.")]
Overwrite = Annotated[bool, Parameter(help="Replace the output if it exists.")]
Metrics = Annotated[str | None, Parameter(help="Comma-separated metric names, such as bleu_4,cider or chair,length.")]
Objects = Annotated[str | None, Parameter(help="A COCO instance file with each image's objects, for the metric chair.")]
Report = Annotated[str | None, Parameter(help="A report (.html), or per-image scores (.json, .jsonl, .csv).")]
Ray = Annotated[
    list[str] | None,
    Parameter(
        consume_multiple=(0, 1),
        allow_repeating=False,
        negative=(),
        help="Distribute the work with Ray, on this machine or on the cluster at the given address (host:port, auto).",
    ),
]
Device = Annotated[str | None, Parameter(help="cpu, cuda, cuda:N or mps. By default a GPU if there is one.")]
BatchSize = Annotated[
    int | None, Parameter(help="Images or texts per forward pass. The default depends on the model and device.")
]
TrustCode = Annotated[bool, Parameter(help="Allow the model to import the plug-in classes that it names.")]
Repeatable = Annotated[Sequence[str], Parameter(show_default=False)]
Settings = Annotated[Sequence[str], Parameter(consume_multiple=True, show_default=False)]


def _create_flag_group(options_type: Any, title: str) -> Any:
    """Return a subclass of `options_type` with one flag per field. A field that accepts strings accepts only those."""
    repeatable_type = Annotated[list[str] | None, Parameter(negative=())]
    flags = [
        (
            option.name,
            repeatable_type if option.metadata.get("is_repeatable") else str | None,
            field(default=option.default),
        )
        for option in fields(options_type)
        if str in get_args(option.type)
    ]
    namespace = {
        "__doc__": re.sub(r"`(\w+)`", lambda name: "--" + name[1].replace("_", "-"), options_type.__doc__ or "")
    }
    flag_group = make_dataclass(title, flags, bases=(options_type,), namespace=namespace, frozen=True, kw_only=True)
    return Parameter(name="*", group=title)(flag_group)


if TYPE_CHECKING:
    Data = DataOptions
    Decoding = GenerationOptions
    Fields = AnnotationOptions
    Output = OutputOptions
    ModelServer = EndpointOptions
else:
    Data, Decoding = _create_flag_group(DataOptions, "Data"), _create_flag_group(GenerationOptions, "Decoding")
    Fields, Output = _create_flag_group(AnnotationOptions, "Fields"), _create_flag_group(OutputOptions, "Output")
    ModelServer = _create_flag_group(EndpointOptions, "Endpoint")
DATA, DECODING, FIELDS, OUTPUT, MODEL_SERVER = Data(), Decoding(), Fields(), Output(), ModelServer()


def parse_ray_option(values: list[str] | None) -> bool | str:
    """Convert `--ray [ADDRESS]` to the value of the keyword `ray`."""
    return values[0] if values else values is not None


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def parse_setting(text: str) -> tuple[str, object]:
    """Parse `key=value` from `--set`. A value that is not valid TOML is a string."""
    key, separator, value = text.partition("=")
    if not separator:
        raise CutlineError(f"--set takes key=value, such as training.epochs=4, not {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value
