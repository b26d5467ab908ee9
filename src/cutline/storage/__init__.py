"""Atomic writes, the cache format, file fingerprints and user paths."""
