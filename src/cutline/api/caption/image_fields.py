"""Template and prompt fields from an image's path and metadata."""

import os
from collections.abc import Iterator
from pathlib import Path

from cutline.datasets.sample import Sample
from cutline.media.metadata.descriptions import find_sidecars, read_sidecar_packet
from cutline.media.metadata.embedded import read_metadata
from cutline.media.metadata.fields import merge_xmp_fields
from cutline.media.metadata.xmp import XmpPacket
from cutline.media.remote.files import RemotePath
from cutline.media.urls import get_url_path, is_http_url
from cutline.progress import log_info
from cutline.storage.cache import get_cache_directory

PATH_FIELDS = ("name", "stem", "folder", "path")


def read_image_fields(sample: Sample) -> dict[str, str]:
    """Return every field. XMP values come from the first sidecar that has one, then from the image, or are empty."""
    if isinstance(file := sample.image.file, RemotePath):
        path = Path(file.storage.root, file.parent.path, file.name)
    elif is_http_url(sample.name) and file and file.is_relative_to(get_cache_directory("downloads")):
        path = Path(get_url_path(sample.name))  # The name of the cached file is a hash.
    else:
        path = Path(os.path.abspath(file) if file else sample.name)  # noqa: PTH100
    fields = dict(zip(PATH_FIELDS, (path.name, path.stem, path.parent.name, sample.name), strict=True))
    return fields | merge_xmp_fields(_read_packets(sample))


def _read_packets(sample: Sample) -> Iterator[XmpPacket]:
    for file in find_sidecars(sample.image.file, ".xmp") if sample.image.file else ():
        try:
            yield read_sidecar_packet(file)
        except (OSError, ValueError) as error:
            log_info(f"{sample.name}: {error} (continuing without its fields)")
    source = sample.image.prefetch()
    if isinstance(source.file, RemotePath) and isinstance(content := source.file.content, OSError):
        log_info(f"{sample.name}: {content.strerror} (continuing without its fields)")
    yield read_metadata(source).packet
