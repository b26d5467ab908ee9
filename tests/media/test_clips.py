"""Videos and animated GIFs: scenes, frames, damaged files, and which files of a directory are items."""

import io
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from cutline.annotations.image_keys import hash_pixels
from cutline.datasets.read import read_dataset
from cutline.media.clips import frames, video
from cutline.media.clips.frames import ClipFrame, find_scenes
from cutline.media.clips.scenes import detect_scenes
from cutline.media.images import FileImage, PictureError, compute_content_key, load_image
from tests.clips import (
    BLACK,
    BLUE,
    GREEN,
    RED,
    SCENE_TIMES,
    av,
    create_frames,
    get_center_color,
    write_gif,
    write_video,
)

FORMATS = {
    "a.mp4": {},
    "a.MOV": {"codec": "libx265"},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx-vp9", "options": {"live": "1"}},  # No duration or index, as a browser records it.
    "a.avi": {"codec": "mpeg4"},
    "a.MTS": {},
    "fragmented.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
}


@pytest.fixture
def intra_frames_only(monkeypatch):
    """Treat every video as a large one."""
    monkeypatch.setattr(video, "_MAX_FULL_DECODE_PIXELS", 0)
    monkeypatch.setattr(video, "_MAX_SPARSE_FULL_DECODE_PIXELS", 0)


def assert_scenes(path, scenes):
    assert np.array([scene[:2] for scene in scenes]) == pytest.approx(np.array(SCENE_TIMES), abs=0.11)
    colors = [get_center_color(load_image(ClipFrame(FileImage(path), scene.key_time))) for scene in scenes]
    assert colors == [RED, BLUE, GREEN]


@pytest.mark.parametrize("name", [*FORMATS, "a.gif"])
def test_scenes_end_at_cuts_and_exclude_black_frames(tmp_path, name):
    path = write_gif(tmp_path / name) if name == "a.gif" else write_video(tmp_path / name, **FORMATS[name])
    assert_scenes(path, find_scenes(FileImage(path)))
    assert get_center_color(load_image(path)) == BLUE  # The longest scene


@pytest.mark.parametrize("name", FORMATS)
def test_a_large_video_is_decoded_only_at_intra_frames(tmp_path, intra_frames_only, name):
    path = write_video(tmp_path / name, **FORMATS[name])
    with path.open("rb") as file:
        samples, duration = video.VideoReader(file).sample_frames(0, 100)
        assert video.VideoReader(file).sample_frames(samples[5].time + 0.05, 1)[0] == samples[6:7]
    assert len(samples) < 15
    assert_scenes(path, detect_scenes(samples, duration))


def test_the_main_frame_of_a_long_video_reads_a_small_part_of_it(tmp_path, intra_frames_only):
    with av.open(write_video(tmp_path / "a.mp4", [(RED, 1)])) as source, av.open(tmp_path / "b.mp4", "w") as output:
        stream, time_base = output.add_stream_from_template(source.streams[0]), source.streams[0].time_base
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in source.demux() if p.size]
        filler = (10_000).to_bytes(4) + b"\x0c".ljust(10_000, b"\xff")  # An H.264 NAL unit that decoders skip
        for second in range(600):
            for content, pts, dts, is_keyframe in packets:
                packet = av.Packet(content if is_keyframe else content + filler)
                packet.pts, packet.dts = (time + int(second / time_base) for time in (pts, dts))
                packet.stream, packet.time_base, packet.is_keyframe = stream, time_base, is_keyframe
                output.mux(packet)
    read_sizes = []

    class CountingFile(io.FileIO):
        def read(self, size):
            read_sizes.append(size)
            return super().read(size)

    class CountingImage(FileImage):
        def open_stream(self):
            return CountingFile(self.path)

    assert get_center_color(load_image(CountingImage(tmp_path / "b.mp4"))) == RED
    assert sum(read_sizes) < (tmp_path / "b.mp4").stat().st_size / 5


def test_sampling_continues_over_several_requests(tmp_path):
    path = write_video(tmp_path / "a.mp4", [(RED, 4), (GREEN, 6)])  # Exactly one request's samples
    assert frames._SAMPLES_PER_REQUEST == 100
    assert [scene[:2] for scene in find_scenes(FileImage(path))] == [(0, 4), (4, 10)]


def test_a_black_clip_has_one_scene_and_a_still_gif_has_none(tmp_path):
    assert [scene[:2] for scene in find_scenes(FileImage(write_video(tmp_path / "a.mp4", [(BLACK, 2)])))] == [(0, 2)]
    assert find_scenes(FileImage(write_gif(tmp_path / "a.gif", [(RED, 0.1)]))) == []


@pytest.mark.parametrize(
    ("degrees", "is_mirrored", "method"),
    [(90, False, "ROTATE_90"), (-90, False, "ROTATE_270"), (180, False, "ROTATE_180"), (0, True, "FLIP_LEFT_RIGHT")],
)
def test_a_frame_is_upright(tmp_path, degrees, is_mirrored, method):
    path = write_video(
        tmp_path / "a.mp4", [(RED, 0.1)], configure=lambda s: s.set_display_rotation(degrees, is_mirrored)
    )
    expected = next(create_frames([(RED, 0.1)])).transpose(Image.Transpose[method])
    assert np.abs(np.asarray(load_image(path), int) - expected).mean() < 5


def test_an_hdr_frame_is_converted_to_standard_range(tmp_path):
    def configure(stream):
        stream.cctx.color_trc, stream.cctx.color_primaries = 18, 9  # HLG and BT.2020, as in H.273

    color = (150, 110, 90)
    red, _, blue = load_image(write_video(tmp_path / "a.mp4", [(color, 0.1)], configure=configure)).getpixel((32, 24))
    assert red > 175 and red - blue > 75  # Brighter and more saturated than the stored values


def test_a_frame_has_square_pixels(tmp_path):
    def configure(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    assert load_image(write_video(tmp_path / "a.mp4", [(RED, 0.1)], configure=configure)).size == (96, 48)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.mp4", lambda content: b"", "not a video"),
        ("a.mp4", lambda content: content[:30], "not a video"),
        ("a.mp4", lambda content: content[:-2000], "truncated"),
        ("a.mkv", lambda content: content[:-2000], "truncated"),
        ("a.mp4", lambda content: content[:-3000] + bytes(3000), "damaged"),
    ],
)
def test_a_damaged_video_is_an_error(tmp_path, name, damage, message):
    path = write_video(tmp_path / name, options={"movflags": "faststart"} if name == "a.mp4" else None)
    path.write_bytes(damage(path.read_bytes()))
    for read_clip in (load_image, find_scenes):
        with pytest.raises(PictureError, match=message):
            read_clip(FileImage(path))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.MTS\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{directory}/other.MTS\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, make_file, playlist):
    write_video(tmp_path / "other.MTS")
    with pytest.raises(PictureError, match="not a video in a supported format"):
        load_image(make_file("a.mp4", playlist.format(directory=tmp_path)))


def test_a_name_is_not_parsed_as_a_protocol(tmp_path, monkeypatch):
    write_video(tmp_path / "other.mp4", [(GREEN, 0.1)])
    write_video(tmp_path / "a.mp4", [(RED, 0.1)]).rename(tmp_path / "concat:other.mp4")
    monkeypatch.chdir(tmp_path)
    assert get_center_color(load_image(tmp_path.relative_to(tmp_path) / "concat:other.mp4")) == RED


def test_a_videos_key_covers_its_size_and_both_ends(make_file):
    content = bytes(4 << 20)
    variants = [content, b"x" + content[1:], content[:-1] + b"x", content + b"\0"]
    assert len({compute_content_key(make_file("a.mp4", variant)) for variant in variants}) == 4


def test_the_stored_pixel_hash_of_a_gif_is_of_its_first_frame(tmp_path):
    still_gif = write_gif(tmp_path / "b.gif", [(RED, 0.1)])
    assert hash_pixels(write_gif(tmp_path / "a.gif", [(RED, 1), (BLUE, 2)])) == hash_pixels(still_gif)


def test_the_clip_of_a_live_photo_is_not_an_item(tmp_path, make_file):
    for name in ("IMG_1.HEIC", "IMG_2.JPG", "talk.jpg", "vite.config.mts"):
        make_file(name)
    for name, seconds in (("IMG_1.MOV", 3), ("IMG_2.MP4", 3), ("IMG_3.MOV", 3), ("talk.mp4", 9)):
        write_video(tmp_path / name, [(RED, seconds)])
    expected_names = ["IMG_1.HEIC", "IMG_2.JPG", "IMG_3.MOV", "talk.jpg", "talk.mp4"]
    assert [sample.name for sample in read_dataset(tmp_path).samples] == expected_names
    samples = read_dataset(tmp_path / "IMG*", require_texts=False).samples
    assert [sample.image.path.name for sample in samples] == expected_names[:3]
    assert len(read_dataset(tmp_path / "IMG_1.MOV").samples) == 1


def test_without_the_extra_videos_are_skipped_with_one_message(tmp_path, make_file, monkeypatch, capsys):
    path = write_video(tmp_path / "a.mp4")
    for name in ("b/b.mov", "IMG_1.JPG", "IMG_1.MOV"):
        make_file(name)
    gif_path = write_gif(tmp_path / "c.gif")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, video.__name__)
    assert [sample.name for sample in read_dataset(tmp_path).samples] == ["IMG_1.JPG", "c.gif"]
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("Skipped 2 videos. Reading video needs the extra video. Install it with")
    assert get_center_color(load_image(gif_path)) == BLUE
    with pytest.raises(PictureError, match="needs the extra video"):
        load_image(path)
