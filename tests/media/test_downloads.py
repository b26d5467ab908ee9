"""Downloading image URLs from a loopback HTTP server."""

import os
import signal
import sys
import threading
import time
import zlib
from contextlib import nullcontext, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.media import downloads
from cutline.media.images import PictureError
from cutline.media.urls import redact_url


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, kind = self.server, self.path.split("/")[1]
        server.requests.append((self.path, time.monotonic()))
        is_first_request = [path for path, _ in server.requests].count(self.path) == 1
        with suppress(OSError):
            match kind:
                case "busy" if is_first_request:
                    self.send_reply(429, b"", {"Retry-After": "1"})
                case "unavailable":
                    self.send_reply(503, b"", {"Retry-After": formatdate(time.time() + 3600, usegmt=True)})
                case "truncated" if is_first_request:
                    self.send_reply(200, server.image_bytes[:20], {"Content-Length": len(server.image_bytes)})
                case "404" | "500":
                    self.send_reply(int(kind), b"")
                case "moved" | "file" | "loop":
                    locations = {"moved": "/ok/a.jpg", "file": "file:///a.jpg", "loop": self.path}
                    self.send_reply(302, b"", {"Location": locations[kind]})
                case "page" | "invalid" | "large":
                    self.send_reply(200, {"page": b"<html>Log in", "invalid": b"{}", "large": b"x" * 5000}[kind])
                case "slow":
                    self.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
                    while not server.shutdown_event.wait(0.02):
                        self.wfile.write(b"x")
                case "etag" | "dated":
                    checksum = zlib.crc32(server.image_bytes)
                    name, condition, value = {
                        "etag": ("ETag", "If-None-Match", f'"{checksum}"'),
                        "dated": ("Last-Modified", "If-Modified-Since", formatdate(checksum % 10**9, usegmt=True)),
                    }[kind]
                    is_current = self.headers[condition] == value
                    self.send_reply(
                        304 if is_current else 200, b"" if is_current else server.image_bytes, {name: value}
                    )
                case "video":
                    self.send_reply(200, bytes(5000), {"Content-Type": "video/mp4"})
                case "frame":
                    self.send_reply(200, server.image_bytes, {"Content-Type": "image/png"})
                case "localhost":
                    self.send_reply(302, b"", {"Location": f"http://localhost:{server.server_port}/ok/a.jpg"})
                case "concurrent":
                    server.barrier.wait(10)
                    self.send_reply(200, server.image_bytes)
                case _:
                    self.send_reply(200, server.image_bytes)

    def send_reply(self, status, body, headers=None):
        self.server.statuses.append(status)
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(make_file, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0.01, 0.01))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.shutdown_event, server.barrier = [], threading.Event(), threading.Barrier(4)
        server.statuses = []
        server.image_bytes, server.base_url = (
            make_file("served.png").read_bytes(),
            f"http://127.0.0.1:{server.server_port}",
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()


@pytest.fixture
def write_table(make_file, server):
    return lambda *paths: make_file(
        "a.csv", "link,caption\n" + "".join(f"{server.base_url}/{p},A dog\n" for p in paths)
    )


def read_with_downloads(path):
    return read_dataset(path, DataOptions(download=True))


def test_without_download_no_request_is_sent_and_the_option_is_suggested_once(write_table, server, make_file):
    path = write_table("ok/a.jpg?v=1", "ok/b.jpg?v=1")
    with pytest.raises(CutlineError, match="`download=True` to fetch all 2"):
        read_dataset(path)
    assert len(read_dataset(path, require_images=False).samples) == 2
    (problem,) = read_dataset(
        [path, make_file("c.jpg"), make_file("c.txt", "A cat")], DataOptions(images=make_file("x/b.jpg").parent)
    ).problems
    assert "`download`" in problem.message and problem.where.endswith("a.jpg?v=1")
    assert not server.requests


def test_local_copies_are_found_by_name_unless_two_urls_share_it(write_table, server, make_file):
    copy = make_file("copies/my dog.jpg")
    make_file("copies/b.jpg")
    path = write_table("ok/my%20dog.jpg?v=1", "2023/b.jpg", "2024/b.jpg")
    assert read_dataset(path, DataOptions(images=copy.parent, download=True)).samples[0].image.path == copy
    assert sorted(request_path for request_path, _ in server.requests) == ["/2023/b.jpg", "/2024/b.jpg"]


def test_images_are_downloaded_concurrently_and_once(write_table, server):
    paths = [f"concurrent/{number}.jpg?v=1" for number in range(4)]
    dataset = read_with_downloads(write_table(*paths, paths[0], "ok/new"))
    assert [sample.name for sample in dataset.samples] == [f"{server.base_url}/{path}" for path in (*paths, "ok/new")]
    assert {sample.image.path.read_bytes() for sample in dataset.samples} == {server.image_bytes}
    assert len(server.requests) == 5 and not dataset.problems


def test_transient_errors_are_retried_after_the_retry_after_delay(write_table, server):
    dataset = read_with_downloads(write_table("busy/a.jpg", "truncated/a.jpg", "moved/a.jpg"))
    assert [sample.image.path.read_bytes() for sample in dataset.samples] == [server.image_bytes] * 3
    first, second = (request_time for path, request_time in server.requests if "busy" in path)
    assert second - first >= 1


@pytest.mark.parametrize(
    ("kind", "reason", "request_count"),
    [
        ("404", "404 Not Found", 1),
        ("500", "tried 3 times", 3),
        ("unavailable", "again in 60 minutes", 1),
        ("file", "not http or https", 1),
        ("loop", "redirects", 11),
        ("page", "HTML", 1),
        ("invalid", "not an image", 1),
        ("large", "over the limit", 1),
        ("slow", "timed out", 3),
    ],
)
def test_a_failure_is_reported_and_not_cached_and_other_downloads_continue(
    write_table, server, monkeypatch, kind, reason, request_count
):
    monkeypatch.setattr(downloads, "MAX_IMAGE_BYTES", 1000)
    if kind == "slow":
        monkeypatch.setattr(downloads, "ATTEMPT_TIMEOUT_SECONDS", 0.7)
    dataset = read_with_downloads(write_table(f"{kind}/a.jpg", "ok/b.jpg"))
    (problem,) = dataset.problems
    assert problem.is_failure and problem.where == dataset.samples[0].name and reason in problem.message
    assert [sample.image.path.exists() for sample in dataset.samples] == [False, True]
    assert len(server.requests) == request_count + 1


@pytest.mark.parametrize(("name", "request_count"), [("a.mp4", 0), ("a.MOV#t=1", 0), ("a.mp4?v=1", 1)])
def test_a_video_url_is_refused_before_its_content_is_read(write_table, server, monkeypatch, name, request_count):
    monkeypatch.setattr(downloads, "MAX_IMAGE_BYTES", 1000)  # Reading the video would exceed it.
    dataset = read_with_downloads(write_table(f"video/{name}", "frame/a.mp4?format=png", "ok/b.jpg", "ok/c.jpg"))
    (problem,) = dataset.problems
    assert problem.is_failure and "videos are not downloaded" in problem.message
    assert [sample.image.path.exists() for sample in dataset.samples] == [False, True, True, True]
    assert len(server.requests) == request_count + 3


def test_malformed_urls_are_failures(make_file, server):
    names = ["http://127.0.0.1:x/a.jpg", "http://127.0.0.1:99999/a.jpg", "ftp://127.0.0.1/a.jpg"]
    dataset = read_with_downloads(make_file("a.csv", "image,caption\n" + "".join(f"{name},A dog\n" for name in names)))
    assert [problem.where for problem in dataset.problems if problem.is_failure] == names


def test_a_host_is_skipped_after_consecutive_failures(write_table, server):
    assert len(read_with_downloads(write_table(*(f"500/{number}.jpg" for number in range(200)))).problems) == 200
    assert len(server.requests) <= 3 * (downloads.MAX_CONSECUTIVE_FAILURES + downloads.MAX_CONCURRENCY)


def test_a_full_disk_stops_the_downloads(write_table, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(CutlineError, match=r"No space.*CUTLINE_CACHE"):
        read_with_downloads(write_table("ok/a.jpg"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_does_not_wait_for_the_server(write_table, server):
    def interrupt():
        while not server.requests and not server.shutdown_event.wait(0.01):
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        read_with_downloads(write_table("slow/a.jpg"))
    assert time.monotonic() - server.requests[0][1] < 5


@pytest.mark.parametrize(("kind", "unchanged_status"), [("etag", 304), ("dated", 304), ("ok", 200)])
def test_an_image_that_changed_at_the_same_url_is_fetched_again(write_table, server, make_file, kind, unchanged_status):
    (sample,) = read_with_downloads(path := write_table(f"{kind}/a.jpg")).samples
    fingerprint = sample.image.get_fingerprint()
    assert read_with_downloads(path).samples[0].image.get_fingerprint() == fingerprint
    server.image_bytes = make_file("replacement.png").read_bytes()
    assert read_with_downloads(path).samples[0].image.path.read_bytes() == server.image_bytes
    assert server.statuses == [200, unchanged_status, 200]


def test_a_cached_download_is_used_and_logged_when_the_server_fails(write_table, server, monkeypatch):
    read_with_downloads(path := write_table("etag/a.jpg"))
    monkeypatch.setattr(Handler, "do_GET", lambda self: self.send_reply(500, b""))
    monkeypatch.setattr(downloads, "log_info", (messages := []).append)
    dataset = read_with_downloads(path)
    assert not dataset.problems and dataset.samples[0].image.path.read_bytes() == server.image_bytes
    assert "1 image that could not be checked" in messages[0]


@pytest.mark.parametrize(
    ("source", "target", "refused_scope"),
    [
        (["8.8.8.8"], ["1.1.1.1"], None),
        (["10.0.0.1"], ["192.168.0.2", "fe80::1"], None),
        (["127.0.0.1"], ["8.8.8.8"], None),
        (["8.8.8.8"], ["1.1.1.1", "10.0.0.1"], "private"),
        (["8.8.8.8", "10.0.0.2"], ["100.64.0.1"], "private"),
        ([], ["fd00::1"], "private"),
        (["8.8.8.8"], ["::ffff:127.0.0.1"], "loopback"),
        (["10.0.0.1"], ["0.0.0.0"], "loopback"),
        (["10.0.0.1"], ["169.254.1.1"], "link-local"),
    ],
)
def test_a_redirect_may_not_lead_to_a_more_private_address(source, target, refused_scope):
    with pytest.raises(PictureError, match=f"to a {refused_scope} one") if refused_scope else nullcontext():
        downloads.check_redirect(source, target)


def test_a_refused_redirect_is_not_requested(write_table, server, monkeypatch):
    async def resolve_first_host_as_public(url):
        return ["8.8.8.8"] if url.host == "127.0.0.1" else await resolve_host(url)

    resolve_host = downloads._resolve_host
    monkeypatch.setattr(downloads, "_resolve_host", resolve_first_host_as_public)
    (problem,) = read_with_downloads(write_table("localhost/a.jpg")).problems
    assert "from a public host to a loopback one" in problem.message and server.statuses == [302]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://ann:p@ss@host/a@2x.jpg?v=1700000000&width=800", "https://host/a@2x.jpg?v=1700000000&width=800"),
        ("https://host/a.jpg?X-Amz-Date=20260101T000000Z&X-Amz-Signature=ab12", "https://host/a.jpg"),
        ("https://host/a.jpg?sp=r&sv=2022&sig=abc%3D", "https://host/a.jpg"),
        ("https://host/a.jpg?oh=00_AfB3kq9Zx81LmPq7Tt2Vw", "https://host/a.jpg"),
        ("https://host/image?id=7&api_key=abc&Expires=1", "https://host/image?id=7"),
        ("https://host/image?token=abc", "https://host/image"),
        ("https://host/a.jpg;jsessionid=A1?v=2", "https://host/a.jpg?v=2"),
        ("https://host/a.jpg#access_token=abc&state=1", "https://host/a.jpg"),
        ("https://host/image;id=7#page=2", "https://host/image;id=7#page=2"),
        ("s3://key:secret@bucket/a.jpg", "s3://bucket/a.jpg"),
        ("what?token=1.jpg", "what?token=1.jpg"),
    ],
)
def test_redaction_removes_credentials_and_keeps_what_selects_the_image(url, expected):
    assert redact_url(url) == expected


def test_a_signature_in_the_path_is_redacted():
    assert redact_url("https://host/image/upload/s--Ab3_x-9Z--/w_300/a.jpg") == "https://host/image/upload/w_300/a.jpg"


def test_unknown_random_parameters_are_hidden_but_keep_names_distinct():
    first, second = (redact_url(f"https://host/get?f=3kq9Zx81LmPq7Tt2VwAfB{index}") for index in range(2))
    assert first != second and "3kq9" not in first


@pytest.mark.parametrize("download", [False, True])
def test_credentials_in_a_table_reach_the_server_and_nothing_else(make_file, server, download):
    base_url = server.base_url.replace("://", "://ann:hunter2@")
    path = make_file(
        "a.csv", f"link,caption\n{base_url}/ok/a.jpg?signature=hunter3,A dog\n{base_url}/404/b.jpg?token=hunter4,\n"
    )
    dataset = read_dataset(path, DataOptions(download=download), require_images=False)
    assert [sample.name for sample in dataset.samples] == [
        f"{server.base_url}/ok/a.jpg",
        f"{server.base_url}/404/b.jpg",
    ]
    assert dataset.problems and "hunter" not in repr([dataset.problems, [(s.id, s.fields) for s in dataset.samples]])
    assert ("/ok/a.jpg?signature=hunter3" in dict(server.requests)) == download
    with pytest.raises(CutlineError, match=f"such as {server.base_url}/ok/a.jpg. "):
        read_dataset(path)


def test_a_download_that_was_damaged_in_the_cache_is_fetched_again(write_table, server):
    (sample,) = read_with_downloads(path := write_table("ok/a.jpg")).samples
    sample.image.path.write_bytes(server.image_bytes[::-1])
    read_with_downloads(path)
    assert sample.image.path.read_bytes() == server.image_bytes and len(server.requests) == 2
