import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from cutline.datasets.read import read_dataset
from cutline.errors import CutlineError
from cutline.outputs.caption_file import CaptionFile
from cutline.outputs.result import Caption

SETTINGS = {"model": Path("house"), "beam": 3, "rescore": ("match",)}
ROWS = [
    Caption("a.jpg", 'A "café",\nat night.', 0.5, 7),
    Caption("-b\n猫.jpg", "=1+1", 0.12345, 8),
    Caption("'@c.jpg", "'=quoted", 1.0, "c"),
]


@pytest.fixture(params=[".jsonl", ".csv", ".json"])
def output_path(request, tmp_path):
    return tmp_path / f"captions{request.param}"


def write_rows(path, rows=ROWS, settings=SETTINGS, overwrite=False):
    """Write the rows that are not stored yet, and return the names that were already stored."""
    with CaptionFile(path, settings, overwrite) as file:
        stored_names = set(file.stored_captions)
        for row in rows:
            if row.image not in stored_names:
                file.write([row])
    return stored_names


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_each_format_has_the_documented_rows(tmp_path):
    for suffix in ("jsonl", "csv", "json"):
        write_rows(tmp_path / f"out.{suffix}", ROWS[:1])
    text = ROWS[0].caption
    assert json.loads((tmp_path / "out.jsonl").read_bytes()) == {"image": "a.jpg", "caption": text, "confidence": 0.5}
    assert json.loads((tmp_path / "out.json").read_bytes()) == [{"image_id": 7, "caption": text}]
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.DictReader(file)) == [{"image": "a.jpg", "caption": text, "confidence": "0.5000"}]


def test_output_round_trips_through_read_dataset(output_path):
    write_rows(output_path)
    assert [(sample.id, sample.texts) for sample in read_dataset(output_path).samples] == [
        (row.id if output_path.suffix == ".json" else row.image, (row.caption,)) for row in ROWS
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_no_csv_cell_is_a_formula(tmp_path, text):
    write_rows(tmp_path / "out.csv", [Caption(text, text, 0.5, 1)])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file))[1][:2] == [f"'{text}"] * 2


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_file_truncated_at_any_byte_resumes_to_the_same_content(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_rows(path)
    complete_content = path.read_bytes()
    for length in range(len(complete_content) + 1):
        path.write_bytes(complete_content[:length])
        stored_names = write_rows(path)
        assert path.read_bytes().replace(b"\r\n", b"\n") == complete_content.replace(b"\r\n", b"\n")
        assert len(stored_names) >= 2 or length < len(complete_content) - 30


def test_a_killed_run_loses_no_row_and_leaves_no_lock(output_path):
    script = f"""
import os, pathlib
from cutline.outputs.caption_file import CaptionFile
from cutline.outputs.result import Caption
with CaptionFile(pathlib.Path({str(output_path)!r}), {{}}, False) as file:
    for row in {ROWS[:2]!a}:
        file.write([row])
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert write_rows(output_path, settings={}) == {row.image for row in ROWS[:2]}
    assert sorted(read_files(output_path.parent)) == [f".{output_path.name}.cutline", output_path.name]
    write_rows(uninterrupted := output_path.with_stem("uninterrupted"))
    assert output_path.read_bytes() == uninterrupted.read_bytes()


def test_keyboard_interrupt_leaves_a_readable_file(output_path):
    with pytest.raises(KeyboardInterrupt), CaptionFile(output_path, SETTINGS, False) as file:
        file.write(ROWS[:1])
        file.write(ROWS[:2])
        raise KeyboardInterrupt
    assert [sample.texts for sample in read_dataset(output_path).samples] == [(row.caption,) for row in ROWS[:2]]


def test_a_name_that_is_not_unicode_is_not_captioned_twice(output_path):
    write_rows(output_path, [Caption("caf\udce9.jpg", "A cup.", 0.5, "caf\udce9.jpg")])
    assert write_rows(output_path, []) == {"caf\udce9.jpg"}


def test_changed_settings_are_named_in_the_error(output_path):
    write_rows(output_path, ROWS[:1])
    before = read_files(output_path.parent)
    with pytest.raises(CutlineError, match=r"what has changed: `beam`\).*`overwrite=True`"):
        write_rows(output_path, settings=SETTINGS | {"beam": 5})
    assert read_files(output_path.parent) == before


@pytest.mark.parametrize("stale_record", [False, True])
def test_unrelated_file_is_rejected_and_not_modified(output_path, stale_record):
    if stale_record:
        write_rows(output_path)
    output_path.write_text("my own notes")
    before = read_files(output_path.parent)
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        write_rows(output_path)
    assert read_files(output_path.parent) == before


def test_unsupported_record_version_is_rejected(output_path):
    write_rows(output_path)
    record = output_path.with_name(f".{output_path.name}.cutline")
    record.write_bytes(record.read_bytes().replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(CutlineError, match="another version"):
        write_rows(output_path)


def test_human_correction_is_preserved_on_resume(output_path):
    write_rows(output_path, ROWS[:1])
    output_path.write_bytes(output_path.read_bytes().replace(b"at night", b"at dawn").rstrip())
    if output_path.suffix == ".json":
        with pytest.raises(CutlineError, match="has been changed"):
            write_rows(output_path)
    else:
        assert write_rows(output_path) == {"a.jpg"}
        assert len(read_dataset(output_path).samples) == 3
    assert read_dataset(output_path).samples[0].texts == ('A "café",\nat dawn.',)


@pytest.mark.parametrize(
    ("name", "appended_text"),
    [
        ("out.csv", b'b.jpg,"Mine,0.5\r\nc.jpg,Mine too,0.5\r\n'),
        ("out.csv", b"b.jpg,Mine"),
        ("out.csv", b'"b.jpg","Mine"\r\n'),
        ("out.csv", b"b.jpg,Caf\xe9 in Windows-1252,0.5\r\n"),
        ("out.jsonl", b'{"image": "b.jpg", "caption": "My "own" words", "confidence": 0.5}'),
    ],
)
def test_malformed_edit_is_not_discarded_as_a_truncated_line(tmp_path, name, appended_text):
    write_rows(path := tmp_path / name, ROWS[:1])
    path.write_bytes(edited := path.read_bytes() + appended_text)
    with pytest.raises(CutlineError, match="has been changed"):
        write_rows(path)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("deleted", [False, True])
def test_overwriting_or_deleting_restarts_the_file(output_path, deleted):
    write_rows(output_path)
    if deleted:
        output_path.unlink()
    assert write_rows(output_path, ROWS[:1], settings={}, overwrite=not deleted) == set()
    assert write_rows(output_path, [], settings={}) == {"a.jpg"}


def test_a_run_that_writes_nothing_changes_nothing(output_path):
    write_rows(output_path, [])
    assert read_files(output_path.parent) == {}
    output_path.write_text("existing")
    write_rows(output_path, [], overwrite=True)
    assert read_files(output_path.parent) == {output_path.name: b"existing"}


def test_a_discarded_row_is_written_again_and_the_others_keep_their_bytes(output_path):
    write_rows(output_path)
    with CaptionFile(output_path, SETTINGS, False) as file:
        assert file.stored_captions == {row.image: (row.caption,) for row in ROWS}
        file.discard({ROWS[1].image})
    assert write_rows(output_path) == {ROWS[0].image, ROWS[2].image}
    write_rows(expected := output_path.with_stem("expected"), [ROWS[0], ROWS[2], ROWS[1]])
    assert output_path.read_bytes() == expected.read_bytes()


def test_concurrent_writer_is_rejected_even_with_overwrite(output_path):
    with CaptionFile(output_path, SETTINGS, False):
        for _ in range(2):
            with pytest.raises(CutlineError, match="another run"):
                write_rows(output_path, overwrite=True)
    assert write_rows(output_path) == set()


@pytest.mark.parametrize(
    ("name", "message"), [("a.xls", "must end in"), ("no/a.csv", "no directory"), ("d.csv", "cannot")]
)
def test_invalid_path_is_rejected_on_enter(tmp_path, name, message):
    (tmp_path / "d.csv").mkdir()
    with pytest.raises(CutlineError, match=message):
        write_rows(tmp_path / name, [])


def test_full_disk_raises_and_the_run_resumes(output_path):
    resource = pytest.importorskip("resource")
    rows = [Caption(f"{n}.jpg", "A long caption. " * 9, 0.5, n) for n in range(20)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(CutlineError, match="cannot be written"):
            write_rows(output_path, rows)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < len(write_rows(output_path, rows)) < 20
    assert [sample.texts for sample in read_dataset(output_path).samples] == [(rows[0].caption.strip(),)] * 20


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_resumes_with_another_delimiter_and_other_columns(tmp_path, delimiter):
    write_rows(path := tmp_path / "out.csv", ROWS[:1])
    saved = "\ufeffimage|confidence|note|caption\r\na.jpg|0.5|café|Mine\r\n".replace("|", delimiter).encode()
    expected = saved + '"b.jpg"|0.2500|""|"Draft"\r\n'.replace("|", delimiter).encode()
    for size in (len(saved), *range(len(saved) + 1, len(expected) - 2), len(expected)):
        path.write_bytes(expected[:size])
        write_rows(path, [ROWS[0], Caption("b.jpg", "Draft", 0.25, 1)])
        assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"image;caption;confidence;note\r\na.jpg;Mine;0,5;caf\xe9\r\n", "save it as UTF-8"),
        (b"image,text,confidence\r\na.jpg,Mine,0.5\r\n", "must name the columns image, caption, confidence"),
    ],
)
def test_csv_that_cannot_be_resumed_is_rejected_with_the_cause(tmp_path, content, cause):
    write_rows(path := tmp_path / "out.csv", ROWS[:1])
    path.write_bytes(content)
    with pytest.raises(CutlineError, match=cause):
        write_rows(path)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("out.csv", "image,caption,confidence,note\r\na.jpg,Old,0.5,Reorder\r\n"),
        ("out.jsonl", '{"image": "a.jpg", "caption": "Old", "confidence": 0.5, "note": "Reorder"}\n'),
    ],
)
def test_user_added_cells_are_preserved_when_a_draft_is_replaced(tmp_path, name, saved):
    write_rows(path := tmp_path / name, ROWS[:1])
    path.write_bytes(saved.encode())
    with CaptionFile(path, SETTINGS, False) as file:
        file.discard({"a.jpg"})
        assert path.read_bytes() == saved.encode()
        file.write([Caption("a.jpg", "New", 0.25, 1)])
    [sample] = read_dataset(path).samples
    assert (sample.texts, sample.fields["note"]) == (("New",), "Reorder")
