"""Distributed execution on a Ray cluster."""
