"""The `xml:lang` of captions in sidecars and images, read back with exiftool."""

import pytest
from PIL import Image

from cutline.outputs.embed import EmbeddedMetadata
from cutline.outputs.result import Caption
from cutline.outputs.sidecar import XmpSidecars
from tests.photos import get_write_targets, needs_exiftool, read_tags, run_exiftool


@needs_exiftool
@pytest.mark.parametrize(("destination_type", "name"), [(XmpSidecars, "a.jpg.xmp"), (EmbeddedMetadata, "a.jpg")])
def test_a_drafts_language_copy_follows_it_and_human_translations_are_kept(destination_type, name, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")

    def write_draft(text, language):
        (target,) = get_write_targets(destination, tmp_path)
        caption = Caption("a.jpg", text, 0.5, 0, image_key="key", language=language)
        destination.write([(target._replace(settings_digest="digest"), caption)])

    def read_languages(tag="XMP-dc:Description"):
        return {key.removeprefix(tag): text for key, text in read_tags(tmp_path / name).items() if key.startswith(tag)}

    with destination_type() as destination:
        write_draft("Un chien.", "fr")
        run_exiftool("-overwrite_original", "-XMP-dc:Description-it=Fido", tmp_path / name)
        write_draft("Un cane.", "it")
        assert read_languages() == {"": "Un cane.", "-it": "Fido"}
        write_draft("Um cão.", "pt-BR")
        assert read_languages() == {"": "Um cão.", "-it": "Fido", "-pt-BR": "Um cão."}

        run_exiftool("-overwrite_original", "-XMP-dc:Description-x-default=Rex.", tmp_path / name)
        destination.replace_drafts(get_write_targets(destination, tmp_path)[0], ["Um cão."], "Rex.")
        assert read_languages("XMP-iptcCore:AltTextAccessibility") == {"": "Rex.", "-pt-BR": "Rex."}
        assert read_languages() == {"": "Rex.", "-it": "Fido", "-pt-BR": "Rex."}
    assert not destination.problems
