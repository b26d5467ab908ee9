from collections import Counter
from dataclasses import replace

import pytest

from cutline.datasets.sample import Sample
from cutline.datasets.splits import assign_splits


def create_samples(count, start=0, **fields):
    numbers = range(start, start + count)
    return [Sample(n, f"{n}.jpg", b"x" * (n % 50) + b"%d" % n, **{"texts": ("A cat.",), **fields}) for n in numbers]


def get_split_sizes(samples, seed=0):
    counts = Counter(sample.split for sample in assign_splits(samples, seed))
    return counts["train"], counts["val"], counts["test"]


def get_splits_by_name(samples, seed=0):
    return {sample.name: sample.split for sample in assign_splits(samples, seed)}


@pytest.mark.parametrize(
    ("count", "expected"),
    [(0, (0, 0, 0)), (1, (1, 0, 0)), (2, (1, 1, 0)), (3, (1, 1, 1)), (100, (80, 10, 10)), (11000, (9000, 1000, 1000))],
)
def test_ten_percent_is_held_out_per_split(count, expected):
    assert get_split_sizes(create_samples(count)) == expected


def test_splits_depend_on_seed_but_not_order():
    samples = create_samples(100)
    assert get_splits_by_name(samples) == get_splits_by_name(samples[::-1]) != get_splits_by_name(samples, seed=1)
    assert [sample.name for sample in assign_splits(samples)] == [sample.name for sample in samples]


def test_adding_images_changes_few_assignments():
    before, after = get_splits_by_name(create_samples(1000)), get_splits_by_name(create_samples(1050))
    assert sum(after[name] != split for name, split in before.items()) < 20


def test_images_without_texts_get_no_split():
    assert get_split_sizes(create_samples(10) + create_samples(90, 10, texts=())) == (8, 1, 1)


def test_existing_splits_are_preserved():
    samples = create_samples(3, split="train") + create_samples(3, 3, split="val") + create_samples(3, 6)
    assert assign_splits(samples) == samples


def test_val_is_taken_from_train_idempotently():
    samples = create_samples(50, split="train") + create_samples(7, 50, split="test")
    assert get_split_sizes(samples) == (45, 5, 7)
    assert assign_splits(assign_splits(samples)) == assign_splits(samples)


def test_unassigned_samples_go_to_train_unless_they_duplicate_a_test_image():
    test_samples = create_samples(5, 50, split="test")
    copy = replace(test_samples[0], id="copy", name="copy", split=None)
    assert get_split_sizes([*create_samples(50), *test_samples, copy]) == (45, 5, 6)


@pytest.mark.parametrize("seed", range(10))
def test_groups_and_duplicates_share_a_split_transitively(seed):
    # Pairs by group (0-1, 2-3) and by content (1-2) form connected components of four.
    samples = [
        replace(sample, group=str(n // 2), image=b"%d" % (n - 1 if n % 4 == 2 else n))
        for n, sample in enumerate(create_samples(80))
    ]
    result = assign_splits(samples, seed)
    assert all(len({sample.split for sample in result[n : n + 4]}) == 1 for n in range(0, 80, 4))
    assert get_split_sizes(samples, seed) == (64, 8, 8)


@pytest.mark.parametrize("seed", range(10))
def test_largest_group_is_assigned_to_train(seed):
    assert get_split_sizes(create_samples(90, group="big") + create_samples(10, 90, group="small"), seed) == (90, 10, 0)


@pytest.mark.parametrize("seed", range(10))
def test_missing_images_do_not_count_toward_a_split(tmp_path, seed):
    missing = [replace(sample, image=tmp_path / sample.name) for sample in create_samples(20, 3)]
    assert {sample.split for sample in assign_splits(create_samples(3) + missing, seed)[:3]} == {"train", "val", "test"}
