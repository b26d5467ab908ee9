"""Shared fixtures: isolated cache and home directories, tiny models, and the public development data."""

import os
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image

from cutline.progress import log_to_console
from tests import tiny

for variable in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[variable] = "1"

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")

SLOW_MODULES = ("test_ray", "test_distributed", "test_faults", "test_docs", "test_default_models", "test_offline")


def pytest_collection_modifyitems(items):
    """Run the slow modules first, so that no xdist worker is idle while another finishes one of them."""
    items.sort(key=lambda item: item.path.stem not in SLOW_MODULES)


def link_shared_cache(cache_directory, tmp_path_factory):
    """Share the compiled models and METEOR's table, which are slow to build, among all xdist workers.

    They are stored in the directory `CUTLINE_TEST_CACHE` if it is set, and otherwise only for this run.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    shared_directory = Path(os.environ.get("CUTLINE_TEST_CACHE") or run_directory / "shared-cache").resolve()
    for name in ("towers", "decoders", "meteor"):
        (shared_directory / name).mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # On Windows, creating a symbolic link needs a privilege.
            (cache_directory / name).symlink_to(shared_directory / name, target_is_directory=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    link_shared_cache(cache_directory := tmp_path_factory.mktemp("cache"), tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLINE_CACHE", str(cache_directory))
        patch.setenv("CUTLINE_HOME", str(tmp_path_factory.mktemp("home")))
        # The default preset's verifier is a real model, which only the tests that name a preset should load.
        (preset := tmp_path_factory.mktemp("preset") / "unverified.toml").write_text('verifier = ""')
        patch.setenv("CUTLINE_PRESET", str(preset))
        patch.delenv("CUTLINE_PRECISION", raising=False)
        yield


@pytest.fixture(autouse=True)
def private_home(private_cache, tmp_path_factory, monkeypatch):
    """Isolate each test's drafts and corrections."""
    monkeypatch.setenv("CUTLINE_HOME", str(tmp_path_factory.getbasetemp() / "homes" / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def console_logging():
    """pytest's root handlers would otherwise receive the messages that tests read from standard error."""
    with log_to_console():
        yield


@pytest.fixture(autouse=True)
def isolated_modules(tmp_path_factory):
    """Unload the modules that a test imported from temporary files, because other tests reuse their names."""
    loaded_modules, temporary_root = set(sys.modules), str(tmp_path_factory.getbasetemp())
    yield
    for name in sys.modules.keys() - loaded_modules:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(temporary_root):
            del sys.modules[name]


@pytest.fixture(scope="session")
def public_data():
    directory = Path(os.environ.get("CUTLINE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"the public development data is not at {directory}; set CUTLINE_DATA")
    return directory


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    return tiny.save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    return tiny.save_resnet(tmp_path_factory.mktemp("resnet"))


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory):
    return tiny.save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="session")
def squares_table(tmp_path_factory):
    return tiny.create_collection(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def tiny_settings(tiny_siglip):
    """Recipe settings that train in a second or two."""
    settings_overrides = {"decoder.width": 32, "decoder.hidden": 64, "decoder.layers": 1, "training.epochs": 40}
    settings_overrides["comparison.pictures"] = 0
    return {"encoder.model": str(tiny_siglip), "encoder.grid": 2, "training.learning_rate": 0.01, **settings_overrides}


@pytest.fixture(scope="session")
def trained_directory(private_cache, squares_table, tiny_settings, tmp_path_factory):
    """The directory of a model that is trained on `squares_table`."""
    import cutline

    directory = tmp_path_factory.mktemp("trained")
    cutline.train(squares_table, directory, set=tiny_settings)
    return directory


@pytest.fixture
def make_file(tmp_path):
    """A function that writes `content` to `tmp_path / name`. The default content is an image unique to `name`."""

    def write_file(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (4, 4), zlib.crc32(ascii(name).encode()) & 0xFFFFFF).save(path, "PNG")
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
