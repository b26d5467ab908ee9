"""`score`: compare captions with references."""
