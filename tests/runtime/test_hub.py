import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import cutline
from cutline.errors import CutlineError
from cutline.runtime.hub import DEFAULT_REVISIONS, ModelRepository, is_downloaded


def test_local_model_revision_is_a_hash_of_its_weights(tiny_siglip, tmp_path):
    original = ModelRepository.resolve(str(tiny_siglip))
    copy = shutil.copytree(tiny_siglip, tmp_path / "copy")
    assert ModelRepository.resolve(str(copy), original.revision).read_license() == "mit"
    with (copy / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(CutlineError, match="not those that this model was trained on"):
        ModelRepository.resolve(str(copy), original.revision)


def test_failed_download_raises_a_clear_error(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    with pytest.raises(CutlineError, match=r"someone/something .* could not be downloaded"):
        ModelRepository.resolve("someone/something")


@pytest.mark.parametrize(("timeout", "expected"), [("1500000000", 24 * 24 * 60 * 60), ("300", 300)])
def test_hub_timeouts_are_limited_to_24_days(timeout, expected):
    script = "import cutline, huggingface_hub.constants as c; print(c.HF_HUB_ETAG_TIMEOUT, c.HF_HUB_DOWNLOAD_TIMEOUT)"
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": timeout, "HF_HUB_DOWNLOAD_TIMEOUT": timeout}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert list(map(int, output.split())) == [expected, expected]


def test_a_default_model_uses_its_pinned_revision_unless_another_is_requested(tmp_path, monkeypatch):
    name = "google/siglip2-base-patch16-224"
    pinned_revision, latest_revision, stored_revision = DEFAULT_REVISIONS[name], "a" * 40, "b" * 40
    repository = tmp_path / f"models--{name.replace('/', '--')}"
    for revision in (pinned_revision, latest_revision, stored_revision):
        (repository / "snapshots" / revision).mkdir(parents=True)
        (repository / "snapshots" / revision / "config.json").write_text("{}")
    (repository / "snapshots" / pinned_revision / "model.safetensors").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(latest_revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert ModelRepository.resolve(name).revision == pinned_revision
    assert ModelRepository.resolve(name, stored_revision).revision == stored_revision
    assert ModelRepository.resolve(name, "main").revision == latest_revision
    assert is_downloaded(name, None)
    assert not is_downloaded(name, stored_revision)


def test_every_default_model_is_pinned():
    assignment = re.compile(r'(?i)(?:model|matcher|detector|segmenter|translator)\w*(?:: str)? = "([\w-]+/[\w.-]+)"')
    sources = [path for path in Path(cutline.__file__).parent.rglob("*") if path.suffix in (".py", ".toml")]
    names = {name for path in sources for name in assignment.findall(path.read_text(encoding="utf-8"))}
    untested_names = {"facebook/detr-resnet-50-panoptic", "facebook/m2m100_418M"}  # No commit of these is tested.
    untested_names |= {"microsoft/resnet-101", "microsoft/resnet-152"}
    assert names - untested_names == DEFAULT_REVISIONS.keys()
