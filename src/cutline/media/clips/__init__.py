"""Clips, which are videos and animated GIFs: their frames and their scenes."""
