"""Rotated rectangles."""

import math
from typing import NamedTuple

import numpy as np

from cutline.runtime.session import Array


class Rectangle(NamedTuple):
    """A rotated rectangle in pixels."""

    x: float
    y: float
    width: float
    height: float
    angle: float
    """The direction of `width`, in degrees clockwise from the x axis."""

    def rotate_axes(self, quarter_turns: int) -> Rectangle:
        """Return the same area, with `angle` increased by `quarter_turns` times 90 degrees."""
        width, height = (self.height, self.width) if quarter_turns % 2 else (self.width, self.height)
        return Rectangle(self.x, self.y, width, height, self.angle + 90 * quarter_turns)

    def compute_corners(self) -> Array:
        """Return the top left, top right, bottom right and bottom left corners, relative to `angle`: (4, 2)."""
        offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (self.width / 2, self.height / 2)
        corners: Array = rotate_points(offsets, self.angle) + np.array([self.x, self.y])
        return corners


def rotate_points(points: Array, angle: float) -> Array:
    """Rotate `points` (..., 2) clockwise about the origin, by `angle` degrees."""
    cosine, sine = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    rotated: Array = points @ np.array([(cosine, sine), (-sine, cosine)])
    return rotated
