"""The command `train`."""

from dataclasses import asdict

import cutline
from cutline.cli.options import (
    DATA,
    MODEL_SERVER,
    Data,
    Device,
    Json,
    ModelServer,
    Overwrite,
    Ray,
    Settings,
    parse_ray_option,
    parse_setting,
    print_json,
)


def train(
    data: list[str],
    /,
    *,
    out: str,
    recipe: str = "auto",
    set: Settings = (),
    limit: int | None = None,
    teacher: str | None = None,
    teacher_prompt: str | None = None,
    language: str | None = None,
    translator: str | None = None,
    trust_code: bool = False,
    seed: int = 0,
    overwrite: Overwrite = False,
    ray: Ray = None,
    device: Device = None,
    batch_size: int | None = None,
    json: Json = False,
    model_server: ModelServer = MODEL_SERVER,
    data_options: Data = DATA,
) -> int:
    """Train a model on captioned images.

    Args:
        data: An annotation file, or a directory of images with their captions.
        out: The output model directory. Run the same command again to resume an interrupted run.
        recipe: A built-in recipe, or a .toml file. auto selects adapt, fast, student or translator.
        set: Overrides of recipe settings, such as training.epochs=4.
        limit: Use this many labeled images in total, including validation.
        teacher: A model that captions the unlabeled images and, with --limit, the rest of the train split.
        teacher_prompt: The prompt for the teacher. By default it writes an ordinary caption.
        language: The language of the captions, as a code such as de. The teacher's captions are written in it.
        translator: The model that translates the teacher's captions, or that the recipe translator fine-tunes.
        trust_code: Allow the teacher to import the plug-in classes that it names.
        seed: The random seed for initialization, data order and --limit. It does not affect the splits.
        batch_size: Sets the recipe's training.batch, and the batch size of the encoder and the teacher.
    """
    settings = dict(map(parse_setting, set))
    model = cutline.train(
        data,
        out,
        recipe=recipe,
        set=settings,
        limit=limit,
        teacher=teacher,
        teacher_prompt=teacher_prompt,
        language=language,
        translator=translator,
        trust_code=trust_code,
        seed=seed,
        overwrite=overwrite,
        ray=parse_ray_option(ray),
        device=device,
        batch_size=batch_size,
        **asdict(model_server),
        **asdict(data_options),
    )
    from cutline.training.distributed import get_launcher_group

    if not get_launcher_group().is_main_process:
        return 0
    if json:
        print_json({"model": out, **model.training, "problems": [asdict(problem) for problem in model.problems]})
    else:
        scores = model.training["validation"]
        metric_names = [
            name for name, value in scores.items() if type(value) is float and not name.endswith(("_1", "_2", "_3"))
        ]
        summary = ", ".join(f"{name} {scores[name]:.1f}" for name in metric_names)
        print(f"The model is in {out}. Validation on {model.training['val_pictures']:,} of the images: {summary}.")
        if comparison := model.training.get("comparison"):
            from cutline.api.train.comparison import format_comparison

            print(f"\n{format_comparison(comparison)}")
    return 1 if model.problems else 0
