"""The accuracy of --auto-keywords and --attribute: python benchmarks/tagging.py DATA WORK [keywords attributes]

DATA has the directories coco, apparel and ikea.
"""

import random
import re
from dataclasses import replace

from parts import print_row, run_parts

from cutline.annotators.attributes import AttributeAnnotator
from cutline.annotators.auto_keywords import AutoKeywordAnnotator
from cutline.datasets.instances import read_instance_labels
from cutline.datasets.read import read_dataset
from cutline.metrics.chair import ObjectMatcher
from cutline.models.dual_encoder.embedder import ImageTextEmbedder
from cutline.runtime.config import detect_runtime
from cutline.runtime.executor import IN_PROCESS
from cutline.vision.backbone import EncoderConfig

SPLIT_COUNT, EXAMPLE_COUNT = 20, 50
IKEA_VALUES = {
    "category": "chair table lamp cabinet sofa rug bed cushion curtains shelf mirror box",
    "color": "black white grey blue green red brown beige yellow",
}


def measure_keywords(arguments):
    """A keyword counts as a COCO class if CHAIR's synonyms map it to one. Other keywords are not scored."""
    categories, samples = read_instance_labels(arguments.data / "coco" / "instances_val2017.json")
    samples.sort(key=lambda sample: sample.name)
    samples = [replace(sample, image=arguments.data / "coco" / "val2017" / sample.name) for sample in samples]
    matcher = ObjectMatcher(categories)
    for uses_detector in (True, False):
        annotator = AutoKeywordAnnotator(detect_runtime(), uses_detector=uses_detector)
        keyword_lists = [keywords for (keywords,) in annotator.annotate(samples, IN_PROCESS)]
        predictions = [{name for word in words for name in matcher.find_mentions(word)} for words in keyword_lists]
        for label, rows in (("tuning half", slice(0, None, 2)), ("test half", slice(1, None, 2))):
            pairs = [(classes, set(s.texts)) for classes, s in zip(predictions[rows], samples[rows], strict=True)]
            hit_count = sum(len(predicted & expected) for predicted, expected in pairs)
            precision, recall = (hit_count / sum(map(len, sets)) for sets in zip(*pairs, strict=True))
            mean_count = sum(map(len, keyword_lists[rows])) / len(pairs)
            print_row(
                f"{label}, {'with' if uses_detector else 'without'} the detector",
                f"precision {precision:.1%}, recall {recall:.1%}, {mean_count:.1f} keywords per image",
            )


def measure_attributes(arguments):
    embedder = ImageTextEmbedder(EncoderConfig(), detect_runtime())

    def predict_values(name, values, examples, labeled_samples):
        annotator = AttributeAnnotator({name: values}, embedder)
        annotator.fit({name: examples}, IN_PROCESS)
        rows = annotator.annotate([sample for sample, _ in labeled_samples], IN_PROCESS)
        return [(value, expected) for (value, _), (_, expected) in zip(rows, labeled_samples, strict=True)]

    def print_accuracy(label, pairs):
        correct = sum(value == expected for value, expected in pairs) / len(pairs)
        empty = sum(not value for value, _ in pairs) / len(pairs)
        print_row(label, f"{correct:.1%} correct, {empty:.1%} empty, {1 - correct - empty:.1%} wrong")

    samples = read_dataset(arguments.data / "apparel" / "products.csv", require_texts=False).samples
    for name in ("category", "color"):
        labeled_samples = [(sample, sample.fields[name]) for sample in samples]
        values = sorted({value for _, value in labeled_samples})
        print_accuracy(f"apparel, {name}, listed", predict_values(name, values, [], labeled_samples))
        pairs = []
        for seed in range(SPLIT_COUNT):
            shuffled = random.Random(seed).sample(labeled_samples, len(samples))
            pairs += predict_values(name, [], shuffled[:EXAMPLE_COUNT], shuffled[EXAMPLE_COUNT:])
        print_accuracy(f"apparel, {name}, {EXAMPLE_COUNT} filled rows", pairs)

    # A title is "type, colors and materials". Products are scored if it names exactly one of the values.
    samples = [
        s
        for s in read_dataset(arguments.data / "ikea" / "products.csv", require_texts=False).samples
        if s.split == "test"
    ][::5]
    for (name, values), part_index in zip(IKEA_VALUES.items(), (0, 2), strict=True):
        labeled_samples = []
        for sample in samples:
            words = re.findall(r"\w+", sample.fields["title"].lower().partition(",")[part_index])
            if len(matches := set(words) & set(values.split())) == 1:
                labeled_samples.append((sample, matches.pop()))
        pairs = predict_values(name, values.split(), [], labeled_samples)
        print_accuracy(f"ikea, {name}, listed, {len(pairs)} products", pairs)


if __name__ == "__main__":
    run_parts(__doc__, {"keywords": measure_keywords, "attributes": measure_attributes})
