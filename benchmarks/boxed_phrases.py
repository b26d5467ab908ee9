"""Flickr8k images with the phrase boxes of Flickr30k Entities, for the pointing game."""

import random
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from cutline.datasets.boxes import read_entity_files
from cutline.datasets.read import read_dataset
from cutline.explaining.words import find_word_spans
from cutline.metrics.statistics import MetricStatistics, compute_bootstrap_scores, compute_confidence_interval

_PHRASE = re.compile(r"\[/EN#(\d+)/\S+ ([^\]]*)\]")


class Phrase(NamedTuple):
    text_index: int
    word_index: int
    """The index of the phrase's last word in its text."""
    packed_word_index: int
    """Its index in the concatenation of the image's texts."""
    boxes: np.ndarray

    def contains(self, x, y):
        left, top, right, bottom = self.boxes.T
        return bool(((left <= x) & (x <= right) & (top <= y) & (y <= bottom)).any())

    def find_covered_cells(self, grid_size):
        """Return a flat mask of the grid cells whose centers are in a box."""
        centers = (np.arange(grid_size) + 0.5) / grid_size
        return np.array([self.contains(x, y) for y in centers for x in centers])

    def contains_peak(self, heatmap):
        """The peak is the center of the cell with the highest weight."""
        row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
        return self.contains((column + 0.5) / len(heatmap), (row + 0.5) / len(heatmap))


class AnnotatedImage(NamedTuple):
    image: Path
    texts: list[str]
    phrases: list[Phrase]


def load_annotated_images(data, split, count=None, is_full_size=False):
    """Return the first `count` images of `split` in a fixed random order, so that samples are nested.

    With `is_full_size`, only the images that have a copy at their original size are used, at that size.
    """
    files = read_entity_files(data / "flickr8k" / "flickr30k-entities.tar.xz")
    images = sorted(
        sample.image.path
        for sample in read_dataset(data / "flickr8k" / "dataset_flickr8k.json").samples
        if sample.split == split
    )
    random.Random(0).shuffle(images)
    if is_full_size:
        full_size_paths = {path.name: path for path in (data / "flickr8k" / "full_size").rglob("*.jpg")}
        images = [full_size_paths[image.name] for image in images if image.name in full_size_paths]
    annotations = (_parse_annotations(image, files) for image in images[:count])
    return [annotated for annotated in annotations if annotated and annotated.phrases]


def _parse_annotations(image, files):
    name = image.stem.split("_")[0]
    if f"Sentences/{name}.txt" not in files:
        return None
    root, boxes = ElementTree.fromstring(files[f"Annotations/{name}.xml"]), {}
    size = [float(root.findtext(f"size/{side}")) for side in ("width", "height")] * 2
    for item in root.iter("object"):
        for box in item.iter("bndbox"):
            edges = np.array([float(box.findtext(edge)) for edge in ("xmin", "ymin", "xmax", "ymax")])
            for entity_id in item.iter("name"):
                boxes.setdefault(entity_id.text, []).append((edges - [1, 1, 0, 0]) / size)  # Pixels count from 1.

    def strip_markup(marked_text):
        return re.sub(r" (?=([.,]|'s|n't)( |$))", "", _PHRASE.sub(r"\2", marked_text).strip())

    texts, phrases, word_offset = [], [], 0
    for line in files[f"Sentences/{name}.txt"].decode().splitlines():
        for match in _PHRASE.finditer(line):
            if match[1] in boxes:
                word = len(find_word_spans(strip_markup(line[: match.end()]))) - 1
                phrases.append(Phrase(len(texts), word, word_offset + word, np.array(boxes[match[1]])))
        texts.append(strip_markup(line))
        word_offset += len(find_word_spans(texts[-1]))
    return AnnotatedImage(image, texts, phrases)


def format_mean_and_interval(values, digits=1):
    """`values` has one list per image. The bootstrap resamples images, whose phrases are not independent."""
    rows = np.array([(sum(image_values), len(image_values)) for image_values in values], float)
    statistics = MetricStatistics(rows, lambda sums: sums[..., 0] / sums[..., 1])
    low, high = compute_confidence_interval(compute_bootstrap_scores({"mean": statistics})["mean"])
    return f"{statistics.corpus_score:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
