"""`load` and `Model`: a caption model in memory."""

from pathlib import Path

from cutline.api.caption.generator import CaptionModel, resolve_runtime
from cutline.api.caption.run import Captions, ModelCaptionArguments, caption
from cutline.api.keyword_arguments import expand_method_arguments, get_keywords
from cutline.errors import Problem
from cutline.runtime.endpoint import resolve_endpoint


class Model(CaptionModel):
    """A caption model in memory, from `load` or `train`."""

    problems: tuple[Problem, ...] = ()
    """The inputs that `train` skipped."""

    @expand_method_arguments(ModelCaptionArguments)
    def caption(self, args: ModelCaptionArguments) -> Captions:
        """`cutline.caption` with this model."""
        return caption(model=self, **get_keywords(args))


def load(
    model: str | Path | Model | None = None,
    *,
    preset: str | Path | None = None,
    trust_code: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
    base_url: str | None = None,
    concurrency: int | None = None,
) -> Model:
    """Load a Cutline model directory, or a transformers model by directory or hub id. The default is the preset's.

    `preset` also applies to every `caption` call that names none.
    A model that names a decoder or a rescorer as `module:Class` imports that module, so it requires `trust_code`.
    `openai:NAME` names a model on the server at `base_url`. The other parameters are as for `caption`.
    """
    endpoint = resolve_endpoint([model], base_url, concurrency)
    return Model.load(model, resolve_runtime(model, device, batch_size, endpoint), trust_code, preset)
