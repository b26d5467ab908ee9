"""Pretrained detection and panoptic networks."""
