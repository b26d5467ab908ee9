"""`CaptionBackend`: images and prompts to candidate texts. This module imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from cutline.errors import CutlineError, format_parameter
from cutline.generation.config import Candidate, DecodingConfig, Prompt, Verdict
from cutline.generation.rescoring.config import RescoringConfig
from cutline.media.decoding.blank import Color
from cutline.media.images import ImageSource, PictureError
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.memory import BatchSplitter

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from cutline.generation.captioner import Captioner
    from cutline.generation.rescoring.objects import ObjectRescorer
    from cutline.runtime.model_directory import ModelDirectory
    from cutline.text.translation.translator import Translator
    from cutline.vision.regions import RegionEncoder
    from cutline.vision.store import ImageFeatures

_PROMPT_BUCKET_CHARACTERS = 200  # Prompts are padded to the longest of a batch, so a much longer one gets its own.


class CaptionRequest(NamedTuple):
    image: ImageSource
    prompt: str | None = None
    """None requests the backend's default caption."""
    prompt_set: tuple[Prompt, ...] = ()
    """For a backend that `supports_prompt_sets`: replaces `prompt`, and requests one candidate for each entry."""


@dataclass(frozen=True)
class GenerationConfig:
    """The settings that all requests of one `generate` call share."""

    decoding: DecodingConfig
    batch_size: int
    objects: ObjectRescorer | None = None
    """The rescorer that acts during the search. It is set only for a backend that has a `search_tokenizer`."""
    single_sentence: bool = False
    """Whether a reply to a prompt set ends with its first sentence."""
    max_tiles: int = 1
    """The number of tiles into which an image with a prompt set may be split."""


@dataclass(frozen=True)
class BackendResult:
    """A backend's output for one request."""

    content_key: str
    """A hash of the image's content."""
    candidates: Sequence[Candidate] = ()
    """Distinct texts, best first."""
    features: ImageFeatures | None = None
    """The output of the backend's image encoder, if it is accessible. Rescorers receive it."""
    familiarity: float = 1.0
    """From 0 to 1: the similarity of the image to the training images. It scales the confidence."""
    solid_color: Color | None = None
    """The only color of a blank image, which has no candidates because every model invents content for it."""
    rejection_reason: str | None = None
    """Why no candidate is left, if the model generated only unusable ones."""
    verdict: Verdict | None = None
    """The verifier's result for the first candidate. A backend does not set it."""


class CaptionBackend(ABC):
    """A source of candidate captions. Rescoring, confidence, templates and output are applied to all backends alike.

    A subclass sets `fingerprint` and implements `generate`. Every other member has a default.
    """

    fingerprint: str
    """Changes whenever the weights change. Stored captions and cached drafts are keyed by it."""
    decoding = DecodingConfig()
    """The default decoding settings."""
    rescoring = RescoringConfig()
    """The default rescorers."""
    doubtful_threshold = 0.0
    """The confidence below which a caption is marked as doubtful."""
    training: Mapping[str, Any] = {}
    """The metadata of the training run, for a model that Cutline trained."""
    image_splits: Mapping[str, str] = {}
    """The split of each image that training used, by content key."""
    concurrency = 1
    """The number of requests that one `generate` call needs in order to keep a remote model busy."""
    search_tokenizer: Tokenizer | None = None
    """Optional capability: with a tokenizer, `generate` must apply `GenerationConfig.objects` during its search."""
    translator: Translator | None = None
    """Optional capability: the model's own translator, which rewrites the selected English captions."""
    follows_instructions = False
    """Optional capability: a preset's `instructions` can be given as the prompt."""
    supports_prompt_sets: ClassVar[bool] = False
    """Optional capability: `generate` reads `CaptionRequest.prompt_set`, which holds a preset's `prompts`."""
    has_own_style: ClassVar[bool] = False
    """Whether the model was trained on its user's captions, so that no preset applies."""
    supports_adapters: ClassVar[bool] = False
    """Optional capability: the recipe `adapt` can train LoRA adapters for this backend's models."""
    supports_workers: ClassVar[bool] = True
    """If False, `generate` runs in the calling process even with Ray."""

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        """`name` is the model name without its scheme. `trust_code` permits importing the classes that it names."""
        self.name, self.runtime, self.trust_code = name, runtime, trust_code

    def apply_stored_settings(
        self, model_directory: ModelDirectory, decoding: DecodingConfig, rescoring: RescoringConfig
    ) -> None:
        """Take the defaults and the training record of a model that Cutline trained."""
        self.fingerprint, self.decoding, self.rescoring = model_directory.fingerprint, decoding, rescoring
        self.training, self.image_splits = model_directory.training, model_directory.image_splits
        self.doubtful_threshold = model_directory.training.get("doubtful_below", 0.0)

    @abstractmethod
    def generate(
        self, requests: Sequence[CaptionRequest], config: GenerationConfig
    ) -> Generator[BackendResult | PictureError]:
        """Yield one result per request, in order, as soon as it is ready. A request that fails yields its error."""

    def resolve_decoding(self, prompt: str | None, decoding: DecodingConfig) -> DecodingConfig:
        """Return the settings that `generate` applies to `prompt`. Raise `CutlineError` if `prompt` is invalid."""
        return decoding

    def get_batch_size(self, prompt: str | None, decoding: DecodingConfig) -> int:
        """Return the default number of images per batch."""
        return 8

    def warm_up(self, image: ImageSource) -> None:  # noqa: B027 (optional hook)
        """Load everything that would otherwise delay the first request, using `image` as a sample input."""

    def get_attribution_parts(self) -> tuple[RegionEncoder, Captioner]:
        """Optional capability: return the encoder and the decoder from which `explain` computes its maps."""
        raise CutlineError(
            f"{self.name} runs through its own generate, so it has no map. "
            f"Explain its caption with another model, by passing it as {format_parameter('text')}."
        )


class ModelInput(Protocol):
    """One preprocessed image."""

    @property
    def key(self) -> str: ...

    @property
    def solid_color(self) -> Color | None: ...


class BatchedBackend[Input: ModelInput](CaptionBackend):
    """A backend whose model processes a batch of images at once."""

    mixes_prompts = False
    """Optional capability: the requests that `generate_batch` receives may have different prompts."""

    @abstractmethod
    def preprocess(self, images: Iterable[ImageSource]) -> Generator[Input | PictureError]:
        """Yield the model's input for each image, in order."""

    @abstractmethod
    def generate_batch(
        self, requests: Sequence[CaptionRequest], inputs: Sequence[Input], config: GenerationConfig
    ) -> list[BackendResult]:
        """Return one result per image. After a `PictureError`, each image is retried alone."""

    def generate(
        self, requests: Sequence[CaptionRequest], config: GenerationConfig
    ) -> Generator[BackendResult | PictureError]:
        splitter = BatchSplitter()
        with closing(self.preprocess(request.image for request in requests)) as inputs:
            for batch in batched(zip(requests, inputs, strict=True), config.batch_size, strict=False):
                yield from self._generate_by_group(batch, config, splitter)

    def warm_up(self, image: ImageSource) -> None:
        list(self.preprocess([image]))

    def get_group_key(self, request: CaptionRequest, config: GenerationConfig) -> Hashable:
        """Requests with equal keys are passed to `generate_batch` together."""
        if request.prompt is None or not self.mixes_prompts:
            return request.prompt
        return "prompt length", (len(request.prompt) // _PROMPT_BUCKET_CHARACTERS).bit_length()

    def _generate_by_group(
        self,
        batch: Sequence[tuple[CaptionRequest, Input | PictureError]],
        config: GenerationConfig,
        splitter: BatchSplitter,
    ) -> Generator[BackendResult | PictureError]:
        def generate_pairs(pairs: Sequence[tuple[CaptionRequest, Input]]) -> list[BackendResult]:
            return self.generate_batch([pair[0] for pair in pairs], [pair[1] for pair in pairs], config)

        @cache
        def validate_prompt(prompt: str | None) -> PictureError | None:
            try:
                self.resolve_decoding(prompt, config.decoding)
            except CutlineError as error:  # The values of an image's fields can make its prompt too long.
                return PictureError(str(error))
            return None

        results: dict[int, BackendResult | PictureError] = {}
        groups: dict[Hashable, dict[int, tuple[CaptionRequest, Input]]] = {}
        group_by_index = {}
        for index, (request, model_input) in enumerate(batch):
            if isinstance(model_input, PictureError):
                results[index] = model_input
            elif model_input.solid_color:
                results[index] = BackendResult(model_input.key, solid_color=model_input.solid_color)
            elif error := validate_prompt(request.prompt):
                results[index] = error
            else:
                group_by_index[index] = groups.setdefault(self.get_group_key(request, config), {})
                group_by_index[index][index] = request, model_input
        for index in range(len(batch)):
            if index not in results:
                group = group_by_index[index]
                group_results = splitter.map_batch(partial(isolate_failures, generate_pairs), list(group.values()))
                results.update(zip(group, group_results, strict=True))
            yield results[index]


def isolate_failures[T, R](process: Callable[[Sequence[T]], Iterable[R]], batch: Sequence[T]) -> list[R | PictureError]:
    """Return `process(batch)`. If it raises `PictureError`, process each item alone, so that only bad items fail."""
    try:
        return list(process(batch))
    except PictureError as error:
        if len(batch) == 1:
            return [error]
    return [isolate_failures(process, [item])[0] for item in batch]
