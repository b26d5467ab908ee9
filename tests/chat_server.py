"""A mock OpenAI-compatible server on loopback."""

import base64
import io
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from PIL import Image


class ChatRequest(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][0]["content"][-1]["text"]

    @property
    def image(self):
        part = self.body["messages"][0]["content"][0]
        if "image_url" not in part:
            return None
        return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def create_completion(content, logprob=None, finish_reason="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    choice["logprobs"] = None if logprob is None else {"content": [{"token": content, "logprob": logprob}]}
    return {"choices": [choice], **fields}


def describe_width(request):
    return create_completion(f"An image {request.image.width} pixels wide.", logprob=-0.25)


class ChatHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.send_json(200, {"data": [{"id": "vision:7b"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = ChatRequest(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(request)
        response = self.server.respond(request)
        self.send_json(*response if isinstance(response, tuple) else (200, response))

    def send_json(self, status, body, headers=()):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(content),
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):  # The client cancels requests.
            super().handle()

    def log_message(self, *arguments):
        pass


class ChatServer(ThreadingHTTPServer):
    """`respond` maps a `ChatRequest` to a JSON body, or to (status, body) or (status, body, headers)."""

    request_queue_size = 256

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), ChatHandler)
        self.respond, self.requests = respond, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


@contextmanager
def start_chat_server(respond=describe_width):
    with ChatServer(respond) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
