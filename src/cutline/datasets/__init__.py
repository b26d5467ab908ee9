"""Samples, splits and dataset readers."""
