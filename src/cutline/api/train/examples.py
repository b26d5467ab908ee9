"""Conversion of samples to training examples: hashing, feature extraction and pseudo-labeling by a teacher model.

Each step drops the images that fail, and records their error messages by sample name in `errors`.
"""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain

import numpy as np

from cutline.api.model import Model
from cutline.api.options import GenerationOptions
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, format_parameter
from cutline.media.failures import map_each_success, track_successes
from cutline.media.images import DECODING_VERSION, PictureError, try_compute_content_key
from cutline.metrics.cider import compute_corpus_cider
from cutline.outputs.result import Caption
from cutline.progress import log_info
from cutline.runtime.executor import Executor
from cutline.storage.cache import compute_cache_key
from cutline.training.distributed import get_current_group
from cutline.training.job import Example, TrainingJob
from cutline.training.tasks.captioning.job import CaptionJob
from cutline.vision.store import ArrayCache

_CACHE_VERSION = 2
_MAX_SELECTION_IMAGES = 100


def create_examples(
    samples: Sequence[Sample], errors: dict[str, str], is_pseudo_labeled: bool = False
) -> list[Example]:
    keys = get_current_group().map_sharded(samples, lambda shard: (try_compute_content_key(s.image) for s in shard))
    examples = []
    for sample, key in zip(samples, keys, strict=True):
        if isinstance(key, PictureError):
            errors[sample.name] = str(key)
        else:
            examples.append(Example(sample, key, is_pseudo_labeled))
    return examples


def prepare_examples(
    job: TrainingJob, examples: Sequence[Example], errors: dict[str, str], executor: Executor
) -> list[Example]:
    def prepare_shard(shard: Sequence[Example]) -> Generator[PictureError | None]:
        # Only failures are sent to the other processes.
        return map_each_success(lambda _: None, job.precompute_features(shard, executor))

    def report_failure(example: Example, error: PictureError) -> None:
        errors[example.sample.name] = str(error)

    results = get_current_group().map_sharded(examples, prepare_shard)
    readable = [example for example, _ in track_successes("Encoding images", examples, results, report_failure)]
    return [example for example in readable if example.sample.name not in errors]


def validate_splits(examples: Sequence[Example], errors: Mapping[str, str]) -> None:
    if {example.sample.split for example in examples} != {"train", "val"}:
        message = (
            "Training needs captioned images in both the train and the val split, and this data has "
            f"{len(examples)} in total. `cutline inspect` shows how it was read and split."
        )
        if errors:
            message += f" {len(errors):,} could not be read; {format_parameter('images')} sets their directory."
            message += "".join(f"\n  {name}: {reason}" for name, reason in list(errors.items())[:3])
        raise CutlineError(message)


def find_unlabeled_samples(samples: Sequence[Sample], selected_samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples without texts and the unselected rest of `train`, except those in a held-out group."""
    selected_names = {sample.name for sample in selected_samples}
    held_out_groups = {sample.group for sample in samples if sample.split in ("val", "test")} - {None}
    return [
        replace(sample, texts=(), split="train")
        for sample in sorted(samples, key=lambda sample: sample.name)
        if (sample.split == "train" or not (sample.split or sample.texts))
        and sample.name not in selected_names
        and sample.group not in held_out_groups
    ]


def create_held_out_examples(samples: Sequence[Sample], selected_samples: Sequence[Sample]) -> list[Example]:
    """Return the readable images of `val` and `test` that are not in `selected_samples`."""
    selected_names = {sample.name for sample in selected_samples}
    return create_examples([s for s in samples if s.split in ("val", "test") and s.name not in selected_names], {})


def select_pseudo_label_examples(
    samples: Sequence[Sample], selected_samples: Sequence[Sample], examples: Sequence[Example], errors: dict[str, str]
) -> list[Example]:
    """Return the distinct unlabeled images that do not duplicate one of `examples`."""
    excluded_keys = {example.key for example in examples}
    unlabeled = create_examples(find_unlabeled_samples(samples, selected_samples), errors, is_pseudo_labeled=True)
    distinct = {example.key: example for example in unlabeled if example.key not in excluded_keys}
    if not distinct:
        raise CutlineError("The teacher has nothing to caption: the data has no unlabeled training images.")
    return list(distinct.values())


class Teacher:
    def __init__(self, model: Model, options: GenerationOptions) -> None:
        self.model, self._options, self._generator = model, options, model.create_generator(options)
        backend = model.backend
        self.fingerprint: list[object] = [backend.fingerprint, asdict(backend.decoding), asdict(backend.rescoring)]
        if options.prompt:
            self.fingerprint.append(options.prompt)
        if self._generator.runner:
            self.fingerprint.append(self._generator.runner.settings)
        if self._generator.language:
            self.fingerprint.append(self._generator.language.settings)

    def select_rescoring(self, job: TrainingJob, examples: Sequence[Example]) -> None:
        """Rescore a trained teacher's hypotheses with `match` if that raises its CIDEr on the validation images.

        `match` uses the student's encoder. It helps with everyday subjects, but not with terms that SigLIP lacks.
        """
        samples = [example.sample for example in examples if example.sample.split == "val"][:_MAX_SELECTION_IMAGES]
        has_text_encoder = isinstance(job, CaptionJob) and job.encoder.grid_encoder.backbone.has_text_encoder
        if not (self.model.training and has_text_encoder and samples[1:]) or self.model.backend.rescoring.use:
            return
        rescore = [f"match.model={job.base.name}", f"match.revision={job.base.revision}"]
        generators = self._generator, self.model.create_generator(replace(self._options, rescore=rescore))
        references = [sample.texts for sample in samples]
        scores = [
            compute_corpus_cider([row.caption for row in generator.generate_captions(samples)], references)
            for generator in generators
        ]
        plain_score, rescored_score = get_current_group().all_gather(scores)[0]
        log_info(
            f"The teacher's validation CIDEr is {plain_score:.1f}, and {rescored_score:.1f} with the rescorer match."
        )
        self._generator = generators[rescored_score > plain_score]

    def generate_pseudo_labels(
        self, job: TrainingJob, examples: Sequence[Example], errors: dict[str, str], executor: Executor
    ) -> list[Example]:
        """A decoder that is trained from scratch also learns from the other candidates of an `adapt` teacher.

        Those are paraphrases of a free-form caption. The other candidates of a formulaic caption would be wrong labels.
        """
        is_adapted = self.model.training.get("asked", {}).get("task") == "adapt"
        max_count = None if is_adapted and isinstance(job, CaptionJob) else 1
        captions = self._load_captions(examples, errors, executor)
        return [
            replace(example, sample=replace(example.sample, texts=tuple(captions[example.key][:max_count])))
            for example in examples
            if example.key in captions
        ]

    def add_source_texts(
        self, examples: Sequence[Example], errors: dict[str, str], executor: Executor
    ) -> list[Example]:
        captions = self._load_captions(examples, errors, executor)
        return [replace(e, source_text=captions[e.key][0]) for e in examples if e.key in captions]

    def _load_captions(
        self, examples: Sequence[Example], errors: dict[str, str], executor: Executor
    ) -> dict[str, list[str]]:
        """Return the candidates by content key, best first. They are cached, so that an interrupted run resumes."""
        cache_key = compute_cache_key(
            self.fingerprint, self._generator.settings, str(self.model.runtime), DECODING_VERSION, _CACHE_VERSION
        )
        cache, group = ArrayCache("taught", cache_key, np.uint8), get_current_group()
        cached = {e.key: json.loads(entry.tobytes()) for e in examples if (entry := cache.get(e.key)) is not None}
        captions = group.all_gather(cached)[0]
        pending = [example for example in examples if example.key not in captions]
        if captions:
            log_info(f"Using the cached captions of {len(captions):,} images from {self.model.name}.")
        if pending:
            log_info(f"Captioning {len(pending):,} images with {self.model.name}.")
        with closing(group.map_sharded(pending, lambda shard: self._generate_captions(shard, executor))) as results:
            for example, result in zip(pending, results, strict=True):
                if result.error:
                    errors[result.image] = result.error
                else:
                    captions[example.key] = [result.caption, *result.alternatives]
                    if group.is_main_process:
                        cache.put(example.key, np.frombuffer(json.dumps(captions[example.key]).encode(), np.uint8))
        return captions

    def _generate_captions(self, examples: Sequence[Example], executor: Executor) -> Generator[Caption]:
        samples = [example.sample for example in examples]
        with closing(self._generator.generate_batches(samples, executor)) as batches:
            yield from chain.from_iterable(batches)
