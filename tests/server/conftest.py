from functools import partial

import pytest

from tests.browser import launch_chromium
from tests.serving import copy_uncaptioned_images, start_server


@pytest.fixture(scope="module")
def browser():
    """Not session-scoped, because Playwright's event loop would conflict with other modules' use of asyncio."""
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def serve(trained_directory, tiny_siglip):
    return partial(start_server, model=trained_directory, matcher=tiny_siglip)


@pytest.fixture
def image_directory(squares_table, tmp_path):
    return copy_uncaptioned_images(squares_table, tmp_path / "photos", 8)


@pytest.fixture
def client(serve, image_directory):
    with serve(image_directory) as client:
        yield client.wait_for_tasks()
