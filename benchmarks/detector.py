"""The detector's AP50 and speed at several input sizes: python benchmarks/detector.py INSTANCES.json 320 384 448"""

import os
import sys
import tempfile
import time
from statistics import fmean

from PIL import Image

from cutline.datasets.boxes import read_boxes
from cutline.datasets.options import DataOptions
from cutline.metrics.average_precision import GroundTruth, PredictedBoxes, compute_average_precisions
from cutline.vision.detector import Detector


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    dataset, objects = read_boxes(sys.argv[1:2], DataOptions())
    ground_truths = [GroundTruth(*objects[sample.name]) for sample in dataset.samples]
    print("| Size | AP50 | Images per second |\n|---|---|---|")
    for size in map(int, sys.argv[2:]):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            os.environ["CUTLINE_CACHE"] = cache
            detector = Detector(size=size, threshold=0)
            list(detector.detect([Image.new("RGB", (8, 8))]))  # Compiling is not timed.
            start = time.perf_counter()
            predictions = [
                PredictedBoxes(*detections[:3])
                for detections in detector.detect(sample.image for sample in dataset.samples)
            ]
            images_per_second = len(predictions) / (time.perf_counter() - start)
        precision = fmean(compute_average_precisions(zip(predictions, ground_truths, strict=True)).values())
        print(f"| {size} | {precision:.1f} | {images_per_second:.0f} |", flush=True)


if __name__ == "__main__":
    main()
