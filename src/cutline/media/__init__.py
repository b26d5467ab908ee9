"""Samples, and the readers and writers of users' files."""
