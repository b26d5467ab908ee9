"""`openai:NAME`, against a mock server on loopback."""

import json
import logging
import math
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.backends import chat_client
from cutline.backends.base import CaptionRequest, GenerationConfig
from cutline.backends.openai import DEFAULT_PROMPT, READ_AHEAD_FACTOR
from cutline.cli.main import main
from cutline.datasets.read import read_dataset
from cutline.media.images import to_image_source
from cutline.runtime.endpoint import resolve_endpoint
from tests import tiny
from tests.chat_server import create_completion, describe_width, start_chat_server
from tests.photos import needs_exiftool
from tests.serving import copy_uncaptioned_images, start_server, wait_until

MODEL, API_KEY = "openai:vision:7b", "key-for-the-mock"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("CUTLINE_API_KEY", API_KEY)
    monkeypatch.setattr(chat_client, "RETRY_DELAYS_SECONDS", (0,) * len(chat_client.RETRY_DELAYS_SECONDS))
    with start_chat_server() as server:
        yield server


def create_images(count):
    """The mock identifies an image by its width, which is 20 plus its index."""
    return [Image.radial_gradient("L").resize((20 + index, 20)) for index in range(count)]


def save_images(directory, count):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(create_images(count)):
        image.save(directory / f"{index:02}.png")
    return directory


def get_expected_captions(count):
    return [f"An image {20 + index} pixels wide." for index in range(count)]


def run_caption(server, data, **options):
    return cutline.caption(data, model=MODEL, base_url=server.url, **options)


def test_the_command_applies_prompts_and_templates_and_imports_no_torch(server, tmp_path):
    arguments = ["caption", str(save_images(tmp_path, 1)), "--model", MODEL, "--base-url", server.url, "--json"]
    arguments += ["--concurrency", "2", "--prompt", "Describe {stem}.", "--template", "{stem}: {caption}"]
    script = f"import sys; from cutline.cli.main import main; sys.exit(main({arguments}) or 'torch' in sys.modules)"
    (row,) = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert (row["caption"], row["confidence"]) == ("00: An image 20 pixels wide.", round(math.exp(-0.25), 4))
    (request,) = server.requests
    assert (request.path, request.prompt) == ("/v1/chat/completions", "Describe 00.")
    assert (request.body["model"], request.body["temperature"]) == ("vision:7b", 0)


def test_only_reduced_upright_pixels_are_sent_and_blank_images_are_not(server, tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "Private Name"})  # Orientation and Artist
    Image.radial_gradient("L").resize((2048, 1024)).save(tmp_path / "a.jpg", exif=exif, comment="Private Name")
    _, blank, missing = run_caption(server, [tmp_path / "a.jpg", Image.new("RGB", (9, 9)), tmp_path / "missing.jpg"])
    (request,) = server.requests
    assert (request.image.size, request.prompt) == ((512, 1024), DEFAULT_PROMPT)
    assert [marker for marker, _ in request.image.applist] == ["APP0"]  # The JFIF header
    assert blank.doubt == "blank" and missing.error


def test_the_environment_selects_no_address_proxy_or_header(server, monkeypatch):
    with start_chat_server() as other_server:
        for variable in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(variable, other_server.url.removesuffix("/v1"))
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("OPENAI_ORG_ID", "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
        with pytest.raises(CutlineError, match="no default address"):
            cutline.caption(create_images(1), model=MODEL)
        run_caption(server, create_images(1))
    assert not other_server.requests
    headers = server.requests[0].headers
    assert headers["authorization"] == f"Bearer {API_KEY}" and "private" not in headers.values()


def test_only_a_remote_https_url_gets_the_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", "internal.example")
    urls = ["https://a.example", "http://a.example", "https://localhost:1", "https://gpu.internal.example:8000"]
    proxies = [chat_client._find_proxy(resolve_endpoint([MODEL], url, None)) for url in urls]
    assert proxies == ["http://proxy.example:3128", None, None, None]


def test_a_redirect_is_not_followed(server):
    with start_chat_server() as other_server:
        server.respond = lambda _: (307, {}, {"Location": f"{other_server.url}/chat/completions"})
        with pytest.raises(CutlineError, match="redirects are not followed"):
            run_caption(server, create_images(1))
    assert not other_server.requests


def test_an_openai_key_is_not_read_for_a_third_party(monkeypatch):
    monkeypatch.delenv("CUTLINE_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", f"{API_KEY}\n")
    urls = ["https://api.openai.com", "http://[::1]:1", "https://api.openai.com.example", "http://api.openai.com"]
    assert [resolve_endpoint([MODEL], url, None).read_api_key() for url in urls] == [API_KEY, API_KEY, "", ""]


@pytest.mark.parametrize(
    ("model", "base_url", "concurrency", "expected"),
    [
        ("llava", "http://localhost:1", None, "openai:NAME"),
        ("openai:", "http://localhost:1", None, "name is empty"),
        (MODEL, "localhost:1", None, "http or https URL"),
        (MODEL, "http://localhost:99999", None, "http or https URL"),
        (MODEL, "http://user:secret@localhost:1", None, "must not contain a login"),
        (MODEL, "http://localhost:1/v1?key=secret", None, "must not contain a login"),
        (MODEL, "http://localhost:1", 0, "from 1 to 256"),
    ],
)
def test_invalid_options_are_rejected(model, base_url, concurrency, expected):
    with pytest.raises(CutlineError, match=expected) as error:
        resolve_endpoint([model], base_url, concurrency)
    assert "secret" not in str(error.value)


def test_the_key_is_neither_logged_nor_stored(server, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    server.respond = lambda request: (
        (400, {"error": request.headers["authorization"]}) if request.image.width == 20 else describe_width(request)
    )
    failed, _ = run_caption(server, save_images(tmp_path, 2), out=tmp_path / "out.jsonl")
    assert failed.error.endswith("status 400: Bearer [API key]")
    assert API_KEY not in caplog.text + capsys.readouterr().err
    paths = [path for root in (tmp_path, Path(os.environ["CUTLINE_HOME"])) for path in root.rglob("*")]
    assert not [path for path in paths if path.is_file() and API_KEY.encode() in path.read_bytes()]


def test_requests_are_concurrent_and_bounded_and_results_are_ordered(server):
    barrier, slots, overflows = threading.Barrier(3, timeout=60), threading.Semaphore(3), []

    def respond(request):
        overflows.append(not slots.acquire(blocking=False))
        barrier.wait()
        time.sleep(0.02 * (-request.image.width % 3))
        slots.release()
        return describe_width(request)

    server.respond = respond
    assert [row.caption for row in run_caption(server, create_images(12), concurrency=3)] == get_expected_captions(12)
    assert overflows == [False] * 12


def test_read_ahead_is_bounded_and_closing_cancels_requests(server):
    window_size, is_released = READ_AHEAD_FACTOR * 2, threading.Event()

    def respond(request):
        if request.image.width == 20:
            wait_until(lambda: len(server.requests) >= window_size)
        elif request.image.width == 20 + window_size - 1:
            is_released.wait(60)
        return describe_width(request)

    server.respond = respond
    backend = cutline.load(MODEL, base_url=server.url, concurrency=2).backend
    requests = [CaptionRequest(to_image_source(image)) for image in create_images(40)]
    with closing(backend.generate(requests, GenerationConfig(backend.decoding, 8))) as results:
        assert next(results).candidates[0].text == get_expected_captions(1)[0]
    is_released.set()
    assert len(server.requests) == window_size


def test_rate_limits_server_errors_and_timeouts_are_retried(server, monkeypatch, capsys):
    monkeypatch.setattr(chat_client, "_QUIET_RETRY_SECONDS", 0.5)
    monkeypatch.setattr(chat_client, "REQUEST_TIMEOUT_SECONDS", 2)
    request_times = []

    def respond(request):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            wait_until(lambda: len(request_times) > 1)
        failures = {1: (500, {}), 2: (503, {}), 3: (429, {}, {"Retry-After": 1})}
        return failures.get(len(request_times)) or describe_width(request)

    server.respond = respond
    assert run_caption(server, create_images(1))[0].caption == get_expected_captions(1)[0]
    assert request_times[3] - request_times[2] >= 1
    assert capsys.readouterr().err.count("being retried") == 1


@pytest.mark.parametrize(
    ("response", "expected", "request_count"),
    [
        ((401, {"error": {"message": f"Incorrect key {API_KEY[:7]}"}}), r"rejected the API key \(status 401\)\.", 1),
        ((404, {"error": {"message": "model not found"}}), "Its models are: vision:7b", 1),
        ((500, {"error": {"message": "image input is not supported - hint: mmproj"}}), "does not accept images", 1),
        ((400, {"message": "vision:7b is not a multimodal model"}), "does not accept images", 1),
        ((429, {"error": "Daily quota"}, {"Retry-After": 86400}), "quota .* is exhausted", 1),
        ((400, {"detail": "Server is pinned to x"}), "also fails on a test image .* pinned to x", 2),
        ((200, {"error": "Unexpected endpoint or method."}), "not a chat completion: Unexpected endpoint", 2),
        ((502, "Bad Gateway"), "status 502", 2 * (1 + len(chat_client.RETRY_DELAYS_SECONDS))),
    ],
)
def test_a_failure_of_the_server_stops_the_run(server, response, expected, request_count):
    server.respond = lambda _: response
    with pytest.raises(CutlineError, match=expected):
        run_caption(server, create_images(10), concurrency=1)
    assert len(server.requests) == request_count


def test_an_unreachable_server_stops_the_run():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        with pytest.raises(CutlineError, match=r"Cannot connect(?!.*ssl)"):
            url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
            cutline.caption(create_images(1), model=MODEL, base_url=url)


@pytest.mark.parametrize(("image_token_count", "reply"), [(64, "A dog."), (0, "Green."), (0, "A dog.")])
def test_a_server_that_discards_images_is_detected(server, image_token_count, reply):
    def respond(request):
        token_count = len(request.prompt.split()) + image_token_count * bool(request.image)
        return create_completion(reply, usage={"prompt_tokens": token_count})

    server.respond = respond
    if image_token_count or reply == "Green.":
        assert [row.caption for row in run_caption(server, create_images(3))] == [reply] * 3
    else:
        with pytest.raises(CutlineError, match="the server discards them"):
            run_caption(server, create_images(3))


def test_rejected_parameters_are_omitted_and_another_model_is_reported(server, capsys):
    def respond(request):
        for name in {"logprobs", "max_tokens"} & request.body.keys():
            return 400, {"error": {"message": f"Unsupported parameter: '{name}'"}}
        return create_completion("A dog.", model="other.gguf")

    server.respond = respond
    assert [row.caption for row in run_caption(server, create_images(3), concurrency=1)] == ["A dog."] * 3
    assert len(server.requests) == 2 + 3
    messages = capsys.readouterr().err
    assert messages.count("rejects logprobs, max_tokens") == messages.count("other.gguf") == 1


def test_an_unknown_confidence_is_reported_and_cannot_be_filtered(server, capsys):
    server.respond = lambda _: create_completion("A dog.")
    assert {(row.confidence, row.doubt) for row in run_caption(server, create_images(2))} == {(0.5, None)}
    assert capsys.readouterr().err.count("confidence is unknown") == 1
    with pytest.raises(CutlineError, match=r"min_confidence.* needs log-probabilities"):
        run_caption(server, create_images(1), min_confidence=0.3)


def test_a_second_run_requests_only_the_failed_images(server, tmp_path):
    directory = save_images(tmp_path / "images", 3)
    server.respond = lambda request: (
        create_completion("I can't help with that.") if request.image.width == 21 else describe_width(request)
    )
    assert "refused" in run_caption(server, directory, write="txt")[1].error
    server.respond, server.requests = describe_width, []
    assert run_caption(server, directory, write="txt", concurrency=9).earlier == 2
    assert len(server.requests) == 1
    assert [path.read_text().strip() for path in sorted(directory.glob("*.txt"))] == get_expected_captions(3)


@pytest.mark.parametrize(
    "output",
    [
        *({"out": f"captions.{suffix}"} for suffix in ("jsonl", "csv", "xlsx", "json")),
        {"out": "filled.csv", "fill": "caption"},
        {"write": "xmp"},
        *(pytest.param({"write": mode}, marks=needs_exiftool) for mode in ("embed", "lightroom")),
    ],
)
def test_every_writer_resumes_after_the_server_stops_a_run(output, server, tmp_path, monkeypatch):
    monkeypatch.chdir(save_images(tmp_path, 10))
    table = tiny.write_table(tmp_path / "table.csv", [("image", "caption"), *((f"{n:02}.png", "") for n in range(10))])
    data = table if "fill" in output else "."
    server.respond = lambda request: (402, {}) if request.image.width == 29 else describe_width(request)
    with pytest.raises(CutlineError, match="quota"):
        run_caption(server, data, concurrency=1, **output)
    server.respond, server.requests = describe_width, []
    assert run_caption(server, data, **output).earlier == 9 and len(server.requests) == 1
    samples = read_dataset(output.get("out", ".")).samples
    assert [sample.texts for sample in samples] == [(text,) for text in get_expected_captions(10)]


def test_a_second_pass_replaces_drafts_and_sends_no_image_with_a_human_caption(server, tmp_path):
    run_caption(server, save_images(tmp_path, 2), write="txt")
    (tmp_path / "00.txt").write_text("A correction.")
    server.respond, server.requests = lambda request: create_completion("A better draft."), []
    assert cutline.caption(tmp_path, model="openai:larger", base_url=server.url, write="txt").kept == 1
    assert [request.image.width for request in server.requests] == [21]
    assert [path.read_text().strip() for path in sorted(tmp_path.glob("*.txt"))] == ["A correction.", "A better draft."]


def test_a_rescorer_selects_among_separately_requested_candidates(server, tiny_siglip):
    texts = ["A red square.", "A blue square.", "Green.", "A yellow square on black."]
    server.respond = lambda request: create_completion(texts[request.body["seed"] % 4])
    (row,) = run_caption(server, create_images(1), rescore=f"match.model={tiny_siglip}")
    assert sorted([row.caption, *row.alternatives]) == sorted(texts)
    assert sorted(request.body["temperature"] for request in server.requests) == [0, 0.7, 0.7, 0.7]
    assert not any("n" in request.body for request in server.requests)
    # With other seeds the candidates arrive in another order, and the rescorer still selects the same text.
    server.respond = lambda request: create_completion(texts[(request.body["seed"] + 1) % 4])
    assert run_caption(server, create_images(1), rescore=f"match.model={tiny_siglip}")[0].caption == row.caption


def test_evaluate_scores_the_servers_captions(server, tmp_path, capsys):
    rows = [(f"{index:02}.png", text) for index, text in enumerate(get_expected_captions(3))]
    table = tiny.write_table(save_images(tmp_path, 3) / "captions.csv", [("image", "caption"), *rows])
    options = ["--model", MODEL, "--base-url", server.url, "--split", "all", "--metrics", "bleu_4", "--json"]
    assert main(["evaluate", str(table), *options]) == 0
    assert json.loads(capsys.readouterr().out)["bleu_4"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("response", "expected_scores", "expected_message"),
    [
        (create_completion(""), (2, 50), "Scored an empty caption for 01.png: the model wrote nothing"),
        (create_completion("I can't help."), (2, 50), "Scored an empty caption for 01.png: the model refused"),
        (create_completion("<think>A", finish_reason="length"), (2, 50), "Scored an empty caption for 01.png"),
        ((500, {}), (1, 100), "Skipped 01.png"),
    ],
)
def test_evaluate_scores_an_unusable_reply_as_empty_and_skips_a_failed_request(
    server, tmp_path, capsys, response, expected_scores, expected_message
):
    rows = [(f"{index:02}.png", text) for index, text in enumerate(get_expected_captions(2))]
    table = tiny.write_table(save_images(tmp_path, 2) / "captions.csv", [("image", "caption"), *rows])
    server.respond = lambda request: response if request.image.width == 21 else describe_width(request)
    scores = cutline.evaluate(table, model=MODEL, base_url=server.url, split="all", metrics="rouge_l")
    assert (scores.images, scores.rouge_l) == expected_scores
    assert expected_message in capsys.readouterr().err


def test_serve_drafts_with_the_server(server, squares_table, tiny_siglip, tmp_path):
    directory = copy_uncaptioned_images(squares_table, tmp_path / "images", 2)
    endpoint = resolve_endpoint([MODEL], server.url, None)
    with start_server(directory, model=MODEL, endpoint=endpoint, matcher=tiny_siglip) as client:
        assert [row["text"] for row in client.wait_for_tasks().get_rows().values()] == ["An image 48 pixels wide."] * 2
        server.respond = lambda _: (401, {})
        response = client.post("/api/caption", content=next(directory.glob("*.png")).read_bytes() + b"new")
        assert response.status_code == 502 and "rejected the API key" in response.text


def test_a_server_model_teaches_a_local_model(server, squares_table, tiny_settings, tmp_path):
    directory = shutil.copytree(squares_table.parent, tmp_path / "data")
    server.respond = lambda _: create_completion("A quadrilateral.")
    settings = [f"{key}={value}" for key, value in (tiny_settings | {"training.epochs": 1}).items()]
    arguments = ["train", str(directory / squares_table.name), "--out", str(tmp_path / "model"), "--limit", "8"]
    assert main([*arguments, "--teacher", MODEL, "--base-url", server.url, "--set", *settings]) == 0
    assert cutline.load(tmp_path / "model").training["taught_pictures"] == len(server.requests) > 0
    assert "quadrilateral" in (tmp_path / "model" / "tokenizer.json").read_text()
