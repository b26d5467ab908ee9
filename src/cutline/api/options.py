"""The options that the Python API, the command line and HTTP share. Each is declared once, here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How captions are generated. None selects the model's own setting.

    Attributes:
        preset: The kind of caption: alt-text (the default), product, detailed, brief (the fastest), or a .toml file.
        max_words: The maximum number of words in a caption. The default depends on `preset`.
        prompt: A prompt for a vision-language model, which may contain fields such as {Title}. In Python, a list gives
            one prompt per image.
        beam: The beam size. 1 is greedy decoding.
        temperature: Sample at this temperature instead of using beam search.
        seed: The random seed for sampling.
        rescore: Comma-separated rescorers that replace the model's own and the preset's verification: objects,
            similar-objects, gpt2, bert, match, consensus, module:Class, or none. bert=0.3 sets a weight, and
            bert.model=M sets another setting.
        language: A language code such as de or pt-BR. A multilingual model is asked in that language. The captions of
            other models, and keywords, are translated from English.
        translator: The translation model, as a directory or hub id: OPUS-MT, M2M-100 or T5. The default depends on
            `language`.
    """

    preset: str | Path | None = None
    max_words: int | None = None
    prompt: str | Sequence[str | None] | None = None
    beam: int | None = None
    temperature: float | None = None
    seed: int | None = None
    rescore: str | Sequence[str] | None = None
    language: str | None = None
    translator: str | Path | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where captions are written, and in what form.

    Attributes:
        out: A .jsonl, .csv, .xlsx or .json file, or a .vtt file for the scenes of one clip. Images that an earlier run
            wrote to it are skipped. For shards, also a directory, which receives copies with the captions added.
        fill: Write `out` as a copy of the input table, with captions in this column's empty cells and draft cells.
        write: txt or xmp writes a sidecar file per image, embed writes into the image, and lightroom writes a sidecar
            for RAW files and embeds otherwise. alt fills the missing alt text of HTML and Markdown files. Human
            captions are kept.
        dry_run: With `write` alt, modify no file, and report the changes as a diff.
        overwrite: Replace `out` instead of resuming it. With `write`, also replace human captions.
        template: A template such as "{Title}: {caption}", with fields from the table, the path or the image's metadata.
        max_chars: Truncate longer captions at the end of a phrase.
        min_confidence: Hold back captions whose confidence is below this value, from 0 to 1.
    """

    out: str | Path | None = None
    fill: str | None = None
    write: str | None = None
    dry_run: bool = False
    overwrite: bool = False
    template: str | None = None
    max_chars: int | None = None
    min_confidence: float = 0.0


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Where models run.

    Attributes:
        device: cpu, cuda, cuda:N or mps. By default a GPU if there is one.
        batch_size: The number of images or texts in one forward pass. The default depends on the model and device.
    """

    device: str | None = None
    batch_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class EndpointOptions:
    """The OpenAI-compatible server that runs a model named openai:NAME.

    Attributes:
        base_url: The address of the server for a model named openai:NAME, such as http://localhost:11434/v1. Images
            are sent there. An API key is read from CUTLINE_API_KEY.
        concurrency: The number of simultaneous requests to that server. By default 4.
    """

    base_url: str | None = None
    concurrency: int | None = None


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(RuntimeOptions, EndpointOptions):
    """Where a caption model runs, and what it may import.

    Attributes:
        ray: Distribute work with Ray. True uses this machine or an initialized Ray; a string is a cluster address.
        trust_code: Allow the model to import the plug-in classes that it names.
    """

    ray: bool | str = False
    trust_code: bool = False
