"""Finds the images that leak from one split into another: copies, near-duplicates and members of a group."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from cutline.datasets.sample import Sample
from cutline.datasets.splits import find_duplicate_images, group_samples
from cutline.errors import Problem
from cutline.media.copies import get_byte_count
from cutline.media.failures import track_successes
from cutline.media.images import is_clip_name, try_compute_content_key
from cutline.media.remote.fetching import map_with_prefetch
from cutline.progress import escape_control_characters, log_warning
from cutline.retrieval.indexed_roots import find_index_encoder

_RELATIONS_BY_KIND = {
    "duplicate-across-splits": "is the same image as",
    "near-duplicate-across-splits": "is a near-duplicate of",
    "group-across-splits": "shares its group with",
}


def find_split_leaks(samples: Sequence[Sample], all_splits_generated: bool) -> Iterator[Problem]:
    """With `all_splits_generated`, `assign_splits` has already found the copies and put them in the same split."""
    samples = [sample for sample in samples if sample.split]
    if len({sample.split for sample in samples}) < 2:
        return
    if not all_splits_generated:
        yield from _describe_leaks("duplicate-across-splits", find_duplicate_images(samples))
    yield from _describe_leaks("near-duplicate-across-splits", _find_near_duplicates(samples))
    yield from _describe_leaks("group-across-splits", group_samples(samples))


def warn_about_training_copies(samples: Sequence[Sample], keys_by_name: Mapping[str, str]) -> None:
    """Warn if a labeled image of `val` or `test` is byte-identical to a training image in `keys_by_name`.

    `keys_by_name` holds the known content keys. Any other image is read only if it has a training image's size.
    """
    train_samples = {keys_by_name[s.name]: s for s in samples if s.split == "train" and s.name in keys_by_name}
    held_out_samples = [sample for sample in samples if sample.texts and sample.split in ("val", "test")]
    keys = dict[str, object](keys_by_name)
    if unhashed_samples := [sample for sample in held_out_samples if sample.name not in keys]:
        train_sizes = {get_byte_count(sample.image) for sample in train_samples.values()}
        images = {s.name: s.image for s in unhashed_samples if get_byte_count(s.image) in train_sizes}
        new_keys = map_with_prefetch(try_compute_content_key, images.values(), lambda image: image.needs_prefetch)
        keys.update(zip(images, new_keys, strict=True))
    pairs = [
        (train_samples[key], sample)
        for sample in held_out_samples
        if isinstance(key := keys.get(sample.name), str) and key in train_samples
    ]
    if problems := list(_describe_leaks("duplicate-across-splits", pairs)):
        subject = "images are copies of training images" if problems[1:] else "image is a copy of a training image"
        example = escape_control_characters(f"{problems[0].where} {problems[0].message}")
        log_warning(
            f"{len(problems):,} held-out {subject}, which inflates the scores: {example}. "
            "`cutline inspect` lists the copies. Move them into one split."
        )


def _describe_leaks(kind: str, groups: Iterable[Sequence[Sample]]) -> Iterator[Problem]:
    """Yield a problem for each sample whose split differs from that of its group's first sample."""
    relation = _RELATIONS_BY_KIND[kind]
    for first, *others in groups:
        for other in (other for other in others if other.split != first.split):
            yield Problem(kind, other.name, f"is in {other.split} but {relation} {first.name} in {first.split}")


def _find_near_duplicates(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the images that `search` or `serve` has indexed, without exact copies. No model is loaded."""
    samples = [sample for sample in samples if not is_clip_name(sample.name)]
    directories = {file.parent for sample in samples if (file := sample.image.file)}
    tables = {sample.text_file for sample in samples if sample.fields and sample.text_file}
    if (encoder := find_index_encoder(sorted(directories | tables, key=str))) is None:
        return []
    import numpy as np

    from cutline.retrieval.duplicates import group_duplicates
    from cutline.vision.store import FeatureStore

    store, samples_by_key = FeatureStore(encoder.store_key, 0, encoder.embedding_size), dict[str, Sample]()
    images = (sample.image for sample in samples)
    keys = map_with_prefetch(try_compute_content_key, images, lambda image: image.needs_prefetch)
    for sample, key in track_successes("Looking up embeddings", samples, keys, lambda *_: None):
        samples_by_key.setdefault(key, sample)
    embeddings = {key: vector for key in samples_by_key if (vector := store.get_pooled(key)) is not None}
    # The caller reports unreadable images.
    groups = group_duplicates(
        [*embeddings],
        [*embeddings],
        np.array([*embeddings.values()]),
        lambda key: samples_by_key[key].image,
        lambda _: None,
    )
    return [[samples_by_key[image.name] for image in group] for group in groups]
