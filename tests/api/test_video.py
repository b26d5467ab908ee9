"""`caption` and `search` on clips."""

import json
import shutil

import pytest

import cutline
from cutline.errors import CutlineError
from cutline.media.clips.frames import ClipFrame, find_scenes
from cutline.media.images import FileImage, load_image
from cutline.retrieval import collection
from tests.clips import BLUE, GREEN, RED, create_frames, get_center_color, write_gif, write_video
from tests.searching import count_encodings


@pytest.fixture(scope="module")
def model(tiny_smolvlm):
    return cutline.load(tiny_smolvlm)


@pytest.fixture
def directory(tmp_path):
    """A clip of three scenes, a Live Photo and a damaged clip."""
    write_video((directory := tmp_path / "phone") / "trip.mp4")
    write_video(directory / "IMG_1.MOV", [(GREEN, 1)])
    next(create_frames([((250, 250, 0), 1)])).save(directory / "IMG_1.JPG")
    (directory / "broken.mp4").write_bytes(b"not a video")
    return directory


@pytest.mark.parametrize(
    ("mode", "sidecar"), [("txt", "trip.txt"), *((mode, "trip.mp4.xmp") for mode in ("xmp", "embed", "lightroom"))]
)
def test_a_clip_gets_one_caption_in_a_sidecar_and_is_not_modified(model, directory, mode, sidecar):
    if mode in ("embed", "lightroom") and not shutil.which("exiftool"):
        pytest.skip("needs exiftool")
    contents = {path: path.read_bytes() for path in directory.iterdir() if path.suffix != ".JPG"}
    results = model.caption(directory, write=mode)
    assert [row.image for row in results if not row.error] == ["IMG_1.JPG", "trip.mp4"]
    assert [problem.where for problem in results.problems] == ["broken.mp4"]
    assert results[-1].caption == model.caption(load_image(directory / "trip.mp4"))[0].caption
    assert (directory / sidecar).exists()
    assert {path: path.read_bytes() for path in contents} == contents
    assert model.caption(directory, write=mode).earlier == 2


def test_a_video_does_not_take_the_sidecar_of_an_image_with_its_stem(model, directory):
    shutil.copy(directory / "IMG_1.JPG", directory / "trip.jpg")
    model.caption(directory / "trip.jpg", write="xmp")
    content = (directory / "trip.jpg.xmp").rename(directory / "trip.xmp").read_bytes()
    assert model.caption(directory / "trip.mp4", write="xmp").done == 1
    assert (directory / "trip.mp4.xmp").exists()
    assert (directory / "trip.xmp").read_bytes() == content


def test_a_webvtt_file_has_an_escaped_cue_for_each_scene_and_resumes(model, directory):
    clip, out, options = directory / "trip.mp4", directory / "trip.vtt", {"template": "<b> --> & {stem}\n\n{caption}"}

    def interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.caption(clip, out=out, batch_size=1, each=interrupt, **options)
    results = model.caption(clip, out=out, **options)
    assert (results.earlier, [row.image for row in results]) == (1, [f"{clip}#t=3.0,6.0", f"{clip}#t=7.0,9.0"])
    header, *cues = [block.splitlines() for block in out.read_text().split("\n\n")]
    assert header == ["WEBVTT"]
    assert [times for times, _ in cues] == [f"00:00:0{a}.000 --> 00:00:0{b}.000" for a, b in ((1, 3), (3, 6), (7, 9))]
    assert all(text.startswith("&lt;b&gt; --&gt; &amp; trip ") for _, text in cues)
    with pytest.raises(CutlineError, match="other settings"):
        model.caption(directory / "IMG_1.MOV", out=out, **options)
    out.write_text(edited_text := out.read_text().replace("trip", "holiday"))
    with pytest.raises(CutlineError, match="has been changed"):
        model.caption(clip, out=out, **options)
    assert out.read_text() == edited_text
    assert model.caption(clip, out=out, overwrite=True).done == 3


@pytest.mark.parametrize(
    ("name", "message"), [("", "one clip"), ("IMG_1.JPG", "one clip"), ("broken.mp4", "not a video")]
)
def test_a_webvtt_file_needs_one_readable_clip(model, directory, name, message):
    with pytest.raises(CutlineError, match=message):
        model.caption(directory / name, out=directory / "a.vtt")
    assert not (directory / "a.vtt").exists()


def test_search_returns_each_clip_once_with_the_time_of_its_best_scene(tiny_siglip, directory, tmp_path, monkeypatch):
    write_gif(directory / "loop.gif", [(BLUE, 2), (RED, 1)])
    monkeypatch.setattr(collection, "_EXTRA_CANDIDATES", 0)
    monkeypatch.setattr(collection, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    library = cutline.Library(directory, model=tiny_siglip)
    assert (len(library), [problem.where for problem in library.problems]) == (3, ["broken.mp4"])
    for start, end in ((1, 3), (3, 6), (7, 9)):
        example = load_image(ClipFrame(FileImage(directory / "trip.mp4"), start + 0.5))
        hits = {hit.image: hit for hit in library.search(like=example, top=3, nearest=True)}
        assert start <= hits["trip.mp4"].timestamp < end
        assert hits["IMG_1.JPG"].timestamp is None
        assert start == 7 or (hits["loop.gif"].timestamp >= 2) == (start == 1)
    with count_encodings() as encoded_images:
        for name in ("hits.json", "hits.csv", "hits.html"):
            cutline.search(directory, like=example, nearest=True, model=tiny_siglip, out=tmp_path / name)
    assert not encoded_images
    rows = {row["image"]: row for row in json.loads((tmp_path / "hits.json").read_text())}
    assert (rows["trip.mp4"]["timestamp"], "timestamp" in rows["IMG_1.JPG"]) == (hits["trip.mp4"].timestamp, False)
    assert f",{hits['trip.mp4'].timestamp}\n" in (tmp_path / "hits.csv").read_text()
    assert "00:00:07" in (tmp_path / "hits.html").read_text()


def test_a_hit_has_the_time_of_the_matching_scene_if_the_main_frame_is_in_another(tiny_siglip, tmp_path, monkeypatch):
    path = write_video(tmp_path / "clips" / "a.mp4", [(RED, 15), (BLUE, 1), (RED, 14), (GREEN, 18)])
    # As in a large video, the main frame is selected from samples 2 seconds apart, which join the two red scenes.
    for name in ("_MAX_FULL_DECODE_PIXELS", "_MAX_SPARSE_FULL_DECODE_PIXELS"):
        monkeypatch.setattr(f"cutline.media.clips.video.{name}", 0)
    main_frame = load_image(path)
    assert get_center_color(main_frame) == RED
    assert [scene[:2] for scene in find_scenes(FileImage(path))] == [(0, 15), (15, 16), (16, 30), (30, 48)]
    (hit,) = cutline.Library(path.parent, model=tiny_siglip).search(like=main_frame, nearest=True)
    assert get_center_color(load_image(ClipFrame(FileImage(path), hit.timestamp))) == RED


def test_a_clip_whose_scenes_are_not_indexed_is_a_hit_without_a_timestamp(tiny_siglip, tmp_path, monkeypatch):
    path = write_video(tmp_path / "clips" / "a.mp4")
    monkeypatch.setattr(collection, "select_frame", lambda clip, timestamp: ClipFrame(clip, timestamp + 1000))
    library = cutline.Library(path.parent, model=tiny_siglip)
    assert [problem.where for problem in library.problems] == ["a.mp4"]
    (hit,) = library.search(like=load_image(path), nearest=True)
    assert (hit.image, hit.timestamp) == ("a.mp4", None)
