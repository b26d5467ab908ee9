"""A caption file whose image names are kept in a `ShardIndex` instead of in memory."""

from collections.abc import Iterable, Iterator
from typing import Self

from cutline.outputs.caption_file import CaptionFile
from cutline.outputs.result import Caption
from cutline.outputs.resume import parse_complete_jsonl
from cutline.outputs.shards.index import ShardIndex


class IndexedCaptionFile(CaptionFile):
    """The caller must write each image once. Resuming takes constant memory only for JSON Lines."""

    def resume_into(self, index: ShardIndex) -> Self:
        """Call this before entering the context, which adds the names of the file's rows to `index`."""
        self._index = index
        return self

    def write(self, captions: Iterable[Caption]) -> None:
        super().write(captions)
        self.stored_captions.clear()

    def _resume(self) -> None:
        if self._suffix == ".jsonl":
            try:
                self._index.add_captions((name, None) for name in self._iter_names())
            except ValueError, KeyError, TypeError:
                raise self._record.create_modified_error() from None
            self._is_initialized = True
        else:
            super()._resume()
            self._index.add_captions((name, None) for name in self.stored_captions)
            self.stored_captions.clear()

    def _iter_names(self) -> Iterator[str]:
        """Also remove a truncated last line, or terminate a complete one."""
        with self._file.open("r+b") as file:
            line = b"\n"
            for line in file:
                rows, end = parse_complete_jsonl(line)
                yield from (row["image"] for row in rows)
            if not line.endswith(b"\n"):
                file.seek(file.tell() - len(line) + end)
                file.write(b"\n" * bool(end))
                file.truncate()
