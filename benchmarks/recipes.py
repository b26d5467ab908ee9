"""The tables of docs/recipes.md.

    python benchmarks/recipes.py DATA_DIRECTORY WORK_DIRECTORY [recipes] [published] [techniques] [rescoring]

Each finished row is kept in WORK_DIRECTORY, and an interrupted training resumes, so the same command continues.
Delete a row's file to measure it again. `recipes` and `published` are timed: run nothing else at the same time.
`published` needs a GPU.
"""

import hashlib
import json
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

from parts import run_parts
from processes import run_command
from word_vectors import write_vectors

import cutline
from cutline.datasets.read import read_dataset
from cutline.runtime.config import detect_runtime
from cutline.runtime.executor import IN_PROCESS
from cutline.storage.atomic import write_atomically
from cutline.storage.cache import get_cache_directory
from cutline.training.job import Example
from cutline.training.recipe import load_job
from cutline.training.selection import shuffle_samples

IMAGENET = {"encoder.model": "microsoft/resnet-50"}
REGIONS_ONLY = {"paraphrases.enabled": False, "rescoring.use": []}
# The recipe, its changes, and the report's BLEU-4 on Flickr8k.
RECIPES = {
    "`show-and-tell`": ("show-and-tell", {}, "none given"),
    "`show-attend-tell`": ("show-attend-tell", {}, "COCO only"),
    "`hard-attention`": ("hard-attention", {}, "20.93"),
    "`transformer-by-pixel`": ("transformer-by-pixel", {}, "COCO only"),
    "`transformer-by-channel`": ("transformer-by-channel", {}, "COCO only"),
    "`low-resource`": ("low-resource", {}, "25.86"),
    "`low-resource` without paraphrases and BERT": ("low-resource", REGIONS_ONLY, ""),
    "`show-and-tell` with ImageNet's ResNet-50": ("show-and-tell", IMAGENET, ""),
    "`show-attend-tell` with ImageNet's ResNet-50": ("show-attend-tell", IMAGENET | {"decoder.width": 512}, ""),
}
PUBLISHED_RECIPES = {
    f"`{recipe}-published`": (f"{recipe}-published", {}, reported)
    for recipe, overrides, reported in RECIPES.values()
    if recipe != "show-and-tell" and not overrides
}

TRAIN_IMAGE_COUNT = 1500
SHORT_TRAINING = {"training.epochs": 8, "training.batch": 32, "comparison.pictures": 0}
NARROW_DECODER = SHORT_TRAINING | {"decoder.width": 256}
BASE_SETTINGS = {"show-and-tell": NARROW_DECODER, "show-attend-tell": NARROW_DECODER, "hard-attention": NARROW_DECODER}
BOXES, CLUSTERS, NO_GRID = {"regions.source": "boxes"}, {"regions.source": "clusters"}, {"regions.grid": False}
VECTORS = {"vocabulary.vectors": "vectors.txt"}
# The technique, the recipe, and the changes with it off and on. Keys without a dot are options of `caption`.
IMAGENET_TECHNIQUES = [
    ("Two layers instead of one", "show-and-tell", {"decoder.layers": 1}, {}),
    ("GRU instead of LSTM", "show-and-tell", {}, {"decoder.kind": "gru"}),
    ("Plain RNN instead of LSTM", "show-and-tell", {}, {"decoder.kind": "rnn"}),
    ("Words instead of subwords", "show-and-tell", {"vocabulary.kind": "subwords", "vocabulary.size": 3000}, {}),
    ("Word vectors, frozen", "show-and-tell", {}, VECTORS | {"vocabulary.tune_vectors": False}),
    ("Word vectors, tuned", "show-and-tell", {}, VECTORS),
    ("Beam search instead of greedy", "show-and-tell", {"beam": 1}, {}),
    ("Sampling at 1.1 instead of beam search", "show-and-tell", {}, {"temperature": 1.1}),
    ("Soft attention instead of none", "show-attend-tell", {"decoder.attention": "none"}, {}),
    ("Alpha loss", "show-attend-tell", {}, {"training.alpha": 1}),
    ("Tuning the encoder for an epoch", "show-attend-tell", {}, {"tuning.epochs": 1}),
    ("Hard attention instead of soft", "show-attend-tell", {}, {"decoder.attention": "hard"}),
    ("Clustered segments with the grid", "hard-attention", {}, CLUSTERS),
    ("Self-critical training", "hard-attention", {}, {"self_critical.epochs": 2}),
    ("14 epochs instead of 8", "transformer-by-pixel", {}, {"training.epochs": 14}),
]
TECHNIQUES = [
    *((title, recipe, IMAGENET | off, IMAGENET | on) for title, recipe, off, on in IMAGENET_TECHNIQUES),
    ("CLIP's ResNet-50 instead of ImageNet's", "hard-attention", IMAGENET, {}),
    ("Clustered segments alone", "hard-attention", {}, CLUSTERS | NO_GRID),
    ("Boxes with the grid", "hard-attention", {}, BOXES),
    ("Paraphrases", "hard-attention", {}, {"paraphrases.enabled": True}),
    ("Two encoder layers", "transformer-by-pixel", {"decoder.encoder_layers": 0}, {}),
    ("Sinusoidal positions", "transformer-by-pixel", {"decoder.positions": "none"}, {}),
    ("Alpha loss", "transformer-by-pixel", {}, {"training.alpha": 1}),
]
COMPARISON_HEADER = (
    "| Technique | Recipe | BLEU-4 off | On | Difference | CIDEr off | On | Difference |\n" + "|---" * 8 + "|"
)
RESCORING_IMAGE_COUNT = 200
# The rescorer, and the options of `caption` without it.
RESCORERS = {"objects": {}, "similar-objects": {}, "gpt2": {"beam": 8}, "bert": {"beam": 8}}


def hash_settings(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def load_or_measure(name, measure):
    path = Path(f"{name}.json")
    if not path.exists():
        result = measure()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def compute_nltk_bleu(captions, references):
    """The low-resource report's protocol: corpus BLEU-4 in lower case, with each punctuation mark as a word."""

    def tokenize(text):
        return " ".join(re.findall(r"\w+(?:-\w+)*|'\w+|\S", text.lower()))

    captions = {name: tokenize(text) for name, text in captions.items()}
    references = {name: list(map(tokenize, texts)) for name, texts in references.items()}
    return cutline.score(captions, references, metrics="bleu_4", tokeniser="spaces").bleu_4


def benchmark_recipes(recipes, arguments):
    flickr_path = arguments.data / "flickr8k" / "dataset_flickr8k.json"
    samples = read_dataset(flickr_path).samples
    test, train_samples = (
        [sample for sample in samples if sample.split == "test"],
        [sample for sample in samples if sample.split in ("train", "val")],
    )

    def measure(job, recipe, overrides, directory):
        examples = [Example(sample, "") for sample in train_samples]
        for _ in job.precompute_features(examples, IN_PROCESS):
            pass
        job.add_paraphrases([example for example in examples if example.sample.split == "train"])
        shutil.rmtree(directory, ignore_errors=True)  # A resumed run would be timed short.
        settings = [f"--set={key}={json.dumps(value)}" for key, value in overrides.items()]
        record, seconds, _ = run_command("train", flickr_path, "--out", directory, "--recipe", recipe, *settings)
        run_command(
            "caption", train_samples[0].image.path, "--model", directory
        )  # Fetches and compiles what captioning needs.
        with tempfile.TemporaryDirectory() as cache:  # Compiled encoders, and no features.
            for cache_name in ("towers", "shapes"):
                Path(cache, cache_name).symlink_to(get_cache_directory(cache_name))
            rows, caption_seconds, _ = run_command(
                "caption", flickr_path, "--split", "test", "--model", directory, CUTLINE_CACHE=cache
            )
        captions = {row["image"]: row["caption"] for row in rows}
        references = {sample.name: sample.texts for sample in test}
        scores = cutline.score(captions, references).to_json() | {"nltk": compute_nltk_bleu(captions, references)}
        return {"scores": scores, "seconds": seconds, "rate": len(rows) / caption_seconds, "val": record["validation"]}

    print("| Recipe | BLEU-1 | BLEU-4 | NLTK | Report | METEOR | ROUGE-L | CIDEr | Training | Images per second |")
    print("|---" * 10 + "|")
    for title, (recipe, overrides, reported) in recipes.items():
        job = load_job(recipe, overrides, detect_runtime())
        name = f"{recipe}-{hash_settings(job.recipe)}"
        row = load_or_measure(name, lambda: measure(job, recipe, overrides, name))  # noqa: B023 (called at once)
        scores = row["scores"]
        bleu = "{:.1f} ({:.1f} to {:.1f})".format(scores["bleu_4"], *scores["intervals"]["bleu_4"])
        cells = [f"{scores['bleu_1']:.1f}", bleu, f"{scores['nltk']:.1f}", reported]
        cells += [f"{scores[key]:.1f}" if key in scores else "" for key in ("meteor", "rouge_l", "cider")]
        print(f"| {title} | {' | '.join(cells)} | {row['seconds']:.0f} s | {row['rate']:.0f} |", flush=True)


def print_comparison(title, recipe, baseline_captions, captions, references):
    scores = cutline.score(captions, references, against=baseline_captions, metrics="bleu_4,cider")
    cells = [
        "{:.1f} | {:.1f} | {:+.1f} ({:+.1f} to {:+.1f})".format(
            comparison.score, scores.values[key], comparison.difference, *comparison.interval
        )
        for key, comparison in scores.against.items()
    ]
    print(f"| {title} | `{recipe}` | {' | '.join(cells)} |", flush=True)


def benchmark_techniques(arguments):
    data = arguments.data / "flickr8k"
    table = json.loads((data / "dataset_flickr8k.json").read_bytes())
    train, val = ([image for image in table["images"] if image["split"] == split] for split in ("train", "val"))
    selected_samples = shuffle_samples(
        [sample for sample in read_dataset(data / "dataset_flickr8k.json").samples if sample.split == "train"], 0
    )[:TRAIN_IMAGE_COUNT]
    names = {sample.name for sample in selected_samples}
    train = [image for image in train if image["filename"] in names]
    subset, images = Path("subset.json"), data / "images"
    with write_atomically(subset) as temporary_path:
        temporary_path.write_text(json.dumps({**table, "images": train + val}))
    references = {image["filename"]: [sentence["raw"] for sentence in image["sentences"]] for image in val}

    def create_prerequisites(overrides):
        if "vocabulary.vectors" in overrides and not Path("vectors.txt").exists():
            text = " ".join(sentence["raw"] for image in train for sentence in image["sentences"])
            write_vectors(re.findall("[a-z]+", text.lower()), Path("vectors.txt"))

    def generate_captions(recipe, overrides):
        create_prerequisites(overrides)
        settings = BASE_SETTINGS.get(recipe, SHORT_TRAINING | {"decoder.layers": 2}) | {
            key: value for key, value in overrides.items() if "." in key
        }
        options = {key: value for key, value in overrides.items() if "." not in key}
        directory = hash_settings(load_job(recipe, settings, detect_runtime()).recipe)

        def measure():
            model = cutline.train(subset, directory, recipe=recipe, set=settings, images=images)
            return {row.image: row.caption for row in model.caption(subset, split="val", images=images, **options)}

        return load_or_measure(f"{directory}-{hash_settings(options)}", measure)

    print(COMPARISON_HEADER)
    for title, recipe, off, on in TECHNIQUES:
        print_comparison(title, recipe, generate_captions(recipe, off), generate_captions(recipe, on), references)


def benchmark_rescoring(arguments):
    """Rescore the beams of `show-attend-tell`, trained on the whole training split."""
    flickr_path = arguments.data / "flickr8k" / "dataset_flickr8k.json"
    model = cutline.train(flickr_path, "rescoring", recipe="show-attend-tell", set={"comparison.pictures": 0})
    samples = [sample for sample in read_dataset(flickr_path).samples if sample.split == "val"][:RESCORING_IMAGE_COUNT]
    references = {sample.name: sample.texts for sample in samples}

    def generate_captions(options):
        def measure():
            rows = model.caption([sample.image.path for sample in samples], **options)
            return {name: row.caption for name, row in zip(references, rows, strict=True)}

        return load_or_measure(f"rescoring-{hash_settings(options)}", measure)

    print(COMPARISON_HEADER)
    for rescorer, off in RESCORERS.items():
        baseline_captions, captions = generate_captions(off), generate_captions({"rescore": rescorer})
        print_comparison(f"`{rescorer}`", "show-attend-tell", baseline_captions, captions, references)


if __name__ == "__main__":
    parts = {
        "recipes": partial(benchmark_recipes, RECIPES),
        "published": partial(benchmark_recipes, PUBLISHED_RECIPES),
        "techniques": benchmark_techniques,
        "rescoring": benchmark_rescoring,
    }
    run_parts(__doc__, parts)
