"""The server's state after 44 of 48 images were accepted, two rounds were trained, and the first was chosen."""

import hashlib
import json
from pathlib import Path

from tests.serving import start_server


def test_a_restarted_server_finds_the_stored_rounds_choice_and_corrections(extract_sample, tmp_path):
    extract_sample("adapt-2")
    extract_sample("match-2", "siglip/")
    extract_sample("server-1")
    # The directory's name is part of the format: a hash of the collection's real path and its text column.
    collection_hash = hashlib.sha256(json.dumps([str(tmp_path / "squares"), None]).encode()).hexdigest()[:8]
    Path("home/models/squares-9187d5ba").rename(f"home/models/squares-{collection_hash}")

    with start_server("squares", model="model", matcher="siglip") as client:
        rows = client.wait_for_tasks().get_rows()
        rounds = [
            (row["id"], row["recipe"], row["train_pictures"]) for row in client.request_json("/app/training")["rounds"]
        ]
        assert rounds == [("round-2", "fast", 36), ("round-1", "fast", 32)]
        assert client.request_json("/app/status")["model"] == "round-1"
    assert sum(row["state"] == "accepted" for row in rows.values()) == 44
    assert rows["044.png"]["text"] == "A green black."
    assert rows["045.png"]["text"] == "A blue white."  # A draft: the base model would write "blue white".
