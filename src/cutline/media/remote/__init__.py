"""Files behind an fsspec URL."""
