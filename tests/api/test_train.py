import json
import random
import shutil
from collections import Counter
from xml.etree import ElementTree

import pytest
import torch

import cutline
from cutline import CutlineError
from cutline.api.split_leaks import warn_about_training_copies
from cutline.datasets.read import read_dataset
from cutline.media.images import FileImage, compute_content_key
from cutline.runtime.model_directory import FORMAT_VERSION, ModelDirectory
from cutline.storage.cache import get_cache_directory
from cutline.training import loop
from cutline.training.tasks.captioning import task as captioning
from cutline.training.tasks.captioning.task import CaptioningTask
from tests import tiny


def count_correct_captions(model, table):
    """Count the exact matches among the eight test images."""
    expected = {image: text for image, text, _ in tiny.read_table(table)}
    return sum(expected[result.image] == result.caption for result in cutline.caption(table, model=model, split="test"))


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


@pytest.fixture
def short_settings(tiny_settings):
    return tiny_settings | {"training.epochs": 3}


@pytest.fixture
def install_step_hook(monkeypatch):
    """Run `action` once, at the start of training step `step`."""

    def install_hook(step, action):
        compute_losses, calls = CaptioningTask._compute_losses, []

        def compute_losses_with_hook(self, encoder, batch):
            calls.append(batch)
            if len(calls) == step:
                action()
            return compute_losses(self, encoder, batch)

        monkeypatch.setattr(CaptioningTask, "_compute_losses", compute_losses_with_hook)
        monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
        return calls

    return install_hook


def raise_interrupt():
    raise KeyboardInterrupt


def test_training_learns_the_collection(trained_directory, squares_table):
    assert count_correct_captions(trained_directory, squares_table) == 8


def test_training_fails_to_learn_from_shuffled_captions(squares_table, tiny_settings, tmp_path):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    header, *rows = tiny.read_table(table)
    texts = [text for _, text, split in rows if split == "train"]
    random.Random(0).shuffle(texts)
    tiny.write_table(table, [header, *([i, texts.pop() if split == "train" else t, split] for i, t, split in rows)])
    assert count_correct_captions(cutline.train(table, tmp_path / "model", set=tiny_settings), table) <= 3


def test_training_learns_non_latin_scripts(tiny_settings, tmp_path):
    table = tiny.create_collection(tmp_path / "data", caption_template="「{colour}」の四角、Фон {ground}。")
    assert count_correct_captions(cutline.train(table, tmp_path / "model", set=tiny_settings), table) == 8


def test_captions_are_the_same_in_fp32(trained_directory, squares_table, monkeypatch):
    monkeypatch.setenv("CUTLINE_PRECISION", "fp32")
    assert count_correct_captions(trained_directory, squares_table) == 8


def test_model_directory_has_a_record_a_card_and_curves(trained_directory):
    assert sorted(path.name for path in trained_directory.iterdir()) == [
        *("README.md", "curves.svg", "cutline.json", "model.safetensors", "pictures.json", "tokenizer.json")
    ]
    record, card = cutline.load(trained_directory).training, (trained_directory / "README.md").read_text()
    assert (record["train_pictures"], record["val_pictures"], record["data"]) == (32, 8, ["captions.csv"])
    assert record["validation"]["signature"] in card and "`mit`" in card and "seed 0" in card
    assert len(ElementTree.parse(trained_directory / "curves.svg").findall(".//{*}polyline")) == 2


@pytest.mark.parametrize(
    ("max_validations", "expected"), [(1, "Only the last epoch was scored"), (3, "images also selected the epoch")]
)
def test_the_card_says_whether_validation_selected_the_epoch(
    squares_table, short_settings, tmp_path, monkeypatch, max_validations, expected
):
    monkeypatch.setattr(captioning, "get_max_validations", lambda *_: max_validations)
    cutline.train(squares_table, tmp_path, set=short_settings)
    assert expected in (tmp_path / "README.md").read_text()


def test_vocabulary_uses_only_the_training_split(squares_table, short_settings, tmp_path):
    rows = [(i, f"{t} Ω" if split in ("val", "test") else t, split) for i, t, split in tiny.read_table(squares_table)]
    table = tiny.write_table(tmp_path / "table.csv", rows)
    cutline.train(table, tmp_path / "model", set=short_settings, images=squares_table.parent)
    assert ModelDirectory.open(tmp_path / "model").tokenizer.token_to_id("Ω") is None


def test_best_epoch_is_selected_only_with_enough_validation_images(
    squares_table, short_settings, tmp_path, monkeypatch
):
    snapshots = []

    def validate(self, encoder):
        snapshots.append(self.decoder.words.detach().cpu().clone())
        return [1.0, 3.0, 2.0][len(snapshots) - 1]

    monkeypatch.setattr(CaptioningTask, "_validate", validate)
    assert cutline.train(squares_table, tmp_path / "few", set=short_settings).training["best_epoch"] == 3
    snapshots.clear()
    monkeypatch.setattr(captioning, "_MIN_SELECTION_IMAGES", 8)
    tmp_path /= "enough"
    assert cutline.train(squares_table, tmp_path, set=short_settings).training["best_epoch"] == 2
    saved_embeddings = ModelDirectory.open(tmp_path).weights["words"]
    assert [torch.equal(saved_embeddings, words) for words in snapshots] == [False, True, False]


def test_nearest_neighbors_do_not_depend_on_the_chunk_size(squares_table, short_settings, tmp_path, monkeypatch):
    find_neighbors, results = CaptioningTask._find_neighbor_captions, []

    def find_with_both_chunk_sizes(self):
        for chunk_size in (1000, 5):
            monkeypatch.setattr(captioning, "_NEIGHBOR_CHUNK_SIZE", chunk_size)
            results.append(find_neighbors(self))
        return results[-1]

    monkeypatch.setattr(CaptioningTask, "_find_neighbor_captions", find_with_both_chunk_sizes)
    cutline.train(squares_table, tmp_path, set=short_settings)
    assert results[0] == results[1] and len(set(results[0])) == 8


@pytest.mark.parametrize("step", [2, 5, 11])
def test_resumed_run_equals_uninterrupted_run(squares_table, short_settings, tmp_path, install_step_hook, step):
    uninterrupted = cutline.train(squares_table, tmp_path / "uninterrupted", set=short_settings)
    calls = install_step_hook(step, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        cutline.train(squares_table, tmp_path / "resumed", set=short_settings)
    with pytest.raises(CutlineError, match="has not finished"):
        cutline.load(tmp_path / "resumed")
    with pytest.raises(CutlineError, match="unfinished run"):
        cutline.train(squares_table, tmp_path / "resumed", set=short_settings, seed=1)
    assert cutline.train(squares_table, tmp_path / "resumed", set=short_settings).training == uninterrupted.training
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "uninterrupted")
    assert len(calls) == 3 * 4 + 1


def test_clearing_the_feature_cache_during_a_run_does_not_change_the_weights(
    squares_table, short_settings, tmp_path, install_step_hook
):
    cutline.train(squares_table, tmp_path / "expected", set=short_settings)
    install_step_hook(11, lambda: shutil.rmtree(get_cache_directory("tokens")))
    cutline.train(squares_table, tmp_path / "cleared", set=short_settings)
    assert read_weights(tmp_path / "cleared") == read_weights(tmp_path / "expected")


def test_model_is_replaced_only_with_overwrite_and_only_by_a_finished_run(
    trained_directory, squares_table, tiny_settings, tmp_path, install_step_hook
):
    directory = shutil.copytree(trained_directory, tmp_path / "model")
    calls = install_step_hook(3, raise_interrupt)
    cutline.train(squares_table, directory, set=tiny_settings)
    assert not calls
    short_settings = tiny_settings | {"training.epochs": 2}
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        cutline.train(squares_table, directory, set=short_settings)
    with pytest.raises(KeyboardInterrupt):
        cutline.train(squares_table, directory, set=short_settings, overwrite=True)
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        cutline.train(squares_table, directory, set=short_settings)
    assert count_correct_captions(directory, squares_table) == 8
    assert len(cutline.train(squares_table, directory, set=short_settings, overwrite=True).training["epochs"]) == 2


def test_user_files_are_never_overwritten(squares_table, short_settings, tmp_path):
    (tmp_path / "README.md").write_text("user content")
    with pytest.raises(CutlineError, match=r"README\.md would be lost"):
        cutline.train(squares_table, tmp_path, set=short_settings, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]


def test_concurrent_run_in_the_same_directory_is_rejected(squares_table, short_settings, tmp_path, install_step_hook):
    install_step_hook(1, lambda: cutline.train(squares_table, tmp_path, set=short_settings))
    with pytest.raises(CutlineError, match="Another run"):
        cutline.train(squares_table, tmp_path, set=short_settings)


def test_unreadable_images_are_reported_and_long_captions_are_accepted(squares_table, short_settings, tmp_path):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    tiny.write_table(
        table, [*tiny.read_table(table), *[("030.png", f"Long {n}" + ", long" * 200, "train") for n in range(2)]]
    )
    (table.parent / "020.png").unlink()
    (table.parent / "021.png").write_text("broken")
    model = cutline.train(table, tmp_path / "model", set=short_settings)
    assert [(p.where, p.kind) for p in model.problems] == [
        ("020.png", "missing-picture"),
        ("021.png", "unreadable-picture"),
    ]
    assert model.training["train_pictures"] == 30


def test_training_warns_about_held_out_copies_of_training_images(squares_table, short_settings, tmp_path, capsys):
    table = shutil.copytree(squares_table.parent, tmp_path / "data") / squares_table.name
    cutline.train(table, tmp_path / "clean", set=short_settings)
    assert "inflates" not in capsys.readouterr().err
    for train_name, held_out_name in (("017.png", "001.png"), ("018.png", "009.png")):
        shutil.copy(table.parent / train_name, table.parent / held_out_name)
    model = cutline.train(table, tmp_path / "leaked", set=short_settings)
    assert (
        "2 held-out images are copies of training images, which inflates the scores: "
        "001.png is in val but is the same image as 017.png in train."
    ) in capsys.readouterr().err
    assert not model.problems


def test_the_check_for_copies_reads_only_unhashed_images_of_a_training_images_size(tmp_path, monkeypatch, capsys):
    files = {
        "train.png": ("train", b"aaaa"),
        "val.png": ("val", b"bbbb"),
        "copy.png": ("test", b"aaaa"),
        "val-copy.png": ("test", b"bbbb"),
        "longer.png": ("test", b"aaaaa"),
    }
    for name, (_, content) in files.items():
        (tmp_path / name).write_bytes(content)
    rows = [("image", "caption", "split"), *((name, "A square.", split) for name, (split, _) in files.items())]
    samples = read_dataset(tiny.write_table(tmp_path / "captions.csv", rows)).samples
    keys_by_name = {sample.name: compute_content_key(sample.image) for sample in samples if sample.split != "test"}
    open_stream, read_counts = FileImage.open_stream, Counter()

    def count_and_open_stream(image):
        read_counts[image.file_name] += 1
        return open_stream(image)

    monkeypatch.setattr(FileImage, "open_stream", count_and_open_stream)
    warn_about_training_copies(samples, keys_by_name)
    assert read_counts == {"copy.png": 1, "val-copy.png": 1}
    messages = capsys.readouterr().err
    assert (
        "1 held-out image is a copy" in messages
        and "copy.png is in test but is the same image as train.png" in messages
    )


def test_too_little_data_is_rejected_without_creating_the_directory(squares_table, short_settings, tmp_path):
    table = tiny.write_table(tmp_path / "one.csv", [row[:2] for row in tiny.read_table(squares_table)[:2]])
    with pytest.raises(CutlineError, match="has 1 in total"):
        cutline.train(table, tmp_path / "model", set=short_settings, images=squares_table.parent)
    assert not (tmp_path / "model").exists()


def test_damaged_or_newer_model_directory_is_rejected(trained_directory, tmp_path):
    directory = shutil.copytree(trained_directory, tmp_path / "model")
    (directory / "model.safetensors").write_bytes(read_weights(trained_directory)[:-1] + b"?")
    with pytest.raises(CutlineError, match=r"damaged .*model\.safetensors"):
        cutline.load(directory)
    (directory / "cutline.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(CutlineError, match="later version"):
        cutline.load(directory)
