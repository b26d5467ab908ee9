"""Bounding box datasets for object detection: COCO instances and Flickr30k Entities (Plummer et al. 2015)."""

import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from cutline.datasets.labels import singularize_phrase
from cutline.datasets.options import DataOptions
from cutline.datasets.read import Source, read_dataset
from cutline.datasets.sample import Dataset, Sample
from cutline.datasets.splits import SPLIT_NAMES
from cutline.datasets.tables.layouts import FLICKR_SPLIT_FILE
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import is_image_name, to_image_source
from cutline.media.text_files import decode_text
from cutline.storage.paths import parse_user_path

MAX_ANNOTATION_BYTES = 1024**3
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
_ENTITY_FILE = re.compile(r"(?:^|/)(Annotations/[^/.]+\.xml|Sentences/[^/.]+\.txt|(?:train|val|test)\.txt)$")
_PHRASE = re.compile(r"\[/EN#(\d+)/(\S+) ([^\]]*)\]")
_GENERIC_NOUN = re.compile(
    r"ones?|two|three|four|five|\d+|(?:an)?others?|both|(?:some|any|every)(?:one|body|thing)|things?|objects?|items?"
    r"|it|them|(?:him|her|it)self|that|this|area|front|side|background|foreground|distance"
    r"|black|white|gr[ae]y|brown|red|orange|yellow|green|blue|purple|pink"
)
_KARPATHY_FILE = re.compile(r"dataset_(?:flickr8k|flickr30k|coco)\.json", re.IGNORECASE)
_IMAGE_DIRECTORIES = [
    prefix + name for prefix in ("", "../") for name in (".", "images", "flickr30k-images", "Flicker8k_Dataset")
]
_SPLIT_PRECEDENCE = ("train", "val", "test")

Box = tuple[float, float, float, float]


def read_entity_files(path: Path) -> dict[str, bytes]:
    """Return the annotations, sentences and split files of a directory or archive, keyed as in `Sentences/1.txt`."""
    try:
        return dict(_iter_entity_files(path))
    except (EOFError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, RuntimeError) as error:
        raise CutlineError(f"{path}: not an archive that can be read. Download it again, or unpack it.") from error


def _iter_entity_files(path: Path) -> Iterator[tuple[str, bytes]]:
    total_bytes = 0

    def select_member(name: str, size: int) -> str | None:
        nonlocal total_bytes
        match = _ENTITY_FILE.search(name)
        total_bytes += size if match else 0
        if total_bytes > MAX_ANNOTATION_BYTES:
            raise CutlineError(f"{path}: over the limit of {MAX_ANNOTATION_BYTES >> 30} GiB of annotations")
        return match[1] if match else None

    if path.is_dir():
        for file in (*path.glob("Annotations/*"), *path.glob("Sentences/*")):
            if name := select_member(file.as_posix(), file.stat().st_size):
                yield name, file.read_bytes()
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            for entry in zip_file.infolist():
                if name := select_member(entry.filename, entry.file_size):
                    yield name, zip_file.read(entry)
    else:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and (name := select_member(member.name, member.size)):
                    yield name, (content.read() if (content := archive.extractfile(member)) else b"")


def parse_entity_objects(annotation: bytes, sentences: str) -> list[tuple[str, Box]]:
    """Return each box, normalized by the annotated image size, with the most frequent head noun of its phrases.

    Raises:
        ValueError: `annotation` is malformed.
    """
    nouns = defaultdict(list)
    for chain, entity_types, phrase in _PHRASE.findall(sentences):
        words = re.findall(r"\w+(?:-\w+)*", phrase.lower().replace("'s", ""))
        if words and "notvisual" not in entity_types and not _GENERIC_NOUN.fullmatch(words[-1]):
            nouns[chain].append(words[-1])
    try:
        root = ElementTree.fromstring(annotation)
    except ElementTree.ParseError as error:
        raise ValueError(f"not XML: {error}") from error
    width, height = (float(root.findtext(f"size/{dimension}", "")) for dimension in ("width", "height"))
    if not (width > 0 and height > 0):
        raise ValueError("the image's width and height must be positive")
    chain_boxes = [
        ([name.text for name in item.iter("name")], box) for item in root.iter("object") for box in item.iter("bndbox")
    ]
    box_counts = Counter(chain for chains, _ in chain_boxes for chain in chains)
    objects = []
    for chains, box in chain_boxes:
        # Prefer phrases that refer to one box ("a boy") to those that refer to several ("two children").
        single_box_nouns = [noun for chain in chains if box_counts[chain] == 1 for noun in nouns[chain]]
        if names := single_box_nouns or [singularize_phrase(noun) for chain in chains for noun in nouns[chain]]:
            # Pixel coordinates are 1-based.
            left, top, right, bottom = (float(box.findtext(edge, "")) for edge in ("xmin", "ymin", "xmax", "ymax"))
            normalized_box = (left - 1) / width, (top - 1) / height, right / width, bottom / height
            objects.append((Counter(names).most_common(1)[0][0], normalized_box))
    return objects


class BoxAnnotations(NamedTuple):
    labels: tuple[str, ...]
    boxes: NDArray[np.float32]  # (objects, 4): left, top, right, bottom, normalized to the EXIF-oriented image
    is_crowd: NDArray[np.bool_]


def read_boxes(
    sources: Sequence[Source], options: DataOptions, protect_flickr8k: bool = True
) -> tuple[Dataset, dict[str, BoxAnnotations]]:
    """Return the samples, whose texts are lower-case class labels, and the boxes by sample name.

    Splits come from split files among `sources` or next to the annotations and images. If they conflict, test takes
    precedence over val, and val over train. With `protect_flickr8k`, Entities requires Flickr8k's split files.
    """
    reader = _BoxReader(options)
    try:
        for source in sources:
            if not isinstance(source, str | os.PathLike):
                raise CutlineError("Training a detector requires annotation files, not images in memory.")
            reader.add_source(parse_user_path(source))
        reader.add_adjacent_split_files()
    except OSError as error:
        raise CutlineError(f"{error.filename or source!s}: cannot be read ({error.strerror or error})") from error
    if not any(sample.texts for sample in reader.samples):
        raise CutlineError(
            f"Found no boxes in {', '.join(map(str, sources))}. Pass a COCO instance file, or the directory or archive "
            "that holds Flickr30k Entities' Annotations and Sentences."
        )
    if protect_flickr8k and reader.has_entities and not reader.flickr8k_splits >= {"val", "test"}:
        raise CutlineError(
            "Flickr30k Entities holds Flickr8k's validation and test images, and no list of them was found. Add "
            "dataset_flickr8k.json, or Flickr_8k.devImages.txt and Flickr_8k.testImages.txt, as further DATA. If the "
            f"detector will never be used on Flickr8k, use {format_parameter('set', {'protect_flickr8k': False})}."
        )
    # File names imply splits only if one of them is train: val2017 alone is split like any other dataset.
    has_train_split = any(sample.split == "train" for sample in reader.samples)
    samples = [
        replace(s, split=reader.splits.get(_get_photo_id(s.name), s.split if has_train_split else None))
        for s in reader.samples
    ]
    return Dataset(tuple(samples), tuple(reader.problems)), reader.objects


@dataclass
class _BoxReader:
    options: DataOptions
    samples: list[Sample] = field(default_factory=list)
    objects: dict[str, BoxAnnotations] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    splits: dict[str, str] = field(default_factory=dict)
    flickr8k_splits: set[str] = field(default_factory=set)
    """The splits for which a Flickr8k split file has been read."""
    visited_paths: set[Path] = field(default_factory=set)
    has_entities: bool = False

    def add_source(self, path: Path) -> None:
        if path.resolve(strict=True) in self.visited_paths:
            return
        self.visited_paths.add(path.resolve())
        if path.is_dir() or path.name.lower().endswith(ARCHIVE_SUFFIXES):
            self._add_entities(path)
        elif match := FLICKR_SPLIT_FILE.fullmatch(path.name):
            self._add_splits(path.name, ((name, match[1]) for name in decode_text(path.read_bytes()).split()))
        else:
            dataset = read_dataset([path], self.options, require_texts=False)
            table = json.loads(decode_text(path.read_bytes()) or "0") if path.suffix.lower() == ".json" else None
            if isinstance(table, dict) and table.get("categories"):
                self._add_coco(path, dataset, table)
            elif split_entries := [(sample.name, sample.split) for sample in dataset.samples if sample.split]:
                self._add_splits(path.name, split_entries)
            else:
                raise CutlineError(f"{path} has neither boxes nor splits. Pass a COCO instance file, or a split list.")

    def add_adjacent_split_files(self) -> None:
        directories = {path.parent for sample in self.samples if (path := sample.image.path)}
        directories = {directory.resolve() for directory in directories}
        directories |= {path if path.is_dir() else path.parent for path in self.visited_paths}
        for directory in sorted(directories | {directory.parent for directory in directories}):
            for path in sorted((*directory.glob("*.txt"), *directory.glob("*.json"))):
                if FLICKR_SPLIT_FILE.fullmatch(path.name) or _KARPATHY_FILE.fullmatch(path.name):
                    self.add_source(path)

    def _add_splits(self, file_name: str, entries: Iterable[tuple[str, str]]) -> None:
        for name, split_name in entries:
            photo_id, split = _get_photo_id(name), SPLIT_NAMES[split_name.lower()]
            self.splits[photo_id] = max(split, self.splits.get(photo_id, split), key=_SPLIT_PRECEDENCE.index)
            if re.search("flickr_?8k", file_name, re.IGNORECASE):
                self.flickr8k_splits.add(split)

    def _add_sample(self, sample: Sample, objects: Sequence[tuple[str, Box, bool]], annotation_path: Path) -> None:
        if sample.name in self.objects:
            raise CutlineError(
                f"{annotation_path}: an earlier entry also names {sample.name}. Give each image its own name."
            )
        boxes = np.array([box for _, box, _ in objects], np.float32).reshape(-1, 4).clip(0, 1)
        valid_indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1)).tolist()
        labels = tuple(objects[index][0] for index in valid_indices)
        is_crowd = np.array([objects[index][2] for index in valid_indices], np.bool_)
        self.objects[sample.name] = BoxAnnotations(labels, boxes[valid_indices], is_crowd)
        self.samples.append(replace(sample, texts=labels))

    def _add_entities(self, path: Path) -> None:
        files = read_entity_files(path)
        image_root = None if self.options.images is None else parse_user_path(self.options.images)
        stems = sorted(PurePosixPath(name).stem for name in files if name.endswith(".xml"))
        if not stems:
            raise CutlineError(
                f"{path} has no Annotations directory with XML files. "
                f"For a directory of images use {format_parameter('images')}."
            )
        if image_root is not None and not image_root.is_dir():
            raise CutlineError(f"{format_parameter('images', image_root)}: no such directory")
        self.has_entities = True
        for split in _SPLIT_PRECEDENCE:
            self._add_splits("", ((name, split) for name in decode_text(files.get(f"{split}.txt", b"")).split()))
        base = image_root or (path if path.is_dir() else path.parent)
        directories = [base / directory for directory in reversed(_IMAGE_DIRECTORIES) if (base / directory).is_dir()]
        image_paths = {
            _get_photo_id(p.name): p
            for directory in directories
            for p in sorted(directory.iterdir())
            if is_image_name(p.name)
        }
        for stem in stems:
            try:
                sentences = files[f"Sentences/{stem}.txt"].decode(errors="replace")
                objects = parse_entity_objects(files[f"Annotations/{stem}.xml"], sentences)
            except (KeyError, ValueError) as error:
                reason = "has no file in Sentences" if isinstance(error, KeyError) else f"cannot be read ({error})"
                self.problems.append(Problem("unreadable-annotation", f"{path}, Annotations/{stem}.xml", reason))
                continue
            image_path = image_paths.get(_get_photo_id(stem), base / f"{stem}.jpg")
            if _get_photo_id(stem) not in image_paths:
                message = f"image not found; {format_parameter('images')} sets the image directory"
                self.problems.append(Problem("missing-picture", image_path.name, message))
            sample = Sample(image_path.name, image_path.name, to_image_source(image_path))
            self._add_sample(sample, [(label, box, False) for label, box in objects], path)

    def _add_coco(self, path: Path, dataset: Dataset, table: dict[str, Any]) -> None:
        objects: dict[str, list[tuple[str, Box, bool]]] = {}
        location = "categories and images"
        try:
            names = {category["id"]: category["name"].strip().lower() for category in table["categories"]}
            images = {str(image["id"]): image for image in table["images"]}
            for number, item in enumerate(table["annotations"], 1):
                location, image_id = f"annotation {number}", str(item["image_id"])
                left, top, box_width, box_height = item["bbox"]
                width, height = images[image_id]["width"], images[image_id]["height"]
                box = left / width, top / height, (left + box_width) / width, (top + box_height) / height
                objects.setdefault(image_id, []).append((names[item["category_id"]], box, bool(item.get("iscrowd"))))
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise CutlineError(
                f"{path}, {location}: in COCO's layout each annotation has a 'bbox' of four numbers, the 'category_id' "
                f"of a named category, and the 'image_id' of an image with a 'width' and a 'height' ({error!r})"
            ) from error
        words = [*re.findall("[a-z]+", path.stem.lower()), path.parent.name.lower()]
        split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
        self.problems += dataset.problems
        for sample in dataset.samples:
            self._add_sample(replace(sample, split=sample.split or split), objects.get(str(sample.id), ()), path)


def _get_photo_id(name: str) -> str:
    """The key that joins split files to annotations. Flickr8k appends ten hex digits to the ids that Entities uses."""
    return re.sub(r"^(\d+)_[0-9a-f]{10}$", r"\1", PurePosixPath(name).stem)
