import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image

import cutline
from cutline import CutlineError
from cutline.cli.main import main
from cutline.models.dual_encoder import embedder
from cutline.models.dual_encoder.model import DualEncoder, SimilarityThresholds
from cutline.retrieval import collection
from cutline.retrieval.query import NEUTRAL_TEXT, Query, TextQuery
from cutline.runtime.config import detect_runtime
from cutline.storage.cache import get_cache_directory
from cutline.vision import distributed
from tests import tiny
from tests.searching import count_encodings, create_random_images


@pytest.fixture
def dual_encoder(tiny_siglip, monkeypatch):
    monkeypatch.setattr(collection, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    return DualEncoder(tiny_siglip, detect_runtime())


@pytest.fixture
def hashed_images(monkeypatch):
    """Records the images whose content key is computed."""
    images, compute_key = [], distributed.try_compute_content_key
    monkeypatch.setattr(
        distributed, "try_compute_content_key", lambda image: images.append(image) or compute_key(image)
    )
    return images


def search_scores(directory, dual_encoder, query="a dog", **options):
    return {hit.image: hit.score for hit in cutline.search(directory, query, model=dual_encoder, top=1000, **options)}


def test_hits_are_the_best_by_exact_cosine(dual_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "_EXTRA_CANDIDATES", 5)
    monkeypatch.setattr(collection, "SHARD_ROWS", 16)
    names = create_random_images(tmp_path, 50, seed=1)
    hits = cutline.search(tmp_path, "a dog", model=dual_encoder, top=4)
    pooled = embedder.l2_normalize(
        [features.pooled for features in dual_encoder.embedder.encode(tmp_path / name for name in names)]
    )
    cosines = pooled @ dual_encoder.embedder.embed_query("a dog")
    assert [hit.image for hit in hits] == [names[row] for row in np.argsort(-cosines)[:4]]
    assert [hit.score for hit in hits] == pytest.approx(sorted(cosines)[:-5:-1], abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == names


def test_only_what_is_new_is_read_or_encoded(dual_encoder, tmp_path, hashed_images):
    unchanged, moved, changed, deleted = create_random_images(tmp_path, 4, seed=2)
    before = search_scores(tmp_path, dual_encoder)
    (tmp_path / "sub").mkdir()
    (tmp_path / moved).rename(tmp_path / "sub" / moved)
    (tmp_path / deleted).unlink()
    added, other = create_random_images(tmp_path, 2, seed=3)
    (tmp_path / other).replace(tmp_path / changed)
    hashed_images.clear()
    with count_encodings() as encoded_images:
        after = search_scores(tmp_path, dual_encoder)
    assert set(after) == {unchanged, f"sub/{moved}", changed, added} and (len(encoded_images), len(hashed_images)) == (
        2,
        3,
    )
    assert (after[unchanged], after[f"sub/{moved}"]) == (before[unchanged], before[moved]) and after[changed] != before[
        changed
    ]


def test_an_edit_that_preserves_size_and_mtime_is_detected(dual_encoder, tmp_path):
    path = tmp_path / "a.bmp"
    Image.new("RGB", (8, 8), "red").save(path)
    file_stat, before = path.stat(), search_scores(tmp_path, dual_encoder)
    Image.new("RGB", (8, 8), "blue").save(path)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert search_scores(tmp_path, dual_encoder) != before


def test_an_unmounted_directory_keeps_its_index(dual_encoder, tmp_path, hashed_images):
    root, disk = tmp_path / "root", tmp_path / "disk"
    create_random_images(disk, 5, seed=4)
    root.mkdir()
    (root / "nas").symlink_to(disk)
    before = search_scores(root, dual_encoder)
    disk.rename(tmp_path / "unmounted")
    for directory in (root, root / "nas"):
        with pytest.raises(CutlineError, match="not mounted"):
            search_scores(directory, dual_encoder)
    (local,) = create_random_images(root, 1, seed=5)
    assert list(search_scores(root, dual_encoder)) == [local]
    (tmp_path / "unmounted").rename(disk)
    hashed_images.clear()
    assert search_scores(root, dual_encoder).items() > before.items() and not hashed_images


def test_features_are_shared_and_the_token_cache_is_limited(dual_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder, "MAX_TOKEN_CACHE_IMAGES", 2)
    paths = [tmp_path / name for name in create_random_images(tmp_path, 6, seed=6)]
    list(dual_encoder.embedder.encode(paths[:1]))
    with count_encodings() as encoded_images:
        search_scores(tmp_path, dual_encoder)
    assert len(encoded_images) == 5
    is_cached = [dual_encoder.embedder.store.has(distributed.try_compute_content_key(path)) for path in paths]
    assert is_cached == [True] * 3 + [False] * 3


@pytest.mark.parametrize("cache_name", ["index", "pooled"])
def test_a_corrupt_cache_gives_the_same_results(dual_encoder, tmp_path, cache_name):
    create_random_images(tmp_path, 5, seed=7)
    start_time, before = time.time() - 1, search_scores(tmp_path, dual_encoder)
    cache_files = [path for path in get_cache_directory(cache_name).glob("*/*/*") if path.stat().st_mtime > start_time]
    for path in cache_files:
        path.write_bytes(path.read_bytes()[:-9] + b"different")
    assert cache_files and search_scores(tmp_path, dual_encoder) == before


def test_an_interrupted_run_is_resumed(dual_encoder, tmp_path, monkeypatch, hashed_images):
    create_random_images(tmp_path, 9, seed=8)
    embed_images = dual_encoder.embedder.embed_images

    def embed_then_interrupt(images, executor):
        yield from list(embed_images(list(images)[:4]))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dual_encoder.embedder, "embed_images", embed_then_interrupt)
        search_scores(tmp_path, dual_encoder)
    hashed_images.clear()
    assert len(search_scores(tmp_path, dual_encoder)) == 9 and len(hashed_images) == 5


def test_killed_and_concurrent_runs_give_the_uninterrupted_result(dual_encoder, tmp_path, monkeypatch):
    create_random_images(directory := tmp_path / "images", 300, seed=9)
    expected = cutline.search(directory, "a dog", model=dual_encoder, top=300).to_json()
    tiny.copy_compiled_models(tmp_path / "cache")
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    command = [sys.executable, "-m", "cutline", "search", directory, "a dog"]
    command += ["--model", dual_encoder.name, "--top=300", "--json"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as killed:
        while killed.poll() is None and not any(get_cache_directory("pooled").glob("*/*/*")):
            time.sleep(0.002)
        killed.kill()
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [json.loads(run.communicate()[0]) for run in runs] == [expected] * 2
    assert cutline.search(directory, "a dog", model=dual_encoder, top=1000).to_json() == expected


def test_unreadable_images_are_reported_on_every_run_and_hidden_directories_are_ignored(dual_encoder, tmp_path, capsys):
    names = create_random_images(tmp_path, 2, seed=10)
    for hidden in (".cache", "@eaDir"):
        create_random_images(tmp_path / hidden, 1)
    (tmp_path / "0 bad.jpg").write_bytes(b"no image")
    (tmp_path / "loop").symlink_to(tmp_path)
    for _ in range(2):
        assert (
            main(["search", str(tmp_path), "--like", names[1], "--model", dual_encoder.name, "--json", "--nearest"])
            == 1
        )
        out, err = capsys.readouterr()
        assert [row["image"] for row in json.loads(out)] == names[::-1] and "Skipped 0 bad.jpg" in err


def test_a_list_of_queries_is_rejected_before_indexing(tmp_path):
    with pytest.raises(CutlineError, match="query must be one string"):
        cutline.search(tmp_path, ["red", "blue"])


def test_weak_and_missing_matches_are_reported(dual_encoder, tmp_path, monkeypatch, capsys):
    create_random_images(tmp_path, 3, seed=11)
    best_score = max(search_scores(tmp_path, dual_encoder).values())
    capsys.readouterr()  # Discard the progress of indexing.
    arguments = ["search", str(tmp_path), "a dog", "--model", dual_encoder.name]
    monkeypatch.setattr(DualEncoder, "thresholds", SimilarityThresholds(best_score + 0.01, best_score + 0.02))
    assert main(arguments) == 0
    assert capsys.readouterr() == ("", "None of the 3 images matches. --nearest shows the nearest anyway.\n")
    assert len(search_scores(tmp_path, DualEncoder(dual_encoder.name, detect_runtime()), nearest=True)) == 3
    monkeypatch.setattr(DualEncoder, "thresholds", SimilarityThresholds(best_score - 0.01, best_score + 0.02))
    main(arguments)
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 3 and "weak" in err


def test_more_and_not_change_the_ranking(dual_encoder, tmp_path):
    names = create_random_images(tmp_path, 30, seed=12)
    cat_scores, neutral_scores = (
        search_scores(tmp_path, dual_encoder, "two cats"),
        search_scores(tmp_path, dual_encoder, "a photo"),
    )

    def get_cat_correlation(**options):
        scores = search_scores(tmp_path, dual_encoder, None, like=names[0], **options)
        return np.corrcoef([[scores[name], cat_scores[name] - neutral_scores[name]] for name in names], rowvar=False)[
            0, 1
        ]

    assert get_cat_correlation(not_="two cats") < get_cat_correlation() < get_cat_correlation(more="two cats")
    assert search_scores(tmp_path, dual_encoder, "a dog, not red") == search_scores(tmp_path, dual_encoder, not_="red")


@pytest.mark.parametrize(
    ("query", "text", "negated"),
    [
        ("organic, not heavy, woven", "organic, woven", ("heavy",)),
        ("a chair but without arms", "a chair", ("arms",)),
        ("chair without arms, oak", "chair, oak", ("arms",)),
        ("forget me not seeds, notes", "forget me not seeds, notes", ()),
    ],
)
def test_negated_clauses(query, text, negated):
    assert TextQuery.parse(query, (), ()) == TextQuery(text, (), negated)


def test_a_long_query_is_not_truncated(dual_encoder):
    text_embedder = dual_encoder.embedder
    embedding_sum = (
        text_embedder.embed_query("a dog.")
        + text_embedder.embed_query("two cats.")
        + text_embedder.embed_query("a mat.")
    )
    assert text_embedder.embed_query("A dog. Two cats. A mat.") == pytest.approx(
        embedder.l2_normalize(embedding_sum), abs=1e-5
    )
    assert np.abs(text_embedder.embed_query("x" * 40 + "a") - text_embedder.embed_query("x" * 40 + "b")).max() > 1e-3


def test_narration_does_not_dilute_the_descriptive_sentences_of_a_long_query(dual_encoder, monkeypatch):
    neutral, red, round_, memory = np.eye(4, dtype=np.float32)
    chunks = embedder.l2_normalize([neutral + red, neutral + 2 * round_, *[neutral + 0.6 * memory] * 8])
    monkeypatch.setattr(
        dual_encoder.embedder, "embed_query_chunks", lambda text: neutral[None] if text == NEUTRAL_TEXT else chunks
    )
    vector = Query(dual_encoder, TextQuery("A long story."), []).vector
    assert vector @ embedder.l2_normalize(chunks[0] + chunks[1]) > 0.999


def test_names_and_queries_are_escaped_in_outputs(dual_encoder, tmp_path):
    (name,) = create_random_images(directory := tmp_path / "images", 1, seed=13)
    (directory / name).rename(directory / (unsafe_name := '=1+"><script>\né.png'))
    for suffix in ("html", "csv"):
        cutline.search(directory, "<b>dog</b>", model=dual_encoder, out=tmp_path / f"hits.{suffix}")
    page = BeautifulSoup((tmp_path / "hits.html").read_bytes(), "html.parser")
    assert not page.select("script, b") and page.h1.text == "<b>dog</b>" and page.main.img["alt"] == unsafe_name
    assert "\n\"'=1+" in (tmp_path / "hits.csv").read_text(encoding="utf-8")
    with pytest.raises(CutlineError, match="`overwrite=True`"):
        cutline.search(directory, "a dog", model=dual_encoder, out=tmp_path / "hits.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": " "}, "empty"),
        ({"query": "a" * 60_000}, "Shorten"),
        ({"more": "minimal"}, "adjust a search"),
        ({"query": "a", "top": 0}, "`top`"),
        ({"like": "absent.jpg"}, "no such file"),
        ({"query": "a", "out": "hits.pdf"}, "must end in"),
        ({"query": "a", "model": "./absent"}, "no model directory"),
    ],
)
def test_bad_requests_are_rejected_before_indexing(dual_encoder, tmp_path, hashed_images, options, message):
    create_random_images(tmp_path, 1)
    with pytest.raises(CutlineError, match=message):
        cutline.search(tmp_path, **{"model": dual_encoder} | options)
    assert not hashed_images


def test_a_url_gives_the_results_of_its_directory_and_only_changes_are_read(dual_encoder, tmp_path, hashed_images):
    names, url = create_random_images(directory := tmp_path / "images", 6), f"zip://::{tmp_path}/all.zip"
    shutil.make_archive(tmp_path / "all", "zip", directory)
    library = cutline.Library(url, model=dual_encoder)
    assert search_scores(url, dual_encoder, like=names[2]) == search_scores(directory, dual_encoder, like=names[2])
    shutil.copy(directory / names[0], directory / "new.png")
    shutil.make_archive(tmp_path / "all", "zip", directory)
    hashed_images.clear()
    library.refresh()
    assert len(library) == 7 and [image.file.name for image in hashed_images] == ["new.png"]
