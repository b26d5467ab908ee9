import base64
import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

from cutline.media.images import PictureError, compute_content_key, load_image

RED, BLUE, WHITE = (200, 30, 30), (30, 30, 200), (255, 255, 255)
# 64 by 32, red on the left and blue on the right. The decoder that Cutline uses cannot write one.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAX1tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9jAAAA"
    "AERAAAEAAQAAAAABoQABAAAAAAAAAHUAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAA/WlwcnAAAADd"
    "aXBjbwAAAHZodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAqQgEBA3AAAAMAkAAAAwAA"
    "AwAeoCCBBZbq5Ka5uAhoMCAAAAMDIAAAAwAhYgABAAZEAcFzwIkAAAATY29scm5jbHgAAQANAAaAAAAAFGlzcGUAAAAAAAAAQAAAAEAAAAAoY2xh"
    "cAAAAEAAAAABAAAAIAAAAAEAAAAAAAAAAv///+AAAAACAAAAEHBpeGkAAAAAAwgICAAAABhpcG1hAAAAAAAAAAEAAQWBAgMFhAAAAH1tZGF0AAAA"
    "cSgBrwngOSMkv//6Mb//+EaeQ/a5hcF//g8Wff4V/n/+ze9RXZWFbILbD0Opm8R2/qm/EqRhs0lk1uPxAzLY2gjY37MO7eK5BhNXY9wvM5r6IBgH"
    "ij0hse84jiQ9+d7o0P4za2n34T+L/A4yy2T7lHcC"
)


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def create_two_color_image(size=(64, 32)):
    image = Image.new("RGB", size, RED)
    image.paste(BLUE, (size[0] // 2, 0, *size))
    return image


def compute_mean_error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def load_corner_pixel(image):
    return load_image(image).getpixel((0, 0))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000"])
@pytest.mark.parametrize("name", ["a.JPG", "a.png"])
def test_the_format_is_detected_from_content(make_file, image_format, name):
    assert (
        compute_mean_error(
            load_image(make_file(name, encode_image(create_two_color_image(), image_format))), create_two_color_image()
        )
        < 5
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "to_stored_layout"),
    list(
        enumerate(
            [
                lambda a: a,
                lambda a: a[:, ::-1],
                lambda a: a[::-1, ::-1],
                lambda a: a[::-1],
                lambda a: a.swapaxes(0, 1),
                lambda a: np.rot90(a),
                lambda a: a[::-1, ::-1].swapaxes(0, 1),
                lambda a: np.rot90(a, -1),
            ],
            1,
        )
    ),
)
def test_every_orientation_gives_the_upright_pixels_also_when_opened_twice(image_format, orientation, to_stored_layout):
    upright = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    exif = Image.Exif()
    exif[0x0112] = orientation
    opened = load_image(
        encode_image(Image.fromarray(to_stored_layout(upright)), image_format, exif=exif, lossless=True)
    )
    assert np.array_equal(opened, upright)
    assert np.array_equal(load_image(opened), upright)


def test_real_photos_in_all_orientations_agree(public_data):
    first, *others = (load_image(path, 100) for path in sorted((public_data / "exif-orientation").glob("*.jpg")))
    assert len(others) == 7
    assert max(compute_mean_error(first, other) for other in others) < 2  # Each shows its own number.


def test_transparency_is_composited_on_white():
    assert load_corner_pixel(encode_image(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG")) == WHITE
    assert load_corner_pixel(encode_image(Image.new("LA", (2, 2), (0, 128)), "PNG")) == (127, 127, 127)
    assert load_corner_pixel(encode_image(Image.new("P", (2, 2), 0), "GIF", transparency=0)) == WHITE
    assert load_corner_pixel(encode_image(Image.new("RGB", (2, 2), RED), "PNG", transparency=RED)) == WHITE


@pytest.mark.parametrize(
    ("mode", "value", "image_format"),
    [
        ("L", 100, "JPEG"),
        ("I;16", 25700, "PNG"),
        ("I;16B", 25700, "TIFF"),
        ("I", 25700, "TIFF"),
        ("F", 100 / 255, "TIFF"),
        ("F", 100.0, "TIFF"),
        ("CMYK", (0, 0, 0, 155), "JPEG"),
    ],
)
def test_a_gray_level_is_preserved_in_every_mode(mode, value, image_format):
    assert load_corner_pixel(encode_image(Image.new(mode, (8, 8), value), image_format)) == (100, 100, 100)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF"])
@pytest.mark.parametrize(
    ("fills", "outline", "expected"),
    [
        (["white"], None, (0, 0, 0)),
        ([RED, "white"], None, (0, 0, 0)),
        (["black", "white"], None, (128, 128, 128)),
        (["black"], None, WHITE),
        (["white"], "black", WHITE),
    ],
)
def test_the_background_contrasts_with_artwork_on_transparency(image_format, fills, outline, expected):
    image = Image.new("RGBA", (900, 300))
    for index, fill in enumerate(fills):
        ImageDraw.Draw(image).ellipse((50 + 400 * index, 50, 400 + 400 * index, 250), fill, outline, 8)
    assert load_corner_pixel(encode_image(image, image_format, lossless=True)) == expected


GRADIENT = np.linspace(0, 0.9, 20 * 30 * 3).reshape(20, 30, 3)


@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
@pytest.mark.parametrize("image_format", ["TIFF", "PNG"])
def test_fewer_bits_in_a_16_bit_file_use_the_full_range(image_format, bit_count):
    values = (GRADIENT[..., 0] * (2**bit_count - 1)).astype(np.uint16)
    assert (
        compute_mean_error(
            load_image(encode_image(Image.fromarray(values), image_format)).getchannel(0), GRADIENT[..., 0] * 255
        )
        < 1
    )


def encode_tiff(values, **options):
    pytest.importorskip("tifffile").imwrite(file := io.BytesIO(), values, photometric="rgb", **options)
    return file.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("bit_count", "tolerance"), [(12, 8), (16, 1)])
def test_12_bit_rgb_in_a_16_bit_tiff_is_not_black(compression, bit_count, tolerance):
    content = encode_tiff((GRADIENT * (2**bit_count - 1)).astype(np.uint16), compression=compression)
    assert compute_mean_error(load_image(content), GRADIENT * 255) < tolerance


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"compression": "zlib", "predictor": True}, {"planarconfig": "separate"}])
def test_floating_point_rgb_tiff_is_read_upright(dtype, options):
    values = np.rot90(GRADIENT).astype(dtype)
    values = values.transpose(2, 0, 1) if "planarconfig" in options else values
    content = encode_tiff(values, extratags=[(274, "H", 1, 6, True)], **options)
    assert compute_mean_error(load_image(content), GRADIENT * 255) < 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_scan_data(options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 130, 3), np.uint8))
    content = encode_image(noise, "JPEG", **options)
    for missing_count in (1, 2):
        for min_side in (None, 12):
            assert load_image(content[:-missing_count], min_side) == load_image(content, min_side)
    for end in (-50, len(content) // 2, *([content.rindex(b"\xff\xd2")] if "restart_marker_rows" in options else [])):
        with pytest.raises(PictureError, match="truncated"):
            load_image(content[:end])


def test_a_png_with_megabytes_of_compressed_xmp_is_read():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "<a/>" * 2_000_000, zip=True)
    assert load_corner_pixel(encode_image(create_two_color_image(), "PNG", pnginfo=metadata)) == RED


def test_an_oversize_image_prints_no_python_warning(make_file):
    png = encode_image(Image.new("1", (1, 1)), "PNG")
    chunk = b"IHDR" + struct.pack(">II", 17_000, 17_000) + png[24:29]
    path = make_file("a.png", png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:])
    result = subprocess.run([sys.executable, "-m", "cutline", "inspect", path], capture_output=True, text=True)
    assert "250 megapixels" in result.stdout + result.stderr and "Warning" not in result.stderr


def test_values_outside_common_ranges_are_min_max_scaled():
    heights = Image.fromarray(np.array([[-400, 0, 600, np.nan]], np.float32))
    assert np.asarray(load_image(heights))[0, :3, 0].tolist() == [0, 102, 255]


def test_a_color_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, color in ((swapped, BLUE), (srgb, RED), (b"junk", RED)):
        assert load_corner_pixel(
            encode_image(Image.new("RGB", (2, 2), RED), "PNG", icc_profile=profile)
        ) == pytest.approx(color, abs=1)


@pytest.mark.parametrize("image_format", ["GIF", "TIFF", "PNG"])
def test_the_first_frame_is_used(image_format):
    first, second = (Image.new("RGB", (4, 4), color) for color in (RED, BLUE))
    assert load_corner_pixel(encode_image(first, image_format, save_all=True, append_images=[second])) == RED


def test_a_large_jpeg_is_downscaled_to_at_least_min_side():
    content = encode_image(create_two_color_image((2000, 1000)), "JPEG")
    assert [load_image(content, side).size for side in (None, 224, 251)] == [(2000, 1000), (500, 250), (1000, 500)]


def test_an_in_memory_image_is_not_modified():
    image = Image.open(io.BytesIO(encode_image(create_two_color_image((800, 800)), "JPEG")))
    assert load_image(image, 100) is not image
    assert image.size == (800, 800)
    assert "jfif" in image.info


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "message"), [(14_200, "truncated"), (16_000, "250 megapixels"), (60_000, "250 mega")])
def test_the_pixel_limit_is_checked_in_the_header(side, message):
    png = encode_image(Image.new("1", (1, 1)), "PNG")
    chunk = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(PictureError, match=message):
        load_image(png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:42])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (encode_image(create_two_color_image((640, 640)), "JPEG")[:-900], "truncated"),
    ],
    ids=["empty", "html", "truncated"],
)
def test_a_bad_file_is_refused_with_the_reason(make_file, content, message):
    with pytest.raises(PictureError, match=message):
        load_image(make_file("a.jpg", content))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
@pytest.mark.parametrize("function", [load_image, compute_content_key])
def test_a_named_pipe_is_rejected_without_blocking(tmp_path, function):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(PictureError, match="regular file"):
        function(tmp_path / "a.jpg")


def test_heic_is_read_under_any_name(make_file):
    pytest.importorskip("pi_heif")
    assert compute_mean_error(load_image(make_file("a.jpg", HEIC), 16), create_two_color_image()) < 5


def build_dng(preview, orientation):
    """A DNG file: a black mosaic, and a JPEG preview if one is given."""

    def encode_ifd(tags):
        entries = (
            struct.pack("<HHII", tag, *(value if isinstance(value, tuple) else (4, 1, value)))
            for tag, value in sorted(tags.items())
        )
        return struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)

    mosaic = bytes(2 * 128 * 96)
    camera_tags = {274: (3, 1, orientation), 271: (2, 4, 0x00434241), 272: (2, 4, 0x00434241), 50706: (1, 4, 0x0401)}
    raw_tags = {254: 0, 256: 128, 257: 96, 258: 16, 259: 1, 262: 32803, 273: 1024, 277: 1, 279: len(mosaic)}
    raw_tags |= {33421: (3, 2, 0x00020002), 33422: (1, 4, 0x02010100)}
    preview_tags = {
        254: 1,
        256: 64,
        257: 32,
        258: 8,
        259: 7,
        262: 6,
        273: 1024 + len(mosaic),
        277: 3,
        279: len(preview),
    }
    first = preview_tags | {330: 512} if preview else raw_tags
    header_bytes = (b"II*\0\x08\0\0\0" + encode_ifd(first | camera_tags)).ljust(512, b"\0") + encode_ifd(
        raw_tags
    ).ljust(512, b"\0")
    return header_bytes + mosaic + preview


@pytest.mark.parametrize(("orientation", "angle"), [(1, 0), (3, 180), (6, -90), (8, 90)])
def test_raw_is_read_upright_through_its_preview(make_file, orientation, angle):
    pytest.importorskip("rawpy")
    path = make_file("a.DNG", build_dng(encode_image(create_two_color_image(), "JPEG"), orientation))
    assert compute_mean_error(load_image(path), create_two_color_image().rotate(angle, expand=True)) < 5


def test_raw_without_a_preview_is_developed(make_file):
    pytest.importorskip("rawpy")
    assert load_image(make_file("a.dng", build_dng(b"", 6))).size == (48, 64)


@pytest.mark.parametrize(("module", "name"), [("pi_heif", "a.heic"), ("rawpy", "a.nef")])
def test_a_missing_decoder_is_reported_with_its_install_command(make_file, monkeypatch, module, name):
    pytest.importorskip(module)  # An extra without a build for this Python has another message.
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(PictureError, match=f"needs the extra .*{module.replace('_', '-')}"):
        load_image(make_file(name, HEIC if module == "pi_heif" else encode_image(create_two_color_image(), "TIFF")))


def test_the_content_key_depends_on_the_content_and_not_the_name(make_file, tmp_path):
    first = make_file("a.png")
    assert len(bytes.fromhex(compute_content_key(first))) == 16
    assert (
        compute_content_key(first)
        == compute_content_key(make_file("b.png", first.read_bytes()))
        == compute_content_key(first.read_bytes())
    )
    assert compute_content_key(first) != compute_content_key(make_file("c.png"))
    assert compute_content_key(create_two_color_image()) == compute_content_key(create_two_color_image())
    assert compute_content_key(Image.new("RGB", (2, 3))) != compute_content_key(Image.new("RGB", (3, 2)))
    with pytest.raises(PictureError, match="no such file"):
        compute_content_key(tmp_path / "absent.png")
