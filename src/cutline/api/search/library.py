"""`search` and `Library`: find a directory's images by text or by example."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict, Unpack, overload

from cutline.api.search.duplicates import Duplicates, write_duplicates
from cutline.api.search.results import Hit, Hits, validate_output_path, write_hits
from cutline.datasets.sample import Sample
from cutline.errors import CutlineError, Problem, format_parameter
from cutline.media.images import (
    ImageSource,
    InMemoryImage,
    PictureError,
    is_in_memory_image,
    is_media_name,
    to_image_source,
)
from cutline.media.raw_pairs import ImageNameIndex, is_raw
from cutline.media.remote.files import File, parse_user_file
from cutline.models.dual_encoder.model import DualEncoder
from cutline.progress import escape_control_characters, log_warning
from cutline.retrieval.collection import Collection, ImageListing, list_images
from cutline.retrieval.query import Query, TextQuery
from cutline.retrieval.text_sources import TextSources, index_visible_text
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.config import detect_runtime
from cutline.storage.paths import is_url, parse_user_path, redact_secrets
from cutline.vision.ocr.networks import check_ocr_installed

type ExampleImages = str | Path | InMemoryImage | Sequence[str | Path | InMemoryImage] | None
type Phrases = str | Sequence[str] | None


class Library:
    """A directory's index, held in memory for repeated searches. `refresh` updates it."""

    _keep_embeddings = True

    def __init__(
        self,
        directory: str | Path,
        *,
        model: str | Path | DualEncoder | None = None,
        rerank: str | Path | None = None,
        ocr: bool = False,
        ray: bool | str = False,
        device: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._location, self._ocr, self._ray, self._device = directory, ocr, ray, device
        if ocr:
            check_ocr_installed()
        self.directory = _parse_path(directory)
        listing = list_images(self.directory)
        runtime = detect_runtime(device, batch_size)
        self.dual_encoder = model if isinstance(model, DualEncoder) else DualEncoder(model, runtime)
        self._reranker = None
        if rerank is not None:
            from cutline.retrieval.reranking import Reranker

            self._reranker = Reranker(rerank, self._get_image, runtime)
        self._collection = Collection(self.directory, self.dual_encoder, self._get_image, self._keep_embeddings)
        self._update_index(listing)

    def __len__(self) -> int:
        return self._collection.image_count

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Every image and directory that could not be read."""
        return tuple(dict.fromkeys(self._collection.problems))

    def refresh(self) -> None:
        """Update the index for files that were added, changed, moved or deleted."""
        if is_url(self._location):  # An open remote filesystem caches its listings.
            self.directory = _parse_path(self._location)
        self._update_index(list_images(self.directory))

    def search(
        self,
        query: str | None = None,
        *,
        like: ExampleImages = None,
        more: Phrases = None,
        not_: Phrases = None,
        top: int = 20,
        nearest: bool = False,
    ) -> Hits:
        """Like `cutline.search`, but uses the index as of the last `refresh`."""
        text_query, examples = _parse_request(self.directory, query, like, more, not_, top)
        hits = Hits()
        if text_query.text or examples:
            embeddings = []
            for image, result in zip(examples, self.dual_encoder.embedder.embed_images(examples), strict=True):
                if isinstance(result, PictureError):
                    name = escape_control_characters(str(image.file or "image"))
                    raise CutlineError(f"{format_parameter('like', name)}: {result}.")
                embeddings.append(result.pooled)
            candidate_count = self._reranker.get_candidate_count(top) if self._reranker else top
            ranking = self._collection.rank_images(Query(self.dual_encoder, text_query, embeddings), candidate_count)
            hits.match = ranking.match
            scores = [(name, score) for name, score in ranking.scores if nearest or ranking.is_match(name)]
            if self._reranker:
                scores = self._reranker.rerank_images(
                    scores, text_query.text, examples, self._collection.problems.append, ranking.timestamps
                )
            hits += (
                Hit(name, score, self.directory / name, ranking.matches.get(name, ()), ranking.timestamps.get(name))
                for name, score in scores[:top]
            )
        hits.searched, hits.problems = len(self), self.problems
        return hits

    def find_duplicates(self) -> Duplicates:
        """Like `cutline.search` with `duplicates=True`, but uses the index as of the last `refresh`."""
        return self._group_duplicates(None)

    def _group_duplicates(self, output_path: Path | None) -> Duplicates:
        groups = []
        for group in self._collection.find_duplicates():
            # A RAW file and the JPEG that the camera saved with it are one image.
            get_paired_files = ImageNameIndex(image.name for image in group).get_paired_files
            images = [i for i in group if not is_raw(i.name) or get_paired_files(i.name)[0] == i.name]
            groups += [images] * (len(images) > 1)
        groups.sort(key=len, reverse=True)
        result = Duplicates([image.name for image in group] for group in groups)
        result.searched, result.problems = len(self), self.problems
        if output_path and result.searched:
            write_duplicates(result, groups, self.directory, output_path)
        return result

    def _update_index(self, listing: ImageListing) -> None:
        with open_executor(self._ray, self._device) as executor:
            self._collection.update(listing, executor=executor)
            if self._ocr:
                self._collection.read_visible_text(executor)
        names, text_index = listing.names, self._collection.text_index
        sources = TextSources(self.directory, listing, names, lambda i: Sample(i, names[i], self._get_image(names[i])))
        try:
            sources.index_files(text_index)
            sources.index_tables(text_index)
            sources.index_corrections(text_index)
            sources.index_field_corrections(text_index)
            index_visible_text(self._collection)
        finally:
            text_index.save()

    def _get_image(self, name: str) -> ImageSource:
        return to_image_source(self.directory / name)


class _IndexOnlyLibrary(Library):
    """Builds the index without keeping the embeddings in memory."""

    _keep_embeddings = False


class _SearchOptions(TypedDict, total=False):
    """The keywords of `search` that do not affect its return type."""

    like: ExampleImages
    more: Phrases
    not_: Phrases
    top: int
    nearest: bool
    model: str | Path | DualEncoder | None
    rerank: str | Path | None
    ocr: bool
    out: str | Path | None
    overwrite: bool
    ray: bool | str
    device: str | None
    batch_size: int | None


@overload
def search(directory: str | Path, *, duplicates: Literal[True], **options: Unpack[_SearchOptions]) -> Duplicates: ...


@overload
def search(
    directory: str | Path,
    query: str | None = None,
    *,
    duplicates: Literal[False] = False,
    **options: Unpack[_SearchOptions],
) -> Hits: ...


@overload
def search(
    directory: str | Path, query: str | None = None, *, duplicates: bool, **options: Unpack[_SearchOptions]
) -> Hits | Duplicates: ...


def search(
    directory: str | Path,
    query: str | None = None,
    *,
    like: ExampleImages = None,
    more: Phrases = None,
    not_: Phrases = None,
    top: int = 20,
    nearest: bool = False,
    duplicates: bool = False,
    model: str | Path | DualEncoder | None = None,
    rerank: str | Path | None = None,
    ocr: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    ray: bool | str = False,
    device: str | None = None,
    batch_size: int | None = None,
) -> Hits | Duplicates:
    """Find images, best first. New files are indexed first, and nothing is written to `directory`.

    Args:
        directory: A path or an fsspec URL, searched recursively. Without `query` or `like` it is only indexed.
        query: Words or sentences, matched with the images' content and with their names, captions and metadata.
            A phrase in double quotes must occur in those texts.
        like: Example images: paths, names within `directory`, Pillow images, arrays, tensors or bytes.
        more: Qualities to rank higher, such as "minimal".
        not_: Qualities or objects to rank lower.
        top: The number of results.
        nearest: Return the nearest images even if none matches.
        duplicates: Group copies, resized or recompressed versions and crops, instead of searching. Nothing is deleted.
        model: A model directory from the recipe `match`, or a SigLIP model by directory or hub id. By default SigLIP 2.
        rerank: A model directory from the recipe `adaribert`, which reranks at least the top 100 results.
        ocr: Read the text that is visible in the images. This and later searches find it.
        out: A contact sheet (.html), or the result list (.json, .jsonl, .csv).
        overwrite: Replace `out` if it exists.
        ray: Index with Ray, as for `caption`.
        device: cpu, cuda, cuda:N or mps. By default a GPU if there is one.
        batch_size: The number of images in one forward pass. The default depends on the model and device.
    """
    text_query, examples = _parse_request(_parse_path(directory), query, like, more, not_, top)
    has_query = bool(text_query.text or examples)
    if duplicates and (has_query or rerank is not None):
        raise CutlineError(
            f"{format_parameter('duplicates')} compares all images with each other. "
            f"Omit the query, {format_parameter('like')} and {format_parameter('rerank')}."
        )
    output_path = None if out is None else parse_user_path(_require_nonempty_path(out))
    if output_path:
        if not (has_query or duplicates):
            raise CutlineError(
                f"{format_parameter('out')} needs something to search for. Give a query or {format_parameter('like')}."
            )
        validate_output_path(output_path, overwrite, top)
    library = (Library if has_query or duplicates else _IndexOnlyLibrary)(
        directory, model=model, rerank=rerank, ocr=ocr, ray=ray, device=device, batch_size=batch_size
    )
    result = (
        library._group_duplicates(output_path)
        if duplicates
        else library.search(query, like=like, more=more, not_=not_, top=top, nearest=nearest)
    )
    for problem in result.problems:
        log_warning(f"Skipped {escape_control_characters(str(problem))}")
    if not result.searched:
        raise CutlineError(f"None of the images in {library.directory} could be read.")
    if output_path and isinstance(result, Hits):
        write_hits(result, text_query, examples, output_path)
    return result


def _parse_request(
    directory: File, query: str | None, like: ExampleImages, more: Phrases, not_: Phrases, top: int
) -> tuple[TextQuery, list[ImageSource]]:
    """Validate the search arguments. This needs no index, so errors are raised before indexing."""
    if top < 1:
        raise CutlineError(f"{format_parameter('top')} must be at least 1.")
    if not isinstance(query, str | None):
        raise CutlineError(f"query must be one string, not {query!r:.60}. Search once for each query.")
    text_query = TextQuery.parse(query, *([words] if isinstance(words, str) else words or () for words in (more, not_)))
    if (
        query
        and len(query) < 200
        and is_media_name(query)
        and Path(query).exists()
        and not (directory / query).exists()
    ):
        raise CutlineError(
            f"{escape_control_characters(query)} is an image. "
            f"To find similar images, pass it as {format_parameter('like')}."
        )
    examples: list[ImageSource] = []
    if like is not None:
        for example in [like] if isinstance(like, str | os.PathLike) or is_in_memory_image(like) else like:
            examples.append(
                to_image_source(example if is_in_memory_image(example) else _find_example_file(example, directory))
            )
    if (text_query.more or text_query.not_) and not (text_query.text or examples):
        raise CutlineError(
            f"{format_parameter('more')} and {format_parameter('not_')} adjust a search. "
            f"Give a query or {format_parameter('like')} as well."
        )
    return text_query, examples


def _find_example_file(name: str | Path, directory: File) -> File:
    if (file := _parse_path(name)).exists() or (file := directory / str(name)).exists():
        return file
    display_name = escape_control_characters(redact_secrets(str(name)))
    raise CutlineError(f"{format_parameter('like', display_name)}: no such file, here or in {directory}.")


def _parse_path(name: str | Path) -> File:
    file = parse_user_file(_require_nonempty_path(name))
    return file.absolute() if isinstance(file, Path) else file


def _require_nonempty_path(name: str | Path) -> str | Path:
    if name == "":
        raise CutlineError("A path is empty.")
    return name
