"""The files that the manual's examples name, with tiny networks under the models' hub IDs."""

import json
import shutil
from pathlib import Path

from tests import clips, tiny, tiny_detectors, tiny_transformers
from tests.text.test_paraphrases import save_tiny_model
from tests.tiny_language import save_language_model
from tests.tiny_translators import save_marian

ROOT = Path(__file__).parents[1]


def save_tiny_models(directory, siglip, smolvlm, resnet):
    """Save each model under its hub ID: Cutline tries a name as a local directory before it tries the hub."""
    builders = {
        "google/siglip2-base-patch16-224": lambda path: shutil.copytree(siglip, path),
        "HuggingFaceTB/SmolVLM-256M-Instruct": lambda path: shutil.copytree(smolvlm, path),
        "HuggingFaceTB/SmolVLM-500M-Instruct": lambda path: shutil.copytree(smolvlm, path),
        "microsoft/resnet-50": lambda path: shutil.copytree(resnet, path),
        "timm/resnet50_clip.openai": lambda path: shutil.copytree(resnet, path),
        "facebook/detr-resnet-50": lambda path: tiny_detectors.save_detector("yolos", path),
        "google/flan-t5-small": lambda path: save_tiny_model(path, "t5"),
        "openai-community/gpt2": lambda path: save_language_model(path, "gpt2"),
        "google-bert/bert-base-uncased": lambda path: save_language_model(path, "bert"),
        "FacebookAI/roberta-base": lambda path: save_language_model(path, "roberta"),
        "sentence-transformers/all-MiniLM-L6-v2": lambda path: save_language_model(path, "bert", "AutoModel"),
        "florence-community/Florence-2-base": lambda path: tiny_transformers.save_model(
            tiny_transformers.build_florence, path
        ),
        "Helsinki-NLP/opus-mt-en-de": lambda path: save_marian(path, training_steps=60),
        "Qwen/Qwen2.5-VL-3B-Instruct": lambda path: tiny_transformers.save_model(tiny_transformers.build_llava, path),
    }
    for name, build in builders.items():
        build(directory / name)
    return directory


def create_example_files(directory):
    shutil.copytree(ROOT / "examples", directory / "examples")
    rows = tiny.read_table(tiny.create_collection(directory / "images", copies=3))[1:]
    (directory / "images" / "captions.csv").unlink()
    for name in ("photos", "new", "library"):
        (directory / name).mkdir()
        for image_name, _, _ in rows[:2]:
            shutil.copy(directory / "images" / image_name, directory / name)
    for name in ("photo.jpg", "chair.jpg", "a.jpg", "b.jpg"):
        shutil.copy(ROOT / "examples" / "cat.jpg", directory / name)
    shutil.copytree(directory / "images", directory / "DATA")
    for image_name, text, _ in rows:
        (directory / "DATA" / image_name).with_suffix(".txt").write_text(text)
    for name in ("words.txt", "intents.txt"):
        (directory / name).write_text("red\nblack\n")
    shutil.copy(clips.write_video(directory / "phone" / "trip.mp4"), directory)
    shutil.copytree(directory / "photos", directory / "site")
    (directory / "site" / "index.md").write_text(f"# Squares\n\n![]({rows[0][0]})\n")
    (directory / "shards").mkdir()
    for name in ("00000", "00001"):
        shutil.make_archive(directory / "shards" / name, "tar", directory / "photos")
    _create_tables(directory, rows)
    _create_research_datasets(directory, rows)
    return directory


def _create_tables(directory, rows):
    header = ("image", "caption", "split")
    tiny.write_table(directory / "captions.csv", [header, *rows])
    tiny.write_table(
        directory / "corrected.csv", [header, *rows[:-2], *((name, "", "train") for name, _, _ in rows[-2:])]
    )
    products = [(name, text, text, text, split) for name, text, split in rows]
    tiny.write_table(directory / "products.csv", [("image", "title", "description", "Alt text", "split"), *products])
    columns = ("image", "Title", "alt", "Image Alt Text", "additional_image_labels")
    tiny.write_table(directory / "export.csv", [columns, (rows[0][0], "Square", "", "", "")])
    shutil.copytree(directory / "images", directory / "pub/media/catalog/product")
    tiny.write_table(directory / "references.csv", [header[:2], ("a.jpg", "A dog."), ("b.jpg", "A cat sleeps.")])
    for name in ("captions.jsonl", "baseline.jsonl"):
        (directory / name).write_text("".join(json.dumps({"image": row[0], "caption": row[1]}) + "\n" for row in rows))


def _create_research_datasets(directory, rows):
    images = [{"filename": name, "split": split, "sentences": [{"raw": text}]} for name, text, split in rows]
    shutil.copytree(directory / "images", directory / "flickr8k/images")
    for name in ("dataset_flickr8k.json", "flickr8k/dataset_flickr8k.json"):
        (directory / name).write_text(json.dumps({"images": images}))
    (directory / "references.json").write_text(json.dumps({"images": images[:2]}))

    entities = directory / "flickr30k-entities"
    box = "<bndbox><xmin>8</xmin><ymin>8</ymin><xmax>36</xmax><ymax>36</ymax></bndbox>"
    xml = f"<a><size><width>48</width><height>48</height></size><object><name>1</name>{box}</object></a>"
    for part, suffix, text in (("Annotations", ".xml", xml), ("Sentences", ".txt", "[/EN#1/other A square] .")):
        (entities / part).mkdir(parents=True)
        for name, _, _ in rows:
            (entities / part / name).with_suffix(suffix).write_text(text)
    shutil.make_archive(directory / "flickr8k/flickr30k-entities", "xztar", entities)

    path = tiny_detectors.create_coco_instances(directory, 12)
    coco = json.loads(path.read_text())
    for split, part in (("train", slice(9)), ("val", slice(9, 12))):
        table = coco | {key: coco[key][part] for key in ("images", "annotations")}
        (directory / f"instances_{split}2017.json").write_text(json.dumps(table))
