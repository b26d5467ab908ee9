"""Launches Chromium with its background network traffic disabled, and opens the web app in it."""

import base64
import shutil
from contextlib import contextmanager

import pytest

from tests.serving import TOKEN

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_CHROMIUM_FLAGS += ["--disable-component-update", "--disable-sync"]
_DROP_FILE_SCRIPT = """([name, content]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(content), (char) => char.charCodeAt(0))], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@contextmanager
def launch_chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("there is no chromium on PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)


@contextmanager
def open_page(browser, client, fragment=""):
    """Yield a page, then assert that it had no script error, CSP violation or request to another server."""
    page, errors, base_url = browser.new_page(viewport={"width": 1000, "height": 640}), [], str(client.base_url)
    page.set_default_timeout(30_000)
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith((base_url, "data:", "blob:")) or errors.append(request.url)
    )
    page.goto(f"{base_url}/#token={TOKEN}")
    if fragment:
        page.goto(f"{base_url}/{fragment}")
    yield page
    page.close()
    assert not errors


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def drop_file(page, path, name):
    page.evaluate(_DROP_FILE_SCRIPT, [name, base64.b64encode(path.read_bytes()).decode()])
