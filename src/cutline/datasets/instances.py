"""The categories of a COCO instance file, and the categories that occur in each of its images."""

import json
from pathlib import Path

from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.media.images import FileImage
from cutline.media.remote.files import MAX_FILE_BYTES
from cutline.media.text_files import decode_text


def read_instance_labels(path: Path) -> tuple[list[str], list[Sample]]:
    """Return the category names, and one sample per image whose texts are the category names of its annotations."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CutlineError(f"{path}: over the limit of {MAX_FILE_BYTES >> 30} GiB for one file")
        table = json.loads(decode_text(path.read_bytes(), path))
    except OSError as error:
        raise CutlineError(f"{path}: cannot be read ({error.strerror or error})") from error
    except (ValueError, RecursionError) as error:
        raise CutlineError(f"{path}: not valid JSON ({error})") from error
    try:
        categories = {str(category["id"]): category["name"].strip() for category in table["categories"]}
        labels: dict[str, list[str]] = {str(image["id"]): [] for image in table["images"]}
        for annotation in table["annotations"]:
            # Subsets of COCO often keep the annotations of the images that they omit.
            labels.get(str(annotation["image_id"]), []).append(categories[str(annotation["category_id"])])
        # LVIS has no `file_name`.
        names = [str(image.get("file_name") or image.get("coco_url") or image["id"]) for image in table["images"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise CutlineError(
            f"{path}: not a COCO instance file. It needs 'images', named 'categories', and 'annotations' that each "
            f"have an 'image_id' and the 'category_id' of a category ({error!r})"
        ) from error
    if not categories:
        raise CutlineError(f"{path}: 'categories' is empty. Pass a COCO instance file, such as instances_val2017.json.")
    samples = [
        Sample(image["id"], name, FileImage(path.parent / name), tuple(labels[str(image["id"])]))
        for image, name in zip(table["images"], names, strict=True)
    ]
    return list(categories.values()), samples
