"""Small videos and GIFs whose scenes have known colors."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av")

RED, GREEN, BLUE, BLACK = (200, 30, 30), (30, 180, 40), (30, 40, 210), (0, 0, 0)
FRAME_RATE = 10
SCENES = ((BLACK, 1), (RED, 2), (BLUE, 3), (BLACK, 1), (GREEN, 2))
"""Colors and durations in seconds."""
SCENE_TIMES = [(1, 3), (3, 6), (7, 9)]
_ENCODER_OPTIONS = {"libx264": {"x264-params": "scenecut=0"}, "libx265": {"x265-params": "log-level=error"}}


def create_frames(scenes, size=(64, 48)):
    """Yield frames with a white block in the top left corner and a moving one, except in black scenes."""
    for color, seconds in scenes:
        for index in range(round(seconds * FRAME_RATE)):
            image = Image.new("RGB", size, color)
            if color != BLACK:
                image.paste("white", (0, 0, 12, 12))
                image.paste("gray", (index % size[0], size[1] - 6, index % size[0] + 6, size[1]))
            yield image


def write_video(path, scenes=SCENES, codec="libx264", options=None, configure=lambda stream: None, size=(64, 48)):
    """There is an intra frame every second. `options` are the muxer's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, rate=FRAME_RATE, width=size[0], height=size[1], gop_size=FRAME_RATE)
        stream.cctx.options = _ENCODER_OPTIONS.get(codec, {})
        configure(stream)
        for index, image in enumerate(create_frames(scenes, size)):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = index, Fraction(1, FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_gif(path, scenes=SCENES):
    first, *others = create_frames(scenes)
    first.save(path, save_all=True, append_images=others, duration=1000 // FRAME_RATE)
    return path


def get_center_color(image):
    """Return the scene color that is nearest to the center pixel."""
    pixel = np.array(image.getpixel((image.width // 2, image.height // 2)))
    return min((RED, GREEN, BLUE, BLACK), key=lambda color: np.abs(pixel - color).sum())
