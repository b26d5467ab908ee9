import json
import os
import pickle
import threading
import uuid
import zipfile
from collections import Counter
from typing import ClassVar

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import cutline
from cutline.api.caption.image_fields import read_image_fields
from cutline.api.inputs import get_source_names
from cutline.api.inspect import inspect
from cutline.datasets.directories import walk_directory
from cutline.datasets.options import DataOptions
from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.media.decoding.loading import load_pixels
from cutline.media.images import PictureError, compute_content_key, is_image_name, try_compute_content_key
from cutline.media.remote import fetching, files
from cutline.media.remote.files import parse_user_file
from cutline.outputs.file_destination import TextSidecars
from cutline.outputs.fill.table import FilledTable
from cutline.storage.paths import parse_user_path, redact_secrets


def list_image_entries(root):
    names = [prefix + name for prefix, files in walk_directory(root, []) for name in files if is_image_name(name)]
    return [(name, (root / name).cached_entry) for name in names]


class MockBucket(MemoryFileSystem):
    """A bucket with a login, which records the requested paths."""

    protocol = "vault"
    requested_paths: ClassVar[list[str]] = []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("vault://").rpartition("@")[2])

    def cat_file(self, path, **options):
        self.requested_paths.append(path)
        if "refused" in path:
            raise RuntimeError(f"no access to vault://ann:secret@{path[1:]}?signature=secret")
        return super().cat_file(path, **options)


fsspec.register_implementation("vault", MockBucket, clobber=True)


@pytest.fixture
def directory(make_file, tmp_path):
    for name in ("a.jpg", "b c%20.png", "deep/er/D.JPG", "listed/e.png", "listed/f.png", ".hidden/g.png"):
        make_file(f"photos/{name}")
    make_file("photos/a.TXT", "One.\nTwo.")
    make_file("photos/broken.jpg", "not an image")
    make_file("photos/listed/metadata.csv", "file_name,caption\nE.png,Five.\n../a.jpg,Again.\ngone.png,Six.")
    (png_info := PngInfo()).add_text("Description", "From inside.")
    Image.new("L", (3, 3)).save(tmp_path / "photos/inside.png", pnginfo=png_info)
    return tmp_path / "photos"


def upload_directory(directory, scheme="memory://"):
    bucket = uuid.uuid4().hex
    for file in filter(lambda path: path.is_file(), directory.rglob("*")):
        MemoryFileSystem().pipe_file(f"/{bucket}/photos/{file.relative_to(directory).as_posix()}", file.read_bytes())
    return f"{scheme}{bucket}/photos"


@pytest.fixture(params=["memory", "file", "zip"])
def url(request, directory, tmp_path):
    """Return a function that builds the URL of a name within the directory."""
    if request.param == "zip":
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for file in filter(lambda path: path.is_file(), directory.rglob("*")):
                archive.write(file, file.relative_to(directory))
        return lambda name="": f"zip://{name}::file://{tmp_path / 'all.zip'}"
    root = upload_directory(directory) if request.param == "memory" else directory.as_uri()
    return lambda name="": f"{root}/{name}"


def summarize_dataset(source, **options):
    dataset = read_dataset(source, DataOptions(**options))
    samples = [(s.name, s.id, s.texts, dict(s.fields), str(try_compute_content_key(s.image))) for s in dataset.samples]
    return samples, dataset.problems


@pytest.mark.parametrize("name", ["", "deep", "listed/metadata.csv"])
def test_a_url_reads_as_the_same_files_on_disk(directory, url, name):
    assert summarize_dataset(url(name)) == summarize_dataset(directory / name)


def test_a_single_remote_image_has_its_sidecar_and_fields_and_is_named_by_its_url(directory, url):
    (sample,), (local,) = read_dataset(url("a.jpg")).samples, read_dataset(directory / "a.jpg").samples
    assert (sample.name, sample.texts) == (url("a.jpg"), ("One.", "Two."))
    assert read_image_fields(sample)["stem"] == "a" and compute_content_key(sample.image) == compute_content_key(
        local.image
    )


def test_images_may_be_a_url(directory, url, make_file):
    table = make_file("elsewhere/t.csv", "image,caption\nC:\\old\\deep\\er\\d.jpg,Four.\nnone.jpg,Five.")
    assert summarize_dataset(table, images=url()) == summarize_dataset(table, images=directory)


def test_pickled_images_decode_as_the_files_do(directory, url):
    def sum_pixels(samples):
        results = load_pixels(pickle.loads(pickle.dumps([sample.image for sample in samples])), 2, 0)
        return [str(result) if isinstance(result, PictureError) else np.sum(result) for result in results]

    assert sum_pixels(read_dataset(url()).samples) == sum_pixels(read_dataset(directory).samples)


def test_images_are_fetched_once_and_concurrently(directory, monkeypatch):
    root = parse_user_file(upload_directory(directory, "vault://"))
    images = [root / name for name, _ in list_image_entries(root)][:4]
    barrier, cat_file = threading.Barrier(4, timeout=10), MockBucket.cat_file
    monkeypatch.setattr(MockBucket, "cat_file", lambda *call: (barrier.wait(), cat_file(*call))[1])
    monkeypatch.setattr(MockBucket, "requested_paths", [])
    batches = list(fetching.prefetch_batches(images, 10, 100))
    assert len(batches) > 1 and (prefetched_files := [image.file for batch in batches for image in batch]) == images
    assert len(set(map(compute_content_key, prefetched_files))) == len(list(load_pixels(prefetched_files, 1, 0))) == 4
    assert list(Counter(MockBucket.requested_paths).values()) == [1] * 4


def test_a_fingerprint_changes_only_with_the_content(directory):
    def get_fingerprints():
        entries = list_image_entries(parse_user_file(f"local://{directory}"))
        return {name: (entry.size, entry.fingerprint) for name, entry in entries}

    os.utime(directory / "a.jpg", (1e9, 1e9))
    before = get_fingerprints()
    (directory / "a.jpg").write_bytes((directory / "a.jpg").read_bytes()[::-1])
    assert {name for name, fingerprint in get_fingerprints().items() if fingerprint != before[name]} == {"a.jpg"}
    assert len(before) == 7 and before["a.jpg"][0] == (directory / "a.jpg").stat().st_size


def test_a_driver_that_lists_only_the_creation_time_gives_no_fingerprint(directory):
    entries = list_image_entries(parse_user_file(upload_directory(directory)))
    assert {entry.fingerprint for _, entry in entries} == {None}


def test_a_cell_opens_no_url_and_no_local_file(directory, make_file, monkeypatch):
    other = upload_directory(directory, "vault://")
    cells = [f"{other}/a.jpg", f"zip://a.jpg::{other}/all.zip", str(make_file("outside.jpg"))]
    table = make_file("photos/t.jsonl", "\n".join(json.dumps({"image": cell, "caption": "A b."}) for cell in cells))
    monkeypatch.setattr(MockBucket, "requested_paths", [])
    for source, expected_count in ((table, 1), (f"{upload_directory(directory)}/t.jsonl", 0)):
        keys = [
            try_compute_content_key(sample.image) for sample in read_dataset(source, DataOptions(download=True)).samples
        ]
        assert sum(isinstance(key, str) for key in keys) == expected_count
    assert not MockBucket.requested_paths


def test_a_relative_path_cannot_escape_the_bucket(monkeypatch):
    monkeypatch.setattr(MockBucket, "_strip_protocol", classmethod(lambda _, path: path.removeprefix("vault://")))
    outside = parse_user_file("vault://mine/a/t.csv").parent / "../../../theirs/b.jpg"
    assert str(outside) == "vault://mine/theirs/b.jpg" and outside.storage.root == "mine/"


def test_credentials_reach_no_report_output_or_record(directory, make_file, tmp_path):
    make_file("photos/refused.jpg")
    url = upload_directory(directory, "vault://ann:secret@")
    report = inspect([url, f"{url}/a.jpg", f"{url}/listed/metadata.csv"], out=tmp_path / "out.jsonl")
    assert {p.kind for p in report.problems if p.where.endswith("refused.jpg")} >= {"unreadable-text"}
    options = DataOptions(images=url)
    with FilledTable(
        parse_user_file(f"{url}/listed/metadata.csv"), "caption", tmp_path / "out.csv", options, {}, False
    ):
        pass
    with pytest.raises(CutlineError, match="no such file or directory") as missing:
        read_dataset(f"{url}/none")
    written = [(tmp_path / name).read_text() for name in ("out.jsonl", "out.csv", ".out.csv.cutline")]
    all_output = repr((report, read_dataset(url), missing.value, written))
    assert "no access to vault://" in all_output and "secret" not in all_output


@pytest.mark.parametrize(
    ("url", "expected_url", "name"),
    [
        ("s3://key:se/cret@bucket/a/", "s3://bucket/a/", "a"),
        ("https://token@host:8080/a@2x.jpg?sig=x/y&v=1", "https://host:8080/a@2x.jpg", "a@2x.jpg"),
        ("zip://::sftp://ann:p@ss@host/a.zip", "zip://::sftp://host/a.zip", "a.zip"),
        ("simplecache::abfs://box@account/t.csv?sv=1", "simplecache::abfs://box@account/t.csv", "t.csv"),
        ("zip://a@2x.jpg::https://host/a.zip?sig=1", "zip://a@2x.jpg::https://host/a.zip", "a@2x.jpg"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, expected_url, name):
    assert (redact_secrets(url), get_source_names([url])) == (expected_url, [name])


def test_an_image_over_the_limit_is_not_fetched(directory, monkeypatch):
    image = parse_user_file(f"{upload_directory(directory, 'vault://')}/a.jpg")
    monkeypatch.setattr(files, "MAX_IMAGE_BYTES", 10)
    monkeypatch.setattr(MockBucket, "requested_paths", [])
    assert "over the limit" in str(try_compute_content_key(image)) and not MockBucket.requested_paths


def test_unsupported_url_operations_raise_clear_errors(directory, monkeypatch):
    missing_driver = {"class": "no_such_driver.System", "err": "Install no-such-driver"}
    monkeypatch.setitem(known_implementations, "absent", missing_driver)
    url = upload_directory(directory)
    for operation, message in (
        (lambda: read_dataset("absent://bucket/a"), "not installed. Install no-such-driver"),
        (lambda: read_dataset("nonsense://bucket/a"), "Protocol not known"),
        (lambda: read_dataset(f"zip://::{url}/a.jpg"), "not a zip file"),
        (lambda: TextSidecars().find_targets(read_dataset(url).samples), "`write` needs the images on a"),
        (lambda: inspect(directory, out=f"{url}/out.csv"), "cannot be a URL"),
        (lambda: parse_user_path(url), "cannot be a URL"),
    ):
        with pytest.raises(CutlineError, match=message):
            operation()


def test_a_url_is_captioned_like_the_directory_with_one_fetch_per_image(directory, tiny_smolvlm, tmp_path, monkeypatch):
    url, model = upload_directory(directory, "vault://ann:secret@"), cutline.load(tiny_smolvlm)
    monkeypatch.setattr(MockBucket, "requested_paths", [])
    assert model.caption(url, out=tmp_path / "remote.jsonl").done == 7
    model.caption(directory, out=tmp_path / "local.jsonl")
    assert (tmp_path / "remote.jsonl").read_text() == (tmp_path / "local.jsonl").read_text()
    assert Counter(MockBucket.requested_paths)[f"/{url.partition('@')[2]}/inside.png"] == 1
    assert "secret" not in (tmp_path / ".remote.jsonl.cutline").read_text()
