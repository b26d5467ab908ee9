import itertools
import os
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from cutline.errors import CutlineError
from cutline.media.decoding import pool
from cutline.media.decoding.loading import find_decoding_errors, load_pixels
from cutline.media.images import PictureError

BILINEAR = Image.Resampling.BILINEAR
FAULTY_WORKER_SCRIPT = """
import os, time
from cutline.media.images import BytesImage
from cutline.media.decoding import worker
resize_image, is_decodable = worker.resize_image, worker.is_decodable
def resize_or_fail(source, *options):
    print("output from a library", flush=True)
    if source == BytesImage(b"crash"):
        os._exit(1)
    if source == BytesImage(b"hang"):
        time.sleep(60)
    return resize_image(source, *options)
def check_or_crash(source, max_pixels):
    return os._exit(1) if source == BytesImage(b"crash") else is_decodable(source, max_pixels)
worker._OPERATIONS["resize"], worker.is_decodable = resize_or_fail, check_or_crash
worker.serve_requests()
"""


@pytest.fixture(autouse=True)
def isolated_pool(monkeypatch):
    monkeypatch.setattr(pool, "_idle_workers", idle := {})
    yield
    for decoder in itertools.chain(*idle.values()):
        decoder.close()


@pytest.fixture
def started_processes(monkeypatch):
    started_processes, start = [], pool.DecoderProcess._start_process
    monkeypatch.setattr(
        pool.DecoderProcess, "_start_process", lambda self: started_processes.append(new := start(self)) or new
    )
    return started_processes


@pytest.fixture
def faulty_decoder(monkeypatch):
    monkeypatch.setattr(pool, "_WORKER_COMMAND", (sys.executable, "-c", FAULTY_WORKER_SCRIPT))


@pytest.fixture
def save_gray_image(tmp_path):
    def save_gray_image(gray_level, size=(6, 4)):
        Image.new("L", size, gray_level).save(tmp_path / f"{gray_level}.png")
        return tmp_path / f"{gray_level}.png"

    return save_gray_image


def load_gray_levels(images):
    return [str(r) if isinstance(r, PictureError) else r[0, 0, 0] for r in load_pixels(images, 8, BILINEAR)]


@pytest.mark.parametrize("resample", [BILINEAR, Image.Resampling.LANCZOS])
def test_pixels_match_pillow_for_files_bytes_and_images(tmp_path, resample):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8))
    image.save(path := tmp_path / "a.png")
    results = list(load_pixels([path, path.read_bytes(), image], 16, resample))
    assert np.array_equal(results, [np.asarray(image.resize((16, 16), resample))] * 3)
    assert all(result.dtype == np.uint8 and result.flags.writeable for result in results)


def test_each_input_gets_its_own_result_in_order(save_gray_image, tmp_path):
    images = [
        tmp_path / "absent.jpg" if gray_level % 7 == 3 else save_gray_image(gray_level) for gray_level in range(150)
    ]
    assert load_gray_levels(images) == [
        "no such file" if gray_level % 7 == 3 else gray_level for gray_level in range(150)
    ]


def test_a_single_pixel_and_a_panorama_work(save_gray_image):
    assert load_gray_levels([save_gray_image(1, (1, 1)), save_gray_image(2, (2000, 100))]) == [1, 2]


def test_very_large_images_are_decoded_sequentially_in_one_process(save_gray_image, monkeypatch):
    monkeypatch.setattr(pool, "LARGE_IMAGE_PIXELS", 100)
    calls, submit_resize = [], pool.DecoderProcess.submit_resize
    monkeypatch.setattr(pool.DecoderProcess, "submit_resize", lambda *call: (calls.append(call), submit_resize(*call)))
    assert load_gray_levels([save_gray_image(1, (20, 20)), save_gray_image(2, (20, 20)), save_gray_image(3)]) == [
        1,
        2,
        3,
    ]
    large_image_decoders = [call[0] for call in calls if call[3]]
    assert len(large_image_decoders) == 2 and large_image_decoders[0] is large_image_decoders[1]


@pytest.mark.parametrize(("size", "read_ahead_count"), [(8, 64), (2048, 4)])
def test_reading_ahead_is_bounded_by_pixels(save_gray_image, size, read_ahead_count):
    path, counter = save_gray_image(1), itertools.count()
    results = load_pixels((path for _ in counter), size, BILINEAR)
    assert next(counter) == 0
    next(results)
    results.close()
    assert next(counter) == 1 + read_ahead_count


def test_a_crash_or_timeout_fails_only_one_image(save_gray_image, faulty_decoder, monkeypatch):
    monkeypatch.setattr(pool, "DECODE_TIMEOUT_SECONDS", 2)
    results = load_gray_levels(
        [
            save_gray_image(1),
            b"crash",
            save_gray_image(2),
            save_gray_image(3),
            b"hang",
            save_gray_image(4),
            save_gray_image(5),
        ]
    )
    assert results == [1, "crashed the decoder", 2, 3, "decoding timed out after 2 seconds", 4, 5]


def test_find_decoding_errors_matches_load_pixels(save_gray_image, tmp_path, faulty_decoder, monkeypatch):
    monkeypatch.setattr(pool, "LARGE_IMAGE_PIXELS", 2000)
    Image.effect_noise((64, 64), 50).save(valid_path := tmp_path / "whole.jpg")
    edge_cases = [
        valid_path.read_bytes()[:-200],
        tmp_path / "absent.jpg",
        save_gray_image(1, (50, 50)),
        Image.new("L", (2, 2)),
        b"",
    ]
    images = [*edge_cases, *[valid_path] * 200, b"crash", *edge_cases]
    expected = [gray_level if isinstance(gray_level, str) else None for gray_level in load_gray_levels(images)]
    assert [error and str(error) for error in find_decoding_errors(images)] == expected and sum(
        map(bool, expected)
    ) == 7


def test_a_few_images_are_divided_evenly_among_the_workers(save_gray_image, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    image_counts, submit_check = Counter(), pool.DecoderProcess.submit_check

    def count_and_submit(decoder, batch):
        image_counts[decoder] += len(batch)
        submit_check(decoder, batch)

    monkeypatch.setattr(pool.DecoderProcess, "submit_check", count_and_submit)
    assert list(find_decoding_errors([save_gray_image(1)] * 20)) == [None] * 20
    assert list(image_counts.values()) == [10, 10]


def test_a_worker_is_reused_across_working_directories_until_it_exits(
    save_gray_image, started_processes, monkeypatch, tmp_path
):
    assert load_gray_levels([save_gray_image(1)]) == [1]
    monkeypatch.chdir(tmp_path)
    assert load_gray_levels([relative_path := save_gray_image(2).relative_to(tmp_path)]) == [2] and list(
        find_decoding_errors([relative_path])
    ) == [None]
    assert len(started_processes) == 1
    started_processes[0].kill(), started_processes[0].wait()
    assert load_gray_levels([save_gray_image(3)]) == [3] and len(started_processes) == 2


def test_an_idle_worker_exits_and_restarts_within_a_stream(save_gray_image, started_processes, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_TIMEOUT_SECONDS", 0.05)

    def generate_images_with_pause():
        yield from map(save_gray_image, range(pool.WORKER_COUNT))
        while len(started_processes) < pool.WORKER_COUNT:
            time.sleep(0.01)
        assert [process.wait(20) for process in started_processes] == [0] * pool.WORKER_COUNT
        yield save_gray_image(99)

    assert load_gray_levels(generate_images_with_pause()) == [*range(pool.WORKER_COUNT), 99]


def test_closing_the_generator_kills_a_hung_worker(save_gray_image, faulty_decoder, started_processes):
    results = load_pixels([save_gray_image(1), b"hang", b"hang", b"hang"], 8, BILINEAR)
    next(results)
    start_time = time.monotonic()
    results.close()
    assert started_processes and all(process.wait(2) is not None for process in started_processes)
    assert time.monotonic() - start_time < 2


def test_a_worker_startup_failure_is_fatal(save_gray_image, monkeypatch):
    monkeypatch.setattr(pool, "_WORKER_COMMAND", (sys.executable, "-c", "raise SystemExit(1)"))
    with pytest.raises(CutlineError, match="cannot start"):
        load_gray_levels([save_gray_image(1)])


def test_a_script_without_a_main_guard_runs_once_and_may_abandon_the_stream(save_gray_image, make_file):
    script = """
import sys, pathlib
from cutline.media.decoding.loading import load_pixels
import cutline.api.inspect
results = load_pixels([pathlib.Path(sys.argv[1])] * 500, 8, 2)
print(next(results)[0, 0, 0], {"torch", "pyarrow", "openpyxl", "bs4"} & set(sys.modules))
"""
    result = subprocess.run(
        [sys.executable, make_file("script.py", script), save_gray_image(9)], capture_output=True, text=True, timeout=20
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "9 set()\n", "")
