"""Cutline's three interfaces. Each does a job, and gives its output in the form that the peers give theirs."""

import http.client
import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlencode

from processes import WORKER, Process, TimedRun, run_command

TIMEOUT_SECONDS = 600  # Seconds after which a run counts as failed.
CLIENT_COUNT = 8
EXAMPLE_IMAGE = Path(__file__).parents[2] / "examples" / "cat.jpg"


def build_cli_arguments(job):
    model = ["--model", job["model"]] if "model" in job else []
    match job["task"]:
        case "caption":
            return ["caption", job["directory"] if job["count"] > 1 else job["images"][0], *model]
        case "train":
            settings = [f"{key}={value}" for key, value in job["set"].items()]
            return ["train", job["table"], "--out", job["out"], "--recipe", "fast", "--overwrite", "--set", *settings]
        case "evaluate" | "inspect":
            return [job["task"], job["table"], *model]
        case "score":
            return ["score", *job["files"]]
        case "index":
            return ["search", job["directory"]]
        case "search":
            return ["search", job["directory"], job["query"], "--nearest"]
        case "explain":
            return ["explain", job["images"][0], *(["--text", job["text"]] if job["text"] else [])]


def extract_output(job, result_json):
    """Convert a command's JSON to the peers' output format."""
    match job["task"]:
        case "caption":
            return [row["caption"] for row in result_json]
        case "train":
            return result_json["validation"].get("cider")  # One image has none.
        case "evaluate" | "score":
            return result_json.get("cider")
        case "search":
            return [Path(hit["image"]).name for hit in result_json]
        case "explain":
            return [word["weights"] for word in result_json["words"]]
        case "inspect":
            return result_json["images"]


def run_cli_job(job):
    result_json, *measurements = run_command(*build_cli_arguments(job), timeout=TIMEOUT_SECONDS)
    return TimedRun(extract_output(job, result_json), *measurements)


class WarmInterface(AbstractContextManager):
    """A persistent process that first runs an untimed warm-up job. Memory is its peak so far."""

    def __init__(self, create_warm_up_job):
        self.create_warm_up_job, self.process, self.library_directory, self.stack = (
            create_warm_up_job,
            None,
            None,
            ExitStack(),
        )

    def __exit__(self, *_):
        self.process = None
        self.stack.close()

    def prepare(self, job):
        """A search keeps its library open, so each library needs a process of its own."""
        is_search = job["task"] == "search"
        if not self.process or (is_search and self.library_directory != job["directory"]):
            self.stack.close()
            self.process, self.library_directory = (
                self.stack.enter_context(self.start_process(job)),
                job.get("directory"),
            )
            with self._apply_timeout():
                self.wait_until_ready(job)
                self.run(job | {"query": "a photo"} if is_search else self.create_warm_up_job())

    def __call__(self, job):
        with self._apply_timeout():
            return TimedRun(*self.run(job), self.process.memory)

    @contextmanager
    def _apply_timeout(self):
        self.process.set_timeout(TIMEOUT_SECONDS)
        try:
            yield
        except Exception:
            self.__exit__()
            raise
        self.process.set_timeout(math.inf)

    def wait_until_ready(self, job):
        pass


class PythonInterface(WarmInterface):
    def start_process(self, job):
        return Process(WORKER, "timing.python_api:create_runner")

    def run(self, job):
        result = self.process.run_job(job)
        return extract_output(job, result["json"]), result["seconds"]


class HttpInterface(WarmInterface):
    TASKS = ("caption", "score", "search", "explain")

    def start_process(self, job):
        # Served as a table of captions, the library leaves the server nothing to draft in the background.
        data = [job["table"]] if job["task"] == "search" else []
        model = ["--model", job["model"]] if "model" in job else []
        return Process("-m", "cutline", "serve", *data, *model, "--port", 0)

    def wait_until_ready(self, job):
        self.stack.callback(self.process.child.terminate)
        while not (match := re.search(r"http://127\.0\.0\.1:(\d+)/.* from (.+)\n", self.process.read_log())):
            self._wait()
        self.port, self.token = int(match[1]), Path(match[2]).read_text()
        self._request("/api/caption", EXAMPLE_IMAGE.read_bytes())  # It is answered once the model has loaded.
        while (
            job["task"] == "search"
            and self._request("/api/search?q=a", unavailable_result={}).get("searched") != job["count"]
        ):
            self._wait()

    def run(self, job):
        start_time = time.perf_counter()
        match job["task"]:
            case "caption":
                with ThreadPoolExecutor(CLIENT_COUNT) as clients:
                    result = list(
                        clients.map(lambda path: self._request("/api/caption", path.read_bytes()), job["images"])
                    )
            case "score":
                body = b'{"candidates": %b, "references": %b}' % tuple(file.read_bytes() for file in job["files"])
                result = self._request("/api/score", body, {"Content-Type": "application/json"})
            case "search":
                result = self._request("/api/search?" + urlencode({"q": job["query"], "nearest": True}))["hits"]
            case "explain":
                query = urlencode({"text": job["text"]} if job["text"] else {})
                result = self._request(f"/api/explain?{query}", job["images"][0].read_bytes())
        return extract_output(job, result), time.perf_counter() - start_time

    def _wait(self):
        if self.process.child.poll() is not None:
            raise self.process.create_error()
        time.sleep(0.5)  # Indexing pauses during requests.

    def _request(self, path, body=None, headers=None, unavailable_result=None):
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            content = response.read()
        if response.status == 503 and unavailable_result is not None:
            return unavailable_result
        if response.status != 200:
            raise RuntimeError(f"{response.status} {content.decode()}")
        return json.loads(content)
