"""The command `serve`."""

import os
from dataclasses import asdict

from cutline.annotators.base import AnnotationOptions
from cutline.api.options import GenerationOptions
from cutline.cli.options import (
    DATA,
    FIELDS,
    MODEL_SERVER,
    BatchSize,
    Data,
    Device,
    Fields,
    ModelName,
    ModelServer,
    Repeatable,
    Settings,
    parse_setting,
)
from cutline.datasets.options import DataOptions
from cutline.extras import require_extra
from cutline.progress import log_info
from cutline.runtime.endpoint import resolve_endpoint


def serve(
    data: str | None = None,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8400,
    model: ModelName = None,
    preset: str | None = None,
    max_words: int | None = None,
    matcher: str | None = None,
    adaribert: str | None = None,
    rate: Repeatable = (),
    recipe: str = "auto",
    set: Settings = (),
    language: str | None = None,
    translator: str | None = None,
    trust_code: bool = False,
    device: Device = None,
    batch_size: BatchSize = None,
    fields: Fields = FIELDS,
    model_server: ModelServer = MODEL_SERVER,
    data_options: Data = DATA,
) -> int:
    """Run the web app and the HTTP API, to review, train, search, explain and rate.

    Args:
        data: A directory or an annotation file. Without it, only uploaded images are captioned.
        host: The address to listen on. Requests need the token in CUTLINE_TOKEN, or a generated one that is printed.
        port: The port to listen on. 0 selects a free port.
        preset: The kind of caption: alt-text (the default), product, detailed, brief (the fastest), or a .toml file.
        max_words: The maximum number of words in a caption. The default depends on `preset`.
        matcher: The search model: a model directory from the recipe match, or a SigLIP model. By default SigLIP 2.
        adaribert: A model directory from the recipe adaribert, whose attention the Explain view can show.
        rate: An additional caption model to rate or to draft with. Repeatable.
        recipe: The recipe of the Train button: a built-in recipe, or a .toml file.
        set: Overrides of that recipe's settings, such as training.epochs=4.
        language: The language of drafts, keywords and HTTP responses, as a code such as de or pt-BR.
        translator: The translation model, as a directory or hub id. The default depends on the language.
        trust_code: Allow the models to import the plug-in classes that they name.
    """
    from cutline.server.services.state import ServerConfig

    with require_extra("web"):
        from cutline.server.run import run_server

    config = ServerConfig(
        data,
        DataOptions(**asdict(data_options)),
        model,
        matcher,
        rate,
        recipe,
        dict(map(parse_setting, set)),
        trust_code,
        device,
        batch_size,
        resolve_endpoint([model, *rate], **asdict(model_server)),
        adaribert=adaribert,
        annotation=AnnotationOptions(**asdict(fields)),
        generation=GenerationOptions(preset=preset, max_words=max_words, language=language, translator=translator),
    )
    try:
        run_server(config, host, port)
    except KeyboardInterrupt:
        log_info("Stopped. Everything that the page showed as saved is kept.")
        os._exit(0)  # A normal exit would wait for threads that are running a model.
    return 0
