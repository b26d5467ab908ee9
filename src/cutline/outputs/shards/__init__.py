"""The outputs of a run over shards: its resumable index, and copies of the shards with captions added."""
