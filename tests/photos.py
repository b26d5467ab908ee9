"""Builders for XMP sidecars as photo managers write them, and functions that write and read back captions."""

import json
import shutil
import subprocess

import pytest

from cutline.datasets.read import read_dataset
from cutline.outputs.fields import KEYWORDS
from cutline.outputs.result import Caption

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
SPECIAL_CHARACTER_TEXT = '-a <b>$HOME @x</b> &amp; ]]> "Café" 猫 \\n\n-execute\n{ready}'
LONG_TEXT = "A red bicycle leans on a wall, " * 9 + "and so on."


def build_packet(body="", attributes=""):
    return f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
 xmlns:lr="http://ns.adobe.com/lightroom/1.0/" {attributes}>{body}</rdf:Description></rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def build_language_alternative(name, **texts):
    items = (f'<rdf:li xml:lang="{code.replace("_", "-")}">{text}</rdf:li>' for code, text in texts.items())
    return f"<{name}><rdf:Alt>{''.join(items)}</rdf:Alt></{name}>"


def build_bag(name, *words):
    return f"<{name}><rdf:Bag>{''.join(f'<rdf:li>{word}</rdf:li>' for word in words)}</rdf:Bag></{name}>"


def get_write_targets(destination, data):
    return destination.find_targets(read_dataset(data, require_texts=False).samples)


def fill_targets(destination, targets, text="A dog.", keywords=None):
    annotations = {} if keywords is None else {KEYWORDS: tuple(keywords)}
    destination.write(
        [(target, Caption(target.sample.name, text, 1.0, 0, annotations=annotations)) for target in targets]
    )


def write_all_targets(destination, data, text="A dog.", keywords=None):
    """Write every target, as `--overwrite` does, and return the problem kinds."""
    with destination:
        fill_targets(destination, get_write_targets(destination, data), text, keywords)
    return get_problem_kinds(destination)


def get_problem_kinds(destination):
    return {problem.where: problem.kind.removeprefix("unwritten-") for problem in destination.problems}


def read_texts(data):
    return {sample.name: sample.texts for sample in read_dataset(data).samples}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def run_exiftool(*arguments):
    return subprocess.run(["exiftool", *map(str, arguments)], check=True, capture_output=True).stdout


def read_tags(file):
    targets = json.loads(run_exiftool("-json", "-G1", "-a", "--System:all", "--Composite:all", file))[0]
    return {tag: value for tag, value in targets.items() if not tag.endswith(("XMPToolkit", "SourceFile"))}
