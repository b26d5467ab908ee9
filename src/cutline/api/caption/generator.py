"""From a backend's candidates to captions: decoding settings, rescoring and confidence, in process or on Ray."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from math import exp
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from cutline.api.caption.copies import generate_once_per_image
from cutline.api.caption.language import CaptionLanguage, validate_model_language
from cutline.api.caption.preset import CaptionTask, PresetRunner
from cutline.api.caption.template import CaptionTemplate
from cutline.api.keyword_arguments import select_options
from cutline.api.options import GenerationOptions
from cutline.backends.base import BackendResult, CaptionRequest, GenerationConfig, isolate_failures
from cutline.backends.degeneration import reject_degenerate_candidates
from cutline.backends.registry import resolve_model
from cutline.configs import parse_config
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.generation.config import UNKNOWN_CONFIDENCE, DecodingConfig
from cutline.generation.presets import Preset, PresetName, load_preset, validate_max_words
from cutline.generation.rescoring.base import Candidates
from cutline.generation.rescoring.config import SEARCH_TIME_RESCORERS, RescoringConfig
from cutline.generation.verification import Verifier
from cutline.media.decoding.blank import describe_solid_color
from cutline.media.failures import batch_results
from cutline.media.images import ImageSource, PictureError
from cutline.outputs.result import Caption
from cutline.progress import track_progress
from cutline.runtime.config import RuntimeConfig, detect_runtime, validate_runtime_options
from cutline.runtime.endpoint import Endpoint
from cutline.runtime.executor import IN_PROCESS, BatchJob, Executor
from cutline.storage.cache import compute_cache_key
from cutline.text.sentences import truncate_words
from cutline.vision.distributed import map_images, resolve_model_path

if TYPE_CHECKING:
    from cutline.generation.rescoring.selection import RescorerEnsemble

FAMILIARITY_THRESHOLD = 0.5
_MIN_PROMPT_SET_SEQUENCES = 6  # The memory of a prompt set, as the number of ordinary beams that need as much.
_DEFAULT_OPTIONS = GenerationOptions()


class CaptionModel:
    """A loaded backend and its rescorers. The public `Model` adds the method `caption`."""

    def __init__(
        self,
        name: str,
        runtime: RuntimeConfig,
        trust_code: bool = False,
        preset: PresetName = None,
        language: str | None = None,
    ) -> None:
        """`preset` applies whenever `create_generator` is given none. `language` is only validated, before loading."""
        self.name, self.runtime, self.resolved, self.preset = name, runtime, resolve_model(name), load_preset(preset)
        if language is not None:
            validate_model_language(self.resolved.name, self.resolved.read_training_record(), language)
        self.backend = self.resolved.load_backend(runtime, trust_code)
        self._cached_rescorers: tuple[RescoringConfig, RescorerEnsemble] | None = None
        self._verifiers: dict[str, Verifier] = {}

    @classmethod
    def load(
        cls,
        model: str | Path | Self | None,
        runtime: RuntimeConfig,
        trust_code: bool = False,
        preset: PresetName = None,
        language: str | None = None,
    ) -> Self:
        """Return `model` if it is loaded already. None selects the preset's model."""
        if isinstance(model, CaptionModel):
            return model
        preset = load_preset(preset)
        return cls(preset.model if model is None else os.fspath(model), runtime, trust_code, preset, language)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    @property
    def training(self) -> Mapping[str, Any]:
        """Metadata of the model's training run, with its `validation` scores. Empty for a pretrained model."""
        return self.backend.training

    def create_generator(
        self,
        options: GenerationOptions = _DEFAULT_OPTIONS,
        batch_size: int | None = None,
        template: CaptionTemplate | None = None,
    ) -> CaptionGenerator:
        """Validate `options` and apply them to the model's default settings. `template` supplies the prompts."""
        # With one prompt per image, the first determines the settings.
        prompt = next(iter(template.get_prompts()), None) if template else cast(str | None, options.prompt)
        options = replace(select_options(options, GenerationOptions), prompt=prompt)
        if prompt is not None and not prompt.strip():
            raise CutlineError("The prompt is empty. Omit it for an ordinary caption.")
        rescoring, settings = self.backend.rescoring.apply_overrides(options.rescore), asdict(self.backend.decoding)
        if options.temperature:
            settings["beam"] = 1
        if rescoring.n_best_rescorer_names:
            settings["beam"] = max(settings["beam"], rescoring.beam)
        settings |= {key: value for key in settings if (value := getattr(options, key, None)) is not None}
        decoding = parse_config(DecodingConfig, settings, "Decoding")
        if decoding.beam == 1 and rescoring.n_best_rescorer_names:
            if options.rescore is not None:
                beam, rescorer = format_parameter("beam", 1), rescoring.n_best_rescorer_names[0]
                raise CutlineError(f"{beam} leaves {rescorer} nothing to choose from. Raise it.")
            rescoring = replace(rescoring, use=tuple(set(rescoring.use) - set(rescoring.n_best_rescorer_names)))
        default_batch_size = self.backend.get_batch_size(prompt, self.backend.resolve_decoding(prompt, decoding))
        validate_max_words(options.max_words)
        has_ordinary_captions = prompt is None or bool(template and isinstance(template.prompt, Mapping))
        runner = self._create_preset_runner(options) if has_ordinary_captions else None
        if runner and runner.uses_prompt_sets:
            decoding = runner.resolve_decoding(decoding)
            sequence_count = max(decoding.beam, _MIN_PROMPT_SET_SEQUENCES)
            default_batch_size = self.backend.get_batch_size(prompt, replace(decoding, beam=sequence_count))
        batch_size = batch_size or self.runtime.batch_size or default_batch_size
        language = CaptionLanguage.from_options(options.language, options.translator, self.backend)
        rescorers = self._load_rescorers(rescoring)
        return CaptionGenerator(self, options, prompt, template, decoding, batch_size, rescorers, language, runner)

    def _create_preset_runner(self, options: GenerationOptions) -> PresetRunner | None:
        """Return None if the backend's own captions are used as they are."""
        if self.backend.has_own_style:
            if options.preset is not None:
                raise CutlineError(
                    f"{self.name} generates captions in its trained style, so {format_parameter('preset')} does not "
                    "apply. Omit it, or use a pretrained model."
                )
            return None
        preset = self.preset if options.preset is None else load_preset(options.preset)
        if replace(preset, model="") == Preset(model="", verifier=""):
            return None
        verifier = None
        if preset.verifier and options.rescore is None:
            if preset.verifier not in self._verifiers:
                self._verifiers[preset.verifier] = Verifier(preset.verifier, self.runtime)
            verifier = self._verifiers[preset.verifier]
        preset = replace(preset, max_words=options.max_words or preset.max_words)
        return PresetRunner(preset, self.backend, verifier, bool(options.beam or options.temperature or not verifier))

    def _load_rescorers(self, config: RescoringConfig) -> RescorerEnsemble | None:
        if not config.use:
            return None
        if not self.backend.search_tokenizer and (unsupported := set(config.use) & set(SEARCH_TIME_RESCORERS)):
            raise CutlineError(
                f"The rescorer {unsupported.pop()} acts during Cutline's own search, which {self.name} does not use. "
                f"Give {format_parameter('rescore')} a rescorer of finished captions, such as match."
            )
        if not (self._cached_rescorers and self._cached_rescorers[0] == config):
            from cutline.generation.rescoring.registry import load_rescorers

            self._cached_rescorers = config, load_rescorers(config, self.backend.search_tokenizer, self.runtime)
        return self._cached_rescorers[1]


def resolve_runtime(
    model: object, device: str | None, batch_size: int | None, endpoint: Endpoint | None = None
) -> RuntimeConfig:
    """Like `detect_runtime`, except that a `model` that is already loaded keeps its device and its endpoint."""
    if endpoint:  # Detecting a GPU imports torch, and a local server usually fills the GPU's memory.
        return replace(detect_runtime(device or "cpu", batch_size), endpoint=endpoint)
    if not isinstance(model, CaptionModel):
        return detect_runtime(device, batch_size)
    validate_runtime_options(device, batch_size)
    if device is not None and str(device) not in (model.runtime.device, model.runtime.device_type):
        raise CutlineError(f"{model!r} is loaded on {model.runtime.device}. Pass device={str(device)!r} to load.")
    return replace(model.runtime, batch_size=batch_size or model.runtime.batch_size)


@dataclass(frozen=True)
class CaptionGenerator:
    """A model with validated generation options."""

    model: CaptionModel
    options: GenerationOptions
    prompt: str | None
    template: CaptionTemplate | None
    """Fills each sample's fields into its prompt. Without it, all samples get `prompt` as it is."""
    decoding: DecodingConfig
    batch_size: int
    rescorers: RescorerEnsemble | None
    language: CaptionLanguage | None
    """Applied in the driver's process, and not on a Ray worker."""
    runner: PresetRunner | None
    requires_confidence: bool = False
    """Whether the caller filters by confidence, so that a caption without a log-probability is a fatal error."""

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the prompt that determines the captions. Stored outputs are keyed by these entries."""
        backend = self.model.backend
        decoding = backend.resolve_decoding(self.prompt, self.decoding)
        return {
            "model": backend.fingerprint,
            **asdict(decoding),
            "rescoring": self.rescorers and self.rescorers.settings,
            **(self.runner.settings if self.runner else {}),
            **({"max_words": self.options.max_words} if self.options.max_words else {}),
            **(self.language.settings if self.language else {}),
        }

    @property
    def reuses_results(self) -> bool:
        """Whether copies of an image share a caption. They cannot with a user's rescorer, which receives the path."""
        return not self.model.backend.rescoring.apply_overrides(self.options.rescore).plugin_names

    def generate_captions(self, samples: Sequence[Sample]) -> list[Caption]:
        return list(chain.from_iterable(self.generate_batches(samples)))

    def generate_batches(self, samples: Sequence[Sample], executor: Executor = IN_PROCESS) -> Generator[list[Caption]]:
        """Yield the captions in order. A prompt that renders as empty requests an ordinary caption."""
        # Prompts are rendered here because a Ray worker cannot read the sidecars.
        prompts = list(map(self.template.render_prompt, samples)) if self.template else [self.prompt] * len(samples)
        items = [
            (sample.image, self._create_task(sample, prompt)) for sample, prompt in zip(samples, prompts, strict=True)
        ]
        (scheme, name, _), trust_code = self.model.resolved, self.model.backend.trust_code
        load_model = partial(
            _load_on_worker,
            scheme,
            resolve_model_path(name),
            trust_code,
            replace(self.options, language=None, translator=None, preset=None),
            self.runner.preset if self.runner else Preset(verifier=""),
            self.batch_size,
            compute_cache_key(replace(self, language=None).settings),
        )
        job = BatchJob(CaptionGenerator.generate_results, self, load_model, self.model.runtime, self.batch_size)
        generate = partial(map_images, executor if self.model.backend.supports_workers else IN_PROCESS, job)
        results = (
            generate_once_per_image(items, generate, self.generate_results) if self.reuses_results else generate(items)
        )
        with track_progress("Captioning", len(samples)) as advance, closing(results):
            captions = map(self._create_caption, samples, _report_progress(results, advance), strict=True)
            for batch in batch_results(zip(samples, prompts, captions, strict=True), self.batch_size):
                rows = self.language.localize_captions(batch) if self.language else [row for *_, row in batch]
                yield list(map(self._limit_words, rows))

    def generate_results(
        self, items: Sequence[tuple[ImageSource, CaptionTask]]
    ) -> Generator[BackendResult | PictureError]:
        """Yield the backend's results without their features, each with the selected candidate first."""
        if self.runner:
            return self.runner.generate_results(items, self._generate_candidates, self.batch_size)
        return self._generate_candidates([CaptionRequest(image, task.prompt) for image, task in items])

    def _create_task(self, sample: Sample, prompt: str | None) -> CaptionTask:
        task = self.runner.create_task(sample) if self.runner and not prompt else CaptionTask(prompt or None)
        if self.language and self.language.default_prompt:  # The preset's checks understand only English.
            return CaptionTask(self.language.localize_prompt(task.prompt))
        return task

    def _limit_words(self, row: Caption) -> Caption:
        if not (max_words := self.options.max_words):
            return row
        caption, *others = dict.fromkeys(truncate_words(text, max_words) for text in (row.caption, *row.alternatives))
        return replace(row, caption=caption, alternatives=tuple(others))

    def _generate_candidates(self, requests: Sequence[CaptionRequest]) -> Generator[BackendResult | PictureError]:
        config = GenerationConfig(self.decoding, self.batch_size, self.rescorers.objects if self.rescorers else None)
        if preset := self.runner and self.runner.preset:
            config = replace(config, single_sentence=not preset.paragraph, max_tiles=preset.max_tiles)
        with closing(self.model.backend.generate(requests, config)) as results:
            reject = partial(reject_degenerate_candidates, accepts_prompt=not self.model.backend.has_own_style)
            pairs = zip((request.image for request in requests), map(reject, results), strict=True)
            for batch in batch_results(pairs, self.batch_size if self.rescorers else 1):
                yield from isolate_failures(self._rescore, batch)

    def _rescore(
        self, batch: Sequence[tuple[ImageSource, BackendResult | PictureError]]
    ) -> Iterator[BackendResult | PictureError]:
        best_indices: dict[int, int] = {}
        if self.rescorers and self.rescorers.weighted_rescorers:
            candidates_by_index = {
                index: Candidates.from_n_best(image, result.content_key, result.features, result.candidates)
                for index, (image, result) in enumerate(batch)
                if isinstance(result, BackendResult) and len(result.candidates) > 1
            }
            best_indices = dict(
                zip(candidates_by_index, self.rescorers.select_best(list(candidates_by_index.values())), strict=True)
            )
        for index, (_, result) in enumerate(batch):
            if isinstance(result, BackendResult):
                candidates = list(result.candidates)
                if index in best_indices:
                    candidates.insert(0, candidates.pop(best_indices[index]))
                result = replace(result, candidates=candidates, features=None)
            yield result

    def _create_caption(self, sample: Sample, result: BackendResult | PictureError) -> Caption:
        if isinstance(result, PictureError):
            return Caption(sample.name, "", 0.0, sample.id, str(result))
        if result.solid_color:
            text = describe_solid_color(result.solid_color)
            return Caption(sample.name, text, 0.0, sample.id, doubt="blank", image_key=result.content_key)
        if not (result.candidates and (best := result.candidates[0]).text):
            error = result.rejection_reason or "the model wrote nothing"
            return Caption(sample.name, "", 0.0, sample.id, error, image_key=result.content_key)
        if best.log_probability is None and not result.verdict and self.requires_confidence:
            raise CutlineError(
                f"{format_parameter('min_confidence')} needs log-probabilities, but {self.model.name} returned none "
                f"for {sample.name}. Omit it."
            )
        confidence = UNKNOWN_CONFIDENCE if best.log_probability is None else exp(best.log_probability)
        confidence *= result.familiarity
        doubt = "doubtful" if confidence < self.model.backend.doubtful_threshold else None
        doubtful_phrase = None
        if verdict := result.verdict:
            confidence, doubt = verdict.confidence, "doubtful" if verdict.is_doubtful else None
            doubtful_phrase = verdict.weakest_phrase if verdict.is_doubtful else None
        return Caption(
            sample.name,
            best.text,
            confidence,
            sample.id,
            doubt="unfamiliar" if result.familiarity < FAMILIARITY_THRESHOLD else doubt,
            doubtful_phrase=doubtful_phrase,
            alternatives=tuple(candidate.text for candidate in result.candidates[1:]),
            image_key=result.content_key,
        )


def _report_progress[T](items: Iterable[T], advance: Callable[[int], None]) -> Iterator[T]:
    for item in items:
        advance(1)
        yield item


def _load_on_worker(
    scheme: str,
    name: str | Path,
    trust_code: bool,
    options: GenerationOptions,
    preset: Preset,
    batch_size: int,
    settings_hash: str,
    runtime: RuntimeConfig,
) -> CaptionGenerator:
    # With one prompt per image, the preset applies to the images that have none.
    template = CaptionTemplate({"": cast(str, options.prompt)}) if options.prompt else None
    model = CaptionModel(f"{scheme}:{name}", runtime, trust_code, preset)
    generator = model.create_generator(options, batch_size, template)
    if compute_cache_key(replace(generator, language=None).settings) != settings_hash:
        raise CutlineError(f"{name} or a rescorer has another revision on the worker than on the driver.")
    return generator
