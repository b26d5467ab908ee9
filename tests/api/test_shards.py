"""`caption` over WebDataset shards and Parquet files with image bytes."""

import gc
import io
import json
import tarfile
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import cutline
from cutline.api.caption import shards
from cutline.backends.registry import BACKENDS
from cutline.datasets.read import read_dataset
from cutline.datasets.shards.webdataset import WebDatasetShard
from cutline.media.images import load_image
from cutline.runtime.cluster.payloads import serialize_payload
from cutline.runtime.executor import Executor
from tests.color_backend import CLASS_PATH


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "color", CLASS_PATH)
    monkeypatch.setattr(shards, "WINDOW_LIMITS", (4, 10**6))  # Windows end inside shards, and span them.
    monkeypatch.chdir(tmp_path)


def encode_image(number):
    Image.new("RGB", (2, 2), f"#{number:06}").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_archive(name, members):
    Path(name).parent.mkdir(exist_ok=True)
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        for member_name, content in members.items():
            header = tarfile.TarInfo(member_name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def read_archive(name):
    with tarfile.open(name) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def create_members(numbers):
    """As img2dataset writes them. The color of each image is its key."""
    return {
        f"{number:06}.{extension}": content
        for number in numbers
        for extension, content in {
            "png": encode_image(number),
            "txt": f"Text {number}".encode(),
            "json": json.dumps({"key": f"{number:06}", "site": f"s{number}"}).encode(),
        }.items()
    }


def create_shards(shard_count=3, size=3):
    for index in range(shard_count):
        write_archive(f"data/{index:02}.tar", create_members(range(index * size, (index + 1) * size)))
    return [(f"{number // size:02}.tar/{number:06}", f"{number:06}") for number in range(shard_count * size)]


def caption(data, model="color:{}", **options):
    return cutline.caption(data, model=model, device="cpu", **options)


def read_rows(name):
    return [(row["image"], row["caption"]) for row in map(json.loads, Path(name).read_text().splitlines())]


@pytest.mark.parametrize("source", ["data/{00..02}.tar", "data/0{0,1,2}.tar", "data/*.tar", "data"])
def test_rows_are_keyed_by_sample(source):
    expected = create_shards()
    pyarrow.parquet.write_table(pyarrow.table({"key": ["000000"]}), "data/00.parquet")  # img2dataset's metadata
    results = caption(source, out="out.jsonl")
    assert read_rows("out.jsonl") == [(row.image, row.caption) for row in results] == expected
    assert (results.done, results.problems) == (9, ())


def test_members_are_fields_and_other_commands_read_the_same_samples():
    write_archive(
        "a.tar.gz", members := {"./._000001.png": b"", **create_members([1]), "000001.seg.png": b"", "README": b""}
    )
    write_archive("a.tar", members)
    for name in ("a.tar", "a.tar.gz"):
        assert caption(name, template="{txt}, {site}: {caption}")[0].caption == "Text 1, s1: 000001"
        (sample,) = read_dataset(name).samples
        assert (sample.name, sample.texts) == (f"{name}/000001", ("Text 1",))
        assert load_image(sample.image.to_portable()).getpixel((0, 0)) == (0, 0, 1)


def test_a_sample_with_several_images_needs_image_column():
    write_archive("a.tar", {"k.left.png": encode_image(1), "k.right.png": encode_image(2)})
    assert "image_column" in caption("a.tar").problems[0].message
    assert caption("a.tar", image_column="right.png")[0].caption == "000002"


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.json", "out"])
def test_an_interrupted_run_resumes_without_reading_finished_shards(out, monkeypatch):
    create_shards()
    caption("data", out=f"whole-{out}")

    def interrupt(row):
        if row.caption == "000005":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caption("data", out=out, each=interrupt, batch_size=1)
    if out == "out.jsonl":
        with Path(out).open("a") as file:
            file.write('{"image": "02.tar/0')
    read_names, iter_samples = [], WebDatasetShard.iter_samples
    monkeypatch.setattr(WebDatasetShard, "iter_samples", lambda s: read_names.append(s.name) or iter_samples(s))
    results = caption("data", out=out)
    assert (results.earlier, results.done, read_names[1:]) == (6, 3, ["01.tar", "02.tar"])  # After the preview
    for name in [f"out/{index:02}.tar" for index in range(3)] if out == "out" else [out]:
        assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()
    assert (caption("data", out=out).earlier, len(read_names)) == (9, 4)
    with pytest.raises(cutline.CutlineError, match="other settings"):
        caption("data", "color:A {}", out=out)
    assert caption("data", "color:A {}", out=out, overwrite=True).done == 9


def test_a_deleted_row_or_shard_is_written_again():
    expected = create_shards()
    caption("data", out="out.jsonl")
    Path("out.jsonl").write_text("\n".join(Path("out.jsonl").read_text().splitlines()[1:]))
    assert caption("data", out="out.jsonl").done == 1
    assert sorted(read_rows("out.jsonl")) == expected
    caption("data", out="data/new")
    Path("data/new/01.tar").unlink()
    assert caption("data", out="data/new").done == 0
    assert read_archive("data/new/01.tar")["000004.generated.txt"] == b"000004"


@pytest.mark.parametrize("length", [3072, 3100, 3600, 0])
def test_a_truncated_shard_is_reported_and_resumes_when_it_is_replaced(length):
    expected = create_shards()
    content = Path("data/01.tar").read_bytes()
    Path("data/01.tar").write_bytes(content[:length])
    for out in ("out.jsonl", "out"):
        assert [(problem.kind, problem.where) for problem in caption("data", out=out).problems] == [
            ("unreadable-shard", str(Path("data/01.tar")))
        ]
    assert sorted(path.name for path in Path("out").glob("*.tar")) == ["00.tar", "02.tar"]
    Path("data/01.tar").write_bytes(content)
    assert not caption("data", out="out.jsonl").problems
    assert sorted(read_rows("out.jsonl")) == expected
    write_archive("data/01.tar", create_members([7]))
    with pytest.raises(cutline.CutlineError, match="other images"):
        caption("data", out="out.jsonl")


def test_new_archives_keep_every_member_and_are_read_by_webdataset_and_datasets(tmp_path):
    import webdataset

    create_shards(2)
    write_archive("data/00.tar", create_members(range(3)) | {"000001.png": b"corrupt"})
    assert [problem.where for problem in caption("data", out="out").problems] == ["00.tar/000001"]
    assert read_archive("out/00.tar").items() > read_archive("data/00.tar").items()
    expected = [(f"{n:06}", f"Text {n}", f"{n:06}" * (n != 1), 0.5 * (n != 1)) for n in range(6)]
    samples = webdataset.WebDataset("out/{00..01}.tar", shardshuffle=False).decode()
    for rows in (samples, load_dataset("webdataset", tmp_path).remove_columns("png")):
        actual = [(r["__key__"], r["txt"], r["generated.txt"], r["generated.json"]["confidence"]) for r in rows]
        assert actual == expected


def load_dataset(builder, directory):
    import datasets

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # Otherwise it reports the download.
        return datasets.load_dataset(builder, data_dir="out", split="train", cache_dir=str(directory / "cache"))


def test_new_parquet_files_are_read_by_datasets(tmp_path):
    import datasets

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["a", "b"])})
    for index in range(2):
        images = [{"bytes": encode_image(number), "path": "a.png"} for number in (index, index, 5 + index)]
        table = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 0]}, features).data.table
        Path("data").mkdir(exist_ok=True)
        pyarrow.parquet.write_table(table, f"data/train-0000{index}-of-00002.parquet")
    pyarrow.parquet.write_table(table.slice(0, 0), "empty.parquet")
    results = caption(["data", "empty.parquet"], out="other")
    assert (results.done, [problem.message for problem in results.problems]) == (4, ["holds no rows"])
    results = caption("data", out="out")
    assert [row.image for row in results] == [
        sample.name for sample in read_dataset("data", require_texts=False).samples
    ]
    dataset = load_dataset("parquet", tmp_path)
    assert dataset.features["label"] == features["label"]
    assert list(dataset["generated_caption"]) == [f"{number:06}" for number in (0, 0, 5, 1, 1, 6)]
    assert all(bytes(row["image"].getpixel((0, 0))).hex() == row["generated_caption"] for row in dataset)


def test_fill_writes_only_empty_texts_and_training_knows_them_as_drafts(caplog):
    caplog.set_level("INFO", "cutline")
    members = create_members(range(3)) | {"000001.txt": b" "}
    del members["000002.txt"]
    write_archive("a.tar", members)
    assert caption("a.tar", out="b.tar", fill="txt").kept == 1
    assert "Filled 'txt' in 2 samples." in caplog.messages
    assert read_archive("b.tar") == members | {"000001.txt": b"000001", "000002.txt": b"000002"}
    assert [p.where for p in cutline.inspect("b.tar").problems if p.kind == "draft"] == ["b.tar/000001", "b.tar/000002"]
    write_archive("a.tar", members | {"000001.txt": b"Added later"})
    caption("a.tar", out="b.tar", fill="txt")
    assert read_archive("b.tar")["000001.txt"] == b"Added later"
    columns = {"key": ["a", "b", "c"], "caption": ["Mine", None, None], "jpg": [encode_image(1), encode_image(2), None]}
    pyarrow.parquet.write_table(
        pyarrow.table(columns | {"status": ["success", "success", "failed_to_download"]}), "a.parquet"
    )
    results = caption("a.parquet", out="b.parquet", fill="caption")
    assert ([row.image for row in results], results.problems) == (["a.parquet/b"], ())
    assert pyarrow.parquet.read_table("b.parquet")["caption"].to_pylist() == ["Mine", "000002", None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "data"}, "one of the inputs"),
        ({"out": "data", "overwrite": True}, "one of the inputs"),
        ({"out": "other"}, "no record"),
        ({"out": "out.tar"}, "pass a directory"),
        ({"out": "out.txt"}, "must end in"),
        ({"out": "out", "fill": "png"}, "takes txt"),
        ({"write": "txt"}, "in shards"),
    ],
)
def test_an_unsuitable_output_is_refused(options, message):
    create_shards()
    write_archive("other/01.tar", {"a.txt": b"Mine"})
    for _ in range(2):
        with pytest.raises(cutline.CutlineError, match=message):
            caption("data", **options)
    assert read_archive("other/01.tar") == {"a.txt": b"Mine"}


def test_workers_get_each_image_as_a_file_of_its_own(monkeypatch):
    """Ray transfers the files that a task refers to, so a task must neither name a whole shard nor hold its images."""
    transferred_paths = []

    class SerializingExecutor(Executor):
        is_distributed = True

        def map_batches(self, job, items, item_count):
            items = list(items)
            transferred_paths.extend(map(Path, serialize_payload(items).paths))
            yield from job.function(job.model, items)

    monkeypatch.setattr("cutline.api.caption.run.open_executor", lambda *_: nullcontext(SerializingExecutor()))
    monkeypatch.setattr(shards, "DISTRIBUTED_WINDOW_LIMITS", (5, 10**6))
    expected = create_shards()
    caption("data", out="out.jsonl", ray=True)
    assert read_rows("out.jsonl") == expected
    assert len(set(transferred_paths)) == 9
    assert not any(path.exists() for path in transferred_paths)


def test_a_link_in_an_archive_is_reported():
    write_archive("a.tar", create_members([1]))
    with tarfile.open("a.tar", "a") as archive:
        header = tarfile.TarInfo("2.png")
        header.type, header.linkname = tarfile.LNKTYPE, "000001.png"
        archive.addfile(header)
    results = caption("a.tar", out="b.tar")
    assert (results.done, [problem.where for problem in results.problems]) == (1, ["a.tar/2"])
    assert read_archive("b.tar")["2.png"] == encode_image(1)


def test_memory_does_not_grow_with_the_number_of_samples():
    write_archive("a.tar", {f"{number:04000}.png": encode_image(number) for number in range(100)})
    allocated_sizes = []

    def measure_memory(row):
        if row.caption == "000019":
            tracemalloc.start()
        elif row.caption in ("000039", "000099"):
            gc.collect()
            allocated_sizes.append(tracemalloc.get_traced_memory()[0])

    try:
        caption("a.tar", out="a.jsonl", keep=False, each=measure_memory)
    finally:
        tracemalloc.stop()
    assert allocated_sizes[1] - allocated_sizes[0] < 60 * 4000 / 2  # Half the size of the names in between
