"""Embedded image metadata and sidecar files."""
