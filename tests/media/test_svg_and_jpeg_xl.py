"""The two formats that Cutline's own Pillow plugins read."""

import base64
import io
import struct
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from cutline.datasets.read import read_dataset
from cutline.media.images import PictureError, load_image, open_header

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def create_svg(body, prolog=""):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:x="http://www.w3.org/1999/xlink"'
    return f'{prolog}<svg {namespaces} width="40mm" height="10mm" viewBox="0 0 40 10">{body}</svg>'.encode()


def test_svg_keeps_its_aspect_ratio_and_draws_text_in_a_missing_font():
    prolog = '\ufeff<?xml version="1.0"?><!DOCTYPE svg [<!ENTITY word "Hi">]>'
    image = load_image(create_svg('<text y="9" font-size="9" font-family="Missing">&word;</text>', prolog))
    assert image.size == pytest.approx((1024, 256), abs=4)
    assert image.convert("L").getextrema() == (0, 255)


def test_svg_draws_embedded_images_but_no_other_file(tmp_path):
    Image.new("RGB", (4, 4), "red").save(path := tmp_path / "a.png")
    data_url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    nested_url = "data:image/svg+xml;base64," + base64.b64encode(create_svg(f'<image href="{path}"/>')).decode()
    for template in (
        '<image href="{}" width="40" height="10"/>',
        '<image x:href="{}" width="40" height="10"/>',
        '<filter id="f"><feImage href="{}"/></filter><rect width="40" height="10" filter="url(#f)"/>',
    ):
        colors = [
            load_image(create_svg(template.format(url))).getpixel((512, 128)) for url in (data_url, path, nested_url)
        ]
        assert colors == [(255, 0, 0), (255, 255, 255), (255, 255, 255)]
    with pytest.raises(PictureError):
        load_image(create_svg("<text>&a;</text>", f'<!DOCTYPE svg [<!ENTITY a SYSTEM "{path.as_uri()}">]>'))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS[..., 0], PIXELS[..., [0, 0, 0]]),
        (PIXELS.astype(np.uint16) * 257, PIXELS),
        (np.stack([PIXELS, 255 - PIXELS]), PIXELS),
        (np.dstack([PIXELS, np.zeros((4, 6), np.uint8)]), np.full_like(PIXELS, 255)),
    ],
    ids=["rgb", "gray", "16-bit", "frames", "transparent"],
)
def test_jpeg_xl_is_decoded(values, expected):
    content = bytes(imagecodecs.jpegxl_encode(values))
    with open_header(content) as header:
        assert header.size == (6, 4)
    assert np.array_equal(load_image(content), expected)
    with pytest.raises(PictureError):
        load_image(content[: len(content) // 3])


def test_a_jpeg_xl_made_from_a_jpeg_is_rotated_once_and_keeps_its_description(tmp_path):
    (exif := Image.Exif()).update({0x0112: 6, 0x010E: "A red barn at dusk"})
    Image.fromarray(PIXELS).resize((48, 32)).save(jpeg := io.BytesIO(), "JPEG", exif=exif, subsampling=0)
    (tmp_path / "a.JXL").write_bytes(imagecodecs.jpegxl_encode_jpeg(jpeg.getvalue()))
    (sample,) = read_dataset(tmp_path).samples
    assert sample.texts == ("A red barn at dusk",)
    assert np.abs(np.asarray(load_image(sample.image), int) - load_image(jpeg)).mean() < 2


def test_compressed_xmp_in_a_jpeg_xl_is_read():
    payload = b"xml " + bytes(imagecodecs.brotli_encode(b"<x:xmpmeta/>"))
    content = bytes(imagecodecs.jpegxl_encode(PIXELS, usecontainer=True))
    with open_header(content + struct.pack(">I4s", 8 + len(payload), b"brob") + payload) as header:
        assert header.info["xmp"] == b"<x:xmpmeta/>"


def test_jpeg_xl_without_its_extra_names_it(monkeypatch):
    content = bytes(imagecodecs.jpegxl_encode(PIXELS))
    monkeypatch.delitem(sys.modules, "cutline.media.decoding.jpeg_xl", raising=False)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(PictureError, match="needs the extra jxl"):
        load_image(content)
