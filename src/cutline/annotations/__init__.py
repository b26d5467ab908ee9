"""Persistent records of drafts, human corrections and ratings."""
