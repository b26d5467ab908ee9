"""The public `train` function."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

import cutline
from cutline.api.caption.language import UNDETERMINED_LANGUAGE
from cutline.api.inputs import get_source_names, keep_human_captions, report_failed_inputs
from cutline.api.keyword_arguments import expand_arguments, get_keywords, select_options
from cutline.api.model import Model
from cutline.api.options import ExecutionOptions, GenerationOptions
from cutline.api.split_leaks import warn_about_training_copies
from cutline.api.train.comparison import evaluate_predictions
from cutline.api.train.examples import (
    Teacher,
    create_examples,
    create_held_out_examples,
    find_unlabeled_samples,
    prepare_examples,
    select_pseudo_label_examples,
    validate_splits,
)
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, expand_sources, read_dataset
from cutline.datasets.sample import Sample
from cutline.datasets.splits import assign_splits
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.outputs.resume import translate_os_errors
from cutline.progress import log_info
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.config import RuntimeConfig, detect_runtime
from cutline.runtime.endpoint import resolve_endpoint
from cutline.runtime.model_directory import CAPTION_TASKS, CHECKPOINT_FILENAME, ModelDirectory
from cutline.storage.cache import compute_cache_key
from cutline.storage.paths import parse_user_path
from cutline.text.languages import ENGLISH, Language, detect_language, is_english, resolve_language
from cutline.training.auto_recipe import choose_recipe
from cutline.training.checkpoint import TrainerState
from cutline.training.distributed import get_current_group, init_distributed
from cutline.training.job import Example, TrainingJob
from cutline.training.loop import fit
from cutline.training.model_card import render_curves, render_model_card
from cutline.training.recipe import load_job, load_recipe
from cutline.training.run_directory import lock_run_directory
from cutline.training.selection import select_samples


@dataclass(frozen=True)
class Trained:
    """A trained model that does not caption, such as a detector. `name` is its directory."""

    name: str
    training: Mapping[str, Any]
    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class TrainArguments(ExecutionOptions, DataOptions):
    """The parameters of `train`.

    Attributes:
        data: An annotation file, or a directory of images with their texts.
        out: The model directory to write.
        recipe: The name of a built-in recipe, or a .toml file. `auto` chooses one from the captions.
        set: Overrides for the recipe's settings, such as `{"training.epochs": 4}`.
        limit: The maximum number of labeled images, including the validation images.
        teacher: A model that captions the unlabeled images and, with `limit`, the rest of `train`.
        teacher_prompt: The prompt for the teacher, instead of its default caption prompt.
        language: The language of the captions, as a code such as de. The teacher's captions are written in it.
        translator: The model that translates the teacher's captions, or that the recipe `translator` fine-tunes.
        seed: Seeds the initial weights, the order of the images and the `limit` sample. It does not change the splits.
        overwrite: Replace the model in `out` when the new model is ready.
    """

    data: Source | Iterable[Source]
    out: str | Path
    _: KW_ONLY
    recipe: str | Path = "auto"
    set: Mapping[str, object] | None = None
    limit: int | None = None
    teacher: str | Path | Model | None = None
    teacher_prompt: str | None = None
    language: str | None = None
    translator: str | Path | None = None
    seed: int = 0
    overwrite: bool = False


@expand_arguments(TrainArguments)
def train(args: TrainArguments) -> Model | Trained:
    """Train a model, save it in the directory `out` and return it. Repeating the call resumes an interrupted run.

    Under `torchrun` or `accelerate launch`, every process must make this call, and each call returns the model.
    `batch_size` also sets the recipe's `training.batch`. `ray` distributes the encoding and the teacher's captions.
    """
    recipe = args.recipe
    if not 0 <= args.seed < 2**32:
        raise CutlineError(f"{format_parameter('seed')} must be from 0 to 4294967295.")
    if args.teacher_prompt is not None and not args.teacher:
        raise CutlineError(f"{format_parameter('teacher_prompt')} needs a {format_parameter('teacher')}.")
    language, recipe_message = resolve_language(args.language), ""
    sources, directory, settings = expand_sources(args.data), parse_user_path(args.out), dict(args.set or {})
    endpoint = resolve_endpoint([args.teacher], args.base_url, args.concurrency)
    runtime = detect_runtime(args.device, args.batch_size)
    if runtime.batch_size and settings.setdefault("training.batch", runtime.batch_size) != runtime.batch_size:
        raise CutlineError(f"{format_parameter('batch_size')} and training.batch differ. Set only one of them.")
    options, errors = select_options(args, DataOptions), dict[str, str]()
    columns = {key: value for key, value in get_keywords(options).items() if key.endswith("_column")}
    with init_distributed(runtime) as group:
        if args.ray and group.world_size > 1:
            raise CutlineError(f"A launcher's processes already shard the encoding. Omit {format_parameter('ray')}.")
        with group.main_process_first():
            needs_captions = recipe == "auto" or load_recipe(recipe, settings)[1].task == "translator"
            job = None if needs_captions else load_job(recipe, settings, runtime)
            dataset = keep_human_captions(job.read_dataset(sources, options) if job else read_dataset(sources, options))
            samples = assign_splits(dataset.samples)
            if job is None:
                recipe, job, recipe_message = _load_job_for_captions(samples, settings, args, runtime)
        translator = args.translator
        if job.target_language:
            language, translator = job.target_language, job.base.name
        elif translator and not language:
            language = _detect_caption_language(samples)
        language_options = GenerationOptions(language=str(language) if language else None, translator=translator)
        if args.teacher and job.recipe.task not in CAPTION_TASKS:
            raise CutlineError(
                f"{format_parameter('teacher')} writes captions, but the recipe {recipe} trains no caption model."
            )
        selected_samples = select_samples(samples, args.limit, args.seed, job.max_validation_images)
        inputs_key = compute_cache_key(asdict(job.recipe), args.seed, [sample.name for sample in selected_samples])
        if len({*group.all_gather(inputs_key)}) > 1:
            raise CutlineError("The processes have different data or settings. Pass the same arguments to each.")
        examples = create_examples(selected_samples, errors)
        validate_splits(examples, errors)
        labels = [(example.key, example.sample.texts, example.sample.split) for example in examples]
        fingerprint = compute_cache_key(job.fingerprint, args.seed, labels)
        if not language and job.recipe.task in CAPTION_TASKS:
            language = ENGLISH if is_english(example.sample.texts[0] for example in examples[:1000]) else None
        teacher, pseudo_labeled, held_out = None, [], []
        if args.teacher:
            teacher_model = Model.load(
                args.teacher, replace(runtime, endpoint=endpoint), args.trust_code, language=language_options.language
            )
            if not (language or args.teacher_prompt or teacher_model.training):
                raise CutlineError(
                    "The captions do not appear to be in English, in which the teacher would write. "
                    f"Pass their language code as {format_parameter('language')}."
                )
            teacher = Teacher(teacher_model, replace(language_options, prompt=args.teacher_prompt))
            held_out = create_held_out_examples(samples, selected_samples)
            pseudo_labeled = select_pseudo_label_examples(samples, selected_samples, [*examples, *held_out], errors)
            fingerprint = compute_cache_key(fingerprint, teacher.fingerprint, [e.key for e in pseudo_labeled])
        elif unlabeled_count := sum(not sample.texts for sample in samples):
            log_info(f"{unlabeled_count:,} of {len(samples):,} images have no caption and are skipped.")

        initial_state = TrainerState(fingerprint, asdict(job.recipe))
        run_lock = lock_run_directory(directory, initial_state, job.recipe_class, args.overwrite)
        with run_lock as state, job.pin_features([*examples, *pseudo_labeled]):
            if state:
                if recipe_message:
                    log_info(recipe_message)
                # If all splits are generated, `assign_splits` has kept the copies together.
                if group.is_main_process and any(sample.split for sample in dataset.samples):
                    warn_about_training_copies(samples, {e.sample.name: e.key for e in (*examples, *held_out)})
                record: dict[str, Any] = {"run": fingerprint, "data": get_source_names(sources), "columns": columns}
                record["recipe"] = Path(recipe).name
                if job.recipe.task in CAPTION_TASKS:
                    record["language"] = str(language or UNDETERMINED_LANGUAGE)
                with open_executor(args.ray, args.device) as executor:
                    examples = prepare_examples(job, examples, errors, executor)
                    validate_splits(examples, errors)
                    if teacher:
                        teacher.select_rescoring(job, examples)
                        pseudo_labeled = teacher.generate_pseudo_labels(job, pseudo_labeled, errors, executor)
                        pseudo_labeled = prepare_examples(job, pseudo_labeled, errors, executor)
                        record |= {"teacher": Path(teacher.model.name).name, "taught_pictures": len(pseudo_labeled)}
                    examples = [*examples, *pseudo_labeled]
                    if job.source_model:
                        captioner = Teacher(Model.load(job.source_model, runtime), GenerationOptions())
                        examples = captioner.add_source_texts(examples, errors, executor)
                        validate_splits([example for example in examples if not example.is_pseudo_labeled], errors)
                        del captioner  # Frees its memory for training.
                with translate_os_errors(directory), torch.random.fork_rng(devices=[]):
                    _train_and_save(job, examples, args.seed, directory, state, record, language_options)
            else:
                log_info(
                    f"{directory} already contains this model. Pass {format_parameter('overwrite', True)} to retrain."
                )
                used_keys = ModelDirectory.open(directory).image_splits
                errors |= {e.sample.name: "could not be read in training" for e in examples if e.key not in used_keys}
    problems = report_failed_inputs(dataset, errors)
    if job.recipe.task in CAPTION_TASKS:
        model = Model(str(directory), runtime, trust_code=True)  # The caller's recipe has already run its plug-ins.
        model.problems = tuple(problems)
        return model
    return Trained(str(directory), ModelDirectory.open(directory).training, problems)


def _load_job_for_captions(
    samples: Sequence[Sample], settings: Mapping[str, object], args: TrainArguments, runtime: RuntimeConfig
) -> tuple[str | Path, TrainingJob, str]:
    """Resolve the recipe `auto`, and a translator's language. Return the recipe, its job, and the reason for `auto`."""
    recipe, message = args.recipe, ""
    if recipe == "auto":
        selected_samples = select_samples(samples, args.limit, args.seed)
        image_captions = [sample.texts for sample in selected_samples if sample.split == "train"]
        pseudo_label_count = len(find_unlabeled_samples(samples, selected_samples)) if args.teacher else 0
        recipe, message = choose_recipe(image_captions, settings, pseudo_label_count)
        if recipe != "translator":
            return recipe, load_job(recipe, settings, runtime), message
    tag = args.language or load_recipe(recipe, settings)[1].translator.language or _detect_caption_language(samples)
    overrides = {"translator.language": str(tag or "")} | (
        {"translator.model": args.translator} if args.translator else {}
    )
    try:
        return recipe, load_job(recipe, {**settings, **overrides}, runtime), message
    except CutlineError as error:
        has_own_settings = any(key.startswith(("captioner", "translator", "adapter")) for key in settings)
        if args.recipe != "auto" or args.translator or has_own_settings:
            raise
        log_info(
            f"{error}\nRecipe fast, because there is no translator. Free-form captions then need thousands of examples."
        )
        return "fast", load_job("fast", settings, runtime), ""


def _detect_caption_language(samples: Sequence[Sample]) -> Language | None:
    if language := detect_language([sample.texts[0] for sample in samples if sample.texts][:1000]):
        log_info(f"The captions appear to be in {language.name}. If they are not, pass {format_parameter('language')}.")
    return language


def _train_and_save(
    job: TrainingJob,
    examples: Sequence[Example],
    seed: int,
    directory: Path,
    state: TrainerState,
    record: dict[str, Any],
    baseline_options: GenerationOptions,
) -> None:
    train_examples, val_examples = ([e for e in examples if e.sample.split == split] for split in ("train", "val"))
    image_splits = {example.key: str(example.sample.split) for example in (*val_examples, *train_examples)}
    pseudo_labels = [example.sample.texts for example in examples if example.is_pseudo_labeled]
    if state.images_fingerprint != (images_fingerprint := compute_cache_key(image_splits, *pseudo_labels)):
        if state.step:
            subject = (
                "The readable images or the teacher's captions have"
                if pseudo_labels
                else "The set of readable images has"
            )
            log_info(f"{subject} changed since the checkpoint, so training restarts.")
        state = TrainerState(state.run_fingerprint, state.requested_recipe, images_fingerprint)
    torch.manual_seed(seed)
    group, runtime = get_current_group(), job.runtime
    with group.main_process_first():
        task = job.create_task(train_examples, val_examples)
    action = f"Resuming at step {state.step:,}" if state.step else "Training"
    epoch_count = sum(phase.schedule.epochs for phase in task.phases)
    action += f" in {group.world_size} processes" * (group.world_size > 1)
    log_info(
        f"{action}: {epoch_count} epoch{'s' * (epoch_count > 1)} on {len(train_examples):,} images, "
        f"validating on {len(val_examples):,}."
    )
    fit(task, seed, runtime, directory / CHECKPOINT_FILENAME, state)
    if not group.is_main_process:
        return

    result = task.build_result(state)
    human_examples = [example for example in train_examples if not example.is_pseudo_labeled]
    record |= {
        "cutline": cutline.__version__,
        "asked": state.requested_recipe,
        "seed": seed,
        "train_pictures": len(human_examples),
        "train_captions": sum(len(example.sample.texts) for example in human_examples),
        "val_pictures": len(val_examples),
        "kernel": str(runtime),
        "base_licence": job.base.read_license(),
        "best_epoch": state.best_epoch.number,
        "epochs": [asdict(epoch) for epoch in state.epochs],
        "validation": dict(result.validation),
    }
    if result.predictions:
        record |= evaluate_predictions(
            result.predictions, val_examples, job.recipe.comparison, runtime, baseline_options
        )
    recipe = asdict(result.recipe)
    model_directory = ModelDirectory(recipe, record, result.weights, result.tokenizer, image_splits)
    curves = render_curves(state.epochs, state.best_epoch.number, task.score_name)
    model_directory.save(directory, render_model_card(job, recipe, record), curves)
    (directory / CHECKPOINT_FILENAME).unlink()
