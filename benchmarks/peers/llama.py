"""SmolVLM by llama.cpp's server on loopback, with parallel slots: greedy, on one tile, up to the first full stop."""

import atexit
import base64
import http.client
import json
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

from peers import PROMPT

TYPES = ("Q8_0", "F16", "BF16")
SLOTS, SLOT_TOKENS, MARKER = 8, 256, "<image-file>"


class Server:
    def __init__(self, job):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        slots, directory = min(SLOTS, job["count"]), Path(job["gguf"])
        options = {
            "--model": directory / f"language-{job['language']}.gguf",
            "--mmproj": directory / f"projector-{job['projector']}.gguf",
            "--flash-attn": job["flash"],
            "--threads": min(psutil.cpu_count(logical=False), len(os.sched_getaffinity(0))),
            "--parallel": slots,
            "--ctx-size": slots * SLOT_TOKENS,
            "--cache-ram": 0,
            "--fit": "off",
            "--host": "127.0.0.1",
            "--port": self.port,
        }
        arguments = [str(argument) for pair in options.items() for argument in pair]
        self.process = subprocess.Popen(
            [Path(job["programs"], "llama-server"), *arguments, "--offline", "--no-warmup"],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"LLAMA_MEDIA_MARKER": MARKER},
        )
        atexit.register(self.close)
        while self.process.poll() is None:
            with suppress(OSError):
                if self.request("/health").get("status") == "ok":
                    return
            time.sleep(0.02)
        raise RuntimeError(f"llama-server ended with status {self.process.returncode}.")

    def close(self):
        self.process.terminate()
        self.process.wait()

    def request(self, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def caption(self, path):
        prompt = {
            "prompt_string": f"<|im_start|>User:{MARKER}{PROMPT}<end_of_utterance>\nAssistant: A",
            "multimodal_data": [base64.b64encode(Path(path).read_bytes()).decode()],
        }
        # The prompt cache is off, as Cutline's feature cache is cold in each round.
        request_body = {
            "prompt": prompt,
            "n_predict": 40,
            "temperature": 0,
            "top_k": 1,
            "stop": ["."],
            "cache_prompt": False,
        }
        response = self.request("/completion", request_body)
        if not 64 < response.get("tokens_evaluated", 0) < 128:
            raise RuntimeError(f"llama-server did not see one tile of 64 tokens: {str(response)[:150]}")
        return f"A{response['content']}."

    def caption_concurrently(self, paths):
        with ThreadPoolExecutor(SLOTS) as clients:
            return list(clients.map(self.caption, paths))


def caption(job):
    server = Server(job)
    return lambda job: {"output": server.caption_concurrently(job["images"])}


def tune(job):
    """Coordinate search: vary one setting at a time, keeping the best so far.

    Only the language model is batched, so the others are tried on one image. An emulated type takes minutes for each.
    """

    def search(job):
        def measure_seconds(settings, images):
            with closing(Server(job | settings)) as server:
                start_time = time.perf_counter()
                server.caption_concurrently(images)
                return time.perf_counter() - start_time

        best = {"projector": TYPES[0], "language": TYPES[0], "flash": "on"}
        for key, values in (("flash", ("on", "off")), ("projector", TYPES), ("language", TYPES)):
            images = job["images"] if key == "language" else job["images"][:1]
            best[key] = min(values, key=lambda value: measure_seconds(best | {key: value}, images))
        return best

    return search
