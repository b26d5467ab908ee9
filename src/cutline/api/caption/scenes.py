"""`caption --out FILE.vtt`: one sample for each scene of a clip, and the writer of their cues."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap

from cutline.api.caption.template import CaptionTemplate
from cutline.api.caption.writers import CaptionWriter
from cutline.datasets.sample import Dataset, Sample
from cutline.errors import CutlineError
from cutline.media.clips.frames import ClipFrame, find_scenes
from cutline.media.images import PictureError
from cutline.outputs.result import Caption
from cutline.outputs.webvtt import Cue, WebVttFile
from cutline.progress import escape_control_characters

_NO_TEMPLATE = CaptionTemplate()


def split_scenes(dataset: Dataset) -> Dataset:
    """Replace each clip with its scenes, which are named with a W3C media fragment, as in `a.mp4#t=2.5,7.0`."""
    samples = []
    for clip in dataset.samples:
        try:
            if not (scenes := find_scenes(image := clip.image.prefetch())):
                raise PictureError("is a still image, so it has no scenes")
        except PictureError as error:
            raise CutlineError(f"{escape_control_characters(clip.name)}: {error}") from error
        for start, end, key_time in scenes:
            name = f"{clip.name}#t={round(start, 3)},{round(end, 3)}"
            samples.append(replace(clip, id=name, name=name, image=ClipFrame(image, key_time)))
    return replace(dataset, samples=tuple(samples))


def _parse_fragment(name: str) -> tuple[float, float]:
    start, end = name.rpartition("#t=")[2].split(",")
    return float(start), float(end)


class SceneWriter(CaptionWriter):
    """Writes a cue for each sample of `split_scenes`. A cue is not read back as a caption, so it is no draft."""

    def __init__(self, file: WebVttFile) -> None:
        super().__init__("")
        self._cue_file = file

    def get_pending_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        written_times = {cue[:2] for cue in self._cue_file.cues}
        pending = [sample for sample in samples if _parse_fragment(sample.name) not in written_times]
        self.up_to_date_count = len(samples) - len(pending)
        return pending

    def write(self, rows: Sequence[tuple[Sample, Caption]], template: CaptionTemplate = _NO_TEMPLATE) -> list[Caption]:
        formatted_rows = list(starmap(template.format_caption, rows))
        self._cue_file.write([Cue(*_parse_fragment(row.image), row.caption) for row in formatted_rows])
        return formatted_rows
