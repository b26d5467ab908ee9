import io
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from PIL import Image

import cutline
from cutline.api.caption.generator import CaptionGenerator
from cutline.api.explain import explain
from cutline.api.options import GenerationOptions
from cutline.media.decoding.pool import DecoderProcess
from cutline.retrieval import collection
from cutline.server import admission
from cutline.server.services import background, batching
from tests.searching import create_random_images
from tests.serving import TOKEN, wait_until


@contextmanager
def lock_model(client):
    """Hold the model lock, so that caption requests stay pending."""
    with client.app_state.models.acquire_model(client.app_state.models.current):
        yield


@contextmanager
def send_caption_request(client, body, length=None):
    """Send a caption request on its own connection, which closes after the block."""
    with socket.create_connection(("127.0.0.1", client.port), 30) as connection:
        headers = f"POST /api/caption HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
        headers += f"Content-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(headers.encode() + body)
        yield connection


@pytest.fixture
def batch_sizes(monkeypatch):
    """Records the size of each batch that reaches the model."""
    sizes, generate_batches = [], CaptionGenerator.generate_batches
    monkeypatch.setattr(
        CaptionGenerator, "generate_batches", lambda *args: sizes.append(len(args[1])) or generate_batches(*args)
    )
    return sizes


def test_pending_requests_form_one_batch_and_match_the_python_api(
    serve, image_directory, trained_directory, batch_sizes
):
    expected, files = (
        cutline.caption(image_directory, model=trained_directory),
        [path.read_bytes() for path in sorted(image_directory.iterdir())],
    )
    with serve() as client, ThreadPoolExecutor(9) as executor:
        client.wait_for_tasks()
        batch_sizes.clear()
        with lock_model(client):
            futures = [executor.submit(client.post, "/api/caption", content=body) for body in (*files, b"not an image")]
            wait_until(lambda: len(client.app_state.batcher) == 9)
        *successes, failure = (future.result() for future in futures)
        assert batch_sizes == [9]
        assert [response.json()["caption"] for response in successes] == [result.caption for result in expected]
        assert [response.json()["confidence"] for response in successes] == pytest.approx(
            [r.confidence for r in expected], abs=2e-3
        )
        assert (failure.status_code, "not an image" in failure.text) == (400, True)
        assert client.post("/api/caption?prompt=Why", content=files[0]).status_code == 400
        assert client.post("/api/caption", files={"file": files[0]}).status_code == 415
        assert "cutline serve DIRECTORY" in client.get("/api/search?q=red").json()["detail"]


def test_single_request_does_not_wait_after_the_linger_deadline(client, image_directory, monkeypatch):
    image, clock = (image_directory / "001.png").read_bytes(), SimpleNamespace(monotonic=time.monotonic)
    for name, value in {"time": clock, "_MAX_LINGER_SECONDS": 1000, "_LINGER_FRACTION": 1e9}.items():
        monkeypatch.setattr(batching, name, value)
    with lock_model(client):
        batch = [client.app_state.batcher.submit(image, GenerationOptions()) for _ in range(2)]
    assert all(future.result(90).caption for future in batch)
    time.sleep(0.3)  # The batcher records a batch's end time just after it resolves the futures.
    clock.monotonic = lambda: time.monotonic() + 2000
    assert client.app_state.batcher.submit(image, GenerationOptions()).result(30).caption


def test_upload_is_decoded_once_by_a_persistent_process(client, monkeypatch):
    decoder_processes, submit_resize = [], DecoderProcess.submit_resize
    monkeypatch.setattr(
        DecoderProcess, "submit_resize", lambda *args: decoder_processes.append(args[0]) or submit_resize(*args)
    )
    routes = ["caption", "search", "explain", "explain?model=matcher&text=red"]
    for route in routes * 2:
        Image.frombytes("RGB", (8, 8), os.urandom(192)).save(content := io.BytesIO(), "PNG")
        assert client.post(f"/api/{route}", content=content.getvalue()).is_success
    assert len(decoder_processes) == 8 and decoder_processes[:4] == decoder_processes[4:]
    assert [client.post(f"/api/{route}", content=b"not an image").status_code for route in routes] == [400] * 4


def test_request_is_dequeued_when_its_client_disconnects(client, image_directory, batch_sizes):
    image = (image_directory / "001.png").read_bytes()
    with lock_model(client):
        with send_caption_request(client, image):
            wait_until(lambda: len(client.app_state.batcher) == 1)
        wait_until(lambda: len(client.app_state.batcher) == 0)
    assert client.post("/api/caption", content=image).is_success
    assert batch_sizes == [1]


def test_overload_rejects_api_requests_but_not_edits(client, image_directory, monkeypatch):
    image, row = (image_directory / "001.png").read_bytes(), client.get_rows()["001.png"]
    monkeypatch.setattr(admission, "MAX_PENDING_REQUESTS", 2)
    monkeypatch.setattr(admission, "MAX_PENDING_BYTES", 100_000)
    with lock_model(client), send_caption_request(client, image.ljust(90_000, b"\0")):
        wait_until(lambda: len(client.app_state.batcher) == 1)
        assert client.post("/api/caption", content=bytes(50_000)).status_code == 503
        with send_caption_request(client, image):
            wait_until(lambda: len(client.app_state.batcher) == 2)
            response = client.post("/api/caption", content=image)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
            assert client.edit_caption(row, "Saved all the same.").is_success
    wait_until(lambda: client.post("/api/caption", content=image.ljust(90_000, b"\0")).is_success)


def test_oversized_or_stalled_body_is_rejected(client, monkeypatch):
    with send_caption_request(client, b"", admission.MAX_IMAGE_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    for path, limit in (("/api/caption", 64), ("/app/preview", 64), ("/api/score", 8)):
        expected = 413, {"detail": f"The request body is over the limit of {limit} MiB."}
        for content in (bytes(limit * 2**20 + 1), (bytes(2**20) for _ in range(limit + 1))):
            response = client.post(path, content=content)
            assert (response.status_code, response.json()) == expected
    assert client.post("/api/caption", content=bytes(admission.MAX_JSON_BYTES + 1)).status_code == 400
    monkeypatch.setattr(admission, "READ_TIMEOUT_SECONDS", 0.05)
    with send_caption_request(client, b"half", 8) as connection:
        assert b" 408 " in connection.recv(100)


def test_score_and_explain_match_the_python_api_and_reject_paths_and_imports(
    client, image_directory, trained_directory, squares_table
):
    body = {"candidates": {"a": "a red box", "b": "a dog"}, "references": {"a": ["a red square"], "b": "a small dog"}}
    body["objects"] = {"a": ["box"], "b": []}
    metrics = ["bleu_1", "cider", "chair", "length"]
    assert (
        client.request_json("/api/score", body | {"metrics": metrics})
        == cutline.score(**body, metrics=metrics).to_json()
    )
    for unsafe_fields in (
        {"references": str(squares_table)},
        {"objects": str(squares_table)},
        {"metrics": ["json:JSONDecoder"]},
        {"out": str(image_directory / "s.json")},
    ):
        assert client.post("/api/score", json=body | unsafe_fields).status_code == 422
    expected = explain(image_directory / "001.png", model=trained_directory).to_json()["words"]
    assert client.post("/api/explain", content=(image_directory / "001.png").read_bytes()).json()["words"] == expected
    explain_url = f"/api/explain?picture={client.get_rows()['001.png']['id']}"
    assert client.post(explain_url).json()["words"] == expected
    assert [word["text"] for word in client.post(f"{explain_url}&model=matcher&text=red").json()["words"]] == ["red"]
    assert client.post(f"{explain_url}&model={trained_directory}").status_code == 404
    assert set(client.request_json("/openapi.json")["paths"]) == {
        "/api/caption",
        "/api/search",
        "/api/duplicates",
        "/api/score",
        "/api/explain",
    }


def test_search_matches_the_python_api(client, image_directory, tiny_siglip):
    expected = cutline.search(
        image_directory, "red", more="cats", not_="dog", nearest=True, model=tiny_siglip
    ).to_json()
    hits = client.request_json("/api/search?q=red&more=cats&not=dog&nearest=true")["hits"]
    assert [{"image": hit["image"], "score": hit["score"]} for hit in hits] == expected
    result_by_id = client.request_json(f"/api/search?like={client.get_rows()['005.png']['id']}&top=3")
    assert result_by_id == client.post("/api/search?top=3", content=(image_directory / "005.png").read_bytes()).json()
    assert result_by_id["hits"][0]["image"] == "005.png"
    assert client.get("/api/search?more=red").status_code == 400


def test_background_tasks_yield_to_requests_and_a_partial_index_is_searchable(serve, tmp_path, monkeypatch):
    # A file this new would be indexed again when the task restarts, and the index would be empty meanwhile.
    monkeypatch.setattr(collection, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(background, "_MAX_PAUSE_SECONDS", 60)
    create_random_images(tmp_path / "many", 24)
    with serve(tmp_path / "many") as client:
        with client.app_state.gate.prioritize():
            wait_until(
                lambda: client.app_state.drafting.task.status.total and client.app_state.collection.search.indexed_count
            )
            result = client.request_json("/api/search?q=red&nearest=true")
            assert 0 < len(result["hits"]) == result["searched"] < 24
            assert [row["state"] for row in client.get_rows().values()] == ["waiting"] * 24
        assert client.wait_for_tasks().request_json("/api/search?q=red")["searched"] == 24
        assert client.request_json("/app/status")["collection"]["counts"]["draft"] == 24
