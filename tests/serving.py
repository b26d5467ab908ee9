"""An in-process server on a free loopback port, and a client for it."""

import shutil
import threading
import time
from contextlib import closing, contextmanager

import httpx2

from cutline.server.run import create_listener, create_server
from cutline.server.services.state import AppState, ServerConfig

TOKEN = "sixteen-characters"


def wait_until(condition, timeout_seconds=90):
    """Poll `condition` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def copy_uncaptioned_images(squares_table, directory, count):
    directory.mkdir(exist_ok=True)
    for path in sorted(squares_table.parent.glob("*.png"))[:count]:
        shutil.copy(path, directory)
    return directory


class Client(httpx2.Client):
    def __init__(self, app_state, port, token=TOKEN):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False, verify=False)
        self.app_state, self.port, self.headers["Authorization"] = app_state, port, f"Bearer {token}"

    def request_json(self, path, body=None):
        response = self.get(path) if body is None else self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def wait_for_tasks(self):
        for task in self.app_state.tasks.values():
            task.wait(90)
            assert not (task.status.error or task.status.label)
        return self

    def get_rows(self):
        return {row["name"]: row for row in self.request_json("/app/images")}

    def edit_caption(self, row, text):
        return self.post("/app/edits", json=[{"id": row["id"], "revision": row["revision"], "text": text}])


@contextmanager
def start_server(data=None, **config):
    """Yield a client immediately. Its `wait_for_tasks` waits for reading, indexing and drafting."""
    config |= {name: str(config[name]) for name in ("model", "matcher") if name in config}
    with (
        closing(AppState(ServerConfig(data and str(data), **config))) as app_state,
        create_listener("127.0.0.1", 0) as listener,
    ):
        server = create_server(app_state, TOKEN)
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        app_state.start()
        try:
            with Client(app_state, listener.getsockname()[1]) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
    for task in app_state.tasks.values():
        task.wait(90)
