"""Separating a dataset's human captions from unedited drafts, and applying the corrections made in review."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutline.annotations.corrections import Correction, find_corrections
from cutline.annotations.drafts import ACCEPTED, Draft, find_drafts
from cutline.datasets.sample import Sample
from cutline.media.metadata.descriptions import iter_descriptions


def apply_corrections(samples: Sequence[Sample]) -> list[Sample]:
    """Move each sample's drafts from `texts` to `drafts`, and put its accepted caption first in `texts`."""
    corrections = find_corrections(sample.image for sample in samples)
    return _find_shadowed_texts(list(map(apply_correction, samples, find_drafts(samples), corrections)))


def apply_correction(sample: Sample, drafts: Mapping[str, Draft], correction: Correction | None) -> Sample:
    """`correction` is ignored if the sample has only other human texts, such as a later edit or another column's.

    A correction that was withdrawn after it was written to the sample's file reverts to the text that it replaced.
    """
    if correction is None:  # The image may have moved and changed; the text is then the only trace of the review.
        drafts = {text: draft for text, draft in drafts.items() if draft.settings != ACCEPTED}
    texts, accepted_caption = [text for text in sample.texts if text not in drafts], None
    if correction and (not texts or {correction.replaced_text, correction.text} & set(texts)):
        was_written = any(draft.settings == ACCEPTED for draft in drafts.values())
        if accepted_caption := correction.text or (correction.replaced_text if was_written else None):
            texts = [accepted_caption, *(t for t in texts if t not in (accepted_caption, correction.replaced_text))]
    if not (drafts or accepted_caption):
        return sample
    return replace(sample, texts=tuple(texts), drafts=tuple(drafts), accepted_caption=accepted_caption)


def _find_shadowed_texts(samples: list[Sample]) -> list[Sample]:
    """For samples with only drafts, look for a human text in their other sidecars and in the embedded metadata."""
    alternatives = [
        (index, replace(sample, texts=texts, text_file=file))
        for index, sample in enumerate(samples)
        if sample.drafts and not (sample.texts or sample.fields) and sample.image.file
        for texts, file in iter_descriptions(sample.image.file)
    ]
    all_drafts = find_drafts([alternative for _, alternative in alternatives])
    for (index, alternative), drafts in zip(alternatives, all_drafts, strict=True):
        if not samples[index].texts and (human_texts := [text for text in alternative.texts if text not in drafts]):
            samples[index] = replace(alternative, texts=tuple(human_texts[:1]))
    return samples
