"""A distilled model against its teacher in English, and five ways to caption in German, on Flickr8k.

    python benchmarks/distillation.py DATA_DIRECTORY WORK_DIRECTORY [ROW ...] [--images N] [--test-images N]

docs/models.md and docs/languages.md have the results. The teacher and the test images are those of seed 0 in
few_examples.py, and the German rows omit the images that have no German caption. Models and captions are kept in
WORK_DIRECTORY, so the same command resumes.
"""

import argparse
import csv
import json
import lzma
from collections import defaultdict
from pathlib import Path

import cutline
from cutline.datasets.read import read_dataset
from cutline.training.selection import shuffle_samples

EXAMPLE_COUNT = 100  # Includes the validation images.
MAX_VALIDATION_IMAGES = 100

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data_directory", type=Path)
parser.add_argument("work_directory", type=Path)
parser.add_argument("rows", nargs="*", help="by default all: en-teacher, en-student, de-translator, de-adapt, ...")
parser.add_argument("--images", type=int, default=6000, help="training images of en-student and de-fast-all")
parser.add_argument("--test-images", type=int, default=333)
parser.add_argument("--translator", default="google-t5/t5-small")
args = parser.parse_intermixed_args()
flickr_directory = args.data_directory.resolve() / "flickr8k"
samples = shuffle_samples(read_dataset(flickr_directory / "dataset_flickr8k.json").samples, 0)
references = {"en": {sample.name: sample.texts for sample in samples}, "de": defaultdict(list)}
with lzma.open(flickr_directory / "captions_de.csv.xz", "rt", encoding="utf-8") as german_file:
    for row in csv.DictReader(german_file):
        references["de"][Path(row["image"]).name].append(row["caption"])


def train_model(name, language, recipe, limit=EXAMPLE_COUNT, **options):
    """Return the model's directory."""
    if not ((directory := args.work_directory / name) / "cutline.json").exists():
        texts, table_path = references[language], directory.with_suffix(".csv")
        with table_path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(("image", "caption", "split"))
            for split, image_count in (("train", args.images), ("val", MAX_VALIDATION_IMAGES)):
                names = [sample.name for sample in samples if sample.split == split and sample.name in texts]
                writer.writerows((image, text, split) for image in names[:image_count] for text in texts[image])
        options |= {"images": flickr_directory / "images", "set": {"comparison.pictures": 0}, "language": language}
        cutline.train(table_path, directory, recipe=recipe, limit=limit, **options)
    return directory


def load_captions(model_directory, language):
    """Caption the test images, unless the captions are stored. Without `model_directory`, translate the default's."""
    name = model_directory.name if model_directory else f"{language}-{Path(args.translator).name}"
    if not (path := args.work_directory / f"{name}-{args.test_images}.json").exists():
        test_samples = [sample for sample in samples if sample.split == "test"][::3][: args.test_images]
        test_samples = [sample for sample in test_samples if sample.name in references[language]]
        options = (
            {"model": model_directory} if model_directory else {"language": language, "translator": args.translator}
        )
        results = cutline.caption([sample.image.path for sample in test_samples], **options)
        path.write_text(json.dumps({s.name: result.caption for s, result in zip(test_samples, results, strict=True)}))
    return json.loads(path.read_text())


def train_teacher():
    return train_model(f"adapt-{EXAMPLE_COUNT}-0", "en", "adapt")


ROWS = {
    "en-teacher": lambda: load_captions(train_teacher(), "en"),
    "en-student": lambda: load_captions(
        train_model(f"en-student-{args.images}", "en", "student", teacher=train_teacher()), "en"
    ),
    "de-translator": lambda: load_captions(
        train_model("de-translator", "de", "auto", translator=args.translator), "de"
    ),
    "de-adapt": lambda: load_captions(train_model("de-adapt", "de", "adapt"), "de"),
    "de-no-examples": lambda: load_captions(None, "de"),
    "de-fast": lambda: load_captions(train_model("de-fast", "de", "fast"), "de"),
    "de-fast-all": lambda: load_captions(train_model(f"de-fast-{args.images}", "de", "fast", limit=None), "de"),
}

if __name__ == "__main__":
    if unknown_rows := set(args.rows) - set(ROWS):
        parser.error(f"there is no row {unknown_rows.pop()}; choose from {', '.join(ROWS)}")
    args.work_directory.mkdir(parents=True, exist_ok=True)
    first_rows = {}  # Each row is compared with the first row of its language.
    for row_name in args.rows or ROWS:
        captions, row_language = ROWS[row_name](), row_name[:2]
        row_references = {name: references[row_language][name] for name in captions}
        scores = cutline.score(captions, row_references, metrics="bleu_4,cider", against=first_rows.get(row_language))
        print(row_name, scores, sep="\n", flush=True)
        first_rows.setdefault(row_language, captions)
