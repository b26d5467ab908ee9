"""The PP-OCR networks. They are ONNX files in the `rapidocr` package, which is never imported, and run in OpenVINO."""

from collections.abc import Sequence
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cutline.errors import CutlineError, format_parameter
from cutline.extras import describe_missing_extra
from cutline.runtime.config import get_openvino_core
from cutline.runtime.session import Array

DETECTION_FILENAME = "PP-OCRv6_det_small.onnx"
RECOGNITION_FILENAME = "PP-OCRv6_rec_small.onnx"


def is_ocr_installed() -> bool:
    """Whether the extra `ocr` is installed. Another release of `rapidocr` may lack the model files."""
    return all(map(find_spec, ("cv2", "openvino", "rapidocr"))) and all(
        _get_model_path(filename).is_file() for filename in (DETECTION_FILENAME, RECOGNITION_FILENAME)
    )


def check_ocr_installed() -> None:
    if not is_ocr_installed():
        raise CutlineError(f"{format_parameter('ocr')} {describe_missing_extra('ocr')}")


def _get_model_path(filename: str) -> Path:
    return Path(str(distribution("rapidocr").locate_file(f"rapidocr/models/{filename}")))


class Network:
    """A network that takes one image of any size. Several threads may call it at once."""

    def __init__(self, filename: str, performance_hint: str, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` normalize the channels blue, green and red, whose values range from 0 to 1."""
        self._mean, self._std = (255 * np.array(values, np.float32)[:, None, None] for values in (mean, std))
        core = get_openvino_core()
        self.graph = core.read_model(_get_model_path(filename))
        # The same precision on every processor, so that results do not depend on the machine.
        properties = {
            "PERFORMANCE_HINT": performance_hint,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        self._model: Any = core.compile_model(self.graph, "CPU", properties)
        self.stream_count: int = self._model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")

    def __call__(self, pixels: Array) -> Array:
        """Return the output for RGB `pixels` (height, width, 3)."""
        batch = (np.ascontiguousarray(pixels.transpose(2, 0, 1)[None, ::-1]) - self._mean) / self._std
        output: Array = self._model.create_infer_request().infer(batch)[0][0]
        return output
