"""`openai:NAME`, against `transformers serve` on loopback, with a tiny random model and with SmolVLM."""

import io
import json
import re
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import uvicorn
from PIL import Image
from transformers.cli.serve import Serve

import cutline
from cutline.backends import chat_reply
from cutline.backends import openai as openai_module
from cutline.backends import transformers as transformers_module
from cutline.media.decoding.jpeg import encode_jpeg
from cutline.runtime.hub import ModelRepository
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL
from tests.serving import wait_until
from tests.tiny_transformers import build_llava, save_model

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")  # In the server's code


def build_word_model():
    """Reply in ASCII words, which the conversion from Markdown leaves unchanged."""
    model, (processor,) = build_llava()
    for index, weight in enumerate(model.lm_head.weight.data):
        weight *= (
            processor.tokenizer.decode([index]).strip().isalpha() and processor.tokenizer.decode([index]).isascii()
        )
    return model, [processor]


@contextmanager
def serve_model(directory, monkeypatch):
    """Yield the server's URL."""
    monkeypatch.setenv("CUTLINE_API_KEY", "")
    servers, run_server = [], uvicorn.Server.run
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(
            uvicorn.Server, "run", lambda self, sockets: servers.append(self) or run_server(self, [listener])
        )
        options = {"host": "127.0.0.1", "device": "cpu", "dtype": "float32", "log_level": "error"}
        thread = threading.Thread(target=Serve, args=[str(directory)], kwargs=options, daemon=True)
        thread.start()
        wait_until(lambda: not thread.is_alive() or (servers and servers[0].started), timeout_seconds=400)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            servers[0].should_exit = True
            thread.join()


def test_the_server_gives_the_local_models_captions_for_the_same_pixels(squares_table, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    monkeypatch.setattr(openai_module, "MAX_TOKENS", 6)
    monkeypatch.setattr(transformers_module, "MAX_CAPTION_TOKENS", 6)
    for module in (chat_reply, transformers_module):
        monkeypatch.setattr(module, "trim_incomplete_phrase", lambda text: text)
    directory, paths = save_model(build_word_model, tmp_path / "model"), sorted(squares_table.parent.glob("*.png"))[:8]
    with serve_model(directory, monkeypatch) as url:
        rows = cutline.caption(paths, model=f"openai:{directory}", base_url=url, prompt="A dog.")

    # A random model is sensitive to JPEG compression, so the local one gets the images that were sent.
    jpeg_files = [io.BytesIO(encode_jpeg(Image.open(path))) for path in paths]
    expected_rows = cutline.caption(jpeg_files, model=directory, prompt="A dog.")
    assert [row.caption for row in rows] == [row.caption for row in expected_rows]
    assert len({row.caption for row in rows}) > 1 and not any(row.error for row in rows)


def test_smolvlm_on_the_server_names_the_subject(tmp_path, monkeypatch):
    repository = ModelRepository.resolve(DEFAULT_CAPTION_MODEL)
    repository.fetch_processor_files()
    for path in repository.fetch_model().iterdir():
        if path.name != "preprocessor_config.json":
            (tmp_path / path.name).symlink_to(path)
    config = repository.read_json("preprocessor_config.json") | {"do_image_splitting": False}  # 1 tile instead of 17
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    image_path = Path(__file__).parents[2] / "examples" / "cat.jpg"
    with serve_model(tmp_path, monkeypatch) as url:
        (row,) = cutline.caption(image_path, model=f"openai:{tmp_path}", base_url=url, prompt="Name the animal.")
    assert re.search(r"\bcat\b", row.caption.lower())
