"""Deterministic train, validation and test splits for datasets that lack them."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cutline.datasets.sample import Sample
from cutline.media.copies import find_copies, get_byte_count

MAX_HELD_OUT_IMAGES = 1000
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "development", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def assign_splits(samples: Sequence[Sample], seed: int = 0) -> list[Sample]:
    """Return the samples, in order, with the splits that training and evaluation share.

    If no sample has a split, those with texts are split about 80/10/10. If `train` is missing, the samples without a
    split form it. If `val` is missing, it is taken from `train`. The result depends only on the set of samples and
    `seed`.
    """
    existing_splits = {sample.split for sample in samples if sample.texts} - {None}
    source_split = "train" if "train" in existing_splits else None
    if existing_splits >= {"train", "val"} or not any(s.texts and s.split == source_split for s in samples):
        return list(samples)
    assignments: dict[str, str] = {}
    components = []
    for component in _find_connected_components(samples):
        assignable = [sample for sample in component if sample.texts and sample.split == source_split]
        if fixed_splits := {sample.split for sample in component if sample.split and sample.split != source_split}:
            assignments |= {sample.name: source_split or min(fixed_splits) for sample in assignable}
        elif assignable:
            components.append(assignable)
    held_out_splits = [] if "val" in existing_splits else ["val"] if existing_splits else ["val", "test"]
    assignments |= _allocate_splits(components, held_out_splits, seed)
    return [
        replace(sample, split=assignments[sample.name]) if sample.name in assignments else sample for sample in samples
    ]


def group_samples(samples: Iterable[Sample]) -> list[list[Sample]]:
    by_group = defaultdict(list)
    for sample in samples:
        if sample.group is not None:
            by_group[sample.group].append(sample)
    return list(by_group.values())


def find_duplicate_images(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the samples whose images are byte-identical."""
    groups = find_copies(range(len(samples)), lambda index: samples[index].image)
    return [[samples[index] for index in group] for group in groups]


def _find_connected_components(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Partition the samples, connecting those that share a group or have identical images."""
    samples = [sample for sample in samples if sample.texts or sample.split]
    component_by_name = {sample.name: [sample] for sample in samples}
    for first, *others in (*group_samples(samples), *find_duplicate_images(samples)):
        for other in others:
            smaller, larger = sorted((component_by_name[first.name], component_by_name[other.name]), key=len)
            if smaller is not larger:
                larger += smaller
                component_by_name |= {sample.name: larger for sample in smaller}
    return list({id(component): component for component in component_by_name.values()}.values())


def _allocate_splits(components: list[list[Sample]], held_out_splits: list[str], seed: int) -> dict[str, str]:
    """Assign whole components to each held-out split until it has 10% of the images, and the rest to `train`."""
    # Missing images do not count toward the quota, unless all images are missing.
    weights = [sum(get_byte_count(sample.image) > 0 for sample in component) for component in components]
    weights = weights if any(weights) else [len(component) for component in components]
    quota = min(MAX_HELD_OUT_IMAGES, max(1, round(sum(weights) / 10)))

    def get_sort_key(index: int) -> tuple[int, bytes]:
        # Unlike a shuffle, a hash keeps most images in their split when others are added.
        name = min(sample.name for sample in components[index])
        return max(quota, weights[index]), hashlib.sha256(ascii((seed, name)).encode()).digest()

    queue = deque(sorted(range(len(components)), key=get_sort_key))
    available_count = sum(weight > 0 for weight in weights) - 1  # One component is reserved for training.
    splits = ["train"] * len(components)
    for split in held_out_splits:
        image_count = 0
        while available_count > 0 and image_count < quota and (image_count == 0 or weights[queue[0]] <= quota):
            index = queue.popleft()
            splits[index] = split
            image_count += weights[index]
            available_count -= weights[index] > 0
    return {sample.name: split for component, split in zip(components, splits, strict=True) for sample in component}
