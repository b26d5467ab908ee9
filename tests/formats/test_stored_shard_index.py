"""A shard index of each format version, as an SQL dump. Add one for a new version; never rewrite an old one."""

import sqlite3
from contextlib import closing

import pytest

from cutline.datasets.options import DataOptions
from cutline.datasets.shards.webdataset import WebDatasetShard
from cutline.outputs.shards.index import open_shard_index

DUMPS = {
    1: """
        CREATE TABLE shards (name TEXT PRIMARY KEY, fingerprint TEXT);
        CREATE TABLE samples (
            shard TEXT, position INTEGER, content_key TEXT, name TEXT, PRIMARY KEY (shard, position)
        ) WITHOUT ROWID;
        CREATE TABLE names (
            base_name TEXT, content_key TEXT, number INTEGER, PRIMARY KEY (base_name, content_key)
        ) WITHOUT ROWID;
        CREATE INDEX names_by_number ON names (base_name, number);
        CREATE TABLE captions (name TEXT PRIMARY KEY, row TEXT) WITHOUT ROWID;
        INSERT INTO shards VALUES ('"0.tar"', 'fingerprint');
        INSERT INTO samples VALUES ('"0.tar"', 0, 'key', '"0.tar/a"');
        INSERT INTO names VALUES ('"0.tar/a"', 'key', 1);
        INSERT INTO captions VALUES ('"0.tar/a"', '{"image": "0.tar/a", "caption": "A cat.", "confidence": 0.5}');
        PRAGMA user_version = 1;
    """,
}


@pytest.mark.parametrize("version", DUMPS)
def test_a_stored_index_keeps_its_progress_names_and_captions(tmp_path, version):
    with closing(sqlite3.connect(path := tmp_path / ".cutline-shards")) as connection:
        connection.executescript(DUMPS[version])
    shard = WebDatasetShard(tmp_path / "0.tar", "0.tar", DataOptions())
    with open_shard_index(path) as index:
        assert index.get_finished_count(shard, "fingerprint") == 1
        assert index.get_caption(shard, 0)["caption"] == "A cat."
        assert index.add_sample(shard, 1, "0.tar/a", "other key") == "0.tar/a (2)"
