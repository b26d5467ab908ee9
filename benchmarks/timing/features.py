"""Each feature's job at a given size, and the models and peers' settings that it needs, made once and untimed."""

import json
import shutil
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from peers import DEFAULT_CAPTION_MODEL
from processes import run_command, run_peer_job

from timing.inputs import QUERY_COUNT, build_scoring_inputs, create_job_files, load_coco, load_flickr
from timing.interfaces import TIMEOUT_SECONDS, build_cli_arguments

EPOCHS, BATCH_SIZE = 7, 8  # Flickr8k's epochs. By default, less data gets more of them, and so takes nearly as long.
ADAPTER_IMAGE_COUNT = 100


def create_default_model_job(options, count):
    return create_job_files("coco", load_coco(options.data), count) | {"task": "caption"}


def create_test_job(options, count, name="test"):
    return create_job_files(name, load_flickr(options.data, "test", "val", "train"), count)


def create_adapter_job(options, count):
    model = options.adapted or Path("adapted").absolute()
    if not (model / "cutline.json").exists():
        table = create_train_job(options, ADAPTER_IMAGE_COUNT)["table"]
        settings = "comparison.pictures=0", f"base.model={DEFAULT_CAPTION_MODEL}", "rescoring.use=[]"
        run_command("train", table, "--out", model, "--recipe", "adapt", "--set", *settings)
    return create_test_job(options, count) | {"task": "caption", "model": model}


def create_fast_job(options, count):
    """By default with the model of `train`'s largest run, which is where the peer's decoder always comes from."""
    train_job = create_train_job(options, get_input_count("train", "ten", options))
    if not (options.fast or (train_job["out"] / "cutline.json").exists()):
        run_command(*build_cli_arguments(train_job))
    return create_test_job(options, count) | {
        "task": "caption",
        "model": options.fast or train_job["out"],
        "train_job": train_job,
    }


def create_train_job(options, count):
    job = create_job_files("train", load_flickr(options.data, "train"), count, max(1, round(0.15 * count)))
    job |= {"task": "train", "out": job["root"] / "model", "decoder": job["root"] / "decoder"}
    settings = {"training.epochs": EPOCHS, "training.batch": BATCH_SIZE, "comparison.pictures": 0}
    return job | {"epochs": EPOCHS, "train_batch_size": BATCH_SIZE, "set": settings}


def create_evaluate_job(options, count):
    return create_fast_job(options, count) | {"task": "evaluate"}


def create_score_job(options, count):
    files = [Path(f"inputs/{name}-{count}.json").absolute() for name in ("candidates", "references")]
    captions = [texts for _, texts in load_flickr(options.data, "test", "val", "train")]
    for file, content in zip(files, build_scoring_inputs(captions, count), strict=True):
        file.write_text(json.dumps(content), encoding="utf-8")
    return {"task": "score", "count": count, "files": files}


def create_index_job(options, count):
    job = create_test_job(options, count, "library")
    return job | {"task": "index", "vectors": job["root"] / "vectors.npz"}


def create_search_job(options, count):
    """Query n is a caption of image n, so that recall can be counted."""
    job = create_index_job(options, count)
    run_command(*build_cli_arguments(job))
    queries = [job["references"][n % count][n // count % 5] for n in range(QUERY_COUNT)]
    return job | {"task": "search", "queries": queries, "query": queries[0]}


def create_explain_job(options, count):
    """It takes one image, so it is the text that grows. At the smallest size the model writes its own."""
    job = create_default_model_job(options, 1)
    words = islice(cycle(" ".join(job["references"][0]).split()), count)
    return job | {"task": "explain", "count": count, "text": " ".join(words) if count > 1 else None}


def create_inspect_job(options, count):
    """With two splits, `inspect` also searches for images that are in both."""
    pairs = load_flickr(options.data, "test", "val", "train")
    return create_job_files("inspect", pairs, count, count // 8) | {"task": "inspect"}


class Feature(NamedTuple):
    create_job: Callable
    default_count: int
    peer: str
    peer_name: str
    min_count: int = 1


FEATURES = {
    "general": Feature(create_default_model_job, 7, "smolvlm:caption", "transformers"),
    "train": Feature(create_train_job, 40, "bart:train", "transformers", min_count=2),
    "fast": Feature(create_fast_job, 100, "bart:caption", "transformers"),
    "index": Feature(create_index_job, 50, "siglip:index", "transformers"),
    "search": Feature(create_search_job, 50, "siglip:search", "transformers and NumPy"),
    "score": Feature(create_score_job, 500, "coco:score", "pycocoevalcap"),
    "evaluate": Feature(create_evaluate_job, 20, "bart:evaluate", "transformers and pycocoevalcap"),
    "explain": Feature(create_explain_job, 12, "smolvlm:explain", "transformers"),
    "inspect": Feature(create_inspect_job, 800, "inspection:inspect", "Pillow in threads"),
    "adapted": Feature(create_adapter_job, 3, "smolvlm:caption", "transformers"),
}


def get_input_count(name, size, options):
    feature = FEATURES[name]
    default_count = max(feature.min_count, round(feature.default_count * options.scale))
    return {
        "one": feature.min_count,
        "usual": default_count,
        "ten": max(default_count, round(10 * feature.default_count * options.scale)),
    }[size]


def load_or_tune_settings(module, job, options):
    """A peer's fastest settings, searched for once in a work directory. A trial at a small scale keeps its own."""
    path = Path(f"settings/{module}-on-{job['count']}{'-avx2' * options.avx2}.json")
    if not path.exists():
        settings = run_peer_job(f"{module}:tune", job, TIMEOUT_SECONDS)
        path.write_text(json.dumps({key: value for key, value in settings.items() if key != "seconds"}))
    return json.loads(path.read_text())


def get_peer_settings(peer, job, options):
    """What the peer needs in addition to `job`."""
    module, trial_count = peer.partition(":")[0], max(2, round(16 * min(1, options.scale)))
    if module in ("coco", "inspection"):
        return {}
    if module == "llama":
        paths = {"programs": options.llama_cpp, "gguf": Path("gguf").absolute()}
        if not paths["gguf"].exists():
            run_peer_job("gguf_files:convert", paths, TIMEOUT_SECONDS)
        trial_job = create_default_model_job(options, min(job["count"], 7))
        return paths | load_or_tune_settings(module, trial_job | paths, options)
    if module == "smolvlm":
        settings = load_or_tune_settings(
            module, create_default_model_job(options, min(trial_count, 7) if options.avx2 else trial_count), options
        )
        if "model" in job:
            settings["merged"] = merged = Path("merged").absolute()
            source, weights = merged / "adapter", (job["model"] / "cutline.json").read_text()
            if not (source.exists() and source.read_text() == weights):
                shutil.rmtree(merged, ignore_errors=True)
                run_peer_job("smolvlm:merge", job | settings, TIMEOUT_SECONDS)
                source.write_text(weights)
        return settings
    trial_job = create_test_job(options, 2 * trial_count)
    settings = load_or_tune_settings("siglip", trial_job, options)
    if job["task"] == "search" and not job["vectors"].exists():
        run_peer_job("siglip:index", job | settings, TIMEOUT_SECONDS)
    if train_job := job.get("train_job"):
        settings["decoder"] = train_job["decoder"]
        if not (train_job["decoder"] / "weights.pt").exists():
            run_peer_job("bart:train", train_job | settings, 3 * TIMEOUT_SECONDS)
        settings |= load_or_tune_settings("bart", trial_job | settings, options)
    return settings
